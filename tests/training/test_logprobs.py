"""The trainer's logprobs have the sampler's bits and transformers' gradients. Both run on the GPU if there is one."""

from copy import deepcopy

import pytest
import torch
import transformers

from samedraw.training import logprobs
from samedraw.training.parameters import MIXERS
from samedraw.workers.models.families import parse_architecture
from tests.families import FAMILIES, family_model
from tests.tiny_adapters import with_peft
from tests.tiny_models import VOCAB_SIZE, random_model, save_model
from tests.workers.harness import prompt_of, request, run, small_engine
from tests.workers.ranks import replica

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PROCESSED = {"logprobs_mode": "processed_logprobs", "enforce_eager": True}
SEQUENCES = [prompt_of(length, seed=length) for length in (50, 2, 17)]  # one is longer than windows and picks


def load(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options).to(DEVICE)


def assert_equal_bits(engine, model, sampling, dtype=None, **fields):
    """One answer crosses the first cut of attention's keys."""
    requests = [request(length, 12, seed=length, **sampling, **fields) for length in (1, 250, 30)]
    answers = run(engine, requests)
    sequences = [[*asked.prompt, *answer.tokens] for asked, answer in zip(requests, answers, strict=True)]
    scores = logprobs(model, sequences, dtype=dtype, **sampling)
    assert [each[-12:].tolist() for each in scores] == [answer.logprobs for answer in answers]
    assert all(each.requires_grad and each.dtype == torch.float32 for each in scores)
    return answers


def gradients(model, scores):
    """Of a sum whose terms all differ."""
    joined = torch.cat(scores)
    model.zero_grad()
    (joined * torch.linspace(-1, 2, len(joined), device=DEVICE)).sum().backward()
    return {name: each.grad.float() for name, each in model.named_parameters() if each.grad is not None}


def plain_logprobs(model, sequences, temperature, top_k=VOCAB_SIZE):
    def score(ids):
        logits = model(ids[None], use_cache=False).logits[0, :-1, :VOCAB_SIZE] / temperature
        logits = logits.masked_fill(logits < logits.topk(top_k).values[:, -1:], -torch.inf)
        return logits.log_softmax(dim=1).gather(1, ids[1:, None])[:, 0]

    return [score(torch.tensor(ids, device=DEVICE)) for ids in sequences]


def assert_close(ours, theirs, tolerance):
    """A relative error of 0.04 is a cosine above 0.999, and it also checks the length."""
    assert ours.keys() == theirs.keys()
    floor = 1e-3 * min(grad.norm() for name, grad in theirs.items() if "o_proj" in name and grad.ndim == 2)
    errors = {name: float((ours[name] - grad).norm() / (grad.norm() + floor)) for name, grad in theirs.items()}
    assert not {name: error for name, error in errors.items() if not error < tolerance}


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_has_the_samplers_bits_and_transformers_gradients_or_is_refused(name, tmp_path):
    model = family_model(name)
    if any(type(layer.mixer) not in MIXERS for layer in parse_architecture(model.config.to_dict()).layers):
        with pytest.raises(ValueError, match=f"{model.config.model_type} models are not supported: their .* layers"):
            logprobs(model, SEQUENCES, vocab_size=VOCAB_SIZE)
        return
    folder = save_model(deepcopy(model), tmp_path)
    assert_equal_bits(small_engine(folder, **PROCESSED), load(folder), {"temperature": 0.7})
    ours = gradients(model.to(DEVICE), logprobs(model, SEQUENCES, 0.7, vocab_size=VOCAB_SIZE))
    assert_close(ours, gradients(model, plain_logprobs(model, SEQUENCES, 0.7)), tolerance=5e-3)


def test_gated_attention_has_transformers_gradients():
    model = family_model("qwen3.5", layer_types=["full_attention"] * 3).to(DEVICE)
    ours = gradients(model, logprobs(model, SEQUENCES, vocab_size=VOCAB_SIZE))
    assert_close(ours, gradients(model, plain_logprobs(model, SEQUENCES, 1)), tolerance=5e-3)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("granite", {"target_modules": ["q_proj", "up_proj", "o_proj"], "rank_pattern": {"o_proj": 9}}),
        ("phi3-partial-rope", {"use_rslora": True}),
        ("gemma4-e-series", {}),
        ("glm5", {"target_modules": r".*self_attn\.\w+_proj\w*"}),
    ],
)
def test_a_peft_model_has_the_bits_of_the_sampler_with_its_adapter_and_pefts_gradients(name, settings, tmp_path):
    folder = save_model(family_model(name), tmp_path / "model")
    model, engine = with_peft(load(folder), **settings).to(DEVICE), small_engine(folder, enable_lora=True, **PROCESSED)
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    engine.adapters.add(adapter := engine.adapters.read(tmp_path / "adapter"))
    assert_equal_bits(engine, model, {"temperature": 0.7}, adapter=adapter.digest)
    with model.disable_adapter():
        assert all(map(torch.equal, logprobs(model, SEQUENCES), logprobs(load(folder), SEQUENCES)))
    model = with_peft(family_model(name), **settings).to(DEVICE)
    ours = gradients(model, logprobs(model, SEQUENCES, 0.7, vocab_size=VOCAB_SIZE))
    assert ours and all(".lora_" in name for name in ours)
    assert_close(ours, gradients(model, plain_logprobs(model, SEQUENCES, 0.7)), tolerance=5e-3)
    model.requires_grad_()  # the adapted matrices too
    ours = gradients(model, logprobs(model, SEQUENCES, 0.7, vocab_size=VOCAB_SIZE))
    assert_close(ours, gradients(model, plain_logprobs(model, SEQUENCES, 0.7)), tolerance=5e-3)


@pytest.mark.gpu
def test_an_adapter_whose_inputs_span_several_segments_keeps_the_bits_under_graphs(tmp_path):
    folder = save_model(random_model(hidden_size=1536, intermediate_size=4096), tmp_path / "model")
    model = with_peft(load(folder), r=24).to(DEVICE)
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    engine = small_engine(folder, enable_lora=True, max_lora_rank=32, logprobs_mode="processed_logprobs")
    engine.adapters.add(adapter := engine.adapters.read(tmp_path / "adapter"))
    assert_equal_bits(engine, model, {"temperature": 0.7}, adapter=adapter.digest)


def merged(model):
    model.merge_adapter()
    return model


def with_two_active(model):
    model.add_adapter("other", model.peft_config["default"])
    model.base_model.set_adapter(["default", "other"])
    return model


@pytest.mark.parametrize(
    ("settings", "change", "message"),
    [
        ({"use_dora": True}, None, "sets use_dora"),
        ({"target_modules": ["lm_head"]}, None, "no adapter on lm_head"),
        ({"target_modules": ["embed_tokens"]}, None, "no adapter on model.embed_tokens"),
        ({}, merged, "unmerge it"),
        ({}, with_two_active, "default and other are active"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
def test_adapters_that_the_sampler_would_not_take_are_refused(settings, change, message):
    model = with_peft(family_model("qwen3"), **settings)
    with pytest.raises(ValueError, match=message):
        logprobs(change(model) if change else model, SEQUENCES, vocab_size=VOCAB_SIZE)


@pytest.mark.parametrize(
    ("dtype", "model_dtype", "sampling"),
    [
        ("bfloat16", "float32", {"temperature": 1.3, "top_k": 20, "top_p": 0.9, "min_p": 0.02}),
        ("float32", "float32", {"temperature": 0.0}),
        ("float16", "float16", {}),
    ],
)
def test_other_dtypes_and_filters_keep_the_bits(dtype, model_dtype, sampling, tmp_path):
    model = load(save_model(random_model(), tmp_path), dtype=model_dtype)
    for parameter in model.parameters():  # as after some training, when bf16 no longer holds them
        parameter.data *= 1.001
    model.save_pretrained(tmp_path)
    engine = small_engine(tmp_path, dtype=dtype, **PROCESSED if sampling else {"enforce_eager": True})
    assert_equal_bits(engine, model, sampling, getattr(torch, dtype))


@pytest.mark.parametrize("name", ["qwen3", "qwen3-moe"])
def test_sixteen_bit_gradients_stay_near(name):
    model = family_model(name).to(DEVICE)
    theirs = gradients(model, plain_logprobs(model, SEQUENCES, 1))
    ours = gradients(model, logprobs(model, SEQUENCES, dtype=torch.bfloat16, vocab_size=VOCAB_SIZE))
    assert_close(ours, theirs, tolerance=0.25)


@pytest.mark.slow
def test_ranks_and_a_drafter_keep_the_bits(tiny_model, good_drafter):
    with replica(tiny_model, 2, drafter=good_drafter, draft_tokens=3, **PROCESSED) as engine:
        assert any(answer.accepted for answer in assert_equal_bits(engine, load(tiny_model), {"temperature": 0.7}))


def test_a_filter_is_in_the_gradient_and_frozen_parameters_get_none():
    model, sequences = family_model("qwen3").to(DEVICE), SEQUENCES[:1]
    model.model.embed_tokens.requires_grad_(False), model.model.layers[0].requires_grad_(False)
    scores = logprobs(model, sequences, top_k=100, vocab_size=VOCAB_SIZE), plain_logprobs(model, sequences, 1, 100)
    assert 0 < scores[0][0].isfinite().sum() < len(scores[0][0])
    assert_close(*(gradients(model, [each[each.isfinite()]]) for (each,) in scores), tolerance=5e-3)


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")  # 5.17 has no other name for it
@pytest.mark.parametrize("name", ["gemma4-e-series", "glm5"])
def test_gradient_checkpointing_and_logits_in_pieces_change_nothing(name, monkeypatch):
    def pass_keeping():
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.nbytes) or x, lambda x: x):
            scores = logprobs(model, SEQUENCES, vocab_size=VOCAB_SIZE)
        return torch.cat(scores), gradients(model, scores), sum(kept)

    model = family_model(name).to(DEVICE).train()
    usual = pass_keeping()
    model.gradient_checkpointing_enable()
    monkeypatch.setattr("samedraw.training.scoring._LOGITS_AT_ONCE", 20 * VOCAB_SIZE)
    scores, grads, kept = pass_keeping()
    assert torch.equal(scores, usual[0]) and kept < usual[2] / 2
    assert_close(grads, usual[1], tolerance=1e-4)


def test_sequences_may_be_tensors_single_tokens_or_none_at_all(tiny_model):
    model, ids = load(tiny_model), torch.tensor([prompt_of(9), prompt_of(9, seed=1)], device=DEVICE)
    with torch.inference_mode():
        lone, second = logprobs(model, [[5], ids[1].tolist()])
    assert not len(lone) and torch.equal(second, logprobs(model, ids)[1])
    assert logprobs(model, []) == [] and logprobs(model, [[5]])[0].shape == (0,)


@pytest.mark.parametrize(
    ("sequences", "options", "message"),
    [
        ([5, 6], {}, r"token_ids\[0\] must be a list"),
        ([[5, 6], []], {}, r"token_ids\[1\] must be a list"),
        ([[5.0, 6.0]], {}, "must be a list of one or more token ids"),
        ([[5, VOCAB_SIZE]], {}, f"the id {VOCAB_SIZE}, outside the vocabulary"),
        ([[-100, 5]], {}, "the id -100"),
        ([[5] * 1025], {}, "1025 tokens, past the model's limit of 1024"),
        ([[5, 6]], {"temperature": float("nan")}, "temperature must be"),
        ([[5, 6]], {"top_p": 0}, "top_p"),
        ([[5, 6]], {"dtype": "bfloat16"}, "dtype must be torch.bfloat16"),
    ],
)
def test_bad_arguments_are_named(sequences, options, message, tiny_model):
    with pytest.raises(ValueError, match=message):
        logprobs(load(tiny_model), sequences, **options)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: model, "pass vocab_size"),
        (lambda model: random_model("gpt2"), "'gpt2' is not supported"),
        (lambda model: model.to("meta"), "on the CPU or one GPU, but is on meta"),
        (lambda model: torch.nn.Sequential(model), "expected a transformers model, got a Sequential"),
        (lambda model: model.config.update({"quantization_config": {"quant_method": "fp8"}}) or model, "quantised"),
    ],
)
def test_other_models_are_refused_by_name(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        logprobs(change(random_model()), [[5, 6]])
