"""Checkpoints in torch.distributed.checkpoint's format, which load under any layout."""
