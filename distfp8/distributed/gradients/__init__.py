"""From each rank's gradients to the model's. `tensor_parallel/ledger.py` holds what has been done to each so far."""

from distfp8.distributed.gradients import guard
from distfp8.distributed.gradients.clip import clip_grad_norm_
from distfp8.distributed.gradients.sync import sync_gradients

__all__ = ["clip_grad_norm_", "sync_gradients"]

guard.install()
