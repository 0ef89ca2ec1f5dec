"""Small model-written documents, and the keys that point LongReward at a test's server."""

from pathlib import Path

import tiny

PLACES = ["Aldham", "Brixley", "Corfield", "Dunmere", "Eastwick", "Farleigh", "Garston", "Holbeck"]


def facts(n):
    return [
        f"The lighthouse near {PLACES[n % 8]} was built of granite in {1800 + n}.",
        f"Its lighthouse keeper tended {20 + n} lamps every night.",
        f"Storms damaged the lighthouse roof during winter number {300 + n}.",
        f"The lighthouse became a museum after the harbour closed in {1900 + n}.",
    ]


def row(n):
    """A question on a document, whose answer is the facts that stand among its sentences on other things."""
    filler = [f"Orchard {word} yields pears and plums for market." for word in ("one", "two", "three", "four")]
    context = " ".join(f"{fact} {other}" for fact, other in zip(facts(n), filler, strict=True))
    return {"idx": n, "context": context, "query": f"What happened to the lighthouse near {PLACES[n % 8]} ({n})?"} | {
        "answer": " ".join(facts(n))
    }


def write(count, samples=4):
    """The keys `data` and `samples`, where sample k has the first k + 1 facts."""
    rows = [{"id": n, "response": " ".join(facts(n)[: k + 1])} for n in range(count) for k in range(samples)]
    return {
        "data": tiny.write_rows(Path("sft.jsonl"), map(row, range(count))),
        "samples": tiny.write_rows(Path("samples.jsonl"), rows),
    }


def reward_keys(url, *more):
    retriever = ("search=lexical", "chunk_tokens=24", "top_k=2")
    keys = ["judge.model=judge", f"judge.url={url}", *(f"retriever.{key}" for key in retriever), *more]
    return ["reward=longreward", *(f"reward.{key}" for key in keys)]
