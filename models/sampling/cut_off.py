"""An early warning that a policy's samples do not come to their end within the token limit."""

import logging
from collections.abc import Sequence

log = logging.getLogger(__name__)

NEARLY_ALL = 0.8


def warn_if_cut_off(finished: Sequence[bool], max_new_tokens: int, can_stop_thinking: bool, key: str = "") -> None:
    """Warn if nearly all of a job's first samples were cut off, before hours are spent on more of them.

    `finished` says of each sample whether it came to its end. `key` names the policy, where a job may have several.
    """
    cut_off = len(finished) - sum(finished)
    if not finished or cut_off < NEARLY_ALL * len(finished):
        return
    advice = "Unless you intend that, stop the job and raise sampling.max_new_tokens"
    if can_stop_thinking:
        advice += ", or if the model thinks before it answers, set chat_template_kwargs.enable_thinking=false"
    counts = f"{cut_off} of the first {len(finished)} samples were cut off at {max_new_tokens} tokens"
    log.warning("%s%s. %s.", f"{key}: " if key else "", counts, advice)
