"""Running attention on a group, and what it should give."""

import torch
import torch.distributed as dist

import distfp8 as te
from tests.helpers import error
from tests.kernels.attention_reference import TOLERANCE, window_mask

MODES = ["p2p", "all_gather", "a2a"]
_levels = []


def group_for(group, mode):
    """'a2a+p2p' needs all four workers."""
    if mode != "a2a+p2p":
        return group
    if not _levels:
        _levels.extend(dist.new_subgroups_by_enumeration(r)[0] for r in ([[0, 1], [2, 3]], [[0, 2], [1, 3]]))
    return _levels


def build(group, mode="p2p", heads=4, groups=2, channels=16, **arguments):
    return te.DotProductAttention(
        heads, channels, num_gqa_groups=groups, cp_group=group, cp_comm_type=mode, **arguments
    )


def documents_mask(lengths, left=-1, right=-1):
    return torch.block_diag(*(window_mask(n, n, left, right) for n in lengths))


def mask_arguments(left, right):
    return {"attn_mask_type": "causal" if right == 0 else "no_mask", "window_size": (left, right)}


def assert_close(got, want, scale, dtype, case=""):
    """A rank's few rows may be all but zero, so the error is taken against the typical size in `scale` too."""
    for name, ours, exact, whole in zip(("out", "dq", "dk", "dv"), got, want, scale):
        floor = max(whole.square().mean().sqrt().nan_to_num().item(), 0.05) * exact.numel() ** 0.5
        assert ours.shape == exact.shape, f"{name} {case}"
        assert (ours.cpu().double() - exact).norm() <= TOLERANCE[dtype] * max(exact.norm(), floor), f"{name} {case}"


def errors(got, want):
    return torch.tensor([error(ours, exact) for ours, exact in zip(got, want)])
