import json
import os
import shutil
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import distfp8 as te
from distfp8.distributed import launch
from distfp8.distributed.launch import any_shared
from distfp8.distributed.launchers import find_place, first_host, this_attempt
from tests.installing import needs_mpi
from tests.jobs import run_job, values
from tests.launching import ROOT, free_port, mpirun, srun, together, torchrun

LAUNCHERS = [torchrun, pytest.param(mpirun, marks=needs_mpi), srun]
STEP = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "16", "SLURM_STEP_NUM_NODES": "2"}
TASK = STEP | {"SLURM_PROCID": "9", "SLURM_LOCALID": "1"}


def program(text):
    return "-c", "import json, os, sys, torch, torch.distributed as dist, userbuffers\n" + textwrap.dedent(text)


@pytest.mark.slow
@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_two_hosts_share_memory_inside_and_use_the_process_group_between(launcher, tmp_path):
    code = program("""
        import distfp8 as te
        from userbuffers.workspace import Workspace
        mesh, found = te.init_distributed(tp=2, cp=2), {}
        for name, group in (("tp", mesh.get_group("tp")), ("cp", mesh.get_group("cp")), ("world", None)):
            total = userbuffers.all_reduce(torch.full((200_000,), float(dist.get_rank())), group)
            transport = Workspace.of(group).transport(total.device)
            found[name] = [total.unique().item(), transport.name, *(each.name for each in transport.levels or ())]
        with open(f"{sys.argv[1]}/{dist.get_rank()}", "w") as file:
            json.dump(found, file)
    """)
    status, output = together(launcher("ab", 2, *code, tmp_path))
    assert status == 0, output
    for rank in range(4):
        assert json.loads((tmp_path / str(rank)).read_text()) == {
            "tp": [1 + 4 * (rank // 2), "host"],
            "cp": [2 + 2 * (rank % 2), "process_group"],
            "world": [6, "process_group", "host", "process_group"],
        }


@pytest.mark.slow
@needs_mpi
def test_two_jobs_on_one_host_do_not_collide():
    code = program("""
        import distfp8 as te
        te.init_distributed(tp=2)
        for _ in range(300):
            assert userbuffers.all_reduce(torch.full((9,), float(sys.argv[1]))).eq(2 * float(sys.argv[1])).all()
    """)
    status, output = together([*mpirun("a", 2, *code, 1), *mpirun("a", 2, *code, 5)])
    assert status == 0, output


@pytest.mark.slow
@needs_mpi
def test_an_exception_on_one_rank_ends_an_mpi_job():
    code = program("""
        import time, distfp8 as te
        te.init_distributed()
        time.sleep(1000) if dist.get_rank() else {}["a mistake"]
    """)
    status, output = together(mpirun("a", 2, *code))
    assert status != 0 and "KeyError: 'a mistake'" in output


@pytest.mark.slow
@needs_mpi
def test_userbuffers_starts_from_a_communicator_with_no_torch_distributed():
    code = program("""
        import time
        MPI = userbuffers.build.mpi("This test")
        world, rank = MPI.COMM_WORLD, MPI.COMM_WORLD.rank

        def fails(kind, text, *call):
            try:
                call[0](*call[1:])
            except kind as error:
                assert text in str(error), error
            else:
                raise AssertionError(f"no {kind}")

        stray, held = world.irecv(), []  # it would take any letter that were sent on the user's communicator
        for _ in range(20):
            host = world.Split(rank // 2, -rank)
            peers, arrived = [rank | 1, rank & 2], torch.empty(1)
            assert userbuffers.all_gather(torch.tensor([rank]), host).tolist() == peers
            assert userbuffers.all_reduce(torch.ones(300_000), host).eq(2).all()
            userbuffers.exchange({1 - host.rank: torch.tensor([1.0 * rank])}, {1 - host.rank: arrived}, host).wait()
            assert arrived == rank ^ 1 and userbuffers.workspace_bytes(host) > 0
            host.Free()
            assert userbuffers.workspace_bytes() == 0
            held.append(len(os.listdir("/proc/self/fd")))
        assert held[2] == held[-1]
        assert userbuffers.all_reduce(torch.ones(()), MPI.COMM_SELF) == 1
        fails(RuntimeError, "the ranks are on 2 hosts. Pass a torch", userbuffers.all_reduce, torch.ones(1), world)
        assert not stray.Test() and not dist.is_initialized()
        stray.Cancel()
        os.environ["UB_TIMEOUT"] = "1"
        if rank != 3:
            fails(userbuffers.PeerError, "Rank 3 has exited, or did not", userbuffers.all_gather, torch.ones(1), world)
        world.Barrier()
    """)
    status, output = together(mpirun("ab", 2, *code))
    assert status == 0, output


@pytest.mark.slow
@needs_mpi
def test_mpirun_on_a_build_without_mpi_gives_the_command_to_rebuild(tmp_path):
    for package in ("distfp8", "userbuffers"):
        shutil.copytree(ROOT / package, tmp_path / package, ignore=shutil.ignore_patterns("build.json", "*.so"))
    code = program("import distfp8 as te; te.init_distributed()")
    status, output = together(mpirun("a", 2, "-c", f"import sys; sys.path.insert(0, {str(tmp_path)!r})\n{code[1]}"))
    assert status != 0 and "Starting under mpirun needs MPI" in output
    assert f"NVTE_UB_WITH_MPI=1 {sys.executable} -m pip install" in output


@pytest.mark.parametrize(
    ("variables", "place"),
    [
        ({}, ("python", 0, 1, 0, True)),
        (TASK, ("srun", 9, 16, 1, False)),
        (
            TASK | {"RANK": "3", "WORLD_SIZE": "4", "LOCAL_RANK": "3", "LOCAL_WORLD_SIZE": "4"},
            ("torchrun", 3, 4, 3, True),
        ),
        ({"SLURM_JOB_ID": "7", "SLURM_NTASKS": "16", "SLURM_PROCID": "0"}, ("python", 0, 1, 0, True)),  # a batch script
        (TASK | {"SLURM_STEP_ID": "4294967290"}, ("python", 0, 1, 0, True)),  # salloc's shell
        (TASK | {"SLURM_PTY_PORT": "1"}, ("python", 0, 1, 0, True)),
        ({"OMPI_COMM_WORLD_SIZE": "1"}, ("python", 0, 1, 0, True)),
    ],
)
def test_the_innermost_launcher_with_peers_counts(monkeypatch, variables, place):
    monkeypatch.setattr(os, "environ", variables)
    assert find_place()[:5] == place


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        (TASK, "needs a multiple of 3 ranks, but the job has 16. Launch it with srun -n 3"),
        ({"WORLD_SIZE": "3"}, "WORLD_SIZE=3 is set, but RANK is not"),
        ({"WORLD_SIZE": "3", "RANK": "first"}, "RANK='first' is not valid"),
    ],
)
def test_a_launch_that_cannot_work_says_why(monkeypatch, variables, message):
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr(dist, "is_initialized", lambda: False)
    with pytest.raises(ValueError, match=message):
        te.init_distributed(tp=3)


def test_an_unreachable_first_rank_is_named_at_the_deadline(monkeypatch):
    port = str(free_port())
    for name, value in (TASK | {"SLURM_STEP_NUM_NODES": "1", "MASTER_PORT": port, "UB_TIMEOUT": "0.2"}).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ConnectionError, match=f"could not reach rank 0 at 127.0.0.1:{port}. Set MASTER_ADDR"):
        find_place().meet()


@pytest.mark.parametrize(
    ("hosts", "first"),
    [("gpu7", "gpu7"), ("gpu[03-05,09],b", "gpu03"), ("a,b[1-2]", "a"), ("r[1-2]n[08,10]-ib,c", "r1n08-ib")],
)
def test_the_first_host_of_a_slurm_list(hosts, first):
    assert first_host(hosts) == first


@pytest.mark.parametrize(("gpus", "shared"), [("abac", True), ("abcd", False)])
def test_all_ranks_learn_whether_any_share_a_gpu(gpus, shared):
    store = dist.HashStore()
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda name: any_shared(name, store, 4), gpus)) == [shared] * 4


def start_on_pretended_gpus(rank, gpus, port):
    """As under torchrun, with a wrapper that shows each rank one GPU."""
    size, started = str(len(gpus)), []
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    before = set(os.environ.items())
    torch.cuda.is_available, torch.cuda.device_count, torch.cuda.set_device = lambda: True, lambda: 1, started.append
    torch.cuda.get_device_properties = lambda _: SimpleNamespace(uuid=gpus[rank])
    dist.init_process_group = lambda backend, store, **_: started.extend([backend, store])
    launch._start(find_place())
    dist.barrier()  # while rank 0 still serves the store
    assert started[:2] == [0, "nccl"]
    return sorted(name for name, _ in set(os.environ.items()) - before)


@pytest.mark.parametrize("gpus", ["abcdefgh", "aba"])
def test_under_torchrun_only_ranks_with_the_same_gpu_count_as_sharing(gpus):
    for changed in values(run_job("a" * len(gpus), start_on_pretended_gpus, gpus, free_port())):
        assert "NCCL_HOSTID" in changed if gpus == "aba" else not changed


def test_restarted_ranks_meet_afresh_in_the_store_that_their_launcher_keeps():
    store = dist.HashStore()

    def shared(rank, gpu):
        return any_shared(gpu, this_attempt(store, rank, 4), 4)

    with ThreadPoolExecutor(4) as pool:
        for gpus in ("abcd", "abcd", "aacd", "dcba"):
            assert list(pool.map(shared, range(4), gpus)) == [gpus == "aacd"] * 4
            store.add("distfp8/questions", 1)  # a rank that died before it had its answer
