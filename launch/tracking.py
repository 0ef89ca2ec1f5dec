"""Weights & Biases, where a recipe asks for it."""

import io
import secrets
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..core.config import JobConfig
from ..core.errors import UserError, first_line
from ..core.files import digest, write_text
from ..core.job import job_of
from ..core.run_folder import RunFolder
from ..eval.findings import is_estimate
from ..eval.pages.page import Section, page_parts
from ..eval.pages.plots import as_image
from ..eval.pages.responses_view import SHOWN
from .jobs import as_recipe

ESTIMATE = ("value", "low", "high", "n")
ID_LENGTH = 32


@contextmanager
def tracked(config: JobConfig, run: RunFolder) -> Generator[None]:
    """Send the run's metrics as they are logged, and its report at the end. A loop's stages are runs of their own."""
    job = job_of(config)
    if config.wandb.mode == "disabled" or job.stages:
        yield
        return
    import wandb

    folder = run.path.resolve()
    try:
        tracker: Any = wandb.init(
            **config.wandb.model_dump(),
            dir=folder,
            name=f"{folder.parent.name}/{folder.name}",
            id=_run_id(folder, (run.record() or {})["identity"]),
            resume="allow" if config.wandb.mode == "online" else None,
            job_type=job.name,
            config=as_recipe(config),
        )
    except wandb.Error as error:
        advice = f"If this run was deleted in W&B, remove {folder / 'wandb'} to log it as a new one"
        raise UserError(f"{first_line(error)}. {advice}", key="wandb") from error
    with tracker:
        tracker.define_metric("*", step_metric="step")
        run.metric_listeners.append(tracker.log)
        yield
        tracker.summary.update(run.summary())
        tracker.log({f"report/{title.replace('/', ' ')}": media for title, media in _media(run, job.name)})


def _run_id(folder: Path, identity: dict[str, Any]) -> str:
    """A random id, kept in the folder for resuming. W&B never takes the id of a deleted run again."""
    file = folder / "wandb" / f"id-v1-{digest(identity)}"
    if file.is_file() and len(kept := file.read_text(encoding="utf-8")) == ID_LENGTH:
        return kept
    derived = digest([str(folder), identity])  # A run that an earlier release began has this one.
    run_id = derived if any(folder.glob(f"wandb/*-{derived}")) else secrets.token_hex(ID_LENGTH // 2)
    file.parent.mkdir(exist_ok=True)
    write_text(file, run_id)
    return run_id


def _media(run: RunFolder, job: str) -> Iterator[tuple[str, Any]]:
    """The report's tables and plots one by one, and the page itself."""
    import wandb
    from PIL import Image

    def numbers(cell: Any) -> list[Any]:
        if is_estimate(cell):
            return [cell[key] for key in ESTIMATE]
        return [None if cell is None else float(cell), None, None, None]

    section, summary = Section.of(job, job, run.path, run.summary()), run.summary()
    for table in section.tables:
        rows: list[Any] = [[name, *numbers(cell)] for name, cell in table.rows.items()]
        yield table.title, wandb.Table(["name", *ESTIMATE], rows)
    for grid in section.grids:
        rows = [[name, column, *numbers(cell)] for name, row in grid.rows.items() for column, cell in row.items()]
        yield grid.title, wandb.Table(["row", "column", *ESTIMATE], rows)
    for title, figure in section.figures.items():
        yield f"plot of {title}", wandb.Image(Image.open(io.BytesIO(as_image(figure, "png"))))
    if section.worst:
        rows = [list((row | {"id": str(row["id"])}).values()) for row in section.worst]
        yield "worst mistakes", wandb.Table(list(section.worst[0]), rows)
    if section.responses:
        rows = [[row["title"], *response.values()] for row in section.responses for response in row["responses"]]
        yield "sampled responses", wandb.Table(["of", *SHOWN], rows)
    if summary.get("findings"):
        yield "findings", wandb.Table(["finding"], [[line] for line in summary["findings"]])
    yield "page", wandb.Html("".join(page_parts(run, job, summary)), inject=False, data_is_not_path=True)
