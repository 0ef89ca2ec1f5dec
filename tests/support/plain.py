"""The oracle for the shared pass: transformers' own forward, on one conversation at a time."""

import copy

import tiny
import torch

from prefloop.models.passes import TokenGroup, sequence_scores, share_prompts, token_logprobs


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


def assert_same_logprobs(plain, ours, groups=None):
    groups = groups or random_groups()
    _assert_same(plain, torch.cat(plain_logprobs(plain, groups)), ours, torch.cat(token_logprobs(ours, groups)))


def assert_same_scores(plain, ours, groups=None):
    groups = groups or random_groups()
    _assert_same(plain, plain_scores(plain, groups), ours, sequence_scores(ours, groups))


def _assert_same(plain, expected, ours, actual):
    """The values, and the gradients of a weighted sum of them."""
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    weights = torch.linspace(-1, 2, len(expected)) / len(expected)
    (expected @ weights).backward()
    (actual @ weights).backward()
    gradients = [
        {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in m.named_parameters() if p.requires_grad}
        for m in (ours, plain)
    ]
    assert max(gradient.abs().max() for gradient in gradients[1].values()) > 1e-2
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=0)
