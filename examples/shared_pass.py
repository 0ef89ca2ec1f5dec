"""The shared-prompt pass inside a training loop of your own: three steps of DPO that compute the document once.

python examples/shared_pass.py HuggingFaceTB/SmolLM2-135M-Instruct
"""

import sys

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from prefloop.models.passes import TokenGroup, share_prompts, token_logprobs

PROMPT = "The lighthouse was built in 1903, and is 41 metres tall. " * 20 + "When was it built?"
CHOSEN, REJECTED = " It was built in 1903.", " It was built in 1841."
BETA = 0.1

tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
model = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
share_prompts(model)


def ids(text: str) -> Tensor:
    return torch.tensor(tokenizer.encode(text, add_special_tokens=False))


def margin() -> Tensor:
    """log π(chosen) − log π(rejected), from one row that holds the prompt and both responses."""
    group = TokenGroup(prompt=ids(PROMPT), responses=[ids(CHOSEN), ids(REJECTED)])
    chosen, rejected = token_logprobs(model, [group])
    return chosen.sum() - rejected.sum()


with torch.no_grad():
    reference_margin = margin()
print(f"margin at the start: {reference_margin:.4f}")

optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
for step in range(1, 4):
    loss = -torch.nn.functional.logsigmoid(BETA * (margin() - reference_margin))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"loss at step {step}: {loss:.4f}")
