"""Times attention, forward plus backward in wall time, in BF16 and with `fp8_dpa`, beside Transformer Engine."""

import importlib
import random
import statistics
from typing import Any

import timing
import torch
from attention_cases import MODELS, SCORES, Case, random_case
from contenders import OURS, TE, Contender, Field, argument_parser
from emulation import relative_error
from torch import Tensor

BF16, FP8, THEIR_BF16, THEIR_FP8 = "distfp8 BF16", "distfp8 FP8", "TE BF16", "TE FP8"
CONTENDERS = [
    Contender(name, *library, fp8_attention=name.endswith("FP8"))
    for name, library in zip((BF16, FP8, THEIR_BF16, THEIR_FP8), (OURS, OURS, TE, TE))
]
RATIOS = {"BF16 over TE's": (BF16, THEIR_BF16), "FP8 over TE's BF16": (FP8, THEIR_BF16)}
RATIOS |= {"FP8 over our BF16": (FP8, BF16), "FP8 over TE's": (FP8, THEIR_FP8)}
LIMITS = {BF16: 0.0, THEIR_BF16: 0.01, FP8: 0.112}  # on the error of the output and the gradients, against our BF16


class Run:
    """Calling it gives the output and the gradients."""

    def __init__(self, contender: Contender, case: Case, tensors: list[Tensor], options: Any) -> None:
        self.te, self.fp8 = importlib.import_module(str(contender.library)), contender.fp8_attention
        self.recipe = importlib.import_module(str(contender.recipes)).DelayedScaling(fp8_dpa=self.fp8)
        # Ours runs inside an autocast either way, as in a model. TE is spared it.
        self.casts = self.fp8 or contender.name == BF16
        self.layer, self.arguments = self.te.DotProductAttention(**options[0]).to(tensors[0].device), options[1]
        self.inputs, self.grad = [tensor.detach().requires_grad_() for tensor in tensors[:3]], tensors[3]
        self.trained = [x for x in self.arguments.values() if getattr(x, "requires_grad", False)]

    def __call__(self) -> list[Tensor]:
        with self.te.autocast(enabled=self.casts, recipe=self.recipe):
            out = self.layer(*self.inputs, **self.arguments)
        return [
            out.detach(),
            *torch.autograd.grad(out, [*self.inputs, *self.trained, *self.layer.parameters()], self.grad),
        ]


def runs_on(contender: Contender, case: Case) -> bool:
    """On Hopper, TE trains in FP8 on dense heads of 128 alone."""
    return contender.name != THEIR_FP8 or (
        case.channels == (128, 128) and not (case.lengths or case.window or case.extra)
    )


def measure(field: Field, case: Case) -> dict[str, float]:
    """Prints a row, and gives its ratios."""
    title, case = str(case), case.shrunk() if field.smoke else case
    tensors, options = case.tensors(field.device), case.options(field.device)
    runs, want, errors = dict[str, Run](), list[Tensor](), dict[str, float]()
    for contender in [each for each in field.contenders if runs_on(each, case)]:
        try:
            got = (run := Run(contender, case, tensors, options))()
        except Exception as error:
            field.note(contender, f"failed on {title}", error)
            continue
        runs[contender.name], want = run, want or got
        errors[contender.name] = max(map(relative_error, got[:4], want))
        if case.extra != "dropout" and not errors[contender.name] <= LIMITS.get(contender.name, torch.inf):
            field.note(contender, f"is wrong on {title}", ArithmeticError(f"off by {errors[contender.name]:.3f}"))
    once = field.time({"": next(iter(runs.values()))}, timing.wall_clock, 1, 1)[""]
    # Short calls are bound by the host, whose noise takes more turns to even out.
    times = field.time(runs, timing.wall_clock, min(10, max(1, round(10 / once))), 5 if once > 2 else 13)
    ratios = {name: times[peer] / times[ours] for name, (ours, peer) in RATIOS.items() if {ours, peer} <= set(times)}
    figures = [times.get(each.name) for each in CONTENDERS] + list(map(ratios.get, RATIOS))
    timing.print_row([title, *("" if each is None else f"{each:.2f}" for each in figures)])
    return ratios


def table(field: Field, title: str, cases: list[Case]) -> dict[str, dict[str, float]]:
    timing.print_table(
        title, ["", *(f"{each.name}, ms" for each in CONTENDERS), *(f"speed: {name}" for name in RATIOS)], []
    )
    return {str(case): measure(field, case) for case in cases}


def print_worst(found: dict[str, dict[str, float]], name: str) -> None:
    if ratios := sorted((each[name], title) for title, each in found.items() if name in each):
        mean = statistics.geometric_mean(ratio for ratio, _ in ratios)
        rows = [[title, f"{ratio:.2f}"] for ratio, title in ratios[:5]]
        timing.print_table(f"{name}: the worst five. The geometric mean is {mean:.2f}", ["", "speed"], rows)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--tables", nargs="+", choices=("models", "scores", "sweep"), default=["models", "scores"])
    parser.add_argument("--seed", type=int, default=0, help="of the sweep's 40 random shapes")
    args = parser.parse_args()
    field, draw = Field(args, CONTENDERS), random.Random(args.seed)
    if "models" in args.tables:
        table(field, "32 query and 8 KV heads of 128, causal, unless a row says otherwise", MODELS)
    if "scores" in args.tables:
        table(field, "Other logits", SCORES)
    if "sweep" in args.tables:
        found = table(field, "Random shapes", [random_case(draw) for _ in range(4 if args.smoke else 40)])
        print_worst(found, "BF16 over TE's")
        print_worst(found, "FP8 over our BF16")
    field.finish()


if __name__ == "__main__":
    main()
