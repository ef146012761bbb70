"""One model on distfp8, on plain PyTorch and on the peers, with equal weights and checked results."""

import argparse
import copy
import importlib
import sys
import traceback
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import timing
import torch
from torch import Tensor, nn


class Contender(NamedTuple):
    name: str
    library: str | None = None  # the module that it needs; None is plain PyTorch
    recipes: str | None = None  # for a library with Transformer Engine's API, the module of its recipes
    recipe: str = ""
    compiled: bool = False
    fp8_attention: bool = False


BASELINE = Contender("BF16")
OURS = ("distfp8", "distfp8.recipe")
TE = ("transformer_engine.pytorch", "transformer_engine.common.recipe")
RECIPES = {"delayed": "DelayedScaling", "current": "Float8CurrentScaling", "block": "Float8BlockScaling"}
CONTENDERS = [
    BASELINE,
    *(Contender(f"distfp8 {name}", *OURS, recipe) for name, recipe in RECIPES.items()),
    *(Contender(f"TE {name}", *TE, recipe) for name, recipe in RECIPES.items()),
    Contender("torchao compiled", "torchao.float8", compiled=True),
]
# On Hopper, Transformer Engine has FP8 attention under delayed scaling alone.
WITH_FP8_ATTENTION = [
    Contender("distfp8 delayed + FP8 attention", *OURS, RECIPES["delayed"], fp8_attention=True),
    Contender("distfp8 current + FP8 attention", *OURS, RECIPES["current"], fp8_attention=True),
    Contender("TE delayed + FP8 attention", *TE, RECIPES["delayed"], fp8_attention=True),
]


@dataclass
class Problem:
    plain: nn.Module  # in plain PyTorch; its weights go to every contender
    build: Callable[[ModuleType], nn.Module]  # the same from Transformer Engine's API
    x: Tensor
    grad: Tensor
    limit: float  # on the relative error of the output and of each gradient, against the baseline
    names: dict[str, str] = field(default_factory=dict)  # of parameters, where `build` has others than `plain`
    arguments: dict[str, Any] = field(default_factory=dict)
    plain_context: Callable[[], AbstractContextManager[Any]] = nullcontext  # around the forward of `plain`


class Run:
    """Calling it runs one forward and one backward."""

    def __init__(self, contender: Contender, problem: Problem) -> None:
        self.problem, self.x, self.error = problem, problem.x.detach().requires_grad_(), 0.0
        self.context = problem.plain_context
        weights = dict(problem.plain.named_parameters())
        if contender.library and contender.recipes:
            library = importlib.import_module(contender.library)
            options = {"fp8_dpa": True} if contender.fp8_attention else {}
            recipe = getattr(importlib.import_module(contender.recipes), contender.recipe)(**options)
            self.context = partial(library.autocast, enabled=True, recipe=recipe)
            model = problem.build(library)
            self.parameters = [model.get_parameter(problem.names.get(name, name)) for name in weights]
            with torch.no_grad():
                for parameter, weight in zip(self.parameters, weights.values()):
                    parameter.copy_(weight)
        else:
            model = copy.deepcopy(problem.plain)
            if contender.library:
                float8 = importlib.import_module(contender.library)
                float8.convert_to_float8_training(model, config=float8.Float8LinearConfig(emulate=not self.x.is_cuda))
            self.parameters = [model.get_parameter(name) for name in weights]
        self.model = torch.compile(model, dynamic=False) if contender.compiled else model

    def forward(self) -> Tensor:
        with self.context():
            return self.model(self.x, **self.problem.arguments)

    def clear(self) -> None:
        for tensor in (self.x, *self.parameters):
            tensor.grad = None

    def __call__(self) -> None:
        self.forward().backward(self.problem.grad)
        self.clear()

    def results(self) -> list[Any]:
        for _ in range(3):  # delayed scales settle
            self()
        y = self.forward()
        y.backward(self.problem.grad)
        results = [y.detach(), *(tensor.grad for tensor in (self.x, *self.parameters))]
        self.clear()
        return results

    def compare(self, expected: list[Tensor]) -> list[float]:
        pairs = zip(self.results(), expected)
        errors = torch.stack([(got.float() - want.float()).norm() / want.float().norm() for got, want in pairs])
        self.error = errors.max().item()
        return errors.tolist()

    @property
    def right(self) -> bool:
        return self.error <= self.problem.limit


class Field:
    """The contenders that import here. One that fails is reported, and the others go on."""

    def __init__(self, args: argparse.Namespace, contenders: list[Contender]) -> None:
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        if self.device == "cpu" and not args.smoke:
            sys.exit("This benchmark needs a GPU. --smoke runs a tiny version on the CPU.")
        self.smoke, self.rounds, self.ours_failed = args.smoke, args.rounds, False
        self.notes: list[str] = []
        wanted = [each for each in _named(contenders, args.only) if not (each.compiled and args.no_compile)]
        self.contenders = [each for each in wanted if self.imports(each)]
        if any(contender.compiled for contender in self.contenders):
            torch._dynamo.config.recompile_limit = 64  # past the limit, a new shape would silently run eagerly
        torch.manual_seed(0)

    def imports(self, contender: Contender) -> bool:
        try:
            importlib.import_module(contender.library or "torch")
        except Exception as error:
            self.note(contender, "does not import", error)
            return False
        return True

    def note(self, contender: Contender, what: str, error: Exception) -> None:
        self.notes.append(f"{contender.name} {what}: {type(error).__name__}: {' '.join(str(error).split())[:300]}")
        print(self.notes[-1], file=sys.stderr, flush=True)
        self.ours_failed |= contender.library == "distfp8"

    def prepare(self, problem: Problem, label: str, compiled: bool = True) -> dict[str, Run]:
        """Those that run, warmed up. One that strays from the baseline's results is reported, and still timed."""
        runs = {BASELINE.name: Run(BASELINE, problem)}
        expected = runs[BASELINE.name].results()
        for contender in self.contenders:
            if contender is BASELINE or (contender.compiled and not compiled):
                continue
            try:
                run = Run(contender, problem)
                errors, runs[contender.name] = run.compare(expected), run
                if not run.right:
                    shown = ", ".join(f"{error:.3f}" for error in errors)
                    beyond = ArithmeticError(f"the output and gradients are off by {shown}, above {problem.limit}")
                    self.note(contender, f"is wrong on {label}", beyond)
            except Exception as error:
                traceback.print_exc(limit=-4)
                self.note(contender, f"failed on {label}", error)
        return runs

    def time(
        self, runs: Mapping[str, timing.Step], clock: timing.Clock, calls: int, rounds: int = 5
    ) -> dict[str, float]:
        clock = clock if self.device == "cuda" else timing.host_clock
        rounds = 2 if self.smoke else rounds
        return timing.median_times(dict(runs), clock, 1 if self.smoke else calls, self.rounds or rounds)

    def random(self, *shape: int) -> Tensor:
        return torch.randn(shape, device=self.device, dtype=torch.bfloat16)

    def linear(self, k: int, n: int) -> nn.Linear:
        """It keeps the variance of its input."""
        linear = nn.Linear(k, n, bias=False, device=self.device, dtype=torch.bfloat16)
        nn.init.normal_(linear.weight, std=k**-0.5)
        return linear

    def finish(self) -> None:
        print("", timing.describe_machine(self.device), *self.notes, sep="\n")
        sys.exit(int(self.ours_failed))


def _named(contenders: list[Contender], names: list[str] | None) -> list[Contender]:
    """The baseline always runs, since the others are checked against it."""
    words = {each: {each.name.lower(), *each.name.lower().split()} for each in contenders}
    for name in names or ():
        if not any(name.lower() in each for each in words.values()):
            sys.exit(f"--only {name!r} is no name, or word of one, among: {', '.join(c.name for c in contenders)}.")
    return [each for each in contenders if each is BASELINE or not names or words[each] & set(map(str.lower, names))]


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not an integer above 0")
    return int(text)


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--only", nargs="+", metavar="NAME", help="contenders, by name or by one word, such as TE")
    parser.add_argument("--rounds", type=_positive, help="turns that each contender takes; the median counts")
    parser.add_argument("--no-compile", action="store_true", help="skip the peers that need torch.compile")
    parser.add_argument("--smoke", action="store_true", help="tiny sizes, on the CPU if there is no GPU")
    return parser
