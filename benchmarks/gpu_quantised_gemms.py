"""The four products of a Llama-3.1-8B layer in each quantised form, beside cuBLAS's FP8 and torch's int4.

python -m benchmarks.gpu_quantised_gemms [ROWS...]

Ours take bf16 rows, so FP8's times include rounding them, which is also timed alone. cuBLAS gets them rounded.
"""

import sys
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from benchmarks.gpu_limits import graph_seconds
from samedraw.kernels.gpu import layers, matmul_fp8
from samedraw.workers.models.formats.rounding import rounded
from samedraw.workers.models.formats.scheme import Form

SHAPES = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)]
LAYERS = 3  # so that the weights come from memory and not from L2
FP8, GROUP = torch.float8_e4m3fn, 128

Product = Callable[[Tensor], Tensor]


def dense(weight: Tensor) -> Product:
    return partial(layers.matmul, weight=layers.pack(weight))


def ours(form: Form, weight: Tensor) -> Product:
    matrix = rounded(weight, form)
    if form.lines > 1:
        matrix.scales.copy_(matrix.scales[:: form.lines].repeat_interleave(form.lines, dim=0))
    return partial(layers.matmul, weight=layers.pack_quantised(matrix, weight.dtype))


def cublas_fp8(weight: Tensor) -> Product:
    one, right = torch.ones((), device="cuda"), weight.to(FP8).T
    return lambda x: torch._scaled_mm(x, right, one, one, out_dtype=torch.bfloat16, use_fast_accum=True)


def torch_int4(weight: Tensor) -> Product:
    lines, inputs = weight.shape
    packed = torch._convert_weight_to_int4pack(weight.view(torch.uint8)[:, : inputs // 2].contiguous(), 8)
    scales = torch.rand(inputs // GROUP, lines, 2, device="cuda").bfloat16()
    return lambda x: torch._weight_int4pack_mm(x, packed, GROUP, scales)


CONTESTANTS: dict[str, Callable[[Tensor], Product]] = {
    "bf16": dense,
    "FP8": partial(ours, Form("fp8", fp8_inputs=True)),
    "of which rounding": lambda weight: partial(matmul_fp8._round_rows, blocks=False),
    "block FP8": partial(ours, Form("fp8", 128, 128, fp8_inputs=True)),
    "cuBLAS FP8": cublas_fp8,
    "int8": partial(ours, Form("int8")),
    "int4": partial(ours, Form("int4", group=GROUP)),
    "int4 with zero points": partial(ours, Form("int4", group=GROUP, zeros=True)),
    "MXFP4": partial(ours, Form("fp4", group=32)),
    "NVFP4": partial(ours, Form("fp4", group=16)),
    "torch int4": torch_int4,
}


def layer_microseconds(products: list[Product], rows: int, dtype: torch.dtype) -> float:
    inputs = [torch.randn(rows, width, device="cuda").to(dtype) for _, width in SHAPES] * LAYERS
    return graph_seconds(lambda: [product(x) for product, x in zip(products, inputs, strict=True)], 5) / LAYERS * 1e6


if __name__ == "__main__":
    counts = [int(each) for each in sys.argv[1:]] or [1, 16, 64, 256, 2048]
    weights = [torch.randn(shape, device="cuda").bfloat16() for shape in SHAPES * LAYERS]
    print(f"{torch.cuda.get_device_name()}: microseconds a layer, at {counts} rows")
    for name, prepare in CONTESTANTS.items():
        prepared, kind = [*map(prepare, weights)], FP8 if prepare is cublas_fp8 else torch.bfloat16
        print(
            f"{name}: {', '.join(f'{layer_microseconds(prepared, count, kind):.0f}' for count in counts)}", flush=True
        )
