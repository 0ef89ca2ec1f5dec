"""Every training job computes what the released commit did, and takes up the runs that it left. See record.py."""

import json
import shutil
from pathlib import Path

import pytest
import tiny
import weights

STORED = Path(__file__).parents[1] / "fixtures/v1/training"
JOBS = ("sft", "rm", "dpo", "ppo", "rloo", "genrm")
WHOLE, LORA, ZERO3 = ([f"{job}-{kind}" for job in JOBS] for kind in ("whole", "lora", "zero3"))
CASES = [*WHOLE, *LORA, *ZERO3, "genrm-warm_start"]
LOGS = ("metrics", "rollouts", "validations", "validation_scores", "monitor_samples", "left_out")


def slow_but_for(quick, cases=CASES):
    return [case if case in quick else pytest.param(case, marks=pytest.mark.slow) for case in cases]


@pytest.fixture(autouse=True)
def _inputs(_in_a_scratch_folder):
    shutil.copytree(STORED / "inputs", "inputs")


@pytest.fixture
def run_case(run, on_two_ranks):
    """Runs a stored config, on as many ranks as it was recorded with."""
    return lambda case, *keys: (on_two_ranks if case in ZERO3 else run)(str(STORED / case / "config.yaml"), *keys)


def differences(actual, recorded, place, tolerance):
    """Where JSON values disagree. `actual` may have more keys than were recorded."""
    if isinstance(recorded, dict) and isinstance(actual, dict):
        for key, value in recorded.items():
            # On another kind of CPU, the release itself gives these two up to 1.5e-5 from its recording.
            allowed = max(tolerance, 5e-5) if key in ("grad_norm", "scores") else tolerance
            yield from differences(actual.get(key, "missing"), value, f"{place}.{key}", allowed)
    elif isinstance(recorded, list) and isinstance(actual, list) and len(actual) == len(recorded):
        for index, (ours, theirs) in enumerate(zip(actual, recorded, strict=True)):
            yield from differences(ours, theirs, f"{place}[{index}]", tolerance)
    elif actual != (pytest.approx(recorded, abs=tolerance, rel=tolerance) if type(recorded) is float else recorded):
        yield f"{place} is {actual}, and was {recorded}"


def read_log(folder, name):
    """A log's rows, without what chance or the dealing of work to ranks decides."""
    rows = tiny.read_rows(folder / f"{name}.jsonl")
    if name == "rollouts":
        rows.sort(key=lambda row: [row.get(key) for key in ("step", "id", "swapped", "reply", "response")])
    if name == "metrics" and folder.name.startswith("dpo"):
        # In the first step the policy is its reference, so every margin is 0 and rounding decides which are above it.
        del next(row for row in rows if "loss" in row)["accuracy"]
    if name == "metrics" and folder.name.startswith("sft"):
        # The release averaged these by example and counted the rows that filled a rank's pass, so only their names are
        # held to it. tests/train/test_sft.py and test_engine.py check their values.
        for row in rows:
            row |= dict.fromkeys(row.keys() & {"entropy", "mean_token_accuracy", "num_tokens"}, "logged")
    return rows


def assert_as_recorded(case):
    found = []
    for name in LOGS:
        if (STORED / case / f"{name}.jsonl").exists():
            found += differences(read_log(Path(case), name), read_log(STORED / case, name), name, 1e-5)
    summaries = [json.loads((folder / case / "summary.json").read_bytes()) for folder in (Path(), STORED)]
    found += differences(*summaries, "summary", 1e-4)  # An interval over two steps magnifies their rounding.
    report = "\n".join(found[:40])
    print(report)  # If the weights differ too, this shows from which step on.
    weights.assert_same(case, STORED / case)
    assert not found, report


def copy_as_killed(case):
    """The stored run, as a kill after its second step would have left it."""
    shutil.copytree(STORED / case, case)
    weights.interrupt(case, after=2)
    for name in ("summary.json", "validation_scores.jsonl"):
        Path(case, name).unlink(missing_ok=True)
    # A run that started again would end with the same weights, but would log its first step anew.
    first, *later = tiny.read_rows(Path(case, "metrics.jsonl"))
    tiny.write_rows(Path(case, "metrics.jsonl"), [first | {"before_the_kill": True}, *later])


def assert_resumed(case):
    assert "before_the_kill" in tiny.read_rows(Path(case, "metrics.jsonl"))[0]


def contents(folder):
    files = [file for file in Path(folder).rglob("*") if file.is_file() and file.name != ".lock"]
    return {file.relative_to(folder): file.read_bytes() for file in files}


@pytest.mark.parametrize("case", CASES)
def test_the_steps_after_the_checkpoint_moved_the_weights_far_beyond_the_tolerance(case):
    checkpoint, final = weights.saved(STORED / case / "checkpoints/checkpoint-2"), weights.saved(STORED / case)
    assert weights.largest_change(final, checkpoint) > 5e-4


@pytest.mark.parametrize("case", slow_but_for(WHOLE))
def test_a_fresh_run_gives_the_recorded_logs_and_weights(run_case, case):
    run_case(case, *["style_by=[]"] * (case == "rm-lora"))  # The release had one style term for both its sources.
    assert_as_recorded(case)


@pytest.mark.parametrize("case", slow_but_for([*LORA, "dpo-zero3"]))
def test_a_recorded_checkpoint_resumes_to_the_recorded_logs_and_weights(run_case, case):
    copy_as_killed(case)
    run_case(case)
    assert_resumed(case)
    assert_as_recorded(case)


@pytest.mark.parametrize("case", slow_but_for([], ZERO3))
def test_a_recorded_checkpoint_of_two_ranks_resumes_in_one_process(run, case):
    copy_as_killed(case)
    run(f"{case}/config.yaml", "deepspeed=none", "launch.processes=1")
    assert_resumed(case)
    weights.assert_same(case, STORED / case)


@pytest.mark.parametrize("case", CASES)
def test_a_finished_run_is_recognised_and_left_as_it_is(run, case):
    shutil.copytree(STORED / case, case)
    Path(case, "report.html").write_text("The release's page, which is not stored.")
    before = contents(case)
    result = run(f"{case}/config.yaml")
    assert (result.folder, result.summary) == (Path(case), json.loads((STORED / case / "summary.json").read_bytes()))
    assert contents(case) == before


def test_finished_runs_are_reported(run):
    for case in WHOLE:
        shutil.copytree(STORED / case, case)
    page = (run("report", f"runs=[{','.join(WHOLE)}]").folder / "report.html").read_text()
    assert [case for case in WHOLE if case not in page] == []
