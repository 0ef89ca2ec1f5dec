import pytest
import real_vllm

VOWEL_SHARE = "sum(c in 'aeiou' for c in r) / max(len(r), 1)"


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    assert (real_vllm.ENVIRONMENT / "installed").exists(), "`make test-vllm` installs vLLM for these tests."
    return real_vllm.save(tmp_path_factory.mktemp("policy"))


@pytest.fixture(scope="session")
def server(model, tmp_path_factory):
    """One for many jobs, each of which has to leave it as it was."""
    flags = ["--enable-lora", "--logprobs-mode=processed_logprobs", "--no-enable-chunked-prefill"]
    log = tmp_path_factory.mktemp("server") / "log"
    with real_vllm.serving(model, *flags, variables=real_vllm.FOR_TRAINING, log=log) as url:
        yield url


@pytest.fixture
def small(model, preferences, function_reward):
    """The keys of a small on-policy job."""
    keys = ["sampling.max_new_tokens=6", "batch_size=4", "trainer.learning_rate=1e-2", "sampling.temperature=0.9"]
    keys += ["trainer.activation_checkpointing=false"]
    return [*keys, f"model={model}", f"data={preferences}", *function_reward(VOWEL_SHARE)]
