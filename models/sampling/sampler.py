"""Several samples of each prompt from one prefill, all decoded in one batch. Imports only torch, transformers, peft."""

import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from ..kernels.checks import kernels_of
from ..kernels.lora import adapters_for_decoding
from ..passes import TokenGroup, forward, shares_prompts, token_logprobs, unwrapped
from ..private import of_deepspeed
from ..recurrence import recurrent_layers
from ..uploads import upload
from .branch_cache import BranchCache, PromptCache
from .decoding import DecodingRow
from .graphs import GraphedStep
from .plain import generate
from .prefill import PrefillRow, prefill_rows

log = logging.getLogger(__name__)

PREFILL_TOKENS = 4096  # In one forward pass, so that only the cache grows with the prompt.
STEPS_BETWEEN_WAITS = 8  # A GPU is asked this seldom which branches have ended.
STEPS_FOR_A_GRAPH = 16  # With fewer steps to go, capturing one would not pay.

# Given the step, the numbers of the branches in the batch, and their logits: a token for each. All stay on the device.
Chooser = Callable[[int, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class SampleRequest:
    prompt: Tensor
    n: int
    max_new_tokens: int
    temperature: float = 1.0  # 0 is greedy.
    top_p: float = 1.0
    seed: int = 0


class Sampler:
    """Samples responses from a model.

    It keeps the keys and values of its last call's prompts, and runs only what a new prompt adds to one of them. So
    when the model's weights change, make a new sampler.
    """

    def __init__(self, model: nn.Module, stop_ids: Collection[int], graphs: bool = True) -> None:
        self.model = model
        self._hf_model: Any = unwrapped(model)
        self._stop_ids, self._graphs = set(stop_ids), graphs
        self._recent: PromptCache | None = None

    @property
    def kept_tokens(self) -> int:
        """How many tokens are kept from the last call's prompts. The next call takes their memory over."""
        return self._recent.starts[-1] if self._recent else 0

    @torch.no_grad()
    def sample(self, requests: Sequence[SampleRequest]) -> list[list[Tensor]]:
        """`n` responses for each request, decoded side by side. One that was not cut off ends with its stop token.

        A request's random numbers come from its own seed, whatever else is in the call.
        """
        if not shares_prompts(self.model):
            return [self._generate(request) for request in requests]
        responses: dict[int, list[Tensor]] = {}
        for settings in dict.fromkeys((request.temperature, request.top_p) for request in requests):
            alike = [
                index for index, request in enumerate(requests) if (request.temperature, request.top_p) == settings
            ]
            responses |= zip(alike, self._sample([requests[index] for index in alike], *settings), strict=True)
        return [responses[index] for index in range(len(requests))]

    @torch.no_grad()
    def likelihoods(self, groups: Sequence[TokenGroup]) -> list[Tensor]:
        """The log-probability of each of a group's short continuations, at little cost after a call with its prompt."""
        if not shares_prompts(self.model) or not groups:
            return [torch.stack([t.sum() for t in token_logprobs(self.model, [group])]).cpu() for group in groups]
        responses = [response.long() for group in groups for response in group.responses]
        given = upload(pad_sequence(responses, batch_first=True), self._hf_model.device)
        logprobs = torch.zeros_like(given, dtype=torch.float32)

        def choose(step: int, branches: Tensor, logits: Tensor) -> Tensor:
            tokens = given[branches, step]
            logprobs[branches, step] = logits.log_softmax(-1).gather(1, tokens[:, None])[:, 0]
            return tokens

        self._decode([group.prompt for group in groups], [group.lengths()[1:] for group in groups], choose, ())
        totals = [row[: len(response)].sum() for row, response in zip(logprobs.cpu(), responses, strict=True)]
        return list(torch.stack(totals).split([len(group.responses) for group in groups]))

    def _sample(self, requests: Sequence[SampleRequest], temperature: float, top_p: float) -> list[list[Tensor]]:
        draws: list[Tensor] = []
        for request in requests:
            generator = torch.Generator().manual_seed(request.seed)
            draws += torch.rand(request.n, request.max_new_tokens, generator=generator).unbind()
        uniform = upload(pad_sequence(draws, batch_first=True), self._hf_model.device)
        drawn = torch.zeros_like(uniform, dtype=torch.long)

        def choose(step: int, branches: Tensor, logits: Tensor) -> Tensor:
            drawn[branches, step] = tokens = draw_tokens(logits, uniform[branches, step], temperature, top_p)
            return tokens

        limits = [[request.max_new_tokens] * request.n for request in requests]
        self._decode([request.prompt for request in requests], limits, choose, self._stop_ids)
        rows, responses = iter(drawn.cpu()), []
        for request in requests:
            responses.append([self._to_its_end(row[: request.max_new_tokens]) for row in islice(rows, request.n)])
        return responses

    def _generate(self, request: SampleRequest) -> list[Tensor]:
        settings = (request.n, request.max_new_tokens, request.temperature, request.top_p, request.seed)
        return list(map(self._to_its_end, generate(self._hf_model, request.prompt, *settings, self._stop_ids)))

    def _to_its_end(self, ids: Tensor) -> Tensor:
        end = next((place + 1 for place, token in enumerate(ids.tolist()) if token in self._stop_ids), None)
        return ids[:end].clone()

    def _decode(
        self, prompts: Sequence[Tensor], limits: Sequence[Sequence[int]], choose: Chooser, stop_ids: Collection[int]
    ) -> None:
        """Grow a branch from each prompt for each of its `limits`, to that many tokens or to a stop token.

        On a GPU, a branch that has ended may stay in the batch for a while. `choose` is then still asked about it.
        """
        device, steps = self._hf_model.device, max(map(max, limits))
        stops = upload(torch.tensor(sorted(stop_ids), dtype=torch.long), device)
        with adapters_for_decoding(self.model):
            cache = BranchCache(PromptCache(prompts), list(map(len, limits)), steps)
            logits = self._prefill(cache.prompts)[upload(cache.owners(), device)]
            cache.allocate()
            batch = _Batch(self._hf_model, cache, torch.tensor(list(chain.from_iterable(limits))), self._graphs)
            has_nan = torch.zeros((), dtype=torch.bool, device=device)
            for step in range(steps):
                has_nan |= logits.isnan().any()
                tokens = choose(step, batch.branches, logits)
                batch.running &= (step + 1 < batch.limits) & (tokens[:, None] != stops).all(1)
                if device.type == "cpu" or step % STEPS_BETWEEN_WAITS == 0 or step + 1 == steps:
                    if has_nan:
                        raise FloatingPointError("The model's logits are NaN.")
                    if not (running := batch.running.cpu()).any():
                        return
                    tokens = batch.drop_ended(running, tokens, step)
                logits = batch.run(tokens, step)

    def _prefill(self, cache: PromptCache) -> Tensor:
        """Run the prompts, and return the logits [prompts, vocabulary] that follow each."""
        earlier, self._recent = self._recent, None
        is_recurrent = bool(recurrent_layers(self._hf_model.config))
        rows = list(prefill_rows(cache, earlier, PREFILL_TOKENS, is_recurrent))
        del earlier
        device, logits = self._hf_model.device, []
        for pieces in rows:
            ids = torch.cat([cache.prompts[piece.prompt][piece.start : piece.end].long() for piece in pieces])
            positions = torch.cat([torch.arange(piece.start, piece.end) for piece in pieces])
            ends = zip(accumulate(piece.end - piece.start for piece in pieces), pieces, strict=True)
            last = [end - 1 for end, piece in ends if piece.end == len(cache.prompts[piece.prompt])]
            layout = PrefillRow(cache, pieces, kernels_of(self._hf_model), device)
            # The head may be on another device, and takes its indices from the CPU too.
            keep = torch.tensor(last or [0])
            keep = keep if _is_spread(self._hf_model) else upload(keep, device)
            row_logits = _logits(self._hf_model, upload(ids, device), upload(positions, device), layout, keep)
            logits.append(row_logits[: len(last)])
        self._recent = None if is_recurrent else cache
        return torch.cat(logits)


class _Batch:
    """The branches that a step runs, in tensors that stay in place until ended branches are dropped."""

    def __init__(self, hf_model: Any, cache: BranchCache, limits: Tensor, graphs: bool) -> None:
        self._hf_model, self._cache, self._device = hf_model, cache, hf_model.device
        sharded = any(map(of_deepspeed.is_sharded, hf_model.parameters()))  # Each call then gathers weights.
        self._graphs = graphs and self._device.type == "cuda" and not sharded and not _is_spread(hf_model)
        self._graphs &= not cache.states  # A graph's check runs a step twice, which would move a recurrent state on.
        self.branches = torch.arange(len(limits), device=self._device)
        self.limits = upload(limits, self._device)
        self._lay_out(step=0)

    def drop_ended(self, running: Tensor, tokens: Tensor, step: int) -> Tensor:
        """Drop the branches that have ended, and return the tokens of those that stay.

        A graph would have to be captured again, so under one they stay until dropping them pays.
        """
        if running.all():
            return tokens
        if self._graph and not self._graph.problem:
            is_recent = step < self._laid_out_at + 4 * STEPS_FOR_A_GRAPH
            if is_recent or 2 * running.sum() > len(running) or self._cache.capacity - step < 4 * STEPS_FOR_A_GRAPH:
                return tokens
        self._cache.keep(running, step)
        kept = upload(running.nonzero()[:, 0], self._device)
        self.branches, self.limits = self.branches[kept], self.limits[kept]
        self._lay_out(step)
        return tokens[kept]

    def run(self, tokens: Tensor, step: int) -> Tensor:
        """The logits that follow each branch's newest token."""
        self._tokens.copy_(tokens)
        self._layout.go_to(step)
        if self._graph is None:
            return self._step()
        logits = self._graph()
        _note_outcome(self._hf_model, self._graph)
        return logits

    def _lay_out(self, step: int) -> None:
        cache, device = self._cache, self._device
        self.running = torch.ones_like(self.branches, dtype=torch.bool)
        self._tokens = tokens = torch.zeros_like(self.branches)
        self._layout = layout = DecodingRow(cache, kernels_of(self._hf_model), device)
        lengths = upload(torch.tensor(cache.prompts.starts).diff()[cache.owners()], device)
        hf_model = self._hf_model
        last_steps = self.limits - 1  # A branch that has ended must not run past the model's positions.

        def run_step() -> Tensor:  # It does not refer to the batch, so that the caches go as soon as that does.
            layout.start_pass()
            return _logits(hf_model, tokens, lengths + torch.minimum(layout.step, last_steps), layout, keep=0)

        self._step, self._laid_out_at = run_step, step
        wanted = self._graphs and cache.capacity - step > STEPS_FOR_A_GRAPH and not graph_problem(hf_model)
        self._graph = GraphedStep(run_step, lambda: layout.is_static, device) if wanted else None


def graph_problem(hf_model: Any) -> str | None:
    """Why this model's steps are not replayed as CUDA graphs, if one has been tried and has failed."""
    return getattr(hf_model, "graph_problem", None)


def _note_outcome(hf_model: Any, graph: GraphedStep) -> None:
    """Log whether a graph works, and record it on the model, so that later samplers do not repeat a failure."""
    if graph.problem and not graph_problem(hf_model):
        hf_model.graph_problem = graph.problem
        log.info("Decoding steps are launched one by one, in place of a CUDA graph: %s.", graph.problem)
    elif graph.is_proven and not hasattr(hf_model, "graph_problem"):
        hf_model.graph_problem = None
        log.info("Fast path, checked on this GPU: decoding steps are replayed as a CUDA graph.")


def _is_spread(hf_model: Any) -> bool:
    return len(set(getattr(hf_model, "hf_device_map", {}).values())) > 1


def _logits(
    hf_model: Any, ids: Tensor, positions: Tensor, layout: PrefillRow | DecodingRow, keep: int | Tensor
) -> Tensor:
    output = forward(
        hf_model, input_ids=ids[None], position_ids=positions[None], layout=layout, logits_to_keep=keep, use_cache=False
    )
    return output.logits[0].to(ids.device, torch.float32)


def draw_tokens(logits: Tensor, uniform: Tensor, temperature: float, top_p: float) -> Tensor:
    """A token for each row of logits [rows, vocabulary], by inverting its distribution at `uniform` [rows]."""
    if temperature == 0:
        return logits.argmax(-1)
    probabilities = (logits if temperature == 1 else logits / temperature).softmax(-1)
    if top_p < 1:
        ranked, order = probabilities.sort(-1, descending=True)
        probabilities = probabilities.scatter(-1, order, ranked * (ranked.cumsum(-1) - ranked < top_p))
    cumulative = probabilities.cumsum(-1, dtype=torch.float64)
    tokens = torch.searchsorted(cumulative, uniform.to(cumulative)[:, None] * cumulative[:, -1:], right=True)[:, 0]
    return tokens.clamp(max=logits.shape[1] - 1)  # NaNs are noticed a few steps later, and must not crash the next.
