"""Placements and schedules as data, for more ranks than there are processes."""

import cProfile
import pstats
import random

import pytest
import torch

from distfp8.context_parallel.placement import place, place_padded, pool
from distfp8.context_parallel.schedule import Problem, schedule
from distfp8.context_parallel.ulysses import stages
from distfp8.kernels.attention.task import CAUSAL, Window
from tests.kernels.attention_reference import window_mask


def token_ids(placement, rank):
    """Each row's index in the packed whole, and -1 for padding."""
    ids = torch.full((placement.tokens[rank],), -1)
    runs = placement.runs.at(rank)
    for run in zip(runs.positions.tolist(), runs.rows.tolist(), runs.lengths.tolist()):
        for document, (position, row, length) in enumerate(zip(*run)):
            ids[row : row + length] = torch.arange(length) + int(placement.lengths[:document].sum()) + position
    return ids


def random_placement(rng, lengths, size):
    if rng.random() < 0.7:
        return place(lengths, size, rng.choice(["balanced", "contiguous"]), rng.choice([1, 3]))
    stored = torch.tensor([0, *(-(-n // (2 * size)) + rng.randrange(2) for n in lengths)]).cumsum(0) * 2 * size
    return place_padded(lengths, tuple(stored.tolist()), size, int(stored[-1]) // size + rng.randrange(2))


def cover(counts, segments, queries, keys):
    for down, across, (low, high) in segments.blocks:
        ahead = torch.arange(len(across)) - torch.arange(len(down))[:, None]
        sees = (ahead >= (-999 if low is None else low)) & (ahead <= (999 if high is None else high))
        assert (queries[down] >= 0).all() and (keys[across] >= 0).all()
        counts[queries[down][:, None], keys[across]] += sees


def test_random_schedules_show_each_query_its_keys_once_and_move_no_other_key():
    rng = random.Random(0)
    for case in range(300):
        size, a2a_size, documents = rng.choice([1, 2, 3, 4, 8]), rng.choice([1, 1, 2, 3]), rng.choice([1, 1, 2, 5])
        lengths = [tuple(rng.choice([0, 1, 3, rng.randrange(70)]) for _ in range(documents)) for _ in range(2)]
        sides = [pool(random_placement(rng, each, size * a2a_size), 0, a2a_size).placement for each in lengths]
        if a2a_size == 1:
            sides = [random_placement(rng, each, size) for each in lengths]
        window = Window(rng.choice([-1, -1, 0, 4, 25]), rng.choice([-1, 0, 0, 6]))
        problem = Problem(sides[0], rng.choice([sides[0], *sides]), window, rng.random() < 0.5)
        pairs = zip(problem.queries.lengths.tolist(), problem.keys.lengths.tolist())
        want = torch.block_diag(*(window_mask(n, m, *window, (m - n) * problem.bottom_right) for n, m in pairs))
        at_once, counts = rng.random() < 0.4, torch.zeros(want.shape, dtype=torch.int64)
        plans = [schedule(problem, rank, at_once) for rank in range(size)]
        for rank, plan in enumerate(plans):
            queries = token_ids(problem.queries, rank)
            cover(counts, plan.own, queries, token_ids(problem.keys, rank))
            for number, step in enumerate(plan.steps):
                block = torch.full((sum(rows.count for _, rows in step.receives),), -1)
                for peer, rows in step.receives:
                    rows.put(
                        block, dict(plans[peer].steps[number].sends)[rank].take(token_ids(problem.keys, peer), 0), 0
                    )
                assert all(rank in dict(plans[peer].steps[number].receives) for peer, _ in step.sends), case
                assert want[queries[queries >= 0]][:, block].any(0).all(), case
                cover(counts, step.segments, queries, block)
        assert torch.equal(counts, want.long()), case


@pytest.mark.parametrize("size", [2, 3, 8])
def test_a_balanced_causal_ring_is_one_call_of_equal_work_at_each_step(size):
    placement = place((20 * size,), size)
    for rank in range(size):
        plan = schedule(Problem(placement, placement, CAUSAL, False), rank, False)
        assert [(len(q), len(k), band) for q, k, band in plan.own.blocks] == [(20, 20, (None, 0))]
        for step in plan.steps:
            assert [(len(q) * len(k), band) for q, k, band in step.segments.blocks] == [(200, (None, None))]


def test_many_documents_take_few_calls_and_the_ranks_counts_differ_by_one():
    rng = random.Random(0)
    lengths = tuple(rng.randrange(300) for _ in range(200))
    for order in ("balanced", "contiguous"):
        placement = place(lengths, 4, order)
        assert max(placement.tokens) - min(placement.tokens) <= 1 and sum(placement.tokens) == sum(lengths)
        plan = schedule(Problem(placement, placement, CAUSAL, False), 1, False)
        assert all(len(segments.calls) <= 3 for segments in (plan.own, *(step.segments for step in plan.steps)))
        plan = schedule(Problem(placement, placement, Window(40, 0), False), 1, False)
        assert all(len(step.segments.calls) <= 6 for step in plan.steps)


@pytest.mark.parametrize("window", [CAUSAL, Window(40, 0)])
def test_planning_makes_no_python_call_for_each_document(window):
    def calls(documents):
        rng, profile = random.Random(0), cProfile.Profile()
        lengths = tuple(rng.randrange(600) for _ in range(documents))
        with profile:
            placement = place(lengths, 8)
            schedule(Problem(placement, placement, window, False), 3, False)
        return pstats.Stats(profile).total_calls

    assert calls(1000) < 1.5 * calls(100)


def test_stages_deal_every_head_once_with_its_key_head():
    rng = random.Random(0)
    for _ in range(300):
        kv_heads, group, size = rng.randint(1, 9), rng.randint(1, 6), rng.randint(1, 9)
        columns = list(zip(*stages(kv_heads * group, kv_heads, size, rng.randint(1, 4), rng.random() < 0.5)))
        assert [head for column in columns for stage in column for head in stage.queries] == list(
            range(kv_heads * group)
        )
        for column in columns:
            assert abs(sum(len(stage.queries) for stage in column) - kv_heads * group / size) < 1
            needed = sorted({head // group for stage in column for head in stage.queries})
            assert [h for s in column for h in s.fetched] == needed == [h for s in column for h in s.finished]
            for queries, keys, *_ in column:
                assert [h // group for h in queries] == [h for h in keys for _ in range(len(queries) // len(keys))]
