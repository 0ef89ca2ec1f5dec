import shutil
from pathlib import Path

import numpy as np
import pytest
import tiny
import weights

from prefloop.core.errors import UserError
from prefloop.launch.recipes import load_recipe


@pytest.mark.parametrize(
    ("job", "lora"),
    [
        ("rm", "none"),
        pytest.param("dpo", "none", marks=pytest.mark.slow),
        ("dpo", "default"),
        pytest.param("ppo", "none", marks=pytest.mark.slow),
    ],
)
def test_each_checkpoint_gets_the_figures_that_bench_gives_it(run, policy, preferences, function_reward, job, lora):
    random = np.random.default_rng(0)
    texts = [" ".join(random.choice(["yes", "no", "it", "is", "not"], 4)) + f" {n}" for n in range(96)]
    rows = [
        {"prompt": f"Q{n}", "chosen": texts[n : n + 3], "rejected": texts[n + 3 : n + 6], "language": f"l{n % 4}"}
        for n in range(0, 96, 6)
    ]
    data = tiny.write_rows(Path("rows.jsonl"), rows)
    keys = weights.trainer_keys(learning_rate=1e-2, max_steps=3, save_steps=2)
    keys += [f"model={policy}", f"data={preferences}", "batch_size=3", f"lora={lora}"]
    keys += [*function_reward("len(r)"), "sampling.max_new_tokens=4"] if job == "ppo" else []
    result = run(job, *keys, f"benchmarks.rm_bench={data}", out="whole")
    logged = {
        row["step"]: row for row in tiny.read_rows(Path("whole/metrics.jsonl")) if "bench/rm_bench/overall" in row
    }
    assert list(logged) == [2, 3]
    for step, row in logged.items():
        reward = (
            f"reward={'model' if job == 'rm' else 'implicit'}",
            f"reward.path=whole/checkpoints/checkpoint-{step}",
        )
        expected = run("bench", *reward, benchmark="rm_bench", data=data).summary
        assert row["bench/rm_bench/languages/l2"] == expected["languages"]["l2"]["value"]
        assert row["bench/rm_bench/overall_low"] == expected["overall"]["low"]
    assert result.summary["benchmarks"]["rm_bench"] == {"step": 3} | expected
    weights.assert_same("whole", run(job, *keys).folder, atol=1e-7)

    weights.interrupt(shutil.copytree("whole", "cut"), after=2)
    run(job, *keys, f"benchmarks.rm_bench={data}", out="cut")
    assert Path("cut/benchmarks.jsonl").read_text() == Path("whole/benchmarks.jsonl").read_text()


def test_the_ways_to_name_benchmarks_and_their_mistakes(run, policy, preferences):
    keys = (f"model={policy}", f"data={preferences}")
    named = load_recipe("rm", *keys, "benchmarks=[judgebench,rewardbench2]").benchmarks
    assert [benchmark.data.sources[0].path for benchmark in named.values()] == [
        "ScalerLab/JudgeBench",
        "allenai/reward-bench-2",
    ]
    custom = load_recipe("rm", *keys, "benchmarks.own=偏好 (1).jsonl", "benchmarks.own.data.limit=3").benchmarks["own"]
    assert (custom.benchmark, custom.data.sources[0].path, custom.data.sources[0].limit) == (
        "preferences",
        "偏好 (1).jsonl",
        3,
    )
    with pytest.raises(UserError, match="rmbench is none of"):
        load_recipe("rm", *keys, "benchmarks=[rmbench]")
    with pytest.raises(UserError, match=r"benchmarks\.rm_bench\.data: row 0: RM-Bench has three"):
        run("rm", *keys, f"benchmarks.rm_bench={preferences}")


def test_the_summary_has_the_figures_of_the_best_checkpoint_where_that_is_the_model(run, policy, preferences):
    rows = [row | {"chosen": row["rejected"], "rejected": row["chosen"]} for row in tiny.preference_rows()]
    opposite = tiny.write_rows(Path("opposite.jsonl"), rows)
    keys = weights.trainer_keys(learning_rate=3e-3, max_steps=4, eval_steps=1, save_steps=4, eval_strategy="steps")
    keys += ["trainer.load_best_model_at_end=true", f"benchmarks.own={opposite}"]
    summary = run("rm", *keys, model=policy, data=preferences, eval_data=opposite).summary
    figures = summary["benchmarks"]["own"]
    assert summary["best_checkpoint"] == f"checkpoints/checkpoint-{figures['step']}" and figures["step"] < 4
    assert figures["overall"]["value"] == summary["validation"]["accuracy"]["value"]
