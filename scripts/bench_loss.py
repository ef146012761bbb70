"""Times parallel_cross_entropy on one rank, forward plus backward, beside PyTorch and Transformer Engine."""

import importlib
from collections.abc import Callable
from functools import partial

import timing
import torch
import torch.nn.functional as F
from contenders import BASELINE, OURS, TE, Contender, Field, argument_parser
from torch import Tensor

# Llama 3's vocabulary, one rank's share of it at TP=8, and GPT-2's, whose rows are not aligned.
TOKENS, WORDS = 8192, [128256, 16032, 50257]
CONTENDERS = [BASELINE, Contender("compiled", compiled=True), Contender("distfp8", OURS[0]), Contender("TE", TE[0])]

Loss = Callable[[Tensor, Tensor], Tensor]


def plain(logits: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(logits[0].float(), target[0])


def losses(field: Field) -> dict[str, Loss]:
    found: dict[str, Loss] = {}
    for each in field.contenders:
        if each.library:
            loss = partial(importlib.import_module(each.library).parallel_cross_entropy, reduce_loss=True)
            found |= {each.name: loss, f"{each.name}, overwriting": partial(loss, overwrite_input=True)}
        elif each.compiled:
            found["PyTorch, compiled"] = torch.compile(plain, dynamic=False)
        else:
            found["PyTorch"] = plain
    return found


def gradient(loss: Loss, logits: Tensor, target: Tensor) -> Tensor:
    """Of a copy, which the loss may overwrite."""
    copy = logits.clone().requires_grad_()
    return torch.autograd.grad(loss(copy, target), copy)[0]


def peak_mib(step: timing.Step) -> float:
    if not torch.cuda.is_available():
        return torch.nan
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def measure(field: Field, contenders: dict[str, Loss], tokens: int, words: int) -> list[list[str]]:
    """Each contender's time and peak, without those of the copy."""
    logits, target = field.random(1, tokens, words), torch.randint(words, (1, tokens), device=field.device)
    steps = {name: partial(gradient, loss, logits, target) for name, loss in contenders.items()}
    want = steps["PyTorch"]()
    for name, step in steps.items():
        assert (error := (step() - want).norm() / want.norm()) < 0.01, f"{name} is off by {error:.3f}"
    times, copy_mib = field.time(steps | {"copy": logits.clone}, timing.gpu_clock, calls=5), logits.nbytes / 2**20
    return [[f"{times[name] - times['copy']:.2f}", f"{peak_mib(step) - copy_mib:.0f}"] for name, step in steps.items()]


def main() -> None:
    field = Field(argument_parser(__doc__).parse_args(), CONTENDERS)
    tokens, sizes = (16, [97]) if field.smoke else (TOKENS, WORDS)
    contenders = losses(field)
    columns = [measure(field, contenders, tokens, words) for words in sizes]
    header = [title for words in sizes for title in (f"{words} words, ms", "MiB")]
    rows = [[name, *(cell for pair in pairs for cell in pair)] for name, *pairs in zip(contenders, *columns)]
    timing.print_table(
        f"The loss of {tokens} tokens in BF16: GPU time, and peak beyond the logits", ["", *header], rows
    )
    field.finish()


if __name__ == "__main__":
    main()
