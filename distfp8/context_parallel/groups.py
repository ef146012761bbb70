"""The ranks among which sequences are split, and how they work together."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import torch
import torch.distributed as dist

from distfp8 import settings
from distfp8.context_parallel.placement import pool
from distfp8.context_parallel.ring import Ring
from distfp8.context_parallel.schedule import Problem, schedule
from distfp8.context_parallel.ulysses import AllToAll, Ulysses
from distfp8.quantization.agreement import attentions, state
from userbuffers.transports import Transport
from userbuffers.workspace import Workspace

T = TypeVar("T")
Group = dist.ProcessGroup | Sequence[dist.ProcessGroup] | None

MODES = ("p2p", "all_gather", "a2a", "a2a+p2p")
_REMEDY = "Every context-parallel rank must make the same calls, with one layout or else equal numbers of tokens."


class Groups(NamedTuple):
    """An a2a group's consecutive ranks trade tokens for heads, and a ring runs across those. None is a single rank."""

    a2a_group: Workspace | None = None
    ring: Workspace | None = None
    at_once: bool = False  # the ring fetches all keys in one step

    @staticmethod
    def of(group: Group, mode: str | None) -> "Groups":
        if mode is not None and mode not in MODES:
            raise ValueError(f"cp_comm_type={mode!r} is not one of {', '.join(MODES)}.")
        pair = isinstance(group, Sequence)
        if group is not None and (pair != (mode == "a2a+p2p") or (isinstance(group, Sequence) and len(group) != 2)):
            raise ValueError(
                f"cp_comm_type={mode!r} does not fit cp_group={group!r}. "
                "'a2a+p2p' takes [a2a_group, p2p_group], and the other types take one group."
            )
        levels = group if isinstance(group, Sequence) else (group, None) if mode == "a2a" else (None, group)
        a2a_group, ring = (None if level is None else Workspace.of(level) for level in levels)
        if a2a_group is not None and ring is not None and len(set(a2a_group.ranks) & set(ring.ranks)) > 1:
            raise ValueError(
                f"The groups of 'a2a+p2p', ranks {a2a_group.ranks} and {ring.ranks}, must share only this rank."
            )
        a2a_group, ring = (level if level is not None and level.size > 1 else None for level in (a2a_group, ring))
        return Groups(a2a_group, ring, mode == "all_gather")

    @property
    def workspaces(self) -> list[Workspace]:
        return [level for level in (self.a2a_group, self.ring) if level is not None]

    @property
    def size(self) -> int:
        return (1 if self.a2a_group is None else self.a2a_group.size) * (1 if self.ring is None else self.ring.size)

    @property
    def rank(self) -> int:
        a2a_rank, a2a_size = (0, 1) if self.a2a_group is None else (self.a2a_group.rank, self.a2a_group.size)
        return (0 if self.ring is None else self.ring.rank) * a2a_size + a2a_rank

    def agreed(self, describe: Callable[[], tuple[T, str]], layer: int | None = None) -> T:
        """What `describe` gives, if its statement and the attention `layer` are the same on all ranks.

        A refusal on any rank raises on all.
        """
        failure = None
        try:
            result, statement = describe()
        except ValueError as error:
            failure = error
        for workspace in self.workspaces:
            try:
                if failure is not None:
                    workspace.agree(f"the error: {_condensed(str(failure))}", _REMEDY)
                elif layer is None:
                    state(workspace, statement, _REMEDY)
                else:
                    attentions(workspace).agree(layer, statement, _REMEDY)
            except ValueError as error:
                failure = failure or error
        if failure is not None:
            raise failure
        return result

    def refuse(self, message: str) -> None:
        """Raises here, and on the other ranks where they next compare their calls."""

        def describe() -> tuple[None, str]:
            raise ValueError(message)

        self.agreed(describe)

    def maximum_(self, values: torch.Tensor) -> None:
        for workspace in self.workspaces:
            workspace.transport(values.device).maximum_(values)

    def runner(self, problem: Problem, device: torch.device) -> Ring | Ulysses:
        a2a_group, ring = (None if level is None else level.transport(device) for level in (self.a2a_group, self.ring))
        return runner(problem, a2a_group, ring, self.at_once)


def _condensed(error: str) -> str:
    """Without the clauses that two quoted statements share, so that their difference survives being passed on."""
    clauses = error.split("; ")
    return "; ".join(clause for clause in clauses if clauses.count(clause) == 1)


def runner(problem: Problem, a2a_group: Transport | None, ring: Transport | None, at_once: bool) -> Ring | Ulysses:
    place = 0 if ring is None else ring.rank
    if a2a_group is None:
        return Ring(schedule(problem, place, at_once), ring)
    rank = place * a2a_group.size + a2a_group.rank
    queries, keys = (pool(side, rank, a2a_group.size) for side in (problem.queries, problem.keys))
    across = Ring(schedule(problem._replace(queries=queries.placement, keys=keys.placement), place, at_once), ring)
    by_query, by_key = (AllToAll(a2a_group, side.own, side.members) for side in (queries, keys))
    return Ulysses(by_query, by_key, across, min(queries.placement.tokens), settings.ULYSSES_FLOAT8())
