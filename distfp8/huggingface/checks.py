"""Which transformers models can take a shard of a batch."""

import ast
import functools
import inspect
from typing import Any

from torch import nn

from distfp8.huggingface.attention import NAME


def checked_model(model: nn.Module, split_positions: int | None) -> Any:
    """The transformers model inside any wrappers. Another attention would ignore the layout, and raise nothing.

    `split_positions` is how many positions a batch has, if it is split over several ranks.
    """
    modules: Any = model.modules() if isinstance(model, nn.Module) else ()
    inner = next((module for module in modules if hasattr(type(module), "_supports_attention_backend")), None)
    if inner is None:
        raise ValueError(f"shard_batch takes a transformers model first, not a {type(model).__name__}.")
    tunings = [getattr(each, "active_peft_config", None) for each in [model, *model.children()]]
    if any(getattr(each, "is_prompt_learning", False) for each in tunings):
        raise ValueError("Prompt and prefix tuning add tokens that a shard's layout does not have. Use LoRA instead.")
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
    kind: Any = type(inner)
    if not _has_causal_loss(kind):
        raise ValueError(
            f"{name} does not hand shifted labels and a token count to a causal language model's loss, so its loss "
            "would be wrong on a shard. Give shard_batch such a model, or its base model and compute the loss yourself."
        )
    if split_positions is not None:
        _check_rotation(config, split_positions)
    return inner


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
