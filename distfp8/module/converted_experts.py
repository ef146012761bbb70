"""A module of transformers' experts interface that runs as our Experts, by a change of its class.

The interface says what such a module computes: for each route, down(gate(up(x))), perhaps with a norm after it.
"""

import functools
import inspect
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.distributed.fsdp import FSDPModule

from distfp8 import _torch
from distfp8.functional import collectives
from distfp8.functional.grouped import GroupedCall, grouped
from distfp8.functional.inputs import compute_dtype
from distfp8.functional.mixture import ExpertsCall, check_routes, mixture, plus_bias
from distfp8.kernels.activation import is_gated
from distfp8.module.bound import Borrowed, Bound, adopt, weight_obstacle
from distfp8.module.experts import Experts
from distfp8.module.gates import Gate, gate_of
from distfp8.module.projection import Projection, Shape
from distfp8.module.projection_layer import ProjectionLayer
from distfp8.module.spread import spread
from distfp8.permutation import moe_permute, moe_unpermute
from distfp8.quantization.agreement import linears
from userbuffers.workspace import Workspace

GEMMS = "fc1_", "fc2_"  # the prefixes of their scaling keys

_INTERFACE = "transformers.integrations.moe"


def is_experts(module: nn.Module) -> bool:
    """Whether transformers' `use_experts_implementation` has decorated its class, or one that this derives from."""
    return hasattr(type(module), "_apply_gate") and {"has_bias", "is_transposed"} <= vars(module).keys()


def weights_of(experts: nn.Module) -> tuple[str, str]:
    """Their names. A bias's is its weight's, with `_bias`."""
    return "gate_up_proj" if getattr(experts, "has_gate", True) else "up_proj", "down_proj"


def stacked_names(experts: nn.Module) -> list[str]:
    """Of the parameters that have a first dimension for the experts."""
    return [name + end for name in weights_of(experts) for end in ("", "_bias")[: 1 + bool(experts.has_bias)]]


def _has_norm(experts: nn.Module) -> bool:
    return getattr(experts, "has_post_expert_norm", False)


def _activation_of(experts: Any) -> Any:
    return experts._apply_gate if getattr(experts, "has_gate", True) else experts.act_fn


def _fusable_gate(experts: Any) -> Gate | None:
    """None too if a hook waits for the activation's call."""
    if _has_norm(experts) or any(any(_torch.hooks_of(each)) for each in list(experts.modules())[1:]):
        return None
    gate = gate_of(_activation_of(experts))
    return gate if gate is not None and is_gated(gate.activation) == getattr(experts, "has_gate", True) else None


def experts_obstacle(module: nn.Module) -> str | None:
    """Why these experts cannot be converted, if they cannot."""
    if isinstance(module, ConvertedExperts):
        return None
    if "forward" in vars(module) or getattr(type(module).forward, "__globals__", {}).get("__name__") != _INTERFACE:
        return "its forward was replaced"
    if reason := next(filter(None, (weight_obstacle(module, name, 3) for name in weights_of(module))), None):
        return reason
    if _has_norm(module) and not hasattr(module, "_apply_post_expert_norm"):
        return "it does not say how its norm is applied"
    held = {name.removeprefix("parametrizations.").partition(".")[0] for name, _ in module.named_parameters()}
    if (others := sorted(held - {*stacked_names(module)})) and _fusable_gate(module) is not None:
        return f"transformers' experts interface has no place for its {', '.join(others)}"
    return None


class ConvertedExperts(Bound, Experts):
    """It is fused if its activation is one of ours. Otherwise that runs as it was written, between two FP8 GEMMs."""

    has_bias: bool
    is_transposed: bool
    gate: Gate | None
    down_proj: Tensor
    _apply_post_expert_norm: Any

    _ep, capacity = None, None
    _sharers: Workspace | None = None

    @staticmethod
    def of(module: Any) -> "ConvertedExperts":
        if not isinstance(module, ConvertedExperts):
            projections: list[Projection] = []
            for gemm, name in zip(GEMMS, weights_of(module)):
                count, *sizes = getattr(module, name).shape
                features = sizes if module.is_transposed else sizes[::-1]
                projections.append(Borrowed(gemm, name, Shape.of(features[0], features[1], None, None)))
            usual = {"num_experts": count, "hidden_size": features[1], "ffn_hidden_size": features[0], "name": None}
            vars(module).update(usual | vars(module), num_local_experts=count, gate=_fusable_gate(module))
            adopt(module, _converted_class, projections)
        return module

    def spread_over(self, group: dist.ProcessGroup) -> None:
        """Keep this rank's share of the experts, whose number the group's size divides."""
        for name in stacked_names(self):
            own = (whole := getattr(self, name)).detach().chunk(group.size())[group.rank()]
            self.register_parameter(name, nn.Parameter(own.clone(), whole.requires_grad))
        self._ep, self.num_local_experts = Workspace.of(group), self.num_local_experts // group.size()
        spread(self, group, stacked_names(self))
        self._groups_changed()

    def share(self, ranks: Workspace) -> None:
        """These ranks are called alike, and each computes a share of the local experts. The caller cuts the stacks."""
        self._sharers = ranks

    def __setattr__(self, name: str, value: Any) -> None:
        """For a compiled forward, which cannot see that a limit or an activation has changed."""
        super().__setattr__(name, value)
        if not isinstance(value, Tensor) and not is_dynamo_compiling():
            self._recognise()

    @_torch.disable_dynamo
    def _recognise(self) -> None:
        if not _torch.any_global_hooks():  # which would be given symbols
            vars(self)["gate"] = _fusable_gate(self)

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:  # type: ignore[override]
        """As the original's, whose classes name the tokens, their experts and their weights in different ways."""
        x, index, weights = self._arguments(*args, **kwargs) if kwargs else args
        check_routes(x, index, weights)
        if not is_dynamo_compiling():
            self._recognise()
        tokens = x.to(compute_dtype(self, x, self.down_proj, self._projections[0].in_features))
        routed = self._routed if self._sharers is None else self._shared
        out = routed(tokens.flatten(0, -2), index.flatten(0, -2), weights.flatten(0, -2)).to(x).view(x.shape)
        # Some models add their shared experts in place, which on a view would drop FSDP2's hook for the backward.
        return out.clone() if isinstance(self, FSDPModule) else out

    def _arguments(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        return inspect.signature(self._original.forward).bind(self, *args, **kwargs).args[1:]

    def _stacks(self) -> list[tuple[Tensor, Any]]:
        """Each GEMM's weight and bias."""
        names = weights_of(self)
        return [(getattr(self, name), getattr(self, f"{name}_bias") if self.has_bias else None) for name in names]

    @_torch.disable_dynamo
    def _shared(self, x: Tensor, index: Tensor, weights: Tensor) -> Tensor:
        """The experts that are left to this rank, and to the others of its expert-parallel group, are numbered anew."""
        ranks: Any = self._sharers
        count = self.num_local_experts // ranks.size
        share = index // count
        own = (share // ranks.size * count + index % count).where(share % ranks.size == ranks.rank, -1)
        x, weights = collectives.shared(x, ranks.handle), collectives.shared(weights, ranks.handle)
        return collectives.summed(self._routed(x, own, weights), ranks.handle)

    def _routed(self, x: Tensor, index: Tensor, weights: Tensor) -> Tensor:
        if (gate := self.gate) is None:
            return (self._unfused if self._ep is None else self._unfused_among_ranks)(x, index, weights)
        (fc1, fc2), ((up, up_bias), (down, down_bias)) = self._projections, self._stacks()
        group, handles = None if self._ep is None else self._ep.handle, (fc1.slots.handle, fc2.slots.handle)
        addend = None if down_bias is None else plus_bias(None, x, index, weights, down_bias, group)
        layout = gate.interleaved, self.is_transposed, self._is_fsdp_managed_module
        call = ExpertsCall(up, down, up_bias, gate.activation, handles, *layout, group, self.capacity)
        return mixture(self, x, index, weights, call, self._mode(), addend, None, fc1.last_run)

    def _unfused(self, x: Tensor, index: Tensor, weights: Tensor) -> Tensor:
        """`index` counts this rank's experts."""
        (fc1, fc2), (up, down), mode = self._projections, self._stacks(), self._mode()
        count = len(up[0])
        routed = (index >= 0) & (index < count)
        experts = index.where(routed, count).flatten().sort().values  # of each row
        counts = torch.searchsorted(experts, torch.arange(count + 1, dtype=index.dtype, device=x.device)).diff()

        def linear(rows: Tensor, gemm: Projection, weight: Tensor, bias: Tensor | None) -> Tensor:
            call = GroupedCall((weight,), bias, gemm.slots.handle, self.is_transposed, spare_rows=True)
            call = call._replace(recast=self._is_fsdp_managed_module)
            return grouped(self, rows, counts, call, mode, None, gemm.last_run)

        rows, row_map = moe_permute(x, index.where(routed, -1), map_type="index")
        rows = linear(_activation_of(self)(linear(rows, fc1, *up)).to(x.dtype), fc2, *down)
        if _has_norm(self):
            rows = self._apply_post_expert_norm(rows, self._in_whole_model(experts.clamp(max=count - 1), count))
        return moe_unpermute(rows.to(x.dtype), row_map, weights, map_type="index")

    def _in_whole_model(self, experts: Tensor, count: int) -> Tensor:
        """The indices of these of this rank's `count` experts."""
        return experts + self.local_experts.start + (0 if self._sharers is None else self._sharers.rank * count)

    @_torch.disable_dynamo
    def _unfused_among_ranks(self, x: Tensor, index: Tensor, weights: Tensor) -> Tensor:
        """Each rank takes all their tokens through its own experts."""
        ep: Any = self._ep
        slots, tokens = self._projections[0].slots, len(x)
        padding = (0, 0, 0, max(1, linears(ep).agree(slots.index, "a forward", number=tokens)) - tokens)
        x, weights = (collectives.gathered(F.pad(each, padding), ep.handle) for each in (x, weights))
        index = ep.gathered(F.pad(index, padding, value=-1)) - ep.rank * len(self.down_proj)
        return collectives.scattered(self._unfused(x, index, weights), ep.handle)[:tokens]

    def extra_repr(self) -> str:
        sizes = f"{self.num_experts}, {self._projections[0].in_features}, {self._projections[1].in_features}"
        return f"{sizes}, recipe={self._recipe_name()}, fused={self.gate is not None}, ep_size={self.ep_size}"

    def __setstate__(self, state: dict[str, Any]) -> None:
        """An activation's index is this process's own."""
        ProjectionLayer.__setstate__(self, state)
        self.bind(self._binding)
        vars(self)["gate"] = None
        self._recognise()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _blank, (self._original,), self.__getstate__()


@functools.cache
def _converted_class(original: type) -> type:
    return type(original.__name__, (ConvertedExperts, original), {"_original": original, "__module__": __name__})


def _blank(original: type) -> Any:
    return object.__new__(_converted_class(original))
