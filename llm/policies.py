"""A policy's responses to many prompts: sampled here or by vLLM, asked of a server, or read from a file."""

import asyncio
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain
from math import ceil
from typing import Annotated, Any, Self

from pydantic import model_validator
from torch import Tensor

from ..core import shorthands
from ..core.caching.cache import ReplyCache, cache_key
from ..core.config import Fingerprint, JobConfig
from ..core.context import current_context
from ..core.errors import RunError, UserError
from ..core.files import file_fingerprint
from ..core.run_folder import RunFolder
from ..core.saved_work import Chunk, Chunks, as_chunks
from ..core.store import Lazy, in_chunks
from ..data.messages import openai_messages
from ..data.readers.rows import SUFFIXES
from ..data.readers.samples import read_samples
from ..data.records import Group, Sample
from ..data.turns import Message, Response, Turn, as_text
from ..models.chat.template import ChatConfig, ChatTemplate
from ..models.loading.form import Form
from ..models.loading.locations import OptionalModelName, local_or_served
from ..models.loading.placement import default_device
from ..models.loading.weights import load_policy
from ..models.passes import TokenGroup
from ..models.sampling.cut_off import warn_if_cut_off
from ..models.sampling.generation import SamplingConfig, derived_seed, sample_in_batches
from ..models.sampling.sampler import Sampler, SampleRequest
from .background import as_completed, in_order
from .endpoint import PROBE_MESSAGES, Completion, Endpoint, EndpointConfig, before_sampling, run_waiting_checks
from .failures import RequestError, by_cause, unless_failing
from .replies import ChatReply
from .spending import BYTES_PER_TOKEN, TYPICAL_ANSWER_TOKENS, Forecast, Usage, forecast_usage, rough_tokens
from .vllm.client import EngineError, VllmClient
from .vllm.config import EngineChoice
from .vllm.frozen import FrozenEngine

log = logging.getLogger(__name__)

PROMPTS_PER_CHUNK = 16
GPU_SAMPLES_PER_CHUNK = 512  # At least. A chunk is decoded in one batch, and fewer would leave a GPU idle.


class PolicyConfig(EndpointConfig):
    model: str | None = None
    """Its name at `url`, or else a hub id, a model folder or an earlier run's folder."""
    tokenizer: OptionalModelName = None
    """With `url`: the model whose tokens `max_length` counts."""
    samples: Annotated[str | None, Fingerprint(file_fingerprint)] = None
    """In place of a model, a file of its responses: `id` and `response`, or LongReward's sampled_responses.jsonl."""

    @model_validator(mode="before")
    @classmethod
    def _write_out(cls, value: Any) -> Any:
        return shorthands.policy(value, SUFFIXES)

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.model is None) == (self.samples is None):
            raise ValueError("needs either `model` or `samples`")
        return self

    def identity(self) -> dict[str, Any]:
        return super().identity() | local_or_served(self.model, self.url)


class Policy:
    """A source of responses. `key` is the recipe key of `config`, for messages.

    Weights load when it first samples, which a resumed run may never need.
    """

    def __init__(
        self,
        key: str,
        config: PolicyConfig,
        sampling: SamplingConfig,
        chat: ChatConfig,
        max_length: int | None,
        seed: int,
    ) -> None:
        self._key, self._config, self._sampling, self._seed = key, config, sampling, seed
        self._chat_config, self._max_length = chat, max_length
        has_weights = bool(config.model and not config.url)
        self._vllm = (
            sampling.vllm if has_weights and isinstance(sampling, EngineChoice) and sampling.starts_vllm else None
        )
        self.past_limit = 0
        self._has_begun = False
        self._checks: asyncio.Future[None] | None = None
        if config.url and (chat.chat_template or chat.stop_tokens):
            raise UserError("chat_template and stop_tokens must be set at the server", key=f"{key}.url")
        if config.url and max_length and not config.tokenizer:
            raise UserError("is required to hold a served model's prompts to `max_length`", key=f"{key}.tokenizer")

    def check(self, prompts: Sequence[Group], limited: bool = False) -> None:
        """Refuse a wrong file, server or template before any policy samples. `limited`: some prompts were not read."""
        if self._config.samples:
            self._from_file, self.past_limit = read_samples(prompts, self._config.samples, limited)
        elif self._config.url:
            self._endpoint.check()
            before_sampling(self._probe)
        if self._chat:
            self._chat.for_sampling(prompts[0], self._sampling.max_new_tokens)
            if self._vllm:
                self._engine  # noqa: B018 (making it checks it)

    def respond(self, prompts: Sequence[Group], run: RunFolder, label: str) -> Sequence[list[Sample]]:
        """Each prompt's samples, saved in the run as they come. Call `check` first. If all fail, the run stops."""
        if self._config.samples:
            return self._from_file
        written = self._sampling.n * min(self._sampling.max_new_tokens, TYPICAL_ANSWER_TOKENS)

        self._has_begun = True
        # The same seed gives the same samples here, so a judge's replies to those of an earlier run may be cached.
        cache = ReplyCache(bool(current_context().before_sampling) and not self._config.url)
        sampling_key = self._sampling_key(prompts)

        def chunks_as_json(remaining: Sequence[Group]) -> Iterator[Chunk[Any]]:
            if not self._config.url:
                run_waiting_checks(is_repeat=bool(cache.get(sampling_key)))
            for chunk in self._watched(remaining, run):
                yield Chunk(chunk.start, [list(map(vars, samples)) for samples in chunk.results])

        # A server's samples are found again in the cache, which knows when it has other weights.
        run.keep_across_judges(label, from_other_runs=not self._config.url)
        saved = run.resumable(label, prompts, chunks_as_json, lambda group: rough_tokens(group.prompt) + written)
        if errors := [sample["error"] for sample in chain.from_iterable(saved) if sample.get("error")]:
            message = f"{len(errors)} responses failed: {by_cause(errors)}"
            if len(errors) == len(prompts) * self._sampling.n:
                run.forget(label)
                raise RunError(message, key=self._key)
            log.warning("%s: %s", self._key, message)
        cache.put(sampling_key, True)
        return Lazy(lambda samples: [Sample(**sample) for sample in samples], saved)

    def rehearse(
        self, prompts: Sequence[Group], limited: bool = False, variant: int = 0
    ) -> tuple[Sequence[list[Sample]], dict[str, Forecast]]:
        """For a dry run: the file's responses or else stand-ins, and what a server would be paid, by its key."""
        if self._config.samples:
            return read_samples(prompts, self._config.samples, limited)[0], {}

        def usage(group: Group) -> Usage:
            spent, prompt = Usage(), rough_tokens(group.prompt)
            for sample in self._stand_ins(variant, group):
                spent.add(min(prompt, self._max_length or prompt), rough_tokens(as_text(sample.text)))
            return spent

        paid = {self._key: forecast_usage(prompts, usage, self._config)} if self._config.url else {}
        return Lazy(partial(self._stand_ins, variant), prompts), paid

    def _stand_ins(self, variant: int, group: Group) -> list[Sample]:
        """Make up samples for a dry run.

        They are distinct passages of the prompt, of a typical length, or that of the row's own answer if it is longer.
        """
        known = max([TYPICAL_ANSWER_TOKENS, *(rough_tokens(as_text(answer)) for answer in group.responses[:1])])
        size, n = BYTES_PER_TOKEN * min(known, self._sampling.max_new_tokens), self._sampling.n
        text = f"{group.prompt[-1]['content']} ".encode()
        starts = [(size * (variant * n + index)) % len(text) for index in range(n)]
        text *= 2 + size // len(text)
        passages = (text[start : start + size].decode(errors="ignore") for start in starts)
        return [Sample(f"{variant * n + index} {passage}", True) for index, passage in enumerate(passages)]

    @cached_property
    def _chat(self) -> ChatTemplate | None:
        """The policy's chat template. A served policy needs one only to hold its prompts to `max_length`."""
        name = (self._max_length and self._config.tokenizer) if self._config.url else self._config.model
        return ChatTemplate(name, self._chat_config, self._max_length) if name else None

    @cached_property
    def _endpoint(self) -> Endpoint:
        return Endpoint(self._config, str(self._config.model), self._key, self._prepare, _refuse_no_content)

    async def _prepare(self) -> None:
        """Check the job's other servers before the first sample is paid for."""
        self._checks = self._checks or asyncio.ensure_future(asyncio.to_thread(run_waiting_checks))
        await asyncio.shield(self._checks)

    def _probe(self, may_be_down: bool) -> None:
        if not self._has_begun:  # Otherwise its own requests tell.
            self._endpoint.probe(self._fields(PROBE_MESSAGES) | {"seed": 0}, may_be_down)

    def _sampling_key(self, prompts: Sequence[Group]) -> str:
        """Under this key the cache notes that these prompts have been sampled. It need not tell all runs apart."""
        ends = [prompts[0].prompt_key(), prompts[-1].prompt_key(), len(prompts)]
        return cache_key("sampled", self._config.identity(), self._sampling.identity(), self._seed, ends)

    @cached_property
    def _engine(self) -> FrozenEngine:
        assert self._chat is not None and self._vllm is not None
        flags = {"skip-tokenizer-init": True, "max-model-len": self._max_length or "auto"}
        return FrozenEngine(self._chat, self._vllm, "sampling", flags)

    def _watched(self, prompts: Sequence[Group], run: RunFolder) -> Iterator[Chunk[list[Sample]]]:
        """`_stream`, with a warning after the first chunk of prompts if nearly all their samples were cut off."""
        first: list[list[Sample]] = []
        enough = min(PROMPTS_PER_CHUNK, len(prompts))  # A server's results come one prompt at a time.
        for chunk in as_chunks(self._stream(prompts, run)):
            if len(first) < enough:
                first += chunk.results
                if len(first) >= enough:
                    written = [sample for sample in chain.from_iterable(first) if not sample.error]
                    finished = [sample.finished is not False for sample in written]  # None means unknown.
                    warn_if_cut_off(finished, self._sampling.max_new_tokens, self._can_stop_thinking(), self._key)
            yield chunk

    def _can_stop_thinking(self) -> bool:
        """Whether the job's chat_template_kwargs could turn thinking off. An unknown template at a server might."""
        if not isinstance(self._chat_config, JobConfig):  # The job's chat keys do not apply to this policy.
            return False
        if self._chat:
            return self._chat.can_stop_thinking
        return bool(self._chat_config.chat_template_kwargs.get("enable_thinking", True))

    def _stream(self, prompts: Sequence[Group], run: RunFolder) -> Chunks[list[Sample]]:
        """The prompts' samples, a chunk of prompts at a time."""
        if self._config.url:
            yield from self._from_server(prompts, run)
            return
        if self._vllm:
            yield from ([samples] for samples in self._from_vllm(prompts))
            return
        assert self._chat is not None
        model = load_policy(self._chat.name, form=Form(rope_scaling=self._chat.rope_scaling))
        sampler = Sampler(model, self._chat.stop_ids)
        for chunk in in_chunks(prompts, _prompts_per_chunk(self._sampling.n)):
            yield self._sample(self._chat, sampler, chunk)

    def _from_server(self, prompts: Sequence[Group], run: RunFolder) -> Iterator[Chunk[list[Sample]]]:
        window = 2 * max(self._config.concurrency, self._sampling.n)
        answers = as_completed(self._ask, map(self._shortened, prompts), window, lambda _: self._sampling.n)
        is_held = False
        with self._endpoint.meter.recorded(run):
            for chunk in unless_failing(answers, _errors_of, self._config.patience, self._key):
                if not is_held and not all(_errors_of(chunk.results[0])):
                    self._endpoint.hold_run_to_weights(run)
                    is_held = True
                yield chunk

    def _sample(self, chat: ChatTemplate, sampler: Sampler, groups: Sequence[Group]) -> list[list[Sample]]:
        prompts = [chat.for_sampling(group, self._sampling.max_new_tokens) for group in groups]
        sampled = sample_in_batches(sampler, list(map(self._request, groups, prompts)), self._sampling.cache_tokens)
        return list(map(partial(_as_samples, chat), groups, prompts, sampled))

    def _request(self, group: Group, tokens: TokenGroup) -> SampleRequest:
        return self._sampling.request(tokens.prompt, derived_seed(self._seed, group.prompt_key()))

    def _from_vllm(self, groups: Sequence[Group]) -> Iterator[list[Sample]]:
        """Start vLLM, sample the same token ids as this process would, and end it again, which frees its GPUs."""
        chat, engine, sampling = self._chat, self._engine, self._sampling
        assert chat is not None
        client = VllmClient(engine.process.url)

        async def ask(prompt: tuple[Group, TokenGroup]) -> tuple[Group, TokenGroup, list[Tensor]]:
            drawn = await client.generate(engine.name, self._request(*prompt), chat.stop_ids, logprobs=False)
            return *prompt, [response.ids for response in drawn]

        prompts = ((group, chat.for_sampling(group, sampling.max_new_tokens)) for group in groups)
        try:
            engine.start()
            for answered in in_order(ask, prompts, GPU_SAMPLES_PER_CHUNK, lambda _: sampling.n):
                yield _as_samples(chat, *answered)
        except EngineError as error:
            advice = f"Its log is {engine.process.log_file}. The same command goes on from what was saved"
            raise RunError(f"{error}. {advice}.", key="sampling.vllm") from error
        finally:
            engine.process.stop()

    def _shortened(self, group: Group) -> tuple[Group, bool]:
        if self._chat is None:
            return replace(group, responses=()), False
        group, tokens = self._chat.shortened(group, self._sampling.max_new_tokens)
        return group, tokens.truncated

    def _fields(self, messages: list[Message]) -> dict[str, Any]:
        fields = {
            "messages": messages,
            "temperature": self._sampling.temperature,
            "top_p": self._sampling.top_p,
            "max_tokens": self._sampling.max_new_tokens,
        }
        if self._chat_config.chat_template_kwargs:
            fields["chat_template_kwargs"] = self._chat_config.chat_template_kwargs
        return fields

    async def _ask(self, prompt: tuple[Group, bool]) -> list[Sample]:
        (group, truncated), sampling = prompt, self._sampling
        fields = self._fields(openai_messages(group.prompt))
        if group.tools:
            fields |= {"tools": group.tools, "tool_choice": "none"}
        key = group.prompt_key()
        # One request for each sample, since some servers ignore `n`.
        requests = [fields | {"seed": derived_seed(self._seed, key, index)} for index in range(sampling.n)]
        completions = await self._endpoint.complete(requests)
        return [Sample(_response(reply), reply.finished, truncated, reply.error) for reply in completions]


def _as_samples(chat: ChatTemplate, group: Group, tokens: TokenGroup, responses: list[Tensor]) -> list[Sample]:
    decode = partial(chat.decode, prompt=tokens.prompt, tools=group.tools)
    return [Sample(*decode(ids), tokens.truncated, ids=ids.tolist()) for ids in responses]


def _refuse_no_content(reply: ChatReply) -> None:
    """A filter or a parser has kept the response back. Only one that was cut off as it reasoned has no answer yet."""
    if not reply.has_content and (reply.finished or not reply.reasoning):
        raise RequestError("the server sent no response (`content` is null)")


def _response(completion: Completion) -> Response:
    if not completion.reasoning.strip():
        return completion.text
    return Turn(completion.text.strip(), completion.reasoning.strip()).as_response(completion.finished)


def _errors_of(samples: list[Sample]) -> list[str | None]:
    return [sample.error for sample in samples]


def _prompts_per_chunk(samples_per_prompt: int) -> int:
    """How many prompts are sampled in this process before their samples are saved."""
    on_gpu = default_device().type == "cuda"
    return max(PROMPTS_PER_CHUNK, ceil(GPU_SAMPLES_PER_CHUNK / samples_per_prompt) if on_gpu else 0)


def check_distinct(policies: Mapping[str, PolicyConfig]) -> None:
    """Refuse one model name at two servers, which would share their cached replies. `policies` is by recipe key."""
    first_key: dict[str | None, str] = {}
    for key, policy in policies.items():
        if not policy.url:
            continue
        other = first_key.setdefault(policy.model, key)
        if policies[other].url != policy.url:
            raise UserError(f"{other} has this name at another URL. Serve each under its own name", key=f"{key}.model")
