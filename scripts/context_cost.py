"""A model of each context-parallel mode's time, for causal attention, forward plus backward. It runs nothing.

Its constants come from bench_context.py on one H100, at 131,072 tokens on 8 ranks with 32 and 8 heads of 128.
"""

import argparse
import math

import timing

from distfp8.context_parallel.ulysses import LEAST_STAGE_ROWS, MOST_STAGES
from distfp8.planner.ring import FORWARD, Attention, ring

# For each token and query head: a gathered block's share of copies, and an all-to-all's.
GATHERED, TRADED = (seconds / (16384 * 32) for seconds in (0.4e-3, 9.5e-3))


def all_gather(job: Attention) -> float:
    """Each gather hides behind the rank's own block. The FP32 gradients go home in the open."""
    gather, own = job.transfer(2 * job.kv_heads * (job.ranks - 1), job.ranks), job.ideal / job.ranks
    waits = max(0, gather - FORWARD * own) + max(0, gather - (1 - FORWARD) * own) + 2 * gather
    return job.ideal + waits + (job.ranks - 1) * GATHERED * job.tokens * job.heads


def all_to_all(job: Attention, a2a_size: int) -> float:
    """One stage's transfers are in the open."""
    own = math.ceil(job.heads / a2a_size) if a2a_size == job.ranks else math.ceil(job.kv_heads / a2a_size)
    stages = max(1, min(MOST_STAGES, own, job.tokens * job.heads // LEAST_STAGE_ROWS))
    traffic = job.transfer(6 * (job.heads + max(job.kv_heads, a2a_size)) * (a2a_size - 1) / a2a_size, a2a_size)
    return max(ring(job, a2a_size) + traffic / stages, traffic) + TRADED * job.tokens * job.heads


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[2048, 16384], help="of each rank")
    parser.add_argument(
        "--heads", type=int, nargs=2, default=[32, 8], help="of queries and keys, after tensor parallelism"
    )
    parser.add_argument("--node", type=int, default=8, help="of the group's ranks on one node")
    parser.add_argument("--links", type=float, nargs=2, default=[350, 50], help="GB/s inside a node and between nodes")
    args, rows = parser.parse_args(), []
    for tokens in args.tokens:
        for ranks in (2, 4, 8, 16, 32, 64):
            links = args.node, args.links[0] * 1e9, args.links[1] * 1e9
            job = Attention(ranks, tokens, args.heads[0], args.heads[1], *links)
            times = [ring(job), all_gather(job), all_to_all(job, ranks)]
            cells = [f"{time / job.ideal:.2f}" for time in times]
            cells.append(f"{all_to_all(job, args.node) / job.ideal:.2f}" if ranks > args.node else "")
            rows.append([str(tokens), str(ranks), *cells])
    header = ["tokens a rank", "ranks", "p2p", "all_gather", "a2a", "a2a+p2p"]
    timing.print_table("Modelled: a rank's time over its part of one GPU's", header, rows)


if __name__ == "__main__":
    main()
