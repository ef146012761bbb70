"""A model, the GPUs that it is to train on, and the ways to lay it out over them."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts")
_GATED = ("llama", "mistral", "qwen2", "qwen3", "phi3", "gemma", "gemma2", "gemma3_text", "olmo", "cohere", "cohere2")


def _may_be_gated(config: dict[str, Any]) -> bool:
    """A model of another type must show Llama's norm and activation. Bare sizes pass, unless they say otherwise."""
    has_rms_norm, activation = "rms_norm_eps" in config, str(config.get("hidden_act"))
    if config.get("model_type") is None:
        return has_rms_norm or not activation.startswith(("gelu", "relu"))
    return config["model_type"] in _GATED or (has_rms_norm and activation in ("silu", "swish"))


class Model(NamedTuple):
    """A decoder with a gated MLP, as Llama is."""

    layers: int
    hidden: int
    ffn: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    tied: bool

    @staticmethod
    def read(path: Path) -> "Model":
        """From a Hugging Face config.json, or the folder that holds one."""
        path = path / "config.json" if path.is_dir() else path
        try:
            whole = json.loads(path.read_bytes())
        except OSError as error:
            raise ValueError(
                f"{path} cannot be read: {error.strerror}. Give a config.json on this machine, or its folder. "
                "For a model on the Hub, fetch that first: hf download NAME config.json"
            ) from None
        except ValueError as error:
            raise ValueError(f"{path} is not JSON: {error}") from None
        config = (whole.get("text_config") or whole) if isinstance(whole, dict) else None
        if not isinstance(config, dict):
            raise ValueError(f"{path} must hold a JSON object, as a model's config.json does.")
        if any(config.get(key) for key in _EXPERTS):
            raise ValueError(f"{path} is of a mixture of experts. Only dense models are modelled.")
        if not _may_be_gated(config):
            raise ValueError(
                f"{path}, with model_type={config.get('model_type')!r}, seems to be of a model without a gated MLP. "
                'Only decoders with one are modelled. If it is built like Llama, give it "model_type": "llama".'
            )

        def size(key: str, default: int | None = None) -> int:
            value: Any = default if config.get(key) is None else config[key]
            if type(value) is not int or value < 1:
                raise ValueError(f"{path} needs {key}, as an integer above 0, but has {config.get(key)!r}.")
            return value

        hidden, heads = size("hidden_size"), size("num_attention_heads")
        if config.get("head_dim") is None and hidden % heads:
            raise ValueError(
                f"{path} has no head_dim, and its {heads} heads do not divide its hidden_size of {hidden}."
            )
        attention = heads, size("num_key_value_heads", heads), size("head_dim", hidden // heads)
        if heads % attention[1]:
            raise ValueError(f"{path} has {heads} heads, which its {attention[1]} key and value heads do not divide.")
        tied = bool(config.get("tie_word_embeddings", whole.get("tie_word_embeddings")))
        return Model(size("num_hidden_layers"), hidden, size("intermediate_size"), *attention, size("vocab_size"), tied)

    def widths(self, tp: int) -> tuple[int, int, int, int]:
        """Of one rank's QKV, attention output, FC1 and FC2. Each weight is `hidden` in its other dimension."""
        queries, keys = self.heads * self.head_dim // tp, self.kv_heads * self.head_dim // tp
        return queries + 2 * keys, queries, 2 * self.ffn // tp, self.ffn // tp

    def layer_parameters(self, tp: int = 1) -> int:
        return self.hidden * sum(self.widths(tp))

    def head_parameters(self, tp: int = 1) -> int:
        return self.hidden * self.vocabulary // tp

    def parameters(self, tp: int = 1) -> int:
        return self.layers * self.layer_parameters(tp) + (1 if self.tied else 2) * self.head_parameters(tp)


class Gpu(NamedTuple):
    memory: float  # bytes
    bandwidth: float  # bytes a second, as our casts and norms reach it


GPUS = {"h100": Gpu(79.6 * 2**30, 2.7e12), "h200": Gpu(140.4 * 2**30, 3.7e12)}


class Cluster(NamedTuple):
    gpu: Gpu
    size: int
    node: int  # GPUs of each
    inside: float  # bytes a second that each GPU can send, within its node
    between: float


class Layout(NamedTuple):
    dp: int
    cp: int
    tp: int
    sharded: bool  # by FSDP2, over the dp and cp ranks
    recomputes: bool  # each layer
    sequence: int
    microbatch: int  # sequences
    microbatches: int  # of each step

    @property
    def tokens(self) -> int:
        """Of one microbatch, in a tensor-parallel group."""
        return self.microbatch * -(-self.sequence // self.cp)

    @property
    def replicas(self) -> int:
        return self.dp * self.cp


def _divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if number % each == 0]


def layouts(model: Model, cluster: Cluster, sequence: int, batch: int) -> Iterator[Layout]:
    """All those that take `batch` sequences in a step. A tensor-parallel group stays within a node."""
    for tp in _divisors(cluster.size):
        if min(cluster.node, cluster.size) % tp or model.heads % tp or model.kv_heads % tp or model.ffn % tp:
            continue
        for cp in _divisors(cluster.size // tp):
            if batch % (dp := cluster.size // tp // cp) or (cp > 1 and sequence < 2 * cp * tp):
                continue
            for sharded, recomputes, microbatch in itertools.product(
                {False, dp * cp > 1}, (False, True), _divisors(batch // dp)
            ):
                yield Layout(dp, cp, tp, sharded, recomputes, sequence, microbatch, batch // dp // microbatch)
