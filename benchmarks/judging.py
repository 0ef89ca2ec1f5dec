"""What LongReward costs: `fast` beside `paper` in tokens and in faults caught, and how busy a server is kept."""

import argparse
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from urllib.request import urlopen

import openai
from transformers import AutoTokenizer

from prefloop.core.files import read_jsonl, write_jsonl
from prefloop.data.readers.rows import read_rows
from prefloop.launch.recipes import load_recipe
from prefloop.launch.runner import Result, run_job
from tests.support import rules
from tests.support.server import chat_server

from .judge_server import REPLY_SECONDS

MODES = ("paper", "fast")
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL_CHECKER = "cross-encoder/nli-MiniLM2-L6-H768"
CONCURRENCY = 64
PEER_REQUESTS = 3000


def run(recipe: str, url: str, *keys: str) -> Result:
    """Run a recipe against the judge at `url`, with an empty cache and in a new folder."""
    os.environ["PREFLOOP_CACHE"] = tempfile.mkdtemp()
    judge = ("reward=longreward", f"reward.judge.url={url}", "reward.judge.model=judge")
    return run_job(load_recipe(recipe, *judge, *keys, f"out={tempfile.mkdtemp()}"))


def tokens(options: argparse.Namespace) -> None:
    tokenizer: Any = AutoTokenizer.from_pretrained(TOKENIZER)
    keys = (f"data={options.example / 'sft.jsonl'}", f"samples={options.example / 'sampled_responses.jsonl'}")
    totals, scores = {}, {}
    for mode in MODES:
        with chat_server(rules.judge) as (url, requests):
            forecast = run("pairs", url, *keys, f"reward.mode={mode}", "dry_run=true").summary["forecast"]
            scores[mode] = read_jsonl(run("pairs", url, *keys, f"reward.mode={mode}").folder / "scored.jsonl")
        sent, written = Counter[str](), Counter[str]()
        for request in requests:
            prompt = tokenizer.apply_chat_template(request["messages"], add_generation_prompt=True)["input_ids"]
            sent[rules.kind(request)] += len(prompt)
            written[rules.kind(request)] += len(tokenizer.tokenize(rules.judge(request)))
        totals[mode] = sent.total() + written.total()
        print(f"{mode}: {len(requests)} calls, {sent.total():,} tokens sent and {written.total():,} written")
        print(f"  by question: {dict(sent + written)}")
        print("  dry run:", {name: round(figure["value"]) for name, figure in forecast["reward.judge"].items()})
    print(f"fast / paper: {totals['fast'] / totals['paper']:.3f}")
    paper, fast = _supports(scores["paper"]), _supports(scores["fast"])
    moves = Counter("the same" if a == b else "higher" if b > a else "lower" for a, b in zip(paper, fast, strict=True))
    print(f"support of the statements in fast: {dict(moves)}")


def checker(options: argparse.Namespace) -> None:
    """Count the judge's calls with and without a checker. Its model and evidence do not change their number."""
    keys = (f"data={options.example / 'sft.jsonl'}", f"samples={options.example / 'sampled_responses.jsonl'}")
    calls = []
    for more in ([], [f"reward.checker.model={SMALL_CHECKER}", "reward.retriever.top_k=1"]):
        with chat_server(rules.judge) as (url, requests):
            run("pairs", url, *keys, *options.keys, *more)
        calls.append(len(requests))
    print(f"{calls[0]} calls, and {calls[1]} with a checker, which saves {1 - calls[1] / calls[0]:.0%}")


def _supports(scored: list[dict[str, Any]]) -> list[float]:
    return [check["support"] for row in scored for check in row["statements"]]


def faults(options: argparse.Namespace) -> None:
    for file in [options.example / "sampled_responses.jsonl", *options.faults_on]:
        items = {}
        for mode in MODES:
            with chat_server(rules.judge) as (url, _):
                folder = run("judge_check", url, f"data={file}", f"reward.mode={mode}").folder
            items[mode] = [(item["fault"], item["noticed"]) for item in read_jsonl(folder / "items.jsonl")]
            planted = Counter(fault for fault, _ in items[mode])
            noticed = Counter(fault for fault, seen in items[mode] if seen)
            print(f"{file.name}, {mode}:", ", ".join(f"{f} {noticed[f]} of {count}" for f, count in planted.items()))
        differing = sum(paper != fast for paper, fast in zip(*items.values(), strict=True))
        print(f"{file.name}: the modes differ on {differing} of {len(items['paper'])} faults", flush=True)


def busy(options: argparse.Namespace) -> None:
    """Measure how busy `pairs` keeps a server, beside the `openai` client.

    The rows are copies of the example, with other text in each document and sentence, so that nothing is reused.
    """
    row, folder = next(read_rows(str(options.example / "sft.jsonl"))).columns, Path(tempfile.mkdtemp())
    answers = [sample.columns["answer"] for sample in read_rows(str(options.example / "sampled_responses.jsonl"))]
    copies = range(options.prompts)
    rows = ({"idx": n, "context": f"Copy {n}. {row['context']}", "query": f"{n}: {row['query']}"} for n in copies)
    write_jsonl(folder / "sft.jsonl", rows)
    samples = ({"id": n, "response": re.sub(r"([.:])(?=\s|$)", rf" {n}\1", text)} for n in copies for text in answers)
    write_jsonl(folder / "samples.jsonl", samples)
    keys = [f"data={folder / 'sft.jsonl'}", f"samples={folder / 'samples.jsonl'}", *options.keys]
    with socket.create_server(("127.0.0.1", 0), backlog=512) as listener:
        url, command = f"http://127.0.0.1:{listener.getsockname()[1]}/v1", [sys.executable, "-m"]
        command += [f"{__package__}.judge_server", str(listener.fileno())]
        with subprocess.Popen(command, pass_fds=[listener.fileno()]) as server:
            try:
                for _ in range(options.repeats):
                    run("pairs", url, *keys, f"reward.judge.concurrency={CONCURRENCY}")
                    ours, requests = _busy_share(url)
                    print(f"prefloop: {len(requests)} calls, the server {ours:.1%} busy", flush=True)
                    if not options.no_peer:
                        _replay(url, requests[:PEER_REQUESTS])
                        theirs, _ = _busy_share(url)
                        print(
                            f"openai client, the first of the same requests: {theirs:.1%}; ratio {ours / theirs:.2f}",
                            flush=True,
                        )
            finally:
                server.terminate()


def _replay(url: str, requests: list[str]) -> None:
    client = openai.OpenAI(base_url=url, api_key="none")
    with ThreadPoolExecutor(CONCURRENCY) as pool:
        list(pool.map(lambda body: client.chat.completions.create(**json.loads(body)), requests))


def _busy_share(url: str) -> tuple[float, list[str]]:
    """The share of time in which the server's slots were busy since the last call, and the requests that it got.

    Only a reply's fixed time counts as busy, and not what a late server adds to it.
    """
    with urlopen(f"{url}/report") as response:
        report = json.load(response)
    return len(report["requests"]) * REPLY_SECONDS / CONCURRENCY / report["seconds"], report["requests"]


def main() -> None:
    cases = {case.__name__: case for case in (tokens, checker, faults, busy)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("example", type=Path, help="the folder data/example of THUDM/LongReward")
    parser.add_argument("--cases", nargs="+", choices=cases, default=list(cases))
    parser.add_argument(
        "--faults-on", nargs="*", type=Path, default=[], help="more files of answers to plant faults in"
    )
    parser.add_argument("--prompts", type=int, default=300, help="for `busy`")
    parser.add_argument("--repeats", type=int, default=3, help="for `busy`")
    parser.add_argument(
        "--keys", nargs="*", default=["reward.retriever.search=lexical"], help="for `busy` and `checker`"
    )
    parser.add_argument("--no-peer", action="store_true", help="for `busy`")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as tempfile.tempdir:
        for name in options.cases:
            cases[name](options)


if __name__ == "__main__":
    main()
