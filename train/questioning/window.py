"""How many tokens the writer can read at once, and how many of them a text takes."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import quote

from ...core.errors import UserError
from ...llm.background import result_of
from ...llm.judges import JudgeConfig
from ...llm.server import RequestError, Server
from ...llm.spending import rough_tokens
from ...models.chat.template import ChatTemplate

# The names for a model's window in /v1/models. vLLM and SGLang use the first, and hosted services the others.
WINDOW_FIELDS = ("max_model_len", "context_length", "context_window", "max_context_length")
ESTIMATE_MARGIN = 1.25

Count = Callable[[str], int]


class Window(NamedTuple):
    tokens: int
    tokens_in: Count
    """The writer's tokens in a text."""


def writers_window(writer: JudgeConfig, given: int | None, ask_server: bool = True) -> Window | None:
    """The writer's window, or None if nothing tells it. `given` takes the place of what the writer tells."""
    if not writer.url:
        chat = ChatTemplate(writer.model)
        flag = writer.vllm.args.get("max-model-len") if writer.starts_vllm else None
        return Window(given or _tokens(flag) or chat.max_length, lambda text: len(chat.encode(text)))
    if not ask_server:
        return Window(given, _estimate) if given else None
    # /props and /tokenize are beside /v1, and not under it.
    beside_api = {"url": writer.url.rstrip("/").removesuffix("/v1"), "extra": {}}
    root = Server(writer.model_copy(update=beside_api), writer.model, "writer")
    listing = _listing(Server(writer, writer.model, "writer"), writer.model)
    is_llama_cpp = listing.get("owned_by") == "llamacpp"
    told = _llama_cpp_window(listing, root, writer.model) if is_llama_cpp else _listed_window(listing)
    if not (tokens := given or told):
        return None
    can_tokenize = is_llama_cpp or "max_model_len" in listing
    return Window(tokens, _counter(root, "content" if is_llama_cpp else "prompt") if can_tokenize else _estimate)


def _listing(server: Server, model: str) -> dict[str, Any]:
    """What /v1/models says of the model. An adapter has its base's entry, and any name has that of an only model."""
    with suppress(UserError, LookupError, TypeError, AttributeError):  # A server need not list its models.
        models = {entry["id"]: entry for entry in result_of(server.get("/models"))["data"]}
        entry = next(iter(models.values())) if len(models) == 1 else models[model]
        return models.get(entry.get("parent"), entry)
    return {}


def _listed_window(listing: dict[str, Any]) -> int | None:
    return next(filter(None, (_tokens(listing.get(field)) for field in WINDOW_FIELDS)), None)


def _llama_cpp_window(listing: dict[str, Any], root: Server, model: str) -> int | None:
    """The window of one slot. `n_ctx_train` is not that: it is the model's, whatever the server was started with."""
    with suppress(LookupError, TypeError):
        return _tokens(listing["meta"]["n_ctx"])
    with suppress(UserError, LookupError, TypeError):
        return _tokens(result_of(root.get(f"/props?model={quote(model)}"))["default_generation_settings"]["n_ctx"])
    return None


def _counter(root: Server, text_field: str) -> Count:
    """Count with the server's own tokenizer, or estimate where a proxy hides it."""

    def count(text: str) -> int:
        with suppress(UserError, RequestError, LookupError, TypeError):
            return len(result_of(root.post("/tokenize", {text_field: text}))["tokens"])
        return _estimate(text)

    return count


def _estimate(text: str) -> int:
    return round(ESTIMATE_MARGIN * rough_tokens(text))


def _tokens(value: Any) -> int | None:
    return int(value) or None if str(value).isdecimal() else None
