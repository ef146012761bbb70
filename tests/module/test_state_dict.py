import copy
import io
import pickle
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

import distfp8 as te
from distfp8.recipe import DelayedScaling
from tests.quantization.model import RECIPES, all_same, randn, snapshot, step

DELAYED = RECIPES["delayed"]
SAMPLE = Path(__file__).parents[1] / "data" / "checkpoints" / "linear_delayed.safetensors"
sizes = pytest.mark.parametrize("size", [2, 3, 4])


def through_safetensors(state):
    return safetensors.torch.load(safetensors.torch.save(state))


def through_torch(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def trained(device):
    layer, x = te.Linear(16, 16, device=device), randn(8, 16, device=device, seed=0)
    for gain in (1.0, 3.1):
        step(layer, gain * x, DELAYED)
    return layer, x


def test_without_delayed_scaling_a_linear_saves_what_nn_linear_does(device):
    layer, stock = te.Linear(16, 8, device=device), torch.nn.Linear(16, 8, device=device)
    step(layer, torch.randn(4, 16, device=device), RECIPES["current"])
    trained(device)
    stock.load_state_dict(layer.state_dict())
    assert all_same(stock.state_dict(), layer.state_dict())


def resumes_exactly(build, recipe, store, device, saved_after, seed=0):
    def steps(layer, gains):
        torch.manual_seed(len(gains))
        results = []
        for gain in gains:
            results += step(layer, randn(4, 2, 48, device=device, seed=seed, gain=gain), recipe)
            for parameter, gradient in zip(layer.parameters(), results[-len(list(layer.parameters())) :]):
                parameter.data.sub_(gradient, alpha=1e-3)
        return results + list(snapshot(layer).values())

    layer = build()
    steps(layer, (5.3, 1.0, 2.1)[:saved_after])
    state = store(layer.state_dict())
    want = steps(layer, (0.4, 1.7, 0.9))
    resumed = build()
    resumed.load_state_dict(state)
    layer.load_state_dict(state)
    return all_same(steps(resumed, (0.4, 1.7, 0.9)), want) and all_same(steps(layer, (0.4, 1.7, 0.9)), want)


@pytest.mark.parametrize("store", [through_safetensors, through_torch])
@pytest.mark.parametrize("saved_after", [0, 1, 3])
@pytest.mark.parametrize("recipe", [*RECIPES.values(), DelayedScaling(amax_history_len=2, warmup_steps=2)])
def test_training_resumes_bit_for_bit_in_a_new_layer_and_a_used_one(device, recipe, store, saved_after, monkeypatch):
    monkeypatch.setenv("NVTE_ALLOW_NONDETERMINISTIC_ALGO", "0")
    assert resumes_exactly(lambda: te.TransformerLayer(48, 64, 3, device=device), recipe, store, device, saved_after)


def sharded_layer(group, device):
    parallel = {"tp_group": group, "set_parallel_mode": True, "sequence_parallel": True}
    return te.TransformerLayer(48, 48, 12, kv_channels=16, device=device, **parallel)


def parallel_resume(group, device):
    recipe = DelayedScaling(amax_history_len=2, warmup_steps=1)
    return resumes_exactly(lambda: sharded_layer(group, device), recipe, through_safetensors, device, 2, group.rank())


def deterministic(group, device, function):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NVTE_ALLOW_NONDETERMINISTIC_ALGO", "0")
        return function(group, device)


@pytest.mark.sampled(1)
@sizes
def test_ranks_resume_bit_for_bit(ranks, size):
    assert all(ranks.run(size, deterministic, parallel_resume))


def save_shard(group, device):
    return safetensors.torch.save(sharded_layer(group, device).state_dict())


def test_a_shards_state_dict_is_copied_and_stored_as_plain_tensors():
    layer = te.VocabParallelEmbedding(4, 4, tp_size=2, device="cpu")
    state = get_model_state_dict(layer)
    for store in (through_torch, through_safetensors, lambda state: pickle.loads(pickle.dumps(state))):
        stored = store(copy.deepcopy(state))
        assert all_same(stored, state) and {type(each) for each in stored.values()} == {torch.Tensor}
    assert b"distfp8" not in pickle.dumps(state["tp_shard"]) and state["tp_shard"].cpu().numpy().tolist() == [0, 2]
    assert not any(layer.load_state_dict(state, assign=True)) and not any(set_model_state_dict(layer, state))


def load_the_next_shard(group, device, files):
    layer = sharded_layer(group, device)
    before = snapshot(layer)
    with pytest.raises(ValueError, match="Each rank must load what it saved"):
        layer.load_state_dict(safetensors.torch.load(files[(group.rank() + 1) % len(files)]), strict=False)
    return all_same(snapshot(layer), before)


@sizes
def test_another_ranks_shard_raises_and_changes_nothing(ranks, size):
    assert all(ranks.run(size, load_the_next_shard, ranks.run(size, save_shard)))


def test_a_delayed_checkpoint_loads_under_current_scaling(device):
    (layer, x), other = trained(device), te.Linear(16, 16, device=device)
    other.load_state_dict(through_safetensors(layer.state_dict()))
    assert all_same(step(other, x, RECIPES["current"]), step(layer, x, RECIPES["current"]))


@pytest.mark.parametrize("length", [1, 2, 6])
def test_another_history_length_keeps_the_newest_amaxes(device, length):
    (layer, x), other = trained(device), te.Linear(16, 16, device=device)
    other.load_state_dict(layer.state_dict())
    step(other, 2 * x, DelayedScaling(amax_history_len=length))
    want = [(gain * x).abs().max().item() for gain in (2.0, 3.1, 1.0, 0, 0, 0)]
    assert other.state_dict()["fp8_amax_history"][0].tolist() == want[:length]


def test_a_loaded_state_is_left_alone_while_another_model_trains(device):
    (layer, x), loaded = trained(device), te.Linear(16, 16, device=device)
    with torch.inference_mode():
        loaded.load_state_dict(state := snapshot(layer))
    step(te.Linear(16, 16, device=device), x, DelayedScaling(margin=3, amax_history_len=1))
    assert all_same(loaded.state_dict(), state)
    assert all_same(step(loaded, x, DELAYED), step(layer, x, DELAYED))


def test_weights_without_scales_reset_the_scales(device):
    (layer, x), fresh = trained(device), te.Linear(16, 16, device=device)
    layer.load_state_dict(fresh.state_dict())
    assert all_same(step(layer, x, DELAYED), step(fresh, x, DELAYED))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("fp8_steps", None),
        ("fp8_scale", torch.zeros(3)),
        ("fp8_scale", torch.ones(2)),
        ("fp8_amax", torch.full((3,), torch.nan)),
        ("fp8_amax_history", torch.full((3, 4), torch.inf)),
        ("_extra_state", torch.ones(9, dtype=torch.uint8)),
    ],
)
def test_a_damaged_state_names_its_key(key, value):
    state = {
        name: tensor for name, tensor in (trained("cpu")[0].state_dict() | {key: value}).items() if tensor is not None
    }
    with pytest.raises(ValueError, match=key.removeprefix("fp8_")):
        te.Linear(16, 16, device="cpu").load_state_dict(state)


def test_the_stored_sample_opens_and_trains_on(device):
    """Two steps with weights of 0.5, inputs of 1 and then 2, and gradients of 4 and then 8."""
    layer, state = te.Linear(4, 2, device=device), safetensors.torch.load_file(SAMPLE)
    layer.load_state_dict(state)
    assert all_same(layer.state_dict(), state)
    y = step(layer, torch.ones(3, 4, device=device), DELAYED)[0]
    assert torch.allclose(y, torch.full_like(y, 2.0))
    assert layer.state_dict()["fp8_amax_history"].tolist() == [[1, 2, 1, 0], [0.5, 0.5, 0.5, 0], [8, 4, 0, 0]]
    assert layer.state_dict()["fp8_scale"].tolist() == [224, 896, 7168]
