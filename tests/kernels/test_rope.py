import random

import pytest
import torch

from distfp8.functional.rope import join_heads, split_heads
from distfp8.kernels import rope as kernels
from distfp8.kernels.rope import Angles, Parts, join_reference, split_reference
from tests.helpers import error, opcheck, same_bits

ROUNDING = {torch.float32: 5e-7, torch.float16: 5e-4, torch.bfloat16: 4e-3}


def strided(rng, shape, dtype, device, aligned):
    """Its dimensions lie in a random order, with gaps."""
    order = rng.sample(range(len(shape) - aligned), len(shape) - aligned) + [len(shape) - 1] * aligned
    margins = [rng.choice([0, 1]) for _ in order[:-1]] + [rng.choice([0, 8] if aligned else [0, 1, 3])]
    stored = torch.randn([shape[dim] + margin for dim, margin in zip(order, margins)]).to(device, dtype)
    return stored[tuple(slice(margin, None) for margin in margins)].movedim(tuple(range(len(shape))), tuple(order))


def random_case(rng, dtype, device, aligned):
    """The mixed tensor, gradients for its parts, the `Parts` and their angles."""
    tokens, batch, groups = rng.choice([0, 1, 5, 37, 70]), rng.choice([1, 2, 3]), rng.choice([1, 2, 3, 8])
    leading, token_dim = rng.choice([((tokens,), 0), ((tokens, batch), 0), ((batch, tokens), 1)])
    channels = rng.choice([16, 64, 80, 128, 128, 528] if aligned else [2, 7, 20, 33, 128])
    heads = rng.choice([[groups], *[[groups * share, groups, groups] for share in (1, 4, 13)]])
    if channels > 128:
        leading = tuple(min(size, 5) for size in leading)
    parts, angles = Parts(rng.choice([1, groups]), token_dim, rng.choice([False, True]), heads), []
    for _ in range(rng.choice([0, 1, 1, 2])):
        step = 16 if aligned else 2
        width = step * rng.choice([channels // step, rng.randint(0, channels // step)])
        table = strided(rng, (80, 1, 1, width), torch.float32, device, False).mul_(rng.choice([1, 1e3, 1e6]))
        shape = [size if dim == token_dim else rng.choice([1, size]) for dim, size in enumerate(leading)]
        positions = torch.randint(80, shape, device=device)
        angles += [table, rng.choice([None, positions, positions.t().contiguous().t()])]
    mixed, *grads = (strided(rng, (*leading, n, channels), dtype, device, aligned) for n in (sum(heads), *heads))
    return mixed, grads, parts, angles


def exact(tensors):
    return [t if t is None else t.cpu().double() if t.is_floating_point() else t.cpu() for t in tensors]


@pytest.mark.parametrize("dtype", ROUNDING)
@pytest.mark.parametrize("aligned", [True, False])
@pytest.mark.parametrize("direction", ["split", "join"])
def test_random_cases_are_rounded_once(device, dtype, aligned, direction):
    rng = random.Random(f"{dtype} {aligned} {direction}")
    for number in range(25):
        mixed, grads, parts, angles = random_case(rng, dtype, device, aligned)
        if direction == "split":
            got = split_heads(mixed, angles, *parts)
            want = split_reference(*exact([mixed]), parts, Angles.of(exact(angles)))
        else:
            got = [join_heads(grads[0], [*grads[1:], *angles], *parts)]
            want = [join_reference(exact(grads), parts, Angles.of(exact(angles)))]
        case = f"case {number}: {list(mixed.shape)}, {parts}, tables {[list(table.shape) for table in angles[::2]]}"
        for index, (ours, theirs) in enumerate(zip(got, want, strict=True)):
            assert ours.dtype == dtype and ours.is_contiguous() and ours.shape == theirs.shape, case
            limit = ROUNDING[dtype] if angles and index < 2 else 0
            excess = (ours.cpu() - theirs).abs() - limit * theirs.abs() - (2e-6 if limit else 0)
            assert (excess <= 0).all(), f"{case}: result {index} is too far off by {excess.max()}"


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_join_adds_up_terms_and_rounds_once(dtype):
    rng = random.Random(str(dtype))
    for number in range(25):
        _, grads, parts, angles = random_case(rng, dtype, "cuda", True)
        shapes = [(*x.shape[:-2], x.shape[-2] * rng.choice([1, 2, 5]), x.shape[-1]) for x in grads]
        terms = [strided(rng, shape, rng.choice([dtype, torch.float32]), "cuda", True) for shape in shapes]
        sums = [x.unflatten(-2, (heads, -1)).sum(-2) for x, heads in zip(exact(terms), parts.heads)]
        got = kernels.join_heads(terms, parts, Angles.of(angles), dtype)
        want = join_reference(sums, parts, Angles.of(exact(angles)))
        assert got.dtype == dtype and ((got.cpu() - want).abs() <= ROUNDING[dtype] * want.abs() + 5e-6).all(), number


def test_the_join_is_the_transpose_of_the_split():
    rng = random.Random(0)
    for _ in range(30):
        mixed, grads, parts, angles = random_case(rng, torch.float64, "cpu", False)
        angles = Angles.of(exact(angles))
        (want,) = torch.autograd.grad(split_reference(mixed.requires_grad_(), parts, angles), mixed, grads)
        assert error(join_reference(grads, parts, angles), want) < 1e-14


@pytest.mark.parametrize("channels", [32, 34])
def test_an_overflow_reaches_its_own_pair_and_no_other(device, channels):
    mixed, table = torch.randn(2, 3, channels, device=device).half(), torch.randn(2, 1, 1, 16, device=device)
    mixed[1, :, 3], mixed[0, :, 20] = torch.inf, torch.nan
    q, k, v = split_heads(mixed, [table, None], *Parts(1, 0, False, [1, 1, 1]))
    for t in (q, k):
        assert (~t.isfinite()).nonzero().tolist() == [[0, 0, 20], [1, 0, 3], [1, 0, 11]]
    assert same_bits(v, mixed[:, 2:])


@pytest.mark.parametrize("rotates", [False, True])
def test_opcheck(device, rotates):
    mixed, parts = torch.randn(2, 5, 8, 16, device=device).transpose(0, 1), Parts(2, 0, False, [4, 2, 2])
    table, positions = torch.randn(9, 1, 1, 16, device=device), torch.randint(9, (5, 1), device=device)
    angles = [table, None, table[..., :8], positions] if rotates else []
    opcheck(split_heads, (mixed, angles, *parts))
    q, *rest = mixed.split([4, 2, 2], 2)
    opcheck(join_heads, (q, [*rest, *angles], *parts))
