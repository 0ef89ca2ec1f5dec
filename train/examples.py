"""What `sft` learns from each row, as tokens."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import torch

from ..core.errors import UserError, under_key
from ..core.store import Lazy
from ..data.cleaning.imitation import learnt_responses, through_last_answer, without_learning_earlier_turns
from ..data.cleaning.loss_columns import for_imitation
from ..data.cleaning.selection import describe
from ..data.records import Group
from ..data.sources import DataConfig
from ..data.turns import is_learnt
from ..models.chat.template import ChatTemplate
from ..models.passes import TokenGroup
from .engine.tokenised import Tokenised, tokenise

log = logging.getLogger(__name__)


class Examples:
    """Each response of each row, or for a preference the chosen one. Ties and disliked responses are counted."""

    def __init__(self, key: str, data: DataConfig, chat: ChatTemplate, all_turns: bool, budget: int) -> None:
        """`budget` is the tokens of a forward pass."""
        rows = data.read()
        with under_key(key):
            rows, self.note = for_imitation(rows)
        if all_turns:
            rows = Lazy(through_last_answer, rows)
        self.row_of: list[int] = []
        responses: list[int] = []
        counts = Counter[str]()
        for index, row in enumerate(rows):
            if not row.responses:
                raise UserError(f"row {row.id} has no response to learn from", key=key)
            learnt = learnt_responses(row, all_turns)
            counts["ties" if row.strength == 0 else "disliked"] += not learnt
            counts["earlier_turns"] += sum(map(is_learnt, row.prompt)) if learnt and not all_turns else 0
            self.row_of += [index] * len(learnt)
            responses += learnt
        if not responses:
            raise UserError("every response is disliked" if counts["disliked"] else "every pair is a tie", key=key)

        def with_one_response(example: int) -> Group:
            row = rows[self.row_of[example]]
            if all_turns and example and self.row_of[example - 1] == self.row_of[example]:
                row = without_learning_earlier_turns(row)  # The row's first example has them.
            return replace(row, responses=[row.responses[responses[example]]])

        self.groups = Lazy(with_one_response, range(len(responses)))
        self.tokenised = tokenise(key, self.groups, chat.for_all_turns if all_turns else chat.for_policy)
        longest = truncated = branched = 0
        for example in self.tokenised:
            longest, truncated = max(longest, example.tokens.longest()), truncated + example.tokens.truncated
            branched += bool(example.tokens.branch_counts)
        # A conversation in several branches gets more room, so that they can share a long document.
        self._room = longest + budget if branched else max(longest, budget)
        self.counts = {"rows": len(rows), "responses": len(responses), "ties": counts["ties"], "truncated": truncated}
        self.counts |= {"disliked": counts["disliked"]} if counts["disliked"] else {}
        log.info("%s: %s", key, describe(self.counts))
        if branched:
            message = "%s: the template repeats earlier turns in another form, so %d chats have several branches."
            log.info(message, key, branched)
        if earlier := counts["earlier_turns"]:
            log.info("%s: %d earlier turns of the assistant are not learnt. Set turns=all for them.", key, earlier)

    def groups_of(self, indices: Sequence[int], shared: bool) -> list[Tokenised]:
        """These examples' branches as groups. If `shared`, those of one row are one group, as far as it has room."""
        groups: list[Tokenised] = []
        for index in sorted(indices) if shared else indices:
            example = self.tokenised[index]
            prompt = example.tokens.prompt
            for branch in example.tokens.branches():
                last = groups[-1] if shared and groups and self.row_of[groups[-1].index] == self.row_of[index] else None
                fits = last and sum(last.tokens.lengths()) + len(branch.ids) <= self._room
                # Truncation may have given a row's examples different prompts.
                if last and fits and torch.equal(last.tokens.prompt, prompt):
                    groups[-1] = replace(last, tokens=TokenGroup.of(prompt, [*last.tokens.branches(), branch]))
                else:
                    groups.append(replace(example, tokens=TokenGroup.of(prompt, [branch])))
        return groups
