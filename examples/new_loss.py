"""A new loss for `dpo`: the hinge of SLiC-HF (Zhao et al., 2023), on the log-ratios to the reference.

python examples/new_loss.py HuggingFaceTB/SmolLM2-135M-Instruct recipes/demo_data/preferences_validation.jsonl

It runs in one process. To use a loss from the command or on several GPUs, add the same entry to train/dpo.py.
"""

import sys
from typing import Literal

from torch import Tensor

from prefloop.launch.runner import run_job
from prefloop.train.dpo import LOSSES, DpoConfig, Loss


def hinge(chosen: Tensor, rejected: Tensor, config: DpoConfig) -> Tensor:
    """[pairs]: max(0, 1 − β (r_chosen − r_rejected)), where a response's r is log π/π_ref."""
    return (1 - config.beta * (chosen - rejected)).relu()


LOSSES["hinge"] = Loss(hinge)


class HingeConfig(DpoConfig):
    loss: Literal["hinge"]


if __name__ == "__main__":
    model, data = sys.argv[1:]
    trainer = {"learning_rate": 1e-3, "max_steps": 4, "logging_steps": 1}
    config = HingeConfig(model=model, data=data, loss="hinge", ce_weight=0, lora="default", trainer=trainer)
    print(run_job(config).folder / "report.html")
