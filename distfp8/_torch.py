"""All that distfp8 uses of PyTorch's private API. tests/test_private_torch.py checks each use.

A layer's forward and backward call many of these, so they are aliases and getters, which add no Python frame.
"""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch import _C, Tensor
from torch._dynamo.utils import _disable_side_effect_safety_checks_for_current_subtracer
from torch.fx.experimental import symbolic_shapes
from torch.utils import _python_dispatch, _pytree

# The compiler
disable_dynamo = torch._disable_dynamo
even_in_a_checkpoint = _disable_side_effect_safety_checks_for_current_subtracer  # calls a function with side effects
guard_scalar = symbolic_shapes.guard_scalar

# The dispatcher
autocast_disabled = _C._DisableAutocast
any_autocast_enabled = _C._is_any_autocast_enabled
below_views = _C._AutoDispatchBelowADInplaceOrView  # autograd learns of no view or change in place
dispatch_modes = _C._len_torch_dispatch_stack  # how many are active
dispatch_modes_disabled = _python_dispatch._disable_current_modes
dispatch_disabled = _C._DisableTorchDispatch

# Autograd
graph_task_id = _C._current_graph_task_id  # -1 outside a backward
current_node = _C._current_autograd_node
is_checkpoint_valid = torch.autograd._is_checkpoint_valid  # False under `autograd.grad`


def apply_directly(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply`, less the 10 µs that it spends on functorch's behalf. Not for the compiler or torch.func."""
    return super(torch.autograd.Function, function).apply


# Tensors and their subclasses
version_of: Callable[[Tensor], int] = attrgetter("_version")
base_of: Callable[[Tensor], Tensor | None] = attrgetter("_base")
make_wrapper_subclass = Tensor._make_wrapper_subclass
disabled_torch_function: Any = _C._disabled_torch_function_impl

# Operations
unsafe_view = torch.ops.aten._unsafe_view.default
scaled_mm = torch._scaled_mm
assert_async = torch._assert_async
set_deterministic = _C._set_deterministic_algorithms  # the public function also configures Inductor
flash_forward = torch.ops.aten._flash_attention_forward.default
flash_backward = torch.ops.aten._flash_attention_backward.default
cudnn_forward = torch.ops.aten._scaled_dot_product_cudnn_attention.default
cudnn_backward = torch.ops.aten._scaled_dot_product_cudnn_attention_backward.default

# Nested containers
tree_map_only = _pytree.tree_map_only
