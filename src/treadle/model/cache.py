"""The KV cache: keys and values of earlier tokens. The caller owns it, so the weights hold no request's state."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from treadle import ops
from treadle.model.pages import PAGE_TOKENS, PagePool, pages_for
from treadle.model.tokens import Document, Ids, Tokens
from treadle.runtime.dispatch import use_cpu_kernel
from treadle.runtime.kernel_graph import constant
from treadle.settings.model import ModelConfig

STEP_TOKENS = 32  # the most that a decoding step adds to one slot. A window layer can always rewind this far.


class NewTokens(NamedTuple):
    """Tokens to add to one slot. A bidirectional prefix must come whole, in the slot's first row."""

    slot: int
    ids: Ids
    prefix: int = 0


def _reads_in_place(q: Tensor, tokens: Tokens, options: ops.AttentionOptions) -> bool:
    """Without the CPU's kernel each query reads its slot anew, which suits only one query to a slot."""
    has_kernel = use_cpu_kernel(q) and options.mask is None
    return not has_prefix(tokens.documents) and (has_kernel or len(q) == len(tokens.documents))


def has_prefix(documents: Sequence[Document]) -> bool:
    """Attention straight from the cache knows no bidirectional prefix."""
    return any(document.prefix for document in documents)


class LayerCache(NamedTuple):
    """One layer's part of a pool of pages."""

    pool: PagePool
    number: int  # among the pool's layers

    def attend(self, q: Tensor, k: Tensor, v: Tensor, tokens: Tokens, options: ops.AttentionOptions) -> Tensor:
        """Attend over what is stored and over k and v, and store those too."""
        paged = constant(self.pool.layer, self.number)
        ops.store_cached(k, v, paged, tokens.slots, tokens.positions)
        if _reads_in_place(q, tokens, options):
            return ops.attend_cached(q, paged, tokens.slots, tokens.positions, options)
        if not any(document.position for document in tokens.documents):
            return ops.attend(q, k, v, tokens.segments, options)
        seen = []
        for document in tokens.documents:
            first = max(0, document.position - self.pool.window + 1)
            seen.append(document._replace(position=first, length=document.position + document.length - first))
        return ops.attend(q, *self._read(seen, q), tokens.segments_over(seen), options)

    def attend_across(self, q: Tensor, tokens: Tokens, options: ops.AttentionOptions) -> Tensor:
        """Attend over the whole of each slot's source."""
        if _reads_in_place(q, tokens, options):
            paged = constant(self.pool.layer, self.number)
            return ops.attend_cached(q, paged, tokens.slots, tokens.positions, options, self.pool.lengths)
        lengths = self.pool.lengths.tolist()
        seen = [
            Document(lengths[document.slot], lengths[document.slot], 0, document.slot) for document in tokens.documents
        ]
        return ops.attend(q, *self._read(seen, q), tokens.segments_over(seen), options)

    def store(self, k: Tensor, v: Tensor, tokens: Tokens) -> None:
        ops.store_cached(k, v, self.pool.layer(self.number), tokens.slots, tokens.positions)

    def _read(self, documents: Sequence[Document], like: Tensor) -> tuple[Tensor, Tensor]:
        """Their keys and values, end to end."""
        where = Tokens.pack([np.zeros(document.length) for document in documents], documents, like.device)
        keys, values = self.pool.layer(self.number).read(where.slots, where.positions)
        return keys.to(like.dtype), values.to(like.dtype)


class KVCache:
    """Numbered slots, each with the tokens of one text. A slot can drop its newest tokens, or start from another's."""

    def __init__(self, config: ModelConfig, dtype: torch.dtype, device: torch.device) -> None:
        windows = [ops.Pattern.of(layer).window for layer in config.stack()]
        pools = {window: PagePool(config, windows.count(window), window, dtype, device) for window in set(windows)}
        self._pools = list(pools.values())
        self.layers = [LayerCache(pools[window], windows[:index].count(window)) for index, window in enumerate(windows)]
        self._source_pools = (
            [PagePool(config, len(windows), ops.Pattern().window, dtype, device)] if config.has_encoder else []
        )
        self.sources = [LayerCache(pool, index) for pool in self._source_pools for index in range(len(windows))]
        self._all_pools = self._pools + self._source_pools
        self.lengths: list[int] = []

    def layer(self, index: int) -> tuple[LayerCache, LayerCache | None]:
        return self.layers[index], self.sources[index] if self.sources else None

    @property
    def version(self) -> int:
        """It changes when the tensors move, which outdates a recorded graph."""
        return sum(pool.version for pool in self._all_pools)

    @property
    def held_bytes(self) -> int:
        """The memory that it holds, in use or not."""
        return sum(pool.held_pages * pool.page_bytes for pool in self._all_pools)

    @property
    def used_bytes(self) -> int:
        return sum(pool.used_pages * pool.page_bytes for pool in self._all_pools)

    def bytes_for(self, pages: int, source_pages: int = 0) -> int:
        own = sum(pool.page_bytes for pool in self._pools)
        return pages * own + source_pages * sum(pool.page_bytes for pool in self._source_pools)

    def admit(self, rows: Sequence[NewTokens]) -> list[Document]:
        """Make room for `rows` and count them in. The next forward pass must be over the same rows."""
        self.reserve(max(row.slot for row in rows) + 1)
        documents = [Document(len(row.ids), row.prefix, self.lengths[row.slot], row.slot) for row in rows]
        stretches = [(document.slot, document.position, document.position + document.length) for document in documents]
        for pool in self._pools:
            pool.reserve(0, max(end for _, _, end in stretches))
            for slot, start, _ in stretches:
                if (forgotten := (start - pool.window + 1 - STEP_TOKENS) // PAGE_TOKENS) > 0:
                    pool.release(slot, slice(forgotten))
            pool.make_writable(stretches)
        for pool in self._source_pools:
            pool.make_writable(())
        for slot, _, end in stretches:
            self.lengths[slot] = end
        return documents

    def admit_sources(self, rows: Sequence[NewTokens]) -> list[Document]:
        """Make room for encoder inputs, for `Transformer.encode`."""
        self.reserve(max(row.slot for row in rows) + 1)
        for pool in self._source_pools:
            pool.reserve(0, max(len(row.ids) for row in rows))
            pool.make_writable([(row.slot, 0, len(row.ids)) for row in rows])
            pool.lengths[[row.slot for row in rows]] = pool.lengths.new_tensor([len(row.ids) for row in rows])
        return [Document(len(row.ids), prefix=len(row.ids), slot=row.slot) for row in rows]

    def reserve(self, slots: int, pages: int = 0, source_pages: int = 0) -> None:
        """Grow now for this many slots and this many more pages, and not bit by bit."""
        if slots > len(self.lengths) or pages or source_pages:
            for pool in self._all_pools:
                pool.reserve(slots, pages=source_pages if pool in self._source_pools else pages)
            self.lengths += [0] * (slots - len(self.lengths))

    def shrink(self, spare_bytes: int) -> None:
        for pool in self._all_pools:
            pool.shrink(spare_bytes // len(self._all_pools))

    def can_rewind(self, slot: int, length: int) -> bool:
        """False where a window layer has already let go of keys that the next token would need."""
        oldest = ((pool, max(0, length - pool.window + 1)) for pool in self._pools)
        return all(first == length or pool.holds(slot, first) for pool, first in oldest)

    def rewind(self, slot: int, length: int) -> None:
        """Keep the first `length` tokens, and the source."""
        assert length <= self.lengths[slot] and self.can_rewind(slot, length)
        self.lengths[slot] = length
        for pool in self._pools:  # the next token's page stays, for a step that was run ahead
            pool.release(slot, slice(pages_for(length + 1) if length else 0, None))

    def clear(self, slot: int) -> None:
        self.lengths[slot] = 0
        for pool in self._all_pools:
            pool.release(slot, slice(None))

    def fork(self, source: int, target: int, length: int) -> None:
        """Start an empty slot from another's first `length` tokens, and its source. Nothing is copied yet."""
        assert length <= self.lengths[source] and self.can_rewind(source, length)
        self.reserve(target + 1)
        self.lengths[target] = length
        for pool in self._pools:
            pool.share(source, target, slice(pages_for(length)))
        for pool in self._source_pools:
            pool.share(source, target, slice(None))
            pool.lengths[target] = pool.lengths[source]
