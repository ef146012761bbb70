"""What is installed here, and what it can use."""

import ctypes
import importlib.metadata
import os
import platform
import re
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import userbuffers.native
from distfp8.doctor.tables import Row, Table, failure
from distfp8.kernels import native
from distfp8.kernels.attention.backends import BACKENDS
from distfp8.kernels.attention.task import Band, Softmax, Task
from distfp8.kernels.gemm import plain_kernel
from userbuffers import build
from userbuffers.settings import REGISTRY

_PREFIXES = ("NCCL_", "GLOO_", "NVSHMEM_")
_OTHERS = (*_PREFIXES, "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_MAX_CONNECTIONS", "OMP_NUM_THREADS", "MPI4PY_LIBMPI")


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _driver() -> str:
    path = Path("/proc/driver/nvidia/version")
    found = re.search(r"\d+\.\d+(\.\d+)?", path.read_text()) if path.exists() else None
    return found[0] if found else "none"


def _nvshmem() -> str:
    """The library that is in use may be torch's, and not the recorded one."""
    if build.recorded().nvshmem_library is None:
        return "not used"
    parts = [ctypes.c_int() for _ in range(3)]
    try:
        build.nvshmem().vendor_get_version_info(*map(ctypes.addressof, parts))
    except RuntimeError as error:
        return failure(error)
    return f"{'.'.join(str(part.value) for part in parts)}, by nvshmem4py {sys.modules['nvshmem'].__version__}"


def versions() -> Table:
    on_gpu = torch.cuda.is_available()
    rows: list[Row] = [
        ("distfp8", _version("distfp8")),
        ("Python", platform.python_version()),
        ("torch", torch.__version__),
        ("torch's CUDA", torch.version.cuda or "none"),
        ("cuDNN", str(torch.backends.cudnn.version()) if on_gpu else "not used"),
        ("NCCL", ".".join(map(str, torch.cuda.nccl.version())) if on_gpu and dist.is_nccl_available() else "not used"),
        ("NVSHMEM", _nvshmem()),
        ("NVIDIA driver", _driver()),
        ("mpi4py", _version("mpi4py")),
        ("system", platform.platform()),
    ]
    return Table("Versions", ("part", "version"), rows)


def build_options() -> Table:
    made = build.recorded()
    kernels = f"nvcc {made.nvcc}, for {', '.join(f'sm_{name}' for name in made.architectures)}"
    rows: list[Row] = [
        (
            "kernels",
            kernels if made.nvcc else f"left out; to add them: `{build.rebuild_command(DISTFP8_BUILD_CUDA='1')}`",
        ),
        ("MPI", made.mpi_library or f"left out; to add it: `{build.rebuild_command(NVTE_UB_WITH_MPI='1')}`"),
        ("NVSHMEM", made.nvshmem_library or f"left out; to add it: `{build.rebuild_command(NVTE_ENABLE_NVSHMEM='1')}`"),
    ]
    return Table("Build", ("option", "built with"), rows)


def variables() -> Table:
    rows: list[Row] = []
    for name, text in sorted(os.environ.items()):
        if name in REGISTRY or name.startswith(_OTHERS):
            try:
                if name in REGISTRY:
                    REGISTRY[name]()
                rows.append((name, text))
            except ValueError as error:
                rows.append((name, failure(error)))
    return Table("Variables", ("name", "value"), rows or [("none is set", "")])


def devices() -> Table:
    rows: list[Row] = [("cpu", f"{platform.machine()}, {len(os.sched_getaffinity(0))} cores")]
    for index in range(count := torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        reach = [other for other in range(count) if other != index and torch.cuda.can_device_access_peer(index, other)]
        size = f"{gpu.multi_processor_count} SMs, {gpu.total_memory >> 30} GiB"
        rows.append((f"cuda:{index}", f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {size}; can map GPUs {reach}"))
    return Table("Devices", ("device", "description"), rows)


def backends(device: torch.device) -> Table:
    heads = torch.zeros(1, 128, 2, 128, dtype=torch.bfloat16, device=device)
    rows: list[Row] = [
        ("casts, norms, activations", "distfp8's kernels" if native.runs_kernels(heads) else "PyTorch reference"),
        ("FP8 GEMM", plain_kernel(heads)),
    ]
    if device.type == "cuda":
        rows.append(("peer memory", userbuffers.native.missing(device.index) or "usable"))
    for name, backend in BACKENDS.items():
        objection = next(backend.objections(heads, heads, heads, Task(Band(None, 0), None, Softmax(1.0))), None)
        rows.append((f"attention by {name}", objection or "usable"))
    return Table(f"Backends on {device}", ("job", "status"), rows)
