"""The arithmetic that all fused attention kernels share, in fp32.

Queries are [batch, heads, queries, size], and keys and values [batch, key heads, keys, size]. `bias` is added to the
scores, and is -inf where a key is hidden.
"""

import torch


def forward(q, k, v, bias, scale):
    """The output, and the log-sum-exp [batch, heads, queries]. A row that sees no key gives 0 and +inf."""
    scores = _scores(q, k, bias, scale)
    lse = scores.logsumexp(-1)
    lse = lse.masked_fill(lse == -torch.inf, torch.inf)
    return ((scores - lse[..., None]).exp() @ _for_each_head(v, q)).to(q.dtype), lse


def backward(grad, q, k, v, out, lse, bias, scale):
    """The gradients of q, k and v. As in the real kernels, they follow from the `out` and `lse` that are given."""
    grad = grad.float()
    weights = (_scores(q, k, bias, scale) - lse[..., None]).exp()
    of_weights = grad @ _for_each_head(v, q).mT
    of_scores = weights * (of_weights - (grad * out).sum(-1, keepdim=True)) * _scale(q, scale)
    of_k, of_v = (
        of_heads.unflatten(1, (k.shape[1], -1)).sum(2) for of_heads in (of_scores.mT @ q.float(), weights.mT @ grad)
    )
    return (of_scores @ _for_each_head(k, q)).to(q.dtype), of_k.to(q.dtype), of_v.to(q.dtype)


def bias_of(visible):
    return torch.where(visible, 0.0, -torch.inf)


def _scores(q, k, bias, scale):
    return q.float() @ _for_each_head(k, q).mT * _scale(q, scale) + bias


def _scale(q, scale):
    return q.shape[-1] ** -0.5 if scale is None else scale


def _for_each_head(grouped, q):
    return grouped.float().repeat_interleave(q.shape[1] // grouped.shape[1], 1)
