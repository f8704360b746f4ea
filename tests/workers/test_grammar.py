import re
import threading
from dataclasses import replace

import pytest
from transformers import AutoTokenizer

from samedraw.workers import grammar as grammars
from samedraw.workers.protocol import Finish
from tests.tiny_models import END_OF_TURN, EOS
from tests.workers.harness import hinted_engine, request, run, run_alone, small_engine

llguidance = pytest.importorskip("llguidance")

PATTERN = r"(the [a-e]{2,4}, ){4}\d{3}!"
GRAMMAR = llguidance.LLMatcher.grammar_from_regex(PATTERN)
REQUESTS = [request(14, 60, seed, grammar=GRAMMAR, stop_token_ids=frozenset([EOS, END_OF_TURN])) for seed in range(6)]
REQUESTS.insert(2, request())


@pytest.fixture(scope="module")
def plain(tiny_model):
    return small_engine(tiny_model)


@pytest.fixture(scope="module")
def expected(plain):
    return run_alone(plain, REQUESTS)


def test_answers_obey_the_grammar_and_end_with_it(tiny_model, expected):
    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    for answer in expected[:2] + expected[3:]:
        assert re.fullmatch(PATTERN, tokenizer.decode(answer.tokens[:-1]))
        assert answer.finish is Finish.STOP


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("drafter", ["model", "ngram"])
def test_drafts_and_preemption_change_nothing_under_a_grammar(tiny_model, good_drafter, expected, drafter, overlaps):
    drafter = good_drafter if drafter == "model" else drafter
    engine = small_engine(tiny_model, drafter=drafter, draft_tokens=4, max_model_len=80, kv_cache_tokens=176)
    engine._overlaps = overlaps
    answers = run(engine, REQUESTS)
    assert answers == expected
    assert engine.stats().preemptions > 0
    assert sum(answer.accepted for answer in answers[3:]) > 0


def test_resume_and_audit_follow_the_grammar(tiny_model, expected):
    engine, tokens = small_engine(tiny_model, max_num_batched_tokens=5), expected[0].tokens
    resumed, audited = run(
        engine, [replace(REQUESTS[0], generated=tokens[:9]), replace(REQUESTS[0], generated=tokens[:-1], audit=True)]
    )
    assert (resumed.tokens, audited.tokens) == (tokens[9:], tokens)


def test_other_answers_go_on_while_a_grammar_compiles(tiny_model, expected, monkeypatch):
    released, compile_now = threading.Event(), grammars._compile
    monkeypatch.setattr(grammars, "_compile", lambda *arguments: released.wait(60) and compile_now(*arguments))
    engine = small_engine(tiny_model)

    def release_when_the_plain_one_has_ended():
        stats = engine.stats()
        if stats.steps and not stats.running and not released.is_set():
            assert stats.waiting == 2
            engine.abort("1")
            released.set()

    constrained, aborted, plain = run(engine, REQUESTS[:3], release_when_the_plain_one_has_ended)
    assert (constrained, aborted.tokens, plain) == (expected[0], [], expected[2])


def test_a_branch_too_complex_to_parse_fails_only_an_answer_that_takes_it(tiny_model, plain):
    rules = [f"r{index}" for index in range(2500)]
    lark = f'start: /[a-z]/ (/[A-Z]{{6}}/ | "0" "1" y)\ny: {" | ".join(rules)}\n'
    grammar = llguidance.LLMatcher.grammar_from_lark(lark + "\n".join(f'{rule}: "2" "{rule}"' for rule in rules))
    into_it = AutoTokenizer.from_pretrained(tiny_model).convert_tokens_to_ids(list("012"))
    avoids, takes = (
        request(5, 20, grammar=grammar, stop_token_ids=frozenset([EOS, END_OF_TURN]), logit_bias=((into_it[0], bias),))
        for bias in (-100.0, 100.0)
    )
    answers = run(hinted_engine(tiny_model, lambda count: into_it), [avoids, takes])
    assert answers == run(plain, [avoids, takes])
    assert (answers[0].finish, answers[1].finish) == (Finish.STOP, Finish.ERROR)
    assert "grammar" in answers[1].error
