"""`reward=model`: a scalar reward model, or one label of a classifier."""

import copy
import logging
from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from torch import Tensor

from ...core.config import OPERATIONAL, QuantizationConfig
from ...core.errors import UserError
from ...data.records import Group, label_key
from ...data.turns import as_text
from ...models.batching import DEFAULT_TOKENS, infer
from ...models.chat.template import ChatConfig, ChatTemplate
from ...models.loading.locations import ModelName
from ...models.loading.weights import load_scorer
from ...models.passes import TokenGroup, sequence_logits
from ..interface import MODEL_PASS_LOCK, RewardKind, Score

log = logging.getLogger(__name__)


class ModelRewardConfig(QuantizationConfig, RewardKind):
    kind: Literal["model"] = "model"
    path: ModelName
    """An `rm` run's folder, or the folder or hub id of a sequence classifier."""
    label: str | int | None = None
    """For a classifier with several labels: the name or number of the one whose log-odds are the score."""
    token: int | None = Field(default=None, ge=0)
    """For a language model: the id whose logit after the conversation is the score. It is 0 for Nemotron's."""
    input: Literal["chat", "pair", "response"] = "chat"
    """What the model was trained to read: the `chat` in its template, a `pair` of texts, or the `response` alone."""
    reasoning: bool | None = None
    """Show it each response's reasoning too; by default only if `rm` trained it so."""
    max_length: int | None = Field(default=None, ge=16)
    """Token limit of a prompt with one response; by default the one that it was trained with."""
    micro_batch_tokens: Annotated[int, OPERATIONAL] = Field(default=DEFAULT_TOKENS, ge=1)
    """Tokens in one forward pass."""

    def load(self) -> "ModelReward":
        return ModelReward(self)


class ModelReward:
    def __init__(self, config: ModelRewardConfig) -> None:
        self._config, as_chat = config, config.input == "chat"
        template = ChatConfig(chat_template=None if as_chat else "plain")
        chat = ChatTemplate(config.path, template, config.max_length, scorer=True, reasoning=config.reasoning)
        self._chat = chat
        if as_chat and not chat.has_template:
            log.warning("%s may not have been trained on chats. See reward.input.", config.path)
        self._label = None if config.label is None else _label_number(config.label, chat.model_config.id2label)
        self._model = load_scorer(chat, self._label is not None, as_chat, config.quantization, config.token)
        self._segments = not as_chat and 1 in chat.tokenizer("a", "b").get("token_type_ids", ())
        # `split_special_tokens` changes a tokenizer's state, which another thread may be relying on.
        self._text_tokenizer = chat.tokenizer if as_chat else copy.deepcopy(chat.tokenizer)

    def score(self, groups: Sequence[Group]) -> list[list[Score]]:
        tokens = list(map(self._tokens, groups))
        compute = partial(sequence_logits, segments=self._segments and self._config.input == "pair")
        with MODEL_PASS_LOCK:
            results = infer(self._model, tokens, compute, self._config.micro_batch_tokens)
        return [
            [Score.of(self._value(logits), group.truncated) for logits in group_logits]
            for group, group_logits in zip(tokens, results, strict=True)
        ]

    def _tokens(self, group: Group) -> TokenGroup:
        if self._config.input == "chat":
            return self._chat.for_scorer(group)
        return self._chat.fit(self._chat.shown(group), self._without_template, self._chat.max_length, scorer=True)[1]

    def _without_template(self, group: Group) -> TokenGroup:
        """Tokenise each text, or pair of texts, as the tokenizer joins it. Of a pair, the prompt is the first."""
        tokenizer, texts = self._text_tokenizer, [as_text(response, reasoning=True) for response in group.responses]
        first = [[as_text(group.prompt)] * len(texts)] if self._config.input == "pair" else []
        encoded = tokenizer(*first, texts, split_special_tokens=True, verbose=False)
        rows = [torch.tensor(ids or [tokenizer.eos_token_id], dtype=torch.int32) for ids in encoded["input_ids"]]
        split = encoded["token_type_ids"][0].count(0) if first and self._segments else 0
        return TokenGroup(rows[0][:split], [row[split:] for row in rows])

    def _value(self, logits: Tensor) -> float:
        """The score from one response's logits: the label's log-odds where labels compete, and else its logit."""
        if len(logits) == 1:
            return float(logits[0])
        if self._label is None or self._label >= len(logits):  # A model's own code need not follow its config.
            raise UserError(
                f"must say which of the {len(logits)} outputs of {self._config.path} to use", key="reward.label"
            )
        if self._chat.model_config.problem_type in ("multi_label_classification", "regression"):
            return float(logits[self._label])  # These labels do not compete.
        others = torch.cat([logits[: self._label], logits[self._label + 1 :]])
        return float(logits[self._label] - others.logsumexp(0))


def _label_number(label: str | int, names: dict[int, Any]) -> int:
    known = {str(number): number for number in names} | {label_key(str(name)): n for n, name in names.items()}
    if label_key(str(label)) not in known:
        raise UserError(f"must be one of {', '.join(map(str, names.values()))}", key="reward.label")
    return known[label_key(str(label))]
