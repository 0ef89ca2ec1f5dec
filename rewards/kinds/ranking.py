"""HelpSteer3's format for a generative reward model: what it is asked, and how its reply is read."""

import re
from dataclasses import dataclass, replace

from ...data.records import Group
from ...data.turns import Message, as_text
from ...models.chat.template import ChatTemplate
from ...models.passes import TokenGroup
from ...models.sampling.branch_cache import common_prefix
from .judged import shown

# Trained models know these words, so a change to them is a new version of the metadata that is saved with a model.
REQUEST = """{material}

Compare the two responses to this conversation, and reason before you decide.{helpfulness}
End with a ranking as \\boxed{{z}}: 1 if response 1 is much better, 2 better, 3 slightly better; \
4 if response 2 is slightly better, 5 better, 6 much better."""
HELPFULNESS = " Rate the helpfulness of each, from 1 to 5, as \\boxed{x, y}."
RANKING_BOX = re.compile(r"\\boxed\s*\{\s*([^{},]*?)\s*\}")
HELPFULNESS_BOX = re.compile(r"\\boxed\s*\{\s*([1-5])\s*,\s*([1-5])\s*\}")


@dataclass(frozen=True)
class Verdict:
    ranking: int
    """From 1, where response 1 is much better, to 6. There is no tie."""
    helpfulness: tuple[int, int] | None = None

    @classmethod
    def of(cls, strength: float, helpfulness: tuple[int, int] | None = None) -> "Verdict":
        """The verdict that prefers response 1 with this strength, which is rounded and held to 1 to 3."""
        return cls(4 - min(3, max(1, round(strength))), helpfulness)

    @classmethod
    def read(cls, text: str) -> "Verdict":
        """Read a reply's last box of each kind. Raises ValueError."""
        rankings, ratings = RANKING_BOX.findall(text), HELPFULNESS_BOX.findall(text)
        if not rankings or not re.fullmatch("[1-6]", rankings[-1]):
            raise ValueError("the reply does not end with a ranking from \\boxed{1} to \\boxed{6}")
        return cls(int(rankings[-1]), (int(ratings[-1][0]), int(ratings[-1][1])) if ratings else None)

    def swapped(self) -> "Verdict":
        return Verdict(7 - self.ranking, self.helpfulness and (self.helpfulness[1], self.helpfulness[0]))

    def text(self) -> str:
        ratings = "\\boxed{{{}, {}}}\n".format(*self.helpfulness) if self.helpfulness else ""
        return f"{ratings}\\boxed{{{self.ranking}}}"

    def accuracy(self, label: "Verdict") -> float:
        """Grade this verdict from 0 to 1: half for the right side, and half for being close to the label.

        By closeness alone, 4 would beat 1 where the label is 3.
        """
        errors = [abs(a - b) for a, b in zip(self.helpfulness or (), label.helpfulness or (), strict=False)]
        closeness = 1 - (abs(self.ranking - label.ranking) + sum(errors)) / (5 + 4 * len(errors))
        return (((self.ranking <= 3) == (label.ranking <= 3)) + closeness) / 2


def requests(pair: Group, helpfulness: bool) -> list[list[Message]]:
    """The two requests for a pair: with its responses in their order, and swapped."""
    a, b = pair.responses
    materials = [shown(pair, response_1=a, response_2=b), shown(pair, response_1=b, response_2=a)]
    texts = [
        REQUEST.format(material=material, helpfulness=HELPFULNESS if helpfulness else "") for material in materials
    ]
    return [[{"role": "user", "content": text}] for text in texts]


def shortened(pair: Group, helpfulness: bool, chat: ChatTemplate, limit: int) -> tuple[Group, TokenGroup]:
    """The pair as it fits in `limit` tokens, and its two requests: the start that they share, and the rest of each."""

    def encode(pair: Group) -> TokenGroup:
        first, second = (chat.prompt_ids(messages) for messages in requests(pair, helpfulness))
        shared = common_prefix(first[:-1], second[:-1])
        return TokenGroup(first[:shared], [first[shared:], second[shared:]])

    answers = replace(pair, responses=[as_text(response) for response in pair.responses])
    return chat.fit(answers, encode, limit, scorer=True, together=2)
