"""Hugging Face models: attention, masks, batches, adapters and export."""
