"""`initialize_ub`: optional sizes and overlap methods, in Transformer Engine's terms."""

import enum
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

import userbuffers
from distfp8.tensor_parallel.methods import ATOMIC, BULK, PIPELINE, RING, OverlapMethod
from userbuffers import plan

Options = Mapping[str, Mapping[str, Any]]

_NAMES = [f"{layer}_{gemm}" for layer in ("qkv", "proj", "fc1", "fc2") for gemm in ("fprop", "dgrad", "wgrad")]
_FIELDS = {
    "num_splits": "splits",
    "aggregate": "aggregate",
    "use_ce": "copy_engine",
    "num_sm": "push_sms",
    "fp8_buf": "fp8_wire",
}
# These tune Transformer Engine's own kernels and streams, or repeat what the name says.
_WITHOUT_EFFECT = (
    "cga_size",
    "set_sm_margin",
    "comm_priority",
    "gemm_priority",
    "is_reduce_scatter",
    "pipeline_rs_overlap_first_gemm",
)


class UserBufferQuantizationMode(enum.Enum):
    NONE = "none"
    FP8 = "fp8"


@dataclass(frozen=True)
class Request:
    """What `ub_cfgs` asks of one GEMM."""

    names: tuple[str, ...] = ()  # the first of these methods that can run is taken
    options: OverlapMethod = field(default_factory=OverlapMethod)


@dataclass
class _Configuration:
    requests: dict[tuple[str, bool], Request] = field(default_factory=dict)  # by name, and whether in FP8
    tp_size: int = 0
    nbytes: int = 0

    def replace(self, requests: dict[tuple[str, bool], Request], tp_size: int, nbytes: int) -> None:
        self.requests, self.tp_size, self.nbytes = requests, tp_size, nbytes
        plan.forget_all()


configuration = _Configuration()


def _request(name: str, options: Mapping[str, Any]) -> Request:
    if name not in _NAMES:
        raise ValueError(f"ub_cfgs names {name!r}, which is not one of {', '.join(_NAMES)}.")
    if unknown := set(options) - {"method", "atomic_gemm", *_FIELDS, *_WITHOUT_EFFECT}:
        raise ValueError(
            f"ub_cfgs[{name!r}] has unknown keys {sorted(unknown)}. Use method, atomic_gemm, {', '.join(_FIELDS)}."
        )
    method = options.get("method")
    if method not in (None, RING, PIPELINE, BULK, "external"):
        raise ValueError(f"ub_cfgs[{name!r}] has method={method!r}. Use {RING!r}, {PIPELINE!r} or {BULK!r}.")
    for key in ("num_splits", "num_sm"):
        if not isinstance(value := options.get(key, 1), int) or value < 1:
            raise ValueError(f"ub_cfgs[{name!r}] has {key}={value!r}, which must be an integer above 0.")
    atomic = (ATOMIC,) if options.get("atomic_gemm") and method != BULK else ()
    names = (*atomic, method) if method in (RING, PIPELINE, BULK) else atomic
    return Request(
        names, OverlapMethod(**{ours: options[theirs] for theirs, ours in _FIELDS.items() if theirs in options})
    )


def initialize_ub(
    shape: Sequence[int],
    tp_size: int,
    use_fp8: bool = False,
    quantization_modes: Sequence[UserBufferQuantizationMode] | None = None,
    dtype: torch.dtype = torch.bfloat16,
    ub_cfgs: Options | Sequence[Options | None] | None = None,
    bootstrap_backend: str | None = None,
    with_cublasmp: bool = False,
) -> None:
    """Size the workspace of groups of `tp_size` ranks for `shape`, [tokens, hidden], and fix methods by `ub_cfgs`.

    Neither is needed, and other shapes still work. `ub_cfgs` serves FP8 and 16 bits alike, unless it is a list with
    an entry for each of `quantization_modes`. A later call replaces an earlier one.
    """
    if with_cublasmp:
        raise NotImplementedError("distfp8 does not implement with_cublasmp=True. Leave it at False.")
    if len(shape) != 2 or min(shape) < 1 or tp_size < 1:
        raise ValueError(f"shape={list(shape)} must be [tokens, hidden], and with tp_size={tp_size} all above 0.")
    if ub_cfgs is None or isinstance(ub_cfgs, Mapping):
        by_mode = dict.fromkeys((False, True), ub_cfgs)
    else:
        modes = [m is UserBufferQuantizationMode.FP8 for m in quantization_modes] if quantization_modes else [use_fp8]
        if len(ub_cfgs) != len(modes):
            raise ValueError(f"ub_cfgs has {len(ub_cfgs)} entries, but there are {len(modes)} quantization_modes.")
        by_mode = dict(zip(modes, ub_cfgs))
    requests = {
        (name, fp8): _request(name, each) for fp8, cfgs in by_mode.items() for name, each in (cfgs or {}).items()
    }
    configuration.replace(requests, tp_size, math.prod(shape) * dtype.itemsize)


def destroy_ub() -> None:
    """Forget `initialize_ub`, and free the workspaces. Every rank calls it. Layers go on working."""
    configuration.replace({}, 0, 0)
    userbuffers.free()
