"""Whether a policy is being measured on prompts of its own training data."""

from collections.abc import Sequence
from pathlib import Path

import yaml

from ...core import bad_rows
from ...core.errors import UserError
from ...core.files import read_text
from ...core.job import MODULES, load_job
from ...core.run_folder import RunFolder
from ...data.cleaning.hygiene import leaks
from ...data.records import Group
from ...data.sources import DataConfig


def seen_by(model: str, prompts: Sequence[Group]) -> int:
    """Count the prompts that the run `model` trained on. 0 also where its data is no longer on this disk as it was."""
    run = RunFolder(Path(model).expanduser())
    if not (record := run.record()) or not _trains_a_policy(record["job"]):
        return 0
    try:
        data = DataConfig.model_validate(yaml.safe_load(read_text(run.path / "config.yaml"))["data"])
        if not all(Path(source.path).expanduser().exists() for source in data.sources):
            return 0
        with bad_rows.handled("skip"):
            unchanged = all(record["identity"].get(f"data.{key}") == value for key, value in data.identity().items())
            return len(leaks(prompts, data.load().groups)) if unchanged else 0
    except UserError:
        return 0


def _trains_a_policy(name: str) -> bool:
    """Whether a job aligns a policy or fine-tunes it. A folder may be that of a later release's job."""
    return name in MODULES and (load_job(name).aligns_policy or load_job(name).validates_by_loss)
