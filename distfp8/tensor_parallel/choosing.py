"""Which overlap method a GEMM takes. Every rank derives it from facts that the ranks have compared."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distfp8 import debug, settings
from distfp8.kernels.gemm import has_kernel, plain_kernel
from distfp8.quantization.recompute import in_backward
from distfp8.tensor_parallel import tuning
from distfp8.tensor_parallel.config import LinearConfig
from distfp8.tensor_parallel.configuration import Request, configuration
from distfp8.tensor_parallel.methods import ATOMIC, BULK, NONE, PIPELINE, RING, OverlapMethod
from userbuffers import plan
from userbuffers.settings import PUSH_BY_KERNEL
from userbuffers.transports.choice import Chosen
from userbuffers.transports.peer_memory import PeerTransport
from userbuffers.workspace import Workspace

GATHER, SCATTER, ALL_REDUCE = "all-gather + GEMM", "GEMM + reduce-scatter", "GEMM + all-reduce"

_RING_ROWS = 1024  # smaller chunks lose more GEMM time than they hide
_BULK_HANDICAP = 1.1  # it holds both GEMMs' operands and results at once, which can raise a layer's peak by a fifth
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
    name: str
    method: OverlapMethod
    kernel: str
    transport: str
    why: str
    why_transport: str

    def log(self, layer: int) -> None:
        how = f"{self.method.name}, {self.kernel}, over {self.transport}"
        why = "; ".join(filter(None, (self.why, self.why_transport)))
        debug.chose(f"{self.name.lstrip('_')}, {self.kind}: {how}", why, layer)


_decisions: dict[tuple[object, ...], Decision] = {}
# The latest, by the handle of a block's first linear and whether it was the backward. Each linear has a list of one.
taken: dict[tuple[int, bool], list[list[Decision | None]]] = {}


def _no_atomic(site: Site, chosen: Chosen, like: Tensor, request: Request) -> str | None:
    if site.operands.itemsize != 1 or site.result == torch.float64:
        return "it multiplies FP8 only"
    if not isinstance(chosen.transport, PeerTransport):
        return "it needs peer memory"
    if like.is_cuda and not has_kernel(like):
        return "it needs a Hopper GPU and a build for sm_90"
    if site.kind == GATHER and chosen.transport.sender is not chosen.transport.engine:
        return "the GEMM cannot itself send to peers that are not mapped"
    if site.kind == SCATTER and request.options.fp8_wire:
        return "it does not send partial sums in FP8"
    return None if site.tokens and all(site.shape) else "there is nothing to multiply"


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
    run: Callable[..., object],
    operands: tuple[Any, ...],
) -> Decision:
    chosen = workspace.chosen(like.device)
    no_atomic = _no_atomic(site, chosen, like, request)
    names, narrowed = _candidates(site, no_atomic is None, request)
    methods = {name: request.options._replace(name=name) for name in names}
    either_push = site.kind == SCATTER and request.options.copy_engine is None and PUSH_BY_KERNEL() is None
    if ATOMIC in names and untimed is None and either_push:
        methods["atomic with kernel pushes"] = methods[ATOMIC]._replace(copy_engine=False)
    name, reasons = _by_rule(names, site, like), [narrowed]
    if len(methods) > 1 and untimed is not None:
        reasons.append(f"by the fixed rule, since {untimed}")
    elif len(methods) > 1:
        plan.needs_tensors()
        # As plans, since a method's Python could take longer than its kernels.
        runs = {n: plan.bound(functools.partial(run, method), *operands) for n, method in methods.items()}
        problem = f"{chosen.transport.name}; {_shape_class(site)}; {request.options}; {PUSH_BY_KERNEL()}"
        times, stored = tuning.timed(problem, runs, workspace, like.device)
        plan.forget_all()  # which hold the operands
        name = min(times, key=lambda each: times[each] * (_BULK_HANDICAP if each == BULK else 1))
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
    why = "; ".join(filter(None, reasons))
    return Decision(site.kind, site.name, methods[name], kernel, chosen.transport.name, why, chosen.why)


def _shape_class(site: Site) -> Site:
    """Token counts within a factor of two share a choice."""
    return site._replace(tokens=site.tokens and 1 << (site.tokens.bit_length() - 1))


def choose(
    site: Site, config: LinearConfig, backward: bool, run: Callable[..., object], *operands: Any
) -> OverlapMethod:
    """Collective. It may time the candidates by `run(method, *operands)`, whose second is a `Product`."""
    assert config.parallel is not None
    workspace, like = Workspace.from_handle(config.parallel.group), operands[1].b.data
    request = configuration.requests.get((site.name, site.operands.itemsize == 1), _NO_REQUEST)
    chosen = workspace.chosen(like.device)
    untimed = _no_timing(like, site.tokens) or ("ranks share a GPU" if chosen.shares_gpu else None)
    if configuration.tp_size == workspace.size and isinstance(chosen.transport, PeerTransport):
        chosen.transport.reserve(configuration.nbytes)
    key = (workspace.handle, like.device, chosen.transport.name, _shape_class(site), request, untimed)
    decision = _decisions.get(key)
    if decision is None:
        # Timing waits for the GPU, which a capture forbids; and a recompute must repeat its forward's choice.
        busy = untimed is None and (torch.cuda.is_current_stream_capturing() or (in_backward() and not backward))
        untimed = "it first ran in a graph capture or a recompute" if busy else untimed
        decision = _decisions[key] = _decide(site, request, untimed, workspace, like, run, operands)
    config.decisions[backward][0] = decision
    return decision.method
