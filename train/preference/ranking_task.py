"""What a generative reward model is asked about a pair, and how its reply is graded."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ...core.errors import UserError
from ...data.cleaning.selection import Selection
from ...data.labels import annotations, as_pairs, swapped, value_of
from ...data.records import Group, without_ties
from ...data.turns import as_text
from ...llm.verdicts import inert
from ...models.chat.template import ChatTemplate, Encoder
from ...models.passes import TokenGroup
from ...rewards.kinds.generative import prompt_limit
from ...rewards.kinds.judged import shown
from ...rewards.kinds.ranking import Verdict, requests, shortened

HELPFULNESS_COLUMNS = ("helpfulness1", "helpfulness2")


class RankingTask:
    def __init__(self, chat: ChatTemplate, selection: Selection, max_new_tokens: int) -> None:
        self._chat, self._limit = chat, prompt_limit(chat, max_new_tokens)
        self.pairs = without_ties(as_pairs(selection.train))
        rated = [_helpfulness(pair) is not None for pair in self.pairs]
        if any(rated) and not all(rated):
            row = self.pairs[rated.index(False)].id
            raise UserError(f"row {row} has no {' and '.join(HELPFULNESS_COLUMNS)}, and other rows have", key="data")
        self.helpfulness = any(rated)

    @property
    def encode(self) -> Encoder:
        """From a pair to the tokens of its request in both orders."""
        return Encoder(
            self._chat,
            lambda pair: shortened(pair, self.helpfulness, self._chat, self._limit)[1],
            settings=("ranking request", self.helpfulness, self._limit),
            code=(shortened, shown, inert),
        )

    def label(self, pair: Group) -> Verdict:
        """The right verdict, with the chosen response shown first."""
        return Verdict.of(pair.strength or 0, _helpfulness(pair))

    def demonstrations(self) -> Iterator[dict[str, Any]]:
        """A row for `sft` from each annotator who agrees with the label, in the order that their reasoning names."""
        for pair in self.pairs:
            flip = swapped(pair)
            agreeing = [
                annotation for annotation in annotations(pair) if annotation.score and (annotation.score > 0) == flip
            ]
            if not (agreeing := [annotation for annotation in agreeing if (annotation.reasoning or "").strip()]):
                continue
            prompt = requests(shortened(pair, self.helpfulness, self._chat, self._limit)[0], self.helpfulness)[flip]
            for annotation in agreeing:
                verdict = Verdict.of(abs(annotation.score), _helpfulness(pair))
                reasoning = inert(str(annotation.reasoning).strip().replace("@Response", "Response"), chat=True)
                reply = f"{reasoning}\n{(verdict.swapped() if flip else verdict).text()}"
                yield {"id": pair.id, "prompt": prompt, "response": reply}

    def verdict(self, ids: Tensor) -> Verdict | None:
        """What a sampled reply says, if it is finished and in the format."""
        text, finished = self._chat.decode(ids)
        try:
            verdict = Verdict.read(as_text(text))
        except ValueError:
            return None
        return verdict if finished and (verdict.helpfulness or not self.helpfulness) else None

    def graded(self, ids: Tensor, label: Verdict) -> dict[str, Any]:
        """A reply with its two rewards. Any verdict in the format earns more than none."""
        (text, finished), verdict = self._chat.decode(ids), self.verdict(ids)
        rewards = {"format": float(bool(verdict)), "accuracy": verdict.accuracy(label) if verdict else 0.0}
        return {"reply": text, "finished": finished, "label": label.ranking} | rewards


def request_tokens(pair: TokenGroup, order: int) -> Tensor:
    """A pair's tokens are its request in both orders, split after the start that they share. This is one of them."""
    return torch.cat([pair.prompt, pair.responses[order]])


def _helpfulness(pair: Group) -> tuple[int, int] | None:
    """The rating of the chosen response and of the rejected one, if the row has them."""
    values = [value_of(pair, column) for column in HELPFULNESS_COLUMNS]
    if all(value in (None, "") for value in values):
        return None
    if not all(str(value).strip().removesuffix(".0") in tuple("12345") for value in values):
        raise UserError(
            f"row {pair.id}: {' and '.join(HELPFULNESS_COLUMNS)} must be whole numbers from 1 to 5", key="data"
        )
    first, second = (int(float(value)) for value in values)
    return (second, first) if swapped(pair) else (first, second)
