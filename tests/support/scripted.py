"""Rollouts that a test dictates, and the plain padded forward pass to check a trainer against."""

import torch

from prefloop.models.sampling.rollouts import OwnSampler

END = 2
# Two end early, one at once, and the last is cut off.
RESPONSES = [[70, 71, END], [END], [90, 91, 92, 93, END], [75, 76, 77, 78, 79, 80]]


def dictate(monkeypatch, responses=RESPONSES):
    """Every prompt gets these responses. Returns a list that gains the ids of each prompt."""
    asked = []

    def sample(self, prompts, seeds, sampling):
        asked.extend(prompt.tolist() for prompt in prompts)
        return [list(map(torch.tensor, responses)) for _ in prompts]

    monkeypatch.setattr(OwnSampler, "sample", sample)
    return asked


def padded(prompts, responses=RESPONSES):
    """Ids, attention mask and the mask of the places that predict a response token, all padded on the right."""
    rows = [(prompt, response) for prompt in prompts for response in responses]
    width = max(len(prompt) + len(response) for prompt, response in rows)
    ids, attention, predicts = (torch.zeros(len(rows), width, dtype=torch.long) for _ in range(3))
    for row, (prompt, response) in enumerate(rows):
        end = len(prompt) + len(response)
        ids[row, :end], attention[row, :end] = torch.tensor(prompt + response), 1
        predicts[row, len(prompt) - 1 : end - 1] = 1
    return ids, attention, predicts


def logprobs(model, ids, attention, temperature):
    logits = model(ids, attention_mask=attention).logits / temperature
    return logits.log_softmax(-1).gather(2, ids.roll(-1, 1)[..., None])[..., 0]
