"""What Megatron-Core needs on Python 3.11, or without a GPU, Triton or Apex. Its own code stays as it is."""

import contextlib
import importlib.util
import sys
import types
import typing
import warnings
from unittest.mock import MagicMock

import torch
import typing_extensions

_APEX = "fused_weight_gradient_mlp_cuda"


def _accumulate(x, gradient, main_grad):
    main_grad.add_(gradient.flatten(0, -2).T.float() @ x.flatten(0, -2).float())


def on_the_cpu(value):
    is_cuda = isinstance(value, str | torch.device) and str(value).startswith("cuda")
    return torch.device("cpu") if is_cuda else value


class _NoCuda(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func in (torch.Tensor.cuda, torch.Tensor.pin_memory):
            return args[0]
        if func is torch.Tensor.type and len(args) == 1 and not kwargs:
            return func(*args).replace("torch.", "torch.cuda.")
        if func is torch.device:
            return on_the_cpu(func(*args, **kwargs or {}))
        named = {name: on_the_cpu(value) for name, value in (kwargs or {}).items() if name != "pin_memory"}
        return func(*map(on_the_cpu, args), **named)


def _current_device():
    """One caller makes a CUDA device of it, and the others place tensors on it."""
    return 0 if sys._getframe(1).f_code.co_name == "_get_cached_emb" else torch.device("cpu")


def _exchange(*tensors, exchange=torch.distributed.all_to_all_single, **named):
    """Megatron-Core unwraps the counts only from a GPU's tensor."""
    return exchange(
        *tensors, **{name: each.tolist() if torch.is_tensor(each) else each for name, each in named.items()}
    )


def install():
    if sys.version_info < (3, 12):
        typing.override, warn = typing_extensions.override, warnings.warn
        warnings.warn = lambda *args, skip_file_prefixes=(), **kwargs: warn(*args, **kwargs)
    if importlib.util.find_spec("triton") is None:
        for name in ("transformer.moe.ops.paged_stash", "ssm.ops.common.causal_conv1d_varlen"):
            sys.modules[f"megatron.core.{name}"] = MagicMock()
    if importlib.util.find_spec(_APEX) is None:  # for the head, which is Megatron-Core's own layer
        sys.modules[_APEX] = types.SimpleNamespace(wgrad_gemm_accum_fp32=_accumulate, wgrad_gemm_accum_fp16=_accumulate)
    if torch.cuda.is_available():
        return
    torch.compiler.set_stance("force_eager")
    vars(torch.cuda).update(
        current_device=_current_device,
        synchronize=lambda *_: None,
        Stream=MagicMock,
        current_stream=lambda *_: MagicMock(),
        stream=lambda _: contextlib.nullcontext(),
        is_current_stream_capturing=lambda: False,
        get_rng_state=lambda *_, **__: torch.get_rng_state(),
    )
    torch.cuda.random.get_rng_state = torch.cuda.get_rng_state
    torch.cuda._lazy_call = lambda *_, **__: None  # which would set a GPU's random state
    torch.distributed.all_to_all_single = _exchange
    _NoCuda().__enter__()
