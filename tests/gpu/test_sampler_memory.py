"""The sampler's batches are sized from the GPU's free memory."""

import pytest
import tiny
import torch

from prefloop.models.passes import share_prompts
from prefloop.models.sampling.generation import cache_batches, sample_in_batches
from prefloop.models.sampling.sampler import Sampler, SampleRequest


@pytest.mark.on_gpu
def test_requests_that_would_not_fit_together_are_split_and_a_roomy_gpu_takes_them_at_once():
    from pretend_gpu import memory

    model = tiny.model().to("cuda", torch.bfloat16)
    share_prompts(model)
    sampler, batches = Sampler(model, range(tiny.VOCABULARY)), []
    stock = sampler.sample
    sampler.sample = lambda requests: batches.append(len(requests)) or stock(requests)
    # A token takes 2 layers × 2 key heads × 8 × keys and values × 2 bytes = 128, so a request takes 1 MiB.
    requests = [SampleRequest(torch.arange(8) + index, 8, 1023) for index in range(7)]
    sample_in_batches(sampler, requests, None)
    torch.cuda.empty_cache()
    memory.set_size(torch.cuda.memory_allocated() + 6 * 2**20)
    sample_in_batches(sampler, requests, None)
    assert batches == [7, 3, 3, 1]


def test_every_branch_of_a_batch_counts_as_long_as_the_longest():
    requests = [SampleRequest(torch.arange(10), 2, tokens) for tokens in (5, 5, 40, 5)]
    assert list(cache_batches(requests, 150)) == [slice(0, 2), slice(2, 3), slice(3, 4)]
    assert list(cache_batches([SampleRequest(torch.arange(1), 400, 1)] * 3, 10**9)) == [slice(0, 2), slice(2, 3)]
