import random

import pytest
import torch

from distfp8.kernels.update_scales import Entry, Rule, ScaleUpdate


@pytest.mark.parametrize("unfused", ["0", "1"])
@pytest.mark.parametrize("algorithm", ["max", "most_recent"])
@pytest.mark.parametrize("length", [1, 3, 256, 257, 1024])
def test_updates_follow_the_formula_bit_for_bit(device, monkeypatch, unfused, algorithm, length):
    monkeypatch.setenv("NVTE_UNFUSED_FP8_UPDATE", unfused)
    rng, positions = random.Random(length), [4, 0, 2, 5]
    states = [torch.rand(2 + length) + 0.5 for _ in positions]
    entries = [Entry(state.to(device, copy=True), at, at % 2 == 1) for state, at in zip(states, positions)]
    update = ScaleUpdate(entries, Rule(length, (448, 57344), 2, algorithm, None))
    for _ in range(8):
        amaxes = torch.tensor(
            [rng.choice([0, torch.inf, 1e-38, 1e38, rng.random(), 2 * rng.random()]) for _ in range(6)]
        )
        old_scales = torch.zeros(6, device=device)
        update(amaxes.to(device), old_scales)
        for state, entry in zip(states, entries):
            assert old_scales[entry.position].item() == state[1].item()
            state[0], amax = 0, amaxes[entry.position]
            if 0 < amax < torch.inf:
                state[2:] = torch.cat([amax[None], state[2:-1]])
                limit = torch.tensor(57344 / 4 if entry.gradient else 448 / 4)
                state[1] = min(limit / (state[2:].max() if algorithm == "max" else amax), 2.0**126)
            assert torch.equal(entry.state.cpu(), state)
