"""The product of two large matrices, in blocks that stay in the cache.

One factor is packed into panels, a block at a time, which stay in the second-level cache. The other passes by them
a few lines at a time. Either factor can take either part. With fewer tokens than outputs the tokens are packed, so
the weights are read once as they lie in memory, and the result is transposed on its way out.
"""

from typing import Annotated, Any

from treadle.ops.simd.emitter import LANES, prefetch
from treadle.ops.simd.formats import row_bytes
from treadle.ops.simd.gemm import INTEGER_DEPTH, NOTHING_AHEAD, PANEL, gemm, tile_rows
from treadle.ops.simd.packing import corner, pack, padded, transpose, words_in
from treadle.runtime.jit import floats, helper, keep_alive, scratch
from treadle.runtime.kernel import (
    ELEMENT_BYTES,
    FP32,
    INT16,
    Floats,
    Kernel,
    Matrix,
    Part,
    StridedFloats,
    require,
    share,
)

BLOCK_LINES = 256
_BLOCK_WORDS = 384 * BLOCK_LINES  # 384 KB
_MOST_WORDS = 1024  # of depth, however few lines a block has
_STRIP = 48  # passing lines whose results are finished together


@helper
def _pack_panels(kind: int, target: int, m: Matrix, lines: int, depth: int, spare: int) -> None:
    """Lay the lines out as panels of [words, PANEL], one after another."""
    words = words_in(kind, depth)
    for first in range(0, lines, PANEL):
        panel = target + 4 * first * words
        width = min(PANEL, lines - first)
        if m.column_stride != 1:
            pack(kind, panel, PANEL, corner(m, first, 0), width, depth)
            continue
        for line in range(0, width, LANES):
            count = min(LANES, width - line)
            pack(kind, spare, padded(words), corner(m, first + line, 0), count, depth)
            for i in range(count * padded(words), LANES * padded(words)):  # or denormals there would be slow
                floats(spare)[i] = 0
            transpose((panel + 4 * line, PANEL), (spare, padded(words)), LANES, words, 0)


@helper
def _to_fetch(m: Matrix, line: int, height: int, depth: int, words: int, panel: int, panels: int) -> Any:
    """One tile's share of the passing lines that come next, as the `ahead` of `gemm`."""
    size = ELEMENT_BYTES[m.storage]
    if m.column_stride == 1:
        share = row_bytes(m.storage, depth) // panels
        return corner(m, line + 2 * height, 0).address + panel * share, size * m.row_stride, 8 * share // words + 1
    # Each step along the depth has a few cache lines for the next strip. A tile fetches one of them for `words` steps.
    turn = line % _STRIP // height * panels + panel
    across, down = divmod(turn, (depth + words - 1) // words)
    if 64 * across > size * _STRIP:
        return NOTHING_AHEAD
    start = corner(m, line // _STRIP * _STRIP + _STRIP, down * words).address + 64 * across
    return start, size * m.column_stride, 8 * size * m.column_stride


@helper
def _strip(kind: int, c: Any, m: Matrix, line: int, packed: int, shape: Any, add: int, spare: int) -> None:
    """Up to _STRIP lines of `m`, from `line` on, times every panel."""
    lines, columns, depth = shape
    words = words_in(kind, depth)
    height = tile_rows(columns)
    panels = (columns + PANEL - 1) // PANEL
    a = (spare, 1, _STRIP)
    if m.column_stride != 1:
        pack(kind, spare, _STRIP, corner(m, line, 0), lines, depth)
    for first in range(0, lines, height):
        count = min(height, lines - first)
        these = corner(m, line + first, 0)
        if m.column_stride != 1:
            a = (spare + 4 * first, 1, _STRIP)
        elif m.storage == kind and (kind == FP32 or (depth % 2 == 0 and m.row_stride % 2 == 0)):  # words already
            a = (these.address, m.row_stride * ELEMENT_BYTES[kind] // 4, 1)
        else:
            a = pack(kind, spare, padded(words) + LANES, these, count, depth)
        for panel in range(panels):
            column = panel * PANEL
            out = (c[0] + 4 * (first * c[1] + column), c[1])
            sizes = (count, min(PANEL, columns - column), words)
            ahead = _to_fetch(m, line + first, height, depth, words, panel, panels)
            gemm(kind, out, a, (packed + 4 * column * words, PANEL), sizes, add, ahead)


@helper
def product(kind: int, out: Any, x: Matrix, w: Matrix, shape: Any, add: int) -> None:
    """out = x @ w.T, or out += x @ w.T, on one thread. `out` is (address, row stride), and `kind` that of the words."""
    rows, columns, all_depth = shape
    packs_x = rows < columns and x.column_stride == 1 and w.column_stride == 1
    held, passing = (x, w) if packs_x else (w, x)
    held_lines, passing_lines = (rows, columns) if packs_x else (columns, rows)
    block_lines = _even_step(held_lines, BLOCK_LINES, PANEL)
    most_words = INTEGER_DEPTH if kind == INT16 else min(_MOST_WORDS, _BLOCK_WORDS // block_lines // 64 * 64)
    block_depth = _even_step(all_depth, most_words * (1 if kind == FP32 else 2), 64)
    run = words_in(kind, block_depth) + 2 * LANES
    owner, packed = scratch(block_lines * run + _STRIP * run + _STRIP * block_lines)
    spare = packed + 4 * block_lines * run
    results = spare + 4 * _STRIP * run
    for first in range(0, held_lines, block_lines):
        count = min(block_lines, held_lines - first)
        for k in range(0, all_depth, block_depth):
            depth = min(block_depth, all_depth - k)
            adds = 1 if k else add
            _pack_panels(kind, packed, corner(held, first, k), count, depth, spare)
            for line in range(0, passing_lines, _STRIP):
                lines = min(_STRIP, passing_lines - line)
                if packs_x:
                    for row in range(count):  # another core may have had these last
                        prefetch((out[0] + 4 * ((first + row) * out[1] + line), 4 * _STRIP))
                    c, width, adds_now = (results, block_lines), (count + LANES - 1) // LANES * LANES, 0
                else:
                    c, width, adds_now = (out[0] + 4 * (line * out[1] + first), out[1]), count, adds
                _strip(kind, c, corner(passing, 0, k), line, packed, (lines, width, depth), adds_now, spare)
                if packs_x:
                    transpose((out[0] + 4 * (first * out[1] + line), out[1]), c, lines, count, adds)
    keep_alive(owner)


@helper
def _even_step(total: int, most: int, multiple: int) -> int:
    """A step of at most `most` that leaves no short piece at the end."""
    pieces = (total + most - 1) // most
    return (total + pieces * multiple - 1) // (pieces * multiple) * multiple


@Kernel
def transposed_copy(
    part: Part, out: Annotated[Floats, "rows columns"], source: Annotated[StridedFloats, "rows columns"], columns: int
) -> None:
    require(source.row_stride == 1)
    start, end = share(part.rows, part)
    transpose(
        (out + 4 * start * columns, columns),
        (source.address + 4 * start, source.column_stride),
        columns,
        end - start,
        0,
    )
