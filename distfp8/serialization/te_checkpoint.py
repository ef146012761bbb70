"""Opens a file that `torch.save` wrote in a Transformer Engine script, without running code from it."""

import argparse
import io
import os
import pickle
from typing import IO, Any

import torch

from distfp8.module.foreign_state import refusal

_DATA = (io.BytesIO, argparse.Namespace)


def load_te_checkpoint(file: str | os.PathLike[str] | IO[bytes], map_location: Any = "cpu") -> Any:
    """`torch.load(weights_only=True)`, which also takes Transformer Engine 1's `_extra_state` and saved arguments.

    Pass the state dict in the result to `load_state_dict`.
    """
    allowed = torch.serialization.get_safe_globals()  # the context would take these away as it ends
    try:
        with torch.serialization.safe_globals([kind for kind in _DATA if kind not in allowed]):
            return torch.load(file, map_location, weights_only=True)
    except pickle.UnpicklingError as error:
        raise ValueError(
            f"{file} holds more than tensors and plain data, and none of it was run: {refusal(error)}. "
            "Save the state dict alone, with any FP8 weights dequantized."
        ) from None
