"""How well `reward=grounded` notices faults that are planted in answers on long documents, by language."""

import argparse
import tempfile
from pathlib import Path
from typing import Any

from prefloop.core.files import read_jsonl, write_jsonl
from prefloop.data.text.segmentation import sentences, words
from prefloop.launch.recipes import load_recipe
from prefloop.launch.runner import run_job
from prefloop.stats.intervals import rate
from prefloop.stats.wording import percent

FAULTS = ("changed_fact", "invented_source")


def with_whole_sentence(row: dict[str, Any]) -> dict[str, Any] | None:
    """The row with, as its answer, the document's sentence that holds the short answer and most words of the query."""
    asked = {word.lower() for word in words(row["query"])}
    holding = [sentence.strip() for sentence in sentences(row["context"]) if row["answer"] in sentence]
    best = max(holding, key=lambda sentence: len(asked & {word.lower() for word in words(sentence)}), default=None)
    return row | {"answer": best} if best else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="rows of `context`, `query` and a short `answer`")
    parser.add_argument("--keys", nargs="*", default=[], help="more keys for judge_check")
    options = parser.parse_args()
    print(
        "| File | Fault | Planted | Noticed, % | Reversed, % | Falls from over a half to under, % |\n"
        + "| --- " * 6
        + "|"
    )
    for file in options.files:
        with tempfile.TemporaryDirectory() as folder:
            write_jsonl(data := Path(folder, "rows.jsonl"), filter(None, map(with_whole_sentence, read_jsonl(file))))
            result = run_job(
                load_recipe("judge_check", "reward=grounded", f"data={data}", f"out={folder}/run", *options.keys)
            )
            items = read_jsonl(result.folder / "items.jsonl")
        for fault in FAULTS:
            figures, its = result.summary["faults"][fault], [item for item in items if item["fault"] == fault]
            crossed = rate(list(map(_crosses_a_half, its)), [item["document"] for item in its])
            cells = file.stem, fault, len(its), *map(percent, (figures["noticed"], figures["reversed"], crossed))
            print("|", " | ".join(map(str, cells)), "|", flush=True)


def _crosses_a_half(item: dict[str, Any]) -> bool:
    supports = [check["support"] for check in item["judged"]["statements"]]
    after = sum(supports) / len(supports)
    return after < 0.5 < after + item["drops"]["reward"]


if __name__ == "__main__":
    main()
