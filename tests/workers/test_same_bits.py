"""Tokens and logprobs depend on the model, the request and its seed, and on nothing else. It holds for every family."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch

from samedraw.workers.changes import NewWeights
from samedraw.workers.protocol import Finish
from tests.families import FAMILIES, QUANTISED, engine_settings, save_family
from tests.workers.harness import fill_kv_with_nan, mixed_requests, request, run, run_alone, small_engine
from tests.workers.pinned import digest, pins
from tests.workers.ranks import replica

REQUESTS = mixed_requests()
QUICK = ("block-fp8", "awq", "fp8-as-loaded")  # the other layouts become the same few forms as they load
QUANTISED_ROWS = [pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow) for name in QUANTISED]


class Family:
    def __init__(self, name, folder):
        self.name, self.model, self.twin = name, save_family(name, folder), save_family(name, folder, noise=0.03)
        self.settings = engine_settings(name)
        self.plain = small_engine(self.model, enforce_eager=True, **self.settings)
        self.expected = run_alone(self.plain, REQUESTS)
        assert [len(answer.tokens) for answer in self.expected] == [40, 30, 30, 1, 25, 35, 10]


@pytest.fixture(scope="module", params=[*FAMILIES, *QUANTISED_ROWS])
def family(request, tmp_path_factory):
    return Family(request.param, tmp_path_factory.mktemp("family"))


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """For what no layer can affect."""
    return Family("llama", tmp_path_factory.mktemp("llama"))


def test_neither_bits_nor_the_fingerprint_have_moved(family):
    if (pinned := pins()) is None:
        pytest.skip("no answers are pinned for this hardware and these libraries")
    fingerprint, answers = pinned[family.name].split()
    if family.plain.info.fingerprint == fingerprint:
        assert digest(family.expected) == answers, "bits moved and the fingerprint did not: raise a version"
    assert family.plain.info.fingerprint == fingerprint, "users' records stop resuming; if meant, see pinned.py"


def test_weights_that_came_by_an_update_are_as_if_loaded_at_the_start(family):
    engine = small_engine(family.twin, **family.settings)
    assert run(engine, REQUESTS[4:5]) != family.expected[4:5]
    graphs = dict(engine._runner.context.graphs._graphs)
    engine.change(NewWeights(Path(family.model)))
    assert engine.info.fingerprint == family.plain.info.fingerprint
    assert run(engine, REQUESTS[4:5]) == family.expected[4:5]
    assert engine._runner.context.graphs._graphs == graphs


def test_a_mixed_batch_and_prefix_hits_change_nothing(family):
    first, again = run(family.plain, REQUESTS), run(family.plain, REQUESTS[::-1])[::-1]
    assert first == again == family.expected
    assert (first[2].cached, again[2].cached) == (0, 240)


def test_drafts_small_chunks_stale_pages_and_preemption_change_nothing(family):
    small = {"max_num_batched_tokens": 23, "max_model_len": 288, "kv_cache_tokens": 336}
    engine = small_engine(family.model, drafter=family.twin, draft_tokens=4, **small, **family.settings)
    fill_kv_with_nan(engine)
    engine._overlaps = True

    def preempt_once():  # whether the pool runs out depends on the family
        if engine.stats().steps == 9:
            engine._scheduler._preempt(next(iter(engine._scheduler.running)))

    answers = run(engine, [REQUESTS[5], *REQUESTS], preempt_once)[1:]
    assert answers == family.expected
    assert 20 < sum(answer.accepted for answer in answers) < sum(answer.drafted for answer in answers)
    assert engine.stats().preemptions > 0 == engine.stats().drafter_failures


def test_an_answer_is_cached_for_the_next_turn(family):
    first = replace(REQUESTS[4], cache_salt="turns")
    second = request(prompt=first.prompt + run(family.plain, [first])[0].tokens + [9, 9], max_tokens=4)
    (answer,) = run(family.plain, [replace(second, cache_salt="turns")])
    assert answer.cached == 112
    assert [answer] == run_alone(family.plain, [second])


def test_choices_that_arrive_together_share_their_prompt(family):
    choices = [replace(REQUESTS[2], seed=seed, cache_salt="choices") for seed in (7, 2)]
    first, second = run(family.plain, choices)
    assert (first.cached, second.cached) == (0, 240)
    assert first.tokens != second.tokens
    assert second == family.expected[2]


def test_resuming_gives_exactly_the_rest(family):
    whole = family.expected[5]
    (rest,) = run(family.plain, [replace(REQUESTS[5], generated=whole.tokens[:27])])
    assert (rest.tokens, rest.logprobs) == (whole.tokens[27:], whole.logprobs[27:])


def test_scoring_in_one_prefill_gives_the_bits_of_decoding(family):
    original, answer = REQUESTS[2], family.expected[2]
    scored = request(prompt=original.prompt + answer.tokens, max_tokens=0, prompt_logprobs=True)
    (scores,) = run(family.plain, [scored])
    assert scores.prompt_logprobs[-30:] == answer.logprobs
    assert (len(scores.prompt_logprobs), scores.tokens, scores.finish) == (274, [], Finish.LENGTH)


def test_two_ranks_change_nothing(family):
    with replica(family.model, 2, max_num_batched_tokens=256, **family.settings) as engine:
        (answer,) = run(engine, [replace(REQUESTS[4], max_tokens=3)])
        assert engine.info.fingerprint == family.plain.info.fingerprint
    assert (answer.tokens, answer.logprobs) == (family.expected[4].tokens[:3], family.expected[4].logprobs[:3])


@pytest.mark.parametrize(("draft_tokens", "chunk"), [(1, 300), (16, 64), ("auto", 64), (2, 1)])
def test_the_draft_length_and_the_chunk_size_change_nothing(llama, draft_tokens, chunk, monkeypatch):
    monkeypatch.setattr("samedraw.workers.scheduling.draft_length._PROBE_SHARE", 100.0)  # so that `auto` must draft
    engine = small_engine(llama.model, drafter=llama.twin, draft_tokens=draft_tokens, max_num_batched_tokens=chunk)
    engine._overlaps = not engine._overlaps
    answers = run(engine, REQUESTS)
    assert answers == llama.expected
    assert (sum(answer.accepted for answer in answers) > 10) == (chunk > 1)
    assert engine.stats().drafter_failures == 0


def test_a_garbage_drafter_of_another_padded_width_changes_nothing(llama, garbage_drafter):
    answers = run(small_engine(llama.model, drafter=garbage_drafter, draft_tokens=3), REQUESTS)
    assert answers == llama.expected
    assert sum(answer.drafted for answer in answers) > 3 * sum(answer.accepted for answer in answers)


def test_ngram_drafts_change_nothing(llama):
    repeating = request(max_tokens=60, temperature=0.0, logit_bias=((8, 30.0), (9, 30.0)))
    *answers, repeated = run(small_engine(llama.model, drafter="ngram", draft_tokens=5), [*REQUESTS, repeating])
    assert [*answers, repeated] == llama.expected + run_alone(llama.plain, [repeating])
    assert repeated.accepted > 5


def test_repeated_preemption_without_a_drafter_changes_nothing(llama):
    engine = small_engine(llama.model, max_model_len=128, kv_cache_tokens=160)
    requests = [request(12, 90, seed, frequency_penalty=0.3) for seed in range(5)]
    assert run(engine, requests) == run_alone(llama.plain, requests)
    assert engine.stats().preemptions > 2


@pytest.mark.skipif(torch.cuda.is_available(), reason="threads run the CPU kernels")
@pytest.mark.parametrize("threads", [1, 3, 8])
def test_the_thread_count_changes_nothing(llama, threads):
    assert run(small_engine(llama.model, cpu_threads=threads), REQUESTS) == llama.expected


def test_an_audit_repeats_the_answer_up_to_a_forged_token(llama):
    claimed = llama.expected[5].tokens
    forged = [*claimed[:20], claimed[20] ^ 1, *claimed[21:30]]
    audits = [replace(REQUESTS[5], audit=True, generated=each) for each in (claimed, forged)]
    honest, caught = run(llama.plain, audits)
    assert honest.tokens == claimed
    assert (caught.tokens[:21], len(caught.tokens)) == (claimed[:21], 31)
