"""Starting the ranks, and arranging them."""

import atexit
import math
import os
import sys
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

import userbuffers
from distfp8._torch import add_mesh_names
from distfp8.distributed.gradients.copies import offer
from distfp8.distributed.gradients.guard import declare_data_parallel
from distfp8.distributed.launchers import Place, abort_at_exit, find_place
from distfp8.functional.inputs import check_sizes
from distfp8.quantization.reduction import declare_joint_group
from distfp8.settings import notice
from userbuffers.settings import TRANSPORT


def init_distributed(tp: int = 1, cp: int = 1, ep: int = 1) -> DeviceMesh:
    """A mesh with dimensions ("dp", "cp", "tp"), in which the ranks that tp x cp leaves over are data parallel.

    Each `ep` adjacent data- and context-parallel ranks share out the experts. `mesh.get_group("ep")` is their group,
    and `mesh["expert_dp"]` has the ranks that hold the same experts. Those two names are no dimensions of the mesh.

    Under torchrun, mpirun, srun or plain python, this starts torch.distributed unless that is running: NCCL with
    one GPU for each local rank if there are GPUs, and otherwise gloo.
    """
    check_sizes(tp=tp, cp=cp, ep=ep)
    place = Place("torchrun", world=dist.get_world_size()) if dist.is_initialized() else find_place()
    if place.world % (tp * cp):
        raise ValueError(
            f"tp={tp} x cp={cp} needs a multiple of {tp * cp} ranks, but the job has {place.world}. "
            f"Launch it with {place.command(tp * cp)}."
        )
    if (data := place.world // tp) % ep:
        raise ValueError(
            f"ep={ep} does not divide the {data} data- and context-parallel ranks that tp={tp} leaves of "
            f"{place.world}. Use a divisor of {data}, or launch the job with {place.command(tp * math.lcm(cp, ep))}."
        )
    if not dist.is_initialized():
        try:
            _start(place)
        except BaseException:
            abort_at_exit()
            raise
    if TRANSPORT() == "nvshmem" and place.world > 1 and torch.cuda.is_available():
        userbuffers.start_nvshmem(userbuffers.build.mpi("mpirun").COMM_WORLD if place.launcher == "mpirun" else None)
    on_gpu = torch.cuda.is_available() and "nccl" in dist.get_backend_config()
    # A ring's transfers must find SMs beside attention, which would take them all.
    urgent: Any = {"cp": dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)} if on_gpu and cp > 1 else None
    sizes, names = (place.world // (tp * cp), cp, tp), ("dp", "cp", "tp")
    mesh = init_device_mesh("cuda" if on_gpu else "cpu", sizes, mesh_dim_names=names, backend_override=urgent)
    if tp > 1 and cp > 1:
        replica, _ = dist.new_subgroups(tp * cp)
        declare_joint_group([mesh.get_group("tp"), mesh.get_group("cp")], replica)
    _add_expert_groups(mesh, ep)
    offer(mesh.get_group("expert_dp"))
    declare_data_parallel(mesh.get_group("dp"), mesh.get_group("expert_dp"))
    return mesh


def _add_expert_groups(mesh: DeviceMesh, ep: int) -> None:
    def rows(ranks: torch.Tensor, dim: int) -> list[list[int]]:
        return ranks.movedim(dim, -1).flatten(0, -2).tolist()

    grid, names = mesh.mesh.view(-1, ep, mesh.size(2)), ("expert_dp", "ep", "tp")
    groups = []
    for dim, name in enumerate(names[:2]):
        wanted = rows(grid, dim)
        same = [mesh.get_group(i) for i in range(mesh.ndim) if rows(mesh.mesh, i) == wanted]
        if same and (name != "ep" or ep == 1):  # tokens must not queue behind FSDP2's or a ring's transfers
            groups.append(same[0])
        else:
            groups.append(dist.new_subgroups_by_enumeration(wanted, group_desc=f"mesh_{name}")[0])
    other = DeviceMesh.from_group([*groups, mesh.get_group("tp")], mesh.device_type, grid, mesh_dim_names=names)
    add_mesh_names(mesh, other, names[:2])


def _start(place: Place) -> None:
    atexit.register(_stop)
    if place.launcher == "mpirun" and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(1)  # as torchrun does, or every rank would take every core
    store = place.meet()
    if torch.cuda.is_available():
        _take_gpu(place, store)
    backend = "nccl" if torch.cuda.is_available() else "gloo"
    dist.init_process_group(backend, store=store, rank=place.rank, world_size=place.world)


def any_shared(name: str, store: dist.Store, world: int) -> bool:
    """Collective. Whether any two ranks pass the same name."""
    if store.add(f"holders/{name}", 1) > 1:
        store.add("holders sharing", 1)
    if store.add("holders", 1) == world:
        store.set("holders counted", "1")
    store.wait(["holders counted"])
    return store.add("holders sharing", 0) > 0


def _take_gpu(place: Place, store: dist.Store) -> None:
    torch.cuda.set_device(index := place.local_rank % torch.cuda.device_count())
    # A count would mislead, since each rank may be shown its own GPU alone.
    if any_shared(str(torch.cuda.get_device_properties(index).uuid), store, place.world):
        _share_gpus(place)


def _share_gpus(place: Place) -> None:
    """NCCL refuses two ranks on one GPU, unless they seem to be on different hosts."""
    if place.rank == 0:
        notice("there are more local ranks than GPUs, so they share them and talk over sockets. Expect it to be slow.")
    os.environ["NCCL_HOSTID"] = f"distfp8-rank-{place.rank}"
    if place.single_host:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        os.environ.setdefault("NCCL_IB_DISABLE", "1")


def _stop() -> None:
    # After an uncaught exception the peers may be inside a collective, and a clean shutdown would wait for them.
    if hasattr(sys, "last_value"):
        abort_at_exit()
    elif dist.is_initialized():
        dist.destroy_process_group()
