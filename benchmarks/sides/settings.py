"""What both sides of every comparison have in common."""

from typing import Any

import torch

RANK, ALPHA, BETA = 16, 32, 0.1
TRAINER = {"learning_rate": 1e-4, "max_steps": 1, "save_strategy": "no", "activation_checkpointing": True}


def with_seeded_weights(model: Any) -> Any:
    """Give adapters and score heads fixed weights. The sides would draw them at different points of the stream."""
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        if "lora_A.default" in name or name.endswith(("score.weight", "score.modules_to_save.default.weight")):
            parameter.data.copy_(torch.randn(parameter.shape, generator=generator) * 0.02)
    return model


def step_figures(trainer: Any) -> dict[str, float]:
    """The first step's loss and gradient norm. DPO's first loss is always ln 2, so the gradient shows equal work."""
    step = trainer.state.log_history[0]
    return {"loss": step["loss"], "gradient norm": step["grad_norm"]}


def score_figures(scores: torch.Tensor) -> dict[str, float]:
    return {"first score": float(scores[0]), "last score": float(scores[-1]), "norm": float(scores.norm())}
