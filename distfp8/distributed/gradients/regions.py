"""Finds out which replicated parameters have only a part of their gradient on each tensor-parallel rank.

Our layers say so of theirs. Any other module's depends on where it runs: on the rank's own heads, features or tokens,
or on values that all ranks share. Only in the second case do the ranks' gradients agree.
"""

import math

import torch
from torch import Tensor, nn

from distfp8._torch import Dropout
from distfp8.distributed.gradients import groups
from distfp8.distributed.gradients.parameters import Held
from distfp8.module.base import Layer
from distfp8.quantization.agreement import merged
from distfp8.quantization.slots import capturing
from distfp8.tensor_parallel.ledger import Entry
from userbuffers.workspace import Workspace

_NOISE = 1e-3  # of kernels that add in no fixed order
_FEW = 4
_TRIALS = 32  # a gradient of zeros shows nothing, and nor do the first steps under a gradient scaler
_AGREE, _DIFFER = 1, 2

Trained = list[tuple[Held, Entry]]


def is_sequence_parallel(model: nn.Module) -> bool:
    return any(isinstance(module, Layer) and module.sequence_parallel for module in model.modules())


def is_partial(held: Held, entry: Entry, sequence_parallel: bool) -> bool:
    return next(said for said in (held.partial, entry.partial, sequence_parallel) if said is not None)


def _agree(gradient: Tensor | None, spread: float) -> bool:
    """Parts of a few numbers can lie close by chance."""
    return spread <= (_NOISE if gradient is not None and gradient.numel() >= _FEW else _NOISE**2)


def _check_dropout(model: nn.Module, held: Held, tp: Workspace) -> None:
    """Collective. Masks that differ outside a region would pass for a region."""
    drops = any(isinstance(each, Dropout) and each.training and each.p > 0 for each in model.modules())
    if not groups.same_lists(tp, "a call of sync_gradients", [str(torch.initial_seed())] * drops):
        raise ValueError(
            f"The gradient of {held.name} differs among tensor-parallel ranks that are seeded differently and use "
            "nn.Dropout, so they may not compute one function. Seed them alike. If the parameter does lie between a "
            "column and a row layer, set its sequence_parallel = True."
        )


def classify(model: nn.Module, pairs: Trained, workspaces: dict[str, Workspace], sequence_parallel: bool) -> None:
    """Collective, on gradients that are not summed yet. It waits for the GPU, until all are known.

    Under sequence parallelism, gradients also agree if the ranks happen to have the same tokens, and a bias's may not
    depend on the tokens at all. So there another's must differ, and not that of its module's weight.
    """
    tp = workspaces["tp"]
    pairs = [each for each in pairs if each[0].partial is not False and not groups.covers(each[0].managed, tp.ranks)]
    unknown = {entry for held, entry in pairs if held.partial is entry.partial is None and entry.trials < _TRIALS}
    if not unknown or capturing():
        return
    gradients = [entry.gradient() for _, entry in pairs]
    spreads = zip(gradients, groups.spreads_over(gradients, tp))
    own = (0 if math.isnan(spread) else _AGREE if _agree(each, spread) else _DIFFER for each, spread in spreads)
    verdicts = merged(own, (each for each in workspaces.values() if each is not tp))
    differing = [held for (held, _), verdict in zip(pairs, verdicts) if verdict & _DIFFER]
    if not sequence_parallel and (suspect := next((held for held in differing if held.partial is None), None)):
        _check_dropout(model, suspect, tp)
    split = {held.module for held in differing if held.name.rpartition(".")[2] == "weight"}
    for (held, entry), verdict in zip(pairs, verdicts):
        if entry in unknown:
            entry.trials += 1
            if verdict & _DIFFER:
                entry.partial = True
            elif verdict and (differing or not sequence_parallel):
                entry.partial = sequence_parallel and held.module in split
