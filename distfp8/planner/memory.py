"""A model of the most that one rank has allocated during a step, in bytes.

Parameters, their gradients and AdamW's two moments are FP32. Activations are BF16, and the layers' GEMMs FP8.
"""

from distfp8.planner.job import Layout, Model


def _saved_by_layer(model: Model, layout: Layout) -> float:
    """Its two norms' inputs, QKV, attention's output and log-sum-exp, FC1's output, and its weights in FP8."""
    (qkv, attended, fc1, _), tp = model.widths(layout.tp), layout.tp
    of_token = 2 * (2 * model.hidden / tp + qkv + attended + fc1) + 4 * model.heads / tp
    return layout.tokens * of_token + (0 if layout.sharded else model.layer_parameters(tp))


def _scratch_of_layer(model: Model, layout: Layout) -> float:
    """In its backward. The MLP holds the activation's gradient, that cast both ways, and the activation cast again.
    Attention holds its gradients, with FP32 sums for the queries and each query head's keys and values."""
    (qkv, attended, _, ffn), hidden = model.widths(layout.tp), model.hidden
    ring = 4 * qkv if layout.cp > 1 else 0
    return layout.tokens * (4 * hidden + max(7 * ffn, 10 * attended + 2 * qkv + ring - 4 * ffn))


def _workspaces(model: Model, layout: Layout) -> float:
    """Two lanes of peer memory for each group: of BF16 partial sums, and of a rank's keys and values."""
    keys_and_values = 2 * model.kv_heads * model.head_dim // layout.tp
    return 4 * layout.tokens * (model.hidden * (layout.tp > 1) + keys_and_values * (layout.cp > 1))


def peak_memory(model: Model, layout: Layout) -> float:
    """It comes in the head's backward or, since the layers' changes are alike, in that of the last or the first one."""
    tp, tokens, accumulates = layout.tp, layout.tokens, layout.microbatches > 1
    layer, head, shards = (
        model.layer_parameters(tp),
        model.head_parameters(tp),
        layout.replicas if layout.sharded else 1,
    )
    gradients, stream = 4 * model.parameters(tp) / shards, 2 * tokens * model.hidden / tp
    saved = _saved_by_layer(model, layout)
    activations = model.layers * (stream if layout.recomputes else saved)
    in_layer = _scratch_of_layer(model, layout) + saved * layout.recomputes
    logits = 2 * tokens * model.vocabulary / tp + 2 * stream + 3 * stream * tp
    if layout.sharded:
        # The embedding and the head stay gathered in BF16, and so do their gradients until the end. A layer is there
        # with its gradient, the next one's gather, and the last one's gradient in FP32.
        ends, in_layer = 2 * head * (1 if model.tied else 2), in_layer + 10 * layer
        early = ends + activations + 2 * head + max(logits + 4 * layer, in_layer)
        late = max(ends + 2 * head + in_layer + saved * (not layout.recomputes), 3 * ends)
    else:
        # The head's weight is cast to BF16, and its gradient back. A gradient that is added is briefly there twice.
        in_head = max(logits + 4 * head, 6 * head)
        early = activations + max(in_head, in_layer + 4 * layer + 4 * head * (model.tied or not accumulates))
        embedding = 4 * head * (1 + model.tied if accumulates else model.tied) + 4 * stream * tp
        late = max(embedding, in_layer + saved * (not layout.recomputes) - 4 * head * (not (model.tied or accumulates)))
    return 3 * gradients + _workspaces(model, layout) + max(early + gradients * accumulates, late + gradients)
