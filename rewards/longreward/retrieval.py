"""A document in chunks, and the chunks that are nearest to a statement."""

import asyncio
import logging
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any, Literal, TypeVar

import numpy as np
from pydantic import Field

from ...core.caching.cache import ReplyCache, cache_key
from ...core.context import thread_pool
from ...core.errors import RunError, UserError
from ...core.files import read_json
from ...core.store import in_chunks
from ...data.text.segmentation import chunks, sentences
from ...llm.background import result_of, together
from ...llm.endpoint import before_sampling
from ...llm.failures import BadReply, RequestError
from ...llm.server import Server, ServerConfig
from ...models.chat.tokens import MULTILINGUAL_MODEL, load_tokenizer, token_starts
from ...models.loading.hub import is_trusted
from ...models.loading.locations import OptionalModelName, local_or_served, locate, model_file
from ...models.loading.placement import default_device
from .lexical import Bm25

log = logging.getLogger(__name__)

DOCUMENTS_KEPT = 64
MANY_ROWS = 100
TEXTS_PER_REQUEST = 32  # The most that text-embeddings-inference takes by default.
HUB_ID = re.compile(r"[\w.-]+/[\w.-]+")

T = TypeVar("T")
Role = Literal["query", "document"]


class RetrieverConfig(ServerConfig):
    model: str = MULTILINGUAL_MODEL
    """An embedding model: its name at `url`, or else a sentence-transformers folder or hub id."""
    tokenizer: OptionalModelName = None
    """The model whose tokens measure the chunks; by default `model`, or with `url` the default model."""
    search: Literal["hybrid", "dense", "lexical"] = "hybrid"
    """By embeddings (`dense`), by BM25 over words (`lexical`), or by both."""
    chunk_tokens: int = Field(default=128, ge=8)
    """Tokens in one chunk of evidence, at most."""
    top_k: int = Field(default=5, ge=1)
    """Chunks that are shown for each statement."""
    prompts: dict[Role, str] = {}
    """Text to put before each `query` or `document`; by default the model's own."""

    def identity(self) -> dict[str, Any]:
        return super().identity() | local_or_served(self.model, self.url)

    def ruler(self) -> str:
        """The model whose tokens measure the chunks."""
        return self.tokenizer or (MULTILINGUAL_MODEL if self.url else self.model)

    def for_rehearsal(self) -> "RetrieverConfig":
        """A config for a dry run, which cuts the same chunks and searches them without a model or a server."""
        sizes = self.model_dump(include={"chunk_tokens", "top_k"})
        return RetrieverConfig(model=self.ruler(), search="lexical", cache=False, **sizes)

    def check(self, key: str, rows: int) -> None:
        """Stop now if the URL, the key or the model's name is wrong."""
        if self.search == "lexical":
            return
        if self.url:
            before_sampling(partial(self._probe, key))
        elif rows >= MANY_ROWS and default_device().type == "cpu":
            log.warning("Embedding on a CPU takes seconds a document. %s.url or %s.search=lexical is faster.", key, key)

    def _probe(self, key: str, may_be_down: bool) -> None:
        if not may_be_down:
            result_of(Retriever(self, key).embed(["Hello"], "query"))


class Retriever:
    """Embeds texts and keeps recent documents. It computes in a thread, so that the judge's requests go on."""

    def __init__(self, config: RetrieverConfig, key: str = "reward.retriever") -> None:
        self.config, self._key = config, key
        self.tokenizer = load_tokenizer(config.ruler())  # Now, and not while requests wait.
        self.cache, self.identity = ReplyCache(config.cache), config.identity()
        self.document = lru_cache(DOCUMENTS_KEPT)(lambda text: Document(text, self))
        self._server = Server(config, config.model, key) if config.url else None
        self._thread, self._device = thread_pool(1), default_device()  # Each thread has its own current GPU.
        self._served_prompts: dict[str, str] | None = None

    async def compute(self, function: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, function, *arguments)

    async def embed(self, texts: Sequence[str], role: Role) -> np.ndarray:
        """Embed the texts as unit vectors: [texts, width]."""
        if self._server:
            prompt = await self._served_prompt(self._server, role)
            texts = [prompt + text for text in texts]
            parts = await together(self._request(self._server, part) for part in in_chunks(texts, TEXTS_PER_REQUEST))
            vectors = np.concatenate(parts)
        else:
            options = {"prompt": self.config.prompts.get(role), "show_progress_bar": False}
            vectors = await self.compute(lambda: getattr(self._model, f"encode_{role}")(list(texts), **options))
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)

    async def _served_prompt(self, server: Server, role: Role) -> str:
        """What sentence-transformers would put before each text, which a server leaves to its client."""
        if role in self.config.prompts:
            return self.config.prompts[role]
        if self._served_prompts is None:
            root = (await server.models()).get(self.config.model, {}).get("root")
            names = [str(name) for name in (root, self.config.model, self.config.tokenizer) if name]
            self._served_prompts = await self.compute(_saved_prompts, names)
        return self._served_prompts.get(role) or ""

    async def _request(self, server: Server, texts: Sequence[str]) -> np.ndarray:
        def read(reply: Any) -> np.ndarray:
            try:
                vectors = {item["index"]: item["embedding"] for item in reply["data"]}
                return np.array([vectors[index] for index in range(len(texts))], dtype=np.float32)
            except (LookupError, TypeError, ValueError) as error:
                raise BadReply("does not hold an embedding for each text") from error

        try:
            return await server.workers.submit(lambda: server.post("/embeddings", {"input": list(texts)}, read))
        except RequestError as error:
            raise RunError(f"{error}. Run the command again to go on", key=f"{self._key}.url") from error

    @cached_property
    def _model(self) -> Any:
        from sentence_transformers import SentenceTransformer

        model: Any = SentenceTransformer(
            locate(self.config.model), device=str(self._device), trust_remote_code=is_trusted()
        )
        # A chunk with its special tokens must fit, or its end would not count.
        wanted = max(model.max_seq_length, self.config.chunk_tokens + 8)
        model.max_seq_length = min(wanted, getattr(model[0].config, "max_position_embeddings", wanted))
        return model


class Document:
    """A text in which to find evidence. It is tokenised and embedded once, however many responses are checked."""

    def __init__(self, text: str, retriever: Retriever) -> None:
        self._text, self._retriever = text, retriever
        self._chunks: dict[int, list[str]] = {}
        self._embeddings: np.ndarray | None = None
        self._embedding = asyncio.Lock()

    @cached_property
    def in_sentences(self) -> "Document":
        """The same text, whose evidence is single sentences."""
        return _Sentences(self._text, self._retriever)

    async def chunks(self, tokens: int) -> list[str]:
        return await self._retriever.compute(self._cut, tokens)

    async def evidence(self) -> list[str]:
        return await self.chunks(self._retriever.config.chunk_tokens)

    async def nearest(self, statements: Sequence[str]) -> list[list[int]]:
        """For each statement, the places of its chunks in `evidence`, in document order."""
        retriever, config = self._retriever, self._retriever.config
        evidence = await self.evidence()
        if len(evidence) <= config.top_k or not statements:
            return [list(range(len(evidence)))] * len(statements)
        # Kept, so that a rerun embeds nothing, and asks the judge exactly what it has asked before.
        key = cache_key("evidence", retriever.identity, evidence, statements)
        if (saved := retriever.cache.get(key)) is not None:
            return saved
        scores = []
        if config.search != "dense":
            scores.append(await retriever.compute(lambda: self._index.scores(statements)))
        if config.search != "lexical":
            async with self._embedding:
                if self._embeddings is None:
                    self._embeddings = await retriever.embed(evidence, "document")
            scores.append(await retriever.embed(statements, "query") @ self._embeddings.T)
        combined = np.sum([_from_0_to_1(score) for score in scores], axis=0)
        nearest = np.sort(np.argsort(-combined, axis=1, kind="stable")[:, : config.top_k]).tolist()
        retriever.cache.put(key, nearest)
        return nearest

    def _cut(self, tokens: int) -> list[str]:
        if tokens not in self._chunks:
            self._chunks[tokens] = chunks(self._text, self._token_starts, tokens)
        return self._chunks[tokens]

    @cached_property
    def _token_starts(self) -> Sequence[int]:
        return token_starts(self._retriever.tokenizer, self._text)

    @cached_property
    def _index(self) -> Bm25:
        return Bm25(self._cut(self._retriever.config.chunk_tokens))


class _Sentences(Document):
    def _cut(self, tokens: int) -> list[str]:
        """Cut at each sentence's end, and within a sentence only if it is longer than a chunk."""
        if tokens not in self._chunks:
            starts = partial(token_starts, self._retriever.tokenizer)
            self._chunks[tokens] = [
                part for text in sentences(self._text) for part in chunks(text, starts(text), tokens)
            ]
        return self._chunks[tokens]


def _saved_prompts(names: Sequence[str]) -> dict[str, str]:
    """The prompts of the first of these names that is a sentence-transformers folder or hub id."""
    for name in names:
        with suppress(UserError, OSError):  # A server's name for a model need not mean anything here.
            is_model = Path(name).expanduser().is_dir() or HUB_ID.fullmatch(name)
            if is_model and (file := model_file(name, "config_sentence_transformers.json")):
                return read_json(file).get("prompts") or {}
    return {}


def _from_0_to_1(scores: np.ndarray) -> np.ndarray:
    scores = scores - scores.min(axis=1, keepdims=True)
    return scores / scores.max(axis=1, keepdims=True).clip(1e-12)
