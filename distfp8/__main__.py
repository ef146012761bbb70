"""python -m distfp8 doctor, plan, check and run"""

import argparse
import contextlib
import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from distfp8 import alias, doctor, planner
from distfp8.doctor import accuracy
from distfp8.doctor.tables import Table
from distfp8.planner.job import GPUS, Cluster, Model
from distfp8.recipe import Float8BlockScaling, Float8CurrentScaling

_RECIPES = {"current": Float8CurrentScaling, "block": Float8BlockScaling}


def _positive(kind: type) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        with contextlib.suppress(ValueError):
            if 0 < (value := kind(text)) < math.inf:
                return value
        raise argparse.ArgumentTypeError(f"{text} is not {'an integer' if kind is int else 'a finite number'} above 0")

    return number


def _add_plan(command: argparse.ArgumentParser) -> None:
    add, count, real = command.add_argument, _positive(int), _positive(float)
    add("config", type=Path, help="a Hugging Face config.json, or its folder")
    add("--gpus", type=count, required=True, help="in all")
    add("--sequence", type=count, required=True, metavar="TOKENS")
    add("--batch", type=count, help="sequences in a step, over all GPUs; default: one for each GPU")
    add("--gpu", choices=GPUS, type=str.lower, default="h100", help="default: h100")
    add("--memory", type=real, metavar="GIB", help="of each GPU, if it is not that kind's")
    add("--node", type=count, default=8, metavar="GPUS", help="of each node; default: 8")
    links = "that a GPU can send within its node, and to other nodes; default: 350 50"
    add("--links", type=real, nargs=2, default=[350, 50], metavar="GB/S", help=links)
    add("--top", type=count, default=10, metavar="N", help="how many layouts to print; default: 10")


def _plan(args: argparse.Namespace) -> Table:
    model, gpu, batch = Model.read(args.config), GPUS[args.gpu], args.batch or args.gpus
    gpu = gpu._replace(memory=args.memory * 2**30) if args.memory else gpu
    cluster, rows = Cluster(gpu, args.gpus, args.node, args.links[0] * 1e9, args.links[1] * 1e9), []
    for seconds, memory, layout in planner.estimates(model, cluster, args.sequence, batch)[: args.top]:
        choices = ("yes" if each else "no" for each in (layout.sharded, layout.recomputes))
        figures = f"{memory / 2**30:.1f}", f"{seconds:.3f}", f"{batch * args.sequence / seconds / args.gpus:.0f}"
        rows.append((*map(str, layout[:3]), *choices, f"{layout.microbatches} x {layout.microbatch}", *figures))
    job = f"{model.parameters() / 1e9:.2f}B parameters on {args.gpus} x {args.gpu.upper()}"
    header = "dp", "cp", "tp", "FSDP2", "recompute", "microbatches x sequences", "GiB", "step, s", "tokens/s a GPU"
    return Table(f"Modelled, not measured: {job}, {batch} x {args.sequence} tokens a step", header, rows)


def _add_check(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("model", help="a causal language model's name or folder")
    add("--text", type=Path, metavar="FILE", help="in UTF-8; default: Python's manual")
    add("--tokens", type=_positive(int), default=1024, help="from the text's start; default: 1024")
    add("--recipe", choices=_RECIPES, default="current", help="default: current")
    add("--fp8-head", action="store_true")
    add("--fp8-attention", action="store_true")
    add("--plot", type=Path, metavar="IMAGE", help="also draw the errors there, with matplotlib")


def _check(args: argparse.Namespace) -> None:
    recipe = _RECIPES[args.recipe](fp8_dpa=args.fp8_attention)
    print(findings := accuracy.check(args.model, recipe, args.fp8_head, args.text, args.tokens))
    if args.plot:
        findings.plot(args.plot)


def _add_run(command: argparse.ArgumentParser) -> None:
    command.add_argument("-m", dest="module", action="store_true", help="SCRIPT is a module's name, as for python -m")
    command.add_argument("program", nargs=argparse.PARSER, metavar="SCRIPT", help="and its own arguments")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m distfp8", allow_abbrev=False)
    commands = parser.add_subparsers(dest="command", required=True)
    about = "print the versions, build and devices, and check the backends; under a launcher, the transports too"
    commands.add_parser("doctor", help=about, description=about)
    about = "print the layouts of a training job that fit its GPUs, with modelled memory and step time, best first"
    _add_plan(commands.add_parser("plan", help=about, description=about, allow_abbrev=False))
    about = "print which blocks of a Hugging Face model are fused and in FP8, their errors, and the change in loss"
    _add_check(commands.add_parser("check", help=about, description=about, allow_abbrev=False))
    about = "run a script that imports transformer_engine, on distfp8"
    _add_run(commands.add_parser("run", help=about, description=about, allow_abbrev=False))
    args = parser.parse_args()
    if args.command == "run":
        alias.run_python(["-m"] * args.module + args.program)
    if args.command == "doctor":
        sys.exit(0 if doctor.examine() else 1)
    try:
        if args.command == "plan":
            print(_plan(args))
        else:
            _check(args)
    except (ImportError, OSError, ValueError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
