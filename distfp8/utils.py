"""Where Transformer Engine's scripts look for facts about the GPU."""

from distfp8.quantization.queries import get_cudnn_version, get_device_compute_capability, is_bf16_available

__all__ = ["get_cudnn_version", "get_device_compute_capability", "is_bf16_available"]
