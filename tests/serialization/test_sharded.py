"""Checkpoints that are saved under one layout and loaded under another."""

import functools
import random

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import parallelize_module

import distfp8 as te
from distfp8.recipe import DelayedScaling, Float8BlockScaling, Float8CurrentScaling
from tests.helpers import error, same_bits

DELAYED = DelayedScaling(amax_history_len=4)
QKV = {
    "split": {},
    "fused": {"fuse_qkv_params": True, "qkv_weight_interleaved": False},
    "interleaved": {"fuse_qkv_params": True},
    "sinks": {"softmax_type": "learnable", "qk_norm_type": "RMSNorm"},
}


def layer(tp, device, seed=0, **options):
    """Drawn on the CPU, so that every device trains the same model."""
    torch.manual_seed(seed)
    common = {"num_gqa_groups": 4, "activation": "swiglu", "hidden_dropout": 0, "attention_dropout": 0}
    return te.TransformerLayer(32, 44, 8, tp_group=tp, set_parallel_mode=True, device="cpu", **common | options).to(
        device
    )


def adam(model, lr=1e-2):
    return torch.optim.AdamW(model.parameters(), lr, eps=1e-3)  # so that gradients of pure rounding take no step


def train(model, optimizer, steps, device, recipe=None):
    """The outputs. Each step has its own data."""
    outputs = []
    for step in steps:
        x, dy = torch.randn(2, 8, 2, 32, generator=torch.Generator().manual_seed(step)).to(device)
        with te.autocast(enabled=recipe is not None, recipe=recipe):
            y = model(x)
        y.backward(dy)
        optimizer.step()
        optimizer.zero_grad()
        outputs.append((y - x).detach().cpu())
    return torch.stack(outputs)


def save(folder, group, model, optimizer=None, **extras):
    dcp.save(te.sharded_state_dict(model, optimizer) | extras, checkpoint_id=folder, process_group=group)


def scaling_of(model):
    return {key: value.cpu() for key, value in model.state_dict().items() if "fp8_" in key}


def first_half(group, device, folder, recipe, options):
    model = layer(group, device, **options)
    optimizer = adam(model)
    train(model, optimizer, range(3), device, recipe)
    save(folder, group, model, optimizer)
    return scaling_of(model), train(model, optimizer, range(3, 6), device, recipe)


def second_half(group, device, folder, recipe, options):
    model = layer(group, device, seed=1, **options)
    optimizer = adam(model, lr=1.0)
    te.load_sharded_checkpoint(folder, model, optimizer, process_group=group)
    return scaling_of(model), train(model, optimizer, range(3, 6), device, recipe)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("qkv", QKV)
def test_a_run_saved_at_tp2_continues_at_tp1_and_tp4(ranks, tmp_path, qkv):
    _, want = ranks.run(2, first_half, tmp_path, None, QKV[qkv])[0]
    for members in (1, 4, (0, 2)):
        for _, got in ranks.run(members, second_half, tmp_path, None, QKV[qkv]):
            assert error(got, want) < 1e-4


def test_delayed_scaling_resumes_exactly_and_merges_for_another_layout(ranks, tmp_path):
    ranks.settings["NVTE_ALLOW_NONDETERMINISTIC_ALGO"] = "0"
    saved = ranks.run(2, first_half, tmp_path, DELAYED, {})
    for (scales, got), (old, want) in zip(ranks.run(2, second_half, tmp_path, DELAYED, {}), saved):
        assert same_bits(got, want) and all(same_bits(scales[key], old[key]) for key in old)
    (first, want), (second, _) = saved
    assert any(not torch.equal(first[key], second[key]) for key in first), "pending amaxes differ between ranks"
    exact = ranks.run(1, second_half, tmp_path, None, {})[0][1]
    for members in (1, 4):
        for scales, got in ranks.run(members, second_half, tmp_path, DELAYED, {}):
            assert scales.keys() == first.keys()
            assert all(torch.equal(scales[key], first[key].maximum(second[key])) for key in first)
            assert error(got, exact) < 1.15 * error(want, exact)


def warmed_up(group, device, folder, recipe, saves):
    model = layer(group, device, seed=not saves)
    optimizer = adam(model)
    if saves:
        with torch.autocast(device, torch.bfloat16, cache_enabled=False):
            train(model, optimizer, range(3), device)
        save(folder, group, model, optimizer)
    else:
        te.load_sharded_checkpoint(folder, model, optimizer, process_group=group)
    with torch.autocast(device, torch.bfloat16, cache_enabled=False):
        return train(model, optimizer, range(3, 6), device, recipe)


@pytest.mark.sampled(1)
@pytest.mark.parametrize(
    "recipe",
    [Float8CurrentScaling(), DELAYED, DelayedScaling(warmup_steps=1), Float8BlockScaling()],
    ids=["current", "delayed", "warm-up", "block"],
)
def test_a_run_warmed_up_in_bf16_continues_in_fp8(ranks, tmp_path, recipe):
    ranks.settings["NVTE_ALLOW_NONDETERMINISTIC_ALGO"] = "0"
    unbroken = ranks.run(2, warmed_up, tmp_path, recipe, True)[0]
    bf16 = ranks.run(2, warmed_up, tmp_path, None, False)[0]
    assert same_bits(ranks.run(2, warmed_up, tmp_path, recipe, False)[0], unbroken)
    for members in (1, 4):
        assert (
            0.01 < error(ranks.run(members, warmed_up, tmp_path, recipe, False)[0], bf16) < 1.15 * error(unbroken, bf16)
        )


@functools.cache
def grid(device, rows):
    """Made once, since NCCL is slow to connect new groups."""
    return init_device_mesh(device, (rows, 4 // rows), mesh_dim_names=("dp", "tp"))


def wrapped(how, device, seed):
    mesh = grid(device, 2)
    model = layer(None if how == "hsdp" else mesh.get_group("tp"), device, seed, **QKV["fused"])
    if how == "ddp":
        model.layernorm_mlp = checkpoint_wrapper(model.layernorm_mlp)
        return nn.parallel.DistributedDataParallel(model, process_group=mesh.get_group("dp"))
    return fully_shard(model, mesh=mesh if how == "hsdp" else mesh["dp"])


def through(group, device, source, target, how):
    model = wrapped(how, device, seed=1)
    optimizer = adam(model, lr=1.0)
    te.load_sharded_checkpoint(source, model, optimizer)
    outputs = train(model, optimizer, range(3, 4), device)
    save(target, None, model, optimizer)
    return outputs


def last_steps(group, device, folder):
    model = layer(group, device, seed=2, **QKV["fused"])
    optimizer = adam(model)
    te.load_sharded_checkpoint(folder, model, optimizer, process_group=group)
    return train(model, optimizer, range(4, 6), device)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("how", ["fsdp", "hsdp", "ddp"])
def test_a_run_passes_through_data_parallel_wrappers(ranks, tmp_path, how):
    _, want = ranks.run(1, first_half, tmp_path / "a", None, QKV["fused"])[0]
    middle = ranks.run(4, through, tmp_path / "a", tmp_path / "b", how)[3]
    assert error(torch.cat([middle, ranks.run(4, last_steps, tmp_path / "b")[0]]), want) < 1e-4


def styled(group, device, folder, sharded, steps):
    """A converted model, whose shards are DTensors. It loads the step that it starts at, and saves its last."""
    torch.manual_seed(steps[0])
    model = nn.Sequential(nn.Linear(32, 22), nn.GELU(), nn.Linear(22, 32)).to(device)
    te.convert(model, DELAYED)
    if sharded:
        parallelize_module(model, grid(device, 2)["tp"], {"0": te.ColwiseParallel(), "2": te.RowwiseParallel()})
        fully_shard(model, mesh=grid(device, 2)["dp"])
    optimizer = adam(model)
    if steps[0]:
        te.load_sharded_checkpoint(folder / str(steps[0]), model, optimizer, process_group=group)
    outputs = train(model, optimizer, steps, device)
    save(folder / str(steps[-1] + 1), group, model, optimizer)
    return outputs


def test_a_run_passes_through_the_styles_under_fsdp2(ranks, tmp_path):
    want = ranks.run(1, styled, tmp_path / "unbroken", False, range(6))[0]
    got = [ranks.run(size, styled, tmp_path, size > 1, range(at, at + 2))[-1] for size, at in [(1, 0), (4, 2), (1, 4)]]
    assert error(torch.cat(got), want) < 1e-4


def staged(group, device, folder, stages, cp, saves):
    """Rank r trains the layers of stage r % stages, each on its own. A stage is tensor or context parallel."""
    inner = grid(device, 4 // stages).get_group(0)
    mine = [i for i in range(2) if i % stages == dist.get_rank() % stages]
    model = nn.ModuleDict({str(i): layer(None if cp else inner, device, seed=i + 2 * saves) for i in mine})
    optimizers = [adam(each) for each in model.values()]
    for each in model.values() if cp else ():
        each.set_context_parallel_group(inner)
    if saves:
        for each, optimizer in zip(model.values(), optimizers):
            train(each, optimizer, range(2), device, DELAYED)
        save(folder, None, model, optimizers)
        return scaling_of(model), None
    te.load_sharded_checkpoint(folder, model, optimizers)
    save(folder / "again", None, model, optimizers)
    return scaling_of(model), None


def whole(folder):
    """As PyTorch itself reads it."""
    saved = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    state = {key: torch.empty(it.size, dtype=it.properties.dtype) for key, it in saved.items() if hasattr(it, "size")}
    dcp.load(state, checkpoint_id=folder, no_dist=True)
    return {key: value for key, value in state.items() if not key.startswith("distfp8")}


@pytest.mark.sampled(1)
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("stages, cp", [(1, False), (2, True)])
def test_pipeline_stages_can_be_cut_anew(ranks, tmp_path, stages, cp):
    saved = ranks.run(4, staged, tmp_path, 2, False, True)
    for scales, _ in ranks.run(4, staged, tmp_path, stages, cp, False):
        assert len(scales) == 32 // stages
        for key, value in scales.items():
            assert torch.equal(value, torch.stack([each[key] for each, _ in saved if key in each]).amax(0))
    before, after = whole(tmp_path), whole(tmp_path / "again")
    assert before.keys() == after.keys() and all(same_bits(after[key], before[key]) for key in before)
    assert before["optimizer.state.1.layernorm_mlp.fc1_weight.exp_avg"].shape == (88, 32)


def assorted(group, device, seed, fsdp=None):
    """Sizes that 1 to 4 ranks divide. The weights depend on `seed` and on no layout."""
    sizes = [12 * size for size in random.Random(seed % 100).choices(range(1, 5), k=5)]
    torch.manual_seed(seed)
    common = {"tp_group": group, "device": device}
    model = nn.Sequential(
        te.Linear(7, sum(sizes[:3]), parallel_mode="column", parameters_split=dict(zip("abc", sizes)), **common),
        te.Linear(sizes[3], 5, parallel_mode="row", **common),
        te.LayerNormMLP(5, sizes[4], activation="geglu", set_parallel_mode=True, **common),
        nn.Linear(1, 2, device=device),
    )
    return model if fsdp is None else fully_shard(model, mesh=DeviceMesh.from_group(fsdp, device))


def save_assorted(group, device, folder, seed, fsdp):
    save(folder, group, assorted(None, device, seed, group) if fsdp else assorted(group, device, seed))


def load_assorted(group, device, folder, seed):
    got, want = assorted(group, device, seed + 100), assorted(group, device, seed)
    te.load_sharded_checkpoint(folder, got, process_group=group)
    assert all(same_bits(a, b) for a, b in zip(got.parameters(), want.parameters()))


@pytest.mark.parametrize("seed", range(6))
def test_any_sizes_load_as_that_layout_would_have_drawn_them(ranks, tmp_path, seed):
    before, after = random.Random(seed).sample(range(1, 5), 2)
    ranks.run(3 if seed < 2 else before, save_assorted, tmp_path, seed, seed < 2)
    ranks.run(after, load_assorted, tmp_path, seed)


def stored(group, device, folder, recipe, saves):
    with te.quantized_model_init(recipe=recipe):
        model = layer(group, device, seed=not saves)
    if saves:
        save(folder, group, model)
    else:
        te.load_sharded_checkpoint(folder, model, process_group=group)
    return model(torch.randn(8, 2, 32, generator=torch.Generator().manual_seed(0)).to(device) / 100).detach().cpu()


@pytest.mark.parametrize("recipe", [Float8CurrentScaling(), Float8BlockScaling()])
def test_weights_in_fp8_are_cast_again_only_for_another_layout(ranks, tmp_path, recipe):
    want = ranks.run(2, stored, tmp_path, recipe, True)[0]
    assert error(ranks.run(2, stored, tmp_path, recipe, False)[0], want) < 1e-5
    assert error(ranks.run(4, stored, tmp_path, recipe, False)[0], want) < 0.06
