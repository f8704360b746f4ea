"""The promise at a real size: the Llama-3.1-8B shape in bf16, with dummy weights."""

import gc
from dataclasses import replace

import pytest
import torch

from benchmarks.shapes import SHAPES, write_shape
from samedraw.workers.models.formats import matrices
from tests.workers.harness import fill_kv_with_nan, mixed_requests, request, run, run_alone, small_engine

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(600)]

VOCAB = SHAPES["llama-3.1-8b"]["vocab_size"]
LONG = [request(length, 24, length, VOCAB, temperature=0.7, top_p=0.95) for length in (700, 2500)]
REQUESTS = mixed_requests(VOCAB) + LONG


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    folder = write_shape("llama-3.1-8b", tmp_path_factory.mktemp("8b"))

    def start(**settings):
        gc.collect()
        usual = {"max_model_len": 4096, "kv_cache_tokens": 16384, "max_num_batched_tokens": 2048, "max_num_seqs": 128}
        engine = small_engine(folder, load_format="dummy", **usual | settings)
        fill_kv_with_nan(engine)
        return engine

    start.folder = folder
    return start


@pytest.fixture(scope="module")
def expected(start):
    return run_alone(start(enforce_eager=True), REQUESTS)


def test_graphs_batches_and_prefix_hits_change_nothing(start, expected):
    engine = start()
    assert run_alone(engine, REQUESTS) == expected
    crowd = [request(30 + seed, 30, seed, VOCAB) for seed in range(100, 210)]
    assert run(engine, crowd + REQUESTS)[len(crowd) :] == expected
    again = run(engine, REQUESTS)
    assert again == expected
    assert again[-1].cached == 2496


@pytest.mark.parametrize(("draft_tokens", "enforce_eager"), [(4, False), (16, True)])
def test_a_perfect_drafter_changes_nothing(start, expected, draft_tokens, enforce_eager, monkeypatch):
    monkeypatch.setattr(matrices, "pays_for_drafts", lambda *_: False)  # in int8 it would be no twin
    answers = run(start(drafter=start.folder, draft_tokens=draft_tokens, enforce_eager=enforce_eager), REQUESTS)
    assert answers == expected
    # The drafter is the target's twin, so any rejection would mean that a pass's shape had moved a bit.
    assert sum(answer.accepted for answer in answers[:5]) == sum(answer.drafted for answer in answers[:5]) > 60


def test_a_garbage_drafter_small_chunks_and_preemption_change_nothing(start, expected, tmp_path):
    drafter = write_shape("llama-3.2-1b", tmp_path, num_hidden_layers=2)
    engine = start(
        drafter=drafter, draft_tokens=3, max_num_batched_tokens=100, max_model_len=2560, kv_cache_tokens=2560
    )
    assert run(engine, REQUESTS) == expected
    crowded = run(engine, [replace(LONG[0], cache_salt=str(copy), max_tokens=200) for copy in range(3)])
    assert engine.stats().preemptions > 0
    assert crowded[0] == crowded[1] == crowded[2]
    assert crowded[2].logprobs[:24] == expected[-2].logprobs


def test_everything_fits_the_memory_share_and_nothing_compiles_once_ready(start, tmp_path, monkeypatch):
    import triton

    gc.collect()
    torch.cuda.empty_cache()
    free_before, total = torch.cuda.mem_get_info()
    drafter = write_shape("llama-3.2-1b", tmp_path)
    engine = start(drafter=drafter, draft_tokens=4, kv_cache_tokens=None, gpu_memory_utilization=0.5)
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **launch: compiled.append(launch["repr"]))
    run(engine, REQUESTS + [request(100, 20, seed, VOCAB, prompt_logprobs=True) for seed in range(120)])
    assert 0.4 < (free_before - torch.cuda.mem_get_info()[0]) / total < 0.5
    assert not compiled
