"""The `loop` job: rounds of stages, each a job in a folder of its own, and the promotion of each round's policy."""

import logging
from pathlib import Path
from typing import Any

from ..core.caching.held_inputs import recording_inputs
from ..core.config import STAGE_REFERENCE, Config, JobConfig, nested_identity
from ..core.context import changed_context
from ..core.errors import UserError, under_key
from ..core.job import Job, job_of, load_job
from ..core.run_folder import RunFolder
from ..data.sources import Names
from ..llm.judges import JudgeConfig
from ..train.pairs import PairsConfig
from . import gpu_memory, reuse
from .runner import Result, run_in
from .stages import Stages, StagesConfig

log = logging.getLogger(__name__)


class LoopConfig(StagesConfig):
    """Each key but `out` is the default of every stage that has it."""

    conclude_with: Names = []
    """Stages whose results, in a few sentences, are printed in place of all figures, and open the report."""

    def model_post_init(self, context: Any) -> None:
        """Check every stage, so that a mistake in a late one is found before the first has run."""
        stages = self.stage_configs()
        if not stages:
            raise UserError("there is none to run", key="stages")
        self.stage_configs(Path("out"))  # Some references are checked only when the stages get folders.
        for name, stage in stages.items():
            if stage.launch.kind == "local" and stage.launch.nodes > 1:
                raise UserError("a loop starts several nodes only with launch=slurm", key=f"stages.{name}.launch.nodes")
            if not stage.launch.submit:
                raise UserError(
                    "a stage's script needs the results before it. Print a single job's", key="launch.submit"
                )
        if unknown := [name for name in self.conclude_with if name not in self.stages]:
            raise UserError(f"{unknown[0]} is none of the stages {', '.join(stages)}", key="conclude_with")
        if self.out and self.model:
            out, model = Path(self.out).expanduser().resolve(), Path(self.model).expanduser().resolve()
            if model == out or any(model.is_relative_to(out / name) for name in stages):
                raise UserError("holds `model`, which this loop would replace. Choose a new folder", key="out")
        if self.promotes:
            self.gates.check(self.candidate(), list(stages))
        if self.rounds > 1:
            self._check_rounds(stages)

    def _check_rounds(self, stages: Stages) -> None:
        """Check that later rounds sample the newest policy, and are compared with it."""
        renewed, compared = self.renewed(), self.candidate().compared
        gates_compare = self.gates.no_language_worse or self.gates.max_length_growth is not None
        if compared and gates_compare and compared[0] not in renewed:
            raise UserError(
                f"must be {self.start()}, for the gates to judge each round by the last",
                key=f"stages.{compared[0]}.model",
            )
        for name, stage in stages.items():
            if not isinstance(stage, PairsConfig):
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
        return keys | ({"conclude_with": self.conclude_with} if self.conclude_with else {})


def loop(config: LoopConfig, run: RunFolder) -> dict[str, Any]:
    """Run each round's stages. A round's policy that passes the gates is where the next round starts."""
    # Without `out`, a changed setting means a new folder, beside those that have the unchanged stages.
    other_loops = [] if config.out else sorted(run.path.parent.iterdir())
    results: dict[str, Result] = {}  # By the name of the stage's folder, as is `policy`.
    policy: str | None = None
    earlier: list[Stages] = []
    rounds: list[dict[str, Any]] = []
    for number in range(1, config.rounds + 1):
        stages = config.stage_configs(run.path, earlier, policy and str(run.path / policy))
        earlier.append(stages)
        folders = {name: Path(str(stage.out)).name for name, stage in stages.items()}
        for name, stage in stages.items():
            if folders[name] not in results:
                run.note_stages([*results, folders[name]])
                results[folders[name]] = _run_stage(name, stage, other_loops)
        if config.promotes:
            candidate = config.candidate()
            summaries = {name: results[folder].summary for name, folder in folders.items()}
            gates = config.gates.verdicts(candidate, summaries)
            promoted = all(gate["passed"] for gate in gates)
            rounds.append({"round": number, "promoted": promoted, "gates": gates, "stages": folders})
            policy = folders[candidate.stage] if promoted else policy
            log.info(_outcome(rounds[-1]))
    summary: dict[str, Any] = {
        "jobs": {name: result.job for name, result in results.items()},
        "stages": {name: result.summary for name, result in results.items()},
    }
    if conclusions := _conclusions(config.conclude_with, earlier[-1], results):
        summary["conclusions"] = conclusions
    if rounds:
        conclusion = f"The loop's policy is that of {policy}." if policy else "No policy was promoted."
        summary |= {"rounds": rounds, "policy": policy, "findings": [*map(_outcome, rounds), conclusion]}
    return summary


def _conclusions(names: list[str], last_round: Stages, results: dict[str, Result]) -> dict[str, list[str]]:
    """The sentences of each named stage that was not skipped, by its folder's name."""
    said = {}
    for folder in (Path(str(last_round[name].out)).name for name in names if name in last_round):
        said[folder] = list(load_job(results[folder].job).conclusions(results[folder].summary))
        if not said[folder]:
            log.warning("conclude_with: %s has no result in sentences. Its figures are in the report.", folder)
    return {folder: sentences for folder, sentences in said.items() if sentences}


def _run_stage(name: str, stage: JobConfig, other_loops: list[Path]) -> Result:
    with under_key(f"stages.{name}"):
        with recording_inputs() as held:
            folder, identity = Path(str(stage.out)), stage.identity()
        reuse.prepare(folder, job_of(stage).name, identity, other_loops)
        with changed_context(held_inputs=held):
            result = run_in(stage, identity, RunFolder(folder))
    gpu_memory.release()
    return result


def _outcome(round_record: dict[str, Any]) -> str:
    if round_record["promoted"]:
        return f"Round {round_record['round']} was promoted."
    reasons = "; ".join(gate["reason"] for gate in round_record["gates"] if not gate["passed"])
    return f"Round {round_record['round']} was not promoted: {reasons}."


def forecast(config: LoopConfig) -> dict[str, Any]:
    """What the stages will spend, by the key of each LLM.

    A stage's entry is empty if it has no dry run, or if its rows come from a stage that has not finished in `out`.
    """
    placed = config.stage_configs(Path(config.out or "out"))
    spent: dict[str, Any] = {}
    for name, stage in config.stage_configs().items():
        forecast_of = job_of(stage).forecast
        if forecast_of and _has_its_rows(stage, config.out):
            spent |= {f"stages.{name}.{key}": figures for key, figures in forecast_of(placed[name]).items()}
        elif forecast_of or _has_a_judge(stage):
            spent[f"stages.{name}"] = {}
    if spent and config.rounds > 1:
        spent["any round after the first"] = {}
    return spent


def _has_its_rows(stage: JobConfig, loop_folder: str | None) -> bool:
    """Whether all stages that this one's `data` names have finished."""
    for _, earlier in STAGE_REFERENCE.findall(str(stage.model_dump(include={"data"}))):
        record = RunFolder(Path(loop_folder, earlier)).record() if loop_folder else None
        if not record or record["status"] != "finished":
            return False
    return True


def _has_a_judge(value: Any) -> bool:
    """Whether a judge is among these keys at any depth, as in the monitor's reward or a part of a mix."""
    if isinstance(value, JudgeConfig):
        return True
    return isinstance(value, Config | dict) and any(map(_has_a_judge, dict(value).values()))


JOB = Job("loop", LoopConfig, loop, forecast=forecast, stages=lambda config: config.stage_configs().values())
