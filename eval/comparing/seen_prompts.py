"""Whether a policy is being measured on prompts of its own training data."""

from collections.abc import Sequence
from pathlib import Path

import yaml

from ...core import bad_rows
from ...core.errors import UserError
from ...core.files import read_text
from ...core.run_folder import RunFolder
from ...data.cleaning.hygiene import leaks
from ...data.records import Group
from ...data.sources import DataConfig

TRAINING_JOBS = ("sft", "dpo", "ppo", "rloo")


def seen_by(model: str, prompts: Sequence[Group]) -> int:
    """How many are in the `data` of the run `model`. 0 also where that is no longer on this disk as it was."""
    run = RunFolder(Path(model).expanduser())
    if not (record := run.record()) or record["job"] not in TRAINING_JOBS:
        return 0
    try:
        data = DataConfig.model_validate(yaml.safe_load(read_text(run.path / "config.yaml"))["data"])
        if not all(Path(source.path).expanduser().exists() for source in data.sources):
            return 0
        with bad_rows.handled("skip"):
            unchanged = all(record["identity"].get(f"data.{key}") == own for key, own in data.identity().items())
            return len(leaks(prompts, data.load().groups)) if unchanged else 0
    except UserError:
        return 0
