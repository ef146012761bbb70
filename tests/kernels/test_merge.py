import random

import torch

from distfp8.kernels.attention.merge import accumulate
from distfp8.kernels.attention.rows import Rows
from tests.helpers import error


def test_random_sums_and_merges_match_the_formula(device):
    rng = random.Random(0)
    for _ in range(80):
        batch, heads, channels = rng.choice([1, 3]), rng.choice([1, 5]), rng.choice([1, 12, 64, 128, 300])
        index = (
            torch.arange(rng.randrange(30), 50)
            if rng.random() < 0.5
            else torch.randperm(50)[: rng.randint(1, 50)].sort()[0]
        )
        rows, dtype = (
            Rows(range(i, i + 1) for i in index.tolist()),
            rng.choice([torch.bfloat16, torch.float16, torch.float32]),
        )
        total, skip = torch.randn(batch, 50, heads, channels), rng.choice([0, 1, 8])
        part = torch.randn(batch, heads, len(index), channels + skip).to(device, dtype)[..., skip:].transpose(1, 2)
        lses = [torch.randn(batch, heads, n) * rng.choice([1, 1e4]) for n in (50, len(index))]
        for lse in lses:
            lse[torch.rand_like(lse) < 0.3] = -torch.inf
        want, want_lse, got, got_lse = (
            total.double(),
            lses[0].double(),
            total.to(device, copy=True),
            lses[0].to(device, copy=True),
        )
        if rng.random() < 0.3:
            accumulate(got, part, rows)
            want[:, index] += part.cpu()
        else:
            accumulate(got, part, rows, (got_lse, lses[1].to(device)))
            both = torch.stack([want_lse[..., index], lses[1].double()])
            kept, added = both.softmax(0).nan_to_num(0.5).transpose(2, 3)[..., None]
            want[:, index], want_lse[..., index] = want[:, index] * kept + part.cpu() * added, both.logsumexp(0)
        assert error(got, want) < 1e-6 and torch.allclose(got_lse.cpu().double(), want_lse, 1e-6, 1e-6)
