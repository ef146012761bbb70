import random

import torch

from tests.helpers import error, same_bits
from userbuffers import reduce


def test_kernels_give_the_references_bits(device):
    rng = random.Random(0)
    for _ in range(60):
        ranks, rows, width = rng.choice([1, 2, 3, 8, 9]), rng.choice([0, 1, 5, 64]), rng.choice([1, 7, 256, 1000])
        dtype = rng.choice([torch.float32, torch.float16, torch.bfloat16])
        slots, other = torch.randn(2, ranks, rows, width).to(dtype)
        rank, bias = rng.randrange(ranks), torch.randn(width).to(dtype)
        want = sum([*slots[:rank].float(), other[rank].float(), *slots[rank + 1 :].float(), bias.float()]).to(dtype)
        assert same_bits(reduce.sum_slots(slots.to(device), (rank, other.to(device)[rank]), bias.to(device)), want)
        added = (sum([*slots.float(), bias.float()]) + other[0].float()).to(dtype)
        assert same_bits(reduce.sum_slots(slots.to(device), None, bias.to(device), other[0].to(device)), added)
        if width % 8 == 0:
            spaced, wider = torch.stack([slots, other], 1).to(device), torch.zeros(rows, 3, width).to(device, dtype)
            reduce.sum_slots(spaced[:, 0], (rank, spaced[rank, 1]), bias.to(device), None, wider[:, 1])
            assert same_bits(wider[:, 1], want) and not wider[:, ::2].any()
        for parts in (1, ranks):
            got = reduce.decode(reduce.encode(slots.to(device)), torch.empty_like(slots[:parts], device=device))
            assert same_bits(got, reduce.decode(reduce.encode(slots), torch.empty_like(slots[:parts])))
        assert error(got, slots) < 0.04
