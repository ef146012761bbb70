"""Whether the layers are being traced for ONNX. They then run as PyTorch's own operations, which it can translate."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.compiler import assume_constant_result, is_exporting

__all__ = ["is_in_onnx_export_mode", "onnx_export", "te_translation_table"]

# For `custom_translation_table`. It is empty, since the graph holds only standard operators.
te_translation_table: dict[Callable[..., Any], Callable[..., Any]] = {}
_asked = False


@contextmanager
def onnx_export(enabled: bool = False) -> Iterator[None]:
    """Has `torch.export.export` trace the layers for ONNX. `torch.onnx.export` does so without it."""
    global _asked
    before, _asked = _asked, enabled
    try:
        yield
    finally:
        _asked = before


def is_in_onnx_export_mode() -> bool:
    return _asked or torch.onnx.is_in_onnx_export()


@assume_constant_result
def traced_for_onnx() -> bool:
    return is_exporting() and is_in_onnx_export_mode()


def refuse_export(subject: str, remedy: str = "Use PyTorch's own operations for that part of the model") -> None:
    if traced_for_onnx():
        raise NotImplementedError(f"distfp8 cannot export {subject} to ONNX. {remedy}.")
