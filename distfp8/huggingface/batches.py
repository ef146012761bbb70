"""A Hugging Face batch, turned into one rank's arguments of a causal language model."""

import ast
import functools
import inspect
import struct
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from distfp8._torch import class_name
from distfp8.context_parallel.groups import MODES
from distfp8.context_parallel.layout import SequenceLayout
from distfp8.distributed.gradients.groups import replica_groups, workspaces_of
from distfp8.distributed.gradients.parameters import parameters_of, trained
from distfp8.distributed.gradients.replicas import equalise
from distfp8.distributed.gradients.shares import counted_over, marked
from distfp8.functional.inputs import check_choice
from distfp8.huggingface.attention import NAME
from distfp8.huggingface.losses import Batch, has_balancing_loss
from distfp8.huggingface.masks import Documents, Shard
from distfp8.kernels.attention.rows import uploaded
from userbuffers.workspace import Workspace

IGNORED = -100
_PER_TOKEN = ("input_ids", "attention_mask", "position_ids", "labels", "shift_labels")
FLATTENED = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")  # a collator's extras
_MEDIA = ("pixel_", "input_features", "input_values")
_COMPARED = ("input_ids", "position_ids", "shift_labels")
_COUNTS = struct.Struct("qq")
_CALL = "a call of shard_batch"
SAME_BATCH = "Give one batch to all the ranks of a data-parallel replica: sample by the mesh's 'dp' rank."


def inner_model(model: Any) -> Any:
    """The transformers model inside any wrappers, or None."""
    modules: Any = model.modules() if isinstance(model, nn.Module) else ()
    return next((module for module in modules if hasattr(type(module), "_supports_attention_backend")), None)


def check_splittable(model: nn.Module, inner: Any) -> None:
    """Raises unless documents can be laid in one row, and that split among ranks."""
    tunings = [getattr(each, "active_peft_config", None) for each in [model, *model.children()]]
    if any(getattr(each, "is_prompt_learning", False) for each in tunings):
        raise ValueError("Prompt and prefix tuning add tokens that a shard's layout does not have. Use LoRA instead.")
    config, name = inner.config.get_text_config(), class_name(inner)
    if not inner._supports_attention_backend:
        raise ValueError(
            f"{name} does not promise to hand a layout on to its attention, so its sequences cannot be packed or "
            "split. Train it on whole batches, with cp=1."
        )
    others = set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    if others or getattr(inner, "_is_stateful", False):
        kinds = ", ".join(sorted(others)) or "recurrent"
        raise ValueError(f"{name} has {kinds} layers, which know nothing of documents or of other ranks' tokens.")
    if any(hasattr(type(module), "create_position_ids_from_input_ids") for module in inner.get_decoder().modules()):
        raise ValueError(f"{name} counts positions from its padding token's index, and shards count them from 0.")


def check_packing(model: nn.Module, split_positions: int | None = None) -> None:
    """Raise a ValueError unless a transformers model, inside any wrappers, is right on documents packed in one row.

    `split_positions` is how many positions the longest document has, if context-parallel ranks split the row.
    """
    if (inner := inner_model(model)) is None:
        raise ValueError(f"model must be a transformers model, not a {class_name(model)}.")
    config, name = inner.config.get_text_config(), class_name(inner)
    if config._attn_implementation != NAME:
        raise ValueError(
            f"{name} has attn_implementation={config._attn_implementation!r}, which would mix up the documents. "
            "Load it with attn_implementation=distfp8.register_attention()."
        )
    check_splittable(model, inner)
    kind: Any = type(inner)
    if not _has_causal_loss(kind):
        raise ValueError(
            f"{name} does not hand shifted labels and a token count to a causal language model's loss, so its loss "
            "would be wrong on packed documents. Use such a model, or its base model and compute the loss yourself."
        )
    if split_positions is not None:
        check_rotation(config, split_positions)


@functools.cache
def _has_causal_loss(kind: Any) -> bool:
    """Or no loss at all. Of a user's subclass, it asks the class from transformers."""
    stock = next(each for each in kind.__mro__ if each.__module__.startswith("transformers."))
    forward = inspect.unwrap(stock.forward)
    if "labels" not in inspect.signature(forward).parameters:
        return True
    calls = (each for each in ast.walk(ast.parse(f"if 1:\n{inspect.getsource(forward)}")) if isinstance(each, ast.Call))
    keywords = (
        each.arg for call in calls if getattr(call.func, "attr", "") == "loss_function" for each in call.keywords
    )
    return stock.can_generate() and not {None, "shift_labels"}.isdisjoint(keywords)


def check_rotation(config: Any, length: int) -> None:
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


class _Tokens(NamedTuple):
    """Documents end to end, without padding, on the host."""

    fields: dict[str, Tensor]  # the model's arguments that have a value for each token
    lengths: list[int]

    def at_least(self, count: int) -> "_Tokens":
        """With documents of one token that predict nothing: transformers cannot run a rank that has no token."""
        missing = max(0, count - sum(self.lengths))
        fields = {name: F.pad(values, (0, missing), value=_fill(name)) for name, values in self.fields.items()}
        return _Tokens(fields, self.lengths + [1] * missing)

    def statement(self) -> str:
        contents = torch.cat([*(self.fields[name] for name in _COMPARED), torch.tensor(self.lengths, device="cpu")])
        checksum = zlib.crc32(repr(contents.tolist()).encode())
        return f"a batch of {sum(self.lengths)} tokens with the checksum {checksum:08x}"


def _fill(name: str) -> int:
    return IGNORED if name == "shift_labels" else 0


def _prepare_gradients(model: nn.Module, workspaces: dict[str, Workspace]) -> None:
    """This is the first that we see of the model and its mesh together, and it comes before the forward."""
    parameters = parameters_of(model)
    equalise(model, parameters, {name: each for name, each in workspaces.items() if name != "pp"}, _CALL)
    replicas = replica_groups(workspaces)
    for _, entry in trained(parameters):
        entry.replicas = replicas


def _over_replicas(counts: tuple[int, int], workspaces: dict[str, Workspace]) -> tuple[int, int]:
    for dp in (workspace for name, workspace in workspaces.items() if name.startswith("dp")):
        dp.agree(_CALL)
        first, second = zip(*map(_COUNTS.unpack, dp.channel.all_gather(_COUNTS.pack(*counts))))
        counts = sum(first), sum(second)
    return counts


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
    over "cp". The model's loss is then this rank's share of the mean over all replicas' tokens, and has the same
    gradient under DDP and FSDP2.
    """
    check_choice("cp_comm_type", cp_comm_type, [mode for mode in MODES if "+" not in mode])
    workspaces = {} if mesh is None else workspaces_of(mesh)
    cp, tp = workspaces.get("cp"), workspaces.get("tp")
    given = _tokens_of(batch)
    tokens = given.at_least(1 if cp is None else cp.size)
    check_packing(model, None if cp is None else int(tokens.fields["position_ids"].max()) + 1)
    inner = inner_model(model)
    switches = _switches(batch, tokens, inner)
    for workspace in filter(None, (cp, tp)):
        workspace.agree(tokens.statement(), SAME_BATCH)
    own = int((tokens.fields["shift_labels"] != IGNORED).sum()), sum(given.lengths)
    targets, total = _over_replicas(own, workspaces)
    if mesh is not None:
        _prepare_gradients(model, workspaces)
    group, device = None if cp is None else cp.group, inner.device
    layout = SequenceLayout(tokens.lengths, group, order=order, multiple_of=1 if tp is None else tp.size)

    def mine(values: Tensor, fill: int) -> Tensor:
        return uploaded(layout.shard(values, fill=fill)[None], device)

    fields = {name: mine(values, _fill(name)) for name, values in tokens.fields.items()}
    shard = Shard(layout, group, cp_comm_type)
    # With no mask, transformers would wait for the GPU to look for documents in the positions.
    mask, labels = shard.mask_for(fields["input_ids"]), fields["shift_labels"]
    real = mine(torch.arange(sum(tokens.lengths), device="cpu") < own[1], 0) if has_balancing_loss(inner) else None
    pooled = [workspace for name, workspace in workspaces.items() if name not in ("tp", "pp")]
    whole = Batch(real, max(total, 1), targets, pooled, None if mesh is None else counted_over(mesh))
    whole.attach(inner, mask, labels)
    # `labels` only makes the model compute a loss.
    ours: dict[str, Any] = {"attention_mask": mask, "labels": labels, "use_cache": False}
    count = uploaded(torch.tensor([max(targets, 1)], device="cpu"), device)[0]
    ours["num_items_in_batch"] = count if whole.counted is None else marked(count, whole.counted)
    return switches | fields | ours | shard._asdict()


def _switches(batch: Mapping[str, Any], tokens: _Tokens, model: nn.Module) -> dict[str, bool]:
    """Of the batch's other fields. Those that no model reads, such as a data set's row numbers, are left out."""
    others = {name: value for name, value in batch.items() if value is not None and name not in tokens.fields}
    read = {*inspect.signature(type(model).forward).parameters, "num_items_in_batch"}.difference(_PER_TOKEN)
    lost = [name for name, value in others.items() if not isinstance(value, bool)]
    if lost := sorted(name for name in lost if name in read or name.startswith(_MEDIA)):
        raise ValueError(
            f"shard_batch cannot split {', '.join(lost)}. It takes {', '.join(_PER_TOKEN)}, and any other tensor of "
            "their shape. Add what is the same for all ranks to its result."
        )
    return {name: value for name, value in others.items() if isinstance(value, bool)}


def _tokens_of(batch: Mapping[str, Any]) -> _Tokens:
    given = _checked_batch(batch)
    inputs = given["input_ids"]
    positions = given.get("position_ids", torch.arange(inputs.shape[1], device="cpu"))
    shape = (inputs.shape[0], inputs.shape[1])
    rows, lengths = Documents.of(shape, given.get("attention_mask"), positions, batch.get("cu_seq_lens_q"))

    def real(values: Tensor) -> Tensor:
        values = values.cpu().expand(shape).flatten()
        return values if rows is None else values[rows]

    if "shift_labels" in given:
        targets = real(given["shift_labels"]).long()
    else:
        targets = real(given.get("labels", inputs)).long().roll(-1)
        if len(targets):
            targets[torch.tensor(lengths, device="cpu").cumsum(0) - 1] = IGNORED
    others = {name: values for name, values in batch.items() if name not in (*_PER_TOKEN, *FLATTENED)}
    fields = {
        name: real(values)
        for name, values in others.items()
        if isinstance(values, Tensor) and values.shape == shape and not name.startswith(_MEDIA)
    }
    fields |= {"input_ids": real(inputs).long(), "position_ids": real(positions).long(), "shift_labels": targets}
    return _Tokens(fields, lengths)


def _checked_batch(batch: Mapping[str, Any]) -> dict[str, Tensor]:
    if not isinstance(batch, Mapping) or batch.get("input_ids") is None:
        raise ValueError(
            f"batch is a {type(batch).__name__} without input_ids. Pass what a tokenizer or collator gives."
        )
    if "layout" in batch:
        raise ValueError("batch is already a result of shard_batch. Pass it to the model.")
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
