"""The shared-prompt pass for TRL's trainers, which hold a padded row for each response."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from ...models.passes import TokenGroup, token_logprobs
from ...models.uploads import upload


def padded_logprobs(
    engine: Any, network: nn.Module, input_ids: Tensor, attention_mask: Tensor, width: int, temperature: float
) -> Tensor:
    """[rows, width], where each row's last `width` places are its response. Rows with one prompt compute it once."""
    input_ids, mask = input_ids.cpu(), attention_mask.bool().cpu()  # Each row's length would be a wait for the GPU.
    prompts, owners = torch.where(mask, input_ids, -1)[:, :-width].unique(dim=0, return_inverse=True)
    rows = [(owners == index).nonzero()[:, 0] for index in range(len(prompts))]
    groups = [
        TokenGroup(prompt[prompt >= 0], [input_ids[row, -width:][mask[row, -width:]] for row in own])
        for prompt, own in zip(prompts, rows, strict=True)
    ]

    def compute() -> Tensor:
        each = token_logprobs(network, groups, temperature)
        padded = torch.stack([pad(own, (0, width - len(own))) for own in each])
        return padded[upload(torch.cat(rows).argsort(), padded.device)]

    return engine(closure=compute)
