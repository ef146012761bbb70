"""`FusedAdam`, with Transformer Engine's arguments."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from distfp8._torch import class_name, foreach_add_, local
from distfp8.distributed.gradients.clip import measured, scale_down
from distfp8.functional.inputs import check_choice
from distfp8.kernels import adam
from distfp8.quantization.slots import capturing

__all__ = ["FusedAdam"]

_MOMENTS, _MASTER = ("exp_avg", "exp_avg_sq"), "master_param"
_WIDTHS = (torch.float32, torch.bfloat16, torch.float16)
_LACKING = ("amsgrad", "maximize")


class _Storage(NamedTuple):
    moments: tuple[torch.dtype, ...]
    master_weights: bool
    remainders: bool

    def dtypes(self, parameter: Tensor) -> dict[str, torch.dtype]:
        """Of its state. FP16's range is too short for a moment, and for the bits of stochastic rounding."""
        wide = torch.promote_types(parameter.dtype, torch.float32)
        found = {name: wide if own.itemsize == 4 else torch.bfloat16 for name, own in zip(_MOMENTS, self.moments)}
        if parameter.dtype == torch.bfloat16 and self.master_weights:
            found[_MASTER] = torch.int16 if self.remainders else wide
        elif parameter.dtype == torch.float16:
            found[_MASTER] = wide
        return found


def _check_group(group: dict[str, Any]) -> None:
    if lacking := [name for name in _LACKING if group.get(name)]:
        raise ValueError(f"FusedAdam has no {lacking[0]}=True. Use torch.optim.AdamW for that.")
    if negative := [name for name in ("lr", "eps", "weight_decay") if not group[name] >= 0]:
        raise ValueError(f"{negative[0]}={group[negative[0]]} must be at least 0.")
    if len(group["betas"]) != 2 or not all(0 <= each < 1 for each in group["betas"]):
        raise ValueError(f"betas={group['betas']} must be two numbers, each at least 0 and below 1.")


def _fitted(saved: Tensor, parameter: Tensor, dtype: torch.dtype) -> Tensor:
    """It is copied only if it must be, since a device may have no room for the state twice."""
    if getattr(saved, "placements", None) != getattr(parameter, "placements", None):
        raise ValueError("The saved state is not split as its parameter is. Load it with load_sharded_checkpoint.")
    own, weight = local(saved), local(parameter)
    if (own.dtype, own.device) == (dtype, weight.device):
        return saved
    own, fitted = own.to(weight.device), torch.empty_like(parameter, dtype=dtype)
    if (own.dtype == torch.int16) != (dtype == torch.int16):
        own = adam.remainder(own.float(), weight) if dtype == torch.int16 else adam.exact(weight, own)
    local(fitted).copy_(own)
    return fitted


class FusedAdam(Optimizer):
    """AdamW, or Adam with `adam_w_mode=False`, that computes in FP32 and loses no small update of a 16-bit weight.

    A BF16 weight is rounded stochastically, or with `master_weights` has a copy in FP32, of which
    `store_param_remainders` keeps only the bits that the weight lacks. An FP16 weight always has the copy. 16-bit
    moments are BF16, rounded stochastically. `capturable` makes `lr` a tensor, which a CUDA graph's replays follow.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        bias_correction: bool = True,
        adam_w_mode: bool = True,
        capturable: bool = False,
        master_weights: bool = False,
        master_weight_dtype: torch.dtype = torch.float32,
        exp_avg_dtype: torch.dtype = torch.float32,
        exp_avg_sq_dtype: torch.dtype = torch.float32,
        use_decoupled_grad: bool = False,
        store_param_remainders: bool = False,
        set_grad_none: bool | None = None,
    ) -> None:
        check_choice("master_weight_dtype", master_weight_dtype, (torch.float32, torch.float16))
        check_choice("exp_avg_dtype", exp_avg_dtype, _WIDTHS)
        check_choice("exp_avg_sq_dtype", exp_avg_sq_dtype, _WIDTHS)
        remainders = store_param_remainders or master_weight_dtype == torch.float16
        self._storage = _Storage((exp_avg_dtype, exp_avg_sq_dtype), master_weights, remainders)
        self.adam_w_mode, self.capturable, self.use_decoupled_grad = adam_w_mode, capturable, use_decoupled_grad
        self.set_grad_none = set_grad_none
        self._divisor: Tensor | None = None  # of the next step's gradients
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        _check_group(defaults | {"amsgrad": amsgrad})
        super().__init__(params, defaults | {"bias_correction": bias_correction})

    def __getstate__(self) -> dict[str, Any]:
        own = ("_storage", "_divisor", "adam_w_mode", "capturable", "use_decoupled_grad", "set_grad_none")
        return super().__getstate__() | {name: getattr(self, name) for name in own}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        _check_group(self.defaults | param_group)
        super().add_param_group(param_group)
        if self.capturable and (group := self.param_groups[-1])["params"]:
            group["lr"] = torch.tensor(float(group["lr"]), dtype=torch.float32, device=group["params"][0].device)

    def _parameters(self) -> list[Any]:
        return [each for group in self.param_groups for each in group["params"]]

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        set_to_none = self.set_grad_none is not False if set_to_none is None else set_to_none
        self._divisor = None
        super().zero_grad(set_to_none)
        for parameter in self._parameters() if self.use_decoupled_grad else ():
            gradient = getattr(parameter, "decoupled_grad", None)
            parameter.decoupled_grad = None if set_to_none or gradient is None else gradient.zero_()

    @torch.no_grad()
    def clip_grad_norm_(self, model: nn.Module, max_norm: float, mesh: DeviceMesh | None = None) -> Tensor:
        """As `distfp8.clip_grad_norm_`, but the next step scales this optimizer's gradients as it reads them."""
        if self.use_decoupled_grad:
            raise ValueError("clip_grad_norm_ measures grad, which use_decoupled_grad=True does not read.")
        (norm, gradients), own = measured(model, max_norm, mesh), set(map(id, self._parameters()))
        if strays := own - gradients.keys():
            raise ValueError(f"{len(strays)} of this optimizer's parameters are not in the {class_name(model)}.")
        scale_down([each for key, each in gradients.items() if key not in own], norm, max_norm)
        self._divisor = ((norm + 1e-6) / max_norm).clamp(min=1.0)
        return norm

    def _gradient(self, parameter: Any) -> Tensor | None:
        gradient = getattr(parameter, "decoupled_grad", None) if self.use_decoupled_grad else parameter.grad
        if gradient is None:
            return None
        if gradient.is_sparse or gradient.is_complex():
            raise ValueError(f"FusedAdam takes dense, real gradients, and not {gradient.layout} {gradient.dtype}.")
        if isinstance(gradient, DTensor) and gradient.placements != parameter.placements:
            gradient = gradient.redistribute(placements=parameter.placements)
        if (gradient := local(gradient)).shape != (shape := local(parameter).shape):
            raise ValueError(f"A parameter of shape {list(shape)} has a gradient of shape {list(gradient.shape)}.")
        return gradient

    def _state(self, parameter: Tensor) -> dict[str, Any]:
        """A master of zeros yields to its weight."""
        state = self.state[parameter]
        if "step" not in state:
            if capturing():
                raise RuntimeError("Each replay would reset FusedAdam's state. Take one step before the capture.")
            state["step"] = torch.zeros((), dtype=torch.float32, device=local(parameter).device)
        for name, dtype in self._storage.dtypes(parameter).items():
            if name not in state:
                state[name] = torch.zeros_like(parameter, dtype=dtype)
        return state

    def _operands(self, parameter: Tensor, gradient: Tensor) -> adam.Operands:
        state = self._state(parameter)
        first, second, master = (local(state.get(name)) for name in (*_MOMENTS, _MASTER))  # type: ignore[arg-type]
        return adam.Operands(local(parameter), gradient, first, second, master, state["step"])

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        batches = defaultdict[tuple[int, torch.device], list[adam.Operands]](list)
        for number, group in enumerate(self.param_groups):
            for parameter in group["params"]:
                if (gradient := self._gradient(parameter)) is not None:
                    batches[number, gradient.device].append(self._operands(parameter, gradient))
        divisor, self._divisor = self._divisor, None
        for (number, device), batch in batches.items():
            lr, *numbers = (self.param_groups[number][name] for name in ("lr", "betas", "eps", "weight_decay"))
            lr = lr.to(device, torch.float32) if isinstance(lr, Tensor) else lr
            corrects = self.param_groups[number]["bias_correction"]
            foreach_add_([each.step for each in batch], 1)
            settings = adam.Settings._make([lr, *numbers, self.adam_w_mode, corrects])
            adam.adam(batch, settings, None if divisor is None else divisor.to(device, torch.float32))
        return loss

    def _loaded(self, parameter: Tensor, saved: dict[str, Any], group: dict[str, Any]) -> dict[str, Tensor]:
        """Transformer Engine counts a group's steps, and torch a parameter's."""
        step, dtypes = saved.get("step", group.get("step")), self._storage.dtypes(parameter)
        if step is None or any(getattr(saved.get(name), "shape", None) != parameter.shape for name in _MOMENTS):
            raise ValueError(f"The state of a parameter of shape {list(parameter.shape)} is not Adam's, of that shape.")
        state = {name: _fitted(saved[name], parameter, dtype) for name, dtype in dtypes.items() if name in saved}
        return state | {"step": torch.tensor(float(step), dtype=torch.float32, device=local(parameter).device)}

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Its own, Transformer Engine's or `torch.optim.AdamW`'s. torch would round the state to the weights' dtype."""
        groups, states = [self.defaults | each for each in state_dict["param_groups"]], {}
        for own, group in zip(self.param_groups, groups):
            _check_group(group)
            for parameter, number in zip(own["params"], group["params"]):
                if saved := state_dict["state"].get(number):
                    states[parameter] = self._loaded(parameter, saved, group)
        rates = [each["lr"] for each in self.param_groups]
        super().load_state_dict({"state": {}, "param_groups": groups})
        self.state.update(states)
        for group, rate in zip(self.param_groups, rates):
            group.pop("step", None)
            if isinstance(rate, Tensor):
                group["lr"] = rate.fill_(float(group["lr"]))
