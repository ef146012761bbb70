"""How a rank that gives up on a group tells the others, through the job's store.

A process reads one key, however many groups it has. That key counts the alarms of the whole job, and the groups' own
keys are read only once it has moved.
"""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from userbuffers._torch import default_store
from userbuffers.bootstrap.torch_group import TorchGroup

POLL_SECONDS = 0.2
_JOIN_SECONDS = 1.0
_OF_THE_JOB, _OF_THE_GROUP = "userbuffers/alarms of any group", "userbuffers/ranks that gave up"

_lock = threading.Lock()
_listeners: dict[dist.Store, "_Listener"] = {}  # a job that is started again has another store


def in_background(function: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=function, name="userbuffers watch", daemon=True)
    thread.start()
    return thread


class _Listener:
    def __init__(self, store: dist.Store) -> None:
        self._store, self._over = store, threading.Event()
        self._calls: dict[Alarm, Callable[[], None]] = {}
        self._counts: dict[Alarm, int] = {}  # the job's, when each group's own key was last read
        self._thread = in_background(self._poll)

    @staticmethod
    def add(store: dist.Store, alarm: "Alarm", call: Callable[[], None]) -> "_Listener":
        with _lock:
            if store not in _listeners:
                _listeners[store] = _Listener(store)
            _listeners[store]._calls[alarm] = call
            return _listeners[store]

    def remove(self, alarm: "Alarm") -> None:
        with _lock:
            if self._calls.pop(alarm, None) and not self._calls:
                del _listeners[self._store]
                self._over.set()
        if self._over.is_set():
            self._thread.join(_JOIN_SECONDS)

    def _poll(self) -> None:
        with contextlib.suppress(RuntimeError):  # the store has gone with its host
            while not self._over.wait(POLL_SECONDS):
                self._poll_once()

    def _poll_once(self) -> None:
        with _lock:
            calls = {alarm: call for alarm, call in self._calls.items() if not alarm.group_ended()}
        count = self._store.add(_OF_THE_JOB, 0) if calls else 0
        for alarm, call in calls.items():
            if self._counts.get(alarm) != count and alarm.sounded():
                call()
        self._counts = dict.fromkeys(calls, count)


class Alarm:
    """One group's. All of it is local."""

    def __init__(self, group: Any) -> None:
        self._store, self._job_store = group.get_group_store(), default_store()
        self._earlier = self._store.add(_OF_THE_GROUP, 0)  # of a destroyed group with the same name
        self._listener: _Listener | None = None
        self.group_ended = TorchGroup(group).ended

    def listen(self, call: Callable[[], None]) -> None:
        """Another thread calls `call` soon after any rank has sounded it, and may do so again."""
        self._listener = _Listener.add(self._job_store, self, call)

    def sound(self) -> None:
        with contextlib.suppress(RuntimeError):
            self._store.add(_OF_THE_GROUP, 1)  # first, so that whoever sees the job's count move finds it
            self._job_store.add(_OF_THE_JOB, 1)

    def sounded(self) -> bool:
        return self._store.add(_OF_THE_GROUP, 0) > self._earlier

    def close(self) -> None:
        if self._listener is not None:
            self._listener.remove(self)
