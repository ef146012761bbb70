import copy
import io
import itertools
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

import distfp8 as te
from distfp8._torch import local
from distfp8.kernels import adam
from distfp8.optimizers import FusedAdam
from tests.helpers import error

BF16 = torch.bfloat16
SHORT = {"exp_avg_dtype": BF16, "exp_avg_sq_dtype": BF16}
MASTER, REMAINDERS = {"master_weights": True}, {"master_weights": True, "store_param_remainders": True}
FORMS = {"stochastic": {}, "short moments": SHORT, "master": MASTER, "remainders": REMAINDERS | SHORT}


def weights(device, dtype=torch.float32):
    """All are BF16's values. One is transposed, one a number and one empty."""
    generator = torch.Generator().manual_seed(0)
    made = [torch.randn(shape, generator=generator).to(BF16) for shape in ((37, 20), (5,), (9, 4), (), (0, 3))]
    made[2] = made[2].t()
    return [nn.Parameter(each.to(device, dtype)) for each in made]


def run(optimizer, steps, first=0):
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    for step in range(first, first + steps):
        generator = torch.Generator().manual_seed(step)
        for each in parameters:
            each.grad = torch.randn(each.shape, generator=generator).to(BF16).to(each)
        optimizer.step()
    return torch.cat([each.detach().flatten() for each in parameters])


def exact(optimizer):
    pairs = optimizer.state.items()
    return torch.cat([adam.exact(each.detach(), state.get("master_param")).flatten() for each, state in pairs])


def through_a_file(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("decoupled", [True, False])
@pytest.mark.parametrize("capturable", [False, True])
def test_it_steps_as_torchs_does(dtype, decoupled, capturable, device):
    def groups():
        made = weights(device, dtype)
        return [{"params": made[:2]}, {"params": made[2:], "lr": 0.125, "betas": (0.5, 0.9), "weight_decay": 0.0}]

    ours = FusedAdam(groups(), 0.03, weight_decay=0.1, adam_w_mode=decoupled, capturable=capturable)
    theirs = torch.optim.Adam(groups(), 0.03, weight_decay=0.1, decoupled_weight_decay=decoupled)
    schedules = [torch.optim.lr_scheduler.ExponentialLR(each, 0.5) for each in (ours, theirs)]
    for first in (0, 3):
        assert error(run(ours, 3, first), run(theirs, 3, first)) < 1e-6
        for each in schedules:
            each.step()


def test_without_bias_correction_the_first_step_is_the_raw_moments(device):
    weight = nn.Parameter(torch.zeros(3, device=device))
    weight.grad = torch.full_like(weight, 2.0)
    FusedAdam([weight], 1.0, (0.75, 0.75), bias_correction=False).step()
    torch.testing.assert_close(weight.detach(), torch.full_like(weight, -0.5))


@pytest.mark.parametrize(("dtype", "options"), [(BF16, MASTER), (BF16, REMAINDERS), (torch.float16, {})])
def test_master_weights_follow_fp32_in_pieces_too(dtype, options, device, monkeypatch):
    monkeypatch.setattr(adam, "_PIECE", 64)
    ours, theirs = FusedAdam(weights(device, dtype), **options), torch.optim.AdamW(weights(device), weight_decay=0)
    got, want = run(ours, 20), run(theirs, 20)
    assert error(exact(ours), want) < 1e-6
    assert ((got - want).abs() <= 0.501 * torch.finfo(dtype).eps * want.abs() + 1e-6).all()


@pytest.mark.parametrize("form", FORMS)
def test_updates_far_below_a_weights_spacing_add_up(form, device):
    weight = nn.Parameter(torch.full((4096,), 1.5, dtype=BF16, device=device))
    optimizer, spacing = FusedAdam([weight], 2e-5, **FORMS[form]), 2**-7
    for _ in range(300):
        weight.grad = torch.ones_like(weight)
        optimizer.step()
    moved = 1.5 - exact(optimizer)
    assert moved.mean().item() == pytest.approx(300 * 2e-5, rel=0.02) and (moved - 300 * 2e-5).abs().max() < 3 * spacing


def test_short_moments_decay_and_have_no_bias(device):
    """To nearest, BF16 would lose each step's 0.1% of decay."""
    found = []
    for options in ({}, SHORT):
        torch.manual_seed(0)
        optimizer = FusedAdam([weight := nn.Parameter(torch.zeros(4096, device=device))], **options)
        for step in range(700):
            weight.grad = torch.randn_like(weight) * (10 if step < 20 else 1)
            optimizer.step()
        found.append((weight.detach(), optimizer.state[weight]["exp_avg_sq"]))
    (want, second), (got, short) = found
    assert short.dtype == BF16 and error(got, want) < 0.02
    assert (short / second).mean().item() == pytest.approx(1, abs=0.005)


@pytest.mark.parametrize("form", FORMS)
def test_rounding_draws_from_no_generator_and_ignores_the_neighbours(form, device):
    before, (alone, _), (own, other) = torch.get_rng_state(), weights(device, BF16)[:2], weights(device, BF16)[:2]
    for parameters in ([alone], [other, own]):
        optimizer = FusedAdam(parameters, **FORMS[form])
        for _ in range(5):
            for each in parameters:
                each.grad = each.detach().sin()
            optimizer.step()
    assert torch.equal(alone, own) and torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize("form", FORMS)
def test_a_weight_that_is_changed_from_outside_stays_changed(form, device):
    optimizer = FusedAdam(parameters := weights(device, BF16), **FORMS[form])
    run(optimizer, 3)
    wanted = torch.tensor([0.0, -0.0, 7.0, torch.inf], device=device).repeat(185).view(37, 20)
    parameters[0].data.copy_(wanted)
    optimizer.param_groups[0]["lr"] = 0.0
    run(optimizer, 1)
    assert torch.equal(parameters[0].float(), wanted)


@pytest.mark.parametrize("form", FORMS)
def test_nan_shows_in_the_weight(form, device):
    weight = nn.Parameter(torch.ones(64, dtype=BF16, device=device))
    weight.grad = torch.full((64,), 0x7FFF, dtype=torch.int16, device=device).view(BF16)
    FusedAdam([weight], **FORMS[form]).step()
    assert weight.isnan().all()


@pytest.mark.parametrize("form", FORMS)
def test_a_resumed_run_and_a_copy_have_the_same_bits(form, device):
    optimizer = FusedAdam(parameters := weights(device, BF16), 0.01, **FORMS[form])
    run(optimizer, 3)
    resumed, twin = FusedAdam(copy.deepcopy(parameters), **FORMS[form]), copy.deepcopy(optimizer)
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    want = run(optimizer, 3, 3)
    for each in (resumed, twin):
        assert torch.equal(run(each, 3, 3), want) and torch.equal(exact(each), exact(optimizer))


@pytest.mark.parametrize(("saving", "loading"), [(MASTER, REMAINDERS), (REMAINDERS, MASTER)])
def test_a_master_loads_in_its_other_form(saving, loading, device):
    optimizer = FusedAdam(parameters := weights(device, BF16), **saving)
    run(optimizer, 3)
    resumed = FusedAdam(copy.deepcopy(parameters), **loading)
    resumed.load_state_dict(optimizer.state_dict())
    assert error(exact(resumed), exact(optimizer)) < 1e-7


@pytest.mark.parametrize("steps_by_group", [False, True])
def test_adamws_state_loads_and_so_does_one_that_counts_steps_by_group(steps_by_group, device):
    theirs = torch.optim.AdamW(parameters := weights(device), 0.01)
    run(theirs, 3)
    ours, state = FusedAdam(copy.deepcopy(parameters)), through_a_file(theirs.state_dict())
    for each in state["state"].values() if steps_by_group else ():
        state["param_groups"][0]["step"] = int(each.pop("step"))
    ours.load_state_dict(state)
    assert error(run(ours, 3, 3), run(theirs, 3, 3)) < 1e-6


def test_the_stored_sample_continues(device):
    """It is of three steps with remainders, and holds the weights under "weights"."""
    stored = torch.load(Path(__file__).parent / "data" / "fused_adam.pt", weights_only=True)
    ours = FusedAdam([nn.Parameter(each.to(device)) for each in stored["weights"]], **REMAINDERS)
    ours.load_state_dict(stored["optimizer"])
    run(ours, 3, 3)
    assert error(exact(ours), run(torch.optim.AdamW(weights(device), 0.01, weight_decay=0), 6)) < 1e-6


def test_decoupled_gradients_keep_their_precision(device):
    ours = FusedAdam(parameters := weights(device, BF16)[:2], use_decoupled_grad=True, **MASTER)
    for each in parameters:
        each.decoupled_grad = torch.full(each.shape, 1 + 2**-12, device=device)
    ours.step()
    assert ours.state[parameters[0]]["exp_avg"][0, 0].item() == pytest.approx(0.1 * (1 + 2**-12), rel=1e-6)
    ours.zero_grad(set_to_none=False)
    assert not parameters[0].decoupled_grad.any()
    ours.zero_grad()
    assert parameters[0].decoupled_grad is None


@pytest.mark.parametrize("dtype", [torch.float32, BF16])
@pytest.mark.parametrize("max_norm", [0.5, 1e9])
def test_clipping_in_the_step_is_clipping_before_it(dtype, max_norm, device):
    models = nn.ParameterList(weights(device, dtype)), nn.ParameterList(weights(device))
    ours, theirs = FusedAdam(list(models[0])[1:], **MASTER), torch.optim.AdamW(list(models[1])[1:], weight_decay=0)
    for clips in (True, False):
        for model in models:
            for each in model:
                each.grad = torch.full_like(each, 3.0)
        if clips:
            want = nn.utils.clip_grad_norm_(models[1].parameters(), max_norm)
            assert ours.clip_grad_norm_(models[0], max_norm).item() == pytest.approx(want.item(), rel=1e-5)
        ours.step(), theirs.step()
        assert error(*(each.state[model[1]]["exp_avg"] for each, model in zip((ours, theirs), models))) < 1e-5
        assert error(models[0][0].grad, models[1][0].grad) < torch.finfo(dtype).eps * 4  # another optimizer's


def test_a_grad_scaler_unscales_and_skips(device):
    optimizer, scaler = FusedAdam(parameters := weights(device)[:1]), torch.amp.GradScaler(device)
    for factor in (torch.inf, 1.0):
        optimizer.zero_grad()
        scaler.scale(parameters[0].sum() * factor).backward()
        scaler.step(optimizer), scaler.update()
    state = optimizer.state[parameters[0]]
    assert state["step"] == 1 and state["exp_avg"].mean().item() == pytest.approx(0.1)


def test_a_gradient_that_lies_in_main_grad_is_not_passed_over(device):
    layer = te.Linear(16, 16, bias=False, fuse_wgrad_accumulation=True, device=device)
    layer.weight.main_grad = torch.zeros_like(layer.weight)
    layer(torch.ones(16, 16, device=device)).sum().backward()
    with pytest.raises(RuntimeError, match="FusedAdam reads only grad"):
        FusedAdam(layer.parameters()).step()
    before, layer.weight.decoupled_grad = layer.weight.detach().clone(), layer.weight.main_grad
    FusedAdam(layer.parameters(), use_decoupled_grad=True).step()
    assert (layer.weight < before).all()


def test_mistakes_are_named_and_change_nothing():
    for options, words in (
        ({"amsgrad": True}, "no amsgrad=True"),
        ({"exp_avg_dtype": torch.uint8}, "exp_avg_dtype"),
        ({"lr": -1.0}, "lr=-1.0"),
        ({"betas": (0.9, 1.0)}, "betas="),
    ):
        with pytest.raises(ValueError, match=words):
            FusedAdam(weights("cpu"), **options)
    optimizer, other = FusedAdam(parameters := weights("cpu")), torch.optim.SGD(weights("cpu"), momentum=0.9)
    before = run(optimizer, 1)
    run(other, 1)
    with pytest.raises(ValueError, match="is not Adam's"):
        optimizer.load_state_dict(other.state_dict())
    with pytest.raises(ValueError, match="parameters are not in the Linear"):
        optimizer.clip_grad_norm_(nn.Linear(2, 2), 1.0)
    parameters[1].grad = parameters[1].grad.to_sparse()
    with pytest.raises(ValueError, match="dense, real gradients"):
        optimizer.step()
    assert torch.equal(run(optimizer, 0), before) and optimizer.state[parameters[0]]["step"] == 1


@pytest.mark.gpu
@pytest.mark.parametrize("form", FORMS)
def test_a_captured_step_follows_the_rate(form):
    eager, graphed = (FusedAdam(weights("cuda", BF16), capturable=True, **FORMS[form]) for _ in range(2))
    run(eager, 1), run(graphed, 1)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        graphed.step()
    for rate in (0.1, 0.01):
        for each in (eager, graphed):
            each.param_groups[0]["lr"].fill_(rate)
        eager.step(), graph.replay()
    assert torch.equal(exact(eager), exact(graphed))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, BF16, torch.float16])
@pytest.mark.parametrize("form", FORMS)
def test_the_kernel_matches_its_reference(dtype, form):
    """On more tensors than a launch takes, some of several chunks, and some that are not aligned."""
    sizes, found = [1, 7, 8, 16384, 16385, 70001, *range(100, 170)], []
    for device in ("cpu", "cuda"):
        whole = torch.randn(sum(sizes), generator=torch.Generator().manual_seed(0)).to(device, dtype)
        parameters = [nn.Parameter(each.clone() if i % 2 else each) for i, each in enumerate(whole.split(sizes))]
        optimizer = FusedAdam(parameters, 0.01, weight_decay=0.1, **FORMS[form])
        run(optimizer, 3)
        moments = [[state[name].flatten() for state in optimizer.state.values()] for name in ("exp_avg", "exp_avg_sq")]
        found.append([each.cpu().float() for each in (exact(optimizer), *map(torch.cat, moments))])
    for want, got in zip(*found):
        differs = ~torch.isclose(got, want, 1e-5, 1e-6)  # where a last bit of FP32 has tipped a rounding
        assert differs.float().mean() < 2e-3 and error(got, want) < 3e-4


def split_job(device, tp, options):
    """A tensor-parallel MLP under FSDP2, whose shards are uneven."""
    mesh = DeviceMesh(device, torch.arange(dist.get_world_size()).view(-1, tp), mesh_dim_names=("dp", "tp"))
    torch.manual_seed(0)
    split = {"tp_group": mesh.get_group("tp"), "set_parallel_mode": True} if tp > 1 else {}
    model = te.LayerNormMLP(18, 32, params_dtype=BF16, device=device, **split)
    fully_shard(model, mesh=mesh["dp"])
    return model, FusedAdam(model.parameters(), 0.01, **options), mesh


def split_step(model, optimizer, mesh, seed):
    x = torch.randn(8, 18, generator=torch.Generator().manual_seed(seed)).to(mesh.device_type, BF16)
    model(x).float().square().sum().backward()
    te.sync_gradients(model, mesh)
    norm = optimizer.clip_grad_norm_(model, 0.01, mesh)
    optimizer.step(), optimizer.zero_grad()
    return norm.item()


def check_resharding(group, device, form, folder):
    jobs = [split_job(device, tp, FORMS[form]) for tp in (2, 1, 2)]
    split_step(*jobs[0], 0)
    for saving, loading in itertools.pairwise(jobs):
        te.save_sharded_checkpoint(folder, *saving[:2])
        te.load_sharded_checkpoint(folder, *loading[:2])
    first, other, last = (split_step(*job, 1) for job in jobs)
    assert first == last and other == pytest.approx(first, rel=0.02)
    for ours, theirs in zip(jobs[0][0].parameters(), jobs[2][0].parameters()):
        assert torch.equal(ours.to_local(), theirs.to_local())
        for name, value in jobs[0][1].state[ours].items():
            assert torch.equal(local(value), local(jobs[2][1].state[theirs][name]))


@pytest.mark.sampled(1)
@pytest.mark.parametrize("form", FORMS)
def test_its_state_passes_through_another_layout_unchanged(ranks, form, tmp_path):
    ranks.run(4, check_resharding, form, tmp_path / "saved")
