"""Fine-tunes a pretrained Hugging Face model in FP8, with tensor, context, expert and data parallelism.

python examples/finetune.py
torchrun --nproc-per-node 4 examples/finetune.py --cp 2 --model my/model --data chats.jsonl --export runs/fp8
"""

import argparse
import itertools
import math
import pydoc_data.topics
import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import text_data
import torch
import torch.distributed as dist
import train
from checkpoint import make_folder, together
from progress import tell
from text_files import Document, read_documents
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

import distfp8 as te

try:
    import transformers
    from jinja2 import TemplateError
    from safetensors import SafetensorError
except ImportError:
    sys.exit("error: this example needs transformers: pip install 'distfp8[huggingface]'.")

DEFAULTS = {"cpu": {"steps": 20, "tokens": 256}, "cuda": {"steps": 100, "tokens": 1024}}

Documents = list[list[int]]


def manual() -> tuple[list[bytes], list[bytes]]:
    """Python's manual, and the start of every tenth topic, held out. Topics overlap, so a paragraph is kept once."""
    seen, topics = set[str](), []
    for topic in pydoc_data.topics.topics.values():
        if new := [paragraph for paragraph in topic.split("\n\n") if paragraph not in seen]:
            topics.append("\n\n".join(new))
        seen.update(new)
    return [topic.encode() for i, topic in enumerate(topics) if i % 10], [t[:600].encode() for t in topics[::10]]


def load_model(args: argparse.Namespace, export: Path | None = None) -> Any:
    """What is trained is held in FP32, since BF16 would round small updates away."""
    if Path(args.model).exists() and not Path(args.model, "config.json").is_file():
        raise ValueError(f"--model {args.model} is not a folder with a config.json, as save_pretrained writes.")
    config = transformers.AutoConfig.from_pretrained(args.model, trust_remote_code=False)
    if getattr(config, "quantization_config", None):
        raise ValueError(f"--model {args.model} is quantized. Fine-tune the model that it was made from.")
    dtype = torch.bfloat16 if args.lora else torch.float32
    attention = te.register_attention()  # which keeps documents apart in the families that prepare does not fuse
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(
        args.model, attn_implementation=attention, dtype=dtype, trust_remote_code=False
    )
    kinds = nn.Linear, transformers.pytorch_utils.Conv1D
    linears = {module for module in model.modules() if isinstance(module, kinds)} - {model.get_output_embeddings()}
    if not linears:
        raise ValueError(f"--model {args.model} has no linear layer but its head, so nothing would run in FP8.")
    if export and not any(isinstance(module, nn.Linear) for module in linears):
        raise ValueError(f"--export quantizes no Conv1D, and --model {args.model} has no other linears. Use --save.")
    if args.recompute:  # older transformers have only the second name, and version 6 only the first
        (getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable)()
    if args.lora:
        import peft

        names = [name for name, module in model.named_modules() if module in linears]
        adapters = peft.LoraConfig(r=args.lora, lora_alpha=2 * args.lora, target_modules=names)
        model = peft.get_peft_model(model, adapters)
    return model.train()


def templated(document: Document, tokenizer: Any) -> Document:
    """A conversation's text as the tokenizer's chat template writes it. Without one, it becomes a plain document."""
    if not (document.messages and tokenizer.chat_template):
        return document._replace(messages=None)
    try:
        text = tokenizer.apply_chat_template(document.messages, tools=document.tools or None, tokenize=False)
    except (TemplateError, TypeError, ValueError) as error:
        raise ValueError(
            f"{document.where} does not suit the chat template of --model ({error}). Change or remove that record."
        ) from None
    return document._replace(text=text.encode())


def tokenized(option: str, texts: list[Document], tokenizer: Any) -> Documents:
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]

    def tokens(document: Document) -> list[int]:
        plain = document.messages is None  # a template writes its own special tokens
        return tokenizer(document.text.decode(), add_special_tokens=plain, verbose=False).input_ids + end * plain

    documents = list(map(tokens, texts))
    if documents and max(map(len, documents)) < 2:
        raise ValueError(f"{option} gives no document of two tokens. Does --model have its tokenizer's files?")
    return documents


def mean_loss(model: Any, pack: Documents, recipe: str, device: str) -> Tensor:
    """Over all replicas' packs."""
    inputs = torch.tensor([[token for document in pack for token in document[:-1]]], device=device)
    targets = torch.tensor([[token for document in pack for token in document[1:]]], device=device)
    positions = torch.cat([torch.arange(len(document) - 1) for document in pack])[None].to(device)
    with torch.autocast(device, torch.bfloat16), te.autocast(enabled=False) if recipe == "bf16" else nullcontext():
        return model(input_ids=inputs, position_ids=positions, labels=targets, shift_labels=targets).loss


def backward(loss: Tensor) -> Tensor:
    """Returns this rank's share, since the training loop adds the ranks' up."""
    loss.backward()
    return loss.detach().double() / dist.get_world_size()


@torch.no_grad()
def evaluate(model: Any, documents: Documents, when: str, args: argparse.Namespace, mesh: DeviceMesh) -> None:
    if total := sum(len(document[1:]) for document in documents):
        count = math.ceil(total / args.tokens)
        packs = itertools.islice(text_data.packs(documents, total // count, seed=0), count)
        losses = torch.stack([mean_loss(model.eval(), pack, args.recipe, mesh.device_type) for pack in packs])
        tell(f"Held-out loss {when}: {losses.mean():.4f} on {total // count * count:,} tokens")
        model.train()


def check_fit(args: argparse.Namespace, model: Any, documents: Documents) -> None:
    longest, limit = min(args.tokens, max(map(len, documents)) - 1), getattr(model.config, "max_position_embeddings", 0)
    if limit and longest > limit:
        raise ValueError(f"--model {args.model} knows {limit} positions. Use --tokens {limit} or fewer.")
    if (largest := max(max(each, default=0) for each in documents)) >= model.get_input_embeddings().num_embeddings:
        raise ValueError(f"--model {args.model} has no embedding for token {largest}. Its tokenizer is another's.")
    te.check_packing(model, longest if args.cp > 1 else None)


def reserve(option: str, folder: Path | None) -> None:
    """Before training, so that no run ends with nowhere to go."""
    with together(f"{option} {folder} cannot be written"):
        if folder and dist.get_rank() == 0:
            if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
                raise ValueError(f"{option} {folder} is not an empty folder. Remove it, or give another.")
            make_folder(folder)


def write(writer: Callable[[Path], None], tokenizer: Any, folder: Path | None, done: str) -> None:
    if folder:
        with together(f"{folder} cannot be written"):
            writer(folder)
            if dist.get_rank() == 0:
                tokenizer.save_pretrained(folder)
        tell(f"{done} to {folder}.")


def upgrade(saved: dict[str, Any]) -> None:
    """Version 0.1.0 had no --tp."""
    saved["options"].setdefault("--tp", 1)
    train.upgrade(saved)


def rate(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")
    return float(text)


def parse_arguments() -> argparse.Namespace:
    defaults = DEFAULTS["cuda" if torch.cuda.is_available() else "cpu"]
    parser = train.job_arguments(__doc__, defaults["steps"])
    train.add_ep(parser)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument(
        "--data", type=Path, nargs="+", default=[], metavar="FILE", help="text or JSONL; default: Python's manual"
    )
    parser.add_argument("--eval", type=Path, nargs="+", default=[], metavar="FILE", help="scored before and after")
    parser.add_argument(
        "--tokens", type=train.positive, default=defaults["tokens"], help="of a replica's step; default: %(default)s"
    )
    parser.add_argument("--mode", choices=["p2p", "all_gather", "a2a"], default="p2p", help="default: p2p")
    parser.add_argument("--lora", type=train.positive, metavar="RANK", help="train adapters of this rank alone")
    parser.add_argument("--learning-rate", type=rate, help="the peak; default: 1e-4, or 1e-3 with --lora")
    parser.add_argument("--recompute", action="store_true", help="gradient checkpointing")
    parser.add_argument("--save", type=Path, metavar="DIR", help="the trained model, or its adapters, as they are")
    parser.add_argument("--export", type=Path, metavar="DIR", help="the trained model in FP8, for inference")
    args = parser.parse_args()
    args.learning_rate = args.learning_rate or (1e-3 if args.lora else 1e-4)
    folders = [folder.resolve() for folder in (args.save, args.export, args.checkpoint) if folder]
    if len(set(folders)) < len(folders):
        parser.error("--save, --export and --checkpoint each need a folder of their own")
    return args


def main() -> None:
    args = parse_arguments()
    save, export, held_out = (vars(args).pop(name) for name in ("save", "export", "eval"))  # which a resume may change
    transformers.logging.disable_progress_bar()
    try:
        mesh = te.init_distributed(tp=args.tp, cp=args.cp, ep=args.ep)
        texts, tests = ([d for path in paths for d in read_documents(path, tell)] for paths in (args.data, held_out))
        if not texts:
            texts, default_tests = ([Document(text, "Python's manual") for text in part] for part in manual())
            tests = tests or default_tests
        torch.manual_seed(args.seed)
        with together(f"--model {args.model} cannot be loaded"):
            model = load_model(args, export)
            tokenizer = transformers.AutoTokenizer.from_pretrained(args.model, trust_remote_code=False)
            texts, tests = ([templated(document, tokenizer) for document in part] for part in (texts, tests))
            documents, unseen = tokenized("--data", texts, tokenizer), tokenized("--eval", tests, tokenizer)
            check_fit(args, model, documents + unseen)
        te.prepare(model, mesh, train.RECIPES[args.recipe], cp_comm_type=args.mode)
        reserve("--save", save)
        reserve("--export", export)
        data = [document.text for document in texts]
        checkpoint, log = train.open_outputs(args, mesh, args.data + held_out, data, upgrade)
    except (ValueError, OSError, ImportError, SafetensorError) as error:
        sys.exit(f"error: {error}")
    (dp, _, tp), count = mesh.shape, sum(map(len, documents))
    tell(f"{args.model}, {args.recipe}, {train.layout_of(mesh, args.ep)}; {count:,} tokens")
    torch.manual_seed(args.seed + dist.get_rank() // tp)  # tensor-parallel ranks must draw the same dropout
    first = train.steps_done(checkpoint) * dp + mesh.get_local_rank("dp")
    packs = itertools.islice(text_data.packs(documents, args.tokens, args.seed), first, None, dp)
    shares = (backward(mean_loss(model, pack, args.recipe, mesh.device_type)) for pack in packs)
    evaluate(model, unseen, "before", args, mesh)
    train.run(model, shares, dp * args.tokens, args, mesh, log, checkpoint)
    evaluate(model, unseen, "after", args, mesh)
    try:
        write(model.save_pretrained, tokenizer, save, "Saved")
        write(partial(te.export_fp8_weights, model), tokenizer, export, "Exported")
    except (ValueError, SafetensorError) as error:
        sys.exit(f"error: {error}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
