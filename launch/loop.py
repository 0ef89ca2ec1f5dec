"""The `loop` job: rounds of stages, each a job in a folder of its own, and the promotion of each round's policy."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..core.config import STAGE_REFERENCE, JobConfig, PaidJobConfig, nested_identity
from ..core.errors import UserError
from ..core.job import Job
from ..core.run_folder import RunFolder
from . import gpu_memory, reuse
from .jobs import job_of
from .runner import Result, run_in
from .stages import Stages, StagesConfig

log = logging.getLogger(__name__)


class LoopConfig(StagesConfig):
    """Each key but `out` is the default of every stage that has it."""

    def model_post_init(self, context: Any) -> None:
        stages: dict[str, Any] = self.stage_configs()
        if not stages:
            raise UserError("there is none to run", key="stages")
        self.stage_configs(Path("out"))
        for name, launch in ((name, stage.launch) for name, stage in stages.items()):
            if launch.kind == "local" and launch.nodes > 1:
                raise UserError("a loop starts several nodes only with launch=slurm", key=f"stages.{name}.launch.nodes")
            if not launch.submit:
                raise UserError(
                    "a stage's script needs the results before it. Print a single job's", key="launch.submit"
                )
        if self.out and self.model:
            out, model = (Path(own).expanduser().resolve() for own in (self.out, self.model))
            if model == out or any(model.is_relative_to(out / name) for name in stages):
                raise UserError("holds `model`, which this loop would replace. Choose a new folder", key="out")
        if self.promotes:
            self.gates.check(self.candidate(), list(stages))
        if self.rounds > 1:
            self._check_rounds(stages)

    def _check_rounds(self, stages: dict[str, Any]) -> None:
        renewed, compared = self.renewed(), self.candidate().compared
        if (
            compared
            and compared[0] not in renewed
            and (self.gates.no_language_worse or self.gates.max_length_growth is not None)
        ):
            raise UserError(
                f"stages.{compared[0]}.model: must be {self.start()}, for the gates to judge each round by the last"
            )
        for name, stage in stages.items():
            if job_of(stage).name != "pairs":
                continue
            if name not in renewed:
                log.warning("stages.%s does not sample %s, so no round samples the newest policy.", name, self.start())
            elif stage.samples or stage.sampling.url:
                raise UserError(
                    "later rounds sample the newest policy, which no file or server has", key=f"stages.{name}"
                )

    def identity(self) -> dict[str, Any]:
        keys: dict[str, Any] = {}
        for name, config in self.stage_configs().items():
            keys |= {f"stages.{name}.job": job_of(config).name} | nested_identity(f"stages.{name}", config)
        if self.promotes:
            keys |= {"rounds": self.rounds, "promote": self.candidate().stage} | nested_identity("gates", self.gates)
        return keys


def loop(config: LoopConfig, run: RunFolder) -> dict[str, Any]:
    # Without `out`, a changed setting means a new folder, beside those that have the unchanged stages.
    others = [] if config.out else sorted(run.path.parent.iterdir())
    results: dict[str, Result] = {}
    earlier: list[Stages] = []
    rounds, policy = [], None
    for number in range(1, config.rounds + 1):
        earlier.append(stages := config.stage_configs(run.path, earlier, policy and str(run.path / policy)))
        folders = {name: Path(str(stage.out)).name for name, stage in stages.items()}
        for name, stage in stages.items():
            if folders[name] not in results:
                results[folders[name]] = _run_stage(name, stage, others)
        if config.promotes:
            candidate = config.candidate()
            gates = config.gates.verdicts(candidate, {name: results[own].summary for name, own in folders.items()})
            promoted = all(gate["passed"] for gate in gates)
            rounds.append({"round": number, "promoted": promoted, "gates": gates, "stages": folders})
            policy = folders[candidate.stage] if promoted else policy
            log.info(_outcome(rounds[-1]))
    summary: dict[str, Any] = {
        "jobs": {name: result.job for name, result in results.items()},
        "stages": {name: result.summary for name, result in results.items()},
    }
    last = f"The loop's policy is that of {policy}." if policy else "No policy was promoted."
    return summary | (
        {"rounds": rounds, "policy": policy, "findings": [*map(_outcome, rounds), last]} if rounds else {}
    )


def _run_stage(name: str, stage: JobConfig, other_loops: list[Path]) -> Result:
    try:
        folder, identity = Path(str(stage.out)), stage.identity()
        reuse.prepare(folder, job_of(stage).name, identity, other_loops)
        result = run_in(stage, identity, RunFolder(folder))
    except UserError as error:
        raise UserError(str(error), key=f"stages.{name}") from error
    gpu_memory.release()
    return result


def _outcome(own: dict[str, Any]) -> str:
    reasons = "; ".join(gate["reason"] for gate in own["gates"] if not gate["passed"])
    return f"Round {own['round']} was " + ("promoted." if own["promoted"] else f"not promoted: {reasons}.")


def forecast(config: LoopConfig) -> dict[str, Any]:
    """Empty for a stage that has no dry run, or whose rows come from a stage that has not finished in `out`."""
    folder, spent = Path(config.out or "out"), {}
    for (name, stage), placed in zip(
        config.stage_configs().items(), config.stage_configs(folder).values(), strict=True
    ):
        inputs = [earlier for _, earlier in STAGE_REFERENCE.findall(str(stage.model_dump(include={"data"})))]
        records = [RunFolder(folder / earlier).record() if config.out else None for earlier in inputs]
        if isinstance(stage, PaidJobConfig) and all(record and record["status"] == "finished" for record in records):
            spent |= {f"stages.{name}.{key}": own for key, own in job_of(stage).forecast(placed).items()}
        elif isinstance(stage, PaidJobConfig) or any(hasattr(own, "judge") for own in _rewards(stage)):
            spent[f"stages.{name}"] = {}
    return spent | ({"any round after the first": {}} if spent and config.rounds > 1 else {})


def _rewards(config: Any) -> Iterator[Any]:
    """Those of a stage, of its monitor, and inside them."""
    keys = ("reward", "monitor", "second_reward", "training_reward", "base")
    for inner in filter(None, [*(getattr(config, key, None) for key in keys), *getattr(config, "parts", {}).values()]):
        yield inner
        yield from _rewards(inner)


JOB = Job("loop", LoopConfig, loop, forecast=forecast, stages=lambda config: config.stage_configs().values())
