"""On the import path, this folder is the package `transformer_engine`, with the metadata that frameworks look for."""
