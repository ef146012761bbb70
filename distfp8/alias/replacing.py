"""Accelerate and Lightning replace PyTorch's layers by ours, and copy only the values.

That would unfreeze a weight, untie it, and take it from an optimizer. So the new layer gets the old one's parameters.
"""

import re
import sys

from torch import nn

from distfp8._torch import untouched

_CONVERTERS = re.compile(r"(accelerate|lightning\w*)\..*\.transformer_engine")


def keep_parameters(parent: nn.Module, name: str, new: nn.Module | None) -> nn.Module | None:
    """A hook for a module's registration. It leaves a layer in place that does more than the new one would."""
    old, assigner = parent._modules.get(name), sys._getframe(2).f_globals.get("__name__", "")
    if old is None or new is None or not _CONVERTERS.fullmatch(assigner):
        return None
    theirs, ours = ({key: each.shape for key, each in layer.named_parameters()} for layer in (old, new))
    if theirs != ours or not (untouched(old, nn.Linear) or untouched(old, nn.LayerNorm)):
        return old
    for key, parameter in old.named_parameters():
        setattr(new, key, parameter)
    return new.train(old.training)
