"""What FP8 does to a pretrained causal language model on some text, block by block."""

import contextlib
import math
import pydoc_data.topics
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from distfp8.doctor.tables import Row, Table
from distfp8.huggingface.preparation import layers_of, log_probs, prepare, prepared_of
from distfp8.module.converted import Converted
from distfp8.module.roles import is_linear
from distfp8.quantization.stack import autocast
from distfp8.recipe import Recipe

_BAR = 30  # characters of the largest error


class BlockErrors(NamedTuple):
    """Both are relative to BF16's norm, for each token, and then the mean."""

    name: str
    fused: bool
    linears: tuple[int, int]  # in FP8, and in all
    own: float  # of what it adds to the residual stream, from BF16's input
    so_far: float  # of its output, with every earlier block in FP8 too


class Findings(NamedTuple):
    title: str
    blocks: list[BlockErrors]
    losses: tuple[Tensor, Tensor]  # each token's, in BF16 and in FP8

    def table(self) -> Table:
        most, rows = max([each.own for each in self.blocks], default=0) or 1, list[Row]()
        for name, fused, (converted, linears), own, so_far in self.blocks:
            bar = "#" * round(_BAR * own / most) if math.isfinite(own / most) else ""
            rows.append(
                (name, "yes" if fused else "no", f"{converted} of {linears}", f"{own:.3f}", f"{so_far:.3f}", bar)
            )
        return Table(self.title, ("block", "fused", "linears in FP8", "own error", "error so far", ""), rows)

    def __str__(self) -> str:
        (exact, ours), change = self.losses, self.losses[1] - self.losses[0]
        spread = change.std() / math.sqrt(len(change))
        return (
            f"{self.table()}\n\nLoss: {exact.mean():.4f} in BF16 and {ours.mean():.4f} in FP8, a change of "
            f"{change.mean():+.4f} with a standard error of {spread:.4f}. Perplexity: {change.mean().expm1():+.2%}."
        )

    def plot(self, path: Path) -> None:
        from matplotlib.figure import Figure

        axes = (figure := Figure(figsize=(8, 4), layout="constrained")).subplots()
        axes.bar(range(len(self.blocks)), [each.own for each in self.blocks], label="own error")
        axes.plot([each.so_far for each in self.blocks], "o-", color="black", label="error so far")
        axes.set(xlabel="block", ylabel="relative to BF16")
        axes.set_title(self.title, fontsize="small")
        axes.legend()
        figure.savefig(path)


def _error(got: Tensor, want: Tensor, base: Tensor | float = 0) -> float:
    """By token, since the first one's activations are often so large that they would hide the rest."""
    sizes = (want.float() - base).norm(dim=-1).clamp(min=torch.finfo().tiny)
    return float(((got.float() - want.float()).norm(dim=-1) / sizes).mean())


def _hidden(output: Any) -> Tensor:
    return output if isinstance(output, Tensor) else output[0]


@contextlib.contextmanager
def _watching(layers: list[nn.Module], hook: Any) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for layer in layers:
            stack.enter_context(layer.register_forward_hook(hook, with_kwargs=True))
        yield


def _load(source: str, text: Path | None, count: int) -> tuple[Any, Tensor]:
    import transformers

    try:
        words = (
            "\n".join(dict.fromkeys(pydoc_data.topics.topics.values())) if text is None else text.read_text("utf-8-sig")
        )
    except UnicodeDecodeError as error:
        raise ValueError(f"{text} is not in UTF-8 ({error}). Save it so.") from None
    tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    tokens = tokenizer(words[: 100 * count], return_tensors="pt", verbose=False).input_ids[:, :count]
    if tokens.shape[1] < 3:
        raise ValueError(f"The text gives {tokens.shape[1]} tokens, and the check needs 3 or more.")
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(
        source, dtype=torch.bfloat16, trust_remote_code=False
    )
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    return model, tokens[:, :limit].to(model.device)


@torch.no_grad()
def check(source: str, recipe: Recipe, fp8_head: bool, text: Path | None, count: int) -> Findings:
    model, tokens = _load(source, text, count)
    layers, prepared = layers_of(model), prepared_of(prepare(model, None, recipe, fp8_head))
    exact: dict[nn.Module, Tensor] = {}
    own, so_far = dict[nn.Module, float](), dict[nn.Module, float]()

    def in_bf16(layer: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        exact[layer], x = _hidden(output), args[0] if args else kwargs["hidden_states"]
        with autocast(recipe=recipe):
            own[layer] = _error(_hidden(layer.forward(*args, **kwargs)), exact[layer], x)

    def in_fp8(layer: nn.Module, _args: Any, _kwargs: Any, output: Any) -> None:
        so_far[layer] = _error(_hidden(output), exact.pop(layer))

    with _watching(layers, in_bf16), autocast(enabled=False):
        before = -log_probs(model, tokens)[0, 1:].double()
    with _watching(layers, in_fp8):
        after = -log_probs(model, tokens)[0, 1:].double()
    fused, blocks = {each.module for each in prepared.blocks if each.can_fuse()} if prepared else set(), []
    for name, layer in model.named_modules():
        if layer in own:  # which text does not reach a vision tower's
            linears = list(filter(is_linear, layer.modules()))
            converted = sum(isinstance(each, Converted) for each in linears)
            blocks.append(BlockErrors(name, layer in fused, (converted, len(linears)), own[layer], so_far[layer]))
    where = torch.cuda.get_device_name() if tokens.is_cuda else "emulated on the CPU"
    about = f"{type(recipe).__name__}, with the head in {'FP8' if fp8_head else 'BF16'}"
    return Findings(f"{source}: {tokens.shape[1]} tokens, {about}, {where}", blocks, (before, after))
