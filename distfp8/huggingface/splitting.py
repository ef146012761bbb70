"""Tensor parallelism for a transformers model.

Every parameter becomes a DTensor, since torch's optimizers and clipping take no mixture. Those that are not split are
plain tensors again while the model runs, so that its own code needs to know nothing.
"""

import copy
import fnmatch
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard, distribute_tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from distfp8.functional.collectives import SumGradient
from distfp8.functional.vocabulary import embedding
from distfp8.huggingface.blocks import Block
from distfp8.huggingface.forwards import Place, substituted, surround
from distfp8.huggingface.linears import is_lora
from distfp8.module.converted import Converted, is_convertible
from distfp8.module.converted_experts import ConvertedExperts, stacked_names
from distfp8.module.layouts import Layouts
from distfp8.module.local import local_of
from distfp8.module.roles import is_adapted
from distfp8.module.spans import Spans
from distfp8.settings import notice
from distfp8.tensor_parallel.config import Overlap
from userbuffers.workspace import Workspace

_WHOLE, _FEATURES = Replicate(), Shard(-1)
_COLUMN, _ROW = Layouts("column", _WHOLE, _FEATURES, True), Layouts("row", _FEATURES, _WHOLE, True)
_PAIRED = {"colwise": _COLUMN, "rowwise": _ROW}
_ALONE = {
    "colwise_gather_output": _COLUMN._replace(wanted=_WHOLE),
    "rowwise_split_input": _ROW._replace(given=_WHOLE),
}
_BETWEEN = "replicated_with_grad_allreduce"


class _Cut(NamedTuple):
    layouts: Layouts
    sections: tuple[tuple[int, int], ...]  # as in `Spans.of`


def check_heads(config: Any, ranks: int) -> None:
    heads, groups = config.num_attention_heads, config.num_key_value_heads
    fitting = [each for each in range(1, heads + 1) if not heads % each and not (groups % each and each % groups)]
    if ranks not in fitting:
        raise ValueError(
            f"{heads} heads with {groups} key-value heads do not divide among {ranks} tensor-parallel ranks. "
            f"Use tp={', '.join(map(str, fitting))}, or context parallelism."
        )


def _parts_of(linear: Any, mode: str) -> list[Any] | None:
    """The linears to split alike. Of a LoRA pair that is the one beside the split features. None if that fails."""
    parts = [linear]
    if is_adapted(linear):
        if not is_lora(linear):
            return None
        parts = [linear.base_layer, *(linear.lora_B if mode == "column" else linear.lora_A).values()]
    return parts if all(map(is_convertible, parts)) else None


def _features(linear: Any, mode: str) -> int:
    return linear.out_features if mode == "column" else linear.in_features


class _OwnWords(TorchFunctionMode):
    """Inside an embedding's forward, which may go on to scale the rows."""

    def __init__(self, module: nn.Embedding, tp: Workspace) -> None:
        super().__init__()
        self._module, self._tp = module, tp

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.embedding:
            return func(*args, **kwargs or {})
        (ids, weight, *_), tp = args, self._tp
        own = Spans.of(((len(weight), tp.size),), tp.rank, tp.size).take(weight, 0)
        return embedding(ids, own, group=tp.group, vocab_size=len(weight), padding_idx=self._module.padding_idx)

    @torch.compiler.disable
    def around(self, own: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        with self:
            return own(*args, **kwargs)


class _Plain:
    """Around a forward, whose whole parameters it makes plain. `places` says of each whether it lies between a column
    and a row layer, where a rank has only a part of the gradient."""

    def __init__(self, places: dict[Place, bool], group: int) -> None:
        self._places, self._group = places, group

    def __call__(self, own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        values: dict[Place, Tensor] = {}
        for (module, name), between in self._places.items():
            if isinstance(parameter := module._parameters[name], DTensor):
                local = local_of(parameter)
                values[module, name] = SumGradient.apply(local, self._group) if between else local
        with substituted(values):
            return own(*args, **kwargs)


class Splitter:
    def __init__(self, model: Any, mesh: DeviceMesh) -> None:
        self._mesh, self.tp = mesh, Workspace.of(mesh.get_group())
        self._cuts: dict[nn.Module, _Cut] = {}
        self._between: set[nn.Module] = set()
        self._shown: set[nn.Module] = set()  # those whose forwards take their shards as plain tensors
        self._dims: dict[Place, int] = {}
        self._successors = WeakIdKeyDictionary()  # so that a tied parameter stays one
        self._model = model

    def _cut(self, cuts: dict[nn.Module, _Cut]) -> bool:
        """All of these linears, or none."""
        parts = {linear: _parts_of(linear, cut.layouts.mode) for linear, cut in cuts.items()}
        if None in parts.values():
            return False
        self._cuts |= {part: cuts[linear] for linear, own in parts.items() for part in own or ()}
        return True

    def plan_block(self, block: Block) -> bool:
        """Where ranks outnumber the key-value heads, neighbours compute the same one. Returns whether it is split."""
        attention, (heads, groups), ranks = block.module.self_attn, block.heads, self.tp.size
        (qkv, (out,), *mlp), size = (each.linears for each in block.gemms()), attention.head_dim
        queries, keys = (heads * size, ranks), (groups * size, min(groups, ranks))
        cuts, columns = {out: _Cut(_ROW, (queries,))}, [(qkv, [queries, keys, keys])]
        if mlp:
            gate_up, (down,) = mlp
            cuts[down] = _Cut(_ROW, (hidden := (down.in_features, ranks),))
            columns.append((gate_up, [hidden, hidden]))
        for linears, sections in columns:
            apart = [tuple(sections)] if len(linears) == 1 else [(each,) for each in sections]
            cuts |= {linear: _Cut(_COLUMN, own) for linear, own in zip(linears, apart)}
        if not self._cut(cuts):
            return False
        self._between |= {attention.q_norm, attention.k_norm} if block.family.qk_norm else set()
        self._dims |= {(attention, "sinks"): 0} if block.family.sinks else {}
        self._shown |= {attention}
        block.heads = heads // ranks, max(1, groups // ranks)
        if len(qkv) == 1:  # its own forward cuts the projection by these
            attention.config = copy.copy(attention.config)
            attention.config.num_attention_heads, attention.num_key_value_heads = block.heads
        return True

    def _plan_experts(self, experts: ConvertedExperts) -> None:
        """Each rank takes a share of them, which needs no weight to be gathered. Otherwise they are replicated."""
        if experts.num_local_experts % self.tp.size:
            notice(f"{self.tp.size} tensor-parallel ranks do not divide the experts, so each computes them all.")
            return
        experts.share(self.tp)
        self._dims |= {(experts, name): 0 for name in stacked_names(experts)}
        self._shown.add(experts)
        self._between |= set(experts.modules())

    def plan_others(self, known: Iterable[nn.Module]) -> None:
        """By the model's `tp_plan`, in each module whose every parameter that accounts for in a way that we know."""
        plan, skipped = self._model.tp_plan or {}, {each for module in known for each in module.modules()}
        for path, parent in self._model.named_modules():
            holders = {
                name: child for name, child in parent.named_children() if next(child.parameters(), None) is not None
            }
            styles = {
                child: next((style for key, style in plan.items() if fnmatch.fnmatch(f"{path}.{name}", key)), None)
                for name, child in holders.items()
            }
            if parent in skipped or not path:
                continue
            linears = {child: style for child, style in styles.items() if style in _PAIRED}
            between = {child for child, style in styles.items() if style == _BETWEEN}
            whole = len(linears) + len(between) == len(styles) and not any(True for _ in parent.parameters(False))
            if {*linears.values()} == {*_PAIRED} and whole and self._cut_evenly(parent, linears):
                self._between |= {each for child in between for each in child.modules()}
            elif not linears:
                for child in (child for child, style in styles.items() if style in _ALONE):
                    self._cut_evenly(None, {child: styles[child]})

    def _cut_evenly(self, parent: nn.Module | None, styles: dict[nn.Module, Any]) -> bool:
        """Only if the ranks divide these linears' features, in whole heads."""
        cuts, ranks = {}, self.tp.size
        for linear, style in styles.items():
            layouts = (_PAIRED | _ALONE)[style]
            if _parts_of(linear, layouts.mode) is None:
                return False
            if (features := _features(linear, layouts.mode)) % (ranks * getattr(parent, "head_dim", 1)):
                return False
            cuts[linear] = _Cut(layouts, ((features, ranks),))
        return self._cut(cuts)

    def plan_vocabulary(self, table: nn.Module | None, head: nn.Module | None) -> bool:
        """Returns whether the head is split. Neither is, if some other module shares a parameter."""
        table = table if isinstance(table, nn.Embedding) and not (table.max_norm or table.sparse) else None
        ends = [each for each in (table, head) if each is not None]
        others = {id(p) for each in self._model.modules() if each not in ends for p in each.parameters(False)}
        if any(id(parameter) in others for each in ends for parameter in each.parameters()):
            return False
        for module in ends:
            self._dims |= {(module, name): 0 for name, _ in module.named_parameters(recurse=False)}
        if table is not None:
            surround(table, _OwnWords(table, self.tp).around)
        return head is not None

    def distribute(self, unit: nn.Module, members: list[nn.Module]) -> None:
        """The parameters of `members`, which run within the forward of `unit`. All ranks hold the same values."""
        whole: dict[Place, bool] = {}
        if isinstance(unit, ConvertedExperts):
            self._plan_experts(unit)
            for child in unit.children():  # which FSDP2 may gather only for their own forwards
                self.distribute(child, list(child.modules()))
            members = [unit]
        for module in members:
            if (cut := self._cuts.get(module)) is not None:
                spans = Spans.of(cut.sections, self.tp.rank, self.tp.size)
                Converted.of(module).split(self._mesh, cut.layouts, Overlap(), spans)
                column = cut.layouts.mode == "column"
                self._dims |= {(module, "weight"): int(not column)} | ({(module, "bias"): 0} if column else {})
            for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
                dim = self._dims.get((module, name))
                module.register_parameter(name, self._successor(parameter, _WHOLE if dim is None else Shard(dim)))
                if cut is None and (dim is None or module in self._shown):
                    whole[module, name] = dim is None and module in self._between
        if whole:
            surround(unit, _Plain(whole, self.tp.handle))

    def _successor(self, parameter: nn.Parameter, placement: Placement) -> nn.Parameter:
        if parameter not in self._successors:
            shard = distribute_tensor(parameter.detach(), self._mesh, [placement], src_data_rank=None)
            # A view would keep the whole weight's memory.
            self._successors[parameter] = nn.Parameter(shard.clone(), parameter.requires_grad)
        return self._successors[parameter]

    def is_stored_as_used(self, linear: nn.Module) -> bool:
        """On every rank."""
        sections = self._cuts[linear].sections if linear in self._cuts else ((0, self.tp.size),)
        return len(sections) == 1 and sections[0][1] == self.tp.size and not sections[0][0] % self.tp.size
