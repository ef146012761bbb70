"""Brings the weights of pipeline stages to rank 0.

Rank 0 may export a whole model alone, so no collective can ask who holds what. The ranks that call leave word in the
job's store. A transformers model's config tells whether any stage is still to come. For another model, the ranks wait
a little for each other, and one that misses the meeting with weights of its own causes an error.
"""

import functools
import hashlib
import pickle
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from distfp8.distributed.together import arrive, listed, own_rank
from distfp8.huggingface.export_config import Form, Loaded
from userbuffers.timeout import Timeout

_FOR_OTHERS, _FOR_RANK_0 = 5.0, 30.0  # seconds to wait where nothing says that they will come
_MISSED = "Call torch.distributed.barrier() before the export, so that the pipeline's stages begin it together."


class _Holding(NamedTuple):
    forms: dict[str, Form]
    checksums: dict[str, int]


class _Verdict(NamedTuple):
    whole: _Holding
    senders: dict[str, int]  # the lowest rank that has each key


def _merged(holdings: dict[int, _Holding]) -> _Verdict:
    whole, senders = _Holding({}, {}), dict[str, int]()
    for rank, (forms, checksums) in holdings.items():
        for key, form in forms.items():
            senders.setdefault(key, rank)
            total = checksums.get(key, 0)
            if (whole.forms.setdefault(key, form).shape, whole.checksums.setdefault(key, total)) != (form.shape, total):
                raise ValueError(
                    f"{key} differs between ranks {senders[key]} and {rank}, so an export would lose one. Pipeline "
                    "stages must keep the whole model's names. To export one of several replicas, call on rank 0 alone."
                )
    return _Verdict(whole, senders)


def _check_whole(forms: dict[str, Form], loaded: Loaded) -> None:
    if lacking := loaded.lacking(forms):
        sources = {re.sub(r"parametrizations\.(\w+)\.original\d*$|_(orig|v)$", r"\1", key) for key in forms}
        if computed := sources.intersection(lacking):
            raise ValueError(
                f"The model computes {listed(computed)} from other tensors, which a loader would not. First call "
                "torch.nn.utils' prune.remove, parametrize.remove_parametrizations or the like on those layers."
            )
        raise ValueError(
            f"The model lacks {listed(lacking)}, which its config describes and a loader would draw at random. If it "
            "is a pipeline stage, every rank must call export_fp8_weights with the same folder, and the stages must "
            "keep the whole model's names."
        )


class Stages:
    """If the export fails on one rank, it does on those that wait for it."""

    def __init__(self, folder: Path) -> None:
        self._rank, self._size = own_rank(), dist.get_world_size() if dist.is_initialized() else 1
        self._senders: list[int] = []
        if self._size > 1:
            world: Any = dist.group.WORLD
            name = f"distfp8/export/{hashlib.sha256(bytes(folder.absolute())).hexdigest()}"
            call = world.get_group_store().add(f"{name}/calls/{self._rank}", 1)
            self._store: Any = dist.PrefixStore(f"{name}/{call}", world.get_group_store())
            self._seconds = Timeout(world)()

    def __enter__(self) -> "Stages":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None and self._size > 1:
            self._store.compare_set("failed", "", f"rank {self._rank} with {type(error).__name__}: {error}")
        if error is None and self._senders:
            if self._rank == 0:
                self._store.set("written", "yes")
            self._require(lambda: self._store.check(["written"]), "rank 0 to write")

    def _wait(self, ready: Callable[[], bool], seconds: float) -> bool:
        arrived = arrive(lambda: self._store.check(["failed"]) or ready(), seconds)
        if self._store.check(["failed"]):
            raise RuntimeError(f"export_fp8_weights failed on {self._store.get('failed').decode()}")
        return arrived

    def _require(self, ready: Callable[[], bool], what: str) -> None:
        if not self._wait(ready, self._seconds):
            raise TimeoutError(f"export_fp8_weights waited {self._seconds:g} seconds for {what}.")

    def _settle(self, rank: int, wish: str) -> bool:
        """Whether a rank "stays" to send its weights or "leaves" is decided by the first of it and rank 0 to say."""
        return self._store.compare_set(f"fate/{rank}", "", wish).decode() == wish

    def meet(
        self, forms: dict[str, Form], checksums: Callable[[], dict[str, int]], loaded: Loaded
    ) -> tuple[dict[str, Form], Collection[str]]:
        """The whole model's tensors, and the keys of those that this rank provides."""
        if self._size == 1 or (loaded.model is not None and not loaded.lacking(forms)):
            _check_whole(forms, loaded)
            return forms, () if self._rank else forms
        own = _Holding(forms, checksums())
        verdict = self._attend(own, loaded) if self._rank else self._preside(own, loaded)
        if verdict is None:
            return forms, ()
        self._senders = sorted(set(verdict.senders.values()) - {0})
        return verdict.whole.forms, {key for key, rank in verdict.senders.items() if rank == self._rank}

    def _preside(self, own: _Holding, loaded: Loaded) -> _Verdict:
        holdings, forms = {0: own}, dict(own.forms)

        def all_here() -> bool:
            for rank in range(self._size):
                if rank not in holdings and self._store.check([f"holds/{rank}"]):
                    holdings[rank] = pickle.loads(self._store.get(f"holds/{rank}"))
                    forms.update(holdings[rank].forms)
                    self._store.delete_key(f"holds/{rank}")
            return len(holdings) == self._size

        self._wait(lambda: all_here() or not loaded.lacking(forms), self._seconds)
        _check_whole(forms, loaded)
        self._wait(all_here, _FOR_OTHERS)
        verdict = _merged(dict(sorted(holdings.items())))
        for rank in set(verdict.senders.values()) - {0}:
            if not self._settle(rank, "stays"):
                raise ValueError(f"Rank {rank} holds weights that rank 0 lacks, and gave up waiting. {_MISSED}")
        self._store.set("verdict", pickle.dumps(verdict))
        return verdict

    def _attend(self, own: _Holding, loaded: Loaded) -> _Verdict | None:
        self._store.set(f"holds/{self._rank}", pickle.dumps(own))
        decided = functools.partial(self._store.check, ["verdict"])
        patience = _FOR_RANK_0 if loaded.model is None else self._seconds
        if not self._wait(decided, patience) and self._settle(self._rank, "leaves"):
            _check_whole(own.forms, loaded)
            return None
        self._require(decided, "rank 0")
        verdict: _Verdict = pickle.loads(self._store.get("verdict"))
        if missed := _merged({0: verdict.whole, self._rank: own}).senders.keys() - verdict.senders.keys():
            raise ValueError(f"Rank 0 began to export without {listed(missed)}. Delete that export. {_MISSED}")
        return verdict

    def gathered(self, own: dict[str, Tensor]) -> dict[str, Tensor]:
        """On rank 0. One tensor travels at a time, as bytes, since not every backend or pickle takes FP8."""
        if self._rank in self._senders:
            self._store.set(f"ready/{self._rank}", str(len(own)))
            self._require(lambda: self._store.check(["receiving"]), "rank 0")
            for key, tensor in own.items():
                data = tensor.flatten().contiguous().view(torch.uint8)
                dist.send_object_list([key, tensor.shape, tensor.dtype, data], 0)
        if self._rank == 0 and self._senders:
            self._require(lambda: self._store.check([f"ready/{rank}" for rank in self._senders]), "the other stages")
            self._store.set("receiving", "yes")
            for rank in self._senders:
                for _ in range(int(self._store.get(f"ready/{rank}"))):
                    letter: list[Any] = [None] * 4
                    dist.recv_object_list(letter, rank)
                    key, shape, dtype, data = letter
                    own[key] = data.view(dtype).view(shape)
        return own
