import sys

import pytest

from tests.installing import needs_mpi
from tests.launching import python, together, torchrun
from userbuffers.build import recorded

DOCTOR = ["-m", "distfp8", "doctor"]


def rows(output):
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in output.splitlines() if line.startswith("| ")]


def test_alone_it_describes_the_installation_and_checks_the_layers(device):
    status, output = python(*DOCTOR, device=device, UB_TIMEOUT="77")
    assert status == 0 and "All checks passed" in output, output
    found = {row[0]: row[-1] for row in rows(output)}
    assert found["UB_TIMEOUT"] == "77" and found["attention by PyTorch"] == "usable"
    assert found["MLP, block scaling"] == found["attention, FP8"] == "ok"
    assert {"torch", "kernels", "MPI", "NVSHMEM", "cpu", "FP8 GEMM"} <= set(found)


@pytest.mark.slow
def test_a_bad_variable_fails_it():
    status, output = python(*DOCTOR, UB_TIMEOUT="soon")
    assert status == 1 and "FAILED: ValueError: UB_TIMEOUT='soon' is not valid" in output


@pytest.mark.slow
@needs_mpi
def test_a_bad_variable_on_one_rank_is_printed_and_ends_the_job():
    ranks = [
        "-n",
        1,
        sys.executable,
        *DOCTOR,
        ":",
        "-n",
        1,
        "env",
        "USERBUFFERS_TRANSPORT=bad",
        sys.executable,
        *DOCTOR,
    ]
    status, output = together([["mpirun", *ranks]])
    assert status != 0 and "On rank 1:" in output and "USERBUFFERS_TRANSPORT='bad' is not valid" in output


@pytest.mark.slow
def test_on_two_hosts_it_checks_and_times_every_transport_and_method():
    status, output = together(torchrun("ab", 2, *DOCTOR))
    assert status == 0 and output.count("All checks passed") == 1, output
    timed = {(row[0], row[1]): row[2:] for row in rows(output) if row[0] in ("all ranks", "one host")}
    assert list(timed)[:4] == [
        ("all ranks", "process_group"),
        ("all ranks", "hierarchical"),
        ("one host", "host"),
        ("one host", "process_group"),
    ]
    assert len(timed) == 8 and timed["all ranks", "all-gather + GEMM"].pop(3) == "-"  # atomic needs peer memory
    assert all(float(cell.replace(",", "")) > 0 for cell in timed["one host", "GEMM + reduce-scatter"][:4])
    assert all(cells[-1].startswith("ok") and float(cells[0].replace(",", "")) > 0 for cells in timed.values())


@pytest.mark.gpu
def test_gpu_ranks_pass():
    status, output = together(torchrun("a", 2, *DOCTOR), "cuda")
    assert status == 0 and "cuda_ipc" in output, output
    checked = [row[-1] for row in rows(output) if row[:2] == ["all ranks", "nvshmem"]]
    assert [outcome[:3] for outcome in checked] == ["ok;"] * (recorded().nvshmem_library is not None), output


@pytest.mark.slow
def test_wrong_data_on_one_rank_fails_it():
    code = """
import os, runpy, sys
from userbuffers.peer.host import HostEngine
push = HostEngine.push
def lose_the_end(self, lease, transfers, *rest):
    push(self, lease, [(*each[:2], min(each[2], 8192), *each[3:]) for each in transfers], *rest)
if os.environ["RANK"] == "0":
    HostEngine.push = lose_the_end
sys.argv[1:] = ["doctor"]
runpy.run_module("distfp8", run_name="__main__")
"""
    status, output = together(torchrun("a", 2, "-c", code))
    outcomes = {row[1]: row[-1] for row in rows(output) if row[0] == "all ranks"}
    assert status == 1 and outcomes["process_group"] == "ok", output
    assert outcomes["host"].startswith("FAILED: wrong all-gather") and outcomes["host"].endswith("(on rank 1)")
