"""Times a prepared transformers block beside `TransformerLayer`, as one tensor-parallel rank over an emulated link.

A decoder also embeds, parts and joins its tokens. So a block's time is what a deeper decoder takes more, for each.
"""

import argparse
from typing import Any

import llama
import timing
import torch
import transformers
from mirror import mirrored_group
from torch.distributed.device_mesh import DeviceMesh

import distfp8 as te

DEPTHS = (2, 6)


def prepared(shape: llama.Shape, tokens: int, depth: int, mesh: DeviceMesh) -> timing.Step:
    sizes = zip(("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"), shape)
    config = transformers.AutoConfig.for_model("llama", **dict(sizes), num_hidden_layers=depth, vocab_size=256)
    with torch.device(mesh.device_type):
        model: Any = te.prepare(transformers.AutoModel.from_config(config, dtype=torch.bfloat16), mesh)
        ids, grad = torch.randint(256, (1, tokens)), torch.randn(1, tokens, shape.hidden, dtype=torch.bfloat16)
    parameters = list(model.parameters())

    def step() -> None:
        model(input_ids=ids).last_hidden_state.backward(grad)
        for parameter in parameters:
            parameter.grad = None

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=llama.MODELS, default=["8B", "70B"], help="of Llama 3")
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--tp", type=int, default=8)
    args, on_gpu = parser.parse_args(), torch.cuda.is_available()
    device, group = "cuda" if on_gpu else "cpu", mirrored_group(args.tp, llama.NVLINK, on_gpu)
    mesh, recipe = DeviceMesh.from_group(group, device, mesh_dim_names=("tp",)), te.recipe.Float8CurrentScaling()
    clocks = {"host": timing.host_clock} | ({"GPU": timing.gpu_clock, "wall": timing.wall_clock} if on_gpu else {})
    header = ["", "time", "prepared block, ms", "TransformerLayer, ms", "over that"]
    timing.print_table(f"One of {args.tp} ranks at {args.tokens} tokens, emulated at {llama.NVLINK:g} GB/s", header, [])
    for name in args.models:
        shape, steps = llama.MODELS[name], dict[str, timing.Step]()
        for depth in DEPTHS:
            steps[f"block {depth}"] = prepared(shape, args.tokens, depth, mesh)
            steps[f"layer {depth}"] = llama.Training(te, shape, args.tokens, recipe, device, depth, group)
        timing.median_times(steps, timing.host_clock, 2, 1)
        for title, clock in clocks.items():
            times = timing.median_times(steps, clock, 1 if title == "GPU" else 3, 5)
            shallow, deep = DEPTHS
            block, layer = (
                (times[f"{kind} {deep}"] - times[f"{kind} {shallow}"]) / (deep - shallow) for kind in ("block", "layer")
            )
            timing.print_row([name, title, f"{block:.2f}", f"{layer:.2f}", f"{block / layer:.2f}"])
    print("", timing.describe_machine(device), sep="\n")


if __name__ == "__main__":
    main()
