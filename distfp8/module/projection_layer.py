"""The base of the layers that run in blocks, each through one or two projections."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from distfp8 import _torch, debug
from distfp8.functional.dense import LinearCall, dense
from distfp8.functional.dense_config import Skip
from distfp8.functional.inputs import compute_dtype, over_jagged
from distfp8.functional.norm import Norm
from distfp8.module import conventions, weight_gradients
from distfp8.module.base import Sharding
from distfp8.module.cross_entropy import note_output
from distfp8.module.foreign_state import take_scaling_states
from distfp8.module.projection import Projection, found_in, fp8_kernels
from distfp8.module.sharded_layer import ShardedLayer
from distfp8.quantization import stored
from distfp8.quantization.agreement import linears
from distfp8.quantization.slots import drop_scaling_keys
from distfp8.quantization.stack import Mode, active_mode
from distfp8.tensor_parallel.config import Overlap, Parallel
from distfp8.tensor_parallel.main_grad import Bypass


@_torch.disable_dynamo
def _bypassing(
    layer: "ProjectionLayer", block: list[Projection], first_microbatch: bool | None, *arguments: Any
) -> Any:
    """A compiled backward could not look up a trainer's buffers, set its flags, or leave work for later."""
    return dense(*arguments, bypasses=layer._bypasses(block, first_microbatch))  # type: ignore[misc]


class ProjectionLayer(ShardedLayer):
    ub_name: str | None = None
    fuse_wgrad_accumulation = False
    delay_wgrad_compute = False
    save_original_input = False
    checkpoint = False
    return_bias: bool
    _activation: int | None = None
    _mode = active_mode
    _is_fsdp_managed_module = False  # fully_shard sets it
    _wgrad_hooks: tuple[Callable[[], object], ...] = ()

    def __init__(
        self,
        tp_group: dist.ProcessGroup | None,
        tp_size: int,
        sequence_parallel: bool,
        overlap: Overlap,
        get_rng_state_tracker: Callable[[], Any] | None,
        rng_tracker_name: str | None = None,
    ) -> None:
        super().__init__(tp_group, tp_size)
        self.sequence_parallel = bool(sequence_parallel) if self.tp_size > 1 else None
        self.get_rng_state_tracker, self.rng_tracker_name = get_rng_state_tracker, rng_tracker_name
        self._overlap = overlap
        self._projections: list[Projection] = []

    def _build(self, projections: list[Projection], factory: dict[str, Any]) -> None:
        self._projections = projections
        for projection in projections:
            projection.register(self, **factory)
        self._initialise()

    def _gemms(self) -> list[Projection]:
        """Those that run, each with a scaling state and a queue. Several `_projections` may hold one's parameters."""
        return self._projections

    def _blocks(self) -> list[list[Projection]]:
        """The projections that run as one autograd node."""
        return [self._gemms()]

    def _tags(self) -> dict[str, dict[str, Any]]:
        tags = {name: each for projection in self._projections for name, each in projection.tags(self).items()}
        for name in self._parameters:
            if name not in self.sharded_parameters and self.tp_size > 1:
                tags.setdefault(name, {})["sequence_parallel"] = self.sequence_parallel
        for projection in self._projections if self.delay_wgrad_compute else ():
            for name in projection.weights:
                tags[name]["skip_backward_post_hook"] = True
        return tags

    def _draw(self) -> None:
        tracker = self.get_rng_state_tracker
        names = () if self.rng_tracker_name is None else (self.rng_tracker_name,)
        with nullcontext() if tracker is None else tracker().fork(*names):
            for projection in self._projections:
                projection.reset(self, self._tp_rank())

    def _sharding(self, name: str) -> Sharding:
        for each in self._projections:
            for weight, bias, rows in zip(each.weights, each.biases, each.shape.sections.values()):
                if name in (weight, bias):
                    dim, sections = (1, (each.shape.in_features,)) if each.mode == "row" else (0, rows)
                    return Sharding(dim, sections, self._tp_rank(), self.tp_size)
        return super()._sharding(name)

    def _groups_changed(self) -> None:
        weight_gradients.layers.add(self)
        for projection in self._gemms():
            projection.slots.watch(self, projection.weights)
            groups = self._workspaces(projection.mode is not None or bool(self.sequence_parallel))
            projection.slots.reduce_over(tuple(group.handle for group in groups))
            if projection.mode is not None and self._tp is not None:
                linears(self._tp).enrol(projection.slots.index, f"{projection.slots.label}, {projection.mode}")

    def _norm(self) -> Norm | None:
        """The one that is part of the block."""
        return None

    def _weights(self, projection: Projection) -> list[Tensor]:
        return list(found_in(self, projection.weights))

    @debug.layer_call
    def _project(
        self,
        inp: Tensor,
        first_microbatch: bool | None,
        addend: Tensor | None = None,
        skip: int = Skip.NONE,
        given: Any = None,
    ) -> Any:
        """The block's output plus `addend`; under `Skip.FORK`, also its input.

        `given` stands for the first projection's `parameters`.
        """
        if inp.is_nested:
            again = partial(self._project, first_microbatch=first_microbatch, given=given)
            return over_jagged(self, inp, again if addend is None and skip == Skip.NONE and self.tp_size == 1 else None)
        block = self._projections
        first, last, mode = block[0], block[-1], self._mode()
        calls: Any = (self._call(first, given or first.parameters(self, first is not last or not self.return_bias)),)
        if first is not last:
            calls += (self._call(last, last.parameters(self, not self.return_bias)),)
        if last.mode is not None:
            note_output(self, last.out_features if last.mode == "column" else 0)
        arguments = (self, inp, calls, mode, self._norm(), self._activation, addend, skip)
        options = (first_microbatch, self.save_original_input, self.checkpoint, first.last_run)
        if debug.LEVEL and not torch.compiler.is_dynamo_compiling():
            self._log(block, calls, mode.precision is not None, inp)
        if self._is_bypassing(mode):
            return _bypassing(self, block, first_microbatch, *arguments, *options)
        return dense(*arguments, *options)

    def _is_bypassing(self, mode: Mode) -> bool:
        trains = torch.is_grad_enabled() or mode.checkpointed
        return (self.fuse_wgrad_accumulation or self.delay_wgrad_compute) and trains

    @_torch.disable_dynamo
    def _bypasses(self, block: list[Projection], first_microbatch: bool | None) -> tuple[Bypass, ...]:
        """For one forward."""
        weight_gradients.before_forward(self, block, first_microbatch)
        fused, delays = self.fuse_wgrad_accumulation, self.delay_wgrad_compute
        return tuple([Bypass(self._weights(each), fused, each.wgrad_queue if delays else None) for each in block])

    def _call(self, projection: Projection, parameters: Any) -> LinearCall:
        weights, scale_inv, biases = parameters
        parallel = None if projection.mode is None else self._parallel(projection)
        recast = self._is_fsdp_managed_module and len(weights) == 1
        return LinearCall(weights, scale_inv, biases, projection.slots.handle, parallel, recast)

    def _log(self, block: list[Projection], calls: tuple[LinearCall, ...], in_fp8: bool, inp: Tensor) -> None:
        for projection, call in zip(block, calls):
            weight = call.weights[0]
            how = fp8_kernels(weight) if in_fp8 else f"in {compute_dtype(self, inp, weight, None)}: GEMMs by torch.mm"
            debug.chose(f"{projection.weights[0]} {how}", subject=projection.slots.index)

    def need_backward_dw(self) -> bool:
        return self.delay_wgrad_compute

    def register_wgrad_accumulation_and_reduce_hooks(self, hook: Callable[[], object]) -> None:
        """`hook()` runs at the end of each `backward_dw`."""
        self._wgrad_hooks += (hook,)

    @debug.layer_call
    def backward_dw(self) -> None:
        """Under `delay_wgrad_compute`, add the weight gradients of the oldest backward that still lacks them.

        Under sequence parallelism, all ranks of the group call it.
        """
        gemms = self._gemms()
        if early := [each.wgrad_queue for each in gemms if each.wgrad_queue.ahead and not each.wgrad_queue]:
            for wgrad_queue in early:
                wgrad_queue.ahead -= 1
        owing = [each for each in reversed(gemms) if each.wgrad_queue]
        trained = any(weight.requires_grad for each in gemms for weight in self._weights(each))
        if self.delay_wgrad_compute and trained and not (owing or early):
            raise RuntimeError(
                f"{_torch.class_name(self)} has no backward left for backward_dw(). Call it once for each."
            )
        for projection in owing:
            projection.wgrad_queue.run_oldest(self._weights(projection))
        for hook in self._wgrad_hooks if owing else ():
            hook()

    def _parallel(self, projection: Projection) -> Parallel | None:
        if projection.mode is None:
            return None
        self._require_tp_group()
        assert self._tp is not None
        name = projection.name.rstrip("_") or self.ub_name or ""
        column = projection.mode == "column"
        return Parallel(column, bool(self.sequence_parallel), self._tp.handle, self.tp_size, self._overlap, name)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Behind `to`, `cpu` and the like. FP8 weights and their scales move, but keep their dtypes."""
        kept = set()
        for projection in self._projections:
            projection.slots.drop_cache()
            for name in () if projection.has_bias else projection.biases:
                setattr(self, name, fn(getattr(self, name)))
            if projection.storage is not None:
                kept |= {id(getattr(self, name)) for name in (*projection.weights, projection.scales)}
        return super()._apply(lambda each: stored.keeping_dtype(fn, each) if id(each) in kept else fn(each), recurse)

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for projection in self._gemms():
            destination.update(projection.slots.state_dict(prefix + projection.prefix))

    def _of_each_gemm(self, states: list[dict[str, Tensor]]) -> list[dict[str, Tensor]]:
        """From the scaling states of Transformer Engine's GEMMs."""
        return states

    def _translate_scaling_state(self, state_dict: dict[str, Tensor], prefix: str) -> None:
        """From Transformer Engine's key to ours."""
        states = self._of_each_gemm(take_scaling_states(state_dict, prefix + "_extra_state"))
        if states and len(states) != len(self._gemms()):
            raise ValueError(
                f"{prefix}_extra_state holds the scales of {len(states)} GEMMs, but {_torch.class_name(self)} has "
                f"{len(self._projections)}. Remove the key to load the weights alone."
            )
        for projection, state in zip(self._gemms(), states):
            state_dict.update({prefix + projection.prefix + key: value for key, value in state.items()})

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any, **kwargs: Any) -> None:
        conventions.check(self, args[0], prefix)
        self._check_shard(state_dict, prefix)
        self._translate_scaling_state(state_dict, prefix)
        for projection in self._projections:
            keys = [prefix + name for name in projection.weights]
            own = getattr(self, projection.weights[0] if projection.storage is None else projection.scales, None)
            stored.adapt(state_dict, keys, prefix + projection.scales, projection.storage, own)
        for projection in self._gemms():
            projection.slots.drop_cache()
            # Scales that were fitted to other weights would be stale.
            replaced = prefix + projection.weights[0] in state_dict
            projection.slots.load_state_dict(state_dict, prefix + projection.prefix, reset_if_absent=replaced)
            drop_scaling_keys(state_dict, prefix + projection.prefix)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
