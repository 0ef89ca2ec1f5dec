import pytest
import tiny
import torch
from peft import LoraConfig, get_peft_model
from plain import assert_same_logprobs, plain_logprobs, random_groups, twins

from prefloop.models.kernels.lora import ReorderedLinear, reorder_adapters
from prefloop.models.kernels.tiles import tile_mlps
from prefloop.models.passes import token_logprobs
from prefloop.models.verification import SHARING_ARCHITECTURES


def with_adapters(model):
    settings = LoraConfig(lora_alpha=3, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
    return get_peft_model(model, settings)


def saved_bytes(model, groups):
    """Of the activations that a forward pass keeps for the backward pass."""
    kept, weights = {}, {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        token_logprobs(model, groups)
    return sum(storage.nbytes() for address, storage in kept.items() if address not in weights)


@pytest.mark.parametrize(("architecture", "reordered"), [("llama", 14), ("qwen2", 14), ("gpt2", 0)])
def test_adapters_get_the_same_gradients(architecture, reordered):
    base = tiny.model(architecture)
    for name, parameter in base.named_parameters():
        if name.endswith("proj.bias"):
            torch.nn.init.normal_(parameter)
    plain, ours = twins(with_adapters(base), checkpointing=True)
    reorder_adapters(ours)
    assert sum(type(module) is ReorderedLinear for module in ours.modules()) == reordered
    assert_same_logprobs(plain, ours)


@pytest.mark.parametrize("autocast", [False, True])
def test_fp32_adapters_run_on_bf16_weights(autocast):
    plain, ours = twins(with_adapters(tiny.model(initializer_range=0.05).bfloat16()))
    reorder_adapters(ours)
    groups = random_groups()
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        actual = torch.cat(token_logprobs(ours, groups))
    torch.testing.assert_close(actual, torch.cat(plain_logprobs(plain.float(), groups)), atol=0.03, rtol=0)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("architecture", sorted(SHARING_ARCHITECTURES))
def test_tiled_mlps_give_the_same_results(architecture, checkpointing):
    plain, ours = twins(tiny.model(architecture), checkpointing)
    assert tile_mlps(ours, 9) == 2
    assert_same_logprobs(plain, ours)


def test_under_checkpointing_a_tiled_mlp_runs_no_more_often():
    _, model = twins(tiny.model(), checkpointing=True)
    tile_mlps(model, 40)
    tokens = []
    model.model.layers[0].mlp.up_proj.register_forward_pre_hook(lambda _, args: tokens.append(args[0].shape[1]))
    torch.cat(token_logprobs(model, random_groups([(80, 5, 5)]))).sum().backward()
    assert tokens == [30] * 6


def test_tiles_keep_the_gradients_of_fp32_weights_under_autocast():
    gradients = []
    for tokens in (9, 999):
        _, model = twins(tiny.model(initializer_range=0.05), checkpointing=True)
        tile_mlps(model, tokens)
        with torch.autocast("cpu", torch.bfloat16):
            torch.cat(token_logprobs(model, random_groups())).sum().backward()
        gradients.append(model.model.layers[0].mlp.up_proj.weight.grad)
    assert (gradients[0] - gradients[1]).norm() < 0.02 * gradients[1].norm()


def test_tiled_mlps_keep_none_of_their_wide_activations():
    _, model = twins(tiny.model(intermediate_size=2048))
    groups = random_groups([(200, 5, 5)])
    whole = saved_bytes(model, groups)
    tile_mlps(model, 64)
    assert saved_bytes(model, groups) < whole / 10


def test_what_is_kept_for_the_backward_pass_grows_linearly_with_the_prompt():
    _, model = twins(tiny.model("gemma2"))
    short, long = (saved_bytes(model, random_groups([(tokens, 30, 20)])) for tokens in (500, 2000))
    assert long < 4 * short
