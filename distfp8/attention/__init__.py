"""Where Transformer Engine's scripts look for attention."""

from distfp8.attention import rope
from distfp8.attention.dot_product import DotProductAttention
from distfp8.attention.multihead import MultiheadAttention
from distfp8.attention.rope import RotaryPositionEmbedding, apply_rotary_pos_emb

__all__ = ["DotProductAttention", "MultiheadAttention", "RotaryPositionEmbedding", "apply_rotary_pos_emb", "rope"]
