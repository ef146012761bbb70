"""distfp8's environment variables, and its notices."""

import functools
import logging
import os

import torch

from userbuffers import plan
from userbuffers.settings import BOOLEAN, BOOLEAN_OR_AUTO, COUNT, NATURAL, REGISTRY, TEXT, Kind, Setting, one_of

logger = logging.getLogger("distfp8")

_ONE_OR_ALL = Kind("an integer from 0 up, or -1 for all", lambda text: -1 if text == "-1" else NATURAL.parse(text))

FUSED_ATTN = Setting("attention", "NVTE_FUSED_ATTN", BOOLEAN, True, "Allow cuDNN's attention, and our own kernels.")
FLASH_ATTN = Setting("attention", "NVTE_FLASH_ATTN", BOOLEAN, True, "Allow FlashAttention.")
UNFUSED_ATTN = Setting("attention", "NVTE_UNFUSED_ATTN", BOOLEAN, True, "Allow plain PyTorch attention.")
FUSED_ATTN_BACKEND = Setting(
    "attention",
    "NVTE_FUSED_ATTN_BACKEND",
    one_of("auto", "0", "1", "2"),
    "auto",
    "Inside an FP8 autocast, 0 and 1 keep attention in its inputs' dtype, and 2 runs in FP8 every call that FP8 "
    "attention covers. All three override the recipe and `NVTE_DPA_FP8_RECIPE`.",
    collective=True,
)
APPLY_QK_LAYER_SCALING = Setting(
    "attention",
    "NVTE_APPLY_QK_LAYER_SCALING",
    BOOLEAN,
    False,
    "Changes no result. It guards FP16 logits against overflow, and every backend here holds its logits in FP32.",
)
ALLOW_NONDETERMINISTIC = Setting(
    "attention", "NVTE_ALLOW_NONDETERMINISTIC_ALGO", BOOLEAN, True, "0 gives bit-identical reruns.", collective=True
)
FP8_DPA_BWD = Setting(
    "attention",
    "NVTE_FP8_DPA_BWD",
    BOOLEAN,
    True,
    "0 runs FP8 attention's backward in the inputs' dtype.",
    collective=True,
)
DPA_OUTPUT_IN_F16 = Setting(
    "attention",
    "NVTE_DPA_FP8CS_O_in_F16",
    BOOLEAN,
    True,
    "0 saves FP8 attention's output for the backward as bytes.",
)
DPA_RECIPE = Setting[str | None](
    "attention",
    "NVTE_DPA_FP8_RECIPE",
    one_of("F16", "DelayedScaling", "Float8CurrentScaling"),
    None,
    "Attention's own recipe. Under either FP8 one, the next two variables replace `fp8_dpa` and `fp8_mha`.",
    collective=True,
)
DPA_RECIPE_DPA = Setting(
    "attention", "NVTE_DPA_FP8_RECIPE_DPA", BOOLEAN, False, "That recipe's `fp8_dpa`.", collective=True
)
DPA_RECIPE_MHA = Setting(
    "attention", "NVTE_DPA_FP8_RECIPE_MHA", BOOLEAN, False, "That recipe's `fp8_mha`.", collective=True
)
DPA_FORMAT = Setting(
    "attention",
    "NVTE_DPA_FP8_FORMAT",
    one_of("HYBRID", "E4M3", "E5M2"),
    "HYBRID",
    "Changes no result: FP8 attention's [formats](attention.md#fp8) are fixed. Another value gets one notice.",
)
DPA_AMAX_ALGO = Setting(
    "attention",
    "NVTE_DPA_FP8DS_AMAX_ALGO",
    one_of("most_recent", "max"),
    "most_recent",
    "Changes no result: FP8 attention scales from its tensors' current ranges. Another value gets one notice.",
)
DPA_AMAX_HISTLEN = Setting(
    "attention",
    "NVTE_DPA_FP8DS_AMAX_HISTLEN",
    COUNT,
    1,
    "Changes no result: FP8 attention keeps no amax history. Another value gets one notice.",
)
DPA_REDUCE_AMAX = Setting(
    "attention",
    "NVTE_DPA_FP8DS_REDUCE_AMAX",
    BOOLEAN,
    True,
    "Changes no result: FP8 attention always pools its ranges over the context-parallel ranks, and over no others. "
    "0 gets one notice.",
)
FORCE_FP8_ATTN = Setting(
    "attention",
    "DISTFP8_FORCE_FP8_ATTN",
    BOOLEAN,
    False,
    "On a GPU, `fp8_dpa` also takes the calls that are faster in 16 bits.",
)
EMULATE_FP8_ATTN = Setting(
    "attention",
    "NVTE_UnfusedDPA_Emulate_FP8",
    BOOLEAN,
    False,
    "On a GPU, let plain PyTorch emulate FP8 attention where our kernels cannot run.",
)
UNFUSED_FP8_UPDATE = Setting(
    "scaling", "NVTE_UNFUSED_FP8_UPDATE", BOOLEAN, False, "Update delayed scales in PyTorch; the results are the same."
)
TORCH_COMPILE = Setting(
    "compile", "NVTE_TORCH_COMPILE", BOOLEAN, True, "0 keeps our layers out of compiled graphs. It is read on import."
)
BATCH_MHA_P2P_COMM = Setting[bool | None](
    "communication",
    "NVTE_BATCH_MHA_P2P_COMM",
    BOOLEAN_OR_AUTO,
    None,
    "Exchange attention's tensors with `batch_isend_irecv`. 0 sends them singly, for which torch makes a "
    "communicator for each pair of ranks.",
    collective=True,
)
ULYSSES_FLOAT8 = Setting(
    "communication",
    "DISTFP8_ULYSSES_FLOAT8",
    BOOLEAN,
    False,
    "Q, V and the output cross an all-to-all in FP8.",
    collective=True,
)
EXT_MARGIN_SM = Setting(
    "communication", "NVTE_EXT_MARGIN_SM", NATURAL, 0, "SMs that our GEMM and attention kernels leave free for NCCL."
)
FWD_LAYERNORM_SM_MARGIN = Setting(
    "communication", "NVTE_FWD_LAYERNORM_SM_MARGIN", NATURAL, 0, "A norm sizes its grids for this many SMs fewer."
)
BWD_LAYERNORM_SM_MARGIN = Setting(
    "communication", "NVTE_BWD_LAYERNORM_SM_MARGIN", NATURAL, 0, "The same for a norm's backward."
)
INF_LAYERNORM_SM_MARGIN = Setting(
    "communication", "NVTE_INF_LAYERNORM_SM_MARGIN", NATURAL, 0, "The same for its forward under `inference_mode`."
)
AUTOTUNE = Setting(
    "communication",
    "DISTFP8_AUTOTUNE",
    BOOLEAN,
    True,
    "Time the overlap methods; 0 uses a fixed rule.",
    collective=True,
)
CACHE_DIR = Setting[str | None](
    "communication", "DISTFP8_CACHE_DIR", TEXT, None, "Where timed choices are kept; unset, `~/.cache/distfp8`."
)
DEBUG = Setting(
    "debugging",
    "NVTE_DEBUG",
    BOOLEAN,
    False,
    "Log each layer's kernels, transport and overlap method to stderr, once. It is read on import.",
)
DEBUG_LEVEL = Setting(
    "debugging",
    "NVTE_DEBUG_LEVEL",
    one_of("0", "1", "2"),
    "1",
    "Under `NVTE_DEBUG`, 0 logs nothing, 1 the choices, and 2 also why the others lost. It is read on import.",
)
PRINT_RANK = Setting("debugging", "NVTE_PRINT_RANK", _ONE_OR_ALL, 0, "The rank that logs.")
PRINT_LAYER_NUMBER = Setting(
    "debugging",
    "NVTE_PRINT_LAYER_NUMBER",
    _ONE_OR_ALL,
    1,
    "The `layer_number` that logs. Layers without one, and compiled ones, always do.",
)
NVTX_ENABLED = Setting(
    "debugging",
    "NVTE_NVTX_ENABLED",
    BOOLEAN,
    False,
    "Put a range around each layer and operation, for Nsight and `torch.profiler`. It is read on import.",
)


def deterministic() -> bool:
    """Whether reruns must have the same bits, by our variable or by torch's flag."""
    return not ALLOW_NONDETERMINISTIC() or plan.guarded(torch.are_deterministic_algorithms_enabled)


@functools.cache
def notice(message: str) -> None:
    """Tell the user something, once per process."""
    logger.warning("distfp8: %s", message)


def notice_fixed_attention_scaling() -> None:
    """For the variables that tune Transformer Engine's FP8 attention, where ours has no choice to make."""
    for setting in (DPA_FORMAT, DPA_AMAX_ALGO, DPA_AMAX_HISTLEN, DPA_REDUCE_AMAX):
        if setting() != setting.default:
            notice(
                f"{setting.name} has no effect here. FP8 attention always scales from its tensors' current ranges, "
                "pooled over the context-parallel ranks, in fixed formats."
            )


def notice_unknown_variables() -> None:
    for name in sorted(os.environ):
        if name.startswith(("NVTE_", "DISTFP8_", "USERBUFFERS_")) and name not in REGISTRY:
            notice(f"{name} is set, but has no effect here.")
