"""The host's division of attention into work items."""

import numpy as np
import pytest
import torch

from samedraw.kernels.gpu.attention_schedule import FOLD_FIELDS, ITEM_FIELDS, AttentionPlanner, HeadShape
from samedraw.kernels.gpu.launch import Chip

H100 = Chip(132, 227 << 10, hopper=True, warpgroups=True)


def planned(counts, ends, kv_heads=8, max_positions=1 << 20):
    planner = AttentionPlanner.for_layers([HeadShape(4 * kv_heads, kv_heads, 128, torch.bfloat16)], H100, max_positions)
    rows = int(sum(counts))
    plan = planner.plan(np.arange(len(counts)), np.array(counts), np.array(ends), rows)
    assert len(plan) <= planner.buffer_size(rows)
    schedule = planner.view(torch.from_numpy(plan), rows)
    folds = schedule.folds.view(-1, FOLD_FIELDS)[: schedule.counts[2]]
    return schedule, schedule.items.view(-1, ITEM_FIELDS).numpy(), folds.numpy()


@pytest.mark.parametrize("kv_heads", [1, 8, 32])
def test_any_batch_is_covered_once_and_fits_its_buffers(kv_heads):
    rng = np.random.default_rng(0)
    for _ in range(300):
        counts = rng.choice(rng.choice([1, 4, 5, 17, 32, 200], 2), int(2 ** rng.uniform(0, 7)))
        ends = counts + (2 ** (rng.uniform(0, 18) + rng.uniform(0, rng.choice([0.01, 1.9]), len(counts)))).astype(int)
        schedule, items, folds = planned(counts, ends, kv_heads, ends.max())
        first_rows, heights, pieces = items[items[:, 5] == 0, :3].T
        order = np.argsort(first_rows)
        assert np.array_equal(np.cumsum(heights[order]), [*first_rows[order][1:], counts.sum()])
        assert (len(items), len(folds)) == (pieces.sum(), heights[pieces > 1].sum())
        starts = folds[:, 3] + folds[:, 4] * folds[:, 2]
        assert np.array_equal(starts, np.cumsum(folds[:, 2]) - folds[:, 2])
        assert folds[:, 2].sum() <= schedule.partials


@pytest.mark.parametrize(("streams", "rows"), [(1, 1), (4, 17), (8, 4), (1, 200)])
def test_a_few_long_sequences_are_all_split(streams, rows):
    _, _, folds = planned([rows] * streams, [1_000_000] * streams)
    assert len(folds) == streams * rows


@pytest.mark.parametrize(("tiles", "split"), [(16, 0), (18, 2), (35, 3), (24, 0), (65, 0)])
def test_a_few_tiles_over_the_full_rounds_are_split(tiles, split):
    schedule, _, folds = planned([32 * tiles], [30_000])
    assert (schedule.wide_rows, len(folds)) == (32, 32 * split)
