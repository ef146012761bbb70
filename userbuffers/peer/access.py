"""Whether GPUs that could map each other's memory should.

A mapping and a test pattern also succeed over PCIe, where peer access may be slow or hang, and flags are not atomic.
"""

import contextlib
import ctypes
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from userbuffers import native

_NVML_ATOMICS, _NVML_OK = 3, 0  # of nvmlGpuP2PCapsIndex_t and nvmlGpuP2PStatus_t
_SITE_FILE = Path("/etc/nccl.conf")


def nccl_variables() -> dict[str, str]:
    """As NCCL sees them: the environment, then the user's file, then the site's."""
    found = dict(os.environ)
    for path in (Path(found.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf")), _SITE_FILE):
        with contextlib.suppress(OSError):
            for line in path.read_text("utf-8", "replace").splitlines():
                name, _, value = line.partition("=")
                found.setdefault(name, value)
    return found


def forbidding(variables: Mapping[str, str]) -> str | None:
    """The setting that denies NCCL all peer access. Every other level allows NVLink, and we use nothing less."""
    for name, values in (("NCCL_P2P_DISABLE", ("1",)), ("NCCL_P2P_LEVEL", ("LOC", "0"))):
        if (value := variables.get(name, "").strip()) in values:
            return f"{name}={value}"
    return None


def atomics_by_nvml(own: str, peer: str) -> bool | None:
    """The driver's management library sees past CUDA_VISIBLE_DEVICES. None if a container hides the peer from it."""
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return None
    if nvml.nvmlInit_v2():
        return None
    try:
        handles, status = (ctypes.c_void_p(), ctypes.c_void_p()), ctypes.c_int()
        for uuid, handle in zip((own, peer), handles):
            if nvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}".encode(), ctypes.byref(handle)):
                return None
        if nvml.nvmlDeviceGetP2PStatus(*handles, _NVML_ATOMICS, ctypes.byref(status)):
            return None
        return status.value == _NVML_OK
    finally:
        nvml.nvmlShutdown()


def _has_atomics(device: int, own: str, peer: str) -> bool | None:
    for index in range(torch.cuda.device_count()):
        if str(torch.cuda.get_device_properties(index).uuid) == peer:
            return native.kernels.has_peer_atomics(device, index)
    return atomics_by_nvml(own, peer)


def obstacle(device: int, own: bytes, node_gpus: Sequence[bytes]) -> str | None:
    """Local. `own` and `node_gpus` are as `gpus_of` gives them. Where nothing can be learnt, the mapping decides."""
    if setting := forbidding(nccl_variables()):
        return f"{setting} forbids peer access"
    for peer in sorted(set(node_gpus) - {own}):
        try:
            if _has_atomics(device, own.decode(), peer.decode()) is False:
                return f"the link to GPU {peer.decode()} has no atomic operations, so it is not NVLink"
        except RuntimeError as error:
            return str(error)
    return None
