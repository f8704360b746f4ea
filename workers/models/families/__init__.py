"""From a checkpoint's config to an `Architecture`. A new family is one function, listed here."""

from collections.abc import Callable
from typing import Any

from transformers import AutoConfig

from samedraw.workers.checkpoint import first_line
from samedraw.workers.config import StartupError
from samedraw.workers.models.architecture import Architecture
from samedraw.workers.models.families import gemma, llama, qwen
from samedraw.workers.models.weights import QUANTISED

_FAMILIES: dict[str, Callable[[Any], Architecture]] = {
    "llama": llama.llama,
    "mistral": llama.mistral,
    "ministral": llama.mistral,
    "qwen2": qwen.qwen2,
    "qwen3": qwen.qwen3,
    "gemma3": gemma.gemma3,
    "gemma3_text": gemma.gemma3,
    "gemma4": gemma.gemma4,
    "gemma4_text": gemma.gemma4,
}
# Settings that show why a model is of no supported family.
_SIGNS = {
    "hybrid": ("linear_num_key_heads", "linear_attn_config", "mamba_d_state", "ssm_state_size", "conv_L_cache"),
    "mixture-of-experts": ("num_experts", "num_local_experts", "n_routed_experts"),
}


def parse_architecture(settings: dict[str, Any]) -> Architecture:
    """`settings` is the content of a config.json."""
    family = settings.get("model_type")
    if not isinstance(family, str) or family not in _FAMILIES:
        text = settings.get("text_config") or settings
        kinds = " ".join(kind for kind, signs in _SIGNS.items() if any(map(text.get, signs)))
        reason = f", as it is a {kinds} model" if kinds else ""
        raise StartupError(f"the architecture {family!r} is not supported{reason}: use one of {', '.join(_FAMILIES)}")
    if settings.get("quantization_config"):
        raise StartupError(QUANTISED)
    try:
        config = AutoConfig.for_model(**settings).get_text_config()
    except Exception as error:  # transformers validates with several exception types of its own
        raise StartupError(f"the {family} config is not valid: {first_line(error.__cause__ or error)}") from error
    return _FAMILIES[family](config)
