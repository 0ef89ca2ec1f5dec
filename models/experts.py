"""The routers of a mixture of experts, whose logits its load-balancing loss needs."""

from collections.abc import Generator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from .passes import unwrapped


class Routers:
    def __init__(self, model: nn.Module) -> None:
        self._core = unwrapped(model)
        self._config = config = self._core.config.get_text_config()
        has_routers = hasattr(config, "output_router_logits")
        self.balance_weight: float = getattr(config, "router_aux_loss_coef", 0) if has_routers else 0
        """The weight that the model's config gives to the load-balancing loss. It is 0 for a dense model."""

    @property
    def experts_per_token(self) -> int:
        return self._config.num_experts_per_tok

    @contextmanager
    def recording(self) -> Generator[list[Tensor]]:
        """Yields a list that gains each layer's router logits, [tokens, experts], unless `balance_weight` is 0."""
        logits: list[Tensor] = []
        if not self.balance_weight:
            yield logits
            return

        def ask(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
            return args, kwargs | {"output_router_logits": True}

        decoder = self._core.base_model
        with (
            decoder.register_forward_pre_hook(ask, with_kwargs=True),
            decoder.register_forward_hook(lambda _, args, output: logits.extend(output.router_logits)),
        ):
            yield logits
