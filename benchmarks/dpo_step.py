"""One DPO step beside TRL's DPOTrainer, on the same weights, tokens and settings.

    python benchmarks/dpo_step.py [--prompt 2048 --chosen 160 --rejected 120 --repeats 2]

Each side runs in a process of its own, turn by turn. The time is that of the trainer's `train()` for one step: the
reference pass, the forward and backward passes and the optimiser. Loading and tokenising are left out on both sides.
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

RANK, ALPHA, BETA = 16, 32, 0.1
TRAINER = {"learning_rate": 1e-4, "max_steps": 1, "save_strategy": "no", "logging_steps": 1, "use_cpu": True}
SIDES = {"prefloop": "prefloop", "trl": "TRL", "trl_precomputed": "TRL, reference precomputed"}


def make_pair(options: argparse.Namespace) -> dict[str, Any]:
    """Real text, cut so that the templated prompt and responses have exactly the wanted numbers of tokens."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(options.model)

    def message(role: str, topic: str, before: list[dict[str, str]], total: int) -> list[dict[str, str]]:
        ids = tokenizer(" ".join(topics[topic].split()), verbose=False)["input_ids"]
        for length in range(min(total, len(ids)), 0, -1):
            own = [{"role": role, "content": tokenizer.decode(ids[:length])}]
            if len(tokenizer.apply_chat_template(before + own, add_generation_prompt=not before)["input_ids"]) == total:
                return own
        raise SystemExit(f"The text of `{topic}` does not give {total} tokens.")

    prompt = message("user", "specialnames", [], options.prompt)
    chosen = message("assistant", "with", prompt, options.prompt + options.chosen)
    rejected = message("assistant", "class", prompt, options.prompt + options.rejected)
    return {"prompt": prompt, "chosen": chosen, "rejected": rejected}


def prefloop_trainer(model: str, folder: Path) -> Any:
    from prefloop.data.run_folder import RunFolder
    from prefloop.models.chat import Chat
    from prefloop.models.loading import load_trainable
    from prefloop.train.dpo import DpoConfig, DpoTrainer
    from prefloop.train.preferences import PairData

    keys = {"model": model, "data": folder / "pair.jsonl", "batch_size": 1, "beta": BETA, "ce_weight": 0}
    config = DpoConfig.model_validate(keys | {"lora": {"rank": RANK, "alpha": ALPHA}, "trainer": TRAINER})
    args, chat = config.training_arguments(folder), Chat(model)
    policy = load_trainable(chat, config.lora, bf16=False)
    return DpoTrainer(policy, args, config, chat, RunFolder(folder), PairData.read(config, chat.for_policy))


def trl_trainer(model: str, folder: Path, precompute: bool) -> Any:
    import torch
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from trl import DPOConfig, DPOTrainer

    class TimedReference(DPOTrainer):
        """TRL precomputes in its constructor, outside `train()`."""

        def _precompute_ref_logps(self, *args: Any, **kwargs: Any) -> Any:
            started = time.perf_counter()
            result = super()._precompute_ref_logps(*args, **kwargs)
            self.reference_seconds = time.perf_counter() - started
            return result

    adapters = LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules="all-linear", task_type="CAUSAL_LM")
    settings = TRAINER | {"bf16": False, "activation_checkpointing": True, "per_device_train_batch_size": 1}
    return TimedReference(
        AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32),
        args=DPOConfig(str(folder), beta=BETA, max_length=None, precompute_ref_log_probs=precompute, **settings),
        train_dataset=Dataset.from_list([json.loads((folder / "pair.jsonl").read_bytes())]),
        processing_class=AutoTokenizer.from_pretrained(model),
        peft_config=adapters,
    )


def same_adapters(model: Any) -> None:
    """The two sides draw their adapters' random half at different points of the random stream."""
    import torch

    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        if "lora_A.default" in name:
            torch.nn.init.kaiming_uniform_(parameter, a=5**0.5, generator=generator)


def measure(side: str, model: str, folder: Path) -> None:
    trainer = prefloop_trainer(model, folder) if side == "prefloop" else trl_trainer(model, folder, side != "trl")
    same_adapters(trainer.model)
    started = time.perf_counter()
    trainer.train()
    seconds = time.perf_counter() - started + getattr(trainer, "reference_seconds", 0)
    step = trainer.state.log_history[0]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    result = {"seconds": seconds, "gib": peak, "loss": step["loss"], "grad_norm": step["grad_norm"]}
    (folder / "result.json").write_text(json.dumps(result))


def compare(options: argparse.Namespace) -> None:
    results: dict[str, list[dict[str, float]]] = {side: [] for side in SIDES}
    pair = json.dumps(make_pair(options))
    for side in [*SIDES] * options.repeats:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "pair.jsonl").write_text(pair)
            command = [sys.executable, __file__, "--model", options.model, "--side", side, "--folder", folder]
            if (child := subprocess.run(command, capture_output=True, text=True)).returncode:
                raise SystemExit(child.stderr)
            results[side].append(json.loads(Path(folder, "result.json").read_bytes()))
        print(SIDES[side], results[side][-1], file=sys.stderr)

    # The first loss is ln 2 whatever a side computes, so the gradient's norm is what shows equal work.
    ours = results["prefloop"][0]
    for side, runs in results.items():
        if any(abs(run[key] / ours[key] - 1) > 1e-3 for run in runs for key in ("loss", "grad_norm")):
            raise SystemExit(f"{SIDES[side]} gives another loss or gradient: {runs[0]} against {ours}")
    medians = {side: statistics.median(run["seconds"] for run in runs) for side, runs in results.items()}
    print(f"{'':28}{'seconds (range)':>22}{'peak GiB':>10}{'ratio':>8}")
    for side, runs in results.items():
        seconds = [run["seconds"] for run in runs]
        spread = f"{medians[side]:.1f} ({min(seconds):.1f} to {max(seconds):.1f})"
        peak, ratio = max(run["gib"] for run in runs), medians[side] / medians["prefloop"]
        print(f"{SIDES[side]:28}{spread:>22}{peak:>10.1f}{ratio:>8.2f}")
    shared = options.prompt + options.chosen + options.rejected
    print(f"Both give loss {ours['loss']:.4f} and gradient norm {ours['grad_norm']:.4f}.")
    print(f"By tokens alone, sharing the prompt is worth {(shared + options.prompt) / shared:.2f}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    for name, default in {"prompt": 2048, "chosen": 160, "rejected": 120, "repeats": 2}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--side", choices=SIDES, help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    measure(arguments.side, arguments.model, arguments.folder) if arguments.side else compare(arguments)
