"""Derivatives beyond one plain backward: gradients of gradients, forward mode and torch.func's transforms.

Autograd cannot see inside our operations, and would take what they return for a constant. So each autograd Function
either goes through PyTorch's own operations in these cases, or refuses.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from distfp8._torch import current_node, forward_ad_level, is_batched_gradient, saved_tensor_hooks, transforms_active
from distfp8.export import refuse_export, traced_for_onnx

Backward = TypeVar("Backward", bound=Callable[..., Any])


def transformed(*tensors: Tensor | None) -> bool:
    """Whether a transform of torch.func or an export to ONNX is running, or one of these carries a forward-mode
    tangent."""
    if transforms_active() or traced_for_onnx():
        return True
    if forward_ad_level() < 0:
        return False
    return any([each is not None and forward_ad.unpack_dual(each).tangent is not None for each in tensors])


def transformed_backward(grad: Tensor | None, *others: Tensor | None) -> bool:
    """As `transformed`, for a backward's gradients, which `is_grads_batched` may also have batched."""
    return transformed(grad, *others) or (grad is not None and is_batched_gradient(grad))


def higher_order(*grads: Tensor | None) -> bool:
    """Whether the backward that got `grads` is itself being differentiated or transformed."""
    if is_dynamo_compiling():
        return False
    if is_grad_enabled() or transforms_active():
        return True
    if forward_ad_level() < 0:  # the usual case, in as few calls as can be
        return grads[0] is not None and is_batched_gradient(grads[0])
    return transformed_backward(*grads)


def gradients_of(
    function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor | None], grads: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """For a backward: the gradients of `function(*inputs)`, themselves differentiable if gradients are on."""
    create_graph = is_grad_enabled()
    with torch.enable_grad():
        # One input may descend from another. With aliases, autograd does not follow that path.
        aliases = [each.view_as(each) if each is not None and each.requires_grad else each for each in inputs]
        pairs = [(out, grad) for out, grad in zip(function(*aliases), grads) if grad is not None and out.requires_grad]
    wanted = [each for each in aliases if each is not None and each.requires_grad]
    if not pairs:
        return [None] * len(inputs)
    outputs, given = zip(*pairs)
    found = iter(torch.autograd.grad(outputs, wanted, given, create_graph=create_graph, allow_unused=True))
    return [next(found) if each is not None and each.requires_grad else None for each in aliases]


def with_value(tensor: Tensor, value: Tensor) -> Tensor:
    """`value`, with the derivatives of `tensor`."""
    return value.detach() + (tensor - tensor.detach())


class _LinearMap(torch.autograd.Function):
    @staticmethod
    def forward(x: Tensor, apply: Callable[[Tensor], Tensor], transpose: Callable[[Tensor], Tensor]) -> Tensor:
        return apply(x)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], _output: Tensor) -> None:
        ctx.maps = inputs[1:]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return linear_map(grad, ctx.maps[1], ctx.maps[0]), None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: None) -> Tensor:
        return linear_map(tangent, *ctx.maps)

    @staticmethod
    def vmap(_info: Any, dims: tuple[Any, ...], x: Tensor, *maps: Callable[[Tensor], Tensor]) -> tuple[Tensor, int]:
        return torch.stack([linear_map(each, *maps) for each in x.unbind(dims[0])]), 0


def linear_map(x: Tensor, apply: Callable[[Tensor], Tensor], transpose: Callable[[Tensor], Tensor]) -> Tensor:
    """`apply(x)` with derivatives of any order and mode, for a linear function that autograd cannot see into."""
    if is_batched_gradient(x):
        raise NotImplementedError(
            "A batch of gradients cannot pass through distfp8's collectives. "
            "Leave out is_grads_batched=True or vectorize=True, or use torch.func.vmap."
        )
    return _LinearMap.apply(x, apply, transpose)


def _refusal(subject: str, lacks: str) -> NotImplementedError:
    return NotImplementedError(
        f"distfp8 has no {lacks} for {subject}. Use PyTorch's own operations for that part of the model here."
    )


def refuse_transforms(subject: str, *tensors: Tensor | None) -> None:
    if transformed(*tensors):
        refuse_export(subject)
        raise _refusal(subject, "forward-mode derivative or torch.func transform")


def refuse_higher_order(subject: str, *grads: Tensor | None) -> None:
    """For a backward whose forward has saved too little for `first_order_only`."""
    if higher_order(*grads):
        raise _refusal(subject, "create_graph=True, and no batched or forward-mode backward,")


def refuse_compiled_double_backward() -> None:
    """For an operation that runs with gradients on. torch refuses this itself only where a compiled graph has saved a
    tensor that requires a gradient, which no FP8 copy does. A recompute, known by its hook, has them on too."""
    node = current_node()
    compiled = node is not None and node.name() == "CompiledFunctionBackward"
    if compiled and saved_tensor_hooks() is None:
        raise NotImplementedError(
            "torch.compile has no double backward, so create_graph=True would lose the second derivative. "
            "Run this pass without the compiler."
        )


class _Undifferentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, subject: str, gradient: Tensor, *_depends_on: Tensor) -> Tensor:
        ctx.subject = subject
        return gradient.detach()

    @staticmethod
    def backward(ctx: Any, _grad: Tensor) -> None:
        raise _refusal(ctx.subject, "second derivative")


class _Unpacked:
    """A context whose saved tensors can be read again, which a checkpoint would not allow."""

    def __init__(self, ctx: Any) -> None:
        self._ctx, self.saved_tensors = ctx, ctx.saved_tensors

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ctx, name)


def first_order_only(subject: str) -> Callable[[Backward], Backward]:
    """For a Function's backward, whose results then raise if they are differentiated.

    torch's `once_differentiable` is silent when the incoming gradient is a constant, and under `autograd.grad`, which
    never reaches its error. Here the error lies on the way to every input. That way leads through the saved tensors:
    they must include the output, or all the inputs. If none of them has a graph, `create_graph=True` itself raises.
    """

    def decorate(backward: Backward) -> Backward:
        @functools.wraps(backward)
        def guarded(ctx: Any, *grads: Any) -> Any:
            if not higher_order(*grads):
                return backward(ctx, *grads)
            if transformed_backward(*grads):
                raise _refusal(subject, "batched or forward-mode backward")
            unpacked = _Unpacked(ctx)
            if not (sources := [each for each in unpacked.saved_tensors if each is not None and each.requires_grad]):
                raise _refusal(subject, "second derivative, and so no create_graph=True,")
            with torch.no_grad():
                results = backward(unpacked, *grads)
            sources += [each for each in grads if each is not None]
            return tuple(None if each is None else _Undifferentiable.apply(subject, each, *sources) for each in results)

        return cast(Backward, guarded)

    return decorate
