"""Tells, by their values, whether gradients that sync_gradients has not seen were summed in some other way.

It is asked from inside an optimizer's step, which other ranks need not take. So it uses no collective: two ranks leave
sketches in the store, and one that finds no answer goes on.
"""

import json
import math
import zlib
from collections import Counter
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from distfp8._torch import local
from distfp8.distributed.gradients import groups
from distfp8.distributed.together import arrive
from distfp8.tensor_parallel.ledger import Ranks
from userbuffers._torch import default_store

_NOISE = 1e-2
_PATIENCE = {False: 30.0, True: 5.0}  # seconds, by whether the group is only presumed to hold copies

_exchanges = Counter[str]()


class Copy(NamedTuple):
    name: str
    weight: Tensor
    gradient: Tensor | None


def _exchange(subject: str, ranks: Ranks, own: Tensor, seconds: float) -> Tensor | None:
    """The first rank hears from the second, and the others from the first."""
    store, rank = default_store(), dist.get_rank()
    subject = f"distfp8/gradients/{zlib.crc32(repr((ranks, subject)).encode()):08x}"
    ours, theirs = (f"{subject}/{_exchanges[subject]}/{each}" for each in (rank, ranks[rank == ranks[0]]))
    if rank in ranks[:2]:
        store.set(ours, json.dumps(own.tolist()))
    if not arrive(lambda: store.check([theirs]), seconds):
        store.delete_key(ours)
        return None
    _exchanges[subject] += 1
    return torch.tensor(json.loads(store.get(theirs)), dtype=own.dtype, device=own.device)


def check_copies(copies: list[Copy], ranks: Ranks, presumed: bool) -> bool:
    """Raise if the ranks have equal weights with unequal gradients. Returns False if the gradients show nothing.

    The ranks of a `presumed` group are taken to hold copies only if all the weights are equal.
    """
    subject = repr([(copy.weight.dtype, copy.weight.shape) for copy in copies])
    tensors = [local(copy.weight) for copy in copies], [copy.gradient for copy in copies]
    own = torch.stack([groups.sketches(each, torch.device("cpu")) for each in tensors])
    if (theirs := _exchange(subject, ranks, own, _PATIENCE[presumed])) is None:
        return True
    equal = (own[0] == theirs[0]).all(1).tolist()
    if presumed and not all(equal):
        return True
    spreads = groups.spreads(own[1], theirs[1])
    for copy, same_weight, spread in zip(copies, equal, spreads):
        if same_weight and spread > _NOISE:
            raise RuntimeError(
                f"Ranks {list(ranks)} hold copies of {copy.name}, but their gradients differ, so the copies would "
                "drift apart. Call distfp8.sync_gradients(model, mesh) after the last backward, before clipping and "
                "the optimizer's step. If some ranks are to train apart, give it a mesh without their dimension."
            )
    return not all(map(math.isnan, spreads))
