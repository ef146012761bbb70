"""An export holds every weight that its config describes, whichever ranks held them, or it is refused."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

transformers = pytest.importorskip("transformers")

import distfp8 as te  # noqa: E402
from distfp8.huggingface import export_stages  # noqa: E402
from tests.helpers import error  # noqa: E402
from tests.huggingface.test_export import INPUTS, exported, loaded, read, same  # noqa: E402
from tests.huggingface.tiny_models import tiny  # noqa: E402
from tests.serialization.test_sharded import grid  # noqa: E402


def cut(model, stage, hole):
    """The first or the second of two stages."""
    model.model.layers[1 - stage] = hole()
    if stage == 0:
        model.model.norm, model.lm_head = hole(), hole()
    else:
        model.model.embed_tokens = hole()
    return model


def nothing():
    return None


def export_stage(group, device, folder, hole, fsdp, options):
    model = cut(te.convert(tiny(device, **options)), dist.get_rank() // 2, hole)
    if fsdp:
        fully_shard(model, mesh=grid(device, 2)["tp"])
    te.export_fp8_weights(model, folder)
    return (folder / "config.json").exists()


@pytest.mark.parametrize(
    ("hole", "fsdp", "options"),
    [
        (nn.Identity, False, {}),
        (nothing, True, {"tie_word_embeddings": False}),
        (nothing, False, {"kind": "mixtral", "num_local_experts": 2}),
    ],
    ids=["tied", "fsdp2", "experts"],
)
def test_stages_export_as_the_whole_model(ranks, device, tmp_path, hole, fsdp, options):
    assert all(ranks.run(4, export_stage, tmp_path / "stages", hole, fsdp, options))
    assert same(read(tmp_path / "stages"), exported(te.convert(tiny(device, **options)), tmp_path / "whole"))


def plain_model(device, layers):
    model = nn.ModuleDict()
    for index in layers:
        torch.manual_seed(index)
        model[str(index)] = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8))
    return model.to(device)


def export_plain(group, device, folder, stages):
    model = plain_model(device, [index for index in range(4) if index % stages == dist.get_rank() % stages])
    for each in model.values() if dist.get_rank() >= stages else ():
        each[1].running_mean += 1  # which replicas need not agree on
    dist.barrier(group)
    te.export_fp8_weights(model, folder)


@pytest.mark.parametrize("stages", [1, 2, 4])
def test_the_stages_of_any_module_export_as_the_whole(ranks, device, tmp_path, stages):
    ranks.run(4, export_plain, tmp_path / "stages", stages)
    got, want = read(tmp_path / "stages"), exported(plain_model(device, range(4)), tmp_path / "whole")
    assert same(got, want)


def refused(group, device, folder, fault):
    stage = dist.get_rank() // 2
    model = plain_model(device, [stage])[str(stage)] if fault == "differs" else cut(tiny(device), stage, nothing)
    if fault == "lacks":
        model.model.layers = nn.ModuleList([model.model.layers[stage]])
    if fault == "Inf or NaN" and stage:
        model.model.norm.weight.data[0] = torch.nan
    dist.barrier(group)
    with pytest.raises((ValueError, RuntimeError), match=fault):
        te.export_fp8_weights(model, folder)


@pytest.mark.parametrize("fault", ["differs", "lacks", "Inf or NaN", "already holds"])
def test_every_rank_hears_why_the_stages_cannot_be_joined(ranks, tmp_path, fault):
    before = [tmp_path / "config.json"] if fault == "already holds" else []
    for path in before:
        path.touch()
    ranks.run(4, refused, tmp_path, fault)
    assert list(tmp_path.iterdir()) == before


def in_turn(group, device, folder, first, stages):
    """One rank has given up waiting before the other calls. Returns its error."""
    model, failure = plain_model(device, [dist.get_rank() % stages]), ""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(export_stages, "_FOR_OTHERS", 0)
        patch.setattr(export_stages, "_FOR_RANK_0", 0)
        for turn in (first, 1 - first):
            try:
                if turn == dist.get_rank():
                    te.export_fp8_weights(model, folder)
            except ValueError as raised:
                failure = str(raised)
            dist.barrier(group)
    return failure


@pytest.mark.parametrize("first", [0, 1])
def test_a_stage_that_misses_the_meeting_is_an_error_and_a_replica_is_not(ranks, tmp_path, first):
    assert ranks.run(2, in_turn, tmp_path / "replicas", first, 1) == ["", ""]
    assert "0.0.weight" in read(tmp_path / "replicas")[0]
    assert "barrier" in ranks.run(2, in_turn, tmp_path / "stages", first, 2)[1 - first]


def export_alone(group, device, folder):
    with pytest.raises(ValueError, match=r"lacks lm_head\.weight.*every rank must call"):
        te.export_fp8_weights(cut(tiny(device), 0, nn.Identity), folder)


def test_one_stage_alone_is_refused(ranks, device, tmp_path):
    export_alone(None, device, tmp_path)
    ranks.settings["UB_TIMEOUT"] = "0.2"
    ranks.run(1, export_alone, tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_part_of_a_weight_is_refused(tmp_path):
    model = tiny()
    model.model.layers[0].mlp.up_proj = nn.Linear(72, 40, bias=False)
    with pytest.raises(ValueError, match=r"up_proj.weight has shape \[40, 72\], but the model's config"):
        te.export_fp8_weights(model, tmp_path)


@pytest.mark.parametrize("config_ties", [True, False])
def test_the_head_is_kept_where_the_config_is_wrong_about_tying(tmp_path, config_ties):
    model = tiny(initializer_range=0.02, tie_word_embeddings=config_ties)
    embedding = model.model.embed_tokens.weight
    model.lm_head.weight = nn.Parameter(torch.randn_like(embedding)) if config_ties else embedding
    state, config = exported(model, tmp_path)
    assert "lm_head.weight" in state and not config["tie_word_embeddings"]
    assert error(loaded(tmp_path)(INPUTS).logits, model(INPUTS).logits) < 0.1


class Scaled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def test_converted_subclasses_are_quantized_and_transposed_weights_are_not(tmp_path):
    layers = {"first": Scaled(32, 48), "second": transformers.Conv1D(16, 48), "lm_head": nn.Linear(16, 64)}
    model = te.convert(nn.ModuleDict(layers))
    state, config = exported(model, tmp_path)
    assert set(state) == {*model.state_dict(), "first.weight_scale"}
    assert torch.equal(state["second.weight"], model["second"].weight.bfloat16())
    assert sorted(config["quantization_config"]["ignore"]) == ["lm_head", "second"]
