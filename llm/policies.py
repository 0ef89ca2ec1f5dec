"""A policy's responses to many prompts: sampled here or by vLLM, asked of a server, or read from a file."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain
from math import ceil
from typing import Annotated, Any, Self

from pydantic import model_validator
from torch import Tensor

from ..core import shorthands
from ..core.config import Fingerprint, JobConfig
from ..core.errors import RunError, UserError
from ..core.files import file_fingerprint
from ..core.run_folder import RunFolder
from ..core.store import Lazy, in_chunks
from ..data.messages import openai_messages
from ..data.readers.rows import SUFFIXES
from ..data.readers.samples import read_samples
from ..data.records import Group, Sample
from ..data.turns import Response, Turn, as_text
from ..models.chat.template import ChatConfig, ChatTemplate
from ..models.loading.form import Form
from ..models.loading.locations import OptionalModelName, local_or_served
from ..models.loading.placement import default_device
from ..models.loading.weights import load_policy
from ..models.passes import TokenGroup
from ..models.sampling.cut_off import warn_if_cut_off
from ..models.sampling.generation import SamplingConfig, derived_seed, sample_in_batches
from ..models.sampling.sampler import Sampler, SampleRequest
from .background import in_order
from .endpoint import Completion, Endpoint, EndpointConfig
from .server import unless_failing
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
        if self._chat:
            self._chat.for_sampling(prompts[0], self._sampling.max_new_tokens)
            if self._vllm:
                self._engine  # noqa: B018 (making it checks it)

    def respond(self, prompts: Sequence[Group], run: RunFolder, label: str) -> Sequence[list[Sample]]:
        """Each prompt's samples, saved in the run as they come. Call `check` first. If all fail, the run stops."""
        if self._config.samples:
            return self._from_file
        written = self._sampling.n * min(self._sampling.max_new_tokens, TYPICAL_ANSWER_TOKENS)

        def chunks_as_json(remaining: Sequence[Group]) -> Iterator[list[Any]]:
            for chunk in self._watched(remaining, run):
                yield [list(map(vars, samples)) for samples in chunk]

        saved = run.resumable(label, prompts, chunks_as_json, lambda group: rough_tokens(group.prompt) + written)
        errors = Counter(sample["error"] for sample in chain.from_iterable(saved) if sample.get("error"))
        if errors:
            message = f"{errors.total()} responses failed: {errors.most_common(1)[0][0]}"
            if errors.total() == len(prompts) * self._sampling.n:
                run.forget(label)
                raise RunError(message, key=self._key)
            log.warning("%s: %s", self._key, message)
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
        return Endpoint(self._config, str(self._config.model), self._key)

    @cached_property
    def _engine(self) -> FrozenEngine:
        assert self._chat is not None and self._vllm is not None
        flags = {"skip-tokenizer-init": True, "max-model-len": self._max_length or "auto"}
        return FrozenEngine(self._chat, self._vllm, "sampling", flags)

    def _watched(self, prompts: Sequence[Group], run: RunFolder) -> Iterator[list[list[Sample]]]:
        """`_stream`, with a warning after the first chunk of prompts if nearly all their samples were cut off."""
        first: list[list[Sample]] = []
        enough = min(PROMPTS_PER_CHUNK, len(prompts))  # A server's results come one prompt at a time.
        for chunk in self._stream(prompts, run):
            if len(first) < enough:
                first += chunk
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

    def _stream(self, prompts: Sequence[Group], run: RunFolder) -> Iterator[list[list[Sample]]]:
        """The prompts' samples in order, a chunk of prompts at a time."""
        if self._vllm:
            yield from ([samples] for samples in self._from_vllm(prompts))
            return
        if not self._config.url:
            assert self._chat is not None
            model = load_policy(self._chat.name, form=Form(rope_scaling=self._chat.rope_scaling))
            sampler = Sampler(model, self._chat.stop_ids)
            for chunk in in_chunks(prompts, _prompts_per_chunk(self._sampling.n)):
                yield self._sample(self._chat, sampler, chunk)
            return
        window = 2 * max(self._config.concurrency, self._sampling.n)
        answers = in_order(self._ask, map(self._shortened, prompts), window, lambda _: self._sampling.n)
        results = unless_failing(answers, _errors_of, self._config.patience, self._key)
        with self._endpoint.meter.recorded(run):
            yield from ([samples] for samples in results)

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

    async def _ask(self, prompt: tuple[Group, bool]) -> list[Sample]:
        (group, truncated), sampling = prompt, self._sampling
        fields = {
            "messages": openai_messages(group.prompt),
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "max_tokens": sampling.max_new_tokens,
        }
        if self._chat_config.chat_template_kwargs:
            fields["chat_template_kwargs"] = self._chat_config.chat_template_kwargs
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
