"""Reads a folder into vLLM's own layers, as its engine does before it repacks them for a kernel, and sums them up."""

import json
import sys
from collections import Counter
from pathlib import Path

import torch


def sums(state):
    """The sum of the values' squares for each dtype, which neither fusing nor padding changes."""
    found = Counter()
    for key, tensor in state.items():
        if not key.endswith("_scale"):
            found[str(tensor.dtype)] += float((tensor.double() * state.get(f"{key}_scale", 1)).square().sum())
    return dict(found)


def parameters(folder):
    from vllm.config import set_current_vllm_config
    from vllm.distributed import init_distributed_environment, initialize_model_parallel
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.model_loader import get_model_loader
    from vllm.model_executor.model_loader.utils import initialize_model

    config = EngineArgs(str(folder), enforce_eager=True, skip_tokenizer_init=True).create_engine_config()
    torch.set_default_dtype(config.model_config.dtype)
    with set_current_vllm_config(config):
        init_distributed_environment(1, 0, (folder / "store").as_uri(), 0, "gloo")
        initialize_model_parallel()
        model = initialize_model(config)
        get_model_loader(config.load_config).load_weights(model, config.model_config)
    return {key: each.data for key, each in model.named_parameters()}


if __name__ == "__main__":
    folder = Path(sys.argv[1]).resolve()
    (folder / "sums.json").write_text(json.dumps(sums(parameters(folder))))
