"""The GPU path: equality in bf16, then the benchmarks, on random weights in real architectures.

It needs only torch, transformers and peft. TRL is a further peer where it is installed.
"""

import argparse
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import torch
import transformers

from .compare import Case, compare, conclude
from .gpu_equality import check_equality
from .measure import Side
from .operations import Work, ratio, training

SHAPE = ("vocab_size", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "head_dim")
TINY = dict(zip(SHAPE, (512, 64, 128, 4, 2, 16), strict=True)) | {"num_hidden_layers": 2, "initializer_range": 0.1}
TOLERANCE = 0.1  # Between two sides in bf16, after 32 layers. The equality check is the strict one.


def _config(model_type: str, *shape: int, **others: Any) -> dict[str, Any]:
    return (
        {"model_type": model_type, "max_position_embeddings": 131_072} | dict(zip(SHAPE, shape, strict=True)) | others
    )


LLAMA_ROPE = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "original_max_position_embeddings": 8192}
LLAMA_ROPE |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA = _config("llama", 128_256, 4096, 14_336, 32, 8, 128, num_hidden_layers=32, rope_parameters=LLAMA_ROPE)
ARCHITECTURES = {
    "Llama-3.1-8B": LLAMA,
    "Qwen3-8B": _config("qwen3", 151_936, 4096, 12_288, 32, 8, 128),
    "Mistral-7B-v0.1": _config("mistral", 32_000, 4096, 14_336, 32, 8, 128, sliding_window=4096),
    "Gemma-2-9B": _config("gemma2", 256_000, 3584, 14_336, 16, 8, 256, sliding_window=4096),
}


def cases(llama: dict[str, Any], prompt: int) -> dict[str, Case]:
    config = transformers.AutoConfig.for_model(**llama)

    def case(title: str, function: str, peer: str, work: Work, **settings: Any) -> Case:
        settings |= {"config": llama, "lengths": work.lengths}
        ours = Side("prefloop", f"gpu_sides.{function}", settings | {"shared": True})
        peers = [Side(peer, ours.function, settings | {"shared": False})]
        if function == "step" and find_spec("trl"):
            peers.append(Side("TRL", "gpu_sides.trl_step", settings))
        return Case(f"{title}, {work.lengths[0]} prompt tokens", ours, peers, ratio(config, [work]), TOLERANCE)

    def step(title: str, job: str, tokens: int) -> Case:
        return case(title, "step", "two-row forward", training([tokens, 160, 120], job == "dpo"), job=job)

    longest = step("DPO step", "dpo", 4 * prompt)
    lean = replace(longest.ours, settings=longest.ours.settings | {"tile": prompt // 4})
    return {
        "dpo": step("DPO step", "dpo", prompt),
        "longest": longest,
        "lean": replace(longest, title=f"{longest.title}, offloaded and tiled", ours=lean, peers=[]),
        "rm": step("Reward-model step", "rm", prompt),
        "sample": case("10 samples of 32 tokens", "sample", "`generate`", Work([prompt, *[32] * 10])),
        "score": case("Scoring 10 responses", "score", "plain forward", Work([prompt, *[150] * 10], head=0)),
    }


def main() -> None:
    names = ["equality", *cases(LLAMA, 1)]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=names, default=names, help="what to run")
    parser.add_argument("--repeats", type=int, default=2, help="rounds of each comparison")
    parser.add_argument("--tiny", action="store_true", help="small sizes, to try this script without a GPU")
    options = parser.parse_args()
    if not (torch.cuda.is_available() or options.tiny):
        raise SystemExit("No GPU was found. With --tiny, the script runs small on the CPU.")
    transformers.logging.set_verbosity_error()
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    print(f"{device}, torch {torch.__version__}, transformers {transformers.__version__}{', tiny' * options.tiny}")
    sizes = TINY if options.tiny else {}
    passed = []
    for name in options.cases:
        if name == "equality":  # Two layers, and a prompt that is longer than a window and a chunk of the prefill.
            configs = {key: own | {"num_hidden_layers": 2} | sizes for key, own in ARCHITECTURES.items()}
            for config in configs.values():
                if options.tiny and "sliding_window" in config:
                    config["sliding_window"] = 32
            check_equality(configs, 100 if options.tiny else 4500)
        else:
            passed.append(compare(cases(LLAMA | sizes, 64 if options.tiny else 16_384)[name], options.repeats))
    conclude(passed)


if __name__ == "__main__":
    main()
