"""Small random Hugging Face models, and batches for them."""

import random

import torch
import transformers

import distfp8 as te

VOCABULARY = 64
SIZES = {"hidden_size": 72, "intermediate_size": 80, "num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 16}
SINKS = {"kind": "gpt_oss", "sliding_window": 4, "num_local_experts": 2, "num_experts_per_tok": 2}


def tiny(device="cpu", kind="llama", ours=True, **changes):
    """The same weights at every call. They are large enough for attention to matter."""
    settings = SIZES | {"vocab_size": VOCABULARY, "num_hidden_layers": 2, "initializer_range": 0.1}
    config = transformers.AutoConfig.for_model(kind, **settings | {"tie_word_embeddings": True} | changes)
    torch.manual_seed(0)
    theirs = "eager" if kind in ("gemma2", "gpt_oss") else "sdpa"  # which has neither caps nor sinks
    attention = te.register_attention() if ours else theirs
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention).to(device)


def in_decoder(module, name):
    return not name.endswith("lm_head") and "lora_" not in name


def random_batch(seed, rows=3, width=24, padded=True, packed=True):
    """A batch and its documents, each as (inputs, labels). Padding lies on either side of a row."""
    choose, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    inputs = torch.randint(VOCABULARY, (rows, width), generator=generator)
    labels = inputs.masked_fill(torch.rand(rows, width, generator=generator) < 0.2, -100)
    mask, positions, documents = torch.zeros_like(inputs), torch.zeros_like(inputs), []
    for row in range(rows):
        start, end = (choose.randint(0, width // 3), width - choose.randint(0, width // 3)) if padded else (0, width)
        cuts = sorted(choose.sample(range(start + 1, end), choose.randint(1, 3) if packed else 0))
        for first, last in zip([start, *cuts], [*cuts, end]):
            mask[row, first:last], positions[row, first:last] = 1, torch.arange(last - first)
            labels[row, first] = -100
            documents.append((inputs[row, first:last], labels[row, first:last]))
    labels.masked_fill_(mask == 0, -100)
    batch = {"input_ids": inputs, "labels": labels, "position_ids": positions}
    return batch | ({"attention_mask": mask} if padded else {}), documents


def gradients(model):
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad]).cpu()


def one_by_one(model, documents):
    """The mean loss and its gradients, with each document alone in a forward."""
    count, total = sum(int((labels[1:] != -100).sum()) for _, labels in documents), 0.0
    for inputs, labels in documents:
        inputs, labels = inputs[None].to(model.device), labels[None].to(model.device)
        loss = model(input_ids=inputs, labels=labels, num_items_in_batch=count).loss
        loss.backward()
        total += loss.item()
    return total, gradients(model)


def saved(folder, **changes):
    """A model's folder, with a tokenizer of bytes."""
    import tokenizers

    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained(folder)
    tiny(ours=False, **{"vocab_size": 257, "initializer_range": 0.02} | changes).save_pretrained(folder)
    return folder
