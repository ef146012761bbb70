"""`opcheck` on every registered operation, with the arguments that real layers give it."""

import pytest
import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import distfp8 as te
from distfp8.functional.activation import activated
from distfp8.functional.collectives import SumGradient
from distfp8.functional.norm import Norm
from distfp8.functional.qk_norm import normed_heads
from distfp8.kernels.activation import NAMES
from distfp8.kernels.rope import Angles
from distfp8.module.balancing import set_balancing_loss_scale
from distfp8.module.router import Router
from distfp8.permutation import moe_permute, moe_unpermute
from distfp8.recipe import DelayedScaling, Float8BlockScaling, Float8CurrentScaling
from tests.helpers import opcheck
from tests.quantization.model import step
from userbuffers.workspace import Workspace

RECIPES = {
    "current": Float8CurrentScaling(),
    "delayed": DelayedScaling(amax_history_len=4),
    "block": Float8BlockScaling(),
    "none": None,
}


class Samples(TorchDispatchMode):
    """Keeps one call of each form that our operations are given: the same dtypes, dimensions and flags."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation.namespace == "distfp8":
            form = [
                (leaf.dtype, leaf.dim())
                if torch.is_tensor(leaf)
                else leaf
                if isinstance(leaf, bool | str)
                else type(leaf)
                for leaf in tree_leaves(args)
            ]
            kept = tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), args)
            self.calls.setdefault((operation, *form), (operation, kept))
        return operation(*args, **kwargs or {})

    def compiled(self, layer):
        """Some operations serve compiled graphs alone. The compiler would skip a frame that ran under this mode."""

        def backend(graph, inputs):
            def run(*args):
                with self:
                    return graph(*args)

            return run

        torch._dynamo.reset()
        return torch.compile(layer, backend=backend, fullgraph=True)


def under(recipe):
    """Without a recipe it calibrates, which has an operation of its own."""
    return te.autocast(recipe is not None, calibrating=recipe is None, recipe=recipe or RECIPES["delayed"])


def check(samples, recipe):
    for operation, args in samples:
        with under(recipe):
            opcheck(operation, args)


def local_samples(device, recipe):
    """A generator, so that the layers, to which some arguments are handles, outlive the checks."""
    x, angles = torch.randn(6, 2, 32, device=device), te.RotaryPositionEmbedding(16)(6).to(device)
    layer = te.TransformerLayer(32, 48, 2, activation="swiglu", fuse_qkv_params=True, device=device)
    capped, heads = te.DotProductAttention(2, 16, softcap=2.0), (6, 2, 2, 16)
    hidden = (torch.arange(6, device=device) == 2).expand(2, 1, 6, 6)
    norms, rotation = [Norm(torch.ones(16, device=device, requires_grad=True)) for _ in "qk"], Angles(angles, None)
    with te.quantized_model_init(recipe is not None, recipe=recipe):
        stored = te.Linear(32, 16, device=device)
    experts = te.Experts(3, 32, 16, bias=True, device=device)
    set_balancing_loss_scale(router := Router(3, 32, 2, balancing_loss=0.1, expert_bias_rate=0.1, device=device), 1)
    grouped, mask = te.GroupedLinear(3, 32, 16, device=device), x.flatten(0, 1)[:, :3] > 0

    def permuted(x):
        rows, row_map = moe_permute(x.flatten(0, 1), mask)
        return moe_unpermute(grouped(rows, mask.sum(0)), row_map, x.flatten(0, 1)[:, :3])

    with Samples() as samples:
        step(grouped, x, recipe, call=permuted)
        step(layer, x, recipe, call=lambda x: layer(x, rotary_pos_emb=angles))
        step(capped, x, recipe, call=lambda x: capped(*[te.apply_rotary_pos_emb(x.view(heads), angles)] * 3))
        step(capped, x, recipe, call=lambda x: capped(*[x.view(heads)] * 3, attention_mask=hidden))
        step(capped, x, recipe, call=lambda x: capped(*[x.view(heads)] * 3, attention_mask=hidden[:, :, :1]))
        step(te.LayerNormMLP(32, 48, checkpoint=True, device=device), x, recipe)
        step(stored, x, recipe)
        step(experts, x, recipe, call=lambda x: experts(x, *router(x)))
        step(capped, x, recipe, call=lambda x: activated(x, NAMES["swiglu"]))
        step(te.LayerNorm(32, device=device), x, recipe)
        step(capped, x, recipe, call=lambda x: sum(normed_heads(x.view(2, 4, 3, 16), (1, 1, 1), 1, norms, rotation)))
    linear = te.Linear(32, 16, device=device)
    with under(recipe):
        samples.compiled(linear)(x, is_first_microbatch=True)
    yield from samples.calls.values()


def parallel_samples(group, device, recipe):
    common = {"tp_group": group, "sequence_parallel": True, "device": device}
    ids = torch.arange(8, device=device).view(4, 2)
    embedding = te.VocabParallelEmbedding(16, 32, **common)
    mlp = te.LayerNormMLP(32, 32, set_parallel_mode=True, **common)
    normed = {"return_layernorm_output": True, "return_layernorm_output_gathered": True}
    head = te.LayerNormLinear(32, 16, parallel_mode="column", **normed, **common)
    column, row = (te.Linear(32, 32, parallel_mode=mode, tp_group=group, device=device) for mode in ("column", "row"))
    gain = torch.ones(32, device=device, requires_grad=True)
    with Samples() as samples:
        with te.autocast(recipe is not None, recipe=recipe):
            x = embedding(ids) * SumGradient.apply(gain, Workspace.of(group).handle)
            logits, gathered = head(mlp(row(column(x))))
        (te.parallel_cross_entropy(logits, ids, dist_process_group=group).sum() + gathered.sum()).backward()
    count = te.global_token_count(ids, DeviceMesh.from_group(group, device, mesh_dim_names=("dp",)))
    share = torch.compile(lambda x: x.sum() / count, backend="eager", fullgraph=True)(logits.detach().requires_grad_())
    with samples:
        share.backward()
    yield from samples.calls.values()


def sampled_names(group, device):
    samples = [*parallel_samples(group, device, RECIPES["current"])]
    samples += [sample for name in ("current", "none") for sample in local_samples(device, RECIPES[name])]
    return {operation.name() for operation, _ in samples}


def test_every_operation_has_a_sample(ranks):
    registered = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("distfp8::")}
    assert ranks.run(2, sampled_names)[0] == registered, "make a layer above call the new operation"


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
def test_local_operations_pass_opcheck(device, recipe):
    check(local_samples(device, recipe), recipe)


def check_parallel_samples(group, device, recipe):
    check(parallel_samples(group, device, recipe), recipe)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
def test_parallel_operations_pass_opcheck(ranks, recipe):
    ranks.run(2, check_parallel_samples, recipe)
