"""`reward=math`: 1 for a response whose final answer is mathematically equal to the row's, and 0 for any other."""

import json
import re
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from ...core.config import OPERATIONAL
from ...core.errors import RunError
from ...data.records import Group
from ...data.turns import Response
from ..answers import BOX, AnswerRewardConfig, conclusion, stated_answer
from ..interface import Score

GRADER = Path(__file__).parents[1] / "math_grader.py"
DELIMITER = re.compile(r"(?<!\\)(\$|\\[()\[\]])")
SPACE_BETWEEN_THOUSANDS = re.compile(r"(?<=\d) (?=\d{3}\b)")  # LaTeX would read 1 000 as a product.
TEXT_IN_FORMULA = re.compile(r"\\(text\w*|mathrm|mbox)\{[^{}]*\}")
# A word of prose has three letters, or two before another word. Two alone may be a product, as in `1 + xy`.
WORD = re.compile(r"(?<!\S)(?!(and|or|sin|cos|tan|log|ln|pi)\b)([^\W\d_]{3,}(?![^\s.,:!?])|[^\W\d_]{2}\s+[\w$])")


class MathRewardConfig(AnswerRewardConfig):
    kind: Literal["math"] = "math"
    timeout: Annotated[float, OPERATIONAL] = Field(default=5, gt=0, le=10**6)
    """Seconds of processor time for one response, after which it counts as a failure."""

    def load(self) -> "MathReward":
        return MathReward(self)


class MathReward:
    def __init__(self, config: MathRewardConfig) -> None:
        self._config = config
        self._grader = _Grader(config.timeout)
        self._lock = threading.Lock()

    def score(self, groups: Sequence[Group]) -> list[list[Score]]:
        with self._lock:
            return [self._score(group) for group in groups]

    def _score(self, group: Group) -> list[Score]:
        answers = [_for_math_verify(answer) for answer in self._config.answers(group)]
        scores = []
        for response in group.responses:
            if self._grader.has_ended():
                self._grader = _Grader(self._config.timeout)
            scores.append(self._grader.grade(answers, _for_math_verify(response)))
        return scores


def _for_math_verify(response: Response) -> str:
    r"""The part of a text that holds its answer, in a form that math-verify reads whole.

    It finds boxes, and numbers in prose. A bare formula must be marked as LaTeX, or `2\sqrt{3}` would be read as 2.
    """
    text = conclusion(response)
    if BOX.search(text):
        return text
    answer = stated_answer(response)
    if WORD.search(TEXT_IN_FORMULA.sub("", answer)):
        return text.rpartition("####")[2] if "####" in text.strip().rpartition("\n")[2] else text
    formula = SPACE_BETWEEN_THOUSANDS.sub("", DELIMITER.sub("", answer))
    return f"$${formula}$$"


class _Grader:
    """A process that runs math_grader.py, until an answer takes it too long."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._process = subprocess.Popen(
            [sys.executable, "-P", GRADER, str(seconds)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,  # Ctrl-C is for the job, which then ends the grader.
        )
        self._end = weakref.finalize(self, _end, self._process)
        if not self._exchange(""):
            raise RunError("math-verify did not start. Install it with `pip install math-verify`", key="reward")

    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def grade(self, answers: list[str], response: str) -> Score:
        if reply := self._exchange(json.dumps([answers, response]) + "\n"):
            return Score(*json.loads(reply))
        if self._process.returncode == -signal.SIGPROF:
            return Score(None, f"math-verify did not decide within its `timeout` of {self._seconds:g} s")
        return Score(None, f"math-verify ended with status {self._process.returncode}")

    def _exchange(self, request: str) -> str:
        """Send a request, and return the next line that the process writes. If there is none, the process has ended."""
        assert self._process.stdin and self._process.stdout
        reply = ""
        try:
            with suppress(BrokenPipeError):
                self._process.stdin.write(request)
                self._process.stdin.flush()
            reply = self._process.stdout.readline()
        finally:
            if not reply:  # Also after Ctrl-C, or the next request would get this one's reply.
                self._end()
        return reply


def _end(process: subprocess.Popen[str]) -> None:
    with suppress(BrokenPipeError), process:  # Leaving the block closes the pipes and waits.
        process.kill()
