"""A transformers model's losses, as one rank's shares of the whole batch's.

The load-balancing loss is experts x sum(f x p), where f is the fraction of tokens that chose an expert and p its mean
probability. Only p has a gradient, so the ranks pool f, and each adds its own tokens' part of p.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from distfp8.distributed.gradients.shares import Counted, as_share, plain
from userbuffers.workspace import Workspace

_FUNCTION, _USUAL = "load_balancing_loss_func", ["gate_logits", "num_experts", "top_k", "attention_mask"]
_MARK = "_distfp8_batch"


@dataclass
class Batch:
    """It travels with a shard's mask, which is all that the load-balancing loss is given, and with its labels."""

    real: Any  # [1, this rank's tokens], False at padding; only for a model with experts
    tokens: int  # of all ranks
    targets: int  # of all ranks
    workspaces: list[Workspace]
    counted: Counted | None
    count: Any = None  # the targets of all the step's microbatches

    def shared(self, loss: Tensor) -> Any:
        return loss if self.counted is None else as_share(loss, self.counted.handle)

    def weighed(self, loss: Tensor) -> Any:
        """As this batch's part among the microbatches."""
        return self.shared(loss if self.count is None else loss * self.targets / self.count)

    def attach(self, model: Any, *tensors: Tensor) -> None:
        """transformers has no hook here, and PEFT calls a model's forward past any of torch's."""
        for tensor in tensors:
            vars(tensor)[_MARK] = self
        source = _source_of(model)
        if source is not None and not hasattr(original := getattr(source, _FUNCTION), _MARK):
            setattr(source, _FUNCTION, _shared(original))
        if model.can_generate() and not isinstance(model.loss_function, _Counting):
            model.loss_function = _Counting(model.loss_function)

    def __reduce__(self) -> tuple[Any, ...]:
        """Groups cannot be stored."""
        return type(None), ()

    @torch.compiler.disable
    def share(self, gate_logits: Any, experts: int, top_k: int) -> Tensor:
        real = self.real.view(-1, 1).float()
        chosen, probabilities = real.new_zeros(experts), real.new_zeros(experts)
        for logits in gate_logits:
            weights = logits.to(real.device).softmax(-1)
            chosen.index_add_(0, weights.topk(top_k).indices.flatten(), real.expand(-1, top_k).flatten())
            probabilities = probabilities + (weights.float() * real).sum(0)
        for workspace in self.workspaces:
            workspace.agree("a load-balancing loss")
            workspace.sum_(chosen)
        rows = self.tokens * len(gate_logits)
        return experts * (chosen / rows * probabilities / rows).sum()


def _source_of(model: Any) -> Any:
    """The Python module whose function the model's forward calls, if it has such a loss."""
    modules = (sys.modules.get(kind.__module__) for kind in type(model).__mro__)
    return next((module for module in modules if hasattr(module, _FUNCTION)), None)


def has_balancing_loss(model: Any) -> bool:
    return _source_of(model) is not None


class _Counting:
    """The language-model loss. It runs first, and alone sees the count, which may be the caller's own."""

    def __init__(self, loss_function: Callable[..., Tensor]) -> None:
        self.loss_function = loss_function

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        if (batch := getattr(kwargs.get("shift_labels"), _MARK, None)) is None:
            return self.loss_function(*args, **kwargs)
        batch.count = kwargs["num_items_in_batch"] = plain(kwargs.get("num_items_in_batch"))
        return batch.shared(self.loss_function(*args, **kwargs))  # type: ignore[no-any-return]


def loss_holder(model: Any) -> Any:
    """The object whose `loss_function` computes the model's loss, whether or not a shard has been made for it."""
    return model.loss_function if isinstance(model.loss_function, _Counting) else model


def _shared(original: Callable[..., Any]) -> Callable[..., Any]:
    """For any other mask than a shard's, it is the original."""
    names = list(inspect.signature(original).parameters)

    @functools.wraps(original)
    def loss(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip(names, args)) | kwargs
        batch = getattr(given.get("attention_mask"), _MARK, None)
        if batch is None or not isinstance(given.get("gate_logits"), tuple):
            return original(*args, **kwargs)
        if names == _USUAL:
            return batch.weighed(batch.share(*(given[name] for name in _USUAL[:3])))
        own = original(**given | {"attention_mask": batch.real}).nan_to_num()  # a formula that we cannot pool
        return batch.weighed(own * batch.real.sum() / batch.tokens)

    vars(loss)[_MARK] = None
    return loss
