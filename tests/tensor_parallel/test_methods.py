"""Each overlap method, chosen as a user would, and its failures."""

import io
import json
import os
import time

import pytest
import torch

import distfp8 as te
import userbuffers
from distfp8.kernels.gemm import Product
from distfp8.kernels.matrix import QuantizedMatrix
from distfp8.tensor_parallel import tuning
from distfp8.tensor_parallel.methods import ATOMIC, RING, OverlapMethod, atomic_parts
from distfp8.tensor_parallel.schedules import gather_then_multiply, multiply_then_scatter
from tests.helpers import error
from tests.tensor_parallel.compare import run, seeded
from userbuffers.workspace import Workspace

GEMMS = ("fc1_fprop", "fc1_dgrad", "fc2_fprop", "fc2_dgrad")
OFF = dict.fromkeys(("ub_overlap_ag", "ub_overlap_rs", "ub_overlap_rs_dgrad", "ub_bulk_dgrad", "ub_bulk_wgrad"), False)
ATOMIC_RING = {"method": "ring_exchange", "atomic_gemm": True}
# Options for all four GEMMs, and the GEMMs that must then take the method.
CONFIGS = [
    (ATOMIC_RING, "atomic", 4),
    (ATOMIC_RING | {"use_ce": False, "num_sm": 4}, "atomic", 4),
    ({"method": "ring_exchange"}, "ring_exchange", 4),
    ({"method": "ring_exchange", "aggregate": True, "use_ce": False}, "ring_exchange", 4),
    ({"method": "pipeline", "num_splits": 3}, "pipeline", 2),
    ({"method": "bulk", "cga_size": 2}, "bulk", 1),
]


def mlp(group, device, hidden=72, **options):
    sharding = {"tp_group": group, "set_parallel_mode": True, "sequence_parallel": True, "device": device}
    return seeded(te.LayerNormMLP, hidden_size=hidden, ffn_hidden_size=300, **sharding, **options).bfloat16()


def tokens(group, device, count, hidden=72):
    return torch.randn(2, group.size(), count, hidden, device=device, dtype=torch.bfloat16)[:, group.rank()]


def explained(layer):
    te.explain(layer, text := io.StringIO())
    return text.getvalue()


def methods_match(group, device):
    peer_memory = os.environ["USERBUFFERS_TRANSPORT"] != "process_group"
    transport = Workspace.of(group).transport(torch.empty(0, device=device).device)
    by_puts = peer_memory and transport.sender is not transport.engine
    for recipe, count, hidden in [("current", 300, 72), ("delayed", 37, 51), (None, 20, 72)]:
        x, dy = tokens(group, device, count, hidden)
        want = run(plain := mlp(group, device, hidden, **OFF), x, dy, recipe)
        assert explained(plain).count("method: none") == 4
        for options, method, gemms in CONFIGS:
            te.initialize_ub([64, hidden], group.size(), ub_cfgs=dict.fromkeys(GEMMS, options))
            got = run(layer := mlp(group, device, hidden), x, dy, recipe)
            method = "ring_exchange" if method == "atomic" and not (recipe and peer_memory) else method
            gemms //= 2 if method == "atomic" and by_puts else 1  # gathers then take the ring
            assert explained(layer).count(f"method: {method} (ub_cfgs") == gemms, explained(layer)
            assert max(error(got[name], value) for name, value in want.items()) < 5e-3, (options, recipe)
    te.initialize_ub([1, 1], 1)


@pytest.mark.sampled(1)
@pytest.mark.parametrize("size", [2, 3, 4])
def test_every_method_matches_no_overlap(ranks, transport, size):
    ranks.run(size, methods_match)


def scatter_in_parts(group, device):
    rows, features, one = 1100, 2048, torch.ones((), device=device)
    assert atomic_parts(4 * rows, features) == 4
    a, b = (torch.randint(-2, 3, (3, n, 32), device=device).float() for n in (3 * rows, features))
    bias, rank = torch.arange(features, device=device).float(), group.rank()
    product = Product(QuantizedMatrix(b[rank].to(torch.float8_e4m3fn), one), bias, torch.float32, True)
    mine, transport = QuantizedMatrix(a[rank].to(torch.float8_e4m3fn), one), Workspace.of(group).transport(a.device)
    got = multiply_then_scatter(mine, product, transport, OverlapMethod(ATOMIC, copy_engine=False)).wait()
    assert torch.equal(got, (a.chunk(3, 1)[rank] @ b.mT).sum(0) + bias)


def test_a_large_scatter_travels_in_parts_and_adds_its_bias_once(ranks):
    ranks.run(3, scatter_in_parts)


def defaults_and_sizes(group, device):
    x, dy = tokens(group, device, 10)
    os.environ["DISTFP8_AUTOTUNE"] = "0"
    want = run(layer := mlp(group, device), x, dy, "current")
    text = explained(layer)
    assert text.count("method: atomic (by the fixed rule") == 3 and text.count("method: bulk") == 1
    assert text.count("transport: cuda_ipc" if device == "cuda" else "transport: host") == 4
    run(layer, x, dy)
    assert "not atomic, as it multiplies FP8 only" in explained(layer)
    te.module.base.initialize_ub([4096, 1024], group.size(), ub_cfgs={"fc2_fprop": {"fp8_buf": True}})
    assert 0.01 < error(run(layer, x, dy, "current")["output"] - 0.25, want["output"] - 0.25) < 0.05
    assert userbuffers.workspace_bytes(group) >= 4096 * 1024 * 2
    te.destroy_ub()
    assert userbuffers.workspace_bytes() == 0 and torch.equal(run(layer, x, dy, "current")["output"], want["output"])


def test_defaults_are_explained_and_initialize_ub_sizes_the_workspace(ranks):
    ranks.run(4, defaults_and_sizes)


@pytest.mark.parametrize(
    ("ub_cfgs", "message"),
    [
        ({"fc3_fprop": {}}, "fc3_fprop"),
        ({"fc1_fprop": {"methd": "bulk"}}, "methd"),
        ({"fc1_fprop": {"method": "ring"}}, "method='ring'"),
        ({"fc2_fprop": {"num_splits": 0}}, "num_splits=0"),
        ([{}, {}], "2 entries"),
    ],
)
def test_bad_configurations_name_themselves(ub_cfgs, message):
    with pytest.raises(ValueError, match=message):
        te.initialize_ub([8, 8], 2, ub_cfgs=ub_cfgs)


def slowest_rank_decides(group, device, folder):
    os.environ["DISTFP8_CACHE_DIR"] = str(folder / str(group.rank()))
    workspace, calls = Workspace.of(group), []
    runs = {"even": lambda: time.sleep(0.005), "uneven": lambda: calls.append(time.sleep(0.03 * group.rank()))}
    times, stored = tuning.timed("a problem", runs, workspace, torch.device(device))
    assert not stored and times["uneven"] >= 30_000 and calls
    calls.clear()
    assert tuning.timed("a problem", runs, workspace, torch.device(device)) == (times, True) and not calls
    for path in folder.glob("0/*") if group.rank() == 0 else ():
        assert json.loads(path.read_text())["microseconds"] == times
        path.write_text('{"microseconds": {"even": "')
    assert not tuning.timed("a problem", runs, workspace, torch.device(device))[1]
    return times


def test_timings_are_shared_stored_and_rebuilt_when_damaged(ranks, tmp_path):
    first, second = ranks.run(2, slowest_rank_decides, tmp_path)
    assert first == second


def stored_time(value):
    return f'{{"microseconds": {{"only": {value}}}}}'.encode()


def rebuilt_after_damage(group, device, folder):
    os.environ["DISTFP8_CACHE_DIR"] = str(folder)
    workspace, rebuilt = Workspace.of(group), []

    def was_stored():
        return tuning.timed("a problem", {"only": lambda: None}, workspace, torch.device(device))[1]

    def replaced_by(make):
        return lambda path: (path.unlink(), make(path))

    contents = [b"", b"\xff\xfe\x00\x80", b"[" * 200_000, b"null", b'{"microseconds": 3}', b'{"microseconds": {}}']
    contents += map(stored_time, ["NaN", "Infinity", "1.5", "true", "0", "-4", '"7"', "[7]", 2**64, "9" * 5000])
    damages = [lambda path, content=content: path.write_bytes(content) for content in contents]
    damages += [replaced_by(lambda path: path.mkdir()), replaced_by(lambda path: path.symlink_to(path))]
    damages += [lambda path: path.chmod(0)] * (os.geteuid() != 0)
    assert not was_stored()
    for damage in damages:
        if group.rank() == 0:
            damage(*folder.iterdir())
        rebuilt.append(not was_stored() and was_stored())
    if group.rank() == 0:
        replaced_by(lambda path: (path / "kept").mkdir(parents=True))(*folder.iterdir())
    assert not was_stored() and not was_stored()
    return rebuilt


def test_any_damage_to_stored_timings_is_repaired_or_passed_over(ranks, tmp_path):
    first, second = ranks.run(2, rebuilt_after_damage, tmp_path)
    assert all(first) and first == second, first
    (in_its_place,) = tmp_path.iterdir()
    assert (in_its_place / "kept").is_dir()


def tuned_layer(group, device, folder):
    os.environ["DISTFP8_CACHE_DIR"] = str(folder)
    (x, dy), workspace = tokens(group, device, 64, 48), Workspace.of(group)
    want = run(mlp(group, device, 48, **OFF), x, dy, "current")
    # Ranks that share a GPU would not time anything.
    workspace._transports = {key: chosen._replace(shares_gpu=False) for key, chosen in workspace._transports.items()}
    got = run(layer := mlp(group, device, 48), x, dy, "current")
    assert max(error(got[name], value) for name, value in want.items()) < 5e-3
    text = explained(layer)
    userbuffers.free(group)
    return text


@pytest.mark.gpu
def test_gpu_ranks_time_the_candidates_and_take_one_choice(pools, tmp_path):
    first, second = pools["cuda"].run(2, tuned_layer, tmp_path)
    assert first == second and first.count("(timed: ") == 4 == first.count(", none ") == len(list(tmp_path.iterdir()))


def faulty_peer(group, device, method, gathers, fault):
    """Rank 1 passes the hosts' comparison, as under graph replay, and then misbehaves."""
    ones = torch.ones(3 * 64, 32, device=device).to(torch.float8_e4m3fn)
    scale, rank = torch.ones((), device=device), group.rank()
    transport, product = (
        Workspace.of(group).transport(ones.device),
        Product(QuantizedMatrix(ones, scale), None, torch.float32, True),
    )

    def call(rows):
        if gathers:
            return gather_then_multiply(QuantizedMatrix(ones[:rows], scale), product, transport, OverlapMethod(method))
        return multiply_then_scatter(
            QuantizedMatrix(ones[: 3 * rows], scale), product, transport, OverlapMethod(method)
        ).wait()

    assert call(64).eq(32 if gathers else 96).all()
    userbuffers.check(group)
    os.environ["UB_TIMEOUT"] = "1"
    if rank != 1:
        out = call(64)
        assert (out[64:128] if gathers else out).isnan().all()
        for later in (lambda: userbuffers.check(group), lambda: userbuffers.all_gather(ones, group)):
            with pytest.raises(userbuffers.PeerError, match=f"Rank 1 {fault}"):
                later()
    elif fault == "sent another shape":
        time.sleep(0.3)
        call(32)
    os.environ["UB_TIMEOUT"] = "60"
    userbuffers.free(group)


@pytest.mark.parametrize("fault", ["did not send its data within UB_TIMEOUT=1", "sent another shape"])
@pytest.mark.parametrize(("method", "gathers"), [(ATOMIC, True), (ATOMIC, False), (RING, True)])
def test_a_faulty_peer_gives_nan_and_an_error_that_names_it(ranks, method, gathers, fault):
    ranks.run(3, faulty_peer, method, gathers, fault)


def replayed(group, device, options):
    te.initialize_ub([1, 1], 1, ub_cfgs=dict.fromkeys(GEMMS, options))
    layer, (x, dy), graph = mlp(group, device), tokens(group, device, 130), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda.synchronize()
        run(layer, x, dy, "current")
    with torch.cuda.graph(graph, stream=stream):
        captured = run(layer, x, dy, "current")
    for count in (5, 20000, 130):  # other calls come between the replays, and one grows the workspace
        run(layer, *tokens(group, device, count), "current")
        x.copy_(tokens(group, device, 130)[0])
        graph.replay()
        assert all(torch.equal(captured[name], value) for name, value in run(layer, x, dy, "current").items())
    te.initialize_ub([1, 1], 1)
    userbuffers.free(group)


@pytest.mark.gpu
@pytest.mark.parametrize("config", [0, 1, 2, 5])
def test_a_captured_layer_replays_among_other_calls(pools, config):
    pools["cuda"].run(2, replayed, CONFIGS[config][0])
