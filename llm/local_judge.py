"""A judge whose model runs in this process."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from ..core.caching.cache import cache_key
from ..core.context import current_context
from ..data.turns import as_text
from ..models.chat.template import ChatTemplate
from ..models.loading.form import Form
from ..models.loading.placement import default_device
from ..models.loading.weights import load_policy
from ..models.passes import TokenGroup
from ..models.sampling.generation import CPU_CACHE_TOKENS, cache_batches, state_tokens, tokens_that_fit
from ..models.sampling.sampler import Sampler, SampleRequest
from .asking import VERDICT, VERDICT_CUE, Judge, JudgeSettings, Question, Reply, up_to_verdict

VERDICT_ROOM = 32  # Tokens for the cue and a verdict.


class LocalJudge(Judge):
    """A judge in this process. Its weights load with the first question that the cache cannot answer."""

    def __init__(self, config: JudgeSettings, key: str) -> None:
        super().__init__(config, key)
        self._chat, self._device = ChatTemplate(config.model), default_device()
        self._form = Form(current_context().quantization)
        self._identity = [config.identity(), self._device.type, *filter(None, [self._form.quantization])]
        self._turn = asyncio.Lock()

    @cached_property
    def _sampler(self) -> Sampler:
        return Sampler(load_policy(self.config.model, whole=True, form=self._form), self._chat.stop_ids)

    async def ask(self, questions: Sequence[Question], temperature: float, attempt: int) -> list[Reply]:
        if not self.config.guided:
            questions = [replace(question, verdicts=None, reply_start="") for question in questions]
        keys = [self._cache_key(question, temperature, attempt) for question in questions]
        async with self._turn:
            replies = {key: Reply(**saved) for key in keys if (saved := self.cache.get(key))}
            self.meter.cached += len(replies)
            missing = {key: question for key, question in zip(keys, questions, strict=True) if key not in replies}
            replies |= await self._answer(missing, temperature, attempt)
        return [replace(replies[key], text=as_text(replies[key].text), key=key) for key in keys]

    def _cache_key(self, question: Question, temperature: float, attempt: int) -> str:
        asked = (question.messages, question.verdicts, question.reply_start, question.room)
        return cache_key(self._identity, *asked, temperature, *question.draw(attempt))

    async def _answer(self, questions: dict[str, Question], temperature: float, attempt: int) -> dict[str, Reply]:
        """Sample a reply to each question, and cache it. Both are by their cache key."""
        if self._device.type == "cuda":  # This is another thread than the one in which the rank chose its GPU.
            torch.cuda.set_device(self._device)
        too_long = Reply(error=f"the request and `max_new_tokens` exceed the model's {self._chat.max_length} tokens")
        replies = dict.fromkeys(questions, too_long)
        requests = {
            key: SampleRequest(
                self._chat.prompt_ids(question.messages, question.reply_start),
                1,
                self.config.token_limit(question),
                temperature,
                seed=question.seed(attempt),
            )
            for key, question in questions.items()
        }
        sizes = {key: len(request.prompt) + request.max_new_tokens for key, request in requests.items()}
        fitting = [key for key, size in sizes.items() if size + VERDICT_ROOM <= self._chat.max_length]
        # In this order, questions that start alike are neighbours, and their common start is computed once.
        fitting.sort(key=lambda key: requests[key].prompt.tolist())
        # A batch is reserved in one piece, so under a budget it stays small.
        room = tokens_that_fit(self._sampler) if fitting and not self.config.token_budget else CPU_CACHE_TOKENS
        per_branch = state_tokens(self._sampler) if fitting else 0
        for batch in cache_batches([requests[key] for key in fitting], room, per_branch):
            keys = fitting[batch]
            await asyncio.sleep(0)  # Where an interruption takes effect.
            async with self.meter.reserving(sum(sizes[key] for key in keys)):
                before_verdicts = {}
                for key, (response,) in zip(keys, self._sampler.sample([requests[key] for key in keys]), strict=True):
                    question, prompt = questions[key], requests[key].prompt
                    replies[key] = self._reply(question, prompt, response)
                    if question.verdicts:
                        before_verdicts[key] = self._before_verdict(question, replies[key], prompt, response)
                    self.meter.usage.add(len(prompt), len(response))
            values = self._weigh([(questions[key], ids) for key, ids in before_verdicts.items()])
            for key, value in zip(before_verdicts, values, strict=True):
                replies[key] = replace(replies[key], value=value)
            for key in keys:
                self.cache.put(key, vars(replies[key]))
        return replies

    def _reply(self, question: Question, prompt: Tensor, response: Tensor) -> Reply:
        """The reply with any reasoning. If there is some, its answer begins after that, and not with `reply_start`."""
        written, finished = self._chat.decode(response, prompt)
        text = as_text(written, reasoning=True)
        start = question.reply_start if as_text(written) == text else ""
        return Reply(start + text, finished, guided=bool(self.config.guided))

    def _before_verdict(self, question: Question, reply: Reply, prompt: Tensor, response: Tensor) -> Tensor:
        """The ids of the request and the reply up to the answer's last verdict, or up to a cue if it has none."""
        answer = as_text(reply.text)
        if answer == reply.text:
            return self._chat.prompt_ids(question.messages, up_to_verdict(answer))
        # The reasoning keeps the marks that the model wrote around it, which need not be think tags.
        text = self._chat.tokenizer.decode(response[:-1] if reply.finished else response)
        analysis = up_to_verdict(text) if VERDICT.search(answer) else text.rstrip() + VERDICT_CUE
        return torch.cat([prompt, self._chat.encode(analysis)])

    def _weigh(self, answers: Sequence[tuple[Question, Tensor]]) -> list[float]:
        """The mean of the allowed verdicts, weighted by their probability after each question's ids."""
        groups = []
        for question, ids in answers:
            labels = [self._chat.continuation("[[", f"{label}]]") for label in question.verdicts or ()]
            groups.append(TokenGroup(ids, labels))
        likelihoods = self._sampler.likelihoods(groups) if groups else []
        return [
            float(likelihood.softmax(0) @ torch.tensor([*map(float, (question.verdicts or {}).values())]))
            for (question, _), likelihood in zip(answers, likelihoods, strict=True)
        ]
