"""Transformer Engine's modules, parents first, each with its members.

A name that we lack is absent, so that a framework's test for a feature stays true. The exceptions are those that
Megatron-Core imports whatever it is asked to do.
"""

import enum
import functools
import importlib.metadata
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from typing import Any, NoReturn

import torch
from torch.nn.modules.module import register_module_module_registration_hook

from distfp8 import attention, distributed, export, module, permutation, recipe, router, utils
from distfp8.alias import layers, scaling
from distfp8.alias.optimizers import FusedAdam
from distfp8.alias.replacing import keep_parameters
from distfp8.graph.callables import make_graphed_callables
from distfp8.module import padding
from distfp8.module.cross_entropy import parallel_cross_entropy
from distfp8.quantization import queries
from distfp8.quantization.stack import autocast, fp8_autocast


def _members(owner: Any, *names: str) -> dict[str, Any]:
    return {name: getattr(owner, name) for name in names or owner.__all__}


def _lacking(*names: str) -> dict[str, type]:
    """Classes that have no instances."""

    def refusal(name: str) -> Any:
        def refuse(*_: Any, **__: Any) -> NoReturn:
            raise NotImplementedError(f"distfp8 does not implement Transformer Engine's {name}.")

        return refuse

    return {name: type(name, (), {"__init__": refusal(name)}) for name in names}


_AVAILABLE = _members(
    queries, "is_fp8_available", "is_fp8_block_scaling_available", "is_mxfp8_available", "is_nvfp4_available"
)
_CONTEXTS = {
    "autocast": autocast,
    "fp8_autocast": fp8_autocast,
    "quantized_model_init": scaling.quantized_model_init,
    "fp8_model_init": scaling.quantized_model_init,
    "get_default_recipe": queries.get_default_recipe,
}
_QUANTIZATION = _CONTEXTS | _AVAILABLE
_QUANTIZATION |= {
    "FP8GlobalStateManager": scaling.FP8GlobalStateManager,
    "get_default_fp8_recipe": queries.get_default_recipe,
}
_QUANTIZATION |= {f"check_{name[3:-10]}_support": functools.partial(each, True) for name, each in _AVAILABLE.items()}
_USERBUFFERS = _members(module, "UserBufferQuantizationMode", "initialize_ub", "destroy_ub")
_ROPE = _members(attention, "RotaryPositionEmbedding", "apply_rotary_pos_emb")
_GROUPED = {"GroupedLinear": layers.GroupedLinear}
_MODULES = layers.LINEARS | layers.NORMS | _GROUPED | _members(padding, "Fp8Padding", "Fp8Unpadding") | _USERBUFFERS
_FUNCTIONS = {"make_graphed_callables": make_graphed_callables, "parallel_cross_entropy": parallel_cross_entropy}
_TENSOR = _lacking("QuantizedTensor")

_PYTORCH: dict[str, dict[str, Any]] = {
    "": {
        **_MODULES | layers.ATTENTIONS | _CONTEXTS | _AVAILABLE | _FUNCTIONS,
        **_members(distributed)
        | _members(permutation)
        | _members(utils)
        | _members(attention, "RotaryPositionEmbedding"),
        "TransformerLayer": layers.TransformerLayer,
        "onnx_export": export.onnx_export,
    },
    ".attention": layers.ATTENTIONS | _ROPE,
    ".attention.rope": _ROPE,
    ".cross_entropy": {"parallel_cross_entropy": parallel_cross_entropy},
    ".distributed": _members(distributed) | _members(scaling, "activation_recompute_forward"),
    ".export": _members(export),
    ".fp8": _QUANTIZATION,
    ".graph": {"make_graphed_callables": make_graphed_callables},
    ".module": _MODULES,
    ".module.base": _USERBUFFERS,
    ".module.fp8_padding": _members(padding, "Fp8Padding"),
    ".module.fp8_unpadding": _members(padding, "Fp8Unpadding"),
    ".module.grouped_linear": _GROUPED,
    ".optimizers": {"FusedAdam": FusedAdam, "FusedSGD": torch.optim.SGD},
    ".permutation": _members(permutation),
    ".quantization": _QUANTIZATION,
    ".quantized_tensor": _TENSOR,
    ".router": _members(router),
    ".tensor": _TENSOR,
    ".tensor.mxfp8_tensor": _lacking("MXFP8Tensor", "MXFP8Quantizer"),
    ".transformer": {"TransformerLayer": layers.TransformerLayer},
    ".utils": _members(utils),
}
MODULES: dict[str, dict[str, Any]] = {
    "transformer_engine": {"__version__": importlib.metadata.version("transformer_engine")},
    "transformer_engine.common": {},
    "transformer_engine.common.recipe": _members(recipe) | {"DelayedScaling": scaling.DelayedScaling},
    **{layers.PACKAGE + path: members for path, members in _PYTORCH.items()},
    "transformer_engine_torch": {"DType": enum.Enum("DType", ["kFloat8E4M3", "kFloat8E5M2"])},
}


def register() -> None:
    """In place of the module that is being imported."""
    origin = sys.modules["transformer_engine"].__file__
    register_module_module_registration_hook(keep_parameters)  # type: ignore[arg-type]
    for name, members in MODULES.items():
        spec = ModuleSpec(name, None, origin=origin, is_package=True)
        sys.modules[name] = made = importlib.util.module_from_spec(spec)
        vars(made).update(members)
        parent, _, own = name.rpartition(".")
        if parent:
            setattr(sys.modules[parent], own, made)
