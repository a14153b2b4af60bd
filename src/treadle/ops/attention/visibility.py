"""The one rule for which keys a query sees, within a document.

With a prefix of 2 tokens and a window of 3 (queries down, keys across):

    x x . . .
    x x . . .
    x x x . .
    . x x x .
    . . x x x

The functions use only operators, so the same lines serve tensors of positions and the kernels' scalars.
"""

import typing
from typing import Any, NamedTuple

import numpy as np
from numba.extending import register_jitable

from treadle.ops.noise import branch, random_word
from treadle.settings.model import AttentionKind, Layer

_KINDS = typing.get_args(AttentionKind)
GLOBAL, WINDOW, FIXED, BIGBIRD, LONGFORMER = range(len(_KINDS))
UNLIMITED = 2**40


class Pattern(NamedTuple):
    """How one layer narrows what is visible."""

    kind: int = GLOBAL
    window: int = UNLIMITED
    block: int = UNLIMITED
    local_blocks: int = 0
    global_blocks: int = 0
    random_blocks: int = 0
    layer: int = 0

    @staticmethod
    def of(layer: Layer) -> "Pattern":
        kind = _KINDS.index(layer.attention)
        if kind < FIXED:
            return Pattern(kind, layer.window if kind == WINDOW else UNLIMITED)
        sparse = layer.sparse
        random = sparse.random_blocks if kind == BIGBIRD else 0
        return Pattern(kind, UNLIMITED, sparse.block, sparse.local_blocks, sparse.global_blocks, random, layer.number)


class Segment(NamedTuple):
    """One document's consecutive queries and the consecutive keys that they may see."""

    query_start: int  # index among all queries
    query_count: int
    query_position: int  # the first query's position in the document
    key_start: int
    key_count: int
    key_position: int
    prefix: int  # keys before this position are visible from both sides


@register_jitable
def in_reach(query: Any, key: Any, prefix: int, window: int) -> Any:
    return ((key <= query) | (key < prefix)) & (query - key < window) & (key - query < window)


@register_jitable
def reach(first_query: Any, last_query: Any, prefix: Any, window: int) -> tuple[Any, Any]:
    """The range of key positions outside which `in_reach` is false for all of these queries."""
    return np.maximum(0, first_query - window + 1), np.minimum(np.maximum(last_query + 1, prefix), last_query + window)


@register_jitable
def seen_by(key: int, prefix: int, window: int) -> tuple[int, int]:
    """The range of query positions for which `in_reach` is true of this key."""
    return key - window + 1 if key < prefix else key, key + window


@register_jitable
def in_layout(i: Any, j: Any, pattern: Pattern) -> Any:
    """Whether query block i sees key block j. No layout reads the document's length, so decoding can."""
    local = pattern.local_blocks
    shared = pattern.global_blocks
    if pattern.kind < FIXED:
        return i + j >= 0
    if pattern.kind == FIXED:
        return (i // local == j // local) | (j % local >= local - shared)
    seen = (abs(i - j) <= local // 2) | (i < shared) | (j < shared)
    for pick in range(pattern.random_blocks):
        seen = seen | (j == random_word(branch(pattern.layer, i), pick) * i >> 32)
    return seen


@register_jitable
def visible(query: Any, key: Any, prefix: int, pattern: Pattern) -> Any:
    in_range = in_reach(query, key, prefix, pattern.window)
    return in_range & in_layout(query // pattern.block, key // pattern.block, pattern)
