"""A Hugging Face batch, turned into one rank's arguments of a causal language model."""

import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from distfp8.context_parallel.groups import MODES
from distfp8.context_parallel.layout import SequenceLayout
from distfp8.integrations.gradients import _workspaces
from distfp8.integrations.hf_attention import NAME
from distfp8.integrations.hf_masks import Documents, Shard
from distfp8.layers.arguments import check_choice
from distfp8.ops.attention.rows import uploaded

IGNORED = -100
_PER_TOKEN = ("input_ids", "attention_mask", "position_ids", "labels", "shift_labels")
_FLATTENED = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")  # a collator's extras
_SAME_BATCH = "Give one batch to all the ranks of a data-parallel replica: sample by the mesh's 'dp' rank."


class _Tokens(NamedTuple):
    """Documents end to end, without padding, on the host."""

    inputs: Tensor
    positions: Tensor
    targets: Tensor
    lengths: list[int]

    def at_least(self, count: int) -> "_Tokens":
        """With documents of one token that predict nothing: transformers cannot run a rank that has no token."""
        missing = max(0, count - len(self.inputs))
        filled = (nn.functional.pad(t, (0, missing), value=fill) for t, fill in zip(self[:3], (0, 0, IGNORED)))
        inputs, positions, targets = filled
        return _Tokens(inputs, positions, targets, self.lengths + [1] * missing)

    def statement(self) -> str:
        contents = torch.cat([*self[:3], torch.tensor(self.lengths, device="cpu")]).tolist()
        return f"a batch of {len(self.inputs)} tokens with the checksum {zlib.crc32(repr(contents).encode()):08x}"


def shard_batch(
    model: nn.Module,
    batch: Mapping[str, Any],
    mesh: DeviceMesh | None = None,
    *,
    cp_comm_type: str = "p2p",
    order: str = "balanced",
) -> dict[str, Any]:
    """This rank's arguments of `model`, from the `batch` of its data-parallel replica. Collective over `mesh`.

    Padding is dropped, the labels are shifted inside each document, and the documents are laid in one row and split
    over "cp". The model's loss is then this rank's share of the mean over all replicas' tokens.
    """
    check_choice("cp_comm_type", cp_comm_type, [mode for mode in MODES if "+" not in mode])
    workspaces = {} if mesh is None else _workspaces(mesh)
    cp, tp = workspaces.get("cp"), workspaces.get("tp")
    tokens = _tokens_of(batch).at_least(1 if cp is None else cp.size)
    device = _checked_model(model, tokens, split=cp is not None).device
    for workspace in filter(None, (cp, tp)):
        workspace.agree(tokens.statement(), _SAME_BATCH)
    count = int((tokens.targets != IGNORED).sum())
    for dp in (workspace for name, workspace in workspaces.items() if name.startswith("dp")):
        dp.agree("a call of shard_batch")
        count = sum(int.from_bytes(each, "little") for each in dp.channel.all_gather(count.to_bytes(8, "little")))
    group = None if cp is None else cp.group
    layout = SequenceLayout(tokens.lengths, group, order=order, multiple_of=1 if tp is None else tp.size)

    def mine(values: Tensor, fill: int) -> Tensor:
        return uploaded(layout.shard(values, fill=fill)[None], device)

    inputs, targets = mine(tokens.inputs, 0), mine(tokens.targets, IGNORED)
    shard = Shard(layout, group, cp_comm_type)
    return {
        "input_ids": inputs,
        "position_ids": mine(tokens.positions, 0),
        # With no mask, transformers would wait for the GPU to look for documents in the positions.
        "attention_mask": shard.mask_for(inputs),
        "labels": targets,  # which only makes the model compute a loss
        "shift_labels": targets,
        "num_items_in_batch": max(count, 1),
        "use_cache": False,
        **shard._asdict(),
    }


def _tokens_of(batch: Mapping[str, Any]) -> _Tokens:
    given = _checked_batch(batch)
    inputs = given["input_ids"]
    positions = given.get("position_ids", torch.arange(inputs.shape[1], device="cpu"))
    shape = (inputs.shape[0], inputs.shape[1])
    rows, lengths = Documents.of(shape, given.get("attention_mask"), positions, batch.get("cu_seq_lens_q"))

    def real(values: Tensor) -> Tensor:
        values = values.expand(shape).flatten().long()
        return values if rows is None else values[rows]

    if "shift_labels" in given:
        targets = real(given["shift_labels"])
    else:
        targets = real(given.get("labels", inputs)).roll(-1)
        if len(targets):
            targets[torch.tensor(lengths, device="cpu").cumsum(0) - 1] = IGNORED
    return _Tokens(real(inputs), real(positions), targets, lengths)


def _checked_batch(batch: Mapping[str, Any]) -> dict[str, Tensor]:
    if not isinstance(batch, Mapping) or batch.get("input_ids") is None:
        raise ValueError(
            f"batch is a {type(batch).__name__} without input_ids. Pass what a tokenizer or collator gives."
        )
    if "layout" in batch:
        raise ValueError("batch is already a result of shard_batch. Pass it to the model.")
    if unknown := sorted(name for name in set(batch) - {*_PER_TOKEN, *_FLATTENED} if batch[name] is not None):
        raise ValueError(f"shard_batch cannot split {', '.join(unknown)}. It takes {', '.join(_PER_TOKEN)}.")
    given = {name: batch[name] for name in _PER_TOKEN if batch.get(name) is not None}
    for name, values in given.items():
        if not isinstance(values, Tensor):
            raise ValueError(f"{name} is a {type(values).__name__}. Pass a tensor: return_tensors='pt' gives those.")
        shape = given["input_ids"].shape
        shared = name == "position_ids" and values.shape == (1, *shape[1:])
        if values.dim() != 2 or not (values.shape == shape or shared):
            raise ValueError(f"{name} has shape {list(values.shape)}, but must be [batch, tokens], like input_ids.")
        if values.is_floating_point() and name != "attention_mask":
            raise ValueError(f"{name} is {values.dtype}, but must hold integers.")
    given = {name: values.cpu() for name, values in given.items()}
    if (mask := given.get("attention_mask")) is not None and ((mask != 0) & (mask != 1)).any():
        raise ValueError("attention_mask must hold 0 at padding and 1 elsewhere. Mark documents with position_ids.")
    return given


def _checked_model(model: nn.Module, tokens: _Tokens, split: bool) -> Any:
    """The transformers model inside any wrappers. Another attention would ignore the layout, and raise nothing."""
    modules: Any = model.modules() if isinstance(model, nn.Module) else ()
    inner = next((module for module in modules if hasattr(type(module), "_supports_attention_backend")), None)
    if inner is None:
        raise ValueError(f"shard_batch takes a transformers model first, not a {type(model).__name__}.")
    config, name = inner.config.get_text_config(), type(inner).__name__
    if config._attn_implementation != NAME:
        raise ValueError(
            f"{name} has attn_implementation={config._attn_implementation!r}, which would mix up the documents. "
            "Load it with attn_implementation=distfp8.register_attention()."
        )
    if not inner._supports_attention_backend:
        raise ValueError(f"{name} does not promise to hand a layout on to its attention, so it cannot take shards.")
    others = set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    if others or getattr(inner, "_is_stateful", False):
        kinds = ", ".join(sorted(others)) or "recurrent"
        raise ValueError(f"{name} has {kinds} layers, which know nothing of documents or of other ranks' tokens.")
    if any(hasattr(type(module), "create_position_ids_from_input_ids") for module in inner.get_decoder().modules()):
        raise ValueError(f"{name} counts positions from its padding token's index, and shards count them from 0.")
    if split:
        _check_rotation(config, int(tokens.positions.max()) + 1)
    return inner


def _check_rotation(config: Any, length: int) -> None:
    """Some rotary embeddings change with the largest position that they see, which differs among ranks."""
    rope = getattr(config, "rope_parameters", None) or {}
    for each in [rope] if "rope_type" in rope else filter(None, rope.values()):
        kind = each.get("rope_type")
        if kind in ("dynamic", "longrope"):
            limit = each["original_max_position_embeddings"] if kind == "longrope" else config.max_position_embeddings
            if length > limit:
                raise ValueError(
                    f"With rope_type={kind!r}, context-parallel ranks would turn by different angles past {limit} "
                    f"positions, and the batch has {length}. Use shorter documents, or a fixed scaling such as 'yarn'."
                )
