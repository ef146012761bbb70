"""However it was saved, a checkpoint loads as every rank held it, or is refused with nothing changed."""

import copy
import random
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.staging import BlockingAsyncStager
from torch.distributed.tensor.parallel import parallelize_module

import distfp8 as te
from distfp8.serialization.pieces import checksum
from tests.helpers import error, same_bits
from tests.serialization.killed_saves import job, step_in
from tests.serialization.test_sharded import adam, grid, save, scaling_of
from tests.serialization.test_sharded_files import SAMPLE, sample_model, sample_steps

pytestmark = pytest.mark.filterwarnings("ignore:(torch.distributed is (disabled|unavailable)|Detected an existing)")


def save_atomically(folder, group, model, optimizer=None, **extra):
    te.save_sharded_checkpoint(folder, model, optimizer, extra, process_group=group)


savers = pytest.mark.parametrize("saver", [save, save_atomically])


def tensors_of(model, optimizer):
    moments = [value for state in optimizer.state.values() for value in state.values()]
    return [each.detach().clone() for each in (*model.state_dict().values(), *moments)]


def all_same(got, want):
    return len(got) == len(want) and all(map(same_bits, got, want))


def trained(seed, device="cpu"):
    torch.manual_seed(seed)
    model, optimizer = sample_model(None, device)
    sample_steps(model, optimizer, device, te.recipe.DelayedScaling(amax_history_len=2))
    return model, optimizer


def flip(path, place, bit=0x40):
    data = bytearray(path.read_bytes())
    data[place] ^= bit
    path.write_bytes(data)


@savers
@pytest.mark.parametrize("seed", range(2))
def test_a_flipped_bit_is_refused_with_nothing_changed_unless_nothing_depends_on_it(tmp_path, saver, seed):
    saver(tmp_path, None, *trained(0), step=7)
    want, choose, refusals = tensors_of(*trained(0)), random.Random(seed), 0
    paths, fresh = [*tmp_path.glob("*.distcp"), *[tmp_path / ".metadata"] * (saver is save_atomically)], trained(1)
    for _ in range(20):
        path, (model, optimizer) = choose.choice(paths), copy.deepcopy(fresh)
        flip(path, *(where := (choose.randrange(path.stat().st_size), 1 << choose.randrange(8))))
        try:
            assert te.load_sharded_checkpoint(tmp_path, model, optimizer) == {"step": 7}
            assert all_same(tensors_of(model, optimizer), want)
        except ValueError as raised:
            assert "damaged" in str(raised) and all_same(tensors_of(model, optimizer), tensors_of(*fresh))
            refusals += 1
        flip(path, *where)
    assert refusals >= 5


@savers
def test_a_flipped_weight_is_noticed_where_torch_computes_no_crc(tmp_path, saver, device):
    model, _ = trained(0, device)
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        saver(tmp_path, None, model)
    te.load_sharded_checkpoint(tmp_path, model)
    (path,) = tmp_path.glob("*.distcp")
    flip(path, path.read_bytes().index(bytes(model[0].weight.detach().cpu().view(torch.uint8)[1].tolist())))
    with pytest.raises(ValueError, match=r"model\.0\.weight .* does not match its checksum"):
        te.load_sharded_checkpoint(tmp_path, model)


def test_a_flipped_weight_is_noticed_in_a_folder_without_checksums(tmp_path):
    folder, (model, _) = Path(shutil.copytree(SAMPLE, tmp_path / "copy")), sample_model(None, "cpu")
    te.load_sharded_checkpoint(folder, model)
    row = bytes(model[0].weight.detach().view(torch.uint8)[0].tolist())
    (path,) = [path for path in folder.glob("*.distcp") if row in path.read_bytes()]
    flip(path, path.read_bytes().index(row))
    with pytest.raises(ValueError, match="does not match its checksum"):
        te.load_sharded_checkpoint(folder, model)


def test_a_checksum_sees_every_byte_and_its_place_and_never_changes(device):
    data = (torch.arange(3 * 2**20 + 3) % 251).to(device, torch.uint8)
    assert checksum(data) == -5611766438316913635
    assert checksum(data[1:]) == checksum(data[1:].clone()) and checksum(data[:0]) == 0
    assert checksum(data[:12].view(3, 4).t()) == checksum(data[:12].view(3, 4).t().contiguous())
    changed = [data.roll(4), torch.cat([*data[: 2**21].chunk(2)[::-1], data[2**21 :]])]
    changed += [data.index_fill(0, torch.tensor(at, device=device), 255) for at in (0, 2**20 - 1, 2**20, -1)]
    assert len({checksum(each) for each in (data, *changed)}) == 7


def save_two_steps(group, device, folder, frozen, writer):
    """With `frozen`, only the step's number changes."""
    for step in (1, 2):
        state = te.sharded_state_dict(*job(group, 1 if frozen else step)) | {"step": step}
        dcp.save(state, storage_writer=dcp.FileSystemWriter(folder / str(step), **writer), process_group=group)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("writer", [{}, {"thread_count": 2}], ids=["a file a rank", "two"])
def test_a_mixture_of_two_saves_never_loads(ranks, tmp_path, frozen, writer):
    ranks.run(2, save_two_steps, tmp_path, frozen, writer)
    names = sorted(path.name for path in (tmp_path / "2").iterdir())
    overwritten = [[name for name in names if name.startswith(start)] for start in ("__0", "__1", "__", ".")]
    for index, chosen in enumerate(overwritten + ([] if frozen else [[name] for name in names])):
        mixed = shutil.copytree(tmp_path / "1", tmp_path / f"mixed-{index}")
        for name in chosen:
            shutil.copy(tmp_path / "2" / name, mixed)
        with pytest.raises(ValueError, match="interrupted"):
            step_in(mixed)


def test_a_state_and_a_cached_plan_can_serve_several_saves(tmp_path):
    class Planner(dcp.DefaultSavePlanner):
        """Its name is the key of its cache."""

    model = te.Linear(4, 4, device="cpu")
    state = te.sharded_state_dict(model)
    for step in (1, 2):
        nn.init.constant_(model.weight, step)
        dcp.save(state, checkpoint_id=tmp_path, planner=Planner(enable_plan_caching=True))
        te.load_sharded_checkpoint(tmp_path, loaded := te.Linear(4, 4, device="cpu"))
        assert same_bits(loaded.weight, model.weight)


def one_file_is_damaged(group, device, folder):
    model = te.Linear(64, 64, parallel_mode="column", tp_group=group, bias=False, device=device)
    save_atomically(folder, group, model)
    if group.rank() == 1:
        path = next(folder.glob("*-1.distcp"))
        flip(path, path.read_bytes().index(bytes(model.weight.detach().cpu().view(torch.uint8)[3].tolist())))
    nn.init.zeros_(model.weight)
    with pytest.raises(ValueError, match="checksum"):
        te.load_sharded_checkpoint(folder, model, process_group=group)
    assert not model.weight.any()


def test_one_ranks_damaged_file_leaves_every_rank_as_it_was(ranks, tmp_path):
    ranks.run(2, one_file_is_damaged, tmp_path)


def stage(device, seed, unlike):
    """Two stages of two tensor-parallel ranks, with equal names. `unlike` ones also have other shapes and splits."""
    second, group = dist.get_rank() // 2, grid(device, 2).get_group("tp")
    torch.manual_seed(2 * seed + second)
    layers = [te.Linear(8, 8, parallel_mode="row" if unlike and second else "column", tp_group=group, device=device)]
    model = nn.Sequential(*layers, te.Linear(4, 4 + unlike * second, device=device), nn.LayerNorm(4, device=device))
    optimizer = adam(model)
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    optimizer.step()
    return model, optimizer


def stages_with_equal_names(group, device, folder, unlike):
    saved, loaded = stage(device, 0, unlike), stage(device, 1, unlike)
    with pytest.raises(dcp.CheckpointException, match="differs between ranks that hold it under the same name"):
        save(folder, None, *saved)
    assert not list(folder.iterdir())
    dist.barrier()
    save_atomically(folder, None, *saved)
    te.load_sharded_checkpoint(folder, *loaded)
    assert all_same(tensors_of(*loaded), tensors_of(*saved))
    return saved[0][1].weight.detach().cpu()


@pytest.mark.parametrize("unlike", [False, True])
def test_stages_with_equal_names_are_all_kept_or_refused(ranks, tmp_path, unlike):
    lowest = ranks.run(4, stages_with_equal_names, tmp_path, unlike)[0]
    model = nn.Sequential(te.Linear(8, 8, device="cpu"), te.Linear(4, 4, device="cpu"), nn.LayerNorm(4))
    with pytest.raises(ValueError, match=r"several versions of .*model\.0\.weight"):
        te.load_sharded_checkpoint(tmp_path, model)
    with pytest.warns(UserWarning, match="several versions"):
        te.load_sharded_checkpoint(tmp_path, model, strict=False)
    assert same_bits(model[1].weight, lowest)


def own_statistics(group, device, folder, saver):
    saved, loaded = (nn.BatchNorm1d(4, device=device) for _ in range(2))
    for _ in range(group.rank() + 1):
        saved(torch.randn(8, 4, device=device))
    extra = {"position": group.rank()} if saver is save_atomically else {}
    saver(folder, group, saved, **extra)
    assert te.load_sharded_checkpoint(folder, loaded, process_group=group) == extra
    assert all_same(list(loaded.buffers()), list(saved.buffers()))
    return saved.running_mean.cpu()


@savers
def test_each_rank_gets_back_its_own_buffers_and_another_layout_gets_one_ranks(ranks, tmp_path, saver):
    means = ranks.run(3, own_statistics, tmp_path, saver)
    te.load_sharded_checkpoint(tmp_path, alone := nn.BatchNorm1d(4))
    assert any(same_bits(alone.running_mean, each) for each in means)


SHARDED = {
    "linear": lambda **options: te.Linear(8, 8, parallel_mode="row", **options),
    "embedding": lambda **options: te.VocabParallelEmbedding(8, 8, **options),
    "sinks": lambda **options: te.DotProductAttention(4, 16, softmax_type="learnable", **options),
}


def plain_state_dicts(group, device, folder):
    background = dist.new_group(backend="gloo")
    options = {"process_group": background}
    for name, build in SHARDED.items():
        state = build(tp_group=group, device=device).state_dict()
        for write in (
            lambda state: dcp.save(state, checkpoint_id=folder),
            lambda state: dcp.save({key: value.cpu().clone() for key, value in state.items()}, checkpoint_id=folder),
            lambda state: dcp.async_save(state, checkpoint_id=folder, **options).result(),
            lambda state: dcp.async_save(
                state, checkpoint_id=folder, async_stager=BlockingAsyncStager(), **options
            ).result(),
        ):
            with pytest.raises(dcp.CheckpointException, match=r"one rank's part.*sharded_state_dict"):
                write(state)
        dcp.save({str(group.rank()): state}, checkpoint_id=folder / name)  # under names of their own they are safe
        blank = {key: torch.zeros_like(value) for key, value in state.items()}
        dcp.load({str(group.rank()): blank}, checkpoint_id=folder / name)
        assert all_same(list(blank.values()), list(state.values()))
    dist.destroy_process_group(background)


def test_pytorch_does_not_take_a_tensor_parallel_state_dict_for_a_replica(ranks, tmp_path):
    ranks.run(4, plain_state_dicts, tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == sorted(SHARDED)


def under_ddps_mesh(group, device, folder):
    mesh, model = (
        grid(device, 2),
        te.convert(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.LayerNorm(8)).to(device)),
    )
    parallelize_module(model, mesh["tp"], {"0": te.ColwiseParallel(), "1": te.RowwiseParallel()})
    model = nn.parallel.DistributedDataParallel(model, device_mesh=mesh["dp"])
    model(torch.ones(2, 8, device=device)).sum().backward()
    for write in (lambda: te.save_sharded_checkpoint(folder, model), lambda: te.export_fp8_weights(model, folder)):
        with pytest.raises(ValueError, match=r"0\.weight is missing from the state dict"):
            write()


def test_parameters_that_ddp_took_out_of_the_model_are_missed(ranks, tmp_path):
    ranks.run(4, under_ddps_mesh, tmp_path)


CHECKSUMMED = SAMPLE.with_name("sharded_checkpoint_v1_checksummed")


def write_sample(group, device, folder):
    """Two ranks wrote the sample so, from the older one."""
    model, optimizer = sample_model(group, device)
    extra = te.load_sharded_checkpoint(SAMPLE, model, optimizer, process_group=group)
    save_atomically(folder, group, model, optimizer, rank=group.rank(), **extra)


def read_sample(group, device):
    model, optimizer = sample_model(group, device)
    want = te.load_sharded_checkpoint(CHECKSUMMED, model, optimizer, process_group=group)
    assert same_bits(scaling_of(model)["1.fc2_fp8_amax_history"], want["history"])
    assert error(sample_steps(model, optimizer, device), want["output"]) < 1e-4
    model[1].activation = "geglu"
    with pytest.raises(ValueError, match="saved with activation='swiglu'"):
        te.load_sharded_checkpoint(CHECKSUMMED, model, process_group=group)
    return want["rank"]


@pytest.mark.parametrize("members", [1, 2, 4])
def test_the_stored_sample_continues(ranks, members):
    assert ranks.run(members, read_sample) == ([0, 1] if members == 2 else [0] * members)
