"""The KV cache: keys and values of earlier tokens. The caller owns it, so the weights hold no request's state."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from treadle import ops
from treadle.model.tokens import Document, Ids, Tokens
from treadle.runtime.dispatch import use_cpu_kernel
from treadle.settings.model import ModelConfig

STEP_TOKENS = 32  # the most that a decoding step adds to one slot, and so the most that a window layer can rewind
_FIRST_CAPACITY = 256


class NewTokens(NamedTuple):
    """Tokens to add to one slot. A bidirectional prefix must come whole, in the slot's first row."""

    slot: int
    ids: Ids
    prefix: int = 0


def is_step(documents: Sequence[Document]) -> bool:
    """Whether these few tokens make a decoding step, as against a prefill."""
    return all(document.length <= STEP_TOKENS and not document.prefix for document in documents)


def _reads_in_place(q: Tensor, tokens: Tokens) -> bool:
    """Without the CPU's kernel each query reads its slot anew, which suits only one query to a slot."""
    return is_step(tokens.documents) and (use_cpu_kernel(q) or len(q) == len(tokens.documents))


class LayerCache:
    """One layer's keys and values, each [slots, kv_heads, capacity, head_width].

    Position p lives at p % capacity. Only a window layer ever wraps round.
    """

    def __init__(self, empty: Tensor, window: int) -> None:
        self.keys = empty
        self.values = empty
        self.window = window
        self.lengths = empty.new_zeros(0, dtype=torch.long)  # of each slot's source, in a cross-attention layer

    def attend(self, q: Tensor, k: Tensor, v: Tensor, tokens: Tokens, options: ops.AttentionOptions) -> Tensor:
        """Attend over what is stored and over k and v, and store those too."""
        if _reads_in_place(q, tokens):
            self.store(k, v, tokens)
            return ops.attend_cached(q, self.keys, self.values, tokens.slots, tokens.positions, options)
        keys = []
        values = []
        seen = []
        for document, segment in zip(tokens.documents, tokens.segments, strict=True):
            first = max(0, document.position - self.window + 1)
            new = slice(segment.query_start, segment.query_start + document.length)
            old_keys, old_values = self._read(document.slot, first, document.position)
            keys += [old_keys, k[new]]
            values += [old_values, v[new]]
            seen.append(document._replace(position=first, length=document.position + document.length - first))
        out = ops.attend(q, torch.cat(keys), torch.cat(values), tokens.segments_over(seen), options)
        self.store(k, v, tokens)
        return out

    def attend_across(self, q: Tensor, tokens: Tokens, options: ops.AttentionOptions) -> Tensor:
        """Attend over the whole of each slot's source."""
        if _reads_in_place(q, tokens):
            return ops.attend_cached(q, self.keys, self.values, tokens.slots, tokens.positions, options, self.lengths)
        by_slot = self.lengths.tolist()
        lengths = [(document.slot, by_slot[document.slot]) for document in tokens.documents]
        keys, values = zip(*(self._read(slot, 0, length) for slot, length in lengths), strict=True)
        segments = tokens.segments_over([Document(length, prefix=length) for _, length in lengths])
        return ops.attend(q, torch.cat(keys), torch.cat(values), segments, options)

    def store(self, k: Tensor, v: Tensor, tokens: Tokens) -> None:
        slots = tokens.slots
        positions = tokens.positions
        capacity = self.keys.shape[2]
        if any(document.length > capacity for document in tokens.documents):  # only the newest survive the wrap
            newest = torch.cat(
                [torch.arange(document.length) >= document.length - capacity for document in tokens.documents]
            )
            k, v, slots, positions = (tensor[newest.to(k.device)] for tensor in (k, v, slots, positions))
        ops.store_cached(k, v, self.keys, self.values, slots, positions)

    def grow(self, used: Sequence[int], capacity: int) -> None:
        """Hold a slot for each of `used`, which says how much of it to keep.

        Positions stay in place, because a window layer reaches its full size before it wraps.
        """

        def grown(old: Tensor) -> Tensor:
            shape = (len(used), old.shape[1], min(capacity, self.window + STEP_TOKENS), old.shape[3])
            # Touching a huge page commits all 2 MB of it. A large cache is mostly empty, so it takes small pages.
            new = ops.allocate(shape, old.dtype, old.device) if shape[2] <= 1024 else old.new_empty(shape)
            for slot, length in enumerate(min(kept, old.shape[2]) for kept in used[: len(old)]):
                new[slot, :, :length] = old[slot, :, :length]
            return new

        self.keys = grown(self.keys)
        self.values = grown(self.values)
        self.lengths = torch.cat([self.lengths, self.lengths.new_zeros(len(used))])[: len(used)]

    def copy(self, source: int, target: int, length: int) -> None:
        for stored in (self.keys, self.values):
            stored[target, :, :length] = stored[source, :, :length]
        self.lengths[target] = self.lengths[source]

    def _read(self, slot: int, start: int, end: int) -> tuple[Tensor, Tensor]:
        capacity = self.keys.shape[2]
        places = slice(start, end) if end <= capacity else torch.arange(start, end, device=self.keys.device) % capacity
        return self.keys[slot][:, places].transpose(0, 1), self.values[slot][:, places].transpose(0, 1)


class KVCache:
    """Slots of different lengths, which grow as they fill. A slot can drop its newest tokens."""

    def __init__(self, config: ModelConfig, dtype: torch.dtype, device: torch.device) -> None:
        self.device = device
        self.context = config.context
        empty = torch.empty(0, config.kv_heads, 0, config.head_width, dtype=dtype, device=device)
        self.layers = [LayerCache(empty, ops.Pattern.of(layer).window) for layer in config.stack()]
        self.sources = [
            LayerCache(empty, ops.Pattern().window) for layer in config.stack() if layer.has_cross_attention
        ]
        self.lengths: list[int] = []
        self.version = 0  # changes when the tensors move, which outdates a recorded graph
        self._furthest: list[int] = []  # the greatest length of each slot since it was last empty
        self._capacity = self._source_capacity = 0

    def layer(self, index: int) -> tuple[LayerCache, LayerCache | None]:
        return self.layers[index], self.sources[index] if self.sources else None

    def admit(self, rows: Sequence[NewTokens]) -> list[Document]:
        """Make room for `rows` and count them in. The next forward pass must be over the same rows."""
        self.reserve(max(row.slot for row in rows) + 1)
        documents = [Document(len(row.ids), row.prefix, self.lengths[row.slot], row.slot) for row in rows]
        self.reserve(0, max(document.position + document.length for document in documents))
        for document in documents:
            self.lengths[document.slot] += document.length
            self._furthest[document.slot] = max(self._furthest[document.slot], self.lengths[document.slot])
        return documents

    def admit_sources(self, rows: Sequence[NewTokens]) -> list[Document]:
        """Make room for encoder inputs, for `Transformer.encode`."""
        self.reserve(max(row.slot for row in rows) + 1, source_length=max(len(row.ids) for row in rows))
        for layer in self.sources:
            layer.lengths[[row.slot for row in rows]] = layer.lengths.new_tensor([len(row.ids) for row in rows])
        return [Document(len(row.ids), prefix=len(row.ids), slot=row.slot) for row in rows]

    def reserve(self, slots: int, length: int = 0, source_length: int = 0) -> None:
        if slots <= len(self.lengths) and length <= self._capacity and source_length <= self._source_capacity:
            return
        added = [0] * max(0, slots - len(self.lengths))
        capacity = self._room(self._capacity, length)
        source_capacity = self._room(self._source_capacity, source_length)
        self.version += 1
        for layer in self.layers:
            layer.grow(self._furthest + added, capacity)
        for layer in self.sources:
            layer.grow(layer.lengths.tolist()[: len(self.lengths)] + added, source_capacity)
        # The new sizes are recorded last, so that running out of memory above leaves the cache as it was.
        self.lengths = self.lengths + added
        self._furthest = self._furthest + added
        self._capacity = capacity
        self._source_capacity = source_capacity

    def can_rewind(self, slot: int, length: int) -> bool:
        """False where a window layer has already overwritten keys that the next token would need."""
        furthest = self._furthest[slot]
        return length == 0 or all(
            furthest - layer.keys.shape[2] <= max(0, length - layer.window + 1) for layer in self.layers
        )

    def rewind(self, slot: int, length: int) -> None:
        assert length <= self.lengths[slot] and self.can_rewind(slot, length)
        self.lengths[slot] = length
        if length == 0:
            self._furthest[slot] = 0

    def copy(self, source: int, target: int) -> None:
        for layer in self.layers:
            layer.copy(source, target, self.lengths[source])
        for layer in self.sources:
            layer.copy(source, target, int(layer.lengths[source]))
        self.lengths[target] = self.lengths[source]
        self._furthest[target] = self._furthest[source]

    def _room(self, capacity: int, length: int) -> int:
        """Doubling keeps the copying in proportion to the length."""
        doubled = capacity or _FIRST_CAPACITY
        while doubled < length:
            doubled *= 2
        return max(length, capacity, min(doubled, self.context))
