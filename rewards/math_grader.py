"""The program in which `reward=math` runs math-verify: `python math_grader.py SECONDS`.

It writes a line when it is ready. It then reads lines of JSON, `[answers, response]`, and replies `[score, error]`.

math-verify's time-outs work in a main thread only, and cannot stop the arithmetic of an answer such as 9^{9^{9^9}}.
So they are off, and the kernel ends this process when a response has taken SECONDS of processor time. It imports
nothing of prefloop, so that it starts again quickly.
"""

import json
import logging
import signal
import sys
from functools import lru_cache
from typing import Any

from latex2sympy2_extended.antlr_parser import PSParser
from math_verify import ExprExtractionConfig, LatexExtractionConfig, parse, verify

NO_TIMEOUT: Any = None
BOXES_FIRST = [LatexExtractionConfig(boxed_match_priority=0), ExprExtractionConfig()]


@lru_cache(1024)
def expressions(text: str) -> list[Any]:
    """What math-verify reads as the text's answer: one expression, or none."""
    return parse(text, BOXES_FIRST, "no_fallback", "first_match", parsing_timeout=NO_TIMEOUT)


def grade(answers: list[str], response: str) -> tuple[float | None, str | None]:
    for answer in answers:
        if verify(expressions(answer), expressions(response), timeout_seconds=NO_TIMEOUT):
            return 1.0, None
    if not all(map(expressions, answers)):  # The response may be right, for all that is known.
        return None, "the row's answer cannot be read as mathematics"
    return 0.0, None


def mend_percentages() -> None:
    """Add a method that the parser lacks for ANTLR 4.9, which Hydra pins. Without it no `50\\%` can be read."""
    atom: Any = PSParser.AtomContext
    if not hasattr(atom, "FUNC_GAMMA"):
        atom.FUNC_GAMMA = lambda self: None


def main(seconds: float) -> None:
    logging.disable(logging.WARNING)  # It warns that its time-outs are off.
    mend_percentages()
    replies, sys.stdout = sys.stdout, sys.stderr
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # Which ends the process.
    grade([r"$\frac{1}{2}$"], "0.5")  # The first use builds the parser, which no response should be charged for.
    print("ready", file=replies, flush=True)
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, seconds)
        result = grade(*json.loads(line))
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(result), file=replies, flush=True)


if __name__ == "__main__":
    main(float(sys.argv[1]))
