"""Where Transformer Engine's scripts look for rotary embeddings."""

from distfp8.layers.rope import RotaryPositionEmbedding, apply_rotary_pos_emb

__all__ = ["RotaryPositionEmbedding", "apply_rotary_pos_emb"]
