"""`make_graphed_callables`: modules whose forward and backward are each one launch of a CUDA graph."""

import copy
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from distfp8._torch import disable_dynamo, hooks_of, tree_flatten
from distfp8.graph.capture import HOOK_KINDS, Capture, Options, Target, aside, warm_up
from distfp8.graph.inputs import Arguments, Bindings, stand_ins
from distfp8.graph.order import Pool, Schedule, schedule_of
from distfp8.module.arguments import refuse_unimplemented
from distfp8.module.bound import Bound
from distfp8.quantization import recompute
from distfp8.quantization.replay import rehearsing
from distfp8.quantization.slots import capturing
from distfp8.quantization.specs import checked_recipe
from distfp8.quantization.stack import active_recipe, autocast, is_calibrating
from distfp8.recipe import Recipe
from distfp8.settings import notice

_FLAG = "is_first_microbatch"
_pools: "weakref.WeakValueDictionary[Any, Pool]" = weakref.WeakValueDictionary()  # by handle


def _autocast_dtype(device: torch.device) -> torch.dtype | None:
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


def _flag_of(value: Any) -> bool | None:
    return None if value is None else bool(value)


class _Graphed:
    """Stands for a module's `forward`. `captures` are by the value of is_first_microbatch."""

    def __init__(
        self,
        target: Target,
        captures: dict[bool | None, Capture],
        bindings: Bindings,
        device: torch.device,
        caches: bool,
    ) -> None:
        self.eager, self._target, self._captures, self._bindings = target.forward, target, captures, bindings
        self._device, self._caches = device, caches
        self._grad_enabled, self._dtype = torch.is_grad_enabled(), _autocast_dtype(device)

    def __deepcopy__(self, memo: dict[int, Any]) -> Callable[..., Any]:
        """A copy of the module has other memory, so it is eager."""
        return copy.deepcopy(self.eager, memo)

    @disable_dynamo
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self._bindings.in_captured_mode():
            return self.eager(*args, **kwargs)
        if (obstacle := self._obstacle()) is None:
            others = dict(kwargs)
            capture = self._capture_for(_flag_of(others.pop(_FLAG, None)))
            tensors = self._target.arguments.tensors_of(args, others)
            if capture is not None and (obstacle := capture.obstacle(self._bindings)) is None:
                return capture.replay(self._bindings, tensors)
        notice(f"a graphed module runs eagerly {obstacle or f'unless {_FLAG} is True for just the first microbatch'}.")
        return self.eager(*args, **kwargs)

    def _obstacle(self) -> str | None:
        if capturing():
            return "inside another capture"
        if recompute.in_backward() or recompute.maybe_checkpointed():
            return "inside a checkpoint or saved-tensor hooks"
        if is_calibrating():
            return "while it is being calibrated"
        if torch.is_grad_enabled() != self._grad_enabled:
            return "unless gradients are on, or off, as they were in the capture"
        return None

    def _capture_for(self, first: bool | None) -> Capture | None:
        for name, now, captured in (
            ("recipe", active_recipe(), self._target.recipe),
            ("torch.autocast dtype", _autocast_dtype(self._device), self._dtype),
        ):
            if now is not captured and now != captured:
                raise ValueError(
                    f"A graphed module is called with the {name} {now}, but was captured with {captured}. "
                    "Use the same in both."
                )
        if self._caches and first is None:
            raise ValueError(f"A module graphed with cache_quantized_params=True needs {_FLAG}=True or False.")
        if not self._caches and first not in self._captures:
            raise ValueError(
                f"A graphed module got {_FLAG}={first}, but was captured with {next(iter(self._captures))}. "
                "To let it vary, pass cache_quantized_params=True to make_graphed_callables."
            )
        return self._captures.get(first)


def _either(**spellings: Any) -> Any:
    given = {name: value for name, value in spellings.items() if value is not None}
    if len(given) > 1:
        raise ValueError(f"{' and '.join(given)} are two names for one argument. Pass only {next(iter(given))}.")
    return next(iter(given.values()), None)


def _one_each(name: str, values: Any, count: int, kind: Any, what: str) -> list[Any]:
    if not isinstance(values, tuple | list) or len(values) != count or not all(isinstance(v, kind) for v in values):
        raise ValueError(f"{name} must hold {count} {what}: one for each module or, with _order, for each call.")
    return list(values)


def _checked_modules(modules: Sequence[Any]) -> list[nn.Module]:
    if not modules or not all(isinstance(each, nn.Module) for each in modules) or len(set(modules)) < len(modules):
        raise ValueError("modules must be an nn.Module, or a tuple of distinct ones.")
    for name, child in (named for module in modules for named in module.named_modules() if named[0]):
        if any(hooks_of(child)) or isinstance(child.forward, _Graphed):
            raise ValueError(
                f"The submodule {name} has hooks or graphs of its own, which a replay would skip. "
                "Remove them, or graph the modules around it one by one."
            )
    if any(getattr(child, "delay_wgrad_compute", False) for module in modules for child in module.modules()):
        raise ValueError(
            "A layer has delay_wgrad_compute=True, and a replay would leave backward_dw() nothing to do. "
            "Build it without."
        )
    return list(modules)


def _checked_switches(enabled: Any, modules: list[nn.Module]) -> Sequence[bool]:
    switches = enabled if isinstance(enabled, tuple | list) else [bool(enabled)] * len(modules)
    if len(switches) != len(modules):
        raise ValueError(f"enabled={switches!r} must be one bool, or one for each of the {len(modules)} modules.")
    for child in (child for module, on in zip(modules, switches) if not on for child in module.modules()):
        if isinstance(child, Bound) and child._binding is not None:
            raise ValueError(
                "A converted layer's graphs would not follow its own recipe. Pass enabled=True and that recipe, "
                "and call the module inside an autocast with it."
            )
    return switches


def _checked_hooks(hooks: Any, count: int) -> list[dict[str, Any]]:
    def fits(own: Any) -> bool:
        return isinstance(own, dict) and all(kind in HOOK_KINDS and isinstance(own[kind], dict) for kind in own)

    hooks = [None] * count if hooks is None else hooks
    if not isinstance(hooks, tuple | list) or len(hooks) != count or not all(fits(own or {}) for own in hooks):
        raise ValueError(
            f"capture_time_hooks={hooks!r} must hold, for each of the {count} modules, None or a dict from some of "
            f"{', '.join(HOOK_KINDS)} to {{id: hook}}."
        )
    return [own or {} for own in hooks]


def _device_of(modules: list[nn.Module], samples: Any) -> torch.device:
    tensors = [leaf for leaf in tree_flatten(samples)[0] if isinstance(leaf, Tensor) and leaf.is_cuda]
    devices = {tensor.device for tensor in itertools.chain(tensors, *(module.parameters() for module in modules))}
    if len(devices) != 1 or (device := next(iter(devices))).type != "cuda":
        found = ", ".join(sorted(map(str, devices))) or "none"
        raise ValueError(f"CUDA graphs need the modules and their samples on one GPU, but they are on {found}.")
    return device


def _capture(
    targets: list[Target], flags: list[list[bool | None]], schedule: Schedule, pool: Pool, options: Options
) -> list[dict[bool | None, Capture]]:
    """The whole schedule once for each of a call's flags."""
    captures: list[dict[bool | None, Capture]] = [{} for _ in targets]
    refreshing: dict[nn.Module, Capture] = {}
    for turn, (call, backward) in itertools.product(range(len(flags[0])), schedule.passes):
        target, first = targets[call], flags[call][turn]
        if backward:
            captures[call][first].capture_backward()
            continue
        source = refreshing.get(target.module) if first is False else None
        captures[call][first] = Capture(target, first, source, pool, options)
        if first:
            refreshing[target.module] = captures[call][first]
    return captures


def make_graphed_callables(
    modules: nn.Module | Sequence[nn.Module],
    sample_args: Sequence[Any],
    num_warmup_iters: int = 3,
    allow_unused_input: bool = False,
    sample_kwargs: dict[str, Any] | Sequence[dict[str, Any]] | None = None,
    fp8_enabled: bool | Sequence[bool] | None = None,
    fp8_calibrating: bool | None = None,
    fp8_recipe: Recipe | None = None,
    fp8_group: dist.ProcessGroup | None = None,
    fp8_weight_caching: bool | None = None,
    enabled: bool | Sequence[bool] | None = None,
    calibrating: bool | None = None,
    recipe: Recipe | None = None,
    amax_reduction_group: dist.ProcessGroup | None = None,
    cache_quantized_params: bool | None = None,
    _order: Sequence[int] | None = None,
    _num_layers_per_chunk: Sequence[int] | None = None,
    pool: Any = None,
    retain_graph_in_backward: bool = False,
    _reuse_graph_input_output_buffers: bool = False,
    clone_param_grads_on_return: bool = True,
    pre_warmup_hook: Callable[[], object] | None = None,
    post_warmup_hook: Callable[[], object] | None = None,
    capture_time_hooks: Sequence[dict[str, Any] | None] | None = None,
) -> Any:
    """Capture a module, or a tuple of them in the order in which they run, and return the same with graphed forwards.

    With `enabled`, call them inside an autocast with `recipe`. Leaving it updates delayed scales as ever, over its own
    `amax_reduction_group`. A result lies in the graph's memory, and lasts until the next forward of any of the modules
    up to its own. `cache_quantized_params` lets `is_first_microbatch` vary. The `fp8_*` names are older spellings.
    `capture_time_hooks` run around each pass of warm-up and capture, outside the graphs. Inside a calibrating autocast
    the modules run eagerly, whatever `calibrating` was here.

    `_order` lists a pipeline's forwards (1, 2, ...) and backwards (-1, -2, ...) by model chunk. The samples then go by
    chunk, microbatch and module, one function is returned for each, and the modules stay as they are.
    """
    refuse_unimplemented(_reuse_graph_input_output_buffers=(_reuse_graph_input_output_buffers, False))
    recipe = checked_recipe(_either(recipe=recipe, fp8_recipe=fp8_recipe))
    group = _either(amax_reduction_group=amax_reduction_group, fp8_group=fp8_group)
    autocast(True, _either(calibrating=calibrating, fp8_calibrating=fp8_calibrating), recipe, group)  # checks them
    caches = bool(_either(cache_quantized_params=cache_quantized_params, fp8_weight_caching=fp8_weight_caching))
    if not isinstance(num_warmup_iters, int) or num_warmup_iters < 0:
        raise ValueError(f"num_warmup_iters={num_warmup_iters!r} must be an integer from 0 up.")
    several = isinstance(modules, tuple | list)
    listed = _checked_modules(modules if isinstance(modules, tuple | list) else [modules])
    schedule = schedule_of(len(listed), [1, -1] if _order is None else _order, _num_layers_per_chunk)
    count, lone = len(schedule.calls), not several and _order is None
    samples = _one_each("sample_args", [sample_args] if lone else sample_args, count, tuple | list, "tuples")
    keywords = [{}] * count if sample_kwargs is None else [sample_kwargs] if lone else sample_kwargs
    keywords = [dict(each) for each in _one_each("sample_kwargs", keywords, count, dict, "dicts")]
    switches = _checked_switches(_either(enabled=enabled, fp8_enabled=fp8_enabled), listed)
    hooks, device = _checked_hooks(capture_time_hooks, len(listed)), _device_of(listed, (samples, keywords))

    targets, flags = [], list[list[bool | None]]()
    for call, args, kwargs in zip(schedule.calls, samples, keywords):
        module, given = listed[call.module], _flag_of(kwargs.pop(_FLAG, None))
        eager = module.forward.eager if isinstance(module.forward, _Graphed) else module.forward
        own_recipe = recipe if switches[call.module] else None
        targets.append(Target(module, eager, own_recipe, Arguments(args, kwargs, device), hooks[call.module]))
        flags.append([given] if not caches else [True, False] if schedule.microbatches == 1 else [call.microbatch == 0])
    options = Options(device, allow_unused_input, retain_graph_in_backward, clone_param_grads_on_return)
    handle = torch.cuda.graph_pool_handle() if pool is None else pool
    shared = _pools.setdefault(handle, Pool(handle))
    if pre_warmup_hook is not None:
        pre_warmup_hook()
    with aside(device), rehearsing():
        for target, values in zip(targets, flags):
            with stand_ins([target.module], scratch=True):
                for _, first in itertools.product(range(num_warmup_iters), values):
                    warm_up(target, first, options)
        if post_warmup_hook is not None:
            post_warmup_hook()
        with stand_ins(listed, scratch=False):
            captures = _capture(targets, flags, schedule, shared, options)

    bindings = {module: Bindings(module) for module in listed}
    graphed = [_Graphed(each, found, bindings[each.module], device, caches) for each, found in zip(targets, captures)]
    if _order is not None:
        return tuple(graphed)
    for module, forward in zip(listed, graphed):
        module.forward = forward
    return tuple(listed) if several else listed[0]
