"""A prepared model's loss, as the mean over all replicas' tokens, and its log-probabilities."""

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from distfp8.derivatives import with_value
from distfp8.distributed.gradients.shares import plain, ranks_counted
from distfp8.functional.vocabulary import cross_entropy
from distfp8.huggingface.batches import IGNORED
from distfp8.huggingface.forwards import setting
from distfp8.huggingface.head import Head
from distfp8.huggingface.logits import Logits
from distfp8.huggingface.losses import loss_holder
from userbuffers.workspace import Workspace


def _targets(labels: Tensor, shifted: Tensor | None, ignored: int) -> Tensor:
    return F.pad(labels, (0, 1), value=ignored)[..., 1:] if shifted is None else shifted


def _deferred(logits: Any) -> bool:
    return isinstance(logits, Logits) and not logits.computed


class Objective:
    """It stands around the model's forward, and `loss` in place of a causal language model's loss function."""

    def __init__(self, model: Any, head: Head | None, workspaces: dict[str, Workspace]) -> None:
        self._head, self._names = head, list(inspect.signature(model.forward).parameters)
        self._replicas = [each for name, each in workspaces.items() if name.startswith("dp")]
        self._cp, self._several = workspaces.get("cp"), bool(workspaces)
        self.causal = model.can_generate() and not model.config.is_encoder_decoder
        self.is_ours = self.causal and getattr(loss_holder(model).loss_function, "__name__", None) == "ForCausalLMLoss"
        if self.is_ours:
            loss_holder(model).loss_function = self.loss
        self.own_mean = False  # as in a plain model: the caller weighs the replicas
        self.per_token: Callable[[Tensor], Tensor] | None = None  # is given the logits, and takes the loss's place
        self._weighed = False

    @torch.compiler.disable
    def __call__(self, own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(self._names, args)) | kwargs
        if "layout" in given and self._several:
            raise ValueError("A model that was prepared with a mesh splits its batch itself. Leave shard_batch out.")
        if (labels := given.get("labels")) is None:
            return own(**given)
        if self.causal and given.get("use_cache") is None:
            given["use_cache"] = False
        self._weighed = False
        with setting(self._head, defers=True) if self._head and self.is_ours else nullcontext():
            out = own(**given)
        if self._weighed or self.own_mean or not self._replicas or given.get("num_items_in_batch") is not None:
            return out
        # The model took its own mean, with a loss function of its own.
        count = ((labels[..., 1:] if self.causal else labels) != IGNORED).sum()
        loss = self._mean(torch.where(count > 0, out[0], 0) * count, count, None, [])
        if isinstance(out, tuple):
            return loss, *out[1:]
        out.loss = loss
        return out

    def loss(
        self,
        logits: Tensor,
        labels: Tensor,
        vocab_size: int,
        num_items_in_batch: Any = None,
        ignore_index: int = IGNORED,
        shift_labels: Tensor | None = None,
        **_: Any,
    ) -> Tensor:
        target = _targets(labels, shift_labels, ignore_index).to(logits.device)
        if target.numel() * logits.shape[-1] != logits.numel():
            raise ValueError(
                f"labels have shape {list(target.shape)}, but the logits are of {list(logits.shape[:-1])}."
            )
        self._weighed = True
        if self.per_token is not None:
            return token_losses(self.per_token(logits), target, ignore_index)
        count = (target != ignore_index).sum()
        if not _deferred(logits):
            return self._mean(token_losses(logits, target, ignore_index).sum(), count, num_items_in_batch, [])
        total = logits.source.losses(logits.steps, target, ignore_index, True)  # type: ignore[attr-defined]
        return self._mean(total, count, num_items_in_batch, [self._cp] if self._cp else [])

    def _mean(self, total: Tensor, count: Tensor, given: Any, splits: list[Workspace]) -> Tensor:
        """FSDP2 will divide the gradient by the number of ranks whose parts are added here, so it is multiplied."""
        both, ranks = torch.stack([total.detach().double(), count.double()]), 1
        for workspace in [*splits, *([] if self.own_mean else self._replicas)]:
            workspace.agree("a prepared model's loss")
            workspace.sum_(both[:1] if workspace in splits else both)
            ranks *= workspace.size
        if given is not None:
            # `global_token_count` takes context-parallel ranks to hold different targets.
            repeats = self._cp.size if self._cp and ranks_counted(given).issuperset(self._cp.ranks) else 1
            both[1] = torch.as_tensor(plain(given)).reshape(()) / repeats
        divisor = both[1].clamp(min=1)
        mean = total * ranks / divisor.to(total.dtype)
        return mean if ranks == 1 else with_value(mean, (both[0] / divisor).to(total.dtype))


def token_losses(logits: Any, target: Tensor, ignored: int) -> Any:
    if _deferred(logits):
        return logits.source.losses(logits.steps, target, ignored, False)
    return cross_entropy(logits[...], target.reshape(logits.shape[:-1]), ignore_idx=ignored)
