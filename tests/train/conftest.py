from functools import partial

import pytest

VOWEL_SHARE = "sum(c in 'aeiou' for c in r) / max(len(r), 1)"


@pytest.fixture
def align(run, policy, preferences, function_reward):
    """Runs a small `ppo` or `rloo` job. `reward` is an expression of the response `r`, or None for one in the keys."""

    def align(job, *arguments, reward=VOWEL_SHARE, **keys):
        small = ("sampling.max_new_tokens=6", "batch_size=4", f"model={policy}", f"data={preferences}")
        return run(job, *small, *(function_reward(reward) if reward else ()), *arguments, **keys)

    return align


@pytest.fixture
def ppo(align):
    return partial(align, "ppo")


@pytest.fixture
def rloo(align):
    return partial(align, "rloo")
