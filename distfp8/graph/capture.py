"""One call of a module as two CUDA graphs, its forward and its backward, replayed from one autograd node."""

import functools
import gc
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from distfp8._torch import class_name, tree_flatten, tree_unflatten
from distfp8.derivatives import first_order_only
from distfp8.graph.inputs import Arguments, Bindings, slots_of, workspaces_of
from distfp8.graph.order import Claim, Pool
from distfp8.module.weight_gradients import Replayed, fused_weights
from distfp8.quantization.replay import Footprint
from distfp8.quantization.weight import stamp_of
from distfp8.recipe import Recipe

HOOK_KINDS = ("forward_pre_hooks", "forward_hooks", "backward_pre_hooks", "backward_hooks")

_stream_of = functools.cache(torch.cuda.Stream)  # a pool's memory is reused only within one stream


@contextmanager
def aside(device: torch.device) -> Iterator[None]:
    """For warm-up and capture, which must share a stream, since libraries keep workspaces by stream."""
    collecting = gc.isenabled()
    gc.collect()
    gc.disable()  # freeing an old graph would spoil a capture
    try:
        torch.cuda.synchronize(device)
        with torch.cuda.device(device), torch.random.fork_rng([device]), torch.cuda.stream(_stream_of(device)):
            yield
        torch.cuda.synchronize(device)
    finally:
        if collecting:
            gc.enable()


class _Graph:
    def __init__(self, pool: Pool) -> None:
        self._pool, self._graph, self.position = pool, torch.cuda.CUDAGraph(), next(pool.positions)

    def capture(self) -> AbstractContextManager[Any]:
        # Other threads, such as NCCL's watchdog and a data loader's, go on calling CUDA.
        return torch.cuda.graph(self._graph, self._pool.handle, torch.cuda.current_stream(), "thread_local")

    def replay(self) -> None:
        self._pool.replaying(self.position)
        self._graph.replay()


class Options(NamedTuple):
    device: torch.device
    allow_unused: bool
    retains: bool  # a backward may be repeated
    clones: bool  # parameters' gradients are returned as copies


class Target(NamedTuple):
    """A module, and how it is to be called."""

    module: nn.Module
    forward: Callable[..., Any]  # the eager one
    recipe: Recipe | None
    arguments: Arguments
    hooks: Mapping[str, Mapping[Any, Callable[[nn.Module], object]]] = {}  # by one of `HOOK_KINDS`, and then by id

    def run_hooks(self, kind: str) -> None:
        for hook in self.hooks.get(kind, {}).values():
            if hook(self.module) is not None:
                raise RuntimeError(f"One of capture_time_hooks' {kind} returned a value, which nothing would use.")


class Rehearsal:
    """One forward and its backward on the static arguments, each inside a `context`. It keeps no state of the user's
    safe: that takes `rehearsing` and `stand_ins` around it."""

    def __init__(self, target: Target, first_microbatch: bool | None, options: Options) -> None:
        self._target, self._options, self._slots = target, options, slots_of(target.module)
        self._flag = {} if first_microbatch is None else {"is_first_microbatch": first_microbatch}
        self.footprint = Footprint(self._slots, workspaces_of(target.module), target.recipe, options.device)
        self.cached: dict[Any, Any] = {}  # by slot, the cast weights that the forward made or was given

    def _offer_cached(self) -> None:
        for slot in self._slots:
            slot.cache = self.cached.get(slot)

    def forward(self, context: AbstractContextManager[Any]) -> None:
        (args, kwargs), kind = self._target.arguments.static(), self._options.device.type
        self._offer_cached()
        self._target.run_hooks("forward_pre_hooks")
        # A cast that torch.autocast remembered would be left out of the graph.
        with context, self.footprint.forward(), torch.autocast(kind, None, torch.is_autocast_enabled(kind), False):
            results = self._target.forward(*args, **kwargs, **self._flag)
        self.main_grads = Replayed(self._target.module)
        self._target.run_hooks("forward_hooks")
        self.cached = {slot: slot.cache for slot in self._slots if slot.cache is not None}
        self._leaves, self._structure = tree_flatten(results)
        self._results = [leaf for leaf in self._leaves if isinstance(leaf, Tensor)]
        self._leaves = [leaf.detach() if isinstance(leaf, Tensor) else leaf for leaf in self._leaves]
        self.outputs = [leaf for leaf in self._leaves if isinstance(leaf, Tensor)]
        self.output_gradients = [torch.zeros_like(out) if out.requires_grad else None for out in self._results]
        self.differentiable = any(out.requires_grad for out in self._results)

    def backward(self, context: AbstractContextManager[Any]) -> None:
        """Leaves `gradients`, by name: those of the arguments' tensors, and then those of the parameters."""
        target, options = self._target, self._options
        inputs = target.arguments.tensors | dict(target.module.named_parameters())
        wanted = {name: tensor for name, tensor in inputs.items() if tensor.requires_grad and self.differentiable}
        self.gradients: dict[str, Tensor | None] = dict.fromkeys(inputs)
        self._offer_cached()
        with self.footprint.backward():
            if wanted:
                outputs = [out for out in self._results if out.requires_grad]
                given = [each for each in self.output_gradients if each is not None]
                target.run_hooks("backward_pre_hooks")
                with context, torch.autocast(options.device.type, enabled=False):
                    found = torch.autograd.grad(outputs, [*wanted.values()], given, options.retains, allow_unused=True)
                target.run_hooks("backward_hooks")
                self.gradients.update(zip(wanted, found))
        self.unused = {name: tensor for name, tensor in wanted.items() if self.gradients[name] is None}
        if not options.retains:
            self._results = []

    def result_from(self, outputs: tuple[Tensor, ...]) -> Any:
        fresh = iter(outputs)
        leaves = [next(fresh) if isinstance(leaf, Tensor) else leaf for leaf in self._leaves]
        return tree_unflatten(leaves, self._structure)


def warm_up(target: Target, first_microbatch: bool | None, options: Options) -> None:
    rehearsal = Rehearsal(target, first_microbatch, options)
    rehearsal.forward(nullcontext())
    rehearsal.backward(nullcontext())


class Capture:
    """`source` is the capture whose cast weights this one reads, if it does not make its own."""

    def __init__(
        self, target: Target, first_microbatch: bool | None, source: "Capture | None", pool: Pool, options: Options
    ) -> None:
        self._target, self._source, self._pool, self._options = target, source, pool, options
        self._run = Rehearsal(target, first_microbatch, options)
        self._run.cached = {} if source is None else source._run.cached
        self._cached_claim: Claim | None = None
        self._stamp: list[Any] = []  # of the parameters, when a replay last cached their casts
        self._forward = _Graph(pool)
        self._run.forward(self._forward.capture())

    def capture_backward(self) -> None:
        self._backward = _Graph(self._pool)
        self._run.backward(self._backward.capture())
        fused = set(fused_weights(self._target.module))
        unused = [name for name, tensor in self._run.unused.items() if tensor not in fused]
        if unused and not self._options.allow_unused:
            raise ValueError(
                f"{', '.join(unused)} of {class_name(self._target.module)} got no gradient. If that is meant, pass "
                "allow_unused_input=True."
            )

    def obstacle(self, bindings: Bindings) -> str | None:
        """Why a replay now would differ from the eager call."""
        if self._run.footprint.warming():
            return "during delayed scaling's first steps"
        if self._source is not None and self._source._run.cached:
            current = all(slot.cache is cache for slot, cache in self._source._run.cached.items())
            if not current or self._source._cached_claim not in self._pool.intact:
                return "with is_first_microbatch=False, unless its own graph for True has cached the weights"
            if self._source._stamp != stamp_of(bindings.parameters):
                return "with is_first_microbatch=False once its weights have changed"
        return None

    def replay(self, bindings: Bindings, tensors: list[Tensor]) -> Any:
        bindings.before_forward()
        return self._run.result_from(_Replay.apply(self, bindings, *tensors, *bindings.parameters))

    def replay_forward(self, ctx: Any, tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        run, start = self._run, self._forward.position
        for static, tensor in zip(self._target.arguments.tensors.values(), tensors):
            static.copy_(tensor)
        run.footprint.replay_forward()
        run.main_grads.forward()
        self._forward.replay()
        if self._source is None and run.cached:
            self._cached_claim, self._stamp = self._pool.claim(start), stamp_of(ctx.bindings.parameters)
            for slot, cache in run.cached.items():
                slot.cache = cache
        ctx.claim = self._pool.claim(start, math.inf if self._options.retains else self._backward.position)
        outputs = tuple(out.detach() for out in run.outputs)
        ctx.mark_non_differentiable(*(out for out, given in zip(outputs, run.output_gradients) if given is None))
        return outputs

    def replay_backward(self, ctx: Any, gradients: tuple[Tensor, ...]) -> list[Tensor | None]:
        run, bindings = self._run, ctx.bindings
        if ctx.claim not in self._pool.intact:
            raise RuntimeError(
                "What a graphed module saved for this backward has been overwritten. Graphs must run in the order of "
                "their capture, with each backward before that module's next forward. For several microbatches in "
                "flight pass _order, and for a second backward retain_graph_in_backward=True."
            )
        bindings.before_backward()
        for static, gradient in zip(run.output_gradients, gradients):
            if static is not None:
                static.copy_(gradient)
        run.footprint.replay_backward()
        with run.main_grads.backward():
            self._backward.replay()
        # Autograd adopts as `.grad` only a tensor that nothing else holds, so these are safe to return as they are.
        results, first = list(run.gradients.values()), len(self._target.arguments.tensors)
        if self._options.clones:
            fused = set(bindings.fused)
            for index, parameter in enumerate(bindings.parameters, first):
                if (result := results[index]) is not None and parameter not in fused:
                    results[index] = result.clone()
        return results


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, capture: Capture, bindings: Bindings, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.capture, ctx.bindings = capture, bindings
        return capture.replay_forward(ctx, tensors)

    @staticmethod
    @first_order_only("a callable from make_graphed_callables")
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.capture.replay_backward(ctx, gradients)
