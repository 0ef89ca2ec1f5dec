import ast
import sys
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LEVELS = {"launch": 7, "train": 6, "eval": 6, "rewards": 5, "llm": 4, "models": 3, "data": 2, "core": 1, "stats": 0}
LEVELS |= {"recipes": -1}
EMBEDDABLE = ["attention", "logits", "verification", "passes", "batching", "uploads"]
EMBEDDABLE += [f"kernels/{name}" for name in ("chosen", "checks", "flash", "fused_attention", "norms", "lora", "tiles")]
EMBEDDABLE += [f"sampling/{name}" for name in ("sampler", "branch_cache", "prefill", "decoding", "graphs", "plain")]
EMBEDDABLE += [f"private/of_{name}" for name in ("torch", "transformers", "peft", "accelerate", "deepspeed")]


def imports(file):
    package = ".".join(["prefloop", *file.relative_to(ROOT).parent.parts])
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from [module] if node.module else [f"{module}.{alias.name}" for alias in node.names]


@pytest.mark.parametrize("package", LEVELS)
def test_imports_point_down(package):
    files = set((ROOT / package).rglob("*.py")) - {ROOT / "data/inspection.py"}  # Only a public name's home.
    names = [name.split(".") for file in files for name in imports(file)]
    others = {name[1] for name in names if name[0] == "prefloop"} - {package}
    assert [other for other in others if LEVELS[other] >= LEVELS[package]] == []
    assert package == "launch" or not {"hydra", "omegaconf"} & {name[0] for name in names}


@pytest.mark.parametrize("path", [*(f"models/{name}.py" for name in EMBEDDABLE), "train/losses.py"])
def test_the_tensor_code_needs_only_torch_transformers_and_peft(path):
    allowed = {"torch", "transformers", "peft", *sys.stdlib_module_names}
    foreign = {name for name in imports(ROOT / path) if name.split(".")[0] not in allowed}
    assert foreign <= {f"prefloop.models.{name.replace('/', '.')}" for name in EMBEDDABLE}
