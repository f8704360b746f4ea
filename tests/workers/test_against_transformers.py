import pytest
import torch
import transformers

from tests.tiny_models import BOS, GEMMA, GEMMA4, random_model, save_model, save_tokenizer
from tests.workers.harness import prompt_of, request, run, small_engine

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 256}
MODELS = {
    "llama-3 rope": ("llama", {}),
    "llama tied, with biases": ("llama", {"tie_word_embeddings": True, "attention_bias": True}),
    "mistral window": ("mistral", {}),
    "ministral": ("ministral", GEMMA),
    "qwen2 partly sliding": ("qwen2", {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}),
    "qwen2 tied": ("qwen2", {"tie_word_embeddings": True}),
    "qwen3 yarn": ("qwen3", {"rope_parameters": YARN}),
    "qwen3 tied": ("qwen3", {"tie_word_embeddings": True}),
    "gemma3": ("gemma3_text", GEMMA | {"tie_word_embeddings": True, "query_pre_attn_scalar": 24}),
    "gemma4": ("gemma4_text", GEMMA4 | {"tie_word_embeddings": True}),
    "gemma4 values from keys": ("gemma4_text", GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}),
}


def assert_scores_agree(engine, oracle, prompt, tolerance):
    """Compares the logprob of each prompt token, and of the likeliest tokens after them all."""
    (answer,) = run(engine, [request(prompt=prompt, max_tokens=1, prompt_logprobs=True, top_logprobs=20)])
    with torch.no_grad():
        expected = oracle(torch.tensor([prompt])).logits[0, :, : engine.info.vocab_size].log_softmax(dim=1)
    ids, logprobs = zip(*answer.alternatives[0], strict=True)
    assert answer.prompt_logprobs == pytest.approx(expected[range(len(prompt) - 1), prompt[1:]].tolist(), abs=tolerance)
    assert logprobs == pytest.approx(expected[-1, list(ids)].tolist(), abs=tolerance)


@pytest.mark.parametrize("name", MODELS)
def test_tiny_models_agree_with_transformers(name, tmp_path):
    family, settings = MODELS[name]
    oracle = random_model(family, **settings)
    for layer in oracle.model.layers:
        getattr(layer, "layer_scalar", torch.ones(1)).fill_(0.75)
    engine = small_engine(save_model(oracle, tmp_path, max_shard_size="100KB"), dtype="float32", enforce_eager=True)
    assert (tmp_path / "model.safetensors.index.json").exists()
    assert engine.info.vocab_size < oracle.config.vocab_size
    assert_scores_agree(engine, oracle, [BOS, *prompt_of(299)], tolerance=2e-3)


def test_sixteen_bits_stay_near_transformers(tiny_model):
    assert_scores_agree(small_engine(tiny_model), random_model(), [BOS, *prompt_of(299)], tolerance=0.3)


@pytest.mark.hub
def test_smollm2_agrees_with_transformers():
    messages = [{"role": "user", "content": "Name three rivers of Europe, and say where each of them ends."}]
    prompt = transformers.AutoTokenizer.from_pretrained(SMOLLM).apply_chat_template(messages, return_dict=False)
    oracle = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    assert_scores_agree(small_engine(SMOLLM, dtype="float32", max_model_len=256), oracle, prompt, tolerance=1e-3)


@pytest.mark.parametrize("family", ["gemma3", "gemma4"])
def test_the_text_part_of_a_multimodal_checkpoint_agrees_with_transformers(family, tmp_path):
    text = random_model(f"{family}_text", tie_word_embeddings=True, **GEMMA4 if family == "gemma4" else GEMMA)
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.AutoConfig.for_model(family, text_config=text.config.to_dict(), vision_config=vision)
    whole = transformers.AutoModelForImageTextToText.from_config(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.save_pretrained(tmp_path)
    save_tokenizer(tmp_path)
    engine = small_engine(tmp_path, dtype="float32", enforce_eager=True)
    assert_scores_agree(engine, text, [BOS, *prompt_of(60)], tolerance=2e-3)
