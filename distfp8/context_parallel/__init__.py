"""Attention over sequences that are split among ranks. Its public part is Transformer Engine's batch helpers."""

from distfp8.context_parallel.padded import (
    generate_positional_ids_for_cp,
    get_batch_on_this_cp_rank,
    pad_thd_sequences_for_cp,
)

__all__ = ["generate_positional_ids_for_cp", "get_batch_on_this_cp_rank", "pad_thd_sequences_for_cp"]
