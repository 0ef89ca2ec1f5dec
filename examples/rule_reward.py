"""A rule as a reward: answer in one whole sentence, and briefly.

prefloop score data=recipes/demo_data/preferences_validation.jsonl reward=function \
  reward.target=examples/rule_reward.py:one_sentence
"""

import re

SENTENCE_END = re.compile(r"[.!?](?:\s|$)")


def one_sentence(prompt: list[dict[str, str]], responses: list[str]) -> list[float]:
    """A point for exactly one sentence that comes to its end, less a hundredth for each word."""
    scores = []
    for text in map(str.strip, responses):
        is_one_sentence = len(SENTENCE_END.findall(text)) == 1 and text.endswith((".", "!", "?"))
        scores.append(is_one_sentence - len(text.split()) / 100)
    return scores
