"""Formats whose prompt is a long document and a query on it."""

from typing import Any

from pydantic import Field, model_validator

from ..messages import ResponseField, TextField
from .schema import Content, Schema

# For the tasks of LongBench whose `input` is empty.
SUMMARY_REQUESTS = {
    "gov_report": "Summarise this government report in about one page.",
    "multi_news": "Summarise these news articles together in about one page.",
    "vcsum": "请为这份会议记录写一段总结。",
}


class LongRewardPrompt(Schema):
    needs = ({"context", "query"},)

    context: TextField
    query: TextField
    answer: ResponseField | None = None

    @model_validator(mode="before")
    @classmethod
    def _has_document(cls, row: dict[str, Any]) -> dict[str, Any]:
        if "query" in row and "context" not in row:
            raise ValueError("has `query` but no `context`. If that is the whole prompt, set data.columns.prompt=query")
        return row

    def content(self) -> Content:
        prompt = [{"role": "user", "content": f"{self.context}\n\n{self.query}"}]
        return Content(prompt, () if self.answer is None else (self.answer,))

    def kept_columns(self) -> dict[str, Any]:
        return {"query": self.query} | ({} if self.answer is None else {"answer": self.answer})


class LongRewardPair(LongRewardPrompt):
    needs = ({"win_response", "lose_response"},)

    win_response: ResponseField
    lose_response: ResponseField

    def content(self) -> Content:
        if self.win_response == self.lose_response == "none":  # The `sft` split of LongReward-10k.
            return super().content()
        return Content(super().content().prompt, (self.win_response, self.lose_response), 1)


class LongBench(Schema):
    needs = ({"input"},)
    unless = {"query"}

    context: TextField
    input: TextField
    answers: list[TextField] | TextField | None = None
    dataset: TextField = ""
    own_id: int | str | None = Field(default=None, alias="_id")

    def content(self) -> Content:
        return Content([{"role": "user", "content": "\n\n".join(filter(None, (self.context, self._query())))}])

    def kept_columns(self) -> dict[str, Any]:
        return {"query": self._query(), "answers": self.answers, "dataset": self.dataset}

    def _query(self) -> str:
        return self.input if self.input.strip() else SUMMARY_REQUESTS.get(self.dataset.strip().lower(), "")
