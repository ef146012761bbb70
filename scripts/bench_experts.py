"""Times experts, forward plus backward with given routes, in wall time: on one GPU beside the peers that are
installed, and as one rank of eight over an emulated link."""

import argparse
import functools
import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest import mock

import expert_peers
import timing
import torch
from emulation import require_close
from expert_peers import Peer
from mirror import mirrored_group
from torch import Tensor

import distfp8
from distfp8.expert_parallel import sizes
from distfp8.expert_parallel.exchange import Spread
from distfp8.functional import experts_operations
from userbuffers import plan

RECIPES = {"current": "Float8CurrentScaling", "delayed": "DelayedScaling", "block": "Float8BlockScaling"}
RANKS, GIGABYTES_PER_SECOND = 8, 350


class Shape(NamedTuple):
    tokens: int
    hidden: int
    inner: int
    experts: int
    top_k: int


SHAPES = {
    "Qwen3-30B": Shape(8192, 2048, 768, 128, 8),
    "Mixtral": Shape(8192, 4096, 14336, 8, 2),
    "DeepSeek-V3/8": Shape(8192, 7168, 2048, 32, 8),
    "OLMoE": Shape(16384, 2048, 1024, 64, 8),
    "DeepSeek-V2-Lite": Shape(4096, 2048, 1408, 64, 6),
    "GLM-4.5-Air/4": Shape(6000, 4096, 1408, 32, 8),
}
SPREAD = {name: SHAPES[name] for name in ("Qwen3-30B", "Mixtral")} | {"DeepSeek-V3": Shape(8192, 7168, 2048, 256, 8)}


class Batch(NamedTuple):
    x: Tensor
    choices: Tensor
    weights: Tensor
    dy: Tensor

    @staticmethod
    def of(shape: Shape, skew: float = 0.3) -> "Batch":
        """Each expert's logits have an offset of that deviation."""
        x, dy = torch.randn(2, shape.tokens, shape.hidden, device="cuda", dtype=torch.bfloat16)
        logits = torch.randn(shape.tokens, shape.experts, device="cuda") + skew * torch.randn(
            shape.experts, device="cuda"
        )
        top, index = logits.topk(shape.top_k)
        return Batch(x.requires_grad_(), index, top.softmax(1).requires_grad_(), dy)

    def step(self, peer: Peer) -> Tensor:
        (out := peer.forward(*self[:3])).backward(self.dy)
        results = torch.stack([out.detach()[:256], self.x.grad[:256]])  # type: ignore[index]
        for each in (self.x, self.weights, *peer.parameters):
            each.grad = None
        return results

    def held(self, peer: Peer) -> float:
        """MB from the forward to the backward, but for the output."""
        before, out = torch.cuda.memory_allocated(), peer.forward(*self[:3])
        held = torch.cuda.memory_allocated() - before - out.nbytes
        return held / 1e6


def layer_of(shape: Shape, **options: Any) -> distfp8.Experts:
    return distfp8.Experts(shape.experts, shape.hidden, shape.inner, params_dtype=torch.bfloat16, **options)


def ours(layer: distfp8.Experts, recipe: str | None, cached: bool) -> Peer:
    """It shares the layer's weights, and has scales and a cache of its own."""
    options = {"ep_group": layer.ep_group, "capacity": layer.capacity, "device": "meta"}
    own = layer_of(Shape(0, layer.hidden_size, layer.ffn_hidden_size, layer.num_experts, 0), **options)
    own.fc1_weight, own.fc2_weight = layer.fc1_weight, layer.fc2_weight
    scaling, calls = None if recipe is None else getattr(distfp8.recipe, RECIPES[recipe])(), iter([True])

    def forward(*given: Tensor) -> Tensor:
        with distfp8.autocast(recipe is not None, recipe=scaling):
            return own(*given, next(calls, False) if cached else None)

    return Peer(forward, list(own.parameters()))


def peers_of(layer: distfp8.Experts, args: argparse.Namespace) -> dict[str, Peer]:
    weights = layer.fc1_weight, layer.fc2_weight
    peers = {"torch BF16": expert_peers.by_torch(*weights)}
    if importlib.util.find_spec("transformer_engine"):
        peers |= {f"TE {name}": expert_peers.by_transformer_engine(*weights, RECIPES[name]) for name in args.recipes}
    if importlib.util.find_spec("sonicmoe"):
        peers["SonicMoE BF16"] = expert_peers.by_sonic_moe(*weights, args.tune_sonic)
    return peers


def on_one_gpu(name: str, shape: Shape, args: argparse.Namespace) -> None:
    layer, batch = layer_of(shape), Batch.of(shape)
    peers = peers_of(layer, args)
    runs = peers | {"distfp8 BF16": ours(layer, None, False)}
    for recipe in args.recipes:
        runs |= {f"distfp8 {recipe}{', cached' * cached}": ours(layer, recipe, cached) for cached in (False, True)}
    want = batch.step(peers["torch BF16"])
    for label, run in runs.items():
        batch.step(run)
        require_close(label, batch.step(run), want, 0.12)
    steps = {label: functools.partial(batch.step, run) for label, run in runs.items()}
    times = timing.median_times(steps, timing.wall_clock, args.calls, args.rounds)  # type: ignore[arg-type]
    best = min(times[label] for label in peers)
    rows = [
        [label, f"{time:.2f}", f"{best / time:.2f}", f"{batch.held(runs[label]):.0f}"] for label, time in times.items()
    ]
    timing.print_table(f"{name}: {shape}", ["", "ms", "speed over the best peer's", "MB held for the backward"], rows)


@contextmanager
def mirrored_routes(local_experts: int, routes: int) -> Iterator[list[sizes.Sizes]]:
    """What this rank sends comes back to it, so it must take every rank's experts for its own, and all the routes."""
    send, start, used = Spread.send, sizes.start_counting, []

    def sent(spread: Spread, tokens: Any, *how: Any) -> Any:
        inbox = send(spread, tokens, *how)
        if tokens.data.dtype == torch.int64:
            slots = inbox.after(range(spread.parts)).data
            plan.call(lambda slots: slots.view(RANKS, -1).sub_(firsts), slots)
        return inbox

    def started(*arguments: Any) -> Any:
        counted, finish = start(*arguments)
        return counted, lambda: used.append(finish()._replace(rows=routes)) or used[-1]  # type: ignore[func-returns-value]

    firsts = (-torch.arange(RANKS, device="cuda") % RANKS * local_experts)[:, None]
    with mock.patch.object(Spread, "send", sent), mock.patch.object(experts_operations, "start_counting", started):
        yield used


def as_one_of_eight(name: str, shape: Shape, args: argparse.Namespace) -> None:
    """Its math is that of a GPU that has this rank's experts and as many routes, all its own."""
    local, group = shape.experts // RANKS, mirrored_group(RANKS, GIGABYTES_PER_SECOND)
    layer, batch = layer_of(shape, ep_group=group, device="meta"), Batch.of(shape, 0.1)
    alone = layer_of(shape._replace(experts=local))
    layer.fc1_weight, layer.fc2_weight = alone.fc1_weight, alone.fc2_weight
    own = batch._replace(choices=batch.choices % local)
    for recipe in args.recipes:
        spread, math = ours(layer, recipe, True), ours(alone, recipe, True)
        with mirrored_routes(local, batch.choices.numel()) as used:
            for _ in range(2):
                require_close(name, batch.step(spread), own.step(math), 0.12)
            steps = {"spread": functools.partial(batch.step, spread), "math": functools.partial(own.step, math)}
            times = timing.median_times(steps, timing.wall_clock, args.calls, args.rounds)  # type: ignore[arg-type]
        # Tokens and gradients go in FP8, and their sums return in BF16. Sending the tokens again is not counted.
        link = 6 * (RANKS - 1) * used[-1].slot * shape.hidden / GIGABYTES_PER_SECOND / 1e6
        figures = times["math"], link, times["spread"], times["spread"] / max(times["math"], link)
        timing.print_row([name, recipe, *(f"{each:.2f}" for each in figures)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="*", default=list(SHAPES), help="names, or tokens,hidden,inner,experts,top_k")
    parser.add_argument("--spread", nargs="*", default=list(SPREAD), help="the same, for one rank of eight")
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--tune-sonic", action="store_true")
    parser.add_argument("--calls", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    print(timing.describe_machine("cuda"))

    def shape_of(name: str, known: dict[str, Shape]) -> Shape:
        torch.manual_seed(0)
        return known.get(name) or Shape(*map(int, name.split(",")))

    for name in args.shapes:
        on_one_gpu(name, shape_of(name, SHAPES), args)
    if args.spread:
        title = f"One rank of {RANKS} over an emulated link of {GIGABYTES_PER_SECOND} GB/s, with cached weights, in ms"
        timing.print_table(title, ["", "recipe", "math", "link", "whole", "over the larger"], [])
    for name in args.spread:
        as_one_of_eight(name, shape_of(name, SPREAD), args)


if __name__ == "__main__":
    main()
