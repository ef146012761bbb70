"""Trains train.py's model on whole documents, packed end to end and split among ranks with no padding.

torchrun --nproc-per-node 4 examples/long_context.py --tp 2 --cp 2 --mode a2a
"""

import argparse
import itertools
import sys
from pathlib import Path

import text_data
import torch
import torch.distributed as dist
import torch.nn.functional as F
import train
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

import distfp8 as te

IGNORED = -100
Group = dist.ProcessGroup | list[dist.ProcessGroup]


def context_group(args: argparse.Namespace, mesh: DeviceMesh) -> Group:
    if args.mode != "a2a+p2p":
        return mesh.get_group("cp")
    if args.cp % args.a2a:
        raise ValueError(f"--a2a {args.a2a} does not divide --cp {args.cp}.")
    shape = (mesh["dp"].size(), args.cp // args.a2a, args.a2a, args.tp)
    levels = init_device_mesh(mesh.device_type, shape, mesh_dim_names=("dp", "p2p", "a2a", "tp"))
    return [levels.get_group("a2a"), levels.get_group("p2p")]


def compute_gradients(
    model: train.Llama, documents: list[bytes], group: Group, args: argparse.Namespace, mesh: DeviceMesh
) -> Tensor:
    """Each document predicts its own next bytes. Returns this rank's share of the mean loss."""
    # Sequence parallelism cuts each rank's tokens again, into equal parts.
    layout = te.SequenceLayout([len(d) - 1 for d in documents], group, order=args.order, multiple_of=args.tp)

    def mine(pieces: list[bytes], fill: int) -> Tensor:
        tokens = layout.shard(torch.frombuffer(bytearray().join(pieces), dtype=torch.uint8).long(), fill=fill)
        return tokens.tensor_split(args.tp)[mesh.get_local_rank("tp")].to(mesh.device_type, non_blocking=True)

    inputs, targets = mine([d[:-1] for d in documents], 0), mine([d[1:] for d in documents], IGNORED)
    window = None if args.window is None else (args.window - 1, 0)
    with train.precision(args.recipe, mesh):
        logits = model(inputs[:, None], layout=layout, window_size=window)
    loss = F.cross_entropy(logits[:, 0].float(), targets, ignore_index=IGNORED, reduction="sum")
    return train.backward(model, loss / (args.tokens * mesh["dp"].size()), mesh)


def parse_arguments() -> argparse.Namespace:
    parser = train.common_arguments(__doc__)
    parser.add_argument("--mode", choices=["p2p", "all_gather", "a2a", "a2a+p2p"], default="p2p", help="default: p2p")
    parser.add_argument("--a2a", type=train.positive, default=2, help="ranks in each all-to-all of a2a+p2p; default: 2")
    parser.add_argument("--order", choices=["balanced", "contiguous"], default="balanced", help="default: balanced")
    parser.add_argument("--tokens", type=train.positive, help="of each packed sequence; default: a batch of train.py's")
    parser.add_argument("--window", type=train.positive, help="keys that a query sees, its own included; default: all")
    parser.add_argument(
        "--data",
        type=Path,
        nargs="+",
        default=[],
        metavar="FILE",
        help="text or JSONL; default: Python's standard library",
    )
    args = parser.parse_args()
    args.tokens = args.tokens or train.SIZES[args.size].batch * train.SIZES[args.size].length
    return args


def main() -> None:
    args = parse_arguments()
    try:
        mesh = te.init_distributed(tp=args.tp, cp=args.cp)
        documents = text_data.read_texts(args.data, train.tell) or text_data.standard_library_files()
        train.check_heads(args)
        group = context_group(args, mesh)
        checkpoint, log = train.open_outputs(args, mesh, args.data, documents)
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
    dp, cp, tp = mesh.shape
    train.tell(
        f"{args.size} model, {args.recipe}, {args.mode}: DP={dp} x CP={cp} x TP={tp}; {len(documents):,} documents"
    )
    torch.manual_seed(args.seed)
    model = train.Llama(train.SIZES[args.size]._replace(length=args.tokens), mesh.device_type, mesh)
    for layer in model.modules():
        if isinstance(layer, te.TransformerLayer):
            layer.set_context_parallel_group(group, cp_comm_type=args.mode)
    first = train.steps_done(checkpoint) * dp + mesh.get_local_rank("dp")
    packs = itertools.islice(text_data.packs(documents, args.tokens, args.seed), first, None, dp)
    losses = (compute_gradients(model, pack, group, args, mesh) for pack in packs)
    train.run(model, losses, dp * args.tokens, args, mesh, log, checkpoint)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
