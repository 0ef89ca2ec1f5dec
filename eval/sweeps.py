"""The runs of a sweep, named by the values in which they differ."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

from ..core.errors import DamagedFileError
from ..core.run_folder import RunFolder

SWEEP_REPORT = "report"
"""The folder of a sweep's report, beside those of its runs."""


def runs_of_sweep(folder: Path) -> list[Path]:
    """The folders 0, 1, … in which a sweep with `out` has its runs. Any other folder has none."""
    if RunFolder(folder).record():
        return []
    runs = [record.parent for record in folder.glob("*/run.json") if record.parent.name.isdigit()]
    return sorted(runs, key=lambda run: int(run.name))


def named_by_values(runs: Sequence[Path]) -> dict[str, str]:
    """Each run's folder by a name such as `beta=0.05`.

    A key that tells no further runs apart is left out, such as a default that follows from `loss`.
    """
    configs = [dict(_flat(_config(run))) for run in runs]
    names = [""] * len(runs)
    all_keys: dict[str, str] = {}  # In the order of the configs. Some runs may lack a key.
    for config in configs:
        all_keys |= config
    all_keys.pop("out", None)
    # Keys that all runs have come first, since a run of an earlier release lacks the newer ones.
    for key in sorted(all_keys, key=lambda key: any(key not in config for config in configs)):
        longer = [
            f"{name} {key}={config.get(key, 'null')}".strip() for name, config in zip(names, configs, strict=True)
        ]
        if len(set(longer)) > len(set(names)):
            names = longer
    return {
        name if name and names.count(name) == 1 else f"{name} {run.name}".strip(): str(run)
        for name, run in zip(names, runs, strict=True)
    }


def _config(run: Path) -> dict[str, Any]:
    try:
        return dict(yaml.safe_load((run / "config.yaml").read_bytes()))
    except (OSError, yaml.YAMLError, TypeError, ValueError) as error:
        raise DamagedFileError(run / "config.yaml", "Name the runs yourself, as runs.NAME=FOLDER") from error


def _flat(keys: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Each dotted key with its value, both as they are typed."""
    for key, value in keys.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        elif key == "sources" and isinstance(value, list) and len(value) == 1:
            yield from _flat(value[0] if isinstance(value[0], dict) else {"path": value[0]}, prefix)
        elif key == "sources" and isinstance(value, list):
            yield from _flat({str(place): source for place, source in enumerate(value)}, f"{prefix}sources.")
        else:
            text = str(value).lower() if isinstance(value, bool) else "null" if value is None else str(value)
            yield f"{prefix}{key}".removesuffix(".kind"), text
