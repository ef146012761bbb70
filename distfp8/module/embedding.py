"""An embedding that is split over its vocabulary, and the output layer that matches it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from distfp8.functional.inputs import check_sizes
from distfp8.functional.vocabulary import embedding
from distfp8.module import cross_entropy
from distfp8.module.arguments import factory_of, refuse_unimplemented
from distfp8.module.base import Sharding
from distfp8.module.linear import Linear
from distfp8.module.projection import InitMethod, laid_out_as
from distfp8.module.sharded_layer import ShardedLayer
from distfp8.quantization.stored import active_storage

_SHARED = {"shared_embedding": True}  # pipeline stages that hold one end each must sum its gradient


def _draw_words(words: int, init_method: InitMethod, whole: Tensor) -> None:
    """The padding takes no random numbers, so one seed gives one model under any layout."""
    init_method(whole[:words])
    whole[words:].zero_()


class _Tieable(ShardedLayer):
    """An end of a model, whose weight the other end may share."""

    weight: nn.Parameter
    _tied = False

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Off the meta device, each end gets a new parameter. The second to move takes the first one's instead."""
        before = self._parameters.get("weight")
        super()._apply(fn, recurse)
        if self._tied and before is not None and self.weight is not before:
            other = vars(before).pop("_successor", None)
            if other is not None and (other.device, other.dtype) == (self.weight.device, self.weight.dtype):
                self._parameters["weight"] = other
                self._tag_parameters()
            else:
                vars(before)["_successor"] = self.weight
        return self


class VocabParallelEmbedding(_Tieable):
    """nn.Embedding, with an equal share of the rows on each rank of `tp_group`. Zeros pad the last shares.

    Every rank passes all of the group's ids. With `sequence_parallel`, it gets its part of dimension 0.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        *,
        padding_idx: int | None = None,
        sequence_parallel: bool = False,
        tp_group: dist.ProcessGroup | None = None,
        tp_size: int = 1,
        init_method: InitMethod | None = None,
        params_dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__(tp_group, tp_size)
        check_sizes(num_embeddings=num_embeddings, embedding_dim=embedding_dim)
        if padding_idx is not None and not -num_embeddings <= padding_idx < num_embeddings:
            raise ValueError(f"padding_idx={padding_idx} is not one of the num_embeddings={num_embeddings} words.")
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.padding_idx = None if padding_idx is None else padding_idx % num_embeddings
        self.sequence_parallel = bool(sequence_parallel) if self.tp_size > 1 else None
        self.init_method, self._rows = init_method or nn.init.normal_, -(-num_embeddings // self.tp_size)
        self.weight = nn.Parameter(torch.empty(self._rows, embedding_dim, **factory_of(params_dtype, device)))
        self.sharded_parameters.update(["weight"] * (self.tp_size > 1))
        self._initialise()

    def _tags(self) -> dict[str, dict[str, Any]]:
        sharded = self.tp_size > 1
        tags = {"tensor_model_parallel": sharded, "partition_dim": sharded - 1, "partition_stride": 1}
        return {"weight": tags | _SHARED if self._tied else tags}

    def _groups_changed(self) -> None:
        cross_entropy.embeddings.add(self)

    def _sharding(self, name: str) -> Sharding:
        padded = self._rows * self.tp_size
        return Sharding(0, (padded,), self._tp_rank(), self.tp_size, padded - self.num_embeddings)

    def _draw(self) -> None:
        """Draw the whole weight and keep this rank's part."""
        dtype = torch.promote_types(self.weight.dtype, torch.float32)
        whole = torch.empty(self._rows * self.tp_size, self.embedding_dim, dtype=dtype, device=self.weight.device)
        _draw_words(self.num_embeddings, self.init_method, whole)
        if self.padding_idx is not None:
            whole[self.padding_idx].zero_()
        self.weight.copy_(laid_out_as(self.weight, whole.chunk(self.tp_size)[self._tp_rank()]))
        vars(self.weight)["_drawn_by_embedding"] = True

    def forward(self, ids: Tensor) -> Tensor:
        self._require_tp_group()
        return embedding(
            ids,
            self.weight,
            group=self.tp_group,
            vocab_size=self.num_embeddings,
            padding_idx=self.padding_idx,
            sequence_parallel=bool(self.sequence_parallel),
        )

    def output_layer(
        self, *, tied: bool = True, bias: bool = False, init_method: InitMethod | None = None, **arguments: Any
    ) -> Linear:
        """A column-parallel `Linear` from the features to this rank's words. The padding's logits get no probability.

        A `tied` one shares this weight, and draws nothing. Other `arguments` go to `Linear`.
        """
        refuse_unimplemented(return_bias=(arguments.get("return_bias", False), False))
        if tied and (init_method or active_storage() is not None):
            raise ValueError(
                "A tied output layer has the embedding's weight, so init_method and quantized_model_init "
                "cannot apply to it. Pass tied=False."
            )
        own = self.init_method if tied else init_method or partial(nn.init.normal_, std=0.023)
        layer = OutputLayer(
            self.embedding_dim,
            self._rows * self.tp_size,
            parallel_mode="column",
            sequence_parallel=bool(self.sequence_parallel),
            tp_group=self.tp_group,
            tp_size=self.tp_size,
            bias=bias,
            init_method=partial(_draw_words, self.num_embeddings, own),
            params_dtype=self.weight.dtype,
            device="meta" if tied else self.weight.device,
            **arguments,
        )
        layer.num_embeddings = self.num_embeddings
        cross_entropy.embeddings.add(layer)
        if tied:
            zeros = torch.zeros(self._rows * bias, dtype=self.weight.dtype, device=self.weight.device)
            # Not by assignment, at which a loader that builds on the meta device makes a new parameter.
            layer._parameters["weight"], layer.bias = self.weight, nn.Parameter(zeros) if bias else zeros
            self._tied = layer._tied = True
            self._tag_parameters()
            layer._tag_parameters()
        return layer

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, tp_size={self.tp_size}"


class OutputLayer(_Tieable, Linear):
    """Its last rows may be padding, which is never predicted, trained or saved."""

    num_embeddings: int

    def _draw(self) -> None:
        """A tied weight is the embedding's to draw, unless a pipeline stage holds only this end."""
        if not (self._tied and vars(self.weight).get("_drawn_by_embedding")):
            super()._draw()
        elif self.use_bias:
            self._projections[0].bias(self).zero_()

    def _tags(self) -> dict[str, dict[str, Any]]:
        tags = super()._tags()
        return tags | {"weight": tags.get("weight", {}) | _SHARED} if self._tied else tags

    def _sharding(self, name: str) -> Sharding:
        return super()._sharding(name)._replace(padding=self.out_features * self.tp_size - self.num_embeddings)

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        logits: Any = super().forward(*args, **kwargs)
        words = self.num_embeddings - (0 if self._tp is None else self._tp.rank * self.out_features)
        cross_entropy.note_vocabulary(logits, self.num_embeddings)
        if words < self.out_features:  # not -inf, which would make the gradient of a learned factor NaN
            logits[..., max(0, words) :].fill_(-1e4 if logits.dtype == torch.float16 else -1e9)
        return logits
