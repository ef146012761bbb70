"""`prepare`: a transformers model made ready to train, and `log_probs` of such a model."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.weak import WeakIdKeyDictionary

from distfp8._torch import class_name, is_replica
from distfp8.context_parallel.groups import MODES
from distfp8.distributed.gradients.groups import compare, workspaces_of
from distfp8.functional.inputs import check_choice
from distfp8.huggingface import trainer
from distfp8.huggingface.attention import NAME, register_attention
from distfp8.huggingface.batches import check_splittable, inner_model
from distfp8.huggingface.blocks import Block
from distfp8.huggingface.decoder import Decoder
from distfp8.huggingface.experts import converted_experts, expert_group
from distfp8.huggingface.families import family_of
from distfp8.huggingface.forwards import checkpoint_whole, setting, surround
from distfp8.huggingface.guard import Guard
from distfp8.huggingface.head import Head
from distfp8.huggingface.objective import Objective
from distfp8.huggingface.saving import take_whole_tensors
from distfp8.huggingface.scales import share_scales
from distfp8.huggingface.sharding import Sharder, replica_mesh
from distfp8.huggingface.splitting import Splitter, check_heads
from distfp8.module.conversion import WHY_NOT, convert
from distfp8.module.converted import Converted, ConvertedLinear, is_convertible
from distfp8.module.frozen import Frozen
from distfp8.quantization.specs import checked_recipe, precision_of
from distfp8.recipe import Recipe
from distfp8.settings import notice
from userbuffers.workspace import Workspace

Model = TypeVar("Model", bound=nn.Module)

PREPARED = "_distfp8_prepared"


class Prepared(NamedTuple):
    mesh: DeviceMesh | None  # None if it has one rank
    objective: Objective
    blocks: list[Block]


def prepared_of(model: Any) -> Prepared | None:
    """Of the model inside any wrappers."""
    return getattr(inner_model(model), PREPARED, None)


def _checked(model: nn.Module, mesh: DeviceMesh | None) -> Any:
    if (inner := inner_model(model)) is None:
        raise ValueError(f"prepare takes a transformers model, not a {class_name(model)}. For others, use convert.")
    if PREPARED in vars(inner):
        raise ValueError(f"This {class_name(inner)} is prepared already.")
    if model is not inner and not hasattr(type(model), "get_base_model"):
        raise ValueError(f"Prepare the model itself, before it is wrapped in a {class_name(model)}.")
    if model is not inner and model.active_peft_config.is_prompt_learning and mesh is not None:  # type: ignore[union-attr]
        raise ValueError("Prompt and prefix tuning lie outside the model that a mesh splits. Use LoRA instead.")
    if mesh is not None and "pp" in (mesh.mesh_dim_names or ()) and mesh["pp"].size() > 1:
        raise ValueError("prepare builds no pipeline. Give it a mesh without a 'pp' dimension, or use convert.")
    for name, parameter in model.named_parameters():
        if parameter.is_meta:
            raise ValueError(
                f"{name} is on the meta device. Load the model with from_pretrained and no device_map: that maps its "
                "files, and prepare then moves them to the GPU a block at a time."
            )
        if hasattr(parameter, "device_mesh"):
            raise ValueError(f"{name} is a DTensor already. Give prepare the whole model and a mesh, and it shards it.")
    return inner


def layers_of(model: Any) -> list[nn.Module]:
    """The outermost of its repeated blocks."""
    names = {name for each in model.modules() for name in getattr(each, "_no_split_modules", None) or ()}

    def below(module: nn.Module) -> Iterator[nn.Module]:
        for child in module.children():
            repeated = type(child).__name__ in names or hasattr(type(child), "gradient_checkpointing")
            yield from [child] if repeated and isinstance(module, nn.ModuleList) else below(child)

    return list(dict.fromkeys(below(model)))


def _members(units: list[nn.Module]) -> dict[nn.Module, list[nn.Module]]:
    """For each unit, its modules that lie in no earlier one."""
    owners: dict[nn.Module, nn.Module] = {}
    for unit in reversed(units):
        owners |= dict.fromkeys(unit.modules(), unit)
    members: dict[nn.Module, list[nn.Module]] = {unit: [] for unit in units}
    for module, unit in owners.items():
        members[unit].append(module)
    return members


class _Placer:
    """Moves modules to the mesh's device, with the first rank's values."""

    def __init__(self, mesh: DeviceMesh | None, workspaces: dict[str, Workspace]) -> None:
        self._mesh, self._workspaces, self._done = mesh, workspaces, set[nn.Module]()

    @torch.no_grad()
    def __call__(self, modules: Any) -> None:
        for module in (each for each in modules if self._mesh is not None and each not in self._done):
            self._done.add(module)
            module._apply(lambda tensor: tensor.to(self._mesh.device_type), recurse=False)  # type: ignore[union-attr]
            for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
                values = tensor.detach().contiguous()
                for workspace in self._workspaces.values():
                    dist.broadcast(values.view(-1).view(torch.uint8), group=workspace.group, group_src=0)
                tensor.copy_(values)


def _verified(families: dict[nn.Module, Any], decoder: Any, place: _Placer) -> list[Block]:
    """The first block of each kind stands for the others."""
    blocks, verdicts = (
        [Block(layer, family, decoder.rotary_emb) for layer, family in families.items()],
        dict[Any, bool](),
    )
    for block in blocks:
        if (kind := block.kind) not in verdicts and block.can_fuse():
            place([*block.module.modules(), decoder.rotary_emb])
            verdicts[kind] = block.agrees(decoder.rotary_emb)
            if not verdicts[kind]:
                notice(f"a {kind[0].__name__} does not compute what distfp8 expects, so it keeps its own forward.")
    return [each for each in blocks if verdicts.get(each.kind, True)]


def _gemms(layer: nn.Module, block: Block | None, splitter: Splitter | None) -> list[list[Converted]]:
    """The layer's linears, by the GEMM that they share, whose weights are used just as they are stored."""
    joint = [] if block is None else [each.bases for each in block.gemms()]
    alone = [[each] for each in layer.modules() if not any(each in gemm for gemm in joint)]
    joint = [own for gemm in joint for own in ([gemm] if all(map(_is_bound, gemm)) else [[each] for each in gemm])]
    plain = [gemm for gemm in joint + alone if all(map(_is_bound, gemm))]
    return [gemm for gemm in plain if splitter is None or all(map(splitter.is_stored_as_used, gemm))]


def _is_bound(module: nn.Module) -> bool:
    return type(module) is ConvertedLinear and module._binding is not None


def _refuse_copies(model: nn.Module, _: Any) -> None:
    """Their forwards would still be those of the first GPU's modules."""
    if is_replica(model):
        raise RuntimeError(
            "nn.DataParallel, which Trainer takes if one process sees several GPUs, cannot copy a prepared model. "
            "Launch with torchrun, or show the process one GPU with CUDA_VISIBLE_DEVICES."
        )


def prepare(
    model: Model,
    mesh: DeviceMesh | None = None,
    recipe: Recipe | None = None,
    fp8_head: bool = False,
    *,
    filter: Callable[[nn.Module, str], bool] | None = None,
    fp8_frozen: bool = True,
    cp_comm_type: str = "p2p",
    fsdp: Mapping[str, Any] | None = None,
) -> Model:
    """Make a transformers model, or a PeftModel, train in FP8 over `mesh`, in place. Returns `model`.

    Its linears are converted under `recipe` and `filter`, the blocks of known families are fused, and so are the head
    and the loss. The head keeps its precision unless `fp8_head`. With `fp8_frozen`, and no other rank in the mesh, the
    device holds the blocks' frozen weights in FP8 alone. `fsdp` holds further arguments of `fully_shard`.

    Collective. All ranks of a data-parallel replica then pass its whole batch. The loss is the mean over all replicas'
    tokens, and its backward leaves finished gradients. Build the optimizer after this call.
    """
    name, recipe = register_attention(), checked_recipe(recipe)
    check_choice("cp_comm_type", cp_comm_type, [mode for mode in MODES if "+" not in mode])
    workspaces = {} if mesh is None else workspaces_of(mesh)
    inner, (tp, cp) = _checked(model, mesh if workspaces else None), map(workspaces.get, ("tp", "cp"))
    decoder, layers = inner.get_decoder(), layers_of(inner)
    decoder = decoder if decoder is not inner and hasattr(decoder, "config") else inner.base_model
    before = WeakIdKeyDictionary(dict.fromkeys(inner.parameters()))
    families = {each: family for each in layers if (family := family_of(each)) and hasattr(decoder, "rotary_emb")}
    for layer in families if tp is not None else ():
        check_heads(layer.self_attn.config, tp.size)  # type: ignore[union-attr]
    if cp is not None:
        check_splittable(model, inner)
        if inner.config.is_encoder_decoder or not _is_causal(decoder):
            raise ValueError(f"prepare splits the sequences of causal decoders, and {class_name(inner)} is none.")
    ep = expert_group(mesh, inner)
    for workspace in workspaces.values():
        described = [f"{key} of {each.dtype} {list(each.shape)}" for key, each in model.named_parameters()]
        compare(workspace, "a call of prepare", described)
    convert(model, recipe, filter=filter, mesh=mesh)
    families = families if _is_causal(decoder) else {}
    if families or cp is not None or (precision_of(recipe).attention and inner._supports_attention_backend):
        decoder.config._attn_implementation = name
    place = _Placer(mesh, workspaces)
    blocks = {each.module: each for each in _verified(families, decoder, place)}
    table, head = _ends(inner)
    splitter = None if mesh is None or tp is None else Splitter(inner, mesh["tp"])
    if splitter is not None:
        blocks = {layer: block for layer, block in blocks.items() if splitter.plan_block(block)}
        splitter.plan_others(each.get_submodule("self_attn" if own.mixture else "") for each, own in families.items())
    split_head = splitter is not None and splitter.plan_vocabulary(table, head)
    fused_head = None if head is None else Head(head, recipe if fp8_head else None, tp if split_head else None, cp)
    objective = Objective(inner, fused_head, workspaces)
    if head is not None and fused_head is not None:
        surround(head, fused_head)
        vars(head).update({WHY_NOT: "prepare runs it in FP8, with the loss"} if fp8_head else {})
    for layer, block in blocks.items():
        surround(layer, block)
        share_scales(block)
    last, norm = next(reversed(blocks.values()), None), getattr(decoder, "norm", None)
    if last is not None and type(norm) is type(last.module.input_layernorm) and "forward" not in vars(norm):
        surround(decoder.norm, partial(last.last_norm, norm))
    if decoder.config._attn_implementation == NAME and (blocks or cp is not None):
        surround(decoder, Decoder(decoder, list(blocks.values()), workspaces, cp_comm_type))
    surround(inner, objective)
    _distribute(inner, decoder, layers, blocks, place, splitter, mesh, ep, fsdp or {})
    for layer in layers:
        checkpoint_whole(layer)
        for gemm in _gemms(layer, blocks.get(layer), None) if fp8_frozen and not workspaces else ():
            Frozen(gemm)
    inner.register_forward_pre_hook(_refuse_copies)
    vars(inner)[PREPARED] = Prepared(mesh if workspaces else None, objective, list(blocks.values()))
    if mesh is not None and workspaces:
        kept = set(map(id, inner.parameters()))
        Guard(inner, model, (each for each in before if id(each) not in kept))
        take_whole_tensors([inner, model], mesh)
        trainer.install(prepared_of)
    return model


def _is_causal(decoder: nn.Module) -> bool:
    found = [each.is_causal for each in decoder.modules() if hasattr(each, "is_causal")]
    return bool(found) and all(found)


def _ends(model: Any) -> tuple[Any, nn.Linear | None]:
    """The embedding, and the head if it is a plain linear."""
    try:
        table, head = model.get_input_embeddings(), model.get_output_embeddings()
    except NotImplementedError:
        return None, None
    return table, head if head is not None and is_convertible(head) and not isinstance(head, Converted) else None


def _distribute(
    model: Any,
    decoder: nn.Module,
    layers: list[nn.Module],
    blocks: dict[nn.Module, Block],
    place: _Placer,
    splitter: Splitter | None,
    mesh: DeviceMesh | None,
    ep: dist.ProcessGroup | None,
    options: Mapping[str, Any],
) -> None:
    """A block at a time, so that no rank's GPU ever holds the whole model."""
    replicas = mesh and replica_mesh(mesh)
    sharder = None if replicas is None else Sharder(replicas, options)
    experts: list[Any] = [] if ep is None and splitter is None else converted_experts(model)
    multimodal = model.config.get_text_config() is not model.config and not model.config.is_encoder_decoder
    always = {*(decoder if multimodal else model).modules(), *filter(None, _ends(model))}
    tables = [each for each in model.modules() if isinstance(each, nn.Embedding) and each is _ends(model)[0]]
    units = [each for layer in layers for each in (*filter(experts.__contains__, layer.modules()), layer)]
    units += [*experts, *tables, decoder, model.base_model, model]
    for unit, members in _members(list(dict.fromkeys(units))).items():
        place(members)
        if spreads := ep is not None and unit in experts:
            unit.spread_over(ep)  # type: ignore[operator]
        if splitter is not None:
            splitter.distribute(unit, members)
        if spreads:
            sharder.shard_experts(unit, mesh["expert_dp"])  # type: ignore[union-attr, index]
        if sharder is not None and unit in always and unit in layers:
            sharder.shard(unit, _gemms(unit, blocks.get(unit), splitter))
    if sharder is not None:
        sharder.finish(model, tables, [each for each in model.modules() if each not in always])


def log_probs(model: nn.Module, input_ids: Tensor, *, temperature: float = 1.0, **batch: Any) -> Tensor:
    """Of each token given those before it, under a prepared causal language model: [batch, tokens], in FP32.

    The tokens are `labels`, by default `input_ids` without their padding. The first of a row, and those whose label is
    -100, get 0. The logits are never whole, in the backward either. `batch` holds the model's other arguments.
    """
    if (prepared := prepared_of(model)) is None or not prepared.objective.is_ours:
        raise ValueError(f"log_probs takes a causal language model from prepare, and not this {class_name(model)}.")
    if not temperature > 0:
        raise ValueError(f"temperature={temperature} must be above 0.")
    if batch.get("labels") is None:
        real = torch.ones_like(input_ids) if batch.get("attention_mask") is None else batch["attention_mask"]
        batch["labels"] = input_ids.masked_fill((real == 0) | (real.roll(1, -1) == 0), -100)
    if getattr(inner_model(model).config, "output_router_logits", False):
        batch["output_router_logits"] = False
    with setting(prepared.objective, per_token=lambda logits: logits if temperature == 1 else logits / temperature):
        losses = model(input_ids=input_ids, **batch)[0]
    return -losses.view(input_ids.shape).roll(1, -1)
