"""What training takes of one device's memory, calculated from a model's sizes."""

from dataclasses import dataclass
from typing import Any

from ...models.attention import RECURRED_TOKENS
from ...models.kernels.checks import attention_shapes
from ...models.logits import CHUNK_LOGITS
from ...models.recurrence import recurrent_layers, widths

# DeepSpeed's defaults, in elements.
BUCKET = 5 * 10**8  # Gradients that are reduced at once.
LIVE = 10**9  # Weights that ZeRO-3 keeps gathered, or updates at once.
# Bytes of state for each trained parameter, by a word in the optimiser's name. The first that matches counts.
OPTIMISER_BYTES = {"sgd": 0, "adafactor": 0, "8bit": 2, "lion": 4, "adagrad": 4, "rmsprop": 4, "": 8}


@dataclass(frozen=True)
class ModelSize:
    config: Any
    """transformers' config of the model."""
    parameters: int
    trained: int = 0
    """How many of the parameters are trained."""
    why_plain: str | None = None
    """Why it computes each response with its own copy of the prompt, if it does."""
    quantised: int = 0
    """How many of the parameters are quantised."""
    quantised_bytes: float = 0
    adapted_experts: int = 0
    """The parameters of one layer's fused experts, if they have adapters."""

    def frozen_bytes(self, width: int) -> float:
        return width * (self.parameters - self.trained - self.quantised) + self.quantised_bytes

    @property
    def is_trained_whole(self) -> bool:
        return self.trained > self.parameters / 2


@dataclass(frozen=True)
class Setting:
    """How a job trains, as far as that bears on its memory."""

    ranks: int
    zero: dict[str, Any] | None
    """DeepSpeed's `zero_optimization`, if it is on."""
    width: int
    """Bytes of a number in the passes."""
    optimiser: str
    checkpointing: bool
    offloads_activations: bool
    tile: int | None
    """Tokens that an MLP computes at once, if it is tiled."""

    @property
    def stage(self) -> int:
        return self.zero["stage"] if self.zero else 0

    @property
    def optimiser_bytes(self) -> int:
        """Bytes of the optimiser's state for each trained parameter."""
        return next(size for name, size in OPTIMISER_BYTES.items() if name in self.optimiser)

    def offloads(self, what: str) -> bool:
        return ((self.zero or {}).get(f"offload_{what}") or {}).get("device", "none") != "none"


def state(model: ModelSize, setting: Setting) -> tuple[dict[str, float], float]:
    """The memory that does not depend on the rows: bytes on the device by their use, and bytes in main memory.

    P is the parameters, T the trained ones, N the ranks, and w the bytes of a number in the passes.
    """
    P, T, N, w, stage = model.parameters, model.trained, setting.ranks, setting.width, setting.stage
    moments = setting.optimiser_bytes
    if not setting.zero:
        # Autocast keeps a rounded copy of each fp32 weight, and data parallelism one of each gradient.
        weights = 4 * T + model.frozen_bytes(w) + (w * T if w < 4 else 0)
        return {"weights": weights, "gradients": 4 * T * min(N, 2), "optimiser": moments * T}, 0
    weights = (w * T + model.frozen_bytes(w)) / (N if stage == 3 else 1)
    gradients = 4 * T / N if stage >= 2 else w * T  # From stage 2 on, they are added up in fp32.
    optimiser = (4 + moments) * T / (N if stage else 1)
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


def activations(model: ModelSize, setting: Setting, tokens: int, answers: int) -> tuple[float, float]:
    """Bytes on the device and in main memory, for a forward and backward pass over this many tokens.

    `answers` of them get logits. `benchmarks/counts.py` holds the result to a count of the real pass's tensors.
    H is the hidden size, L the layers, and w the bytes of a number.
    """
    config, w = model.config, setting.width
    H, L = config.hidden_size, config.num_hidden_layers
    queries, keys = _attention_widths(config)
    # Without DeepSpeed, fp32 embeddings keep the residual stream in fp32, and each of five projections rounds a copy.
    residual = 4 if not setting.zero and model.is_trained_whole else w
    copies = 5 * w * H if residual > w else 0
    # Gemma has four norms in a layer, and two more for queries and keys. All keep their inputs in fp32.
    norms = 4 * (4 * H + queries + keys) if config.model_type.startswith("gemma") else 0
    # What a layer keeps outside its MLP, and one of the MLP's wide tensors, of which it keeps four.
    narrow = tokens * (4 * residual * H + 3 * w * (queries + keys) + copies + norms)
    narrow += _recurrent_bytes(config, tokens, w)
    wide = w * _mlp_width(config) * min(tokens, setting.tile or tokens)
    narrow += 3 * w * model.adapted_experts  # peft adds their adapters to a copy, which gets a gradient.
    narrow += 2 * wide if model.quantised else 0  # Its layer over a quantised one works on copies of the output.
    # The backward pass is at one of these at a time.
    attention, head = tokens * 5 * w * queries, _head_bytes(model, answers, residual)
    if not setting.checkpointing and not setting.tile:
        return L * (narrow + 4 * wide) + max(2 * wide, attention, head), 0
    working = max(6 * wide, attention, head)
    if not setting.checkpointing:
        return L * narrow + working, 0
    inputs = tokens * L * H * residual
    return (narrow + working, inputs) if setting.offloads_activations else (inputs + narrow + working, 0)


def _recurrent_bytes(config: Any, tokens: int, width: int) -> int:
    """What a hybrid's recurrent layer keeps beyond an attention layer, when it runs without fused kernels."""
    if not recurrent_layers(config):
        return 0
    convolved, _, values, _ = widths(config)
    # Four copies around the convolution, the gated norm in fp32, and the recurrence of one stretch in fp32.
    return tokens * (4 * width * convolved + 22 * values) + min(tokens, RECURRED_TOKENS) * 100 * values


def _mlp_width(config: Any) -> int:
    """The width of a token's states inside an MLP. A mixture of experts also copies its input for each expert."""
    H = config.hidden_size
    inner = getattr(config, "moe_intermediate_size", None) or getattr(config, "intermediate_size", None) or 4 * H
    experts = getattr(config, "num_experts_per_tok", None)
    return experts * (inner + H) if experts else inner


def _head_bytes(model: ModelSize, answers: int, width: int) -> float:
    """Bytes of the logits, their log-softmax and its gradient in fp32, and of the gradients of trained embeddings."""
    config = model.config
    logits = answers * config.vocab_size
    # The plain path computes them all at once, and keeps them in half precision too.
    of_logits = 14 * logits if model.why_plain else 12 * min(CHUNK_LOGITS, logits)
    # A head may be tied to the embeddings. There is then a gradient from each, and their sum.
    gradients = (3 if answers else 1) if model.is_trained_whole else 0
    return of_logits + gradients * width * config.vocab_size * config.hidden_size


def cache(model: ModelSize, setting: Setting, tokens: int) -> float:
    """Bytes of the sampler's key-value cache."""
    return 2 * setting.width * tokens * model.config.num_hidden_layers * _attention_widths(model.config)[1]


def _attention_widths(config: Any) -> tuple[int, int]:
    """The widths of a token's queries and of its keys, over all heads of the widest layer."""
    shapes = attention_shapes(config)
    return max(heads * size for heads, _, size in shapes), max(key_heads * size for _, key_heads, size in shapes)
