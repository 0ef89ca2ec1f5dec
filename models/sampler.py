"""Several samples of a prompt from one prefill. Imports only torch, transformers and peft."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig

from .branch_cache import Branches, DecodingRow, PromptCache
from .passes import TokenGroup, forward, shares_prompts, token_logprobs, unwrapped

PREFILL_TOKENS = 4096  # In one forward pass, so that only the cache grows with the prompt.

# Given a prompt's number, the step, its live branches and their logits: a token for each, and whether each goes on.
Chooser = Callable[[int, int, list[int], Tensor], tuple[list[int], list[bool]]]


@dataclass(frozen=True)
class SampleRequest:
    prompt: Tensor
    n: int
    max_new_tokens: int
    temperature: float = 1.0  # 0 is greedy.
    top_p: float = 1.0
    seed: int = 0


class Sampler:
    """Keeps its last call's prompts, and runs only what a prompt adds to one of them. New weights need a new one."""

    def __init__(self, model: nn.Module, stop_ids: Collection[int]) -> None:
        self._model = model
        self._core: Any = unwrapped(model)
        self._stop_ids = set(stop_ids)
        self._recent: list[PromptCache] = []

    @torch.no_grad()
    def sample(self, requests: Sequence[SampleRequest]) -> list[list[Tensor]]:
        """`n` responses for each request, decoded side by side. One that was not cut off ends with its stop token.

        A request's random numbers come from its own seed, whatever else is in the call.
        """
        if not shares_prompts(self._model):
            return [self._generate(request) for request in requests]
        responses: list[list[list[int]]] = [[[] for _ in range(request.n)] for request in requests]
        draws = [
            torch.rand(request.n, request.max_new_tokens, generator=torch.Generator().manual_seed(request.seed))
            for request in requests
        ]

        def choose(index: int, step: int, live: list[int], logits: Tensor) -> tuple[list[int], list[bool]]:
            request = requests[index]
            tokens = draw_tokens(logits, draws[index][live, step], request.temperature, request.top_p).tolist()
            for branch, token in zip(live, tokens, strict=True):
                responses[index][branch].append(token)
            return tokens, [token not in self._stop_ids and step + 1 < request.max_new_tokens for token in tokens]

        self._decode([(request.prompt, request.n, request.max_new_tokens) for request in requests], choose)
        return [[torch.tensor(tokens) for tokens in group] for group in responses]

    @torch.no_grad()
    def likelihoods(self, groups: Sequence[TokenGroup]) -> list[Tensor]:
        """The log-probability of each of a group's short continuations, at little cost after a call with its prompt."""
        if not shares_prompts(self._model):
            return [torch.stack([t.sum() for t in token_logprobs(self._model, [group])]).cpu() for group in groups]
        totals = [torch.zeros(len(group.responses)) for group in groups]

        def choose(index: int, step: int, live: list[int], logits: Tensor) -> tuple[list[int], list[bool]]:
            responses = [groups[index].responses[branch] for branch in live]
            tokens = [int(response[step]) for response in responses]
            totals[index][live] += logits.log_softmax(-1)[range(len(live)), tokens].cpu()
            return tokens, [step + 1 < len(response) for response in responses]

        self._decode([(group.prompt, len(group.responses), max(group.lengths()[1:])) for group in groups], choose)
        return totals

    def _decode(self, prompts: Sequence[tuple[Tensor, int, int]], choose: Chooser) -> None:
        """Grow branches from each (prompt, number of branches, most steps) until `choose` has ended them all."""
        active: list[tuple[int, Branches, list[int]]] = []
        logits: list[Tensor] = []
        for index, (ids, count, steps) in enumerate(prompts):
            cache = PromptCache.after(ids, [*self._recent, *(branches.prompt for _, branches, _ in active)])
            logits.append(self._prefill(cache).expand(count, -1))
            active.append((index, Branches(cache, count, steps), list(range(count))))
        self._recent = [branches.prompt for _, branches, _ in active]

        for step in range(max((steps for *_, steps in prompts), default=0)):
            row, positions, surviving = [], [], []
            for (index, branches, live), own_logits in zip(active, logits, strict=True):
                tokens, goes_on = choose(index, step, live, own_logits)
                if kept := [place for place, flag in enumerate(goes_on) if flag]:
                    branches.keep(kept)
                    branches.length = step
                    surviving.append((index, branches, [live[place] for place in kept]))
                    row += [tokens[place] for place in kept]
                    positions += [len(branches.prompt.ids) + step] * len(kept)
            if not (active := surviving):
                return
            layout = DecodingRow([branches for _, branches, _ in active])
            output = self._forward(torch.tensor(row), torch.tensor(positions), layout, keep=0)
            logits = list(output.split([branches.count for branches in layout.prompts]))

    def _prefill(self, cache: PromptCache) -> Tensor:
        """Run the rest of a prompt, and return the logits that follow it."""
        while True:
            positions = torch.arange(cache.length, min(cache.length + PREFILL_TOKENS, len(cache.ids)))
            logits = self._forward(cache.ids[positions], positions, cache, keep=1)
            cache.length += len(positions)
            if cache.length == len(cache.ids):
                return logits

    def _forward(self, ids: Tensor, positions: Tensor, layout: PromptCache | DecodingRow, keep: int) -> Tensor:
        device = self._core.device
        output = forward(
            self._core,
            input_ids=ids[None].to(device, torch.long),
            position_ids=positions[None].to(device),
            layout=layout,
            logits_to_keep=keep,
            use_cache=False,
        )
        logits = output.logits[0].float()
        if logits.isnan().any():
            raise FloatingPointError("The model's logits are NaN.")
        return logits

    def _generate(self, request: SampleRequest) -> list[Tensor]:
        greedy = request.temperature == 0
        sampling = {"do_sample": True, "temperature": request.temperature, "top_p": request.top_p, "top_k": 0}
        stop_ids = sorted(self._stop_ids) or None
        settings = GenerationConfig(
            max_new_tokens=request.max_new_tokens,
            eos_token_id=stop_ids,
            pad_token_id=stop_ids and stop_ids[0],
            use_cache=True,
            **({} if greedy else sampling),
        )
        ids = request.prompt.to(self._core.device, torch.long).expand(1 if greedy else request.n, -1)
        # `generate` fills whatever is unset from the model's own settings, such as a repetition penalty.
        own_settings, self._core.generation_config = self._core.generation_config, settings
        try:
            with torch.random.fork_rng([ids.device] if ids.is_cuda else []):
                torch.manual_seed(request.seed)
                rows = self._core.generate(ids, attention_mask=torch.ones_like(ids))[:, ids.shape[1] :].cpu()
        finally:
            self._core.generation_config = own_settings
        ends = [next((i + 1 for i, token in enumerate(row) if token in self._stop_ids), None) for row in rows.tolist()]
        return [row[:end] for row, end in zip(rows, ends, strict=True)] * (request.n if greedy else 1)


def draw_tokens(logits: Tensor, uniform: Tensor, temperature: float, top_p: float) -> Tensor:
    """A token for each row of logits [rows, vocabulary], by inverting its distribution at `uniform` [rows]."""
    if temperature == 0:
        return logits.argmax(-1)
    probabilities = (logits / temperature).softmax(-1)
    if top_p < 1:
        ranked, order = probabilities.sort(-1, descending=True)
        probabilities = probabilities.scatter(-1, order, ranked * (ranked.cumsum(-1) - ranked < top_p))
    cumulative = probabilities.cumsum(-1, dtype=torch.float64)
    return torch.searchsorted(cumulative, uniform.to(cumulative)[:, None] * cumulative[:, -1:], right=True)[:, 0]
