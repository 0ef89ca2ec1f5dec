"""RMSNorm in one kernel, where transformers writes it as eight. Imports only torch."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..private import of_accelerate


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    with torch.autocast(x.device.type, enabled=False):  # Autocast would widen the input and the result.
        return nn.functional.rms_norm(x, weight.shape, weight, epsilon)


def _scaled(norm: Any, x: Tensor) -> Tensor:
    return rms_norm(x, norm.weight, _epsilon(norm))


def _scaled_around_one(norm: Any, x: Tensor) -> Tensor:
    """Gemma's form, which scales by 1 + weight. It is fp32, since in bf16 that sum would round the weight away."""
    return rms_norm(x.float(), 1 + norm.weight.float(), _epsilon(norm)).to(x.dtype)


Form = Callable[[Any, Tensor], Tensor]


def fuse_norms(model: nn.Module) -> None:
    """Have each RMSNorm that computes one of the known forms use the fused kernel on a GPU."""
    forms: dict[type, Form | None] = {}
    for norm in model.modules():
        if type(norm).__name__.endswith("RMSNorm"):
            if type(norm) not in forms:
                forms[type(norm)] = _form_of(norm)
            if form := forms[type(norm)]:
                of_accelerate.replace_forward(norm, functools.partial(_forward, norm, form))


def _forward(norm: Any, form: Form, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    weight = getattr(norm, "weight", None)
    fits = weight is not None and weight.dtype == x.dtype and weight.shape == x.shape[-1:]
    if x.is_cuda and fits and not args and not kwargs:
        return form(norm, x)
    return type(norm).forward(norm, x, *args, **kwargs)


def _form_of(norm: nn.Module) -> Form | None:
    """The form that gives what this norm's own forward does. Its weights may be sharded, so it gets random ones."""
    if [name for name, _ in norm.named_parameters()] != ["weight"]:
        return None
    x, weight = torch.randn(4, 16, generator=torch.Generator().manual_seed(0)).split([3, 1])
    x = x * torch.tensor([[1e-3], [1], [10]])  # The first row shows what is done with epsilon.
    stand_in = copy.copy(norm)
    vars(stand_in)["weight"] = weight[0]  # Assigning it would change the parameters, which the copy shares with `norm`.
    try:
        expected = type(norm).forward(stand_in, x)
        forms = (_scaled, _scaled_around_one)
        return next((form for form in forms if torch.allclose(form(stand_in, x), expected, atol=1e-5)), None)
    except Exception:  # It takes other arguments, and keeps its own forward.
        return None


def _epsilon(norm: Any) -> float:
    return norm.variance_epsilon if hasattr(norm, "variance_epsilon") else norm.eps
