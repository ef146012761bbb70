"""Which of a model's linears are its output head, its routers and its adapters, all of which keep their precision.

The logits and the choice of experts are sensitive to rounding, and an adapter is too thin to gain from FP8.
"""

import itertools
import re
from collections.abc import Iterator
from contextlib import suppress

from torch import nn

from distfp8._torch import CHECKPOINTED_CHILD, COMPILED_CHILD, FSDP1_CHILD, Convolution

HEAD, ROUTER, ADAPTER = "an output head", "a router", "an adapter"

_WRAPPERS = {COMPILED_CHILD, CHECKPOINTED_CHILD, FSDP1_CHILD}
_WRAPPED = {"base_layer", "original_module", "modules_to_save"}  # where PEFT keeps the layer itself
_SURE_HEAD = re.compile(r"(\w+_)?lm_heads?|embed_out|unembed\w*|qa_outputs")
_HEAD = re.compile(r"(\w+_)?(head|classifier)|score|output_layer|(to_)?logits")
_HEADS = re.compile(r"(\w+_)?(heads|classifiers)")
_PERHAPS_HEAD = re.compile(r"out(put)?(_proj(ection)?)?|proj_out|decoder|fc")
_GATE = re.compile(r"(\w+_)?(gate|gating)(_network)?|wg")
_ADAPTER = re.compile(r"(\w+_)?(lora|dora|adapter)(s|[ab]|_\w+)?", re.IGNORECASE)
_ADAPTED = re.compile(r"base\w*|linear|orig\w*|frozen\w*|pretrained\w*")


def is_conv1d_class(kind: type) -> bool:
    """transformers' linear with a transposed weight, as in GPT-2."""
    return kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers")


def is_conv1d(module: nn.Module) -> bool:
    return any(map(is_conv1d_class, type(module).__mro__))


def is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or is_conv1d(module)


def is_adapted(module: nn.Module) -> bool:
    """By PEFT."""
    return hasattr(type(module), "adapter_layer_names")


def features_of(linear: nn.Module) -> tuple[int, int]:
    """In and out. A parametrized weight would be computed if it were read."""
    weight = linear._parameters.get("weight")
    if weight is None or nn.parameter.is_lazy(weight) or weight.dim() != 2:
        return getattr(linear, "in_features", 0), getattr(linear, "out_features", 0)
    return (weight.shape[0], weight.shape[1]) if is_conv1d(linear) else (weight.shape[1], weight.shape[0])


def head_of(model: nn.Module) -> nn.Module | None:
    """The one that a transformers model names."""
    with suppress(AttributeError, NotImplementedError):  # a pipeline's stage may lack the part that has it
        head = model.get_output_embeddings()  # type: ignore[operator]
        return getattr(head, "base_layer", head)
    return None


def _path(name: str) -> list[str]:
    return [part for part in name.split(".") if part and part not in _WRAPPERS]


def _linears_in(module: nn.Module) -> list[nn.Module]:
    return [each for each in module.modules() if is_linear(each)]


def _in_block(path: list[str]) -> bool:
    """Whether it lies in a numbered member of a named list, such as layers.3."""
    return any(inner.isdigit() and not outer.isdigit() for outer, inner in itertools.pairwise(path))


def _adapters(model: nn.Module) -> Iterator[nn.Module]:
    for name, module in model.named_modules():
        if is_adapted(module) or is_linear(module):
            added = (child for own, child in module.named_children() if own not in _WRAPPED)
            yield from (each for child in added for each in _linears_in(child))
        if hasattr(type(module), "get_base_model") and "prompt_encoder" in module._modules:
            yield from _linears_in(module.get_submodule("prompt_encoder"))
        words = [part for part in _path(name) if not part.isdigit()]
        if is_linear(module) and any(map(_ADAPTER.fullmatch, words[-2:])) and not _ADAPTED.fullmatch(words[-1]):
            yield module


def _named_heads(model: nn.Module) -> Iterator[nn.Module]:
    for name, module in model.named_modules():
        if hasattr(type(module), "get_output_embeddings") and isinstance(head := head_of(module), nn.Module):
            yield from _linears_in(head)
        *parents, own = _path(name) or [""]
        if _SURE_HEAD.fullmatch(own):
            yield from _linears_in(module)
        elif _HEAD.fullmatch(own) and not _in_block(parents):
            yield from _last_of(module)
        elif _HEADS.fullmatch(own) and not _in_block(parents):
            yield from filter(is_linear, module.children())


def _last_of(module: nn.Module) -> list[nn.Module]:
    """Its last linear, with the copies that PEFT trains in its place."""
    if is_linear(module) or is_adapted(module):
        return _linears_in(module)
    holders = [child for child in module.children() if _linears_in(child)]
    return _last_of(holders[-1]) if holders else []


def _unnamed_heads(model: nn.Module) -> Iterator[nn.Module]:
    """Those that are tied to an embedding, or have its size, or come last in a model of blocks."""
    embeddings = [each for each in model.modules() if hasattr(each, "num_embeddings") and hasattr(each, "weight")]
    tied, words = {id(each._parameters.get("weight")) for each in embeddings}, {e.num_embeddings for e in embeddings}
    paths = {module: _path(name) for name, module in model.named_modules() if is_linear(module)}
    last, has_blocks = _last_of(model), any(map(_in_block, paths.values()))
    for linear, path in paths.items():
        (width, count), weight = features_of(linear), linear._parameters.get("weight")
        signs = [bool(path and _PERHAPS_HEAD.fullmatch(path[-1])), linear in last, count in words and count != width]
        if (weight is not None and id(weight) in tied) or (
            not _in_block(path) and sum(signs) >= 2 and (signs[2] or has_blocks)
        ):
            yield linear


def _expert_count(block: nn.Module) -> int | None:
    """None unless `block` is a mixture of experts, and 0 if their number does not show."""
    stacked = [each for each in block.parameters(recurse=False) if not nn.parameter.is_lazy(each) and each.dim() == 3]
    for name, experts in block.named_children():
        if name.endswith("experts") and "shared" not in name:
            if isinstance(experts, nn.ModuleList | nn.ModuleDict):
                return len(experts)
            return next((each.shape[0] for each in experts.parameters() if each.dim() == 3), 0)
    return stacked[0].shape[0] if stacked and stacks_experts("", block) else None


def _routers(model: nn.Module) -> Iterator[nn.Module]:
    for name, module in model.named_modules():
        own, count = name.rpartition(".")[2], _expert_count(module)
        named = "router" in own.split("_") or type(module).__name__.endswith(("Router", "Gating"))
        if named and name and count is None:
            yield from _linears_in(module)
        for own, child in module.named_children() if count is not None else ():
            if _GATE.fullmatch(own) or (is_linear(child) and (count == 0 or features_of(child)[1] <= (count or 0))):
                yield from _linears_in(child)


def stacks_experts(name: str, module: nn.Module) -> bool:
    """Whether `module` holds the weights of several experts in a parameter of its own, and so has no linears."""
    if is_linear(module) or hasattr(module, "_projections") or isinstance(module, Convolution):
        return False
    own = [(key, each) for key, each in module.named_parameters(recurse=False) if not nn.parameter.is_lazy(each)]
    if any(each.dim() == 3 and min(each.shape) > 1 for _, each in own):
        return bool(
            re.search("expert|moe", " ".join([name, type(module).__name__, *dict(own), *module._modules]), re.I)
        )
    flattened = any(each.dim() == 2 and "bias" not in key for key, each in own)
    return flattened and "Expert" in type(module).__name__


def roles_of(model: nn.Module) -> dict[nn.Module, str]:
    """For the linears that have one."""
    roles = dict.fromkeys([*_named_heads(model), *_unnamed_heads(model)], HEAD)
    return roles | dict.fromkeys(_routers(model), ROUTER) | dict.fromkeys(_adapters(model), ADAPTER)
