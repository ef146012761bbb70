"""A plan does what its pass would, for as long as its key and its guards say so."""

import random
import weakref

import pytest
import torch

from tests.helpers import same_bits
from userbuffers import builder, plan, settings


def some_view(rng, shape):
    """A call that a buffer and a tensor of this shape both take."""
    dims = len(shape)
    dim, other, order = rng.randrange(dims), rng.randrange(dims), rng.sample(range(dims), dims)
    size = shape[dim]
    start, factor = rng.randrange(size), rng.choice([n for n in range(1, size + 1) if size % n == 0])
    before = (slice(None),) * dim
    views = [
        lambda x: x.transpose(dim, other),
        lambda x: x.narrow(dim - dims, start, 1),
        lambda x: x.permute(order),
        lambda x: x[(*before, slice(start, None))],
        lambda x: x[(*before, None)],
        lambda x: x[..., :-1] if shape[-1] > 1 else x,
        lambda x: x.unflatten(dim, (factor, -1)),
        lambda x: x.flatten(min(dim, other), max(dim, other)),
        lambda x: x.reshape(-1, size),
        lambda x: x.split_with_sizes([start, size - start], dim)[1],
        lambda x: x.contiguous().view(torch.int32).view(torch.float32),
        lambda x: x.to(torch.float64).float(),
        lambda x: x.clone().add_(x),
    ]
    return rng.choice(views + [lambda x: x[(*before, start)], lambda x: x.unbind()[-1]] * (dims > 1))


def test_a_buffer_has_the_views_of_a_tensor(device):
    rng = random.Random(0)
    for _ in range(300):
        whole = torch.randn(2, 4 * 6 * 5 + 3, device=device)
        offset, views = rng.randrange(4), []
        first, second = (row[offset : offset + 120].view(4, 6, 5) for row in (whole[0].clone(), whole[1].clone()))
        want = second
        for _ in range(rng.randrange(1, 7)):
            views.append(some_view(rng, want.shape))
            want = views[-1](want)

        def chain(_config, tensors, views=views):
            (x,) = tensors
            for view in views:
                x = view(x)
            return x, x.clone()

        built = plan.build(chain, None, (first,))
        assert all(same_bits(got, want) for got in built.run((second,)))


class Doubling:
    """A pass that counts its builds."""

    def __init__(self):
        self.builds = 0

    def __call__(self, _config, tensors):
        self.builds += 1
        settings.ALLREDUCE()
        return (tensors[0].clone().add_(tensors[0]),)

    def rebuilds_for(self, x, config=None, other=None):
        before = self.builds
        assert same_bits(plan.run(self, config, (x, other))[0], x + x)
        return self.builds > before


def test_each_part_of_the_key_makes_a_plan_of_its_own(device):
    doubling, x = Doubling(), torch.randn(64, device=device)
    square = x[:16].view(4, 4)
    others = [x[:20].view(5, 4), square.t(), square.double(), square.view(torch.int32), x[1:17].view(4, 4)]
    assert doubling.rebuilds_for(square) and not doubling.rebuilds_for(x[16:32].view(4, 4))
    assert all(doubling.rebuilds_for(each) for each in others)
    assert doubling.rebuilds_for(square, config=1) and doubling.rebuilds_for(square, other=x)
    assert not any(doubling.rebuilds_for(each) for each in (square, *others))
    if device == "cuda":
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            assert doubling.rebuilds_for(square)
        assert doubling.rebuilds_for(square.cpu())


def test_a_plan_ends_with_a_setting_that_it_read(monkeypatch):
    doubling, x = Doubling(), torch.randn(3)
    assert doubling.rebuilds_for(x)
    monkeypatch.setenv(settings.TRANSPORT.name, "host")
    assert not doubling.rebuilds_for(x)
    monkeypatch.setenv(settings.ALLREDUCE.name, "two_shot")
    assert doubling.rebuilds_for(x) and not doubling.rebuilds_for(x)


def test_a_build_sees_one_value_of_each_guard():
    values, seen = iter(range(10)), []

    def reading(_config, _tensors):
        seen.extend(plan.guarded(values.__next__) for _ in range(2))
        return ()

    assert plan.build(reading, None, (torch.ones(1),)).guards == ((values.__next__, 0),) and seen == [0, 0]


def test_the_oldest_plans_go(monkeypatch):
    plan.forget_all()
    monkeypatch.setattr(plan, "MOST_PLANS", 4)
    doubling = Doubling()
    assert all(doubling.rebuilds_for(torch.randn(size)) for size in range(1, 7))
    assert [doubling.rebuilds_for(torch.randn(size)) for size in (6, 3, 2)] == [False, False, True]


def test_a_plan_holds_none_of_its_tensors():
    x = torch.randn(3)
    (y,) = plan.run(Doubling(), None, (x,))
    references = weakref.ref(x), weakref.ref(y)
    del x, y
    assert not any(each() is not None for each in references)


STRAY = torch.ones(3)


@pytest.mark.parametrize(
    ("work", "cause"),
    [
        (lambda x: torch.relu(x), "must be Tensor, not Buffer"),
        (lambda x: x + x, "unsupported operand"),
        (lambda x: x if x else None, "cannot depend on a tensor's values"),
        (lambda x: x.add_(STRAY), "only its own arguments"),
    ],
)
def test_work_that_a_plan_would_lose_is_refused(work, cause):
    with pytest.raises(TypeError, match=cause):
        plan.run(lambda _, tensors: (work(tensors[0]),), None, (torch.ones(3),))
    assert plan.building.get() is None


def test_a_pass_that_needs_tensors_runs_once_on_them():
    ran, ready = [], []

    def growing(_config, tensors):
        plan.call(ran.append, None)
        if not ready:
            plan.needs_tensors()
            ready.append(type(tensors[0]))
        return (tensors[0].clone(),)

    for calls in (1, 2, 3):
        assert same_bits(plan.run(growing, None, (x := torch.randn(3),))[0], x) and len(ran) == calls
    assert ready == [torch.Tensor]


@pytest.mark.parametrize("elements", [5, builder.SMALL_BYTES // 4, builder.SMALL_BYTES // 4 + 1])
def test_scratch_buffers_do_not_overlap(device, elements):
    def reversing(_config, tensors):
        copies, out = [row.clone() for row in tensors[0]], tensors[0].new_empty(tensors[0].shape)
        for i, copy in enumerate(reversed(copies)):
            out[i] = copy
        return (out,)

    for _ in range(2):
        x = torch.randn(6, elements, device=device)
        assert same_bits(plan.run(reversing, None, (x,))[0], x.flip(0))
