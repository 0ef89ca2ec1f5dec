"""Where a job's candidates come from: a policy, a file of samples, or the rows themselves."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, model_validator

from ...core.config import Fingerprint, PaidJobConfig, QuantizationConfig
from ...core.errors import MissingKeyError, UserError
from ...core.run_folder import RunFolder
from ...core.store import Lazy
from ...data.readers.samples import samples_file, samples_fingerprint, with_data_of_run
from ...data.records import Group, Sample, distinct_prompts
from ...data.sources import DataConfig
from ...llm.endpoint import EndpointConfig
from ...llm.policies import Policy, PolicyConfig
from ...llm.spending import Forecast
from ...llm.vllm.config import EngineChoice
from ...models.chat.template import ChatConfig
from ...models.loading.locations import OptionalModelName
from ...models.sampling.generation import SamplingConfig
from .rules import PairingRules


class CandidateSampling(EngineChoice, EndpointConfig, SamplingConfig):
    n: int = Field(default=10, ge=2)
    """Candidates for each prompt."""
    model: str | None = None
    """The name by which the server at `url` knows the policy."""

    @model_validator(mode="after")
    def _both_or_neither(self) -> Self:
        if (self.url is None) != (self.model is None):
            raise ValueError("`url` and `model` go together")
        self.check_engine(self.url)
        return self


class CandidatesConfig(QuantizationConfig, ChatConfig, PaidJobConfig):
    has_ranks: ClassVar[bool] = True

    data: DataConfig
    """The prompts. With `samples` from a run's folder, by default that run's."""
    model: OptionalModelName = None
    """The policy that writes the candidates, unless `samples` or sampling.url gives them."""
    samples: Annotated[str | None, Fingerprint(samples_fingerprint)] = None
    """Candidates: an earlier run, LongReward's sampled_responses.jsonl, or rows of `id` and `response`."""
    sampling: CandidateSampling = CandidateSampling()
    max_length: int | None = Field(default=None, ge=16)
    """Token limit of a prompt with one response; by default the model's window."""

    @model_validator(mode="before")
    @classmethod
    def _default_data(cls, keys: Any) -> Any:
        return with_data_of_run(keys)

    @model_validator(mode="after")
    def _can_count_tokens(self) -> Self:
        if self.sampling.url and not self.samples and self.max_length and not self.model:
            raise MissingKeyError(
                "is required, for its tokenizer, to hold a served policy's prompts to `max_length`", key="model"
            )
        return self

    @property
    def has_source(self) -> bool:
        return bool(self.model or self.samples or self.sampling.url)

    def source(self) -> PolicyConfig:
        if self.samples:
            return PolicyConfig(samples=samples_file(self.samples))
        if not self.sampling.url:
            return PolicyConfig(model=self.model)
        server = self.sampling.model_dump(include={*EndpointConfig.model_fields, "model"})
        return PolicyConfig(**server, tokenizer=self.model)


class Pool:
    """Prompts with their candidates. Where the config names no source of those, they are the rows' own responses."""

    def __init__(self, config: CandidatesConfig) -> None:
        config.data.refuse_repeats("data")
        self.rows, self._limited = config.data.read(), config.data.is_partial
        self.prompts = distinct_prompts(self.rows) if config.has_source and not config.samples else self.rows
        self._policy = None
        if config.has_source:
            self._policy = Policy("sampling", config.source(), config.sampling, config, config.max_length, config.seed)
        elif all(len(row.responses) < 2 for row in self.rows):
            raise UserError("no row has several responses. Set `model` to sample some, or give `samples`", key="data")

    def candidates(self, run: RunFolder) -> Sequence[list[Sample]]:
        """Each prompt's samples, with the failed ones."""
        if not self._policy:
            return Lazy(_given, self.rows)
        self._policy.check(self.prompts, self._limited)
        return self._policy.respond(self.prompts, run, "sampling")

    def rehearse(self) -> tuple[Sequence[list[Sample]], dict[str, Forecast]]:
        """For a dry run: the candidates or stand-ins for them, and what a server would be paid."""
        return self._policy.rehearse(self.prompts, self._limited) if self._policy else (Lazy(_given, self.rows), {})

    def groups(self, candidates: Sequence[list[Sample]], indices: Sequence[int]) -> Sequence[Group]:
        """The prompts at these indices, with their candidates as responses."""
        return Lazy(lambda index: self.prompts[index].with_responses([one.text for one in candidates[index]]), indices)

    def bare_prompts(self) -> Sequence[Group]:
        return Lazy(lambda prompt: prompt.with_responses([]), self.prompts)


def usable_ones(sampled: Sequence[list[Sample]], allow_cut_off: bool) -> Sequence[list[Sample]]:
    """Each prompt's samples that did not fail, and that came to their end unless `allow_cut_off`."""
    may_use = PairingRules(allow_cut_off=allow_cut_off).may_pair
    return Lazy(lambda samples: list(filter(may_use, samples)), sampled)


def _given(row: Group) -> list[Sample]:
    return [Sample(response) for response in row.responses]
