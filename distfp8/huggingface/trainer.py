"""transformers' Trainer, and its subclasses, with a model that was prepared on a mesh.

The Trainer is shown a data-parallel job with one process for each replica, and a model that it need not wrap. It has no
hook for that, so a Trainer that is given such a model becomes an instance of a subclass.
"""

import functools
import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from distfp8 import _torch
from distfp8.distributed.gradients.clip import clip_grad_norm_
from distfp8.distributed.gradients.groups import workspaces_of
from distfp8.huggingface.forwards import setting
from distfp8.serialization.load import load_sharded_checkpoint
from distfp8.serialization.save import save_sharded_checkpoint

_FOLDER, _SCHEDULER = "sharded", "scheduler"
_OWN_PARALLELISM = ("fsdp", "deepspeed", "parallelism_config")


def _becomes(instance: Any, ours: type) -> None:
    instance.__class__ = _joined(ours, instance.__class__)


@functools.cache
def _joined(ours: type, theirs: type) -> type:
    return type(theirs.__name__, (ours, theirs), {"__module__": theirs.__module__})


class _Replicas:
    """Of an Accelerator."""

    _prepared: Any
    _model: nn.Module

    @property
    def _groups(self) -> list[Any]:
        return [each for name, each in workspaces_of(self._prepared.mesh).items() if name.startswith("dp")]

    @property
    def num_processes(self) -> int:
        return functools.reduce(lambda count, each: count * each.size, self._groups, 1)

    @property
    def process_index(self) -> int:
        return functools.reduce(lambda index, each: index * each.size + each.rank, self._groups, 0)

    def gather(self, tensor: Any) -> Any:
        def gathered(own: Tensor) -> Tensor:
            own = torch.atleast_1d(own).contiguous()
            for workspace in reversed(self._groups):
                dist.all_gather(parts := [torch.empty_like(own) for _ in workspace.ranks], own, workspace.group)
                own = torch.cat(parts)
            return own

        return _torch.tree_map_only(Tensor, gathered, tensor)

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        def reduced(own: Tensor) -> Tensor:
            every = self.gather(own[None])
            return (every.mean(0) if reduction == "mean" else every.sum(0)) * scale

        return _torch.tree_map_only(Tensor, reduced, tensor)

    def prepare_model(self, model: nn.Module, device_placement: Any = None, evaluation_mode: bool = False) -> Any:
        """In that mode it adds mixed precision, and no wrapper."""
        if model is self._model:
            device_placement, evaluation_mode = False, True
        return super().prepare_model(model, device_placement, evaluation_mode)  # type: ignore[misc]

    def clip_grad_norm_(self, _parameters: Any, max_norm: float, norm_type: float = 2) -> Tensor:
        self.unscale_gradients()  # type: ignore[attr-defined]
        return clip_grad_norm_(self._model, max_norm, self._prepared.mesh)


class _OnMesh:
    """Of a Trainer."""

    _prepared: Any
    accelerator: Any
    args: Any
    lr_scheduler: Any
    model: Any
    optimizer: Any

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()  # type: ignore[misc]
        _becomes(self.accelerator, _Replicas)
        vars(self.accelerator).update(_prepared=self._prepared, _model=self._given)  # type: ignore[attr-defined]
        self.accelerator.dataloader_config.dispatch_batches = False  # which would deal to every rank

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """It is there, and `to` would swap FSDP2's parameters."""

    def get_total_train_batch_size(self, args: Any) -> int:
        return super().get_total_train_batch_size(args) * self.accelerator.num_processes // args.world_size  # type: ignore[misc]

    def compute_loss(self, *args: Any, **kwargs: Any) -> Any:
        with setting(self._prepared.objective, own_mean=True):
            return super().compute_loss(*args, **kwargs)  # type: ignore[misc]

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """The Trainer calls `save_pretrained` on one rank, and all are needed."""
        self.model.save_pretrained(self.args.output_dir if output_dir is None else output_dir)
        with setting(self.model, save_pretrained=lambda *_, **__: None):
            super().save_model(output_dir, _internal_call)  # type: ignore[misc]

    def _torch_optimizer(self) -> Any:
        return getattr(self.optimizer, "optimizer", self.optimizer)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        extra = {_SCHEDULER: self.lr_scheduler.state_dict()}
        save_sharded_checkpoint(Path(output_dir, _FOLDER), self.model, self._torch_optimizer(), extra)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None:
            return
        if not (folder := Path(checkpoint, _FOLDER)).is_dir():
            if Path(checkpoint, "optimizer.pt").is_file():
                raise ValueError(
                    f"{checkpoint} has the optimizer of a model that was not prepared on a mesh. Resume it without "
                    "one, or start a new run from its weights with from_pretrained."
                )
            return  # under save_only_model
        self.lr_scheduler.load_state_dict(
            load_sharded_checkpoint(folder, self.model, self._torch_optimizer())[_SCHEDULER]
        )


@functools.cache
def install(prepared_of: Callable[[Any], Any]) -> None:
    if importlib.util.find_spec("accelerate") is None:
        return
    from transformers import Trainer

    original = Trainer.__init__

    @functools.wraps(original)
    def construct(self: Any, model: Any = None, args: Any = None, *rest: Any, **named: Any) -> None:
        if (prepared := prepared_of(model)) is not None and prepared.mesh is not None:
            if taken := [name for name in _OWN_PARALLELISM if getattr(args, name, None)]:
                raise ValueError(f"prepare has split this model over its mesh already. Leave {taken[0]} out.")
            _becomes(self, _OnMesh)
            self._prepared, self._given = prepared, model
        original(self, model, args, *rest, **named)

    Trainer.__init__ = construct  # type: ignore[method-assign]
