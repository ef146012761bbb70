"""Megatron-Core on the alias, beside its own layers in plain PyTorch on one rank.

A step of SGD at a rate of 1 leaves the gradients in a checkpoint, whatever the layout.
"""

import importlib.util
import itertools
import json
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

from tests.helpers import error
from tests.launching import ALIASED, together, torchrun

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        importlib.util.find_spec("megatron") is None, reason="needs megatron-core, as .ci/run installs it"
    ),
]

CASES_A_LAUNCH = 10  # which stays well within its timeout
TP = {"tensor_model_parallel_size": 2, "sequence_parallel": True}
CP, PP = {"context_parallel_size": 2}, {"pipeline_model_parallel_size": 2}
EP = {"expert_model_parallel_size": 2, "expert_tensor_parallel_size": 1, "moe_token_dispatcher_type": "alltoall"}
SPLIT = {"expert_tensor_parallel_size": 2, "moe_token_dispatcher_type": "allgather"}  # gloo gathers equal sizes only
FULL = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
FUSED = {"gradient_accumulation_fusion": True, "reducing": {"overlap_grad_reduce": True}}
ADAM = {"optimizer": "adam", "lr": 1e-3, "adam_eps": 1e-3, "use_distributed_optimizer": True}
SHORT = {"use_precision_aware_optimizer": True, "store_param_remainders": True}
MOE_FUSIONS = {"moe_permute_fusion": True, "moe_router_fusion": True}
SINGLE = {"moe_use_grouped_tensor": True, "moe_single_grouped_weight": True, "moe_single_grouped_bias": True}
MODELS = {
    "gpt": {},
    "llama": {"normalization": "RMSNorm", "add_bias_linear": False, "qk_layernorm": True},
    "window": {"window_size": [7, 0], "tied": True, "softmax_type": "learnable"},
    "experts": {"num_moe_experts": 4, "moe_grouped_gemm": True, "add_bias_linear": False},
    "latent": {"multi_latent_attention": True, "normalization": "RMSNorm", "add_bias_linear": False},
}
MODELS["latent"] |= {"qk_layernorm": True, "rope_type": "rope"}
MODELS["balanced"] = MODELS["experts"] | {"moe_aux_loss_coeff": 0.1}
MODELS["balanced"] |= {"moe_router_score_function": "sigmoid", "moe_router_num_groups": 2, "moe_router_group_topk": 1}
LAYOUTS = {
    "dp": ("gpt", {}),
    "tp": ("gpt", {"tensor_model_parallel_size": 2}),
    "overlap": ("gpt", TP | {"tp_comm_overlap": True}),
    "tp-cp": ("llama", TP | CP | {"apply_rope_fusion": True}),
    "all_gather": ("llama", CP | {"cp_comm_type": "all_gather"}),
    "a2a": ("gpt", CP | {"cp_comm_type": "a2a"}),
    "tp-pp": ("llama", TP | PP | FULL),
    "loss": ("gpt", TP | {"cross_entropy_loss_fusion": True, "cross_entropy_fusion_impl": "te"}),
    "hierarchical": (
        "gpt",
        {"context_parallel_size": 4, "hierarchical_context_parallel_sizes": [2, 2], "cp_comm_type": "a2a+p2p"},
    ),
    "main_grad": ("gpt", TP | FUSED),
    "window-tp": ("window", TP | FUSED),
    "window-pp": ("window", PP),
    "experts-ep": ("experts", EP),
    "experts-tp": ("experts", TP | EP | SPLIT | FUSED),
    "experts-apart": ("experts", TP | EP | {"moe_grouped_gemm": False}),
    "experts-fusions": ("experts", TP | EP | MOE_FUSIONS | FUSED),
    "experts-gathered": ("experts", TP | EP | SPLIT | MOE_FUSIONS),
    "balanced-fusions": ("balanced", EP | MOE_FUSIONS),
    "latent-tp-cp": ("latent", TP | CP),
}
RECIPES = {name: {"fp8": "hybrid", "fp8_recipe": name} for name in ("delayed", "tensorwise", "blockwise")}
RECIPES["tensorwise"] |= {"fp8_recipe_attrs": {"use_power_2_scales": True}, "fp8_param": True}
RESUMED = {
    "fp32": {"optimizer": ADAM},
    "replicated": {"optimizer": ADAM | {"use_distributed_optimizer": False}, "bf16": True},
    "remainders": {"optimizer": ADAM | SHORT, "bf16": True} | RECIPES["blockwise"],
}
BIASED = {"num_moe_experts": 4}  # which Megatron-Core's own linears cannot train
GROUPED = {"biased-grouped": {"moe_grouped_gemm": True} | EP | MOE_FUSIONS}
GROUPED["biased-single"] = GROUPED["biased-grouped"] | FUSED | SINGLE
DELAYED = {"optimizer": ADAM, "bf16": True} | RECIPES["delayed"]


def case(model, **fields):
    return MODELS[model] | {"load": model} | fields


def broken_and_not(name, fields, model="gpt"):
    yield f"{name}-unbroken", case(model, **fields, steps=[0, 3])
    yield f"{name}-broken", case(model, **fields, steps=[0, 2])
    yield f"{name}-resumed", case(model, **fields, steps=[2, 3], load=f"{name}-broken", resume=True)


def cases_of_one_rank():
    for model, fields in MODELS.items():
        yield model, fields | {"steps": [0, 0]}
        yield f"plain-{model}", case(model, local=True)
    yield "biased", BIASED | {"steps": [0, 0]}
    yield "biased-apart", BIASED | {"load": "biased"}
    yield "plain-adam", case("gpt", local=True, optimizer=ADAM, steps=[0, 3])
    yield from broken_and_not("delayed-alone", DELAYED)
    yield from broken_and_not("experts-alone", DELAYED | FUSED, "experts")


def cases_of_four_ranks():
    for name, (model, fields) in LAYOUTS.items():
        yield name, case(model, **fields)
    for name, fields in RECIPES.items():
        yield name, case("gpt", **TP | CP | fields)
        yield f"{name}-recomputed", case("gpt", **TP | CP | fields | FULL)
    yield (
        "selective",
        case(
            "gpt",
            **TP | CP | RECIPES["blockwise"],
            recompute_granularity="selective",
            recompute_modules=["layernorm", "mlp", "core_attn"],
        ),
    )
    for name, fields in (RESUMED | {"delayed": DELAYED}).items():
        yield from broken_and_not(name, TP | fields)
    for name, fields in GROUPED.items():
        yield name, BIASED | {"load": "biased"} | fields
    for grouped in (False, True):
        yield f"experts-fp8-{grouped}", case("experts", **TP | EP | RECIPES["blockwise"], moe_grouped_gemm=grouped)
    for name, fusions in (("unfused", {}), ("fused", MOE_FUSIONS)):
        yield f"experts-fp8-{name}", case("experts", **TP | EP | RECIPES["delayed"] | fusions)
    yield "delayed-wide", case("gpt", **TP | DELAYED | {"fp8": None}, steps=[2, 3], load="delayed-broken", resume=True)
    yield "resharded", case("gpt", **PP, optimizer=ADAM, steps=[2, 3], load="fp32-broken", resume=True)


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def folder(request, tmp_path_factory):
    if request.param == "cuda" and torch.cuda.device_count() < 4:
        pytest.skip("Megatron-Core gives each rank a GPU")
    root, job = tmp_path_factory.mktemp("megatron"), Path(__file__).with_name("megatron_job.py")
    for ranks, cases in ((1, cases_of_one_rank()), (4, cases_of_four_ranks())):
        while some := dict(itertools.islice(cases, CASES_A_LAUNCH)):
            commands = torchrun("a", ranks, *ALIASED, job, root, json.dumps(some))
            status, output = together(commands, request.param, PYTHONWARNINGS="ignore")
            assert status == 0, output
    return root


def tensors_of(path, optimizer=False):
    entries = dcp.FileSystemReader(path).read_metadata().state_dict_metadata
    wanted = {key: each for key, each in entries.items() if hasattr(each, "size") and ("optimizer" in key) == optimizer}
    state = {key: torch.empty(each.size, dtype=each.properties.dtype) for key, each in wanted.items()}
    dcp.load(state, checkpoint_id=path, no_dist=True)
    assert state
    return state


def errors_of(folder, name, reference, start):
    """Of each parameter's change."""
    got, want, before = (tensors_of(folder / each) for each in (name, reference, start))
    assert got.keys() == want.keys()
    return {key: error(got[key] - before[key], want[key] - before[key]) for key in want}


def losses_of(folder, name):
    return json.loads((folder / f"{name}.json").read_text())


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_loss_and_the_gradients_are_one_plain_ranks(folder, name):
    model = LAYOUTS[name][0]
    assert losses_of(folder, name) == pytest.approx(losses_of(folder, f"plain-{model}"), rel=1e-5)
    assert max((errors := errors_of(folder, name, f"plain-{model}", model)).values()) < 1e-4, errors


@pytest.mark.parametrize("name", RECIPES)
def test_each_recipe_runs_in_fp8_and_recomputes_to_the_same_bits(folder, name):
    errors = errors_of(folder, name, "plain-gpt", "gpt")
    assert all(0.02 < each < 0.25 for key, each in errors.items() if key.endswith("linear_fc1.weight")), errors
    assert max(errors.values()) < 0.3 and not any(errors_of(folder, f"{name}-recomputed", name, "gpt").values())


def test_grouped_experts_in_fp8_are_separate_linears_but_for_the_blocks_of_their_weights_gradients(folder):
    """FP8 sends some tokens to other experts, so the plain model is no close reference."""
    errors = errors_of(folder, "experts-fp8-True", "experts-fp8-False", "experts")
    assert all(each < (0.05 if ".experts." in key else 1e-4) for key, each in errors.items()), errors
    assert min(errors_of(folder, "experts-fp8-True", "plain-experts", "experts").values()) > 0.01


@pytest.mark.parametrize("name", GROUPED)
def test_grouped_experts_with_biases_are_separate_linears(folder, name):
    assert max((errors := errors_of(folder, name, "biased-apart", "biased")).values()) < 1e-4, errors


def test_the_fused_permutation_and_router_change_nothing_in_fp8(folder):
    errors = errors_of(folder, "experts-fp8-fused", "experts-fp8-unfused", "experts")
    assert max(errors.values()) < 1e-4, errors


def test_recomputing_parts_of_a_layer_changes_nothing(folder):
    assert max(errors_of(folder, "selective", "blockwise", "gpt").values()) < 1e-5


@pytest.mark.parametrize("name", ["fp32-unbroken", "resharded"])
def test_the_distributed_optimizer_follows_one_rank_through_another_layout(folder, name):
    assert max((errors := errors_of(folder, name, "plain-adam", "gpt")).values()) < 1e-3, errors


@pytest.mark.parametrize("name", [*RESUMED, "delayed-alone", "experts-alone"])
def test_a_run_resumes_bit_for_bit(folder, name):
    for optimizer in (False, True):
        got, want = (tensors_of(folder / f"{name}-{each}", optimizer) for each in ("resumed", "unbroken"))
        assert [key for key in want if not torch.equal(got[key], want[key])] == []
    assert losses_of(folder, f"{name}-resumed") == losses_of(folder, f"{name}-unbroken")[2:]


def test_delayed_scaling_resumes_on_several_ranks_with_the_same_forward(folder):
    """The last gradients' amaxes are one rank's, so the backward rounds otherwise. That costs less than FP8 itself."""
    assert losses_of(folder, "delayed-resumed") == losses_of(folder, "delayed-unbroken")[2:]
    got, wide = (errors_of(folder, f"delayed-{x}", "delayed-unbroken", "delayed-broken") for x in ("resumed", "wide"))
    assert all(got[key] < wide[key] for key in got if ".linear_" in key and key.endswith(".weight")), (got, wide)
