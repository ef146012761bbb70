"""Ring attention: each rank keeps its queries while the keys and values travel once round the group."""

from collections.abc import Iterator

import torch
from torch import Tensor

from distfp8 import settings
from distfp8.context_parallel.schedule import ring_schedule
from distfp8.ops.attention import (
    CAUSAL,
    UNMASKED,
    Gradients,
    Partial,
    Segment,
    Softmax,
    Window,
    accumulator_dtype,
    attend,
    attend_backward,
    choose_backend,
)
from userbuffers.transports import Pending
from userbuffers.workspace import Workspace


def _batched(workspace: Workspace, device: torch.device) -> bool:
    asked = settings.BATCH_MHA_P2P_COMM()
    if asked is not None:
        return asked
    return workspace.size == 2 and (device.type != "cuda" or torch.cuda.get_device_capability(device)[0] < 10)


def _pass_on(block: Tensor, workspace: Workspace) -> Pending[Tensor]:
    """Send a contiguous block to the next rank, and receive one like it from the previous rank."""
    received, rank, size = torch.empty_like(block), workspace.rank, workspace.size
    transfer = workspace.transport(block.device).exchange(
        [((rank + 1) % size, block)], [((rank - 1) % size, received)], batched=_batched(workspace, block.device)
    )

    def finish() -> Tensor:
        transfer.wait()
        return received

    return Pending(finish)


def _agreed_schedule(
    operation: str, q: Tensor, k: Tensor, v: Tensor, window: Window, softmax: Softmax, workspace: Workspace
) -> list[Segment]:
    assert window in (CAUSAL, UNMASKED) and softmax.hidden is None
    mask = "causal" if window == CAUSAL else "unmasked"
    workspace.agree(
        f"{mask} {operation} of {q.dtype} q {list(q.shape)}, k {list(k.shape)}, v {list(v.shape)}",
        "Every context-parallel rank must make the same calls, with equal numbers of tokens.",
    )
    schedule = ring_schedule(workspace.rank, workspace.size, q.shape[1], k.shape[1], window == CAUSAL)
    choose_backend(q, k, v, schedule[0], window, softmax)  # raises now, with no transfer in flight
    return schedule


def _circulate(
    k: Tensor, v: Tensor, schedule: list[Segment], softmax: Softmax, workspace: Workspace
) -> Iterator[tuple[Tensor, Tensor, Segment, Softmax]]:
    """Each step's keys and values. The next step's are on their way while the caller computes."""
    block, widths = torch.cat([k, v], -1).contiguous(), [k.shape[-1], v.shape[-1]]
    for step, segment in enumerate(schedule):
        arriving = _pass_on(block, workspace) if step + 1 < len(schedule) else None
        keys, values = block.split(widths, -1)
        yield keys, values, segment, softmax.forked(step)
        if arriving is not None:
            block = arriving.wait()


def ring_attention(q: Tensor, k: Tensor, v: Tensor, window: Window, softmax: Softmax, workspace: Workspace) -> Partial:
    schedule = _agreed_schedule("ring attention", q, k, v, window, softmax, workspace)
    merged = Partial.empty(q, v)
    for keys, values, segment, forked in _circulate(k, v, schedule, softmax, workspace):
        attend(q, keys, values, segment, window, forked, into=merged)
    return merged


def ring_attention_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    result: Partial,
    window: Window,
    softmax: Softmax,
    workspace: Workspace,
) -> Gradients:
    """A block's FP32 gradient follows it one step behind, gains each rank's share, and ends at its owner."""
    schedule = _agreed_schedule("ring attention backward", q, k, v, window, softmax, workspace)
    widths, wide = [k.shape[-1], v.shape[-1]], accumulator_dtype(q)
    dq = torch.zeros_like(q, dtype=wide)
    arriving: Pending[Tensor] | None = None
    for keys, values, segment, forked in _circulate(k, v, schedule, softmax, workspace):
        share = k.new_zeros(*k.shape[:-1], sum(widths), dtype=wide)
        dk, dv = share.split(widths, -1)
        attend_backward(grad, q, keys, values, result, segment, window, forked, into=(dq, dk, dv))
        arriving = _pass_on(share if arriving is None else share.add_(arriving.wait()), workspace)
    assert arriving is not None
    dk, dv = arriving.wait().split(widths, -1)
    return dq, dk, dv
