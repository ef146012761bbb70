"""Which GPUs take peer memory: not those on PCIe or forbidden to NCCL, but those in containers of their own."""

import os
import subprocess
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import userbuffers
from tests.distributed.test_launch import program
from tests.jobs import run_job, values
from tests.launching import srun, together
from userbuffers import native
from userbuffers.peer import access, shared_memory
from userbuffers.peer.host import HostEngine
from userbuffers.transports import choice
from userbuffers.workspace import Workspace


@pytest.mark.parametrize(
    ("variables", "setting"),
    [
        ({}, None),
        ({"NCCL_P2P_DISABLE": "0"}, None),
        ({"NCCL_P2P_DISABLE": "1", "NCCL_P2P_LEVEL": "SYS"}, "NCCL_P2P_DISABLE=1"),
        *(({"NCCL_P2P_LEVEL": level}, f"NCCL_P2P_LEVEL={level}") for level in ("LOC", "0")),
        *(({"NCCL_P2P_LEVEL": level}, None) for level in ("NVL", "PIX", "SYS", "2")),
    ],
)
def test_the_settings_that_forbid_nccl_peers_forbid_ours(variables, setting):
    assert access.forbidding(variables) == setting


def test_nccls_files_count_after_the_environment(monkeypatch, tmp_path):
    (tmp_path / "site").write_text("NCCL_P2P_DISABLE=1\nNCCL_P2P_LEVEL=SYS\nNCCL_DEBUG=WARN\n")
    (tmp_path / "user").write_text("#NCCL_P2P_DISABLE=0\nNCCL_P2P_LEVEL=NVL\nNCCL_DEBUG=TRACE")
    monkeypatch.setattr(access, "_SITE_FILE", tmp_path / "site")
    monkeypatch.setattr(os, "environ", {"NCCL_CONF_FILE": str(tmp_path / "user"), "NCCL_DEBUG": "INFO"})
    found = access.nccl_variables()
    assert [found[f"NCCL_{name}"] for name in ("P2P_DISABLE", "P2P_LEVEL", "DEBUG")] == ["1", "NVL", "INFO"]


def choose(rank, gpus, visible, atomics, variables):
    """The real choice for GPUs, with the host's memory and a table of links in place of the hardware's."""
    os.environ.update(variables if rank == 1 else {})
    shown = sorted(set(gpus)) if visible else [gpus[rank]]
    torch.cuda.device_count, torch.cuda.is_current_stream_capturing = lambda: len(shown), lambda: False
    torch.cuda.get_device_properties = lambda which: SimpleNamespace(uuid=shown[getattr(which, "index", which)])
    native.missing = lambda _: None
    native.kernels = SimpleNamespace(has_peer_atomics=lambda *pair: atomics.get("".join(shown[i] for i in pair), True))
    access.atomics_by_nvml = lambda own, peer: atomics.get(own + peer, True)
    choice.CudaEngine, choice.try_out_peers = lambda _: HostEngine(), lambda *_: None
    choice.share_device_memory = lambda *args: shared_memory.share_host_memory(*args[:-1])
    choice.share_host_memory = None  # which a container may forbid
    choice._process_group = lambda *_: SimpleNamespace(name="process_group", rank=rank)
    workspace, device = Workspace.of(None), torch.device("cuda", shown.index(gpus[rank]))
    chosen = choice.choose_transport(workspace._living(), workspace.channel, device)
    return f"{chosen.transport.name}, as {chosen.why}"


NO_ATOMICS = "process_group, as cuda_ipc is not available: on rank 2 of the group, the link to GPU x has no atomic"


@pytest.mark.parametrize(
    ("gpus", "visible", "atomics", "variables", "outcome"),
    [
        ("xyz", True, {}, {}, "cuda_ipc"),
        ("xyz", True, {"zx": False}, {}, NO_ATOMICS),
        ("xyz", False, {"zx": False}, {}, NO_ATOMICS),
        ("xyz", False, {"zx": None}, {}, "cuda_ipc"),
        ("xxx", True, {"xx": False}, {}, "cuda_ipc"),
        ("xxx", True, {}, {"NCCL_P2P_DISABLE": "1"}, "on rank 1 of the group, NCCL_P2P_DISABLE=1 forbids peer access"),
    ],
    ids=["NVLink", "PCIe", "PCIe, hidden from CUDA", "hidden altogether", "one GPU", "forbidden on one rank"],
)
def test_all_ranks_pass_over_peer_memory_that_one_should_not_use(gpus, visible, atomics, variables, outcome):
    (found,) = set(values(run_job("aaa", choose, gpus, visible, atomics, variables)))
    assert outcome in found and found.startswith("cuda_ipc") == (outcome == "cuda_ipc")


def test_a_forced_transport_is_taken_regardless():
    case = "xy", True, {"xy": False}, {"NCCL_P2P_DISABLE": "1"}
    assert all(
        each.startswith("cuda_ipc") for each in values(run_job("aa", choose, *case, USERBUFFERS_TRANSPORT="cuda_ipc"))
    )


def test_only_the_links_within_a_host_count():
    case = "wxyz", False, {"wy": False, "zx": False}, {}
    assert all("can use cuda_ipc within nodes of 2" in each for each in values(run_job("aabb", choose, *case)))


def transports_on_a_gpu(rank):
    found = []
    for os.environ["USERBUFFERS_TRANSPORT"] in ("auto", "cuda_ipc"):
        total = userbuffers.all_reduce(torch.ones(200_000, device="cuda"))
        assert total.eq(dist.get_world_size()).all()
        found.append(Workspace.of(None).transport(total.device).name)
    return found


@pytest.mark.gpu
def test_gpu_ranks_heed_nccl_p2p_disable_unless_forced():
    outcomes = run_job("aa", transports_on_a_gpu, device="cuda", NCCL_P2P_DISABLE="1")
    assert values(outcomes) == [["process_group", "cuda_ipc"]] * 2


@pytest.mark.gpu
def test_cuda_and_nvml_answer_for_real_gpus():
    uuids = [str(torch.cuda.get_device_properties(index).uuid) for index in range(torch.cuda.device_count())]
    absent = "00000000-0000-0000-0000-000000000000"
    assert access.atomics_by_nvml(uuids[0], absent) is None
    assert access.obstacle(0, uuids[0].encode(), [uuids[0].encode(), absent.encode()]) is None
    with pytest.raises(RuntimeError, match="cudaDeviceGetP2PAttribute"):
        native.kernels.has_peer_atomics(0, len(uuids))
    for peer in range(1, len(uuids)):
        assert native.kernels.has_peer_atomics(0, peer) == access.atomics_by_nvml(uuids[0], uuids[peer])


@pytest.mark.slow
def test_ranks_in_user_namespaces_of_their_own_need_no_host_memory_in_common(device):
    contained = ["unshare", "--user", "--map-root-user"]
    if subprocess.run(["env", *contained, "true"], capture_output=True).returncode:
        pytest.skip("needs user namespaces")
    code = program("""
        import distfp8 as te
        from userbuffers.workspace import Workspace
        total = userbuffers.all_reduce(torch.ones(200_000, device=te.init_distributed().device_type))
        assert total.eq(2).all()
        sys.stdout.write(f"took {Workspace.of(None).transport(total.device).name}\\n")
    """)
    status, output = together([[*contained, *command] for command in srun("a", 2, *code)], device)
    assert status == 0 and output.count("took cuda_ipc" if device == "cuda" else "took process_group") == 2, output
