"""Rollouts from vLLM, through TRL, which also sends it the weights."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...core import ranks
from ...models.sampling.generation import SamplingConfig


class VllmSource:
    """vLLM draws its own random numbers, so the seeds go unused."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._synced = trainer, -1

    def sample(self, prompts: Sequence[Tensor], seeds: Sequence[int], sampling: SamplingConfig) -> list[list[Tensor]]:
        engine, step, n = self._trainer.vllm_generation, self._trainer.state.global_step, sampling.n
        if self._synced != step:
            with torch.autocast(self._trainer.args.device.type, enabled=False):  # Adapters are merged in place.
                engine.sync_weights()
            self._synced = step
        engine.temperature, engine.top_p = sampling.temperature, sampling.top_p
        engine.max_completion_length = sampling.max_new_tokens
        # The ranks of a tensor-parallel group must each bring as many prompts.
        rows = [prompt.tolist() for prompt in prompts]
        rows += [[0]] * (max(ranks.gather(len(rows))) - len(rows))
        responses = engine.generate([row for row in rows for _ in range(n)], None, n)[1]
        return [list(map(torch.tensor, responses[start : start + n])) for start in range(0, len(prompts) * n, n)]
