"""A transport fails on one rank. All fall back together, or all raise, and one says why."""

import os
import re
import resource

import pytest
import torch
import torch.distributed as dist

import userbuffers
from tests.jobs import GPU_WAYS, on_gpu, run_job, values
from userbuffers import native
from userbuffers.peer.cuda import CudaEngine
from userbuffers.peer.host import HostEngine
from userbuffers.transports import trial
from userbuffers.workspace import Workspace

CPU = torch.device("cpu")


def limit_shared_memory(nbytes):
    """The limit on a file's size covers it."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))


def broken_push(engine, fault, device):
    push, noise = engine.push, torch.zeros(1 << 16, dtype=torch.uint8, device=device)

    def garble(self, lease, transfers, *rest):
        return push(self, lease, [(noise.data_ptr(), *transfer[1:]) for transfer in transfers], *rest)

    return garble if fault == "garbles" else lambda *_: None


def break_rank_1(rank, fault):
    trial._SECONDS = 1
    if rank == 1 and fault in ("garbles", "drops"):
        HostEngine.push = broken_push(HostEngine, fault, CPU)
    elif rank == 1:
        limit_shared_memory(fault)
    for _ in range(2):
        assert userbuffers.all_reduce(torch.ones(200_000)).eq(Workspace.of(None).size).all()
    transport = Workspace.of(None).transport(CPU)
    return transport.name, transport.levels, userbuffers.workspace_bytes()


FAULTS = [
    (8000, "on rank 1 of the group, .* bytes of shared memory could not be had"),  # too little even for a mailbox
    (100_000, "on rank 1 of the group, .* bytes of shared memory could not be had"),
    (1 << 20, "on rank 1 of the group, 2097152 bytes of shared memory could not be had"),
    ("garbles", "the test pattern arrived wrong"),
    ("drops", "the test pattern did not arrive"),
]


@pytest.mark.parametrize("hosts", ["aaa", "aabb"])
@pytest.mark.parametrize(("fault", "cause"), FAULTS)
def test_all_fall_back_and_the_first_rank_says_why_once(hosts, fault, cause):
    outcomes = run_job(hosts, break_rank_1, fault)
    assert values(outcomes) == [("process_group", None, 0)] * len(hosts)
    ((level, message),) = (line for outcome in outcomes.values() for line in outcome.log)
    assert level == "WARNING" and outcomes[0].log and "use process_group" in message
    assert re.search(cause, message) and "cannot grow" not in message


@pytest.mark.parametrize(("fault", "cause"), FAULTS[2:4])
def test_a_forced_transport_raises_on_every_rank_instead(fault, cause):
    for outcome in run_job("aaa", break_rank_1, fault, USERBUFFERS_TRANSPORT="host").values():
        assert re.search(f"USERBUFFERS_TRANSPORT=host cannot be used: .*{cause}", str(outcome.error))


def outgrow(rank):
    if rank == 1:
        limit_shared_memory(3 << 20)
    assert userbuffers.all_reduce(torch.ones(8)).eq(4).all()
    with pytest.raises(RuntimeError, match=r"cannot grow: on rank 1 .* shared memory .* USERBUFFERS_TRANSPORT="):
        userbuffers.all_reduce(torch.ones(1 << 20))
    assert userbuffers.all_reduce(torch.ones(8)).eq(4).all()
    os.environ["USERBUFFERS_TRANSPORT"] = "process_group"
    assert userbuffers.all_reduce(torch.ones(1 << 20)).eq(4).all()


@pytest.mark.parametrize("hosts", ["aaaa", "aabb"])
def test_a_workspace_that_cannot_grow_raises_everywhere_and_its_remedy_works(hosts):
    values(run_job(hosts, outgrow, USERBUFFERS_ALLREDUCE="hierarchical"))


def current_gpu():
    return torch.device("cuda", torch.cuda.current_device())


def break_gpu_1(rank, fault, setting):
    """On a group of its own, so that one job serves every fault. Gives the transport and why, or the error."""
    group, device = dist.new_group(), current_gpu()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("USERBUFFERS_TRANSPORT", setting)
        if fault == "drops":
            patch.setattr(trial, "_SECONDS", 3)
        if rank == 1 and fault == "lacks kernels":  # as an installation without nvcc does
            patch.setattr(native, "kernels", None)
        elif rank == 1 and fault == "lacks shared memory":  # only while the hosts meet, since CUDA needs some too
            limit_shared_memory(8000)
        elif rank == 1:
            patch.setattr(CudaEngine, "push", broken_push(CudaEngine, fault, device))
        native.missing.cache_clear()
        Workspace.of(group).agree("a first meeting")
        limit_shared_memory(resource.getrlimit(resource.RLIMIT_FSIZE)[1])
        try:
            for value in (1.0, 2.0):
                total = userbuffers.all_reduce(torch.full((200_000,), value, device=device), group)
                assert total.eq(value * group.size()).all()
        except RuntimeError as error:
            return str(error)
        chosen = Workspace.of(group).chosen(device)
        return f"{chosen.transport.name}, as {chosen.why}"


def break_gpu_1_in_turn(rank, cases):
    return [break_gpu_1(rank, fault, setting) for fault, setting, _ in cases]


def assert_outcomes(hosts, cases, **variables):
    for outcomes in values(run_job(hosts, break_gpu_1_in_turn, cases, device="cuda", **variables)):
        assert all(re.match(expected, outcome) for (*_, expected), outcome in zip(cases, outcomes)), outcomes


@pytest.mark.gpu
def test_gpu_ranks_fall_back_together_or_all_raise():
    cases = [
        ("garbles", "auto", "process_group, as .*the test pattern arrived wrong"),
        ("drops", "auto", "process_group, as .*the test pattern did not arrive"),
        ("garbles", "cuda_ipc", "USERBUFFERS_TRANSPORT=cuda_ipc cannot be used: .*the test pattern arrived wrong"),
        ("lacks kernels", "auto", "process_group, as .*on rank 1 of the group, this build was made without nvcc"),
        ("lacks shared memory", "auto", "cuda_ipc, as"),
    ]
    assert_outcomes("aa", cases)


@pytest.mark.gpu
def test_gpu_nodes_all_give_up_peer_memory_if_it_fails_in_one():
    cases = [("garbles", "auto", "process_group, as .*cuda_ipc is not available: .*the test pattern arrived wrong")]
    assert_outcomes("aabb", cases, USERBUFFERS_ALLREDUCE="hierarchical")


@pytest.mark.parametrize("way", [on_gpu("nvshmem")])
def test_nvshmem_raises_on_every_rank_if_it_fails_on_one(way):
    cases = [
        ("lacks kernels", way, "USERBUFFERS_TRANSPORT=nvshmem cannot be used: on rank 1 .* without nvcc"),
        ("garbles", way, "USERBUFFERS_TRANSPORT=nvshmem cannot be used: .*the test pattern arrived wrong"),
    ]
    assert_outcomes("aa", cases, **GPU_WAYS[way][1])


def outgrow_the_gpu(rank):
    """No rank has so much, so the other users of the GPU lose nothing."""
    size, device = dist.get_world_size(), current_gpu()
    assert userbuffers.all_reduce(torch.ones(8, device=device)).eq(size).all()
    with pytest.raises(RuntimeError, match=r"cannot grow: .*\d+.* bytes"):
        Workspace.of(None).chosen(device).peer_memory().reserve(1 << 40)
    assert userbuffers.all_reduce(torch.full((200_000,), 2.0, device=device)).eq(2 * size).all()


@pytest.mark.parametrize("way", [on_gpu(way) for way in GPU_WAYS if way != "process_group"])
def test_a_workspace_that_outgrows_the_gpu_raises_everywhere_and_smaller_calls_work(way):
    hosts, variables = GPU_WAYS[way]
    values(run_job(hosts, outgrow_the_gpu, device="cuda", **variables))
