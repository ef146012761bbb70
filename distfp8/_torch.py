"""All that distfp8 uses of PyTorch's private API. tests/test_private_torch.py checks each use.

A layer's forward and backward call many of these, so they are aliases and getters, which add no Python frame.
The compiler traces an alias, but no `attrgetter` or `methodcaller`.
"""

import functools
import hashlib
import sys
import warnings
from collections.abc import Callable
from operator import attrgetter, methodcaller
from typing import Any

import torch
from torch import _C, Tensor, nn
from torch._dynamo.utils import _disable_side_effect_safety_checks_for_current_subtracer
from torch.autograd import forward_ad
from torch.distributed import distributed_c10d
from torch.distributed._composable_state import _module_state_mapping
from torch.distributed.checkpoint import _nested_dict, _traverse, filesystem
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from torch.distributed.tensor import _utils as _dtensor_utils
from torch.fx.experimental import symbolic_shapes
from torch.nn.modules import module as _modules
from torch.utils import _python_dispatch, _pytree

# The compiler
disable_dynamo = torch._disable_dynamo
even_in_a_checkpoint = _disable_side_effect_safety_checks_for_current_subtracer  # calls a function with side effects
guard_scalar = symbolic_shapes.guard_scalar


def outside_compiler(function: Callable[..., Any]) -> Callable[..., Any]:
    """As `disable_dynamo`, which costs several microseconds even when nothing is being compiled."""
    disabled = disable_dynamo(function)

    @functools.wraps(function)
    def call(*arguments: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or _C._dynamo.eval_frame.get_eval_frame_callback() is not None:
            return disabled(*arguments)
        return function(*arguments)

    return call


# The dispatcher
autocast_disabled = _C._DisableAutocast
any_autocast_enabled = _C._is_any_autocast_enabled
below_views = _C._AutoDispatchBelowADInplaceOrView  # autograd learns of no view or change in place
dispatch_modes = _C._len_torch_dispatch_stack  # how many are active
dispatch_modes_disabled = _python_dispatch._disable_current_modes
is_mutating = attrgetter("_schema.is_mutable")  # of an operation
dispatch_disabled = _C._DisableTorchDispatch
subclass_functions_disabled = _C.DisableTorchFunctionSubclass

# Autograd
graph_task_id = _C._current_graph_task_id  # -1 outside a backward
current_node = _C._current_autograd_node
is_checkpoint_valid = torch.autograd._is_checkpoint_valid  # False under `autograd.grad`
will_execute = _C._will_engine_execute_node
sequence_number = torch.autograd._get_sequence_nr  # that the next node will get
node_number: Callable[[Any], int] = methodcaller("_sequence_nr")
incoming_gradients = attrgetter("_input_metadata")  # of a node: their shapes and dtypes
saved_tensor_hooks = functools.partial(_C._autograd._top_saved_tensors_default_hooks, True)  # the innermost, or None
forward_ad_enabled = _C._is_fwd_grad_enabled
forward_ad_level: Callable[[], int] = functools.partial(getattr, forward_ad, "_current_level")  # -1 outside any
transforms_active = _C._are_functorch_transforms_active
is_batched_gradient = _C._functorch.is_legacy_batchedtensor  # as `is_grads_batched` makes them


def apply_directly(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply`, less the 10 µs that it spends on functorch's behalf. Not for the compiler or torch.func."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def ensure_hook(leaf: Any, hook: Callable[[Tensor], None]) -> None:
    hooks = leaf._backward_hooks
    if hooks and hook in hooks.values():
        leaf._backward_hooks = hooks  # `Module.to` swaps a DTensor's contents for some that lack the hooks
    else:
        leaf.register_hook(hook)


# Tensors and their subclasses
version_of: Callable[[Tensor], int] = attrgetter("_version")
base_of: Callable[[Tensor], Tensor | None] = attrgetter("_base")
make_wrapper_subclass = Tensor._make_wrapper_subclass
disabled_torch_function: Any = _C._disabled_torch_function_impl
contents_id: Callable[[Tensor], int] = attrgetter("_cdata")  # `swap_tensors` changes it, and not the tensor's `id`
is_wrapper_subclass = _python_dispatch.is_traceable_wrapper_subclass
spec_of = attrgetter("_spec")  # of a DTensor: its mesh, placements, shape and strides


def local(tensor: Tensor) -> Tensor:
    """A DTensor's own memory, with no autograd in between. Any other tensor as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def owns_its_memory(tensor: Any) -> bool:
    """No other tensor shares it, and autograd has not saved this one."""
    return tensor._use_count() == 1 and _C._storage_Use_Count(tensor.untyped_storage()._cdata) == 2  # with Python's


def jagged_like(values: Tensor, like: Any) -> Tensor:
    """It keeps the lengths that `like` has cached, which would cost a wait for the GPU to find again."""
    shortest, longest = like._maybe_min_seqlen, like._maybe_max_seqlen
    return torch.nested.nested_tensor_from_jagged(values, like.offsets(), None, like._ragged_idx, shortest, longest)


# Operations
scaled_mm = torch._scaled_mm
assert_async = torch._assert_async
foreach_add_ = torch._foreach_add_
foreach_copy_ = torch._foreach_copy_
foreach_mul_ = torch._foreach_mul_
foreach_norm = torch._foreach_norm
fused_adam_, fused_adamw_ = torch._fused_adam_, torch._fused_adamw_
set_deterministic = _C._set_deterministic_algorithms  # the public function also configures Inductor
flash_forward = torch.ops.aten._flash_attention_forward.default
flash_backward = torch.ops.aten._flash_attention_backward.default
cudnn_forward = torch.ops.aten._scaled_dot_product_cudnn_attention.default
cudnn_backward = torch.ops.aten._scaled_dot_product_cudnn_attention_backward.default

# Nested containers
tree_map_only = _pytree.tree_map_only
tree_any_only = _pytree.tree_any_only
tree_flatten = _pytree.tree_flatten
tree_flatten_with_path = _pytree.tree_flatten_with_path
tree_unflatten = _pytree.tree_unflatten
path_text = _pytree.keystr

# Modules and optimizers
COMPILED_CHILD, CHECKPOINTED_CHILD, FSDP1_CHILD = "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"
Convolution = nn.modules.conv._ConvNd
Dropout = nn.modules.dropout._DropoutNd
hooks_of = attrgetter("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
unsaved_buffers = attrgetter("_non_persistent_buffers_set")
register_load_hook = nn.Module._register_load_state_dict_pre_hook  # the public one also passes the module
step_hooks_of = attrgetter("_optimizer_step_pre_hooks")


def untouched(module: nn.Module, kind: type) -> bool:
    """Whether calling `module` would run `kind.forward` and nothing else, so that its parent may fuse with it."""
    if type(module) is not kind or "forward" in module.__dict__ or module._compiled_call_impl is not None:
        return False
    own = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    forward = _modules._global_forward_hooks or _modules._global_forward_pre_hooks
    return not (own or forward or _modules._global_backward_hooks or _modules._global_backward_pre_hooks)


any_global_hooks = _modules._has_any_global_hook
flattened_mesh: Callable[[Any], Any] = methodcaller("_flatten")


def own_class(module: object) -> type:
    """Without the subclass that `fully_shard` gives it, which no file or message should name."""
    return next(each for each in type(module).__mro__ if not issubclass(each, FSDPModule))


def class_name(module: object) -> str:
    return own_class(module).__name__


def keep_name(module: nn.Module) -> None:
    """The one that it gives itself, which `fully_shard` would change with its class."""
    vars(module)["_get_name"] = functools.partial(str, module._get_name())


def is_replica(module: nn.Module) -> bool:
    """Of nn.DataParallel's."""
    return getattr(module, "_is_replica", False)


def metadata_of(state_dict: Any) -> dict[str, Any]:
    """By module, such as its version."""
    return getattr(state_dict, "_metadata", {})


def with_metadata(state_dict: Any, source: Any) -> Any:
    if hasattr(source, "_metadata"):
        state_dict._metadata = source._metadata
    return state_dict


# Process groups, DDP and FSDP1
group_named: Callable[[Any], Any] = _C._distributed_c10d._resolve_process_group
running_ddp = nn.parallel.DistributedDataParallel._get_active_ddp_module  # the one whose forward this is, or None
ddp_parameters = attrgetter("_module_parameters")
ddp_has_run = attrgetter("_lazy_init_ran")
ddp_will_reduce = attrgetter("require_forward_param_sync")  # False after a forward under `no_sync`


def add_mesh_names(mesh: Any, other: Any, names: tuple[str, ...]) -> None:
    """`mesh[name]` and `mesh.get_group(name)` then give those dimensions of another arrangement of all the ranks."""
    warnings.filterwarnings("ignore", "Slicing a flattened dim from root mesh")
    for name in names:
        part = mesh._flatten_mapping[name] = other[name]
        if type(axis := part._layout[0]) is type(part._layout):  # torch 2.11 takes it only without its nesting
            part._layout = axis
    mesh._pg_registry.update(other._pg_registry)


def group_among(ranks: tuple[int, ...], label: str) -> Any:
    """Only its members call it, with a new label each time. torch would name it by how many groups each has, and
    ranks that differ in that would never meet."""
    name, original = hashlib.sha256(repr((ranks, label)).encode()).hexdigest(), distributed_c10d._hash_ranks_to_str
    distributed_c10d._hash_ranks_to_str = lambda ranks: name
    try:
        return distributed_c10d.new_group(list(ranks), use_local_synchronization=True)
    finally:
        distributed_c10d._hash_ranks_to_str = original


def ddp_is_built(ddp: nn.Module) -> bool:
    return hasattr(ddp, "reducer")


def former_layout(parameter: Tensor) -> Any:
    """The mesh and placements of a DTensor whose local tensor DDP trains. None for any other parameter."""
    return getattr(parameter, "_st_info", None)


def is_flattened(parameter: Tensor) -> bool:
    return hasattr(parameter, "_fsdp_flattened")


# FSDP2 has a group for each all-gather, and in it a record for each parameter.
records_of = attrgetter("fsdp_params")
mesh_of = attrgetter("mesh_info.mesh")
divide_factor_of = attrgetter("gradient_divide_factor")
sharded_parameter = attrgetter("sharded_param")
owner_and_name = attrgetter("_module_info.module", "_module_info.param_name")
other_owners = attrgetter("_module_info.shared_modules")
is_offloaded = attrgetter("offload_to_cpu")


def fsdp_groups(model: nn.Module | None = None) -> list[Any]:
    """Those of `model`, or else of the whole process."""
    modules = list(_module_state_mapping) if model is None else model.modules()
    states = dict.fromkeys(reference() for reference in map(_module_state_mapping.get, modules) if reference)
    groups = (getattr(s, "_fsdp_param_groups", None) or [getattr(s, "_fsdp_param_group", None)] for s in states)
    return [group for own in groups for group in own if group is not None]


def gathered_parameter(record: Any) -> nn.Parameter | None:
    """None until the first all-gather."""
    return getattr(record, "_unsharded_param", None)


def holds_unreduced(group: Any) -> bool:
    def waits(record: Any) -> bool:
        whole = gathered_parameter(record)
        return record.unsharded_accumulated_grad is not None or (whole is not None and whole.grad is not None)

    return group._partial_reduce_output is not None or any(map(waits, group.fsdp_params))


def shard_counts(record: Any) -> tuple[int, int]:
    """How many ranks share the parameter: between steps, and, if it is resharded then, after a forward."""
    count = getattr(record.mesh_info, "shard_mesh_size", 1)
    return count, getattr(record.post_forward_mesh_info, "shard_mesh_size", count)


def padded_shard(record: Any) -> Tensor:
    """As FSDP2 would send it: padded with zeros, in the dtype of the computation."""
    return record._sharded_param_data.view(record.padded_sharded_param_size).to(record.param_dtype or record.orig_dtype)


def hook_all_gather(record: Any, before: Callable[..., Any], after: Callable[..., Any]) -> None:
    """FSDP2 asks the shard's local tensor for these, and resets the record whenever that may have been replaced."""

    def attach(reset: Callable[[], None] = record.reset_sharded_param) -> None:
        reset()
        vars(local(record.sharded_param)).update(fsdp_pre_all_gather=before, fsdp_post_all_gather=after)

    record.reset_sharded_param = attach
    attach()
    record._init_extensions()


def after_reduction(group: Any, hook: Callable[[Any, Tensor], None]) -> None:
    """`hook(group, gradients)` may change a backward's reduced shards, before they are added to any earlier ones.
    It leaves `set_all_reduce_hook` to the user."""

    def post_backward(*args: Any) -> None:
        theirs = group._all_reduce_hook

        def both(gradients: Tensor) -> None:
            hook(group, gradients)
            if theirs is not None:
                theirs(gradients)

        group._all_reduce_hook = both
        try:
            type(group).post_backward(group, *args)
        finally:
            group._all_reduce_hook = theirs

    group.post_backward = post_backward


# Patches, where torch has no hook. Each `around` gets the original method, and then its arguments.
def _patch(owner: Any, name: str, around: Callable[..., Any]) -> None:
    original = getattr(owner, name)
    setattr(owner, name, functools.wraps(original)(lambda *args, **kwargs: around(original, *args, **kwargs)))


patch_unscale = functools.partial(_patch, torch.amp.GradScaler, "_unscale_grads_")
patch_clipping = functools.partial(_patch, nn.utils.clip_grad, "_clip_grads_with_norm_")
patch_fsdp_start = functools.partial(_patch, FSDPParamGroup, "lazy_init")
patch_adafactor = functools.partial(_patch, torch.optim.Adafactor, "step")


@functools.cache
def patch_stages(stage: type, around_scaling: Callable[..., None], around_weight_pass: Callable[..., None]) -> None:
    _patch(stage, "scale_grads", around_scaling)
    _patch(stage, "backward_weight_one_chunk", around_weight_pass)


# Pipelining, whose passes are known by the functions on the stack
SHAPE_INFERENCE = ("_forward_metadata_inference", "_shape_inference")  # by torch's version
WEIGHT_PASS = "stage_backward_weight"


def stage_class() -> type | None:
    """None unless the program has imported pipelining."""
    return getattr(sys.modules.get("torch.distributed.pipelining.stage"), "_PipelineStageBase", None)


# Checkpoints
flatten_state_dict = _nested_dict.flatten_state_dict
set_nested: Callable[..., None] = _traverse.set_element
storage_info = filesystem._StorageInfo
local_shape_and_corner = _dtensor_utils.compute_local_shape_and_global_offset
