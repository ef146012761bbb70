"""A prepared model's frozen weights in FP8, beside a twin that casts them at each call."""

import copy
import gc
import io
import weakref

import pytest
import torch
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

transformers = pytest.importorskip("transformers")

import distfp8 as te  # noqa: E402
from distfp8.module import frozen  # noqa: E402
from tests.huggingface.prepared import (  # noqa: E402
    OFF,
    adapted,
    assert_close,
    assert_same_gradients,
    backward_alone,
    batch_of,
    mesh_of,
    plain,
)
from tests.huggingface.test_hf_batch import RECIPES  # noqa: E402

BLOCKS = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 64}


def twins(device, kind="llama", recipe=None, **changes):
    return [te.prepare(adapted(plain(kind, device, **changes)), None, recipe, fp8_frozen=on) for on in (True, False)]


def held(model):
    return sum(type(each) is frozen.Offloaded for each in model.parameters())


def backward(model, device, seed=0):
    (loss := model(**batch_of(seed, "padded", device)[0]).loss).backward()
    return loss


def check_step(models, device, seed=0):
    for each in models:
        each.zero_grad()
    assert_close(*(backward(each, device, seed) for each in models), 1e-6)
    assert_same_gradients(*models, 1e-5)


@pytest.fixture
def casts(monkeypatch):
    made, original = [], frozen.Frozen._hold
    monkeypatch.setattr(frozen.Frozen, "_hold", lambda self, *rest: made.append(self) or original(self, *rest))
    return made


@pytest.mark.sampled(3)
@pytest.mark.parametrize("recomputes", [None, False, True])
@pytest.mark.parametrize("kind", ["llama", "phi3", "olmo2"])
@pytest.mark.parametrize("recipe", ["current", "block"])
def test_they_are_cast_once_and_give_the_same_gradients(recipe, kind, recomputes, device, casts):
    models = twins(device, kind, RECIPES[recipe], **BLOCKS)
    for each in models if recomputes is not None else ():
        each.gradient_checkpointing_enable({"use_reentrant": recomputes})
    optimizers = [torch.optim.SGD(each.parameters(), 0.01) for each in models]
    for seed in range(3):
        check_step(models, device, seed)
        for model, optimizer in zip(models, optimizers):
            te.clip_grad_norm_(model, 1.0), torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            assert model.dtype == torch.float32 and model.device.type == device and model.num_parameters()
    assert len(casts) == len(set(casts)) and held(models[0]) == (8 if kind == "phi3" else 14) and not held(models[1])


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_cache_takes_each_linears_rows_of_the_cast(recipe, device, casts):
    model, twin = twins(device, recipe=RECIPES[recipe], **BLOCKS)
    backward(model, device)
    x = torch.randn(16, 128, device=device)
    for name in ("q_proj", "k_proj", "v_proj"):
        ours, theirs = (each.get_decoder().layers[0].self_attn.get_submodule(name).base_layer for each in (model, twin))
        assert_close(ours(x), torch.nn.functional.linear(x, theirs.weight, theirs.bias), 0.05)
    model.generate(batch_of(0, "dense", device)[0]["input_ids"], max_new_tokens=4)
    assert len(casts) == 8 and held(model) == 14


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_model_that_is_dropped_frees_all_its_modules(recipe, device):
    models = twins(device, recipe=RECIPES[recipe], **BLOCKS)
    check_step(models, device)
    assert held(models[0])
    modules = [weakref.ref(each) for model in models for each in model.modules()]
    del models
    gc.collect()
    assert not any(each() for each in modules)


def test_a_parameter_that_refers_to_its_module_does_not_keep_it():
    module = torch.nn.Linear(2, 2)
    module.weight.owner, found = module, weakref.ref(module)
    torch.save(torch.nn.Linear(2, 2), saved := io.BytesIO())
    del module
    gc.collect()
    assert found() is None and b"distfp8.distributed" not in saved.getvalue()


def test_adapters_may_come_later_and_trained_weights_stay(device):
    model = te.prepare(plain("llama", device))
    backward(model, device)
    assert not held(model)
    model.zero_grad()
    check_step([model := adapted(model), twins(device)[1]], device)
    assert held(model) == 14
    check_step([each.requires_grad_() for each in (model, twins(device)[1])], device)
    assert not held(model)


def test_unquantized_and_merged_and_exported_they_have_every_bit(device, tmp_path):
    (model, twin), reference = twins(device), adapted(plain("llama", device))
    batch, documents = batch_of(0, "padded", device)
    backward(model, device), model.zero_grad()
    with OFF:
        model(**batch).loss.backward()
    backward_alone(reference, documents)
    assert_same_gradients(model, reference)
    for name, each in (("ours", model), ("twin", twin)):
        backward(each, device)
        te.export_fp8_weights(each, tmp_path / name)
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("ours", "twin")}) == 1
    backward(model, device), backward(model, device), backward(model, device), backward(model, device)
    assert held(model) == 14
    got, want = (each.merge_and_unload().state_dict() for each in (model, reference))
    assert got.keys() == want.keys() and all(torch.equal(got[key], want[key]) for key in want)


def a_weight(model):
    return model.get_decoder().layers[0].self_attn.k_proj.base_layer.weight


CHANGES = {
    "load": lambda model: model.load_state_dict({key: 2 * each for key, each in model.state_dict().items()}),
    "assign": lambda model: model.load_state_dict({k: 2 * v for k, v in model.state_dict().items()}, assign=True),
    "data": lambda model: a_weight(model).data.mul_(2),
    "new data": lambda model: setattr(a_weight(model), "data", torch.ones(32, 48, device=model.device)),
    "foreach": lambda model: torch._foreach_mul_([a_weight(model)], 2),
    "out": lambda model: torch.ones(32, 48, out=a_weight(model)),
    "merge": lambda model: model.merge_adapter() or model.get_input_embeddings().requires_grad_(),
    "dtype": lambda model: model.bfloat16(),
    "module": lambda model: setattr(
        model.get_decoder().layers[0].self_attn.q_proj,
        "base_layer",
        te.convert(plain("llama", model.device)).model.layers[1].self_attn.q_proj,
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_shows_in_the_next_forward(change, device):
    models = twins(device)
    check_step(models, device)
    for each in models:
        CHANGES[change](each)
    check_step(models, device)
    assert held(models[0]) >= 11


def test_one_that_has_an_alias_or_awaits_a_backward_stays(device):
    models = twins(device)
    aliases = [a_weight(each).data for each in models]
    check_step(models, device)
    for each in aliases:
        each.mul_(2)
    check_step(models, device)
    assert held(models[0]) == 11
    for each in models:
        with OFF:
            loss = each(**batch_of(0, "padded", device)[0]).loss
        (loss + each(**batch_of(1, "padded", device)[0]).loss).backward()
    assert_same_gradients(*models, 1e-5)


def test_a_recompute_takes_a_cast_though_the_weights_were_read_since(device):
    models = twins(device)
    for each in models:
        each.gradient_checkpointing_enable({"use_reentrant": False})
        loss = each(**batch_of(0, "padded", device)[0]).loss
        each.state_dict()
        loss.backward()
    assert_same_gradients(*models, 1e-5)


def test_those_that_are_read_at_every_step_stop_travelling(device, casts):
    models = twins(device)
    for _ in range(6):
        check_step(models, device)
        assert torch.equal(*map(a_weight, models))
    assert len(casts) == 8 + 2 and held(models[0]) == 11


@pytest.mark.parametrize("kind", ["llama", "olmo2"])
def test_those_that_are_read_at_every_other_step_are_still_held(kind, device):
    model, _ = twins(device, kind)
    for _ in range(4):
        backward(model, device), backward(model, device), model.state_dict()
    backward(model, device)
    assert held(model) == 14


@pytest.mark.parametrize("recomputes", [False, True])
@pytest.mark.parametrize("recipe", RECIPES)
def test_no_bit_depends_on_how_often_they_are_read(recipe, recomputes, device):
    unread, read, aliased = models = [twins(device, recipe=RECIPES[recipe], **BLOCKS)[0] for _ in range(3)]
    for each in models if recomputes else ():
        each.gradient_checkpointing_enable({"use_reentrant": False})
    kept = aliased.state_dict()
    for seed in range(5):
        want, *others = (backward(each, device, seed) for each in models)
        assert all(torch.equal(each, want) for each in others)
        read.state_dict()
    backward(read, device), backward(unread, device), backward(aliased, device)
    assert kept and list(map(held, models)) == [14, 0, 0]
    for want, *others in zip(*([p.grad for p in each.parameters() if p.requires_grad] for each in models)):
        assert all(torch.equal(each, want) for each in others)
    want, got = ({k: v for k, v in each.state_dict().items() if "fp8_" in k} for each in (unread, read))
    assert all(torch.equal(got[key], want[key]) for key in want)


def test_a_first_forward_in_inference_mode_leaves_a_model_that_trains(device):
    models = twins(device)
    with torch.inference_mode():
        models[0](**batch_of(0, "padded", device)[0])
    check_step(models, device)
    with torch.inference_mode():
        a_weight(models[0]).sum()
    assert not a_weight(models[0]).is_inference()


def test_copies_and_pickles_are_whole():
    model, twin = twins("cpu")
    for duplicate in (copy.deepcopy, through_a_file):
        for _ in range(4):
            backward(model, "cpu")
        assert torch.equal(duplicate(a_weight(model)), a_weight(twin))
        check_step([other := duplicate(model.get_base_model()), twin.get_base_model()], "cpu")
        assert held(other) == 14


def through_a_file(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.slow
@pytest.mark.parametrize("eager_first", [False, True])
def test_a_compiled_model_keeps_its_weights(eager_first):
    torch.compiler.reset()
    model, twin = twins("cpu")
    if eager_first:
        check_step([model, twin], "cpu")
    model.compile(backend="aot_eager")
    check_step([model, twin], "cpu")


def check_wrapper(group, device, wrapper):
    models = twins(device)
    check_step(models, device)
    if wrapper == "ddp":
        wrapped = DistributedDataParallel(models[0], process_group=group)
    else:
        wrapped = fully_shard(models[0], mesh=mesh_of(device, 4)["dp"])
    for seed in range(2):
        for each in models:
            each.zero_grad()
        backward(wrapped, device, seed), backward(models[1], device, seed)
        assert_same_gradients(*models, 1e-5)
    assert held(models[0]) == (14 if wrapper == "ddp" else 0)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_ddp_keeps_them_in_fp8_and_fsdp2_takes_them_back(ranks, wrapper):
    ranks.run(4, check_wrapper, wrapper)


@pytest.mark.gpu
def test_the_device_keeps_a_byte_for_each_weight():
    sizes = {"hidden_size": 1024, "intermediate_size": 4096}
    model = te.prepare(adapted(plain("llama", "cuda", **sizes)))
    with OFF:
        backward(model, "cuda")
    before = torch.cuda.memory_allocated()
    backward(model, "cuda")
    count = sum(each.numel() for each in model.parameters() if type(each) is frozen.Offloaded)
    assert held(model) == 14 and before - torch.cuda.memory_allocated() > 2.8 * count
