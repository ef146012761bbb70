"""Attention's fast route: remembered decisions, one autograd node, and plans.

The libraries' backends run here too, with stand-ins for aten's GPU operations that keep their conventions.
"""

import itertools
import sys

import pytest
import torch

import distfp8 as te
from distfp8 import _torch
from distfp8.attention import decisions
from distfp8.functional import attention_passes
from distfp8.kernels import native
from distfp8.kernels.attention import backends, cudnn, plain, quantized_kernel
from distfp8.kernels.attention.merge import Partial
from distfp8.kernels.attention.task import Band, Packed, Softmax, Task, Window
from distfp8.recipe import Float8CurrentScaling
from tests.attention.test_qkv import CHANNELS, GROUPS, HEADS, call_of, layer_on
from tests.helpers import error, same_bits
from tests.kernels.attention_reference import force
from userbuffers import native as userbuffers_native
from userbuffers import plan

pytestmark = pytest.mark.skipif(userbuffers_native.kernels is None, reason="plans need the native build")


def forget():
    decisions._decisions.clear()
    plan.forget_all()


@pytest.fixture(autouse=True)
def forgetful():
    """Stand-ins are in no key."""
    forget()
    yield
    forget()


def laid_out(results, *likes):
    return [torch.empty_like(like).copy_(x) for x, like in zip(results, likes)]


def swapped(*tensors):
    return [x.transpose(1, 2) for x in tensors]


def cudnn_forward(q, k, v, bias, wants_lse, dropout, causal, debug, *, scale):
    out, lse = plain.forward(*swapped(q, k, v), Task(Band(None, 0 if causal else None), None, Softmax(scale)))
    return *laid_out(swapped(out), q), lse.contiguous()[..., None], None


def cudnn_backward(grad, q, k, v, out, lse, seed, offset, bias, cu_q, cu_k, max_q, max_k, dropout, causal, *, scale):
    assert (max_q, max_k) == (q.shape[2], k.shape[2]) and seed.dtype == offset.dtype == torch.int64
    assert lse.stride() == torch.empty(*q.shape[:3], 1).stride() and lse.data_ptr() % 16 == 0
    for x in (grad, out):
        assert all(n == 1 or a == b for n, a, b in zip(q.shape, x.stride(), torch.empty_like(q).stride()))
    result, task = Partial(*swapped(out), lse[..., 0]), Task(Band(None, 0 if causal else None), None, Softmax(scale))
    return laid_out(swapped(*plain.backward(*swapped(grad, q, k, v), result, task)), q, k, v)


def flash_task(cum_seq_q, cum_seq_k, scale, window_size_left, window_size_right, **_):
    packed = None if cum_seq_q is None else Packed(cum_seq_q, cum_seq_k, 0, 0, True, True)
    return Task(Band.of(Window(window_size_left, window_size_right)), packed, Softmax(scale))


def unwritten_padding(results, task):
    for x in results if task.packed else ():
        x[task.packed.cu_queries[-1] :] = torch.nan
    return results


def flash_forward(*qkv, **given):
    task = flash_task(**given)
    out, lse = plain.forward(*(x[None] if task.packed else x for x in qkv), task)
    out, lse = (out[0], lse[0]) if task.packed else (out, lse)
    return *unwritten_padding(laid_out([out], qkv[0]), task), lse.contiguous()


def flash_backward(*tensors, **given):
    task = flash_task(**given)
    *operands, out, lse = (x[None] if task.packed else x for x in tensors)
    gradients = [x[0] if task.packed else x for x in plain.backward(*operands, Partial(out, lse), task)]
    return unwritten_padding(laid_out(gradients, *tensors[1:4]), task)


@pytest.fixture
def libraries(monkeypatch):
    monkeypatch.setattr(backends, "capability", lambda _: (9, 0))
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(cudnn, "cudnn_forward", cudnn_forward)
    monkeypatch.setattr(cudnn, "cudnn_backward", cudnn_backward)
    monkeypatch.setattr(_torch, "flash_forward", flash_forward)
    monkeypatch.setattr(_torch, "flash_backward", flash_backward)


def results(layer, x, **arguments):
    out = layer(x, **arguments)
    return out, *torch.autograd.grad(out, x, out.detach().cos())


@pytest.mark.parametrize("qkv_format", ["sbhd", "bshd", "thd"])
@pytest.mark.parametrize("backend", ["cuDNN", "FlashAttention"])
def test_the_libraries_run_from_plans(libraries, monkeypatch, backend, qkv_format):
    window = (5, 0) if backend == "FlashAttention" else None
    for by_group, tables, head_dim, batch in itertools.product((False, True), (0, 1), (CHANNELS, 20), (1, 2)):
        options = {"qkv_format": qkv_format, "fuse_qkv_params": by_group, "window_size": window}
        layer = te.MultiheadAttention(32, HEADS, num_gqa_groups=GROUPS, kv_channels=head_dim, **options)
        x, rotary, attention = call_of("cpu", qkv_format, tables)
        x = x.bfloat16() if qkv_format == "thd" else x.narrow(qkv_format.find("b"), 0, batch).bfloat16()
        layer, attention["rotary_pos_emb"] = layer.bfloat16().eval(), rotary if rotary is None else rotary[..., :16]
        force(monkeypatch, "PyTorch")
        want = results(layer, x, **attention)
        force(monkeypatch, "FlashAttention" if qkv_format == "thd" else backend)
        plan.forget_all()
        for _ in range(2):
            assert max(map(error, results(layer, x, **attention), want)) < 0.015, (by_group, tables, head_dim, batch)
        assert {key[0] for key in plan._plans} >= {attention_passes._forward, attention_passes._backward}


def attend(layer, mixed, rotary=None, **attention):
    """Everything between the projections."""
    return layer._attend(mixed, None, rotary, None, attention)


def mixed_for(x, dtype=torch.bfloat16):
    return torch.randn(*x.shape[:-1], (HEADS + 2 * GROUPS) * CHANNELS).to(dtype).requires_grad_()


@pytest.mark.skipif(native.kernels is None, reason="needs the native build")
@pytest.mark.parametrize("qkv_format", ["sbhd", "bshd", "thd"])
@pytest.mark.parametrize(("fp8", "by_group"), [(False, True), (True, True), (True, False)])
def test_our_kernels_launchers_take_a_plans_buffers(monkeypatch, qkv_format, fp8, by_group):
    launches = []

    def build_only(function, config, tensors):
        steps = plan.build(function, config, tensors).steps
        launches.append([repr(step).split('"')[1] for step in steps if type(step).__name__ == "PyCapsule"])
        with monkeypatch.context() as references:
            references.setattr(native, "runs_kernels", lambda _: False)
            references.setattr(backends, "has_kernel", lambda _: False)
            return function(config, tensors)

    for owner, name, value in (
        (plan, "run", build_only),
        (native, "runs_kernels", lambda _: True),
        (native, "stream", lambda _: (0, 0)),
        (backends, "has_kernel", lambda _: True),
        (quantized_kernel, "_scratch_bytes", lambda _: 1024),
    ):
        monkeypatch.setattr(owner, name, value)
    layer = layer_on("cpu", qkv_format=qkv_format, fuse_qkv_params=by_group)
    x, rotary, attention = call_of("cpu", qkv_format, 1)
    with te.autocast(fp8, recipe=Float8CurrentScaling(fp8_dpa=True)):
        out = attend(layer, mixed_for(x), rotary, **attention)
    out.backward(torch.ones_like(out))
    if not fp8:
        assert launches == [["move_heads", "attend_half"], ["attend_half_backward", "move_heads"]]
        return
    quantize = ["measure_heads", "derive_scales", "quantize_heads", "transpose_heads"]
    assert launches[0] == ["move_heads" if by_group else "tabulate_rope", *quantize, "attend"]
    assert launches[1] == [*quantize, "summarize_queries", "transpose_heads", "attend", "attend", "move_heads"]


@pytest.mark.parametrize("qkv_format", ["sbhd", "bshd", "thd"])
@pytest.mark.parametrize(("by_group", "tables"), [(False, 0), (False, 1), (True, 2)])
def test_one_node_lies_between_the_projections(qkv_format, by_group, tables):
    layer = layer_on("cpu", qkv_format=qkv_format, fuse_qkv_params=by_group)
    x, rotary, attention = call_of("cpu", qkv_format, tables)
    for mixed in (mixed_for(x), mixed_for(x)):
        (node, _), *_ = attend(layer, mixed, rotary, **attention).grad_fn.next_functions
        assert node.variable is mixed
    assert len(decisions._decisions) == 1


def test_a_warm_call_makes_few_python_calls(libraries, monkeypatch):
    monkeypatch.setattr(native, "runs_kernels", lambda _: True)
    monkeypatch.setattr("distfp8.kernels.rope._move", lambda *_: None)
    monkeypatch.setattr(
        cudnn, "cudnn_forward", lambda q, *_, scale: (torch.empty_like(q), q.new_empty(q.shape[:3]).float())
    )
    monkeypatch.setattr(cudnn, "cudnn_backward", lambda *given, scale: tuple(map(torch.empty_like, given[1:4])))
    layer, (x, rotary, _), calls = layer_on("cpu", fuse_qkv_params=True), call_of("cpu", "sbhd", 1), []
    mixed, grad = mixed_for(x), torch.ones(*x.shape[:-1], HEADS * CHANNELS, dtype=torch.bfloat16)

    def note(frame, event, _):
        if event == "call" and frame.f_globals["__name__"].startswith(("distfp8", "userbuffers")):
            calls.append(frame.f_code.co_name)

    for profile in (None, note):
        sys.setprofile(profile)
        try:
            attend(layer, mixed, rotary).backward(grad)
        finally:
            sys.setprofile(None)
    assert len(calls) <= 55, calls


CHANGES = {
    "attn_mask_type": "no_mask",
    "window_size": [3, 0],
    "softmax_scale": 0.5,
    "softmax_type": "off-by-one",
    "softcap": 0.3,
    "attention_dropout": 0.5,
}


def afresh(run):
    forget()
    return run()


@pytest.mark.parametrize("name", [*CHANGES, "rotary_pos_interleaved", "qkv_weight_interleaved"])
def test_a_changed_attribute_takes_effect(name):
    layer, (x, rotary, _) = layer_on("cpu"), call_of("cpu", "sbhd", 1)

    def run():
        torch.manual_seed(1)
        return results(layer, x, rotary_pos_emb=rotary)

    before = run()
    setattr(layer.core_attention if name in CHANGES else layer, name, CHANGES.get(name, True))
    first, second = run(), run()
    assert not same_bits(first[0], before[0])
    assert all(map(same_bits, first + second, afresh(run) * 2))


def test_a_remembered_call_takes_its_own_tensors_and_keywords():
    layer, (x, (first, narrow), _) = layer_on("cpu", qkv_format="thd"), call_of("cpu", "thd", 2)
    bounds = [torch.tensor(each, dtype=torch.int32) for each in ([0, 5, 24], [0, 9, 20], [0, 9, 24])]
    calls = [
        {"cu_seqlens_q": queries, "cu_seqlens_kv": keys, "rotary_pos_emb": rotary, **more}
        for queries, keys in ((bounds[0], None), (bounds[1], None), (bounds[1], bounds[1]), (bounds[1], bounds[2]))
        for rotary in (None, first, first * 2, (first, first * 2), (first, narrow), first.double())
        for more in ({}, {"window_size": (2, 0)})
    ]
    got = [results(layer, x, **call) for call in calls]
    for ours, call in zip(got, calls):
        assert all(map(same_bits, ours, afresh(lambda call=call: results(layer, x, **call))))
    results(layer, x, cu_seqlens_q=bounds[0], max_seqlen_q=torch.tensor(19))
    with pytest.raises(ValueError, match="max_seqlen_q=4 is less than"):
        layer(x, cu_seqlens_q=bounds[0], max_seqlen_q=torch.tensor(4))


def test_a_table_may_become_learned_or_come_from_inference_mode():
    layer, (x, rotary, _) = layer_on("cpu"), call_of("cpu", "sbhd", 1)
    want = results(layer, x, rotary_pos_emb=rotary)
    with torch.inference_mode():
        cached = rotary.clone()
        layer(x, rotary_pos_emb=cached)
    for _ in range(2):
        assert all(map(same_bits, results(layer, x, rotary_pos_emb=cached), want))
    with torch.no_grad():
        layer(x, rotary_pos_emb=rotary.requires_grad_())
    layer(x, rotary_pos_emb=rotary).sum().backward()
    assert rotary.grad.any()


def test_a_remembered_call_follows_torch_autocast():
    layer, q = te.DotProductAttention(2, 8), torch.randn(4, 1, 2, 8)
    for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.float32):
        with torch.autocast("cpu", dtype if dtype != torch.float32 else None, enabled=dtype != torch.float32):
            assert layer(q, q, q).dtype == dtype
            assert layer(*[q.bfloat16()] * 3).dtype == (torch.bfloat16 if dtype == torch.float32 else dtype)
