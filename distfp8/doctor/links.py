"""What joins the ranks: each transport and overlap method, checked against torch.distributed and then timed."""

import contextlib
import os
import platform
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

import userbuffers
from distfp8.distributed.together import from_each_rank
from distfp8.doctor.numerics import relative_error
from distfp8.doctor.tables import FAILED, PASSED, Row, Table, failed, failure
from distfp8.kernels.gemm import Product, has_kernel
from distfp8.kernels.matrix import QuantizedMatrix
from distfp8.tensor_parallel.methods import ATOMIC, NONE, RING, OverlapMethod
from distfp8.tensor_parallel.schedules import gather_then_multiply, multiply_then_scatter
from distfp8.tensor_parallel.tuning import measure
from userbuffers import build
from userbuffers.peer.layout import MAX_RANKS
from userbuffers.settings import ALLREDUCE, TRANSPORT
from userbuffers.transports.choice import nodes
from userbuffers.transports.peer_memory import PeerTransport
from userbuffers.workspace import Workspace

Groups = dict[str, dist.ProcessGroup]

_BYTES = {"cpu": 1 << 21, "cuda": 1 << 26}  # of a collective's whole tensor
_GEMM = {"cpu": (64, 256), "cuda": (1024, 4096)}  # rows of each rank, and the width of the square weight


def worst_of_ranks(table: Table) -> Table:
    """The first rank's rows, but a failure on any takes its row's place."""
    everyone = from_each_rank(table.rows)
    rows = list(everyone[0])
    for rank, theirs in reversed(list(enumerate(everyone))):
        for index, row in enumerate(theirs):
            if failed(row):  # a node that fell back has fewer rows
                rows[index : index + 1] = [(*row[:-1], f"{row[-1]} (on rank {rank})")]
    return table._replace(rows=rows)


def hosts(launcher: str) -> Table:
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    own = platform.node(), gpu, f"torch {torch.__version__}, nvcc {build.recorded().nvcc or 'none'}"
    ranks: dict[Row, list[int]] = {}
    for rank, (host, facts) in enumerate(zip(Workspace.of(None).channel.hosts, from_each_rank(own))):
        ranks.setdefault((str(host), *facts), []).append(rank)
    title = f"{dist.get_world_size()} ranks, started by {launcher}, over {dist.get_backend()}"
    return Table(title, ("host", "name", "device", "software", "ranks"), [(*k, str(v)) for k, v in ranks.items()])


def groups() -> Groups:
    """The whole job and, if that spans hosts, the ranks that can share memory with this one."""
    found, parts = {"all ranks": Workspace.of(None).group}, nodes(Workspace.of(None).channel.hosts)
    if 1 < len(parts) < dist.get_world_size():
        found["one host"], _ = dist.new_subgroups_by_enumeration(parts)
    return found


@contextlib.contextmanager
def _forcing(transport: str, all_reduce: str = "auto") -> Iterator[None]:
    before = {setting.name: os.environ.get(setting.name, "") for setting in (TRANSPORT, ALLREDUCE)}
    os.environ.update({TRANSPORT.name: transport, ALLREDUCE.name: all_reduce})
    try:
        yield
    finally:
        os.environ.update(before)


def _integers(rank: int, *shape: int, device: torch.device) -> Tensor:
    """Small ones, so that sums are exact in any order, and FP8 holds them."""
    generator = torch.Generator(device).manual_seed(rank)
    return torch.randint(-4, 5, shape, generator=generator, device=device).float()


def _gathered(shard: Tensor, group: dist.ProcessGroup) -> Tensor:
    shards = [torch.empty_like(shard) for _ in range(group.size())]
    dist.all_gather(shards, shard, group)
    return torch.cat(shards)


def _summed(partial: Tensor, group: dist.ProcessGroup) -> Tensor:
    dist.all_reduce(total := partial.clone(), group=group)
    return total


def _from_the_left(shard: Tensor, group: dist.ProcessGroup) -> Tensor:
    rank, size, arrived = group.rank(), group.size(), torch.empty_like(shard)
    userbuffers.exchange({(rank + 1) % size: shard}, {(rank - 1) % size: arrived}, group).wait()
    return arrived


def _collectives(group: dist.ProcessGroup, device: torch.device) -> Row:
    """Four rates, and the outcome."""
    rank, size = group.rank(), group.size()
    whole = _integers(rank, _BYTES[device.type] // 4 // size * size, device=device)
    shard, total, sent = whole.chunk(size)[0], _summed(whole, group), whole.nbytes * (size - 1) / size
    shards = _gathered(shard, group)
    cases: dict[str, tuple[Callable[[], Tensor], Tensor, float]] = {
        "all-gather": (partial(userbuffers.all_gather, shard, group), shards, sent),
        "reduce-scatter": (partial(userbuffers.reduce_scatter, whole, group), total.chunk(size)[rank], sent),
        "all-reduce": (partial(userbuffers.all_reduce, whole, group), total, 2 * sent),
        "exchange": (partial(_from_the_left, shard, group), shards.chunk(size)[rank - 1], shard.nbytes),
    }
    wrong = [name for name, (run, want, _) in cases.items() if not torch.equal(run(), want)]
    times = measure({name: run for name, (run, _, _) in cases.items()}, Workspace.of(group), device)
    rates = [f"{nbytes / times[name] / 1e3:.3g}" for name, (_, _, nbytes) in cases.items()]
    return *rates, f"{FAILED}: wrong {', '.join(wrong)}" if wrong else PASSED


def _transport_rows(title: str, group: dist.ProcessGroup, device: torch.device) -> Iterator[Row]:
    with _forcing("auto"):
        chosen = Workspace.of(group).chosen(device)
    ways = {"process_group": _forcing("process_group")}
    if chosen.peer_memory() is chosen.transport:
        ways = {chosen.transport.name: _forcing("auto"), **ways}
    elif chosen.transport.levels is not None:
        ways["hierarchical"] = _forcing("auto", "hierarchical")
    for name, forced in ways.items():
        with forced:
            *rates, outcome = _collectives(group, device)
        default = f"; the default, as {chosen.why}" if name == chosen.transport.name else ""
        yield title, name, *rates, outcome + default


def _table(title: str, header: Row, rows: Iterator[Row]) -> Table:
    """Collective. An error ends the rows."""
    found = []
    try:
        for row in rows:
            found.append(row)
    except Exception as error:
        found.append((*[""] * (len(header) - 1), failure(error)))
    return worst_of_ranks(Table(title, header, found))


def _rates(subject: str, rows: Iterator[Row], device: torch.device) -> Table:
    header = ("group", "transport", "all-gather", "reduce-scatter", "all-reduce", "exchange", "check")
    return _table(f"{subject} on {_BYTES[device.type] >> 20} MiB, in GB/s of bus bandwidth", header, rows)


def transports(groups: Groups, device: torch.device) -> Table:
    rows = (row for title, group in groups.items() for row in _transport_rows(title, group, device))
    return _rates("Transports", rows, device)


def can_try_nvshmem(device: torch.device) -> bool:
    """Collective."""
    return all(from_each_rank(device.type == "cuda" and build.recorded().nvshmem_library is not None))


def _nvshmem_rows(groups: Groups, device: torch.device) -> Iterator[Row]:
    userbuffers.start_nvshmem()
    for title, group in groups.items():
        if group.size() <= MAX_RANKS:
            with _forcing("nvshmem"):
                *rates, outcome = _collectives(group, device)
                why = Workspace.of(group).chosen(device).why
            yield title, "nvshmem", *rates, f"{outcome}; {why}"


def nvshmem(groups: Groups, device: torch.device) -> Table:
    return _rates("NVSHMEM", _nvshmem_rows(groups, device), device)


def _overlap_rows(title: str, group: dist.ProcessGroup, device: torch.device) -> Iterator[Row]:
    rank, size, (rows, width), workspace = group.rank(), group.size(), _GEMM[device.type], Workspace.of(group)
    a, b = _integers(rank, size * rows, width, device=device), _integers(size + rank, width, width, device=device)
    shard, whole, weight = (
        QuantizedMatrix(each.to(torch.float8_e4m3fn), torch.ones((), device=device)) for each in (a[:rows], a, b)
    )
    transport, product = workspace.transport(device), Product(weight, None, torch.bfloat16, True)
    cases: dict[str, tuple[Callable[[OverlapMethod], Tensor], Tensor]] = {
        "all-gather + GEMM": (
            partial(gather_then_multiply, shard, product, transport),
            _gathered(a[:rows], group) @ b.T,
        ),
        "GEMM + reduce-scatter": (
            lambda method: multiply_then_scatter(whole, product, transport, method).wait(),
            _summed(a @ b.T, group).chunk(size)[rank],
        ),
    }
    atomic = isinstance(transport, PeerTransport) and (device.type == "cpu" or has_kernel(a))
    for kind, (run, want) in cases.items():
        runs = {name: partial(run, OverlapMethod(name)) for name in [NONE, RING] + [ATOMIC] * atomic}
        wrong = [name for name, each in runs.items() if not relative_error(each(), want) < 0.01]
        times = measure({"alone": partial(product.of, whole), **runs}, workspace, device)
        cells = [f"{times[name]:,}" if name in times else "-" for name in ("alone", NONE, RING, ATOMIC)]
        yield title, kind, *cells, f"{FAILED}: wrong {', '.join(wrong)}" if wrong else PASSED


def overlap(groups: Groups, device: torch.device) -> Table:
    header = ("group", "operation", "GEMM alone", "no overlap", RING, ATOMIC, "check")
    rows = (row for title, group in groups.items() for row in _overlap_rows(title, group, device))
    title = "Overlap in µs, for {0} rows a rank and a {1} x {1} FP8 weight".format(*_GEMM[device.type])
    if any(chosen.shares_gpu for chosen in Workspace.of(None).choices()):
        title += " (ranks share a GPU, so times mean little)"
    return _table(title, header, rows)
