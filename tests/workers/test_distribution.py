"""Whole answers come with the target's exact probabilities, whatever drafts for it and under either verifier."""

import math
from collections import Counter

import pytest
import torch
from scipy.stats import chisquare

from samedraw.workers.seeds import request_seed
from tests.tiny_heads import save_random_head
from tests.tiny_models import VOCAB_SIZE, random_model, save_random_model
from tests.workers.harness import request, run, small_engine

PROMPT, LENGTH, TEMPERATURE, SEEDS = [20, 21, 22, 20, 22, 21, 20, 20, 21, 21, 22, 22], 4, 3.0, 2500
WORDS = [20, 21, 22]
ONLY_THESE_WORDS = tuple((word, 100.0) for word in WORDS)
WIDE = {"max_num_seqs": 128, "max_num_batched_tokens": 512, "dtype": "float32", "enforce_eager": True}


@pytest.fixture(scope="module")
def exact():
    """The probability of each of the 81 answers, from transformers."""
    model, answers = random_model(), {(): 1.0}
    for _ in range(LENGTH):
        with torch.no_grad():
            logits = model(torch.tensor([PROMPT + list(answer) for answer in answers])).logits[:, -1, :VOCAB_SIZE]
        chances = (logits[:, WORDS].double() / TEMPERATURE).softmax(dim=1).tolist()
        answers = {
            (*answer, word): before * chance
            for (answer, before), row in zip(answers.items(), chances, strict=True)
            for word, chance in zip(WORDS, row, strict=True)
        }
    return answers


@pytest.fixture(scope="module")
def drafters(tmp_path_factory):
    folder = tmp_path_factory.mktemp("drafters")
    return {
        "ngram": "ngram",
        "model": str(save_random_model(folder / "model", noise=0.5)),
        "eagle3": save_random_head(folder / "eagle3", "eagle3", scale=3.0, trimmed=False),
        "dflash": save_random_head(folder / "dflash", "dflash", scale=3.0, trimmed=False),
        "trimmed": save_random_head(folder / "trimmed", "eagle3", edit=keep_two_words),
    }


def keep_two_words(config, tensors):
    config["draft_vocab_size"] = 2
    tensors |= {"lm_head.weight": tensors["lm_head.weight"][:2].clone(), "d2t": torch.tensor([20, 21])}


def fit(engine, exact):
    """The p-value of a chi-square test, with the rare answers pooled."""
    settings = {"prompt": PROMPT, "max_tokens": LENGTH, "temperature": TEMPERATURE, "logit_bias": ONLY_THESE_WORDS}
    answers = run(engine, [request(seed=seed, **settings) for seed in range(SEEDS)])
    assert 0 < sum(answer.accepted for answer in answers) < sum(answer.drafted for answer in answers)
    counts = Counter(tuple(answer.tokens) for answer in answers)
    assert counts.keys() <= exact.keys()
    ranked = sorted(exact, key=exact.get)
    rare = max(sum(exact[answer] * SEEDS < 8 for answer in ranked), 2)
    cells = [ranked[:rare], *([answer] for answer in ranked[rare:])]
    expected = [SEEDS * math.fsum(map(exact.get, cell)) for cell in cells]
    return chisquare([sum(counts[answer] for answer in cell) for cell in cells], expected).pvalue


def test_match_verification_fits_the_target(tiny_model, drafters, exact):
    assert fit(small_engine(tiny_model, drafter=drafters["model"], draft_tokens=2, **WIDE), exact) > 1e-3


@pytest.mark.parametrize("drafter", ["ngram", "model", "eagle3", "dflash", "trimmed"])
def test_rejection_sampling_fits_the_target(tiny_model, drafters, exact, drafter):
    engine = small_engine(tiny_model, drafter=drafters[drafter], draft_tokens=2, verifier="rejection", **WIDE)
    assert fit(engine, exact) > 1e-3
    assert engine.stats().guard_trips == 0


def test_the_fit_fails_when_the_verifier_is_told_the_wrong_draft_distribution(tiny_model, drafters, exact):
    engine = small_engine(tiny_model, drafter=drafters["model"], draft_tokens=2, verifier="rejection", **WIDE)
    chooser = engine._runner.context.chooser
    draft = chooser.draft

    def draft_the_likeliest(logits, slots, positions, *rest):
        draft(logits, slots, positions, *rest)
        chooser._state.write_tokens(slots, positions, logits.argmax(dim=1).int())

    chooser.draft = draft_the_likeliest
    assert fit(engine, exact) < 1e-9


def test_corrupt_draft_probabilities_trip_the_guard_and_still_fit(tiny_model, drafters, exact):
    engine = small_engine(tiny_model, drafter=drafters["model"], draft_tokens=2, verifier="rejection", **WIDE)
    chooser = engine._runner.context.chooser
    draft = chooser.draft

    def draft_then_corrupt(*arguments):
        draft(*arguments)
        chooser._draft_probs[::4, 100] = -torch.inf

    chooser.draft = draft_then_corrupt
    assert fit(engine, exact) > 1e-3
    assert engine.stats().guard_trips > 100


@pytest.mark.parametrize(
    ("drafter", "verifier", "count"),
    [("model", "match", 200), ("model", "rejection", 40), ("eagle3", "match", 40), ("eagle3", "rejection", 40)],
)
def test_serial_unseeded_requests_are_as_varied_with_a_drafter(tiny_model, drafters, verifier, drafter, count):
    settings = {"prompt": PROMPT, "max_tokens": 12, "temperature": 0.7, "top_p": 0.95}
    requests = [request(seed=request_seed(f"request-{index}"), **settings) for index in range(count)]
    engine = small_engine(tiny_model, drafter=drafters[drafter], draft_tokens=1, verifier=verifier)
    drafted = [tuple(run(engine, [each])[0].tokens) for each in requests]
    plain = [tuple(answer.tokens) for answer in run(small_engine(tiny_model), requests)]
    assert len(set(plain)) > 0.9 * count
    assert len(set(drafted)) > 0.9 * count
    assert (drafted == plain) == (verifier == "match")
