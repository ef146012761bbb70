"""Which layouts of a training job fit its GPUs, and which of those should be fastest. All figures are modelled."""

from typing import NamedTuple

from distfp8.planner.job import Cluster, Layout, Model, layouts
from distfp8.planner.memory import peak_memory
from distfp8.planner.step_time import step_time

USABLE = 0.9  # of a GPU's memory. CUDA, NCCL and the allocator's gaps take the rest


class Estimate(NamedTuple):
    seconds: float
    memory: float
    layout: Layout


def estimates(model: Model, cluster: Cluster, sequence: int, batch: int) -> list[Estimate]:
    """Those that fit, fastest first, with the best microbatch and recomputation for each split of the GPUs."""
    every = [
        Estimate(step_time(model, cluster, each), peak_memory(model, each), each)
        for each in layouts(model, cluster, sequence, batch)
    ]
    if not every:
        raise ValueError(
            f"{cluster.size} GPUs cannot share a batch of {batch} x {sequence} tokens. Take one sequence for each."
        )
    best: dict[tuple[int, ...], Estimate] = {}
    for each in sorted(every):
        if each.memory <= USABLE * cluster.gpu.memory:
            best.setdefault(each.layout[:4], each)
    if not best:
        least, usable = min(each.memory for each in every) / 2**30, USABLE * cluster.gpu.memory / 2**30
        state = 16 * model.parameters() / cluster.size / 2**30
        raise ValueError(
            f"No layout fits: the leanest needs {least:.1f} GiB, of which {state:.1f} are parameters, gradients and "
            f"AdamW's state, and a GPU has {usable:.1f}. Use more GPUs{', or shorter sequences' * (state < usable)}."
        )
    return list(best.values())
