"""Finds out which replicated parameters have only a part of their gradient on each tensor-parallel rank.

Our layers say so of theirs. Any other module's depends on where it runs: on the rank's own heads, features or tokens,
or on values that all ranks share. Only in the second case do the ranks' gradients agree.
"""

import math
from collections import defaultdict

from torch import nn

from distfp8.integrations.gradients import groups
from distfp8.integrations.gradients.parameters import Held
from distfp8.layers.base import Layer
from distfp8.scaling.slots import capturing
from distfp8.tensor_parallel.ledger import Entry
from userbuffers.workspace import Workspace

_NOISE = 1e-3  # of kernels that add in no fixed order
_TRIALS = 32  # a gradient of zeros shows nothing, and nor do the first steps under a gradient scaler
_AGREE, _DIFFER = 1, 2

Trained = list[tuple[Held, Entry]]


def is_sequence_parallel(model: nn.Module) -> bool:
    return any(isinstance(module, Layer) and module.sequence_parallel for module in model.modules())


def is_partial(held: Held, entry: Entry, sequence_parallel: bool) -> bool:
    return next(said for said in (held.partial, entry.partial, sequence_parallel) if said is not None)


def _whole_modules(pairs: Trained, verdicts: bytes) -> set[nn.Module]:
    """Under sequence parallelism, gradients also agree if the ranks happen to have the same tokens, and a bias's may
    not depend on the tokens at all. So all of a module's must agree, while another's differ."""
    by_module: dict[nn.Module, set[int]] = defaultdict(set)
    for (held, _), verdict in zip(pairs, verdicts):
        by_module[held.module].add(verdict)
    differ = any(verdict & _DIFFER for verdict in verdicts)
    return {module for module, seen in by_module.items() if differ and seen == {_AGREE} and hasattr(module, "weight")}


def classify(pairs: Trained, workspaces: dict[str, Workspace], sequence_parallel: bool) -> None:
    """Collective, on gradients that are not summed yet. It waits for the GPU, until all are known."""
    tp = workspaces["tp"]
    pairs = [
        (held, entry)
        for held, entry in pairs
        if held.partial is not False and not groups.covers(held.managed, tp.ranks)
    ]
    unknown = [entry for held, entry in pairs if held.partial is entry.partial is None and entry.trials < _TRIALS]
    if not unknown or capturing():
        return
    spreads = groups.spreads_over([entry.gradient() for _, entry in pairs], tp)
    own = (0 if math.isnan(spread) else _DIFFER if spread > _NOISE else _AGREE for spread in spreads)
    verdicts = groups.merged(own, (each for each in workspaces.values() if each is not tp))
    whole, by_entry = _whole_modules(pairs, verdicts), {entry: (held, v) for (held, entry), v in zip(pairs, verdicts)}
    witnessed = any(verdict & _DIFFER for verdict in verdicts)
    for entry in unknown:
        held, verdict = by_entry[entry]
        entry.trials += 1
        if verdict & _DIFFER:
            entry.partial = True
        elif verdict and (witnessed or not sequence_parallel):
            entry.partial = sequence_parallel and held.module not in whole
