"""From each rank's gradients to the model's. `tensor_parallel/ledger.py` holds what has been done to each so far."""
