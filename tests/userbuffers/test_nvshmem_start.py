"""Starting NVSHMEM, failing to, and leaving a job that runs it."""

import os
import shutil
import signal
import sys
import time

import pytest
import torch
import torch.distributed as dist

import userbuffers
from tests.distributed.test_launch import program
from tests.installing import needs_mpi, needs_nvshmem
from tests.jobs import run_job, values
from tests.launching import ROOT, mpirun, srun, together, torchrun
from userbuffers.bootstrap import nvshmem
from userbuffers.errors import Unavailable
from userbuffers.workspace import Workspace

ASKED = {"USERBUFFERS_TRANSPORT": "nvshmem", "USERBUFFERS_NVSHMEM_BYTES": str(1 << 26), "UB_TIMEOUT": "30"}
ASKED |= {"GLOO_SOCKET_IFNAME": "lo"}


def watch(rank, trouble):
    """The untroubled ranks' calls would wait for ever, as NVSHMEM's do for a peer."""

    def call():
        if trouble is None:
            time.sleep(0.2 * rank)
        elif rank == 1 and trouble == "fails":
            raise OSError("no device")
        elif rank == 1 and trouble == "dies":
            os.kill(os.getpid(), signal.SIGKILL)
        elif rank == 1 or trouble != "stalls":
            time.sleep(1000)

    gather = Workspace.of(None).channel.all_gather
    gather(b"0")
    os.environ["UB_TIMEOUT"] = "2" if trouble == "stalls" else "600"
    nvshmem.watched("the start", call, gather)
    return "done"


def test_a_start_is_over_once_it_has_ended_on_every_rank():
    assert values(run_job("aab", watch, None)) == ["done"] * 3


@pytest.mark.parametrize(
    ("trouble", "cause"),
    [
        ("fails", "on rank 1 of the group, the start failed: no device"),
        ("stalls", "on rank 1 of the group, the start did not end within UB_TIMEOUT=2 seconds"),
        ("dies", "Rank 1 has exited"),
    ],
)
def test_trouble_on_one_rank_ends_the_start_on_all(trouble, cause):
    outcomes = run_job("aaa", watch, trouble, lost=[1] * (trouble == "dies"), seconds=60)
    assert len(outcomes) >= 2 and all(cause in str(outcome.error) for outcome in outcomes.values())


def start_from_a_part(rank):
    workspace = Workspace.of(dist.new_subgroups(2)[0])
    with pytest.raises(Unavailable, match=r"only a part of the job. First call userbuffers.start_nvshmem\(\)"):
        nvshmem.started_for(workspace._living(), workspace.channel, torch.device("cpu"))
    os.environ["USERBUFFERS_NVSHMEM_BYTES"] = str(1 + (rank == 2))
    with pytest.raises(ValueError, match="rank 2 has USERBUFFERS_NVSHMEM_BYTES=2"):
        userbuffers.start_nvshmem()
    return "refused"


def start_twice(rank):
    for _ in range(2):
        with pytest.raises(Unavailable) as raised:
            userbuffers.start_nvshmem()
    return str(raised.value), nvshmem._entered


@pytest.mark.parametrize(("hosts", "counts"), [("aab", "2, 1"), ("abcb", "1, 2, 1"), ("abab", None)])
def test_hosts_with_unequal_numbers_of_ranks_are_refused_before_it_is_entered(hosts, counts):
    ((message, entered),) = set(values(run_job(hosts, start_twice)))
    assert not entered and ("equally many" in message) == bool(counts)
    assert not counts or f"the hosts have {counts}. Start the same number on each" in message


def test_a_part_of_the_job_cannot_start_it_and_the_arenas_must_be_equal():
    assert values(run_job("aaaa", start_from_a_part)) == ["refused"] * 4


@pytest.mark.slow
def test_a_build_without_it_gives_every_rank_the_command_to_rebuild(tmp_path):
    shutil.copytree(ROOT / "userbuffers", tmp_path / "userbuffers", ignore=shutil.ignore_patterns("build.json"))
    _, code = program("""
        dist.init_process_group("gloo")
        for call in (userbuffers.start_nvshmem, lambda: userbuffers.all_reduce(torch.ones(1))):
            try:
                call()
            except RuntimeError as error:
                sys.stdout.write(f"{error}\\n")
    """)
    first = f"import os, sys; sys.path[:0] = [{str(tmp_path)!r}] * (os.environ['RANK'] == '0')"
    status, output = together(torchrun("a", 2, "-c", f"{first}\n{code}"), **ASKED)
    assert status == 0 and output.count("on rank 0 of the group, distfp8 was built without NVSHMEM") == 4, output
    assert output.count(f"NVTE_ENABLE_NVSHMEM=1 {sys.executable} -m pip install") == 4


@pytest.mark.gpu
@needs_mpi
@needs_nvshmem
def test_it_starts_from_mpi_and_the_job_ends_cleanly():
    code = program("""
        import distfp8 as te
        from userbuffers.workspace import Workspace
        mesh = te.init_distributed(tp=2)
        for group in (mesh.get_group("tp"), userbuffers.build.mpi("This test").COMM_WORLD):
            total = userbuffers.all_reduce(torch.full((500_000,), 1.0 + dist.get_rank(), device="cuda"), group)
            assert total.eq(3).all()
            sys.stdout.write(Workspace.of_any(group).chosen(total.device).why + "\\n")
        assert "/dev/shm/mps_shm_0\\n" not in open("/proc/self/maps").read(), "it would outlive the job"
    """)
    status, output = together(mpirun("ab", 1, *code), "cuda", **ASKED)
    assert status == 0 and output.count("started from MPI; puts reach the peers") == 4, output


@pytest.mark.gpu
@needs_nvshmem
def test_a_rank_whose_peer_has_died_raises_and_exits():
    code = program("""
        import distfp8 as te
        te.init_distributed()
        ones = torch.ones(8, device="cuda")
        assert userbuffers.all_reduce(ones).eq(2).all()
        dist.get_rank() and os.kill(os.getpid(), 9)
        os.environ["UB_TIMEOUT"] = "3"
        userbuffers.all_reduce(ones)
    """)
    survivor, victim = srun("ab", 1, *code)
    _, output = together([["sh", "-c", '"$@"; echo "status $?"', "sh", *survivor], victim], "cuda", **ASKED)
    assert "PeerError: Rank 1 has exited" in output and "status 1\n" in output, output
