"""Peer memory: buffers that other ranks write directly, and the flags that make that safe. See docs/architecture.md."""
