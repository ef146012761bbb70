"""The attention primitive: query segments against key segments under a window, giving output and log-sum-exp.

Tensors are [batch, tokens, heads, head_dim] with any strides. Log-sum-exps are [batch, heads, tokens].
"""
