"""What we rely on in PyTorch's private API, and that only each package's `_torch.py` uses it."""

import ast
import re
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from distfp8 import _torch as ours
from tests.helpers import error
from userbuffers import _torch as theirs

ROOT = Path(__file__).parent.parent
PACKAGES = ("distfp8", "userbuffers")
GATES = [ROOT / package / "_torch.py" for package in PACKAGES]
SOURCES = sorted(path for package in PACKAGES for path in (ROOT / package).rglob("*.py") if path not in GATES)

ALLOWED = {
    # What nn.Module gives its subclasses
    *("_parameters", "_buffers", "_modules", "_apply", "_load_from_state_dict", "_save_to_state_dict"),
    # Python's, nvshmem4py's and transformers'
    *("_replace", "_asdict", "_fields", "_make", "_getframe", "_data"),
    *("_attn_implementation", "_supports_attention_backend", "_is_stateful", "_no_split_modules"),
    *("_move_model_to_device", "_save_optimizer_and_scheduler", "_load_optimizer_and_scheduler"),
    *("_gradient_checkpointing_func", "_can_checkpoint_with_cache", "_apply_gate", "_apply_post_expert_norm"),
}
# They have no underscore, but belong to private classes or serve DDP itself.
INTERNAL = {
    *("fsdp_params", "mesh_info", "post_forward_mesh_info", "gradient_divide_factor", "sharded_param"),
    *("reset_sharded_param", "unsharded_accumulated_grad", "offload_to_cpu", "reducer", "require_forward_param_sync"),
}


def is_private(name):
    return re.fullmatch(r"_[A-Za-z]\w*", name) is not None


def words_in(tree):
    """The attributes that it reads, and the names in its strings."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            yield node.attr
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield from node.value.split(".")


def members_defined_in(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(getattr(node, "ctx", None), ast.Store) and isinstance(node, ast.Name):
            yield node.id
        elif isinstance(getattr(node, "ctx", None), ast.Store) and isinstance(node, ast.Attribute):
            yield from [node.attr] if root_of(node) in ("self", "cls") else []


def root_of(node):
    while isinstance(node, ast.Attribute):
        node = node.value
    return getattr(node, "id", None)


def torch_imports(tree):
    """Each one's line, the name that it binds, and its full name."""
    for node in ast.walk(tree):
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            path = [*filter(None, (getattr(node, "module", None) or "").split(".")), *alias.name.split(".")]
            if path[0] == "torch":
                yield node.lineno, alias.asname or alias.name.partition(".")[0], path


@pytest.fixture(scope="module")
def private_uses():
    """An object's type does not show, so a private member is torch's if `_torch.py` uses it or we define none such."""
    own = {name for path in SOURCES for name in members_defined_in(ast.parse(path.read_text()))}
    known = {word for path in GATES for word in words_in(ast.parse(path.read_text())) if is_private(word)}
    known = (known | INTERNAL) - ALLOWED

    def is_foreign(name):
        return name in known or (is_private(name) and name not in own | ALLOWED and not name.startswith("_distfp8"))

    def find(source):
        tree = ast.parse(source)
        imports = list(torch_imports(tree))
        bound = {name for _, name, _ in imports}
        found = {(line, part) for line, _, path in imports for part in path if is_private(part)}
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute):
                of_torch = root_of(node) in bound and is_private(node.attr)
                of_self = getattr(node.value, "id", None) == "self" and node.attr in own
                if of_torch or (is_foreign(node.attr) and not of_self):
                    found.add((node.lineno, node.attr))
            elif isinstance(node, ast.Call) and root_of(node.func) in ("getattr", "hasattr", "setattr", "attrgetter"):
                names = [each.value for each in node.args[:2] if isinstance(getattr(each, "value", None), str)]
                found |= {(node.lineno, name) for name in names if any(map(is_foreign, name.split(".")))}
        return sorted(found)

    return find


def test_no_other_file_uses_private_api(private_uses):
    found = {str(path.relative_to(ROOT)): private_uses(path.read_text()) for path in SOURCES}
    assert {name: uses for name, uses in found.items() if uses} == {}


def test_the_check_finds_each_kind_of_use(private_uses):
    for source in (
        "import torch\ntorch._anything()",
        "import torch.distributed as dist\ndist.distributed_c10d._world",
        "from torch.utils._pytree import tree_map",
        "from torch.utils import _pytree",
        "import torch._dynamo",
        "aten._an_operation.default",
        "tensor._version",
        "self._options._timeout",
        "getattr(tensor, '_local_tensor', None)",
        "record.sharded_param",
    ):
        assert private_uses(source), source
    assert not private_uses("import torch\ntorch.__version__, layer._parameters, layer._tp, self._timeout")


@pytest.mark.slow
def test_pipelining_is_imported_only_when_used():
    program = "import sys, distfp8; assert 'torch.distributed.pipelining' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True, cwd=ROOT)


def leaf(*shape):
    return torch.ones(shape or (2,), requires_grad=True)


def test_the_compiler_skips_what_is_disabled():
    compiling = ours.disable_dynamo(lambda: torch.compiler.is_dynamo_compiling())
    assert torch.compile(lambda x: x + compiling(), backend="eager")(torch.zeros(())) == 0


def test_a_compiled_checkpoint_can_have_a_side_effect_and_a_constant_float():
    notes = {}

    def note(value):
        notes["factor"] = value

    def inner(x, factor):
        ours.even_in_a_checkpoint(note, ours.guard_scalar(factor))
        return (x * factor).view(1, 2)

    run = torch.compile(lambda *args: checkpoint(inner, *args, use_reentrant=False), backend="eager", fullgraph=True)
    for factor in (2.0, 3.0):
        assert run(leaf(), factor).tolist() == [[factor] * 2] and notes == {"factor": factor}


def test_autocast_is_seen_and_can_be_left():
    x = torch.ones(2, 2)
    assert not ours.any_autocast_enabled()
    with torch.autocast("cpu"):
        assert ours.any_autocast_enabled()
        with ours.autocast_disabled():
            assert (x @ x).dtype == torch.float32


@pytest.mark.parametrize("hidden", [ours.dispatch_modes_disabled, ours.dispatch_disabled])
def test_dispatch_modes_are_counted_and_can_be_left(hidden):
    x = torch.ones(2, 2)
    assert ours.dispatch_modes() == 0
    with FlopCounterMode(display=False) as counter:
        assert ours.dispatch_modes() == 1
        with hidden():
            x @ x
    assert counter.get_total_flops() == 0


def test_views_and_changes_are_recorded_unless_hidden():
    x = torch.ones(4)
    assert ours.base_of(x.view(2, 2)) is x and ours.base_of(x) is None
    with ours.below_views():
        assert ours.base_of(x.view(2, 2)) is None
    assert ours.version_of(x) == 0 and ours.version_of(x.add_(1)) == 1


def test_the_running_backward_is_known():
    x, other, seen = leaf(), leaf() * 2, []
    number = ours.sequence_number()
    y = x * 2

    def look(_):
        assert ours.graph_task_id() >= 0 and ours.current_node() is y.grad_fn and not ours.will_execute(other.grad_fn)
        seen.append(ours.is_checkpoint_valid())

    y.register_hook(look)
    y.sum().backward(retain_graph=True)
    torch.autograd.grad(y.sum(), x)
    assert seen == [True, False] and ours.graph_task_id() == -1 and ours.current_node() is None
    assert ours.node_number(y.grad_fn) == number and list(ours.incoming_gradients(y.grad_fn)[0].shape) == [2]


def test_a_function_applied_directly_has_its_backward_and_no_forward_mode():
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            assert not ours.forward_ad_enabled()
            return x * 2

        @staticmethod
        def backward(ctx, dy):
            return dy * 3

    ours.apply_directly(Double)(x := leaf()).sum().backward()
    assert x.grad.tolist() == [3, 3] and ours.forward_ad_enabled()


def test_the_innermost_hooks_on_saved_tensors_are_found():
    hooks = (lambda x: x), (lambda x: x)
    with torch.autograd.graph.save_on_cpu(), torch.autograd.graph.saved_tensors_hooks(*hooks):
        assert tuple(ours.saved_tensor_hooks()) == hooks
    assert ours.saved_tensor_hooks() is None


def test_transforms_are_seen():
    level = torch.compile(lambda x: x + ours.forward_ad_level(), backend="eager", fullgraph=True)
    assert level(torch.zeros(())) == ours.forward_ad_level() == -1 and not ours.transforms_active()
    with forward_ad.dual_level():
        assert level(torch.zeros(())) == ours.forward_ad_level() == 0
    assert torch.func.vmap(lambda x: x * ours.transforms_active())(torch.ones(1)) == 1
    seen, y = [], (x := leaf()) * 2
    y.register_hook(lambda gradient: seen.append(ours.is_batched_gradient(gradient)))
    torch.autograd.grad(y, x, torch.eye(2), is_grads_batched=True)
    assert seen == [True] and not ours.is_batched_gradient(x)


def test_a_hook_runs_once_after_the_contents_are_swapped():
    x, seen = leaf(), []
    before, hook = ours.contents_id(x), seen.append
    ours.ensure_hook(x, hook)
    torch.utils.swap_tensors(x, leaf())
    ours.ensure_hook(x, hook)
    x.sum().backward()
    assert len(seen) == 1 and ours.contents_id(x) != before


def test_a_wrapper_subclass_gets_the_dispatchers_calls():
    class Hollow(torch.Tensor):
        __torch_function__ = ours.disabled_torch_function

        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            return torch.tensor(func is torch.ops.aten.neg.default)

    class Plain(torch.Tensor): ...

    result = -ours.make_wrapper_subclass(Hollow, (2,), dtype=torch.float32)
    assert type(result) is torch.Tensor and result
    with ours.subclass_functions_disabled():
        assert type(-result.float().as_subclass(Plain)) is torch.Tensor


def test_an_operation_says_whether_it_changes_its_arguments():
    assert ours.is_mutating(torch.ops.aten.add_.Tensor) and not ours.is_mutating(torch.ops.aten.add.Tensor)


def test_new_values_are_nested_like_the_old():
    like = torch.nested.nested_tensor([torch.ones(1, 2), torch.ones(3, 2)], layout=torch.jagged)
    made = ours.jagged_like(torch.zeros(4, 2), like)
    assert made.shape == like.shape and (made._maybe_min_seqlen, made._maybe_max_seqlen) == (1, 3)


def test_operations_on_lists_and_assertions():
    parts = [torch.zeros(1), torch.zeros(4)]
    ours.foreach_copy_(parts, [torch.ones(1), torch.ones(4)])
    ours.foreach_add_(parts, 1)
    ours.foreach_mul_(parts, torch.tensor(1.5))
    assert torch.stack(ours.foreach_norm(parts, 2, dtype=torch.float64)).tolist() == [3, 6]
    with pytest.raises(RuntimeError, match="the reason"):
        ours.assert_async(torch.tensor(False), "the reason")


@pytest.mark.parametrize(("kernel", "moved"), [(ours.fused_adam_, 0.0), (ours.fused_adamw_, -0.5)])
def test_fused_adam_divides_the_gradient_and_corrects_nothing_at_an_infinite_step(kernel, moved, device):
    weight, gradient, first, second, step = ([torch.tensor(x, device=device)] for x in (1.0, 4.0, 0.0, 0.0, torch.inf))
    numbers = {"lr": 1.0, "beta1": 0.5, "beta2": 0.75, "weight_decay": 0.5, "eps": 0.0}
    divisor = torch.tensor(2.0, device=device)
    kernel(weight, gradient, first, second, [], step, **numbers, amsgrad=False, maximize=False, grad_scale=divisor)
    assert weight[0].item() == pytest.approx(moved, abs=1e-6) and first[0].item() == 1.25 + moved / 2


def test_aliases_and_saved_tensors_share_a_tensors_memory():
    weight = nn.Parameter(torch.ones(2, 2), requires_grad=False)
    for share in (lambda: weight.data, lambda: weight[0], lambda: torch.ones(2, 2, requires_grad=True) * weight):
        other = share()
        assert not ours.owns_its_memory(weight)
        del other
        assert ours.owns_its_memory(weight)


def test_determinism_can_be_switched():
    try:
        ours.set_deterministic(True, warn_only=False)
        assert torch.are_deterministic_algorithms_enabled()
    finally:
        ours.set_deterministic(False, warn_only=False)


def test_an_fp8_product_is_scaled(device):
    a, scale = torch.ones(16, 16, device=device).to(torch.float8_e4m3fn), torch.tensor(2.0, device=device)
    assert (ours.scaled_mm(a, a.t(), scale, scale, out_dtype=torch.float32) == 64).all()


@pytest.mark.gpu
def test_attention_kernels_give_the_output_and_its_log_sum():
    q = torch.randn(1, 2, 128, 64, dtype=torch.bfloat16, device="cuda")
    want, sums = F.scaled_dot_product_attention(q, q, q), (q.float() @ q.float().mT / 8).logsumexp(-1)
    out, lse, *_ = ours.cudnn_forward(q, q, q, None, True)
    assert error(out, want) < 0.01 and error(lse.view_as(sums), sums) < 0.01
    out, lse, *_ = ours.flash_forward(*[q.transpose(1, 2)] * 3, None, None, 128, 128, 0.0, False, False)
    assert error(out.transpose(1, 2), want) < 0.01 and error(lse, sums) < 0.01


def test_attention_backwards_begin_with_the_gradient_and_the_operands():
    for backward in (ours.flash_backward, ours.cudnn_backward):
        names = [argument.name for argument in backward._schema.arguments]
        assert names[:6] == ["grad_out", "query", "key", "value", "out", "logsumexp"]


def test_containers_are_taken_apart_and_rebuilt():
    tree = {"a": [1, "b"]}
    for module in (ours, theirs):
        leaves, structure = module.tree_flatten(tree)
        assert leaves == [1, "b"] and module.tree_unflatten(leaves, structure) == tree
    assert [ours.path_text(path) for path, _ in ours.tree_flatten_with_path(tree)[0]] == ["['a'][0]", "['a'][1]"]
    assert ours.tree_map_only(int, float, tree) == {"a": [1.0, "b"]} and ours.tree_any_only(str, bool, tree)


def test_wrappers_and_base_classes_have_these_names():
    from torch.distributed.fsdp._common_utils import FSDP_WRAPPED_MODULE

    module = nn.Identity()
    assert dict(torch.compile(module).named_children()) == {ours.COMPILED_CHILD: module}
    assert dict(checkpoint_wrapper(module).named_children()) == {ours.CHECKPOINTED_CHILD: module}
    assert ours.FSDP1_CHILD == FSDP_WRAPPED_MODULE
    assert issubclass(nn.ConvTranspose3d, ours.Convolution) and issubclass(nn.AlphaDropout, ours.Dropout)


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_any_hook_touches_a_module(kind, monkeypatch):
    monkeypatch.setattr(nn.modules.module, "_global_is_full_backward_hook", None)  # which a removal leaves set
    module = nn.Identity()
    with getattr(module, f"register_{kind}_hook")(print):
        assert any(ours.hooks_of(module)) and not ours.untouched(module, nn.Identity)
    with getattr(nn.modules.module, f"register_module_{kind}_hook")(print):
        assert ours.any_global_hooks() and not ours.untouched(module, nn.Identity)
    assert ours.untouched(module, nn.Identity) and not any(ours.hooks_of(module)) and not ours.any_global_hooks()
    module.compile()
    assert not ours.untouched(module, nn.Identity)


def test_a_module_keeps_its_name_and_a_replica_is_known():
    ours.keep_name(module := nn.Identity())
    module.__class__ = nn.ReLU
    assert module._get_name() == "Identity"
    assert ours.own_class(module) is nn.ReLU and ours.class_name(module) == "ReLU"
    assert ours.is_replica(module._replicate_for_data_parallel()) and not ours.is_replica(module)


def test_state_dicts_have_hooks_metadata_and_buffers_that_are_left_out():
    module = nn.BatchNorm1d(2)
    module.register_buffer("scratch", torch.ones(1), persistent=False)
    ours.register_load_hook(module, lambda state, prefix, *_: state.pop(prefix + "extra") and None)
    state = module.state_dict()
    copied = ours.with_metadata(type(state)(state, extra=1), state)
    module.load_state_dict(copied)
    assert ours.metadata_of(copied)[""]["version"] == 2 and ours.metadata_of({}) == {}
    assert ours.unsaved_buffers(module) == {"scratch"}


def test_an_optimizers_hooks_are_seen_and_a_scalers_unscale_is_patched(monkeypatch):
    monkeypatch.setattr(torch.amp.GradScaler, "_unscale_grads_", torch.amp.GradScaler._unscale_grads_)
    scaler, optimizer, seen = torch.amp.GradScaler("cpu"), torch.optim.SGD([x := leaf()]), []
    ours.patch_unscale(lambda original, *args: seen.append(args[:2]) or original(*args))
    scaler.scale(x.sum()).backward()
    scaler.unscale_(optimizer)
    assert seen == [(scaler, optimizer)] and x.grad.tolist() == [1, 1] and not ours.step_hooks_of(optimizer)
    optimizer.register_step_pre_hook(print)
    assert ours.step_hooks_of(optimizer)


def test_torchs_clipping_passes_its_parameters_and_limit_through_one_function(monkeypatch):
    module, seen = torch.nn.utils.clip_grad, []
    monkeypatch.setattr(module, "_clip_grads_with_norm_", module._clip_grads_with_norm_)
    ours.patch_clipping(lambda original, *args: seen.append(args[:2]) or original(*args))
    (x := leaf()).sum().backward()
    torch.nn.utils.clip_grad_norm_(iter([x]), 0.5)
    assert seen == [([x], 0.5)] and x.grad.norm().item() == pytest.approx(0.5)


def test_pipeline_stages_are_patched_once_and_their_passes_have_these_names():
    from torch.distributed.pipelining import PipelineStage, _backward

    class Stage(PipelineStage): ...

    def around(original, *args):
        return original, args

    for _ in range(2):
        ours.patch_stages(Stage, around, around)
    assert Stage.scale_grads(None, 2) == (PipelineStage.scale_grads, (None, 2))
    assert Stage.backward_weight_one_chunk(None, 0) == (PipelineStage.backward_weight_one_chunk, (None, 0))
    assert issubclass(PipelineStage, ours.stage_class()) and hasattr(_backward, ours.WEIGHT_PASS)
    assert any(hasattr(PipelineStage, name) for name in ours.SHAPE_INFERENCE)


def test_a_checkpoints_keys_and_places():
    flat, paths = ours.flatten_state_dict({"a": {"b": 1}})
    ours.set_nested(nested := {}, paths["a.b"], flat["a.b"])
    place = ours.storage_info("file", 1, 2)
    assert nested == {"a": {"b": 1}} and (place.relative_path, place.offset, place.length) == ("file", 1, 2)


def process_groups(group, device):
    assert ours.group_named(group.group_name) is group and theirs.default_group() is dist.group.WORLD
    theirs.default_store().set(key := f"private/{group.rank()}", "1")
    assert dist.group.WORLD.get_group_store().delete_key(key)
    every = torch.empty(group.size(), device=device)
    theirs.all_gather_of(group)(every, torch.full((1,), float(group.rank()), device=device)).wait()
    assert every.tolist() == [0, 1, 2, 3]
    other = dist.new_group(timeout=timedelta(seconds=77), backend="gloo")
    assert isinstance(theirs.backend_of(other, torch.device("cpu")), dist.ProcessGroupGloo) and theirs.is_alive(other)
    assert [theirs.timeout_of(each).seconds for each in theirs.backend_options(other)] == [77]
    dist.barrier(other)
    dist.destroy_process_group(other)
    assert not theirs.is_alive(other)
    options = theirs.gloo_options(dist.ProcessGroupGloo.create_device(interface="lo"), timedelta(seconds=5))
    assert theirs.timeout_of(dist.ProcessGroupGloo(dist.HashStore(), 0, 1, options).options).seconds == 5


def dtensors(group, device):
    mesh, whole = DeviceMesh.from_group(group, device), torch.arange(8.0, device=device)
    split = distribute_tensor(whole, mesh, [Shard(0)])
    assert torch.equal(ours.local(split), whole.chunk(4)[group.rank()]) and ours.local(whole) is whole
    assert ours.local_shape_and_corner(split.shape, mesh, split.placements) == ((2,), (2 * group.rank(),))
    assert ours.is_wrapper_subclass(split) and not ours.is_wrapper_subclass(whole)
    square = DeviceMesh(device, torch.arange(4).view(2, 2), mesh_dim_names=("dp", "cp"))
    assert ours.flattened_mesh(square).size() == square["dp_cp"].size() == 4
    line = DeviceMesh.from_group(group, device, mesh_dim_names=("all",))
    ours.add_mesh_names(line, square, ("dp",))
    assert line.get_group("dp") is line["dp"].get_group() is square.get_group("dp") and line.ndim == 1
    assert line["dp"].mesh.tolist() == square["dp"].mesh.tolist()


def ddp(group, device):
    from torch.distributed.fsdp._common_utils import _set_fsdp_flattened
    from torch.distributed.tensor.parallel.ddp import _localize_dtensor

    linear, seen, x = nn.Linear(2, 4, device=device), [], torch.ones(2, device=device)
    linear.register_forward_hook(lambda *_: seen.append(ours.running_ddp()))
    model = DistributedDataParallel(linear, process_group=group)
    assert ours.ddp_is_built(model) and not ours.ddp_has_run(model) and ours.ddp_parameters(model)[0] is linear.weight
    with model.no_sync():
        model(x).sum().backward()
    assert ours.ddp_has_run(model) and not ours.ddp_will_reduce(model) and seen == [model] and not ours.running_ddp()
    model(x).sum().backward()
    assert ours.ddp_will_reduce(model) and ours.former_layout(linear.weight) is None
    holder, mesh = nn.Module(), DeviceMesh.from_group(group, device)
    holder.weight = nn.Parameter(distribute_tensor(linear.weight.detach(), mesh, [Shard(0)]))
    _localize_dtensor(holder)
    assert ours.former_layout(holder.weight).placements == (Shard(0),) and not ours.is_flattened(x)
    _set_fsdp_flattened(x)
    assert ours.is_flattened(x)


def fsdp(group, device):
    model, mesh = nn.Linear(2, 7, bias=False, device=device), DeviceMesh.from_group(group, device)
    fully_shard(model, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    model.set_gradient_divide_factor(2.0)
    model.set_force_sum_reduction_for_comms(True)  # gloo cannot scale as it sums
    (gather,) = ours.fsdp_groups(model)
    (record,) = ours.records_of(gather)
    assert gather in ours.fsdp_groups() and ours.mesh_of(gather) == mesh and ours.divide_factor_of(gather) == 2
    assert ours.owner_and_name(record) == (model, "weight") and ours.sharded_parameter(record) is model.weight
    assert ours.shard_counts(record) == (4, 4) and not ours.other_owners(record) and not ours.is_offloaded(record)
    assert ours.gathered_parameter(record) is None and model._is_fsdp_managed_module  # which our layers read

    def before(mesh, shape, stride, module, policy):
        shard = ours.padded_shard(record)
        assert (shard.shape, shard.dtype) == ((2, 2), torch.bfloat16)
        return (torch.ones_like(shard),), None

    def after(gathered, _, dtype, *, out=None):
        return (gathered[0][:7], []) if out is None else None

    ours.hook_all_gather(record, before, after)
    for synced in (False, True):
        model.set_requires_gradient_sync(synced)
        (y := model(torch.ones(2, device=device))).sum().backward()
        assert (y == 2).all() and ours.holds_unreduced(gather) != synced
    assert ours.gathered_parameter(record).shape == (7, 2)


def fsdp_reductions(group, device):
    model, seen = fully_shard(nn.Linear(2, 4, device=device), mesh=DeviceMesh.from_group(group, device)), []
    (gather,) = ours.fsdp_groups(model)
    ours.after_reduction(gather, lambda own, gradients: seen.append(own) or gradients.div_(4))
    model.set_all_reduce_hook(lambda gradients: seen.append(gradients.tolist()))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ours.FSDPParamGroup, "lazy_init", ours.FSDPParamGroup.lazy_init)  # to be put back
        ours.patch_fsdp_start(lambda original, own: seen.append(own) or original(own))
        for _ in range(2):
            model(torch.ones(1, 2, device=device)).sum().backward()
    assert seen == [gather, *[gather, [0.25] * 3] * 2] and (ours.local(model.weight.grad) == 0.5).all()


def some_ranks_groups(group, device):
    extra = dist.new_group([0])
    pair = ours.group_among((0, 2) if group.rank() % 2 == 0 else (1, 3), f"test {device}")
    dist.all_reduce(total := torch.full((), float(group.rank()), device=device), group=pair)
    assert total == 2 + 2 * (group.rank() % 2)
    for each in (pair, extra)[: 1 + (group.rank() == 0)]:
        dist.destroy_process_group(each)


@pytest.mark.parametrize("check", [process_groups, dtensors, ddp, fsdp, fsdp_reductions, some_ranks_groups])
def test_what_needs_ranks(ranks, check):
    ranks.run(4, check)


def test_the_allocator_is_reached_directly(device):
    made = theirs.empty_strided(device)((2, 3), (1, 2), torch.int16)
    assert (made.shape, made.stride(), made.dtype, made.device.type) == ((2, 3), (1, 2), torch.int16, device)


@pytest.mark.gpu
def test_the_current_device_and_stream_are_numbers():
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert theirs.raw_stream(theirs.current_device()) == stream.cuda_stream
