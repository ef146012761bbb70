"""Starting the ranks, and arranging them."""

import atexit
import os
import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from distfp8.layers.arguments import check_sizes
from distfp8.scaling.reduction import declare_joint_group
from distfp8.settings import notice


def init_distributed(tp: int = 1, cp: int = 1) -> DeviceMesh:
    """A mesh with dimensions ("dp", "cp", "tp"), in which the ranks that tp x cp leaves over are data parallel.

    Under torchrun or plain python, this starts torch.distributed unless that is running: NCCL with one GPU for each
    local rank if there are GPUs, and otherwise gloo.
    """
    check_sizes(tp=tp, cp=cp)
    world = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))
    if world % (tp * cp):
        raise ValueError(
            f"tp={tp} x cp={cp} needs a multiple of {tp * cp} ranks, but the job has {world}. "
            f"Launch it with torchrun --nproc-per-node {tp * cp}."
        )
    if not dist.is_initialized():
        _start(world)
    on_gpu = torch.cuda.is_available() and "nccl" in dist.get_backend_config()
    mesh = init_device_mesh(
        "cuda" if on_gpu else "cpu", (world // (tp * cp), cp, tp), mesh_dim_names=("dp", "cp", "tp")
    )
    if tp > 1 and cp > 1:
        replica, _ = dist.new_subgroups(tp * cp)
        declare_joint_group([mesh.get_group("tp"), mesh.get_group("cp")], replica)
    return mesh


def _start(world: int) -> None:
    backend = "gloo"
    if torch.cuda.is_available():
        backend, gpus = "nccl", torch.cuda.device_count()
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % gpus)
        if int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > gpus:
            _share_gpus(single_host=int(os.environ["LOCAL_WORLD_SIZE"]) == world)
    if "RANK" in os.environ or world > 1:
        dist.init_process_group(backend)
    else:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    atexit.register(_stop)


def _share_gpus(single_host: bool) -> None:
    """NCCL refuses two ranks on one GPU, unless they seem to be on different hosts."""
    if os.environ["RANK"] == "0":
        notice("there are more local ranks than GPUs, so they share them and talk over sockets. Expect it to be slow.")
    os.environ["NCCL_HOSTID"] = f"distfp8-rank-{os.environ['RANK']}"
    if single_host:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_IB_DISABLE", "1")


def _stop() -> None:
    # After an uncaught exception the peers may be inside a collective, and a clean shutdown would wait for them.
    if dist.is_initialized() and not hasattr(sys, "last_value"):
        dist.destroy_process_group()
