"""What the jobs that train on preferences have in common: the choice of rows, and accuracy on held-out pairs."""

import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ...core import ranks
from ...core.errors import RunError, UserError
from ...core.files import write_jsonl
from ...core.job import Findings
from ...core.run_folder import LEFT_OUT_FILE, VALIDATIONS_FILE, RunFolder
from ...data.cleaning.selection import Selection, SelectionConfig, select
from ...data.ratings import RATING_COLUMNS, Scale, scales_of, with_targets
from ...data.records import Group
from ...stats.significance import sign_beyond_chance
from ...stats.wording import figure, listed, percent
from ..checkpointing.checkpoints import has_checkpoint
from ..engine.config import TrainConfig
from ..engine.inference import Values, values_of_rows
from ..engine.tokenised import Tokenised
from ..engine.trainer import Engine
from ..summary import TrainingSummary, counted, with_interval
from .pair_data import PairData, PairSet
from .validation import Validation

log = logging.getLogger(__name__)

GATHERING = "gathered votes"


class PreferenceConfig(SelectionConfig, TrainConfig):
    @property
    def validates(self) -> bool:
        return bool(self.eval_data or self.validation_share)

    def selection(self, run: RunFolder) -> Selection:
        """The rows to train on. Those left out are listed in the run's folder."""
        path, resumes, as_begun = run.path / LEFT_OUT_FILE, has_checkpoint(run), {}
        if resumes and not run.began_with(GATHERING):
            as_begun["gather_votes"] = False
            if not path.exists():
                log.warning("This run began on all its rows, duplicates and leaks included, and goes on with them.")
                return select(self.model_copy(update=as_begun | {"remove": []}))
        selection = select(self.model_copy(update=as_begun))
        if ranks.is_first():
            write_jsonl(path, selection.left_out)
            if not resumes:
                run.begin_with(GATHERING)
        return selection


class RatingsConfig(PreferenceConfig):
    """For the jobs that also learn from thumbs and ratings on single responses."""

    rating_scale: Scale | None = None
    """The worst and the best of the ratings on single responses, as [1,5]; by default each source's range."""

    @property
    def takes_ratings(self) -> bool:
        return True

    def with_targets(self, rows: Sequence[Group], key: str) -> tuple[Sequence[Group], str | None]:
        scales = scales_of(rows, self.rating_scale)
        if self.rating_scale and not scales and key == "data" and not self.eval_data:
            raise UserError(f"no row has a number in {', '.join(RATING_COLUMNS)}", key="rating_scale")
        guessed = listed([f"from {worst:g} to {best:g}" for worst, best in scales.values() if not self.rating_scale])
        return with_targets(rows, scales), guessed and f"Ratings were taken to run {guessed}. rating_scale sets that."

    def identity(self) -> dict[str, Any]:
        return super().identity() | ({"rating_scale": list(self.rating_scale)} if self.rating_scale else {})


def value_table(engine: Engine, label: str, rows: Sequence[Tokenised], values: Values) -> Tensor:
    """[rows, responses]: the `values` of each row, padded with zeros. One that is not finite stops the run."""
    table = pad_sequence(list(map(torch.tensor, values_of_rows(engine, label, rows, values))), batch_first=True).float()
    if bad := [str(rows[index].id) for index in (~table.isfinite().all(1)).nonzero()[:10, 0].tolist()]:
        raise RunError(f"The {label} is not finite for row {', '.join(bad)}.")
    return table


class HeldOut:
    """Held-out pairs, and what the model makes of them. That is computed once for each state of the weights."""

    def __init__(self, pairs: PairSet, rewards: Callable[[Engine, Sequence[Tokenised]], Tensor]) -> None:
        """`rewards` gives [pairs, 2], for the chosen and the rejected response."""
        self.pairs, self.validation = pairs, Validation(pairs.groups, [pair.tokens.truncated for pair in pairs.pairs])
        self._compute = rewards
        self._latest: tuple[tuple[int, bool], Tensor] | None = None

    def rewards(self, engine: Engine) -> Tensor:
        weights = engine.weights_version
        if self._latest is None or self._latest[0] != weights:
            self._latest = weights, self._compute(engine, self.pairs.pairs)
        return self._latest[1]

    def margins(self, engine: Engine) -> NDArray:
        chosen, rejected = self.rewards(engine).double().unbind(1)
        return (chosen - rejected).numpy()


def report_validation(engine: Engine, measures: dict[str, Any]) -> dict[str, Any]:
    """Append a validation's measures to the run's file, and return those that are logged as metrics."""
    if ranks.is_first():
        engine.run.append(VALIDATIONS_FILE, [{"step": engine.state.global_step} | measures])
    main = measures if "accuracy" in measures else measures["ratings"]
    log.info("Validation, step %d: accuracy %s.", engine.state.global_step, percent(main["accuracy"]))
    metrics = with_interval("accuracy", main["accuracy"]) | {"longer": main["longer"]["accuracy"]["value"]}
    for name in ("languages", "domains", "strengths"):
        metrics |= {f"{name}/{label}": estimate["value"] for label, estimate in main.get(name, {}).items()}
    if "ratings" in measures and main is measures:
        metrics |= with_interval("ratings_accuracy", measures["ratings"]["accuracy"])
    return metrics


def summarise(engine: Engine, data: PairData, measures: Callable[[Engine], dict[str, Any]]) -> TrainingSummary:
    """The counts of the rows, and the `measures` of the held-out pairs if there are any."""
    summary = counted(data.train.counts, engine.state.global_step)
    if data.held_out or data.rated_held_out:
        summary["validation"] = (data.held_out.counts if data.held_out else {}) | measures(engine)
    if data.note:
        summary["note"] = data.note
    return summary


def accuracy_findings(summary: TrainingSummary, beside_length: bool = True) -> Findings:
    """The validation accuracy, or where nothing is held out the margin in training."""
    validation = summary.get("validation", {})
    for figures, on_what in ((validation, ""), (validation.get("ratings", {}), ", on rated responses")):
        if "accuracy" in figures:
            yield f"validation accuracy{on_what}", figures["accuracy"]
        if beside_length and "longer" in figures:
            yield f"accuracy of picking the longer{on_what}", figures["longer"]["accuracy"]
    if not validation and "last_steps" in summary and summary["last_steps"]["margin"]["n"]:
        yield "training margin, last steps", summary["last_steps"]["margin"]


def accuracy_conclusions(summary: TrainingSummary) -> Iterator[str]:
    """Say whether a reward model knows more than "pick the longer"."""
    validation = summary.get("validation", {})
    if "accuracy" in validation:
        yield _beside_length(validation, f"of {validation['accuracy']['n']:,} held-out pairs right")
    if ratings := validation.get("ratings"):
        yield _beside_length(
            ratings, f"right of the pairs among {ratings['rated']:,} held-out responses that are rated differently"
        )


def _beside_length(figures: dict[str, Any], of_what: str) -> str:
    accuracy, gain = figures["accuracy"], figures["gain_over_longer"]
    sign = sign_beyond_chance(gain)
    size = figure(gain, ".1f", " points", 100 * sign)
    standing = {1: f"beats it by {size}", 0: "cannot be told from it", -1: f"is behind it by {size}"}[sign]
    return (
        f"The reward model gets {percent(accuracy)} {of_what}. Picking the longer "
        f"response gets {percent(figures['longer']['accuracy'])}, and the model {standing}."
    )
