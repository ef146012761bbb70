"""Telling the ranks of a group that one has given up."""

import collections
import threading

import pytest
import torch.distributed as dist

from tests.jobs import run_job, values
from userbuffers.transports import alarm
from userbuffers.transports.alarm import Alarm


def listeners():
    return sum(thread.name == "userbuffers watch" for thread in threading.enumerate())


class Counted:
    def __init__(self, store, calls):
        self.store, self.calls = store, calls

    def add(self, key, amount):
        self.calls[key] += 1
        return self.store.add(key, amount)


@pytest.fixture
def job(monkeypatch):
    monkeypatch.setattr(alarm, "POLL_SECONDS", 1000)  # the test polls
    monkeypatch.setattr(alarm, "_listeners", {})
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize("count", [1, 5])
def test_a_process_makes_one_store_call_for_each_poll_however_many_groups_it_has(job, count):
    calls, heard, before = collections.Counter(), [], listeners()
    alarms, store = [Alarm(dist.new_group()) for _ in range(count)], Counted(dist.HashStore(), calls)
    for each in alarms:
        each._store, each._job_store = Counted(each._store, calls), store
        each.listen(lambda each=each: heard.append(each))
    (listener,) = alarm._listeners.values()
    listener._poll_once()
    calls.clear()
    for _ in range(10):
        listener._poll_once()
    assert calls.total() == 10 and listeners() == before + 1 and not heard
    alarms[-1].sound()
    listener._poll_once()
    listener._poll_once()
    assert heard == alarms[-1:]
    for each in alarms:
        each.close()
    assert listeners() == before and not alarm._listeners


def test_an_alarm_is_heard_by_a_late_listener_but_not_by_a_later_group_of_its_name(job):
    group, heard = dist.new_group(), []
    other, late = Alarm(dist.new_group()), Alarm(group)
    other.listen(lambda: heard.append("other"))
    Alarm(group).sound()
    other._listener._poll_once()
    later = Alarm(group)
    late.listen(lambda: heard.append("late"))
    later.listen(lambda: heard.append("later"))
    other._listener._poll_once()
    for each in (other, late, later):
        each.close()
    assert heard == ["late"]


def sound_in_a_pair(rank):
    alarm.POLL_SECONDS = 0.01
    alarms = Alarm(dist.new_subgroups(2)[0]), Alarm(dist.group.WORLD)
    heard = threading.Event(), threading.Event()
    for each, event in zip(alarms, heard):
        each.listen(event.set)
    dist.barrier()
    if rank == 0:
        alarms[0].sound()
        alarms[1].sound()
    assert heard[1].wait(30)
    return heard[0].wait(30 if rank < 2 else 0.1)


def test_an_alarm_reaches_the_ranks_of_its_group_and_no_others():
    assert values(run_job("aabb", sound_in_a_pair)) == [True, True, False, False]
