"""A prepared decoder's forward. It takes and gives a replica's whole batch, and decides how the tokens lie in between.

Gradients follow FSDP2's rule: the model's are the mean of the data- and context-parallel ranks'. So the gather over
context-parallel ranks has its true transpose, a sum, and whatever those ranks all compute alike is right as it is.
Tensor-parallel ranks each hold the whole gradient of what they hold alike.
"""

import inspect
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from distfp8.context_parallel.layout import SequenceLayout
from distfp8.functional.collectives import joined, joined_without_lane
from distfp8.huggingface.batches import FLATTENED, SAME_BATCH, check_rotation
from distfp8.huggingface.blocks import PASS, Block, Pass
from distfp8.huggingface.forwards import below, is_watched, substituted
from distfp8.huggingface.linears import summed
from distfp8.huggingface.masks import Documents, Shard, Visible
from distfp8.kernels.attention.rows import uploaded
from distfp8.settings import notice
from userbuffers.workspace import Workspace

_PER_TOKEN = ("input_ids", "inputs_embeds", "position_ids")
_UNUSED = ("attention_mask", "cache_position", *FLATTENED)  # once the documents are known
_FOR_THE_LOSS = ("num_items_in_batch", "shift_labels", "labels", "logits_to_keep")


class _Row(NamedTuple):
    """A batch's documents end to end, without their padding, of which this rank has a part."""

    shape: tuple[int, int]  # of the batch
    layout: SequenceLayout
    own: Tensor  # each token's place in the flattened batch. Past its end for those that even out the ranks' counts
    every: Tensor  # all ranks'
    cp: Workspace | None

    @staticmethod
    def of(shape: tuple[int, int], documents: Documents, cp: Workspace | None, tp: int, device: torch.device) -> "_Row":
        """The last document grows, which no earlier token sees."""
        size, multiple = shape[0] * shape[1], tp * (1 if cp is None else 2 * cp.size)
        rows = torch.arange(size, device="cpu") if documents.rows is None else documents.rows
        more = -len(rows) % multiple if len(rows) else multiple
        lengths = [*documents.lengths[:-1], documents.lengths[-1] + more]
        layout = SequenceLayout(lengths, None if cp is None else cp.group)
        own = uploaded(layout._part(F.pad(rows, (0, more), value=size), 0), device)
        return _Row(shape, layout, own, own if cp is None else cp.gathered(own), cp)

    def taken(self, values: Tensor) -> Tensor:
        values = values.expand(*self.shape, *values.shape[2:]).flatten(0, 1)
        return values.index_select(0, self.own.clamp(max=len(values) - 1).to(values.device))[None]

    def restored(self, values: Tensor) -> Tensor:
        """[batch, tokens, features], with zeros at padding."""
        values = values.flatten(0, -2)
        values = values if self.cp is None else joined_without_lane(values, self.cp.handle, alike=False)
        whole = values.new_zeros(self.shape[0] * self.shape[1] + 1, values.shape[1])
        return whole.index_copy_(0, self.every, values)[:-1].unflatten(0, self.shape)


def _padding(mask: Any) -> Any:
    """A multimodal model has made its masks already, and may have one for each kind of layer."""
    masks = list(mask.values()) if isinstance(mask, dict) else [mask]
    if all(isinstance(each, Visible) and each.causal for each in masks):
        return masks[0].real
    return mask


def _counts_evenly(positions: Tensor | None, shape: tuple[int, int], documents: Documents) -> bool:
    """Whether positions rise by 1 within each document. Rotation then needs nothing but the documents' lengths."""
    if positions is None and documents.rows is None:
        return True
    flat = (torch.arange(shape[1], device="cpu") if positions is None else positions).expand(shape).flatten()
    flat = flat if documents.rows is None else flat[documents.rows]
    inside = torch.ones_like(flat, dtype=torch.bool)
    inside[torch.tensor([0, *documents.lengths[:-1]], device="cpu").cumsum(0)[: len(flat)]] = False
    return bool((flat.diff()[inside[1:]] == 1).all())


class Decoder:
    def __init__(self, module: Any, blocks: list[Block], workspaces: dict[str, Workspace], cp_comm_type: str) -> None:
        self._module, self._blocks, self._cp_comm_type = module, blocks, cp_comm_type
        self._cp, self._tp = workspaces.get("cp"), workspaces.get("tp")
        self._names = list(inspect.signature(module.forward).parameters)

    def _obstacle(self, given: dict[str, Any]) -> str | None:
        """Why this call's tokens must stay where they are, if they must."""
        config, mask = self._module.config, _padding(given.get("attention_mask"))
        if given.get("use_cache") or given.get("cache") is not None or given.get("past_key_values") is not None:
            return "it uses a cache"
        if given.get("output_attentions", config.output_attentions) or "layout" in given:
            return "it asks for attention weights, or is laid out already"
        if not given.get("is_causal", getattr(config, "is_causal", True)):
            return "it is not causal"
        inputs = [given[name] for name in _PER_TOKEN[:2] if given.get(name) is not None]
        if len(inputs) != 1 or inputs[0].dim() < 2 or not inputs[0].numel():
            return "it has no tokens"
        if not (mask is None or (isinstance(mask, Tensor) and mask.shape == inputs[0].shape[:2])):
            return "its mask says more than where the padding is"
        if (positions := given.get("position_ids")) is not None and positions.dim() != 2:
            return "its positions have several axes"
        # Rotation is relative. Some models count learned positions from a row's start, and others past its padding.
        learned = positions is None and not hasattr(self._module, "rotary_emb")
        if learned and mask is not None and bool((mask.int().diff() > 0).any()):
            return "it is padded on the left, and has no position_ids"
        known = (*_PER_TOKEN, *_UNUSED, *_FOR_THE_LOSS)
        others = [name for name, value in given.items() if name not in known and isinstance(value, Tensor | list)]
        return f"it also takes {', '.join(others)}" if others else None

    @torch.compiler.disable
    def __call__(self, own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        given, config = dict(zip(self._names, args)) | kwargs, self._module.config
        if given.get("use_cache") is None:
            given["use_cache"] = getattr(config, "use_cache", False) and not torch.is_grad_enabled()
        if reason := self._obstacle(given):
            if self._cp is not None and torch.is_grad_enabled():
                notice(f"each context-parallel rank computes the whole of a batch, since {reason}.")
            return own(**given)
        inputs = given["inputs_embeds"] if given.get("input_ids") is None else given["input_ids"]
        shape, positions = (inputs.shape[0], inputs.shape[1]), given.get("position_ids")
        positions = None if positions is None else positions.cpu()
        documents = Documents.of(shape, _padding(given.get("attention_mask")), positions, given.get("cu_seq_lens_q"))
        self._compare(inputs, documents)
        # Hooks see the batch as it came, unless its sequences are split.
        watched = any(map(is_watched, below(self._module)))
        as_rows = documents.rows is None and len(documents.lengths) == shape[0]
        if watched and not as_rows and self._cp is None:
            return own(**given)
        fused = {each for each in self._blocks if each.can_fuse(watched)}
        fused = fused if _counts_evenly(positions, shape, documents) else set()
        hidden = given.get("output_hidden_states", config.output_hidden_states)
        scatters = self._tp is not None and bool(fused) and len(fused) == len(self._module.layers)
        tp = self._tp if scatters and not (watched or hidden) else None
        ranks, row = 1 if tp is None else tp.size, None
        given = {name: value for name, value in given.items() if name not in _UNUSED}
        if self._cp is not None or not as_rows or shape[0] * shape[1] % ranks:
            if self._cp is not None:
                check_rotation(config, shape[1] if positions is None else int(positions.max()) + 1)
            row = _Row.of(shape, documents, self._cp, ranks, inputs.device)
            if positions is None:
                given["position_ids"] = torch.arange(shape[1], device=inputs.device)[None]
            given |= {name: row.taken(given[name]) for name in _PER_TOKEN if given.get(name) is not None}
            shape = 1, len(row.own)
        shard = Shard(row and row.layout, self._cp and self._cp.group, self._cp_comm_type)  # type: ignore[arg-type]
        given["attention_mask"] = shard.mask_for(inputs.new_empty(shape))
        given |= {} if row is None else shard._asdict()
        longest = shape[1] if row is None else max(row.layout.lengths)
        rotary = getattr(self._module, "rotary_emb", None)
        run = Pass({*self._blocks} - fused, shape, longest, shard, tp and tp.handle, rotary)  # type: ignore[arg-type]
        for block in self._blocks:  # outside any compiled graph, and in one order, by which the ranks number them
            if block in fused:
                block.attention(run)
        return self._run(own, given | ({PASS: run} if fused else {}), run, row)

    def _compare(self, inputs: Tensor, documents: Documents) -> None:
        """An embedding that is split compares the ids on the device."""
        checksum = zlib.crc32(repr(documents.lengths).encode())
        if self._cp is not None and not inputs.is_floating_point():
            checksum = zlib.crc32(inputs.cpu().numpy().tobytes(), checksum)
        for workspace in filter(None, (self._cp, self._tp)):
            workspace.agree(f"a batch of {list(inputs.shape[:2])} tokens with the checksum {checksum:08x}", SAME_BATCH)

    def _run(self, own: Callable[..., Any], given: dict[str, Any], run: Pass, row: _Row | None) -> Any:
        as_dict = given.pop("return_dict", None)
        # The last norm sees this rank's tokens too. It may be wrapped, as by PEFT's modules_to_save.
        last = {
            (module, name): summed(parameter, run.scatters)
            for module in (() if run.scatters is None else self._module.norm.modules())
            for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False)
        }
        with substituted(last):
            out = own(**given, return_dict=True)
        if run.scatters is not None:
            out.last_hidden_state = joined(out.last_hidden_state, run.scatters).unflatten(0, run.shape)
        if row is not None:
            out.last_hidden_state = row.restored(out.last_hidden_state)
            if out.get("hidden_states"):
                out.hidden_states = tuple(None if each is None else row.restored(each) for each in out.hidden_states)
            if out.get("router_logits"):
                out.router_logits = tuple(row.restored(each).flatten(0, 1) for each in out.router_logits)
        return out if (self._module.config.return_dict if as_dict is None else as_dict) else out.to_tuple()
