import random

import pytest
import torch

import distfp8 as te
from tests.context_parallel.cases import group_for
from tests.helpers import GROUPS, error


def round_trips(group, device, mode="p2p"):
    rng, group = random.Random(0), group_for(group, mode)
    for _ in range(12):
        lengths, multiple = (
            [rng.choice([0, 1, rng.randrange(40)]) for _ in range(rng.choice([1, 2, 9]))],
            rng.choice([1, 4]),
        )
        order, dim = rng.choice(["balanced", "contiguous"]), rng.choice([0, 1, -1])
        layout = te.SequenceLayout(torch.tensor(lengths), group, order=order, multiple_of=multiple)
        whole = torch.randn(sum(lengths), 2, 3, device=device).movedim(0, dim)
        part = layout.shard(whole, dim, fill=7).requires_grad_()
        assert part.shape[dim] == layout.local_length and layout.local_length % multiple == 0
        again = layout.unshard(part, dim)
        assert torch.equal(again, whole)
        again.backward(whole)
        assert torch.equal(part.grad, layout.shard(whole, dim))
        assert torch.equal(layout.positions.cpu(), layout.shard(torch.cat([torch.arange(n) for n in lengths])))

        t, table = torch.randn(sum(lengths), 2, 8, device=device), te.RotaryPositionEmbedding(8)(40)
        want = layout.shard(te.apply_rotary_pos_emb(t, table, "thd", cu_seqlens=torch.tensor([0, *lengths]).cumsum(0)))
        for name, shaped in [("thd", lambda x: x), ("sbhd", lambda x: x[:, None]), ("bshd", lambda x: x[None])]:
            assert (
                error(te.apply_rotary_pos_emb(shaped(layout.shard(t)), table, name, layout=layout), shaped(want)) < 1e-6
            )


@pytest.mark.parametrize("members", GROUPS[:3])
def test_shard_unshard_positions_and_rotation_agree(ranks, members):
    ranks.run(members, round_trips)


def test_a_pair_of_groups_works_as_one(ranks):
    ranks.run(4, round_trips, "a2a+p2p")


def alone(group, device):
    """Only one rank makes it, so any communication would hang."""
    return group.rank() != 1 or te.SequenceLayout(12, group).shard(torch.arange(12)).tolist()


def test_making_a_layout_is_local_and_even_lengths_give_two_chunks(ranks):
    assert ranks.run(3, alone)[1] == [2, 3, 8, 9]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"lengths": []}, r"lengths=\[\]"),
        ({"lengths": [3, -1]}, "from 0 up"),
        ({"lengths": [2.5]}, "an integer"),
        ({"lengths": 4, "order": "striped"}, "order='striped'"),
        ({"lengths": 4, "multiple_of": 0}, "multiple_of=0"),
    ],
)
def test_bad_arguments_name_themselves(arguments, message):
    with pytest.raises(ValueError, match=message):
        te.SequenceLayout(**arguments)


def evaluated_first(group, device):
    x = torch.ones(63, device=device, requires_grad=True)
    with torch.inference_mode():
        (layout := te.SequenceLayout([9] * 7, group)).shard(x)
    (layout.shard(x) * layout.positions.to(device)).sum().backward()
    return x.grad.sum().item()


def test_a_layout_from_inference_mode_can_train(ranks):
    assert sum(ranks.run(2, evaluated_first)) == 7 * sum(range(9))


def test_a_tensor_of_another_length_is_refused():
    with pytest.raises(ValueError, match=r"shape \[5\], but the layout has 4 tokens"):
        te.SequenceLayout([1, 3]).shard(torch.ones(5))
