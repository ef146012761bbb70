"""One model on distfp8, on plain PyTorch and on the peers, with equal weights and checked results."""

import argparse
import copy
import importlib
import sys
import traceback
from collections.abc import Callable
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


BASELINE = Contender("BF16")
TE = ("transformer_engine.pytorch", "transformer_engine.common.recipe")
CONTENDERS = [
    BASELINE,
    Contender("distfp8 delayed", "distfp8", "distfp8.recipe", "DelayedScaling"),
    Contender("distfp8 current", "distfp8", "distfp8.recipe", "Float8CurrentScaling"),
    Contender("TE delayed", *TE, "DelayedScaling"),
    Contender("TE current", *TE, "Float8CurrentScaling"),
    Contender("torchao compiled", "torchao.float8", compiled=True),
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
            recipe = getattr(importlib.import_module(contender.recipes), contender.recipe)()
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

    def check(self, expected: list[Tensor]) -> None:
        pairs = zip(self.results(), expected)
        errors = [((got.float() - want.float()).norm() / want.float().norm()).item() for got, want in pairs]
        if not all(error <= self.problem.limit for error in errors):
            shown = ", ".join(f"{error:.3f}" for error in errors)
            raise ArithmeticError(f"the errors of the output and gradients are {shown}, above {self.problem.limit}")
        self.error = max(errors)


class Field:
    """The contenders that import here. One that fails is reported, and the others go on."""

    def __init__(self, args: argparse.Namespace, contenders: list[Contender]) -> None:
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        if self.device == "cpu" and not args.smoke:
            sys.exit("This benchmark needs a GPU. --smoke runs a tiny version on the CPU.")
        self.smoke, self.ours_failed = args.smoke, False
        self.notes: list[str] = []
        self.contenders = [c for c in contenders if not (c.compiled and args.no_compile) and self.imports(c)]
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
        self.ours_failed |= contender.library == "distfp8"

    def prepare(self, problem: Problem, label: str, compiled: bool = True) -> dict[str, Run]:
        """Those that give the baseline's results, warmed up."""
        runs = {BASELINE.name: Run(BASELINE, problem)}
        expected = runs[BASELINE.name].results()
        for contender in self.contenders:
            if contender is BASELINE or (contender.compiled and not compiled):
                continue
            try:
                run = Run(contender, problem)
                run.check(expected)
                runs[contender.name] = run
            except Exception as error:
                traceback.print_exc(limit=-4)
                self.note(contender, f"failed on {label}", error)
        return runs

    def time(self, runs: dict[str, Run], clock: timing.Clock, calls: int) -> dict[str, float]:
        clock = clock if self.device == "cuda" else timing.host_clock
        return timing.median_times(dict(runs), clock, 1 if self.smoke else calls, rounds=2 if self.smoke else 5)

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


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--no-compile", action="store_true", help="skip the peers that need torch.compile")
    parser.add_argument("--smoke", action="store_true", help="tiny sizes, on the CPU if there is no GPU")
    return parser
