from dataclasses import replace

import pytest
import torch

from samedraw.kernels.cpu import layers
from samedraw.kernels.cpu.replay import ReplayedPass
from tests.kernels.cpu_builds import assert_same_bits
from tests.kernels.test_cpu_attention import Batch


class Model:
    """Every layer kernel, with an operation of torch's among them."""

    def __init__(self):
        torch.manual_seed(0)
        self.batch, self.calls = Batch([40], heads=4, kv_heads=2, size=24), 0
        self.cache, self.token_ids = self.batch.empty_cache(), torch.randint(50, (40,), dtype=torch.int32)
        self.table, self.qkv = layers.pack(torch.randn(50, 96)), layers.pack(torch.randn(192, 96) / 10)
        self.gated = layers.pack_gated(*torch.randn(2, 96, 96))

    def forward(self, token_ids, rows):
        self.calls += 1
        x = layers.embed(token_ids, self.table) * 3
        qkv = layers.matmul(layers.rms_norm(x, torch.ones(96), 1e-5), self.qkv)
        queries = layers.rope_and_cache(qkv, self.batch.rotations, self.cache, rows)
        mixed = layers.attention(queries, self.cache, rows, 0.2)
        return layers.logits(layers.gated_matmul(mixed, self.gated, "silu"), self.table)

    def inputs(self, start, end):
        fields = ("slots", "positions", "horizons", "cells")
        rows = replace(self.batch.rows, **{name: getattr(self.batch.rows, name)[start:end] for name in fields})
        return self.token_ids[start:end], rows


def test_replays_have_the_bits_of_the_pass_and_run_none_of_its_python():
    plain, model = Model(), Model()
    replayed, start = ReplayedPass(model.forward), 0
    for count in [1, 2, 1, 12, 1, 2, 12, 2, 1]:
        litter = [torch.full((count, 96), 7.0) for _ in range(20)]  # takes the place of any activation that was freed
        inputs = model.inputs(start, start + count)
        assert_same_bits(replayed(*inputs), plain.forward(*inputs))
        assert all((tensor == 7).all() for tensor in litter)
        start += count
    assert model.calls == 4  # one for each small size, and both of the large one


def test_a_bad_index_is_refused_while_recording_and_in_a_replay():
    plain, model = Model(), Model()
    replayed, (token_ids, rows) = ReplayedPass(model.forward), model.inputs(0, 2)
    for _ in range(2):
        with pytest.raises(ValueError, match="outside the vocabulary"):
            replayed(token_ids + 50, rows)
        assert_same_bits(replayed(token_ids, rows), plain.forward(token_ids, rows))
