"""A report on this installation and these ranks, as Markdown tables for a bug report."""

import os

import torch
import torch.distributed as dist

from distfp8.distributed.launch import init_distributed
from distfp8.distributed.launchers import abort_at_exit, find_place
from distfp8.doctor import installation, links, numerics
from distfp8.doctor.tables import FAILED, Table
from userbuffers.settings import TIMEOUT


def examine() -> bool:
    """Prints on the first rank, each table as soon as it is known. Returns whether every check passed."""
    try:
        place = find_place()
    except (RuntimeError, ValueError) as error:
        print(installation.versions(), installation.build_options(), f"\n{FAILED}: {error}", sep="\n", flush=True)
        abort_at_exit()
        return False
    failures = 0

    def show(table: Table) -> None:
        nonlocal failures
        failures += table.failures()
        if place.rank == 0:
            print(table, flush=True)

    for describe in (installation.versions, installation.build_options, installation.variables, installation.devices):
        show(describe())
    if failures:  # a variable is not valid or a library does not load, perhaps on this rank alone
        if place.rank > 0:
            tables = (table for table in (installation.versions(), installation.variables()) if table.failures())
            print(f"\nOn rank {place.rank}:", *tables, flush=True)
        abort_at_exit()
        return False
    if place.world > 1:
        os.environ.setdefault(TIMEOUT.name, "120")  # no rank has anything else to do
        init_distributed()
    device = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
    show(installation.backends(device))
    checks = numerics.checks(device)
    show(links.worst_of_ranks(checks) if place.world > 1 else checks)
    if place.world > 1:
        show(links.hosts(place.launcher))
        groups = links.groups()
        show(links.transports(groups, device))
        show(links.overlap(groups, device))
        if links.can_try_nvshmem(device):  # last, since it may end the process rather than fail
            show(links.nvshmem(groups, device))
    if place.rank == 0:
        print(f"\n{failures} of the checks failed." if failures else "\nAll checks passed.", flush=True)
        if place.world == 1:
            print("To check the transports too, run this under torchrun, mpirun or srun.")
    if place.world > 1:
        dist.barrier()  # a launcher may end the first rank, before it has printed, once another exits with 1
    return not failures
