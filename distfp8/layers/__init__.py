"""Modules with Transformer Engine's names, arguments and weight layouts."""
