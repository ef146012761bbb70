"""distfp8's environment variables, and its notices."""

import functools
import logging
import os

from userbuffers.settings import BOOLEAN, BOOLEAN_OR_AUTO, NATURAL, REGISTRY, TEXT, Setting

logger = logging.getLogger("distfp8")

FUSED_ATTN = Setting("attention", "NVTE_FUSED_ATTN", BOOLEAN, True, "Allow cuDNN's attention.")
FLASH_ATTN = Setting("attention", "NVTE_FLASH_ATTN", BOOLEAN, True, "Allow FlashAttention.")
UNFUSED_ATTN = Setting("attention", "NVTE_UNFUSED_ATTN", BOOLEAN, True, "Allow plain PyTorch attention.")
ALLOW_NONDETERMINISTIC = Setting(
    "attention", "NVTE_ALLOW_NONDETERMINISTIC_ALGO", BOOLEAN, True, "0 gives bit-identical reruns.", collective=True
)
UNFUSED_FP8_UPDATE = Setting(
    "scaling", "NVTE_UNFUSED_FP8_UPDATE", BOOLEAN, False, "Update delayed scales in PyTorch; the results are the same."
)
BATCH_MHA_P2P_COMM = Setting[bool | None](
    "communication",
    "NVTE_BATCH_MHA_P2P_COMM",
    BOOLEAN_OR_AUTO,
    None,
    "Exchange attention's tensors with `batch_isend_irecv`. Unset, a ring does so only between 2 ranks before "
    "Blackwell, and the other modes always.",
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
EXT_MARGIN_SM = Setting("communication", "NVTE_EXT_MARGIN_SM", NATURAL, 0, "SMs that our GEMM leaves free for NCCL.")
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


@functools.cache
def notice(message: str) -> None:
    """Tell the user something, once per process."""
    logger.warning("distfp8: %s", message)


def notice_unknown_variables() -> None:
    for name in sorted(os.environ):
        if name.startswith(("NVTE_", "DISTFP8_", "USERBUFFERS_")) and name not in REGISTRY:
            notice(f"{name} is set, but has no effect here.")
