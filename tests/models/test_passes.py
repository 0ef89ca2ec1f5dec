import copy

import pytest
import tiny
import torch
from peft import LoraConfig, get_peft_model

from prefloop.models import attention
from prefloop.models.adapters import ReorderedLinear, reorder_adapters
from prefloop.models.batching import infer, pack
from prefloop.models.passes import (
    TokenGroup,
    logprobs_and_states,
    sequence_scores,
    share_prompts,
    token_logprobs,
)

SHARING = sorted(attention.SHARING_ARCHITECTURES)
WITH_SCORE_HEAD = [name for name in SHARING if name != "granite"]


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(attention, "QUERY_BLOCK", 5)


def random_groups(shapes=((23, 9, 1, 12), (1, 4, 3), (6, 2)), seed=0):
    generator = torch.Generator().manual_seed(seed)
    ids = [[torch.randint(3, tiny.VOCABULARY, (n,), generator=generator) for n in shape] for shape in shapes]
    return [TokenGroup(prompt, responses) for prompt, *responses in ids]


def conversations(groups):
    return [(torch.cat([g.prompt, response])[None], len(response)) for g in groups for response in g.responses]


def plain_logprobs(model, groups):
    return [
        model(input_ids=ids, use_cache=False).logits[0, -n - 1 : -1].log_softmax(-1)[range(n), ids[0, -n:]]
        for ids, n in conversations(groups)
    ]


def plain_scores(model, groups):
    return torch.cat([model(input_ids=ids, use_cache=False).logits[0] for ids, _ in conversations(groups)])


def twins(plain, checkpointing=False, shares=True):
    ours = copy.deepcopy(plain).train()
    assert share_prompts(ours) == shares
    if checkpointing:
        ours.activation_checkpointing_enable()
    return plain, ours


def assert_same_values_and_gradients(plain, expected, ours, actual):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    weights = torch.linspace(-1, 2, len(expected)) / len(expected)
    (expected @ weights).backward()
    (actual @ weights).backward()
    gradients = [{name: p.grad for name, p in model.named_parameters() if p.requires_grad} for model in (ours, plain)]
    assert max(gradient.abs().max() for gradient in gradients[1].values()) > 1e-2
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=0)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("architecture", SHARING)
def test_shared_logprobs_and_gradients_equal_a_plain_forward(architecture, checkpointing):
    plain, ours = twins(tiny.model(architecture), checkpointing)
    groups = random_groups()
    expected, actual = plain_logprobs(plain, groups), token_logprobs(ours, groups)
    assert_same_values_and_gradients(plain, torch.cat(expected), ours, torch.cat(actual))


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("architecture", WITH_SCORE_HEAD)
def test_shared_rewards_and_gradients_equal_a_plain_forward(architecture, checkpointing):
    plain, ours = twins(tiny.model(architecture, scorer=True), checkpointing)
    groups = random_groups()
    assert_same_values_and_gradients(plain, plain_scores(plain, groups), ours, sequence_scores(ours, groups))


def test_adapters_get_the_same_gradients():
    settings = LoraConfig(lora_alpha=3, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
    plain, ours = twins(get_peft_model(tiny.model(), settings), checkpointing=True)
    reorder_adapters(ours)
    assert type(ours.model.model.layers[0].mlp.up_proj) is ReorderedLinear
    groups = random_groups()
    expected, actual = plain_logprobs(plain, groups), token_logprobs(ours, groups)
    assert_same_values_and_gradients(plain, torch.cat(expected), ours, torch.cat(actual))


@pytest.mark.parametrize(
    ("architecture", "settings", "reason"),
    [
        ("lfm2", {}, "not verified for lfm2"),
        ("bloom", {}, "not verified for bloom"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "rotary"),
    ],
)
def test_a_model_that_cannot_share_takes_the_plain_path_and_says_so(architecture, settings, reason, caplog):
    with caplog.at_level("INFO", logger="prefloop"):
        plain, ours = twins(tiny.model(architecture, **settings), shares=False)
    assert reason in caplog.text
    groups = random_groups(((23, 9, 1, 12), (4, 4, 3)))
    expected, actual = plain_logprobs(plain, groups), token_logprobs(ours, groups)
    assert_same_values_and_gradients(plain, torch.cat(expected), ours, torch.cat(actual))


@pytest.mark.parametrize("architecture", ["llama", "lfm2"])
def test_states_are_those_that_predict_each_token(architecture):
    plain, ours = twins(tiny.model(architecture), shares=architecture == "llama")
    groups = random_groups()
    expected = [plain.model(ids).last_hidden_state[0, -n - 1 : -1] for ids, n in conversations(groups)]
    torch.testing.assert_close(logprobs_and_states(ours, groups)[1], expected, atol=1e-4, rtol=0)


def test_the_prompt_runs_once_and_only_response_tokens_get_logits():
    _, model = twins(tiny.model())
    seen = {}
    model.model.embed_tokens.register_forward_pre_hook(lambda _, args: seen.update(tokens=args[0].numel()))
    model.lm_head.register_forward_pre_hook(lambda _, args: seen.update(logits=args[0].shape[1]))
    token_logprobs(model, random_groups([(100, 7, 5)]))
    assert seen == {"tokens": 112, "logits": 12}


def test_the_shared_pass_runs_under_bf16_autocast():
    plain, ours = twins(tiny.model(initializer_range=0.02))
    groups = random_groups()
    with torch.autocast("cpu", torch.bfloat16):
        actual = torch.cat(token_logprobs(ours, groups))
    assert actual.dtype == torch.float32
    torch.testing.assert_close(actual, torch.cat(plain_logprobs(plain, groups)), atol=0.02, rtol=0)


@pytest.mark.parametrize("architecture", ["llama", "bert"])
@pytest.mark.parametrize("budget", [1, 40, 4096])
def test_scores_come_back_in_input_order_whatever_the_batches(architecture, budget):
    plain = tiny.model(architecture, scorer=True)
    ours = copy.deepcopy(plain)
    share_prompts(ours)
    groups = random_groups([(3, 2, 2), (30, 4, 9, 1), (9, 5), (8, 6, 1)])
    groups.append(TokenGroup(groups[1].prompt, [groups[0].responses[0], groups[1].responses[1]]))
    actual = infer(ours, groups, sequence_scores, budget)
    assert [len(scores) for scores in actual] == [2, 3, 1, 2, 2]
    flat = torch.stack([score for scores in actual for score in scores])
    torch.testing.assert_close(flat, plain_scores(plain, groups), atol=1e-4, rtol=0)


def test_groups_with_one_prompt_compute_it_once():
    _, model = twins(tiny.model(scorer=True))
    tokens = []
    model.model.embed_tokens.register_forward_pre_hook(lambda _, args: tokens.append(args[0].numel()))
    (group,) = random_groups([(100, 7, 5, 3)])
    infer(model, [TokenGroup(group.prompt, [response]) for response in group.responses], sequence_scores)
    assert tokens == [115]


def test_packing_keeps_to_the_budget_and_leaves_an_oversized_group_alone():
    assert pack(random_groups([(10, 5, 5), (90, 9, 9), (20, 5, 5), (12, 5, 5)]), 52, shared=True) == [[1], [2, 3], [0]]
