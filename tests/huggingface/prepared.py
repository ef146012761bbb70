"""A prepared model beside the plain one that it was made from."""

import copy
import functools
import itertools

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import DeviceMesh

import distfp8 as te
from tests.helpers import error

WORDS = 67  # which no number of ranks divides
OFF = te.autocast(enabled=False)
SIZES = {"hidden_size": 48, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": 5},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {},
    "gemma2": {"sliding_window": 5, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]},
    "phi3": {},
}


def unsettled(model):
    """Norms of ones and biases of zeros would hide a mistake."""
    with torch.no_grad():
        for each in model.parameters():
            if each.dim() == 1:
                each.add_(torch.randn_like(each), alpha=0.2)
    return model


def plain(kind, device="cpu", auto=transformers.AutoModelForCausalLM, **changes):
    settings = SIZES | {"vocab_size": WORDS, "num_hidden_layers": 2, "initializer_range": 0.15, "pad_token_id": 0}
    settings |= {"bos_token_id": 1, "eos_token_id": 2} | FAMILIES.get(kind, {}) | changes
    config = transformers.AutoConfig.for_model(kind, **{k: v for k, v in settings.items() if v is not ...})
    torch.manual_seed(0)
    return unsettled(auto.from_config(config, attn_implementation="eager")).to(device)


def pair(kind, device="cpu", **changes):
    return (model := plain(kind, device, **changes)), copy.deepcopy(model)


def batch_of(seed, form="padded", device="cpu", rows=2, width=13):
    """The model's arguments, and its documents as (inputs, labels)."""
    generator = torch.Generator().manual_seed(seed)
    width += seed
    inputs = torch.randint(3, WORDS, (rows, width), generator=generator).to(device)
    labels = inputs.masked_fill((torch.rand(rows, width, generator=generator) < 0.2).to(device), -100)
    cuts = [[0, width]] * rows
    if form != "dense":
        cuts = [
            [0, 4 + row, width] if form == "packed" else [[0, width - 3], [4, width]][row % 2] for row in range(rows)
        ]
    mask, positions, documents = torch.zeros_like(inputs), torch.zeros_like(inputs), []
    for row, bounds in enumerate(cuts):
        for first, last in itertools.pairwise(bounds):
            mask[row, first:last], positions[row, first:last], labels[row, first] = 1, torch.arange(last - first), -100
            documents.append((inputs[row, first:last], labels[row, first:last]))
    others = {"dense": {}, "padded": {"attention_mask": mask}, "packed": {"position_ids": positions}}[form]
    return {"input_ids": inputs, "labels": labels.masked_fill_(mask == 0, -100)} | others, documents


def backward_alone(model, documents):
    """The mean loss over their tokens, with each document alone in a forward."""
    count, total = sum(int((labels != -100).sum()) for _, labels in documents), 0.0
    for inputs, labels in documents:
        logits = model(input_ids=inputs[None]).logits[0, :-1].float()
        loss = torch.nn.functional.cross_entropy(logits, labels[1:], reduction="sum") / count
        loss.backward()
        total += loss.item()
    return total


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def gradient_errors(model, reference):
    """By parameter, relative to its own gradient or, where that is next to nothing, to the largest."""
    wanted = {name: each.grad for name, each in reference.named_parameters() if each.grad is not None}
    floor, got = 1e-3 * max(each.norm() for each in wanted.values()), dict(model.named_parameters())
    return {
        name: float((whole(got[name].grad) - each).norm() / max(each.norm(), floor)) for name, each in wanted.items()
    }


def assert_same_gradients(model, reference, limit=1e-4):
    errors = gradient_errors(model, reference)
    assert max(errors.values()) < limit, {name: each for name, each in errors.items() if not each < limit}


def assert_close(got, want, limit=1e-4):
    assert got.shape == want.shape and error(got[...], want) < limit


@functools.cache
def mesh_of(device, dp=1, cp=1, tp=1, names=("dp", "cp", "tp")):
    assert dp * cp * tp == dist.get_world_size()
    return DeviceMesh(device, torch.arange(dp * cp * tp).view(dp, cp, tp), mesh_dim_names=names)


OTHERS = {
    "olmo2": {},
    "cohere": {"logit_scale": 0.25},
    "granite": {"logits_scaling": 3.0},
    "granitemoe": {"num_local_experts": 3, "num_experts_per_tok": 2},
    "gpt_neox": {"num_key_value_heads": ..., "head_dim": ...},
    "gpt2": dict.fromkeys(("num_key_value_heads", "head_dim", "intermediate_size"), ...)
    | dict.fromkeys(("attn_pdrop", "resid_pdrop", "embd_pdrop"), 0.0),
}
IMAGE = WORDS - 1


def with_images(device="cpu"):
    """A Llava on a Llama, twice."""
    vision = transformers.CLIPVisionConfig(
        hidden_size=16, intermediate_size=16, num_hidden_layers=2, num_attention_heads=2, image_size=8, patch_size=4
    )
    text = plain("llama").config
    config = transformers.LlavaConfig(vision_config=vision, text_config=text, image_token_index=IMAGE)
    torch.manual_seed(0)
    model = unsettled(transformers.LlavaForConditionalGeneration(config)).to(device)
    return model, copy.deepcopy(model)


def with_compiled_blocks(model, **options):
    torch.compiler.reset()
    for layer in model.get_decoder().layers:
        layer.compile(**{"backend": "aot_eager", "fullgraph": True} | options)
    return model


def adapted(model, **options):
    import peft

    torch.manual_seed(1)
    usual = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False, "task_type": "CAUSAL_LM"}
    config = peft.LoraConfig(**usual | options)
    return peft.get_peft_model(model, config)


def assert_same_step(model, reference, batch, documents):
    """Unquantized, in its loss and its gradients."""
    with OFF:
        loss = model(**batch).loss
    loss.backward()
    assert loss.item() == pytest.approx(backward_alone(reference, documents), rel=1e-5)
    assert_same_gradients(model, reference)
