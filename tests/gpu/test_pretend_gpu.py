"""The pretend GPU refuses what CUDA refuses, and its own kernels equal autograd on plain formulas."""

import os
import subprocess
import sys

import pretend_gpu
import pytest
import torch
import torch.distributed as dist
from torch.nn import functional
from torch.testing import assert_close

on_gpu = pytest.mark.on_gpu
aten = torch.ops.aten
BF16 = {"atol": 0.03, "rtol": 0.02, "check_dtype": False, "check_device": False}


@on_gpu
def test_mixed_devices_are_refused():
    os.environ[pretend_gpu.GPUS_VARIABLE] = "2"
    there, here = torch.ones(4, 4, device="cuda"), torch.ones(4, 4)
    mistakes = {
        "cpu and cuda:0 in add": lambda: there + here,
        "cpu and cuda:0 in cat": lambda: torch.cat([there, here]),
        "cpu and cuda:0 in index_select": lambda: functional.embedding(torch.tensor([1]), there),
        "cuda:0 and cuda:1": lambda: there @ there.to("cuda:1"),
        "invalid device ordinal": lambda: there.to("cuda:2"),
        "indices should be": lambda: here[torch.tensor([0, 1]).cuda()],
        "device type for generator": lambda: torch.rand(2, device="cuda", generator=torch.Generator()),
        "same dtype": lambda: there @ there.bfloat16(),
        "to numpy": there.numpy,
    }
    for message, mistake in mistakes.items():
        with pytest.raises((RuntimeError, TypeError), match=message):
            mistake()
    assert (there * torch.tensor(2.0))[torch.tensor([0, 1])].sum().item() == 16
    draws = [torch.rand(3, device="cuda", generator=torch.Generator("cuda").manual_seed(1)) for _ in range(2)]
    assert draws[0].equal(draws[1])


@on_gpu
def test_autocast_and_autograd_are_those_of_cuda():
    x = torch.ones(4, 4, device="cuda", requires_grad=True)
    with torch.autocast("cuda", torch.bfloat16):
        product = x @ x
        assert (product.dtype, product.softmax(-1).dtype) == (torch.bfloat16, torch.float32)
    product.sum().backward()
    assert x.grad.is_cuda and x.grad.tolist() == [[8.0] * 4] * 4


@on_gpu
def test_syncs_are_refused_in_debug_mode():
    x, pinned = torch.arange(4, device="cuda"), torch.ones(4).pin_memory()
    assert pinned[1:].is_pinned() and not torch.ones(4).is_pinned()
    torch.cuda.set_sync_debug_mode("error")
    syncs = [x.tolist, x.sum().item, x.nonzero, pinned.cuda, torch.cuda.synchronize]
    syncs += [lambda: x[x > 1], lambda: x[[0, 1]], lambda: x.repeat_interleave(x), lambda: x.new_tensor([1])]
    for sync in syncs:
        with pytest.raises(RuntimeError, match="synchronizing"):
            sync()
    total = pinned.to("cuda", non_blocking=True)[x] + x.repeat_interleave(x, output_size=6).sum()
    torch.cuda.set_sync_debug_mode("default")
    assert total.tolist() == [15] * 4


@on_gpu
def test_memory_is_counted_and_runs_out():
    from pretend_gpu import memory

    memory.set_size(10_000)
    kept = torch.zeros(1000, device="cuda")
    assert (kept + 1)[10:].is_cuda
    assert (torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()) == (4000, 8000)
    assert torch.cuda.mem_get_info() == (2000, 10_000)
    torch.cuda.empty_cache()
    assert torch.cuda.mem_get_info() == (6000, 10_000)
    with pytest.raises(torch.OutOfMemoryError, match="out of memory"):
        kept.double()


@on_gpu
def test_a_graph_runs_only_when_it_is_replayed_and_reads_the_same_memory():
    from pretend_gpu import activity

    x, count, graph = torch.ones(3, device="cuda"), torch.zeros((), device="cuda"), torch.cuda.CUDAGraph()
    with pytest.raises(RuntimeError, match="non-default stream"):
        graph.capture_begin()
    with torch.cuda.graph(graph):
        y = (x * 2)[1:] + count.add_(1)
    assert count.item() == 0 and y.isnan().all()
    x.fill_(5)
    x.data = torch.zeros(3, device="cuda")
    with activity.watched() as seen:
        graph.replay()
        graph.replay()
    assert y.tolist() == [12, 12] and seen.launches == {"graph": 2}
    with pytest.raises(RuntimeError, match="during capture"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        x.sum().item()


def plain_attention(q, k, v, window=None):
    """Of one sequence's last tokens, [tokens, heads, size], with the log-sum-exp."""
    k, v = (tensor.repeat_interleave(q.shape[1] // k.shape[1], 1) for tensor in (k, v))
    behind = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
    scores = torch.einsum("qhd,khd->hqk", q, k) / q.shape[-1] ** 0.5
    scores = scores.masked_fill((behind < 0) | (behind > (window or len(k))), -torch.inf)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v), scores.logsumexp(-1)


def random_heads(queries, keys):
    """q, k and v for the plain formula, and the same numbers on the device."""
    torch.manual_seed(0)
    rounded = [torch.randn(shape).bfloat16() for shape in [(queries, 4, 8), (keys, 2, 8), (keys, 2, 8)]]
    return [x.float().requires_grad_() for x in rounded], [x.cuda().requires_grad_() for x in rounded]


def ints(*values):
    return torch.tensor(values, dtype=torch.int32, device="cuda")


@on_gpu
@pytest.mark.parametrize("window", [None, 2])
def test_flash_attention_on_sequences_of_several_lengths(window):
    (q, k, v), there = random_heads(23, 30)
    spans = [(slice(0, 3), slice(0, 9)), (slice(3, 5), slice(9, 12)), (slice(5, 23), slice(12, 30))]
    outs, lses = zip(*(plain_attention(q[rows], k[keys], v[keys], window) for rows, keys in spans), strict=True)
    lengths = ints(0, 3, 5, 23), ints(0, 9, 12, 30), 18, 18
    out, lse, *_ = aten._flash_attention_forward(*there, *lengths, 0.0, True, False, window_size_left=window)
    assert_close((out, lse), (torch.cat(outs), torch.cat(lses, 1)), **BF16)
    expected = torch.autograd.grad(torch.cat(outs).square().sum(), (q, k, v))
    assert_close(torch.autograd.grad(out.square().sum(), there), expected, **BF16 | {"atol": 0.06})
    with pytest.raises(RuntimeError, match="fp16 and bf16"):
        aten._flash_attention_forward(*(x.float() for x in there), *lengths, 0.0, True, False)


@on_gpu
def test_flash_attention_reads_only_the_keys_in_use():
    (q, k, v), there = random_heads(3, 12)
    there[2].data[10:] = torch.nan
    lengths = ints(0, 1, 2, 3), ints(7, 0, 5, 12), 1, 4
    out, lse, *_ = aten._flash_attention_forward(*there, *lengths, 0.0, False, False, seqused_k=ints(3, 2, 0))
    expected = [plain_attention(q[:1], k[7:10], v[7:10])[0], plain_attention(q[1:2], k[:2], v[:2])[0], 0 * q[:1]]
    assert_close(out, torch.cat(expected), **BF16)
    assert lse[:, 2].tolist() == [torch.inf] * 4


@on_gpu
def test_a_backward_kernel_gives_its_keys_share_of_an_attention_over_more():
    (q, k, v), there = random_heads(4, 10)
    out, lse = plain_attention(q, k, v)
    expected = [gradient[6:] for gradient in torch.autograd.grad(out.sum(), (k, v))]
    out, lse = out.bfloat16().cuda(), lse.cuda()
    given, unused = (torch.ones_like(out), there[0], there[1][6:], there[2][6:], out), ints(0)
    with torch.no_grad():
        flash = aten._flash_attention_backward(*given, lse, ints(0, 4), ints(0, 4), 4, 4, 0.0, True, unused, unused)
        given = [x.transpose(0, 1)[None] for x in given]
        rest = unused, unused, None, None, None, 4, 4, 0.0, True
        cudnn = aten._scaled_dot_product_cudnn_attention_backward(*given, lse[None, ..., None], *rest)
    assert_close(list(flash[1:]), expected, **BF16)
    assert_close([x[0].transpose(0, 1) for x in cudnn[1:]], expected, **BF16)


@on_gpu
def test_sdpa_takes_the_first_kernel_that_is_enabled():
    from pretend_gpu import activity

    (q, k, v), there = random_heads(6, 6)
    out = plain_attention(q, k, v)[0]
    expected = out, *torch.autograd.grad(out.sum(), (q, k, v))
    backends = torch.backends.cuda
    switches = backends.enable_cudnn_sdp, backends.enable_flash_sdp, backends.enable_mem_efficient_sdp
    for kernel, enable in zip(("cudnn", "flash", "efficient"), switches, strict=True):
        heads = [x.repeat_interleave(4 // x.shape[1], 1).transpose(0, 1)[None] for x in there]
        with activity.watched() as seen:
            out = functional.scaled_dot_product_attention(*heads, is_causal=True)[0].transpose(0, 1)
        assert seen.launches == {f"_scaled_dot_product_{kernel}_attention": 1}
        assert_close((out, *torch.autograd.grad(out.sum(), there)), expected, **BF16)
        enable(False)


@on_gpu
def test_rms_norm_is_one_launch_and_can_be_broken():
    from pretend_gpu import activity, faults

    here = [torch.randn(shape, requires_grad=True) for shape in [(3, 5, 8), (8,)]]
    there = [x.detach().cuda().requires_grad_() for x in here]

    def normed(x, weight):
        return functional.rms_norm(x, [8], weight, 1e-6)

    with activity.watched() as seen:
        out = normed(*there)
    assert seen.launches == {"_fused_rms_norm": 1}
    expected = normed(*here), *torch.autograd.grad(normed(*here).sin().sum(), here)
    assert_close((out, *torch.autograd.grad(out.sin().sum(), there)), expected, check_device=False)
    with faults.broken("rms_norm", "wrong"):
        assert not normed(*there).allclose(out)
    with faults.broken("rms_norm", "raises"), pytest.raises(RuntimeError, match="CUDA error"):
        normed(*there)


@on_gpu(ranks=2)
def test_nccl_takes_only_tensors_of_the_ranks_own_device():
    torch.cuda.set_device(rank := int(os.environ["RANK"]))
    dist.init_process_group("nccl")
    dist.all_reduce(total := torch.tensor([rank + 1.0], device="cuda"))
    assert (total.item(), total.device.index, dist.get_backend()) == (3, rank, "nccl")
    for device, message in {"cpu": "No backend type associated", f"cuda:{1 - rank}": "got tensors on"}.items():
        with pytest.raises(RuntimeError, match=message):
            dist.all_reduce(total.to(device))
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1).cuda())
    for _ in range(2):
        model(total * rank).backward()
    assert model.module.weight.grad.item() == 3
    dist.barrier()


def fail():
    assert torch.ones(1, device="cuda").item() == 2


def test_a_failure_on_the_device_fails_the_test(gpu):
    with pytest.raises(AssertionError, match=r"assert 1\.0 == 2"):
        gpu.call(fail)


@pytest.mark.slow
@pytest.mark.usefixtures("gpu")
def test_any_command_runs_on_it():
    script = "import torch; print(torch.ones(1, device='cuda:1').device, torch.cuda.mem_get_info()[1])"
    command = [sys.executable, pretend_gpu.FOLDER, "--gpus=2", "--memory=1", "python", "-c", script]
    assert subprocess.check_output(command, text=True).split() == ["cuda:1", str(2**30)]
