"""Router."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from distfp8.derivatives import refuse_transforms, with_value
from distfp8.functional.inputs import check_sizes, compute_dtype, described
from distfp8.functional.reports import LastRun
from distfp8.functional.router import (
    Routes,
    Routing,
    balancing_loss,
    logits_of,
    probabilities_of,
    route,
    routing_map_of,
)
from distfp8.functional.tally import Tally, noted
from distfp8.module.arguments import factory_of
from distfp8.module.base import ParameterLayer
from distfp8.module.projection import InitMethod, laid_out_as
from distfp8.quantization.stack import active_mode, constant
from distfp8.quantization.stored import keeping_dtype
from distfp8.tensor_parallel.operations import sum_gradient


def draw(weight: Tensor, init_method: InitMethod | None) -> None:
    """Of a weight that every rank holds whole."""
    values = torch.empty(weight.shape, dtype=torch.promote_types(weight.dtype, torch.float32), device=weight.device)
    if init_method is None:
        values.normal_(0, 0.023)
    else:
        init_method(values)
    weight.copy_(laid_out_as(weight, values))


class Router(ParameterLayer):
    """Chooses `top_k` experts for each token, and weighs them. It never runs in FP8, and its logits are FP32.

    `normalize` makes a token's weights add up to `scaling_factor`, and is the default unless `top_k` is 1. With
    `num_groups`, experts are taken from the `top_groups` groups whose best `group_scores` scores have the largest sum.

    `balancing_loss` is that loss's coefficient, and needs `add_balancing_loss`. With an `expert_bias_rate` the buffer
    `expert_bias` is added to the scores for the choice, and `update_expert_bias` moves it by so much.
    """

    expert_bias: Tensor | None

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        top_k: int,
        *,
        score_function: str = "softmax",
        normalize: bool | None = None,
        scaling_factor: float = 1.0,
        num_groups: int | None = None,
        top_groups: int | None = None,
        group_scores: int = 2,
        bias: bool = False,
        balancing_loss: float | None = None,
        expert_bias_rate: float | None = None,
        tp_group: dist.ProcessGroup | None = None,
        tp_size: int = 1,
        sequence_parallel: bool = False,
        init_method: InitMethod | None = None,
        params_dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__(tp_group, tp_size)
        check_sizes(num_experts=num_experts, hidden_size=hidden_size, top_k=top_k)
        for name, rate in (("balancing_loss", balancing_loss or 0), ("expert_bias_rate", expert_bias_rate or 0)):
            if isinstance(rate, bool) or not isinstance(rate, int | float) or not 0 <= rate < math.inf:
                raise ValueError(f"{name}={rate!r} must be a number from 0 up, such as 0.001.")
        normalize = top_k > 1 if normalize is None else normalize
        routing = Routing(top_k, score_function, normalize, scaling_factor, num_groups, top_groups, group_scores)
        self.routing, self.num_experts, self.hidden_size = routing.checked(num_experts), num_experts, hidden_size
        self.balancing_loss, self.expert_bias_rate, self.init_method = balancing_loss, expert_bias_rate, init_method
        self.sequence_parallel = bool(sequence_parallel) if self.tp_size > 1 else None
        self._tally, self._last_run, factory = Tally(num_experts), LastRun(), factory_of(params_dtype, device)
        self.weight = nn.Parameter(torch.empty(num_experts, hidden_size, **factory))
        self.register_parameter("bias", nn.Parameter(torch.empty(num_experts, **factory)) if bias else None)
        offsets = torch.empty(num_experts, dtype=torch.float32, device=factory["device"])
        self.register_buffer("expert_bias", None if expert_bias_rate is None else offsets)
        self._initialise()

    @property
    def top_k(self) -> int:
        return self.routing.top_k

    @property
    def _balances(self) -> bool:
        return self.training and bool(self.balancing_loss or self.expert_bias_rate)

    def _draw(self) -> None:
        draw(self.weight, self.init_method)
        for each in (self.bias, self.expert_bias):
            if isinstance(each, Tensor):
                each.zero_()

    def _tags(self) -> dict[str, dict[str, Any]]:
        tags = {} if self.sequence_parallel is None else {"sequence_parallel": self.sequence_parallel}
        return dict.fromkeys(self._parameters, tags)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"_last_run": LastRun()})

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """In 16 bits, the bias would soon be too coarse for its steps."""
        kept = self.expert_bias
        return super()._apply(lambda each: keeping_dtype(fn, each) if each is kept else fn(each), recurse)

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        if self.expert_bias is not None:
            self.expert_bias = self.expert_bias.float()  # `assign=True` takes the file's dtype

    def forward(self, inp: Tensor, padding_mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Indices and weights, both [..., top_k]. A token whose `padding_mask` is True goes to no expert: its indices
        are -1 and its weights 0, and balancing leaves it out."""
        refuse_transforms("a Router", inp, self.weight)
        x = inp.to(compute_dtype(self, inp, self.weight, self.hidden_size)).reshape(-1, self.hidden_size)
        padding = None if padding_mask is None else _column(padding_mask, inp)
        self._last_run.note_linear(None, x, False)
        logits = logits_of(x, self.weight, self._parameters["bias"])
        index, weights, _ = routes = route(logits, self.routing, self.expert_bias)
        if self._balances and (torch.is_grad_enabled() or active_mode(self).checkpointed):
            weights = self._balanced(logits, routes, padding)
        if padding is not None:
            index, weights = index.masked_fill(padding, -1), weights.masked_fill(padding, 0)
        return index.view(*inp.shape[:-1], self.top_k), weights.view(*inp.shape[:-1], self.top_k)

    def _balanced(self, logits: Tensor, routes: Routes, padding: Tensor | None) -> Tensor:
        load, loss = _sums(routing_map_of(routes.top_k_index, self.num_experts, logits.dtype), padding), None
        if self.balancing_loss:
            probabilities = probabilities_of(logits, self.routing.score_function, routes.scores)
            loss = self._loss(probabilities, load, padding, constant(self.balancing_loss))
        return noted(routes.top_k_weights, self._tally, loss, load if self.expert_bias_rate else None)

    def _loss(self, probabilities: Tensor, load: Tensor, padding: Tensor | None, coefficient: float) -> Tensor:
        """Of all the tokens of the ranks that share these sequences. Tensor-parallel ranks' gradients add up to its
        gradient. Context-parallel ranks' have that as their mean, as those of their own losses do."""
        self._require_tp_group()
        sums = _sums(probabilities, padding)
        if groups := self._workspaces(bool(self.sequence_parallel)):
            totals = torch.stack([sums.detach(), load])
            for group in groups:
                totals = sum_gradient(totals, group.handle)
            sums, load = with_value(sums * self._cp.size, totals[0]), totals[1]
        known = padding is None and not groups  # to the host, which saves launches
        tokens = max(probabilities.shape[0], 1) if known else (load.sum() / self.top_k).clamp(min=1)
        return balancing_loss(sums, load, tokens, self.num_experts, self.top_k, coefficient)

    def extra_repr(self) -> str:
        return f"{self.num_experts}, {self.hidden_size}, {self.top_k}, score_function={self.routing.score_function!r}"


def _sums(values: Tensor, padding: Tensor | None) -> Tensor:
    return (values if padding is None else values.masked_fill(padding, 0)).sum(0)


def _column(mask: Any, inp: Tensor) -> Tensor:
    if not isinstance(mask, Tensor) or (mask.dtype, mask.shape, mask.device) != (
        torch.bool,
        inp.shape[:-1],
        inp.device,
    ):
        raise ValueError(
            f"padding_mask is {described(mask)}, but must be torch.bool {list(inp.shape[:-1])} on {inp.device}, with "
            "True at this rank's padding."
        )
    return mask.reshape(-1, 1)
