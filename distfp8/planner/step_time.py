"""A model of a training step's seconds. Its rates are those of one Hopper GPU under current scaling."""

from distfp8.planner import ring
from distfp8.planner.job import Cluster, Layout, Model

FP8_FLOPS, BF16_FLOPS = 1.35e15, 0.68e15
GEMM_START, COLLECTIVE_TAIL = 8e-6, 25e-6  # beyond the math, and beyond the longer of a GEMM and its transfer
HOST_LAYER, HOST_COLLECTIVES, HOST_RING_STEP = 1.5e-3, 0.8e-3, 0.8e-3  # forward plus backward


def _linears(model: Model, cluster: Cluster, layout: Layout) -> tuple[float, float]:
    """A layer's forward and backward. A gather carries FP8 and a scatter BF16, each beside the GEMMs that it can be."""
    tokens, tp = layout.tokens, layout.tp
    gather, tail = tokens * model.hidden * (tp - 1) / tp / cluster.inside, COLLECTIVE_TAIL * (tp > 1)
    qkv, out, fc1, fc2 = (GEMM_START + 2 * tokens * model.hidden * width / FP8_FLOPS for width in model.widths(tp))
    forward = sum(max(column, gather) + max(row, 2 * gather) for column, row in ((qkv, out), (fc1, fc2)))
    backward = sum(max(2 * column, 3 * gather) + max(row, gather) + row for column, row in ((qkv, out), (fc1, fc2)))
    return forward + 4 * tail, backward + 4 * tail


def _casts(model: Model, cluster: Cluster, layout: Layout) -> tuple[float, float]:
    """With the norms and rotations, by the bytes that they move."""
    (qkv, attended, _, ffn), own = model.widths(layout.tp), model.hidden / layout.tp
    weights, gathered = model.layer_parameters(layout.tp), model.hidden * (layout.tp > 1)
    forward = layout.tokens * (10 * own + 4 * qkv + 5 * attended + 5 * ffn) + (5 if layout.sharded else 10) * weights
    backward = layout.tokens * (34 * own + 8 * gathered + 10 * qkv + 3 * attended + 11 * ffn) + 3 * weights
    return forward / cluster.gpu.bandwidth, backward / cluster.gpu.bandwidth


def _attention(model: Model, cluster: Cluster, layout: Layout) -> tuple[float, float]:
    heads = (count / layout.tp * model.head_dim / 128 for count in (model.heads, model.kv_heads))
    links = max(1, cluster.node // layout.tp), cluster.inside, cluster.between
    job = ring.Attention(layout.cp, layout.sequence / layout.cp, next(heads), next(heads), *links)
    both = layout.microbatch * ring.ring(job)
    return ring.FORWARD * both, (1 - ring.FORWARD) * both


def _among_replicas(cluster: Cluster, layout: Layout) -> float:
    """Seconds for each byte of an all-gather or a reduce-scatter. Across nodes, each local replica brings its port."""
    ports = max(1, cluster.node // layout.tp)
    rate = cluster.inside if cluster.size <= cluster.node else min(cluster.inside, ports * cluster.between)
    return (layout.replicas - 1) / layout.replicas / rate


def step_time(model: Model, cluster: Cluster, layout: Layout) -> float:
    tp, bandwidth, per_byte = layout.tp, cluster.gpu.bandwidth, _among_replicas(cluster, layout)
    parts = [part(model, cluster, layout) for part in (_linears, _casts, _attention)]
    forward, backward = (sum(part[i] for part in parts) for i in range(2))
    backward += forward * layout.recomputes
    layer, head, parameters = model.layer_parameters(tp), model.head_parameters(tp), model.parameters(tp)
    ends = layout.tokens * 6 * (head / BF16_FLOPS + model.vocabulary / tp / bandwidth) + 16 * head / bandwidth
    ends += layout.tokens * model.hidden * 10 * (tp - 1) / tp / cluster.inside
    if layout.sharded:  # BF16 gathers and an FP32 scatter, beside the layer before, and their copies
        forward, backward = max(forward, 2 * layer * per_byte), max(backward, 6 * layer * per_byte)
        ends += 6 * (parameters - model.layers * layer) * per_byte + 14 * parameters / bandwidth
        synchronizing, parameters = 0.0, parameters // layout.replicas
    else:
        synchronizing = 8 * parameters * per_byte
    host = HOST_LAYER + HOST_COLLECTIVES * ((tp > 1) + layout.sharded) + HOST_RING_STEP * (layout.cp - 1)
    microbatch = model.layers * max(forward + backward, host * (1.5 if layout.recomputes else 1)) + ends
    updating = (28 + 12 * (layout.microbatches - 1)) * parameters / bandwidth
    return layout.microbatches * microbatch + synchronizing + updating
