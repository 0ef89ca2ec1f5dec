"""From messages to token ids: the one place where a chat template is applied."""

import copy
import inspect
import logging
import re
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property, partial
from importlib.metadata import distributions
from pathlib import Path
from typing import Annotated, Any

import torch
from jinja2 import TemplateError
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer

from ...core.config import Config, Fingerprint
from ...core.context import current_context
from ...core.errors import UserError, first_line
from ...core.files import digest, file_fingerprint, read_json, write_json
from ...data.records import Group
from ...data.turns import Message, Response, as_messages
from ..loading.hub import is_trusted, not_loaded
from ..loading.locations import METADATA_FILE, ModelMetadata, adapter_base, locate, model_file, read_metadata
from ..passes import TokenGroup
from ..sampling.branch_cache import common_prefix
from .text_encoder import SEAM, TextEncoder
from .truncation import fit

log = logging.getLogger(__name__)

PLAIN_TEMPLATE = Path(__file__).with_name("plain_template.jinja")
# How much of a prompt's end is tokenised again with each response. No token reaches further back.
CONTEXT_CHARACTERS = 256
CLOCK = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
OTHER_USE_OF_CLOCK = re.compile(r"strftime_now(?!\s+is\s)")
PROBE = Group("template check", [{"role": "user", "content": "QUESTIONTEXT"}], ["ANSWERTEXT"])
LIBRARIES = ("prefloop", "transformers", "tokenizers", "jinja2")

_is_quiet = ContextVar("is_quiet", default=False)


def _is_jinja(template: str) -> bool:
    return "{{" in template or "{%" in template


def _template_fingerprint(template: str) -> str:
    return digest(template) if template == "plain" or _is_jinja(template) else file_fingerprint(template)


def _without_tool_calls(message: Message) -> Message:
    return {key: value for key, value in message.items() if key != "tool_calls"}


class ChatConfig(Config):
    chat_template: Annotated[str | None, Fingerprint(_template_fingerprint)] = None
    """In place of the model's own template: a Jinja file, Jinja text, or `plain`. Saved with the model."""
    chat_template_kwargs: dict[str, Any] = {}
    """Variables for the template, such as enable_thinking. Saved with the model."""
    stop_tokens: list[str] = []
    """Tokens that end a response, beside the model's own. Saved with the model."""


@dataclass(frozen=True)
class Encoder:
    """A function from a group to its tokens that knows all it depends on, so that its results can be kept."""

    chat: "ChatTemplate"
    encode: Callable[[Group], TokenGroup]
    settings: tuple[Any, ...]
    """The kind of encoding, and any values that it depends on beside the chat's own."""
    code: tuple[Any, ...] = ()
    """A function or class from each further module that it runs."""

    def __call__(self, group: Group) -> TokenGroup:
        return self.encode(group)

    def quietly(self, group: Group) -> TokenGroup:
        """Encode a group without warning that it was shortened. A caller with threads warns in the rows' order."""
        previous = _is_quiet.set(True)
        try:
            return self.encode(group)
        finally:
            _is_quiet.reset(previous)

    def fingerprint(self) -> str | None:
        """A hash of all that the tokens depend on apart from the group, or None where that is not known."""
        try:
            # In a clone, the code changes while the version stays.
            sources = [
                Path(inspect.getfile(part)).read_bytes() for part in (ChatTemplate, TextEncoder, fit, Group, *self.code)
            ]
        except OSError:
            return None
        versions = [found.version for name in LIBRARIES for found in distributions(name=name)]
        chat = self.chat.fingerprint()
        return chat and digest(repr((chat, self.settings, versions, sources)))


class ChatTemplate:
    """A model's tokenizer, template, stop tokens and length limit. No weights are loaded."""

    def __init__(
        self,
        name: str,
        config: ChatConfig | None = None,
        max_length: int | None = None,
        scorer: bool = False,
        now: datetime | None = None,
    ) -> None:
        """`now` is the date for templates that write one. Within a run it is by default that of its first start."""
        self._now = now or current_context().started or datetime.now()
        config, metadata, base = config or ChatConfig(), read_metadata(name), adapter_base(name)
        self.name = name
        self._base = base or name
        try:
            source = name if model_file(name, "tokenizer_config.json") else self._base
            self.tokenizer: Any = AutoTokenizer.from_pretrained(locate(source), trust_remote_code=is_trusted())
            model_config = AutoConfig.from_pretrained(
                locate(self._base), trust_remote_code=is_trusted()
            ).get_text_config()
        except (OSError, ValueError) as error:
            raise not_loaded(name, error) from error
        if len(self.tokenizer) <= len(self.tokenizer.added_tokens_decoder) + 1:
            raise UserError(f"{name} has no tokenizer files")  # transformers makes up an empty one.
        self.model_config: Any = model_config
        self._text = TextEncoder(self.tokenizer)
        self.has_template = bool(self.tokenizer.chat_template)
        self._set_template(config.chat_template, scorer)
        self.template_kwargs = metadata.chat_template_kwargs | config.chat_template_kwargs
        self.stop_tokens = list(dict.fromkeys([*metadata.stop_tokens, *config.stop_tokens]))
        if unknown := [token for token in self.stop_tokens if token not in self.tokenizer.get_vocab()]:
            raise UserError(f"{unknown[0]!r} is not one token of {name}", key="stop_tokens")
        self._window = self._window_of(model_config)
        self.max_length: int = max_length or metadata.max_length or self._window
        if self.max_length > self._window:
            raise UserError(
                f"{self.max_length} is more than the {self._window} tokens that {name} can read", key="max_length"
            )
        self._has_shortened = False

        added = self.tokenizer.added_tokens_decoder
        self._special = {index: token.content for index, token in added.items() if token.special}
        names = [re.escape(token) for token in self._special.values() if len(token) > 1]
        self._special_pattern = re.compile("|".join(names) or r"(?!)")
        probe = self._render(PROBE, PROBE.responses[0])
        if PROBE.prompt[0]["content"] not in probe or str(PROBE.responses[0]) not in probe:
            raise UserError("it does not write the content of `messages`", key="chat_template")

    @property
    def for_policy(self) -> Encoder:
        """The prompt as it is given for sampling, and each response as its continuation to the end of the turn."""
        return Encoder(self, lambda group: self.fit(group, self._policy_tokens, self.max_length)[1], ("policy",))

    @property
    def for_scorer(self) -> Encoder:
        """Each whole conversation as `apply_chat_template` tokenises it, split after the start that they share."""
        fitted = partial(self.fit, encode=self._scorer_tokens, limit=self.max_length, scorer=True)
        return Encoder(self, lambda group: fitted(group)[1], ("scorer",))

    def for_prompts(self, new_tokens: int) -> Encoder:
        """`for_sampling`, as an encoder of many groups."""
        return Encoder(self, partial(self.for_sampling, new_tokens=new_tokens), ("sampling", new_tokens))

    def fingerprint(self) -> str | None:
        """A hash of the tokenizer, the template as it is applied, and the limit.

        None for a tokenizer with code of its own, or a template whose use of the clock cannot be fixed to `now`.
        """
        template = self.tokenizer.chat_template
        named = template if isinstance(template, dict) else {"default": template}
        templates = {name: self._dated(text) for name, text in named.items()}
        tokenizer = self._text.fingerprint()
        if tokenizer is None or any(map(OTHER_USE_OF_CLOCK.search, templates.values())):
            return None
        return digest(repr((tokenizer, templates, self.template_kwargs, sorted(self.stop_ids), self.max_length)))

    def length(self, group: Group) -> int:
        """The tokens of the prompt with its longest response, as a reward model would read them whole."""
        texts = [self._render(group, response) for response in group.responses or [None]]
        return max(map(len, self._text.conversations(self._render(group, None), texts)))

    def for_sampling(self, group: Group, new_tokens: int) -> TokenGroup:
        """The prompt alone, with room left for `new_tokens`."""
        return self.shortened(group, new_tokens)[1]

    def shortened(self, group: Group, new_tokens: int) -> tuple[Group, TokenGroup]:
        """As `for_sampling`, with the shortened group as well, whose text a server can sample from."""
        if new_tokens >= self.max_length:
            raise UserError(
                f"{new_tokens} leaves no room for a prompt in {self.max_length} tokens", key="max_new_tokens"
            )
        return self.fit(replace(group, responses=()), self._policy_tokens, self.max_length - new_tokens)

    def fit(
        self, group: Group, encode: Callable[[Group], TokenGroup], limit: int, scorer: bool = False, together: int = 1
    ) -> tuple[Group, TokenGroup]:
        """`truncation.fit`, with a warning at the first group that it shortens."""
        shorter, tokens = fit(group, encode, self.tokenizer, limit, scorer, together)
        if tokens.truncated and not _is_quiet.get():
            self.warn_of_shortening(group.id)
        return shorter, tokens

    def warn_of_shortening(self, row_id: int | str) -> None:
        """Warn that a row was shortened, unless this template has warned before."""
        if not self._has_shortened:
            self._has_shortened = True
            advice = "split them, or use a model with a longer window"
            if self.max_length < self._window:
                advice = f"raise max_length, to at most {self._window}"
            message = "Row %s is past the %d tokens of %s. Such rows are shortened and counted. To keep them whole, %s."
            log.warning(message, row_id, self.max_length, self.name, advice)

    def prompt_ids(self, messages: list[Message], reply_start: str = "") -> Tensor:
        """The ids of a prompt, never truncated, whose reply has already begun with `reply_start`."""
        return self.encode(self._render(replace(PROBE, prompt=messages), None) + self._as_text(reply_start))

    def prompt_text(self, group: Group) -> str:
        """The prompt's text as other programs template it, with special tokens in messages left as they are."""
        return self._render(group, None).replace(SEAM, "")

    def encode(self, text: str) -> Tensor:
        return self._text.encode(text)

    def continuation(self, before: str, text: str) -> Tensor:
        """The ids of `text` after `before`, such that no token spans the two."""
        start, joint = self.encode(before), self.encode(before + text)
        return joint[len(start) :] if common_prefix(start, joint) == len(start) else self.encode(text)

    def decode(self, response: Tensor) -> tuple[str, bool]:
        """A sampled response's text, and whether it came to its end and was not cut off."""
        finished = int(response[-1]) in self.stop_ids
        ids = response[:-1] if finished else response
        return self.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False), finished

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        """Every end-of-sequence id that the model names, the template's end of turn, and the user's stop tokens."""
        ids = [self.tokenizer.eos_token_id, *self.tokenizer.convert_tokens_to_ids(self.stop_tokens)]
        for file in ("generation_config.json", "config.json"):
            named = read_json(path).get("eos_token_id") if (path := model_file(self._base, file)) else None
            ids += named if isinstance(named, list) else [named]
        ids += [token for token in self.encode(self._end_of_turn).tolist() if token in self._special][:1]
        return frozenset(token for token in ids if token is not None)

    @property
    def can_stop_thinking(self) -> bool:
        """Whether the template has the variable `enable_thinking`, and it has not been set to false."""
        has_switch = "enable_thinking" in str(self.tokenizer.chat_template)
        return has_switch and bool(self.template_kwargs.get("enable_thinking", True))

    def choose_pad_token(self) -> int:
        """Set a pad token that ends no conversation: a decoder's stock head reads the last token that is not one."""
        last = int(self._scorer_tokens(PROBE).responses[0][-1])
        named_pad = [index for index, token in self._special.items() if "pad" in token.lower()]
        for candidate in (self.tokenizer.pad_token_id, *named_pad, self.tokenizer.unk_token_id, *self._special):
            if candidate is not None and candidate != last:
                self.tokenizer.pad_token = self.tokenizer.convert_ids_to_tokens(candidate)
                return candidate
        raise UserError(f"{self.name} has no special token to pad with but the last. Try `plain`", key="chat_template")

    def save(self, folder: Path, metadata: ModelMetadata) -> None:
        """Write the tokenizer, its template and the model's metadata into a model's folder."""
        # The variables become the template's own defaults, so that other programs build the same ids.
        defaults = "".join(
            f"{{% set {key} = {key} | default({value!r}) %}}" for key, value in self.template_kwargs.items()
        )
        tokenizer, template = copy.copy(self.tokenizer), self.tokenizer.chat_template
        named = isinstance(template, dict)
        tokenizer.chat_template = (
            {name: defaults + text for name, text in template.items()} if named else defaults + template
        )
        tokenizer.save_pretrained(folder)
        chat_settings = {"chat_template_kwargs": self.template_kwargs, "stop_tokens": self.stop_tokens}
        write_json(folder / METADATA_FILE, metadata.model_dump() | chat_settings)

    def _set_template(self, template: str | None, scorer: bool) -> None:
        if template is None and not self.tokenizer.chat_template:
            if not scorer:
                raise UserError(f"{self.name} has none. Give a Jinja file, or `plain`", key="chat_template")
            log.info("%s has no chat template, so the plain one is used.", self.name)
            template = "plain"
        if template is not None:
            file = PLAIN_TEMPLATE if template == "plain" else Path(template).expanduser()
            self.tokenizer.chat_template = template if _is_jinja(template) else file.read_text(encoding="utf-8-sig")

    def _window_of(self, model_config: Any) -> int:
        window = getattr(model_config, "max_position_embeddings", None) or self.tokenizer.model_max_length
        rope = getattr(model_config, "rope_parameters", None) or {}
        if rope.get("rope_type") in ("yarn", "dynamic"):
            trained = rope.get("original_max_position_embeddings", window)
            window = max(window, int(trained * (rope.get("factor") or 1)))
        if self.tokenizer.cls_token:  # RoBERTa and its kin spend two of their positions on padding.
            window = min(window, self.tokenizer.model_max_length)
        return window

    def _policy_tokens(self, group: Group) -> TokenGroup:
        prompt = self._render(group, None)
        texts = [self._response_text(group, prompt, response) for response in group.responses]
        responses = [self.continuation(prompt[-CONTEXT_CHARACTERS:], text) for text in texts]
        return TokenGroup(self._text.prompt(prompt), [self._ended(response) for response in responses])

    def _ended(self, response: Tensor) -> Tensor:
        """A response with an end of turn, which some templates leave to the next message."""
        if self.stop_ids.intersection(response.tolist()) or self.tokenizer.eos_token_id is None:
            return response
        return torch.cat([response, response.new_tensor([self.tokenizer.eos_token_id])])

    def _response_text(self, group: Group, prompt: str, response: Response) -> str:
        whole = self._render(group, response)
        if isinstance(response, str):
            text, rest = self._as_text(response), whole[len(prompt) :]
            # A thinking template may open a think block only in the prompt, or strip one from the response.
            return rest if whole.startswith(prompt) and text.strip() in rest else text + self._end_of_turn
        if not whole.startswith(prompt):
            raise UserError(
                f"row {group.id}: the chat template of {self.name} rewrites the prompt before this response. "
                "Set chat_template_kwargs or chat_template so that it only adds to it"
            )
        return whole[len(prompt) :]

    def _scorer_tokens(self, group: Group) -> TokenGroup:
        texts, prompt = [self._render(group, response) for response in group.responses], self._render(group, None)
        *rows, prompt_ids = self._text.conversations(prompt, [*texts, prompt])
        shared = min(common_prefix(rows[0], row[:-1]) for row in rows)
        # Splitting no later than the prompt's end lets other groups with this prompt share it too.
        shared = min(shared, max(1, common_prefix(rows[0], prompt_ids)))
        return TokenGroup(rows[0][:shared].clone(), [row[shared:].clone() for row in rows])

    @cached_property
    def _end_of_turn(self) -> str:
        answer = str(PROBE.responses[0])
        return self._render(PROBE, answer).partition(answer)[2]

    def _render(self, group: Group, response: Response | None) -> str:
        """The conversation as text. Without a response, it ends with the opening of the assistant's turn."""

        def render(messages: list[Message], tools: Any) -> str:
            settings = {"tools": tools, "add_generation_prompt": response is None, "tokenize": False}
            template = self._dated(self.tokenizer.get_chat_template(tools=tools))
            return self.tokenizer.apply_chat_template(
                messages, chat_template=template, **self.template_kwargs | settings
            )

        messages = self._as_text([*group.prompt, *([] if response is None else as_messages(response))])
        without_calls = list(map(_without_tool_calls, messages))
        tools = self._as_text(group.tools)
        try:
            text = render(messages, tools)
        except (TemplateError, TypeError, ValueError) as error:
            raise UserError(f"row {group.id}: the chat template of {self.name} failed: {first_line(error)}") from error
        with suppress(TemplateError):  # A template that misses the tools or their calls has read them.
            if (tools and render(messages, None) == text) or (
                without_calls != messages and render(without_calls, tools) == text
            ):
                raise UserError(
                    f"row {group.id}: the chat template of {self.name} leaves out tools or tool calls. "
                    "Set chat_template to one that writes them, or to `plain`"
                )
        return text

    def _dated(self, template: str) -> str:
        """The template with `now` in place of its readings of the clock."""
        return CLOCK.sub(lambda call: repr(self._now.strftime(call[2])), template)

    def _as_text(self, value: Any) -> Any:
        """The value with its special tokens broken up, so that a message which quotes one cannot end a turn."""
        if isinstance(value, str):
            return self._special_pattern.sub(lambda found: found[0][0] + SEAM + found[0][1:], value)
        if isinstance(value, dict):
            return {self._as_text(key): self._as_text(item) for key, item in value.items()}
        return [self._as_text(item) for item in value] if isinstance(value, list) else value
