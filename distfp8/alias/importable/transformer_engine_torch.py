import transformer_engine  # noqa: F401  # which replaces this module
