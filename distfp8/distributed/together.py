"""Steps that all ranks pass or fail together. Each reports to the first rank, which decides and answers."""

import pickle
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist

from distfp8.settings import notice
from userbuffers._torch import backend_options, timeout_of
from userbuffers.timeout import Timeout

T = TypeVar("T")
U = TypeVar("U")

Decide = Callable[[list[Any]], list[Any]]  # from every rank's report to every rank's answer

_QUIET = 15.0  # seconds of waiting for other ranks before a notice


def own_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def from_each_rank(value: T, group: dist.ProcessGroup | None = None) -> list[T]:
    values: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values


def listed(keys: Collection[str]) -> str:
    return ", ".join(sorted(keys)[:8]) + (f" and {len(keys) - 8} more" if len(keys) > 8 else "")


class _Failure(NamedTuple):
    kind: type[Exception]
    message: str


class Ranks:
    """They talk through the process group's collectives."""

    def __init__(self, group: dist.ProcessGroup | None, task: str) -> None:
        self.group, self.task, self.name = group, task, own_rank()
        self.rank, self.size = (dist.get_rank(group), dist.get_world_size(group)) if dist.is_initialized() else (0, 1)
        if self.rank < 0:
            raise ValueError(f"Rank {self.name} is not in process_group, so it cannot {task} with it.")
        self._met = False

    def _exchange(self, report: Any, decide: Decide) -> Any:
        reports: Any = None if self.rank else [None] * self.size
        answer = [None]
        with nullcontext() if self._met else self._roll_call():
            dist.gather_object(report, reports, group=self.group, group_dst=0)
            dist.scatter_object_list(answer, None if self.rank else decide(reports), group=self.group, group_src=0)
        self._met = True
        return answer[0]

    @contextmanager
    def _roll_call(self) -> Iterator[None]:
        """Waits in the store for as long as a collective would, which could not say who is missing.

        The keys stay until the exchange is over, by when all have seen them. A stale one only ends the wait early.
        """
        group: Any = self.group or dist.group.WORLD
        if not (timeouts := [timeout_of(each).total_seconds() for each in backend_options(group)]):
            yield  # such a backend, as MPI is, need have no store
            return
        store, seconds = dist.PrefixStore(f"distfp8/{self.task}", group.get_group_store()), max(timeouts)
        names = [str(name) for name in dist.get_process_group_ranks(group)]
        awaited, own = (["all"], [str(self.name)]) if self.rank else (names, [str(self.name), "all"])
        rule = "Every rank of process_group, by default the whole job, must make this call."
        store.set(own[0], "")
        try:
            if not arrive(lambda: store.check(awaited), min(_QUIET, seconds)):
                notice(f"rank {self.name} is waiting for other ranks to {self.task}. {rule}")
                if not arrive(lambda: store.check(awaited), seconds - _QUIET):
                    absent = listed([name for name in names if not store.check([name])])
                    raise TimeoutError(f"Ranks [{absent}] did not come to {self.task} in {seconds:g} seconds. {rule}")
            if self.rank == 0:
                store.set("all", "")
            yield
        finally:
            for key in own:
                store.delete_key(key)

    def run(self, step: Callable[[], T], decide: Callable[[list[T]], list[U]]) -> U:
        """Every rank takes `step`, and the first then runs `decide`. If either raises, all ranks do."""
        errors: list[Exception] = []

        def attempt(function: Callable[..., Any], *arguments: Any) -> Any:
            try:
                return function(*arguments)
            except Exception as error:
                errors.append(error)
                # A script may take FileNotFoundError to mean that there is no checkpoint yet.
                of_system = isinstance(error, OSError) and not isinstance(error, FileNotFoundError)
                kind = OSError if of_system else ValueError
                return _Failure(kind, f"Rank {self.name} could not {self.task}: {error}")

        def decide_for_all(reports: list[Any]) -> list[Any]:
            answers = next((each for each in reports if isinstance(each, _Failure)), None) or attempt(decide, reports)
            return [answers] * self.size if isinstance(answers, _Failure) else answers

        report = attempt(step)
        answer = decide_for_all([report])[0] if self.size == 1 else self._exchange(report, decide_for_all)
        if isinstance(answer, _Failure):
            raise errors.pop() if errors else answer.kind(answer.message)
        return answer


def arrive(ready: Callable[[], bool], seconds: float) -> bool:
    """Polls, since a thread that waits inside a store holds up every other user of it."""
    start = time.monotonic()
    while not ready():
        if (waited := time.monotonic() - start) > seconds:
            return False
        time.sleep(min(0.001 + waited / 10, 0.5))
    return True


class BackgroundRanks(Ranks):
    """They talk through the group's store, once. Another thread's collectives would mix with training's."""

    def __init__(self, ranks: Ranks, token: str) -> None:
        vars(self).update(vars(ranks))
        if self.size > 1:
            group: Any = self.group or dist.group.WORLD
            self._store = dist.PrefixStore(f"distfp8/{token}", group.get_group_store())
            self._names, self._seconds = dist.get_process_group_ranks(group), Timeout(group)()

    def _take(self, kind: str, ranks: range, sender: Callable[[int], int], seconds: float) -> list[Any]:
        keys = [f"{kind}/{rank}" for rank in ranks]
        if not arrive(lambda: self._store.check(keys), seconds):
            late = [self._names[sender(rank)] for rank, key in zip(ranks, keys) if not self._store.check([key])]
            raise TimeoutError(f"Could not {self.task}: ranks {late} did not finish within {seconds:g} seconds.")
        letters = [pickle.loads(self._store.get(key)) for key in keys]
        for key in keys:
            self._store.delete_key(key)
        return letters

    def _exchange(self, report: Any, decide: Decide) -> Any:
        store: Any = self._store
        if self.rank:
            store.set(f"report/{self.rank}", pickle.dumps(report))
            return self._take("answer", range(self.rank, self.rank + 1), lambda _: 0, 2 * self._seconds)[0]
        others = range(1, self.size)
        try:
            answers = decide([report, *self._take("report", others, int, self._seconds)])
        except TimeoutError as error:
            answers = [_Failure(TimeoutError, str(error))] * self.size
        for rank in others:
            store.set(f"answer/{rank}", pickle.dumps(answers[rank]))
        # The store may live in this process, which may end as soon as the save has.
        arrive(lambda: not any(store.check([f"answer/{rank}"]) for rank in others), min(self._seconds, 10))
        return answers[0]
