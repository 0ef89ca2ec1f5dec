"""How often a statement made of a question and its answer finds evidence that contains the answer."""

import argparse
from pathlib import Path

from prefloop.data.sources import DataConfig
from prefloop.llm.background import result_of
from prefloop.rewards.longreward.retrieval import Retriever, RetrieverConfig
from prefloop.stats.intervals import rate

SEARCHES = ("dense", "lexical", "hybrid")


def found(file: Path) -> dict[str, list[bool]]:
    retriever = Retriever(RetrieverConfig(cache=False))
    hits: dict[str, list[bool]] = {search: [] for search in SEARCHES}
    for row in DataConfig.model_validate(file).read():
        text, query = row.document_and_query() or ("", "")
        document, answer = retriever.document(text), row.meta["answer"]
        chunks = result_of(document.evidence())
        for search in SEARCHES:
            retriever.config = retriever.config.model_copy(update={"search": search})
            (nearest,) = result_of(document.nearest([f"{query} {answer}"]))
            hits[search].append(any(answer in chunks[place] for place in nearest))
    return hits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="rows of context, query and answer")
    pooled: dict[str, dict[str, list[bool]]] = {}
    for file in parser.parse_args().files:
        family = pooled.setdefault(file.stem.partition("_")[0], {search: [] for search in SEARCHES})
        for search, hits in found(file).items():
            family[search] += hits
            print(f"{file.stem:12} {search:8} {sum(hits)} of {len(hits)}", flush=True)
    for name, family in pooled.items():
        for search, hits in family.items():
            share = rate(hits)
            print(f"all {name:8} {search:8} {sum(hits)} of {len(hits)} ({share['low']:.2f} to {share['high']:.2f})")


if __name__ == "__main__":
    main()
