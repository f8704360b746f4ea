"""What a checkpoint's config says about its quantisation. Which modules are quantised, only their tensors say."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from samedraw.kernels.quantised import BITS, LEAST_GROUP, Number
from samedraw.workers.config import StartupError

Settings = Mapping[str, Any]

VERSION = 3  # of quantised arithmetic: raise it with any change to rounding or to those kernels that can move a bit


@dataclass(frozen=True, slots=True)
class Form:
    """One way in which a module may be stored. A scale covers `lines` by `group` weights, where 0 means all."""

    number: Number
    lines: int = 1
    group: int = 0
    zeros: bool = False
    fp8_inputs: bool = False

    def __post_init__(self) -> None:
        if self.lines < 0 or self.group < 0 or self.group % LEAST_GROUP:
            raise _refusal(f"a scale for {self.lines} by {self.group} weights (groups are multiples of {LEAST_GROUP})")


@dataclass(frozen=True, slots=True)
class Scheme:
    method: str
    forms: tuple[Form, ...]
    made_here: bool = False  # the tensors are dense, and are rounded to the first form as they load

    def form_to_make(self, module: str) -> Form | None:
        """As the makers do, this leaves tables and gates alone, and in gpt-oss's format all but the experts."""
        wanted = (
            ".experts." in module if self.method == "mxfp4" else "layers." in module and not module.endswith("gate")
        )
        return self.forms[0] if self.made_here and self.forms and wanted else None

    @property
    def least_bits(self) -> int:
        return min((BITS[form.number] for form in self.forms), default=16)

    @property
    def fact(self) -> str:
        """For the fingerprint."""
        forms = sorted({(form.number, form.lines, form.group, form.zeros, form.fp8_inputs) for form in self.forms})
        return json.dumps([VERSION, self.method, self.made_here, forms])


FP8_AS_LOADED = Scheme("fp8", (Form("fp8", fp8_inputs=True),), made_here=True)
_MXFP4, _NVFP4 = Form("fp4", group=32), Form("fp4", group=16)


def read_scheme(settings: Settings, modelopt_file: Settings | None = None) -> Scheme | None:
    """From config.json, and hf_quant_config.json if there is one."""
    config = settings.get("quantization_config") or (settings.get("text_config") or {}).get("quantization_config")
    try:
        if modelopt_file is not None:
            return _modelopt(modelopt_file)
        if not config:
            return None
        method = config.get("quant_method") or config.get("producer", {}).get("name")
        if method not in _METHODS:
            raise StartupError(f"the quantisation method {method!r} is not supported: use one of {', '.join(_METHODS)}")
        return _METHODS[method](config)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise StartupError(f"the checkpoint's quantisation config is not valid: {reason}") from error


def _refusal(what: str) -> StartupError:
    return StartupError(f"quantisation with {what} is not supported")


def _require(config: Settings, name: str, *allowed: object) -> None:
    if (value := config.get(name) or None) not in allowed:
        raise _refusal(f"{name} {value!r:.80}")


def _fp8(config: Settings) -> Scheme:
    _require(config, "fmt", None, "e4m3")
    lines, group = config.get("weight_block_size") or (0, 0)
    return Scheme("fp8", (Form("fp8", lines, group, fp8_inputs=True),))


def _compressed_tensors(config: Settings) -> Scheme:
    _require(config, "transform_config", None)
    _require(config.get("sparsity_config") or {}, "format", None, "dense")
    groups = [group for group in (config.get("config_groups") or {}).values() if group.get("weights")]
    if groups:  # a checkpoint may have KV scales alone
        _require(config, "quantization_status", "compressed")
    return Scheme("compressed-tensors", tuple(map(_compressed_form, groups)))


def _compressed_form(group: Settings) -> Form:
    weights, inputs = group["weights"], group.get("input_activations") or {}
    _require(weights, "actorder", None, "weight", "static")
    _require(weights, "strategy", "tensor", "channel", "group", "tensor_group", "block")
    _require(weights, "type", "int", "float")
    number, strategy = _number(weights["type"], weights["num_bits"]), weights["strategy"]
    lines, size = weights["block_structure"] if strategy == "block" else (int(strategy != "tensor"), 0)
    size = weights["group_size"] if strategy.endswith("group") else size
    fp8_inputs = number == "fp8" and (inputs.get("type"), inputs.get("num_bits")) == ("float", 8)
    return Form(number, lines, size, not weights.get("symmetric", True), fp8_inputs)


def _number(kind: str, bits: int) -> Number:
    numbers: dict[int, Number] = {4: "int4", 8: "int8"} if kind == "int" else {4: "fp4", 8: "fp8"}
    if bits not in numbers:
        raise _refusal(f"{bits}-bit weights")
    return numbers[bits]


def _modelopt(config: Settings) -> Scheme:
    config = config.get("quantization", config)
    known = {"FP8": Form("fp8", lines=0, fp8_inputs=True), "NVFP4": _NVFP4, "W4A16_NVFP4": _NVFP4}
    layers = list(config["quantized_layers"].values()) if config["quant_algo"] == "MIXED_PRECISION" else [config]
    for layer in layers:
        _require(layer, "quant_algo", None, *known)
    return Scheme("modelopt", tuple(dict.fromkeys(known[each["quant_algo"]] for each in layers if each["quant_algo"])))


def _quark(config: Settings) -> Scheme:
    _require(config["export"], "weight_format", "real_quantized")
    for algorithm in config.get("algo_config") or []:
        if "rot" in algorithm["name"].lower():
            raise _refusal(f"rotations ({algorithm['name']})")
    overrides = (config.get("layer_quant_config") or {}) | (config.get("layer_type_quant_config") or {})
    layers = [layer for layer in (config["global_quant_config"], *overrides.values()) if layer.get("weight")]
    return Scheme("quark", tuple(dict.fromkeys(map(_quark_form, layers))))


def _quark_form(layer: Settings) -> Form:
    weight = layer["weight"]
    if isinstance(weight, list):
        raise _refusal("Quark's several stages")
    _require(weight, "dtype", "fp4", "fp8_e4m3")
    if weight["dtype"] == "fp4":
        _require(weight, "scale_format", "e8m0")
        _require(weight, "group_size", 32)
        return _MXFP4
    _require(weight, "qscheme", "per_tensor", "per_channel")
    fp8_inputs = (layer.get("input_tensors") or {}).get("dtype") == "fp8_e4m3"
    return Form("fp8", int(weight["qscheme"] == "per_channel"), fp8_inputs=fp8_inputs)


def _awq(config: Settings) -> Scheme:
    config = {"bits": config.get("w_bit"), "group_size": config.get("q_group_size"), **config}
    _require({"version": str(config.get("version") or config.get("format") or "gemm").lower()}, "version", "gemm")
    _require(config, "bits", 4)
    return Scheme("awq", (Form("int4", group=max(config["group_size"], 0), zeros=True),))


def _gptq(config: Settings) -> Scheme:
    layout = config.get("checkpoint_format") or config.get("format") or "gptq"
    _require({"checkpoint_format": layout}, "checkpoint_format", "gptq", "gptq_v2")
    _require(config, "is_marlin_format", None)
    _require(config, "pack_dtype", None, "int32")
    _require(config, "rotation", None)
    dynamic = config.get("dynamic") or {}
    overrides = [config, *(each for pattern, each in dynamic.items() if not pattern.startswith("-:"))]
    return Scheme(layout, tuple(dict.fromkeys(_gptq_form({**config, **each}) for each in overrides)))


def _gptq_form(config: Settings) -> Form:
    group = max(config["group_size"], 0)
    if config.get("desc_act") and group and not config.get("static_groups"):
        raise _refusal("activation order (desc_act)")
    return Form(_number("int", config["bits"]), group=group, zeros=not config.get("sym", True))


_METHODS: dict[str, Callable[[Settings], Scheme]] = {
    "fp8": _fp8,
    "compressed-tensors": _compressed_tensors,
    "mxfp4": lambda config: Scheme("mxfp4", (_MXFP4,)),
    "modelopt": _modelopt,
    "quark": _quark,
    "awq": _awq,
    "gptq": _gptq,
}
