"""Which overlap method a GEMM takes. Every rank derives it from facts that the ranks have compared."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from distfp8 import debug, settings
from distfp8.kernels.gemm import has_kernel, plain_kernel
from distfp8.quantization.agreement import linears
from distfp8.quantization.recompute import in_backward
from distfp8.quantization.stack import stated_recipe
from distfp8.tensor_parallel import tuning
from distfp8.tensor_parallel.configuration import Request, configuration
from distfp8.tensor_parallel.methods import ATOMIC, BULK, NONE, PIPELINE, RING, OverlapMethod
from userbuffers.settings import ALLREDUCE, PUSH_BY_KERNEL
from userbuffers.transports.choice import Chosen
from userbuffers.transports.peer_memory import PeerTransport
from userbuffers.workspace import Workspace

GATHER, SCATTER, ALL_REDUCE = "all-gather + GEMM", "GEMM + reduce-scatter", "GEMM + all-reduce"

_RING_ROWS = 1024  # smaller chunks lose more GEMM time than they hide
_NO_REQUEST = Request()


class Site(NamedTuple):
    """A GEMM with its collective."""

    kind: str
    name: str  # as in `ub_cfgs`
    tokens: int  # of one rank's chunk, or of the whole for an all-reduce
    shape: tuple[int, int]  # of the second operand
    operands: torch.dtype
    result: torch.dtype
    fast: bool
    overlap: bool | None  # the layer's flag for cutting this GEMM up
    bulk: bool | None = False  # its flag for hiding the collective behind another GEMM; False if there is none
    blocks: bool = False  # whether the operands are scaled in blocks


class Decision(NamedTuple):
    kind: str
    method: OverlapMethod
    kernel: str
    transport: str
    why: str


_decisions: dict[tuple[object, ...], Decision] = {}
taken: dict[tuple[int, bool], Decision] = {}  # the latest, by the layer's handle and whether it was the backward


def _no_atomic(site: Site, chosen: Chosen, like: Tensor, request: Request) -> str | None:
    if site.operands.itemsize != 1 or site.result == torch.float64:
        return "it multiplies FP8 only"
    if not isinstance(chosen.transport, PeerTransport):
        return "it needs peer memory"
    if like.is_cuda and not has_kernel(like):
        return "it needs a Hopper GPU and a build for sm_90"
    if site.kind == SCATTER and request.options.fp8_wire:
        return "it does not send partial sums in FP8"
    return None if site.tokens else "there are no tokens"


def _candidates(site: Site, atomic: bool, request: Request) -> tuple[list[str], str]:
    """In the fixed rule's order, with what narrowed them."""
    cutting = [ATOMIC] * atomic + [RING] + [PIPELINE] * (site.kind == SCATTER)
    cutting = [] if site.kind == ALL_REDUCE or site.overlap is False else cutting
    bulk = [] if site.bulk is False else [BULK]
    if asked := [name for name in request.names if name in cutting + bulk]:
        return asked[:1], f"ub_cfgs[{site.name!r}] asks for it"
    if cutting and site.overlap:
        return cutting, "the layer's ub_* flag forces overlap"
    if bulk and (site.bulk or not cutting):
        return bulk, "the weight's GEMM can hide it"
    if not cutting:
        return [NONE], "it takes no chunks" if site.kind == ALL_REDUCE else "the layer's ub_* flag forbids overlap"
    return [*bulk, *cutting, NONE], ""


def _by_rule(names: list[str], site: Site, like: Tensor) -> str:
    chunks_pay = like.is_cuda and site.tokens >= _RING_ROWS
    return next((name for name in names if chunks_pay or name not in (RING, PIPELINE)), names[0])


def _no_timing(like: Tensor, tokens: int) -> str | None:
    """As far as a rank knows by itself."""
    if not like.is_cuda:
        return "these are CPU ranks"
    if not settings.AUTOTUNE():
        return "DISTFP8_AUTOTUNE=0"
    if settings.deterministic():
        return "deterministic mode is on"
    return None if tokens else "there are no tokens"


def _decide(
    site: Site,
    request: Request,
    untimed: str | None,
    workspace: Workspace,
    like: Tensor,
    run: Callable[[OverlapMethod], object],
) -> Decision:
    chosen = workspace.chosen(like.device)
    no_atomic = _no_atomic(site, chosen, like, request)
    names, narrowed = _candidates(site, no_atomic is None, request)
    methods = {name: request.options._replace(name=name) for name in names}
    if ATOMIC in names and untimed is None and request.options.copy_engine is None and PUSH_BY_KERNEL() is None:
        methods["atomic with kernel pushes"] = methods[ATOMIC]._replace(copy_engine=False)
    name, reasons = _by_rule(names, site, like), [narrowed]
    if len(methods) > 1 and untimed is not None:
        reasons.append(f"by the fixed rule, since {untimed}")
    elif len(methods) > 1:
        runs: dict[str, Callable[[], object]] = {n: functools.partial(run, method) for n, method in methods.items()}
        problem = f"{chosen.transport.name}; {_shape_class(site)}; {request.options}; {PUSH_BY_KERNEL()}"
        times, stored = tuning.timed(problem, runs, workspace, like.device)
        name = min(times, key=times.__getitem__)
        reasons.append(f"{'stored times' if stored else 'timed'}: {', '.join(f'{n} {t} µs' for n, t in times.items())}")
    if no_atomic is not None and site.kind != ALL_REDUCE and site.overlap is not False:
        reasons.append(f"not atomic, as {no_atomic}")
    if site.operands.itemsize > 1:
        kernel = "torch.mm"
    else:
        kernel = (
            "distfp8's GEMM"
            if (methods[name].name == ATOMIC or site.blocks) and has_kernel(like)
            else plain_kernel(like)
        )
    return Decision(
        site.kind, methods[name], kernel, f"{chosen.transport.name} ({chosen.why})", "; ".join(filter(None, reasons))
    )


def _shape_class(site: Site) -> Site:
    """Token counts within a factor of two share a choice."""
    return site._replace(tokens=site.tokens and 1 << (site.tokens.bit_length() - 1))


@functools.lru_cache(maxsize=256)
def _statement(site: Site, also: str, recipe: str, request: Request, timed: bool, reserved: int, sums: str) -> str:
    """What is likeliest to differ comes first, since a long statement is cut."""
    flags = {"fast": site.fast, "blocks": site.blocks, "timed": timed, "reserved": reserved}
    facts = [f"{site.operands} by {list(site.shape)} to {site.result}"]
    facts += [f"{ALLREDUCE.name}={sums}"] * (sums != ALLREDUCE.default)
    facts += [f"overlap={site.overlap}, bulk={site.bulk}", *(f"{name}={on}" for name, on in flags.items() if on)]
    facts += [] if request == _NO_REQUEST else [str(request)]
    return f"{site.kind} of {site.tokens} tokens{also} {recipe}, {', '.join(facts)}"


def choose(
    site: Site,
    workspace: Workspace,
    like: Tensor,
    layer: int,
    backward: bool,
    run: Callable[[OverlapMethod], object],
    also: str = "",
) -> OverlapMethod:
    """Collective. The ranks must agree on the layer, its recipe, `site` and `also`. It may time candidates by `run`."""
    request = configuration.requests.get((site.name, site.operands.itemsize == 1), _NO_REQUEST)
    untimed = _no_timing(like, site.tokens)
    reserved = configuration.nbytes if configuration.tp_size == workspace.size else 0
    sums = ALLREDUCE() if site.kind == ALL_REDUCE else ALLREDUCE.default
    linears(workspace).agree(layer, _statement(site, also, stated_recipe(), request, untimed is None, reserved, sums))
    chosen = workspace.chosen(like.device)
    untimed = untimed or ("ranks share a GPU" if chosen.shares_gpu else None)
    if reserved and isinstance(chosen.transport, PeerTransport):
        chosen.transport.reserve(reserved)
    key = (workspace.handle, like.device, chosen.transport.name, _shape_class(site), request, untimed)
    decision = _decisions.get(key)
    if decision is None:
        # Timing waits for the GPU, which a capture forbids; and a recompute must repeat its forward's choice.
        busy = untimed is None and (torch.cuda.is_current_stream_capturing() or (in_backward() and not backward))
        untimed = "it first ran in a graph capture or a recompute" if busy else untimed
        decision = _decisions[key] = _decide(site, request, untimed, workspace, like, run)
    taken[layer, backward] = decision
    if debug.LEVEL:
        how = f"{decision.method.name}, {decision.kernel}, over {chosen.transport.name}"
        why = "; ".join(filter(None, (decision.why, chosen.why)))
        debug.chose(f"{site.name.lstrip('_')}, {site.kind}: {how}", why, layer)
    return decision.method
