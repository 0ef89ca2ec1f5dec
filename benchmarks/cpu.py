"""Every case on the CPU, in fp32. docs/results.md gives the method."""

import argparse
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import transformers

from .compare import Case, agree, compare, conclude, spread
from .inputs import Inputs, Row
from .measure import Side, measure
from .operations import Work, ratio, training
from .start import two_starts

ROOT = Path(__file__).parents[1]
SAMPLES, ROLLOUTS, SAMPLE_TOKENS, SCORED_TOKENS = 10, 8, 32, 150
SHORT_PROMPTS, SHORT_TOKENS = 16, 32
PEER_NAMES = {"dpo": "TRL `DPOTrainer`", "rm": "TRL `RewardTrainer`"}
PRECOMPUTED = {", reference precomputed": {"precompute_ref_log_probs": True}}
EAGER = {", eager attention": {"attention": "eager"}}


class Cases:
    def __init__(self, options: argparse.Namespace, inputs: Inputs) -> None:
        self._options, self._inputs = options, inputs
        self._config = transformers.AutoConfig.from_pretrained(options.model)
        self._pair = inputs.pair(options.prompt, 160, 120)
        self._prompt = inputs.ids(self._pair["prompt"])
        file = str(inputs.folder / "samples.json")
        self._sampling = {"prompts": [self._prompt], "n": SAMPLES, "tokens": SAMPLE_TOKENS, "file": file}
        self._sampling_work = Work([options.prompt, *[SAMPLE_TOKENS] * SAMPLES])

    def dpo(self) -> Iterator[Case]:
        others = self._searched(PRECOMPUTED | EAGER)
        yield self._step("DPO step, answers of 160 and 120", "dpo", [self._pair], {"": {}} | PRECOMPUTED | others)
        yield self._step("DPO step, answers of 140 and 140", "dpo", self._equal_pair(), {"": {}} | others)

    def rm(self) -> Iterator[Case]:
        variants = {"": {}} | self._searched(EAGER)
        yield self._step("Reward-model step, answers of 160 and 120", "rm", [self._pair], variants)
        yield self._step("Reward-model step, answers of 140 and 140", "rm", self._equal_pair(), variants)

    def short(self) -> Iterator[Case]:
        data = self._options.preferences
        rows = self._inputs.typical_pairs(data, 8)
        larger = {f", {size} pairs a pass": {"per_device_train_batch_size": size} for size in (2, 8)}
        variants = {", a pair a pass": {"per_device_train_batch_size": 1}} | self._searched(larger)
        for job, title in (("dpo", "DPO"), ("rm", "Reward-model")):
            yield self._step(f"{title} step, 8 pairs of {Path(data).name}", job, rows, variants)

    def sft(self) -> Iterator[Case]:
        data, count = self._options.preferences, self._options.conversations
        chats = self._inputs.typical_conversations(data, count)
        lengths = [len(self._inputs.ids(chat)) for chat in chats]
        # Packing cuts off what is longer than its rows. Attention covers a whole row, so the shortest is the fastest.
        packed = {"packing": True, "packing_strategy": "bfd", "max_length": max(lengths)}
        whole_batch = {"per_device_train_batch_size": count}
        variants = {", packed": packed, ", a row a pass": {}} | self._searched(
            {
                ", packed into one row": packed | {"max_length": sum(lengths)},
                ", packed and padded to a multiple of 128": packed | {"pad_to_multiple_of": 128},
                ", padding-free": whole_batch | {"padding_free": True},
                ", one padded batch": whole_batch,
            }
        )
        settings = {"model": self._options.model, "data": self._inputs.file({"messages": chat} for chat in chats)}
        peers = [
            Side(f"TRL `SFTTrainer`{name}", "sides.sft.peer", settings | changes) for name, changes in variants.items()
        ]
        title = f"SFT step on all turns, {count} conversations of {Path(data).name} with {sum(lengths)} tokens"
        yield Case(title, Side("prefloop", "sides.sft.ours", settings), peers, operations=1)

    def sample(self) -> Iterator[Case]:
        ours = Side("prefloop", "sides.ours.sample", {"model": self._options.model, "sampling": self._sampling})
        variants = {"": {}} | self._searched({", static cache": {"cache_implementation": "static"}})
        peers = [
            Side(f"`generate`{name}", "sides.peers.sample", ours.settings | {"sampling": self._sampling | changes})
            for name, changes in variants.items()
        ]
        allowed = ratio(self._config, [self._sampling_work])
        yield Case(f"{SAMPLES} samples of {SAMPLE_TOKENS} tokens", ours, peers, allowed)

        # Of equal length, so that `generate` needs no padding.
        prompts = [self._inputs.text[1000 * index :][:SHORT_TOKENS] for index in range(SHORT_PROMPTS)]
        settings = ours.settings | {"sampling": self._sampling | {"prompts": prompts, "n": 4}}
        allowed = ratio(self._config, [Work([SHORT_TOKENS, *[SAMPLE_TOKENS] * 4])])
        title = f"{SHORT_PROMPTS} prompts of {SHORT_TOKENS} tokens × 4 samples of {SAMPLE_TOKENS}"
        yield Case(title, replace(ours, settings=settings), [replace(peers[0], settings=settings)], allowed)

    def score(self) -> Iterator[Case]:
        responses = [self._inputs.text[1000 * index :][:SCORED_TOKENS] for index in range(SAMPLES)]
        settings = {"model": self._options.model, "prompt": self._prompt, "responses": responses}
        peers = [
            Side(f"plain forward, batches of {n}", "sides.peers.score", settings | {"batch": n}) for n in (SAMPLES, 1)
        ]
        allowed = ratio(self._config, [Work([len(self._prompt), *map(len, responses)], head=0)])
        title = f"Scoring {SAMPLES} responses of {SCORED_TOKENS} tokens"
        yield Case(title, Side("prefloop", "sides.ours.score", settings), peers, allowed)

    def update(self) -> Iterator[Case]:
        sampling = {"sampling": self._sampling}
        step = self._step("Document to update", "dpo", [self._pair], {" after `generate`": sampling})
        ours = replace(step.ours, settings=step.ours.settings | sampling)
        works = [self._sampling_work, training(self._inputs.lengths(self._pair), dpo=True)]
        yield replace(step, ours=ours, operations=ratio(self._config, works))

    def grpo(self) -> Iterator[Case]:
        settings = {"model": self._options.model, "data": self._inputs.file([{"prompt": self._pair["prompt"]}])}
        settings |= {"n": ROLLOUTS, "tokens": SAMPLE_TOKENS, "file": self._sampling["file"]}
        variants = {", a row a pass": 1} | self._searched({", two rows a pass": 2})
        peers = [
            Side(f"TRL `GRPOTrainer`{name}", "sides.grpo.peer", settings | {"rows_a_pass": rows})
            for name, rows in variants.items()
        ]
        lengths = [len(self._prompt), *[SAMPLE_TOKENS] * ROLLOUTS]
        allowed = ratio(self._config, [Work(lengths), replace(training(lengths, dpo=False), head=2)])
        title = f"GRPO step, {ROLLOUTS} rollouts of {SAMPLE_TOKENS} tokens"
        yield Case(title, Side("prefloop", "sides.grpo.ours", settings), peers, allowed)

    def hybrid(self) -> Iterator[Case]:
        """The DPO step with equal answers and the ten samples, on a random hybrid."""
        cases = Cases(argparse.Namespace(**vars(self._options) | {"model": self._inputs.hybrid_model()}), self._inputs)
        yield cases._step("Hybrid: DPO step, answers of 140 and 140", "dpo", cases._equal_pair(), {"": {}})
        samples = next(cases.sample())
        yield replace(samples, title=f"Hybrid: {samples.title}")

    def _step(self, title: str, job: str, rows: list[Row], variants: dict[str, dict[str, Any]]) -> Case:
        settings = {"job": job, "model": self._options.model, "data": self._inputs.file(rows)}
        peers = [
            Side(PEER_NAMES[job] + name, "sides.peers.step", settings | changes) for name, changes in variants.items()
        ]
        allowed = ratio(self._config, [training(self._inputs.lengths(row), job == "dpo") for row in rows])
        return Case(title, Side("prefloop", "sides.ours.step", settings), peers, allowed)

    def _equal_pair(self) -> list[Row]:
        return [self._inputs.pair(self._options.prompt, 140, 140)]

    def _searched(self, variants: dict[str, Any]) -> dict[str, Any]:
        return variants if self._options.search else {}


def lengths(options: argparse.Namespace, inputs: Inputs) -> Iterator[bool]:
    model = inputs.small_model()
    for length in options.lengths:
        print(f"\n### DPO step of a small model, {length} prompt tokens, under a cap of {options.cap} GiB\n")
        settings = {"job": "dpo", "model": model, "data": inputs.file([inputs.pair(length, 160, 120)])}
        results = {
            name: measure(Side(name, f"sides.{module}.step", settings, options.cap))
            for name, module in (("prefloop", "ours"), (PEER_NAMES["dpo"], "peers"))
        }
        runs = {name: [result] if result else [] for name, result in results.items()}
        print("| Side | Seconds | GiB above the weights |\n| --- | --- | --- |")
        for name, side_runs in runs.items():
            cells = (
                spread([run.seconds for run in side_runs], 1),
                spread([r.peak_gib - r.start_gib for r in side_runs], 2),
            )
            print(f"| {name} | {' | '.join(cells)} |", flush=True)
        yield bool(runs["prefloop"]) and agree(runs, Case.tolerance)


def rows(options: argparse.Namespace, inputs: Inputs) -> None:
    print(f"\n### Preparing pairs on documents of {options.prompt} tokens\n")
    print("| Rows | Tokens | Seconds | Peak MiB |\n| --- | --- | --- | --- |", flush=True)
    for count in (options.rows, 10 * options.rows):
        settings = {"model": options.model, "data": inputs.file(inputs.documents(count, options.prompt))}
        runs = [
            run for _ in range(options.repeats) if (run := measure(Side("prefloop", "sides.ours.prepare", settings)))
        ]
        cells = spread([run.seconds for run in runs], 1), spread([run.peak_gib * 1024 for run in runs], 0)
        print(f"| {count} | {runs[0].figures['tokens']} | {' | '.join(cells)} |", flush=True)


def start(options: argparse.Namespace, inputs: Inputs) -> None:
    count, tokens = options.documents, options.document_tokens
    print(f"\n### `rm` up to its first step, on {count} documents of {tokens} tokens\n")
    model, data = inputs.small_model(), inputs.file(inputs.documents(count, tokens))
    rounds = [list(two_starts(model, data)) for _ in range(options.repeats)]
    print("| Start | Seconds | CPU seconds | Seconds without imports |\n| --- | --- | --- | --- |")
    for name, starts in zip(("first", "second"), zip(*rounds, strict=True), strict=True):
        cells = (spread(list(figures), 1) for figures in zip(*starts, strict=True))
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    names = ["dpo", "rm", "short", "sft", "sample", "score", "update", "grpo", "hybrid", "lengths", "rows", "start"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=names, default=names, help="what to run")
    parser.add_argument("--repeats", type=int, default=2, help="rounds of each comparison")
    parser.add_argument("--search", action="store_true", help="try more of the peers' settings")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="of Llama's shape")
    parser.add_argument("--prompt", type=int, default=2048, help="the long prompt's tokens")
    parser.add_argument("--preferences", default=_preferences(), help="the data of `short` and `sft`")
    parser.add_argument("--conversations", type=int, default=8, help="the rows of `sft`")
    parser.add_argument("--lengths", nargs="+", type=int, default=[4096, 16384, 65536], help="of `lengths`")
    parser.add_argument("--cap", type=float, default=16, help="GiB for each process of `lengths`")
    parser.add_argument("--rows", type=int, default=1000, help="`rows` prepares this many, and ten times as many")
    parser.add_argument("--documents", type=int, default=100, help="the rows of `start`")
    parser.add_argument("--document-tokens", type=int, default=65536, help="the length of each of those")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    passed: list[bool] = []
    with tempfile.TemporaryDirectory() as folder:
        inputs = Inputs(options.model, Path(folder))
        for name in options.cases:
            if name == "rows":
                rows(options, inputs)
            elif name == "start":
                start(options, inputs)
            elif name == "lengths":
                passed += lengths(options, inputs)
            else:
                passed += [compare(case, options.repeats) for case in getattr(Cases(options, inputs), name)()]
    conclude(passed)


def _preferences() -> str:
    """The samples of public data sets where they lie beside the clone, or else the demo's pairs."""
    public = ROOT.parent / "shared" / "data" / "preferences" / "train.jsonl"
    return str(public if public.is_file() else ROOT / "recipes" / "demo_data" / "preferences_train.jsonl")


if __name__ == "__main__":
    main()
