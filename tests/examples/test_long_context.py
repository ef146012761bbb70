import argparse
import functools

import long_context
import pytest
import text_data
import torch
import train

from tests.examples.recording import above, copies, errors
from tests.examples.test_train import assert_follows_one_rank, mesh_of, run_recorded, seeded_model

DOCUMENTS = [b"Whole documents are packed end to end, and none sees another.", b"Hi", b"This one is the third."]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    @functools.cache
    def run(device, ranks, arguments):
        arguments = ["--steps", 12, "--tokens", 501, "--window", 200, *arguments.split()]
        return run_recorded(tmp_path_factory.mktemp("long"), device, ranks, *arguments, script="long_context.py")

    return run


@pytest.mark.slow
@pytest.mark.parametrize("tp, layout", [(2, "--cp 2 --order contiguous"), (1, "--cp 4 --mode a2a+p2p")])
def test_the_loss_falls_and_follows_one_rank(trained, device, tp, layout):
    serial, exact = trained(device, 1, ""), trained(device, 1, "--recipe bf16")
    assert serial.losses[-1] < 0.85 * serial.losses[0]
    assert_follows_one_rank(trained(device, 4, f"--tp {tp} {layout}"), serial, exact, tp)


def gradient_errors(group, device, tp, mode, order, window):
    mesh, tokens = mesh_of(device, (1, 4 // tp, tp)), sum(len(document) - 1 for document in DOCUMENTS)
    serial, parallel = seeded_model(device), seeded_model(device, mesh)
    for document in DOCUMENTS:
        alone = torch.tensor(list(document), device=device)
        with torch.autocast(device, torch.bfloat16):
            logits = serial(alone[:-1, None], window_size=window and (window - 1, 0))
        (torch.nn.functional.cross_entropy(logits[:, 0].float(), alone[1:], reduction="sum") / tokens).backward()
    sizes = {"tp": tp, "cp": 4 // tp, "a2a": 2, "tokens": tokens}
    args = argparse.Namespace(recipe="bf16", mode=mode, order=order, window=window, **sizes)
    context = long_context.context_group(args, mesh)
    for layer in parallel.layers:
        layer.set_context_parallel_group(context, cp_comm_type=mode)
    long_context.compute_gradients(parallel, DOCUMENTS, context, args, mesh)
    got, want = (copies(model, lambda parameter: parameter.grad) for model in (parallel, serial))
    return errors(got, want, tp, mesh.get_local_rank("tp"))


@pytest.mark.parametrize("tp, mode, order, window", [(2, "p2p", "contiguous", None), (1, "a2a+p2p", "balanced", 9)])
def test_the_gradients_in_bf16_are_those_of_each_document_alone(ranks, tp, mode, order, window):
    for found in ranks.run(4, gradient_errors, tp, mode, order, window):
        assert len(found) == 3 + 6 * train.SIZES["tiny"].layers and above(0.02, found) == {}


def test_packs_are_full_and_predict_every_byte_once():
    documents = [b"abcdefghij", b"x", b"", b"0123"]
    stream = text_data.packs(documents, 4, seed=0)
    packs = [next(stream) for _ in range(3)]
    assert all(sum(len(piece) - 1 for piece in pack) == 4 for pack in packs)
    pairs = sorted(piece[i : i + 2] for pack in packs for piece in pack for i in range(len(piece) - 1))
    assert pairs == sorted(d[i : i + 2] for d in documents for i in range(len(d) - 1))
