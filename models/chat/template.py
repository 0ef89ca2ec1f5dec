"""From messages to token ids: the one place where a chat template is applied."""

import copy
import inspect
import logging
import re
import shutil
from collections.abc import Callable, Generator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property, partial
from importlib.metadata import distributions
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator
from torch import Tensor
from transformers import AutoTokenizer

from ...core.config import Config, Fingerprint
from ...core.context import current_context
from ...core.errors import UserError
from ...core.files import digest, file_fingerprint, read_json, read_text, write_json
from ...data.records import Group
from ...data.turns import Message, Response, Turn, as_messages, without_reasoning
from ..loading.classes import read_config
from ..loading.form import Form
from ..loading.hub import is_trusted, not_loaded
from ..loading.locations import METADATA_FILE, ModelMetadata, adapter_base, locate, model_file, read_metadata
from ..loading.window import checked_scaling, scale_rope, usual_window, widest_window
from ..passes import TokenGroup
from ..sampling.branch_cache import common_prefix
from .endings import Endings
from .parsing import PROMPT_TOKENS, ResponseParser
from .policy_tokens import PolicyEncoder, from_first_turn
from .rendering import ANSWER, ANSWERED, ASKED, QUESTION, Renderer, TemplateFault
from .skeleton import Tools
from .text_encoder import SEAM, TextEncoder
from .truncation import fit

log = logging.getLogger(__name__)

PLAIN_TEMPLATE = Path(__file__).with_name("plain_template.jinja")
OTHER_USE_OF_CLOCK = re.compile(r"strftime_now(?!\s+is\s)")
PROBE = Group("template check", [ASKED], [ANSWER])
LONG_CHAT = 32  # Messages.
# vLLM and AutoProcessor need these of an image-and-text model, also to run it on text.
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
LIBRARIES = ("prefloop", "transformers", "tokenizers", "jinja2", "trl")

_is_quiet = ContextVar("is_quiet", default=False)


def _is_jinja(template: str) -> bool:
    return "{{" in template or "{%" in template


def _template_fingerprint(template: str) -> str:
    return digest(template) if template == "plain" or _is_jinja(template) else file_fingerprint(template)


class ChatConfig(Config):
    chat_template: Annotated[str | None, Fingerprint(_template_fingerprint)] = None
    """In place of the model's own template: a Jinja file, Jinja text, or `plain`. Saved with the model."""
    chat_template_kwargs: dict[str, Any] = {}
    """Variables for the template, such as enable_thinking. Saved with the model."""
    stop_tokens: list[str] = []
    """Tokens that end a response, beside the model's own. Saved with the model."""
    keep_tokens: list[str] = []
    """Special tokens that stay tokens within a message, where any other is spelt out as text. Saved with the model."""
    rope_scaling: Annotated[dict[str, Any], AfterValidator(checked_scaling)] = {}
    """transformers' settings for a longer window, such as {rope_type: yarn, factor: 2}. Saved with the model."""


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
            files = [*sorted(Path(__file__).parent.glob("*.py")), *map(inspect.getfile, (Group, Turn, *self.code))]
            sources = [Path(file).read_bytes() for file in files]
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
        reasoning: bool | None = None,
    ) -> None:
        """`now` is the date for templates that write one. Within a run it is by default that of its first start.

        `reasoning` is whether responses keep theirs. By default they do, but for a scorer that was trained without.
        """
        now = now or current_context().started or datetime.now()
        config, metadata, base = config or ChatConfig(), read_metadata(name), adapter_base(name)
        self.name = name
        self._base = base or name
        try:
            source = name if model_file(name, "tokenizer_config.json") else self._base
            self.tokenizer: Any = AutoTokenizer.from_pretrained(locate(source), trust_remote_code=is_trusted())
        except (OSError, ValueError) as error:
            raise not_loaded(name, error) from error
        if len(self.tokenizer) <= len(self.tokenizer.added_tokens_decoder) + 1:
            raise UserError(f"{name} has no tokenizer files")  # transformers makes up an empty one.
        self.model_config: Any = read_config(name).get_text_config()
        self.rope_scaling = Form(rope_scaling=config.rope_scaling).for_model(name).rope_scaling
        scale_rope(name, self.model_config, self.rope_scaling)
        self._text = TextEncoder(self.tokenizer)
        self.has_template = bool(self.tokenizer.chat_template)
        self._set_template(config.chat_template, scorer)
        self.template_kwargs = metadata.chat_template_kwargs | config.chat_template_kwargs
        self.stop_tokens = list(dict.fromkeys([*metadata.stop_tokens, *config.stop_tokens]))
        self.keep_tokens = list(dict.fromkeys([*metadata.keep_tokens, *config.keep_tokens]))
        for key, tokens in (("stop_tokens", self.stop_tokens), ("keep_tokens", self.keep_tokens)):
            if unknown := [token for token in tokens if token not in self.tokenizer.get_vocab()]:
                raise UserError(f"{unknown[0]!r} is not one token of {name}", key=key)
        self._window = widest_window(self.model_config, self.tokenizer)
        self.max_length: int = max_length or metadata.max_length or usual_window(self.model_config, self.tokenizer)
        if self.max_length > self._window:
            advice = ". rope_scaling can raise that" if hasattr(self.model_config, "rope_parameters") else ""
            message = f"{self.max_length} is more than the {self._window} tokens that {name} can read{advice}"
            raise UserError(message, key="max_length")
        self.reasoning = (metadata.reasoning or not scorer) if reasoning is None else reasoning
        self._events: set[str] = set()
        self._renderer = Renderer(self.tokenizer, self.template_kwargs, now, self.keep_tokens)
        with self._faults_of(PROBE):
            probe = self._renderer.apply([ASKED, ANSWERED], None, opens_turn=False)
        if QUESTION not in probe or ANSWER not in probe:
            raise UserError("it does not write the content of `messages`", key="chat_template")

    @property
    def for_policy(self) -> Encoder:
        """The prompt as it is given for sampling, and each response as what the model would write after it."""
        return self._fitting(self._policy_tokens, "policy")

    @property
    def for_all_turns(self) -> Encoder:
        """As `for_policy`, with the assistant's earlier turns as a part of each response."""

        def fitted(group: Group) -> TokenGroup:
            group, was_shortened = self.shown(group), False
            if len(group.prompt) > LONG_CHAT:  # Each turn costs a rendering, so those that cannot fit go first.
                shorter, prompt = self.fit(replace(group, responses=()), self._policy_tokens, self.max_length)
                group, was_shortened = replace(group, prompt=shorter.prompt), prompt.truncated
            tokens = self.fit(group, encode, self.max_length)[1]
            return replace(tokens, truncated=tokens.truncated or was_shortened)

        def encode(group: Group) -> TokenGroup:
            return self._policy_tokens(self.shown(from_first_turn(group)))

        return Encoder(self, fitted, ("all turns", self.reasoning))

    @property
    def for_implicit_reward(self) -> Encoder:
        """As `for_policy`, without a line break after an end of turn, which a policy never samples."""
        return self._fitting(partial(self._policy_tokens, spaced=False), "implicit reward")

    @property
    def for_scorer(self) -> Encoder:
        """Each whole conversation as `apply_chat_template` tokenises it, split after the start that they share."""
        return self._fitting(self._scorer_tokens, "scorer", scorer=True)

    def for_prompts(self, new_tokens: int) -> Encoder:
        """`for_sampling`, as an encoder of many groups."""
        return Encoder(self, partial(self.for_sampling, new_tokens=new_tokens), ("sampling", new_tokens))

    def fingerprint(self) -> str | None:
        """A hash of the tokenizer, the template as it is applied, and the limit.

        None for a tokenizer with code of its own, or a template whose use of the clock cannot be fixed to `now`.
        """
        template = self.tokenizer.chat_template
        named = template if isinstance(template, dict) else {"default": template}
        templates = {name: self._renderer.dated(text) for name, text in named.items()}
        tokenizer = self._text.fingerprint()
        if tokenizer is None or any(map(OTHER_USE_OF_CLOCK.search, templates.values())):
            return None
        tokens = sorted(self.stop_ids), self.keep_tokens, getattr(self.tokenizer, "response_template", None)
        return digest(repr((tokenizer, templates, self.template_kwargs, tokens, self.max_length)))

    def shown(self, group: Group) -> Group:
        """The group as this model is to get it, which may be without the reasoning of its responses."""
        if self.reasoning:
            return group
        answers = list(map(without_reasoning, group.responses))
        if answers != list(group.responses) and self._is_first("reasoning"):
            message = "Row %s has reasoning, which is left out for %s, as in all rows. The key `reasoning` keeps it."
            log.info(message, group.id, self.name)
        return replace(group, responses=answers)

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
        if self._is_first("shortened"):
            advice = "split them, or use a model with a longer window"
            if self.max_length < self._window:
                advice = f"raise max_length, to at most {self._window}"
            message = "Row %s is past the %d tokens of %s. Such rows are shortened and counted. To keep them whole, %s."
            log.warning(message, row_id, self.max_length, self.name, advice)

    def prompt_ids(self, messages: list[Message], reply_start: str = "") -> Tensor:
        """The ids of a prompt, never truncated, whose reply has already begun with `reply_start`."""
        return self.encode(self._render(replace(PROBE, prompt=messages), None) + self._renderer.literal(reply_start))

    def prompt_text(self, group: Group) -> str:
        """The prompt's text as other programs template it, with special tokens in messages left as they are."""
        return self._render(group, None).replace(SEAM, "")

    def encode(self, text: str) -> Tensor:
        return self._text.encode(text)

    def continuation(self, before: str, text: str) -> Tensor:
        return self._text.continuation(before, text)

    def decode(self, ids: Tensor, prompt: Tensor | None = None, tools: Tools = None) -> tuple[Response, bool]:
        """A sampled response, and whether it came to its end. Without a `prompt`, it followed a user's message."""
        prompt_end = (self._usual_prompt if prompt is None else prompt)[-PROMPT_TOKENS:]
        return self._parser.parse(prompt_end.tolist(), ids.tolist(), tools), int(ids[-1]) in self.stop_ids

    @property
    def stop_ids(self) -> frozenset[int]:
        """Every end-of-sequence id that the model names, the template's ends of turn, and the user's stop tokens."""
        return self._endings.stop_ids

    @property
    def turn_end_ids(self) -> frozenset[int]:
        """Those of the `stop_ids` with which the template itself ends an answer or a tool call."""
        return self._endings.turn_end_ids

    @property
    def reasoning_field(self) -> str | None:
        """The field of a message in which this template takes its reasoning, if it has one."""
        return self._renderer.reasoning_field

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
        for file in filter(None, (model_file(self._base, name) for name in PROCESSOR_FILES)):
            shutil.copyfile(file, folder / file.name)
        chat_settings = {
            "chat_template_kwargs": self.template_kwargs,
            "stop_tokens": self.stop_tokens,
            "keep_tokens": self.keep_tokens,
        }
        write_json(folder / METADATA_FILE, metadata.model_dump() | chat_settings)

    def _set_template(self, template: str | None, scorer: bool) -> None:
        if template is None and not self.tokenizer.chat_template:
            if not scorer:
                raise UserError(f"{self.name} has none. Give a Jinja file, or `plain`", key="chat_template")
            log.info("%s has no chat template, so the plain one is used.", self.name)
            template = "plain"
        if template is not None:
            file = PLAIN_TEMPLATE if template == "plain" else Path(template).expanduser()
            text = template if _is_jinja(template) else read_text(file)
            if text != self.tokenizer.chat_template:
                self.tokenizer.chat_template, self.tokenizer.response_template = text, None  # They go together.

    @cached_property
    def _special(self) -> dict[int, str]:
        return {index: token.content for index, token in self.tokenizer.added_tokens_decoder.items() if token.special}

    @cached_property
    def _endings(self) -> Endings:
        ids = [self.tokenizer.eos_token_id, *self.tokenizer.convert_tokens_to_ids(self.stop_tokens)]
        for file in ("generation_config.json", "config.json"):
            named = read_json(path).get("eos_token_id") if (path := model_file(self._base, file)) else None
            ids += named if isinstance(named, list) else [named]
        return Endings(self.tokenizer, self._renderer, ids)

    @cached_property
    def _parser(self) -> ResponseParser:
        return ResponseParser(self.tokenizer, self._renderer, self.stop_ids, self.keep_tokens)

    @cached_property
    def _policy(self) -> PolicyEncoder:
        return PolicyEncoder(self.tokenizer, self._renderer, self._endings, self._parser, self._text)

    @cached_property
    def _usual_prompt(self) -> Tensor:
        return self.prompt_ids(PROBE.prompt)

    def _fitting(self, encode: Callable[[Group], TokenGroup], kind: str, scorer: bool = False) -> Encoder:
        def fitted(group: Group) -> TokenGroup:
            return self.fit(self.shown(group), encode, self.max_length, scorer)[1]

        return Encoder(self, fitted, (kind, self.reasoning))

    def _policy_tokens(self, group: Group, spaced: bool = True) -> TokenGroup:
        with self._faults_of(group):
            return self._policy.tokens(group, spaced)

    def _is_first(self, event: str) -> bool:
        """Whether this event is seen for the first time, and so is worth a line in the log."""
        is_new = event not in self._events
        self._events.add(event)
        return is_new

    def _scorer_tokens(self, group: Group) -> TokenGroup:
        texts, prompt = [self._render(group, response) for response in group.responses], self._render(group, None)
        *rows, prompt_ids = self._text.conversations(prompt, [*texts, prompt])
        shared = min(common_prefix(rows[0], row[:-1]) for row in rows)
        # Splitting no later than the prompt's end lets other groups with this prompt share it too.
        shared = min(shared, max(1, common_prefix(rows[0], prompt_ids)))
        return TokenGroup(rows[0][:shared].clone(), [row[shared:].clone() for row in rows])

    def _render(self, group: Group, response: Response | None) -> str:
        """The conversation as text. Without a response, it ends with the opening of the assistant's turn."""
        with self._faults_of(group):
            if response is None:
                return self._renderer.prompt(group.prompt, group.tools)
            return self._renderer.conversation([*group.prompt, *as_messages(response)], group.tools)

    @contextmanager
    def _faults_of(self, group: Group) -> Generator[None]:
        try:
            yield
        except TemplateFault as fault:
            raise UserError(f"row {group.id}: the chat template of {self.name} {fault}") from fault
