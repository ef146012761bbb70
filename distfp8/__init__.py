"""FP8 transformer training across GPUs."""
