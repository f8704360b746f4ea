"""`LatentKernels` on the CPU. Shapes and dtypes are checked here, and indices in C, before memory is touched."""

import torch
from torch import Tensor, float32, int32

from samedraw.kernels.cpu import extension
from samedraw.kernels.cpu.extension import address, strided_address
from samedraw.kernels.cpu.packing import cache_format_code, format_code
from samedraw.kernels.cpu.replay import launch
from samedraw.kernels.latent_types import Preparation
from samedraw.kernels.layer_types import PAGE_TOKENS, LayerCache, Rows


def prepare(x: Tensor, size: int, how: Preparation, rows: Rows) -> Tensor:
    count, heads = x.shape[0], x.shape[1] // size
    out = x.new_empty(count, heads, size)
    _prepare(x, heads, how, rows, None, (out.data_ptr(), format_code(float32), count * heads, size))
    return out


def store(x: Tensor, how: Preparation, rows: Rows, table: Tensor) -> None:
    _prepare(x, 1, how, rows, address(rows.cells, int32, x.shape[0]), _table(table, x.shape[1]))


def pick(queries: Tensor, weights: Tensor, table: Tensor, rows: Rows, count: int, first_key: int) -> Tensor:
    total, heads, size = queries.shape
    picks = torch.empty(total, count, dtype=int32, device="cpu")
    scores = picks.new_empty(total, rows.page_table.shape[1] * PAGE_TOKENS)
    launch(
        extension.native.pick_positions,
        *_table(table, size),
        *_sight(rows, total, first_key),
        address(queries, float32, total, heads, size),
        *strided_address(weights, float32, total, heads),
        picks.data_ptr(),
        scores.data_ptr(),
        heads,
        count,
    )
    return picks


def attention(
    absorbed: Tensor,
    rotated: Tensor,
    cache: LayerCache,
    rows: Rows,
    scale: float,
    first_key: int = 0,
    picks: Tensor | None = None,
) -> Tensor:
    (count, heads, rank), size, out = absorbed.shape, rotated.shape[2], torch.empty_like(absorbed)
    most_keys = 1 << 31 if picks is None else picks.shape[1]
    launch(
        extension.native.latent_attention,
        *_table(cache.keys, rank),
        *_table(cache.values, size),
        *_sight(rows, count, first_key),
        address(absorbed, float32, count, heads, rank),
        address(rotated, float32, count, heads, size),
        None if picks is None else address(picks, int32, count, most_keys),
        out.data_ptr(),
        heads,
        most_keys,
        scale,
        cache.read_scales()[0],
    )
    return out


def _prepare(x: Tensor, heads: int, how: Preparation, rows: Rows, cells: int | None, out: tuple[int, ...]) -> None:
    count, size = x.shape[0], out[-1]
    rotation_count, rotated = (0, 0) if how.rotations is None else how.rotations.shape
    launch(
        extension.native.prepare_heads,
        *out,
        *strided_address(x, float32, count, heads * size),
        *(None if each is None else address(each, float32, size) for each in (how.weight, how.bias)),
        None if how.rotations is None else address(how.rotations, float32, rotation_count, rotated),
        address(rows.positions, int32, count),
        cells,
        count,
        heads,
        rotation_count,
        rotated // 2,
        how.interleaved,
        how.eps,
    )


def _table(table: Tensor, width: int) -> tuple[int, int, int, int]:
    """The fields of the C struct Table."""
    pages = table.shape[0]
    return (
        address(table, table.dtype, pages, 1, PAGE_TOKENS * width),
        cache_format_code(table.dtype),
        pages * PAGE_TOKENS,
        width,
    )


def _sight(rows: Rows, count: int, first_key: int) -> tuple[int, ...]:
    """The fields of the C struct Sight."""
    shape = rows.page_table.shape
    places = address(rows.slots, int32, count), address(rows.horizons, int32, count)
    return *places, *strided_address(rows.page_table, int32, *shape), *shape, count, max(first_key, 0)
