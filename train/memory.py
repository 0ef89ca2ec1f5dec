"""What training takes of one device's memory, calculated from a model's sizes. docs/scaling.md gives the rules."""

from dataclasses import dataclass
from typing import Any

from ..models.logits import CHUNK_LOGITS

BUCKET = 5 * 10**8  # DeepSpeed's defaults, in elements: gradients that are reduced at once,
LIVE = 10**9  # and weights that ZeRO-3 keeps gathered, or updates at once.
OPTIMISER_BYTES = {"sgd": 0, "adafactor": 0, "8bit": 2, "lion": 4, "adagrad": 4, "rmsprop": 4, "": 8}


@dataclass(frozen=True)
class ModelSize:
    config: Any
    parameters: int
    trained: int = 0


@dataclass(frozen=True)
class Setting:
    ranks: int
    zero: dict[str, Any] | None
    """DeepSpeed's `zero_optimization`, if it is on."""
    width: int
    """Bytes of a number in the passes."""
    optimiser: str
    checkpointing: bool
    offloads_activations: bool
    tile: int | None

    @property
    def stage(self) -> int:
        return self.zero["stage"] if self.zero else 0

    def offloads(self, what: str) -> bool:
        return ((self.zero or {}).get(f"offload_{what}") or {}).get("device", "none") != "none"


def state(model: ModelSize, setting: Setting) -> tuple[dict[str, float], float]:
    """Bytes on the device by their use, and in main memory, whatever the rows are."""
    P, T, N, w, stage = model.parameters, model.trained, setting.ranks, setting.width, setting.stage
    moments = next(size for name, size in OPTIMISER_BYTES.items() if name in setting.optimiser)
    if not setting.zero:
        # Autocast keeps a rounded copy of each fp32 weight, and data parallelism one of each gradient.
        weights = 4 * T + w * (P - T) + (w * T if w < 4 else 0)
        return {"weights": weights, "gradients": 4 * T * min(N, 2), "optimiser": moments * T}, 0
    weights = w * P / (N if stage == 3 else 1)
    gradients, optimiser = w * T / (N if stage >= 2 else 1), (4 + moments) * T / (N if stage else 1)
    updating = 4 * (min(T / N, LIVE) if stage == 3 else T / (N if stage else 1))
    host = 0.0
    if setting.offloads("optimizer"):
        host, gradients, optimiser, updating = host + gradients + optimiser + 4 * T / N, 0, 0, 0
    if stage == 3 and setting.offloads("param"):
        host, weights = host + weights, 0
    return {
        "weights": weights + (w * min(P, LIVE) if stage == 3 else 0),
        "gradients": gradients + updating + w * min(T, BUCKET),
        "optimiser": optimiser,
    }, host


def activations(model: ModelSize, setting: Setting, tokens: int) -> tuple[float, float]:
    """Bytes on the device and in main memory, for a forward and backward pass over this many tokens."""
    config, w = model.config, setting.width
    H, L = config.hidden_size, config.num_hidden_layers
    inner = getattr(config, "moe_intermediate_size", None) or getattr(config, "intermediate_size", None) or 4 * H
    inner *= getattr(config, "num_experts_per_tok", None) or 1
    queries, keys = _attention_widths(config)
    # Without DeepSpeed, fp32 embeddings keep the residual stream in fp32.
    residual = 4 if not setting.zero and model.trained > model.parameters / 2 else w
    # Two norms in fp32; queries and outputs; keys and values, also beside each response; four tensors of the MLP.
    narrow = tokens * (2 * (8 + w) * H + w * (3 * queries + 6 * keys))
    wide = w * inner * min(tokens, setting.tile or tokens)
    inputs = tokens * L * H * residual
    backward = narrow / 2 + 2 * wide
    if not setting.checkpointing:
        return L * (narrow + (0 if setting.tile else 4 * wide)) + backward, 0
    layer = narrow + 4 * wide + backward
    return (layer, inputs) if setting.offloads_activations else (inputs + layer, 0)


def logits(model: ModelSize, tokens: int) -> float:
    """A chunk, its log-softmax and their gradient, in fp32."""
    return 12 * min(CHUNK_LOGITS, tokens * model.config.vocab_size)


def cache(model: ModelSize, setting: Setting, tokens: int) -> float:
    """The sampler's keys and values."""
    return 2 * setting.width * tokens * model.config.num_hidden_layers * _attention_widths(model.config)[1]


def _attention_widths(config: Any) -> tuple[int, int]:
    heads = config.num_attention_heads
    size = getattr(config, "head_dim", None) or config.hidden_size // heads
    return heads * size, (getattr(config, "num_key_value_heads", None) or heads) * size
