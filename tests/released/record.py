"""Records the runs in tests/fixtures/v1/training with the released commit. From the root of a clone:

    mkdir -p /tmp/released/prefloop && git archive 574c8ff | tar -x -C /tmp/released/prefloop
    PYTHONPATH=/tmp/released:/tmp/released/prefloop/tests/support .venv/bin/python tests/released/record.py NEW_FOLDER

The stored runs are never recorded again to make a test pass. This script says what they are, and helps to add one.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import chdir
from pathlib import Path
from random import Random

import tiny
import weights

import prefloop.train
from prefloop.launch.recipes import load_recipe
from prefloop.launch.runner import run_job

SIZES = {"hidden_size": 16, "intermediate_size": 32, "head_dim": 4, "tie_word_embeddings": True}
WORDS = ["yes", "no", "it", "is", "not", "the", "in", "a"]
REWARD = '''def reward(prompt, responses):
    """Vowels and length count, and some responses get no score."""
    return [None if len(r) % 7 == 6 else sum(map(r.count, "aeiou")) / 4 - len(r) / 20 for r in responses]
'''

# With its usual epsilon, Adam makes whole steps of the rounding in a gradient that should be 0. With this one, a
# weight's rounding is about that of its gradient. The learning rate decays linearly.
COMMON = weights.trainer_keys(
    learning_rate=0.01, adam_epsilon=0.01, weight_decay=0.1, max_steps=4, save_steps=2, save_total_limit=9
)
EVALUATED = ["trainer.eval_strategy=steps", "trainer.eval_steps=2"]
MONITORED = ["monitor.data=inputs/held_out.jsonl", "monitor.every=2"]
ON_POLICY = ["model=inputs/policy", "data=inputs/pairs.jsonl", "batch_size=3", "sampling.max_new_tokens=8", *MONITORED]
HELD_OUT = "eval_data=inputs/held_out.jsonl"
# Each job has an epoch of three steps, the last of them short. So the checkpoint is in the middle of an epoch, and the
# fourth step begins the next.
JOBS = {
    "sft": ["model=inputs/policy", "data=inputs/responses.jsonl", "batch_size=5", HELD_OUT, *EVALUATED],
    "rm": ["model=inputs/scorer", "data.sources=[inputs/tied.jsonl,inputs/ranked.jsonl]", "batch_size=3", HELD_OUT],
    "dpo": ["model=inputs/policy", "data=inputs/pairs.jsonl", "batch_size=3", HELD_OUT, *EVALUATED],
    "ppo": ON_POLICY,
    "rloo": ON_POLICY,
    "genrm": [
        *("model=inputs/judge", "data=inputs/verdicts.jsonl", "eval_data=inputs/held_out_verdicts.jsonl", *EVALUATED),
        *("batch_size=4", "sampling.n=5", "sampling.max_new_tokens=20"),
    ],
}
KINDS = {"whole": [], "lora": ["lora.rank=2", "lora.alpha=8"], "zero3": ["deepspeed=zero3"]}

FUNCTION = ["reward=function", "reward.target=inputs/reward.py:reward"]
SCORER = ["reward=model", "reward.path=inputs/scorer"]
SHAPED = ["reward_scaling=running", "reward_clip=1.5", "missing_end_penalty=0.3", "kl_target=0.5", "kl_horizon=50"]
# Between them, the runs write every kind of file that a checkpoint can hold.
OPTIONS = {
    "sft-zero3": ["trainer.lr_scheduler_type=cosine"],
    "rm-whole": ["model=inputs/policy", "centring=0.01"],
    "rm-lora": ["style_term=true"],
    "rm-zero3": ["loss=margin", "use_ties=true"],
    "dpo-whole": [
        *(*MONITORED, "monitor.sampling.max_new_tokens=8"),
        *("monitor.training_reward=model", "monitor.training_reward.path=inputs/scorer"),
    ],
    "dpo-zero3": ["loss=length_normalised", "beta=1", "ce_reduction=sum"],
    "ppo-whole": [*FUNCTION, *SHAPED, "mini_batches=2", "sampling.temperature=1.2"],
    "ppo-lora": [*SCORER, "critic=model", "critic.learning_rate=0.005"],
    "ppo-zero3": [*FUNCTION, "reward_scaling=running", "critic.learning_rate=0.02"],
    "rloo-whole": [*FUNCTION, *SHAPED, "sampling.temperature=1.2"],
    "rloo-lora": SCORER,
    "rloo-zero3": [*FUNCTION, "reward_scaling=running"],
    "genrm-lora": ["sampling.temperature=0.9"],
    # A warm start takes the job's optimiser, but not its epsilon.
    "genrm-warm_start": [
        *("trainer.optim=sgd", "trainer.learning_rate=0.05"),
        *("warm_start.enabled=true", "warm_start.learning_rate=0.01", "warm_start.batch_size=3"),
    ],
}
CASES = [*(f"{job}-{kind}" for job in JOBS for kind in KINDS), "genrm-warm_start"]
# No run reads these, and the scripts are DeepSpeed's.
NOT_STORED = (".lock", "report.html", "checkpoint-4", "training_args.bin", "zero_to_*.py")


def run(job, *keys):
    return run_job(load_recipe(job, *keys))


def phrase(random, most):
    return " ".join(random.choices(WORDS, k=random.randint(1, most)))


def prompt(random, index):
    messages = [{"role": "user", "content": f"Is {index} {phrase(random, 12)}?"}]
    earlier = [{"role": "user", "content": "Ready?"}, {"role": "assistant", "content": "yes"}]
    return earlier + messages if index % 3 == 2 else messages


def pairs(indices):
    for index in indices:
        random = Random(index)
        chosen, rejected = f"yes {phrase(random, 3)}", f"no {phrase(random, 4)}"
        yield {"prompt": prompt(random, index), "chosen": chosen, "rejected": rejected, "strength": 1 + index % 3}


def responses(counts):
    for index, count in enumerate(counts):
        random = Random(1000 + index)
        yield {"prompt": prompt(random, index), "responses": [phrase(random, 4) for _ in range(count)]}


def verdicts(indices):
    """The labels are random, so that a model which has learnt their form still gives all six verdicts."""
    for index in indices:
        random = Random(index)
        score = random.choice([-3, -2, -1, 1, 2, 3])
        yield {
            "context": f"Is {index} {phrase(random, 12)}?",
            "response1": f"yes {phrase(random, 4)}",
            "response2": f"no {phrase(random, 4)}",
            "overall_preference": score,
            "individual_preference": [{"score": score, "reasoning": random.choice(["Hm:", "Thus:"])}],
        }


def write_inputs():
    """The rows, the reward, and starting models that have learnt to end their answers and to give verdicts."""
    (inputs := Path("inputs")).mkdir()
    (inputs / "reward.py").write_text(REWARD)
    *decided, tie = pairs(range(8))
    ranked = {"prompt": "Which is it?", "chosen": ["yes", "yes it is"], "rejected": ["no it is not"]}
    tiny.write_rows(inputs / "pairs.jsonl", [*decided, decided[0]])
    tiny.write_rows(inputs / "tied.jsonl", [*decided[:6], tie | {"strength": 0}])
    tiny.write_rows(inputs / "ranked.jsonl", [ranked])
    tiny.write_rows(inputs / "held_out.jsonl", pairs(range(100, 105)))
    tiny.write_rows(inputs / "responses.jsonl", responses([4, 3, 2, 1, 1]))
    tiny.write_rows(inputs / "verdicts.jsonl", verdicts(range(11)))
    tiny.write_rows(inputs / "held_out_verdicts.jsonl", verdicts(range(100, 103)))

    tiny.save(inputs / "scorer", scorer=True, **SIZES)
    start = tiny.save("random", **SIZES)
    answers = tiny.write_rows(Path("answers.jsonl"), responses([1] * 200))
    run("sft", f"model={start}", f"data={answers}", "batch_size=2", "trainer.learning_rate=0.02", "out=policy")
    shutil.copytree("policy/model", inputs / "policy")
    lessons = tiny.write_rows(Path("lessons.jsonl"), verdicts(range(200, 600)))
    keys = [f"warm_start.{key}" for key in ("enabled=true", "batch_size=2", "learning_rate=0.02")]
    keys += ["batch_size=2", "trainer.max_steps=1", "sampling.max_new_tokens=20"]
    run("genrm", f"model={start}", f"data={lessons}", *keys, "out=judge")
    shutil.copytree("judge/warm_start/model", inputs / "judge")


def record(case):
    job, kind = case.split("-")
    os.environ["PREFLOOP_CACHE"] = str(Path("caches", case).resolve())
    folder = run(job, *COMMON, *JOBS[job], *KINDS.get(kind, []), *OPTIONS.get(case, []), f"out={case}").folder
    steps = [row for row in tiny.read_rows(folder / "metrics.jsonl") if "loss" in row]
    assert [row["epoch"] for row in steps] == [1 / 3, 2 / 3, 1, 4 / 3], case
    assert all(row["grad_norm"] > 0.01 and not row.get("groups_without_signal") for row in steps), case


def store(name, destination):
    """Copy a folder, with its paths made relative."""
    shutil.copytree(name, destination / name, ignore=shutil.ignore_patterns(*NOT_STORED))
    here = str(Path.cwd())
    for file in filter(Path.is_file, (destination / name).rglob("*")):
        if file.suffix in (".json", ".md"):
            file.write_text(file.read_text("utf-8").replace(f"{here}/", ""), "utf-8")
        for place in (here, sys.prefix, str(Path(prefloop.train.__file__).parents[2])):
            assert place.encode() not in file.read_bytes(), f"{file} names {place}"


def record_all(destination):
    for case in CASES:
        if not case.endswith("zero3"):
            record(case)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    subprocess.run([*torchrun, __file__], check=True)
    for name in ("inputs", *CASES):
        store(name, destination)


def main():
    release = os.environ["PYTHONPATH"].split(os.pathsep)[0]
    assert Path(prefloop.train.__file__).is_relative_to(release), f"{prefloop.train.__file__} is not in {release}"
    if "RANK" in os.environ:
        for job in JOBS:
            record(f"{job}-zero3")
        return
    destination = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        os.environ["PREFLOOP_CACHE"] = f"{scratch}/caches/inputs"
        write_inputs()
        record_all(destination)


if __name__ == "__main__":
    main()
