"""The pages that hold keys and values, and which slot uses which (Kwon et al., 2023).

Slots that begin alike share pages. A slot that writes to a shared page gets a copy of its own first.
"""

from collections.abc import Sequence

import numpy as np
import torch

from treadle import ops
from treadle.settings.model import ModelConfig

PAGE_TOKENS = 64
_NO_PAGE = 0  # page 0 is never handed out, so an empty place in the table can still be read
# The least that a pool has of slots, of pages for each slot, and of pages. Growing outdates recorded graphs, so a CPU
# starts large: there, memory that is never touched takes no room.
_ACCELERATOR_SIZES = (16, 16, 8)
_CPU_SIZES = (1024, 128, 4096)
_CPU_BYTES = 2**30


class PagePool:
    """The pages of layers that keep the same tokens. A page has keys and values for each of those layers."""

    def __init__(self, config: ModelConfig, layers: int, window: int, dtype: torch.dtype, device: torch.device) -> None:
        self.window = window
        self.version = 0  # changes when a tensor moves, which outdates a recorded graph
        self.lengths = torch.zeros(0, dtype=torch.long, device=device)  # of each slot's source, for cross attention
        self._parts = 2 * layers
        self._stored = torch.empty(
            1, self._parts, config.kv_heads, PAGE_TOKENS, config.head_width, dtype=dtype, device=device
        )
        self.page_bytes = self._stored.nbytes
        *self._least_table, pages = _CPU_SIZES if device.type == "cpu" else _ACCELERATOR_SIZES
        self._least_pages = min(pages, _CPU_BYTES // self.page_bytes)
        self._users = np.ones(1, np.int64)  # how many slots hold each page, up to the last that was ever used
        self._table = np.zeros((0, 0), np.int64)  # each slot's pages, times `_parts`
        self._device_table = torch.from_numpy(self._table)
        self._table_has_changed = False

    def layer(self, index: int) -> ops.PagedKV:
        """The operators see every part as a page of its own. Starting them at this layer's part selects it."""
        parts = self._stored.flatten(0, 1)
        count = len(parts) - self._parts + 1
        return ops.PagedKV(parts[2 * index :][:count], parts[2 * index + 1 :][:count], self._device_table)

    @property
    def used_pages(self) -> int:
        return int(np.count_nonzero(self._users)) - 1

    @property
    def held_pages(self) -> int:
        """Those that take memory, in use or not."""
        return len(self._users if self._stored.is_cpu else self._stored)

    def holds(self, slot: int, position: int) -> bool:
        return bool(self._table[slot, position // PAGE_TOKENS] != _NO_PAGE)

    def reserve(self, slots: int, length: int = 0, pages: int = 0) -> None:
        """Have room for this many slots, for this length in each, and for this many more pages."""
        rows, columns = self._table.shape
        if slots > rows or length > columns * PAGE_TOKENS:
            least_rows, least_columns = self._least_table
            self._resize_table(
                _doubled(max(rows, least_rows), slots), _doubled(max(columns, least_columns), pages_for(length))
            )
        if pages and (needed := self.used_pages + pages + 1) > len(self._stored):
            self._resize(max(needed, len(self._stored) * 3 // 2, self._least_pages))

    def make_writable(self, stretches: Sequence[tuple[int, int, int]]) -> None:
        """Give each (slot, start, end) pages of its own for the positions from start up to end."""
        lacking = [
            (slot, column, start)
            for slot, start, end in stretches
            for column in range(start // PAGE_TOKENS, pages_for(end))
            if (entry := self._table[slot, column]) == _NO_PAGE or self._users[entry // self._parts] > 1
        ]
        if lacking:
            self.reserve(0, pages=len(lacking))
            self._users = np.pad(self._users, (0, max(0, self.used_pages + 1 + len(lacking) - len(self._users))))
            free = iter(np.flatnonzero(self._users == 0).tolist())
            for slot, column, start in lacking:
                self._own(slot, column, start, next(free))
        if self._table_has_changed and not self._stored.is_cpu:
            self._device_table.copy_(ops.to_device(self._table, self._stored.device))
        self._table_has_changed = False

    def share(self, source: int, target: int, columns: slice) -> None:
        """Let an empty slot hold some of another's pages."""
        entries = self._table[source, columns]
        self._table[target, columns] = entries
        self._users[entries[entries != _NO_PAGE] // self._parts] += 1
        self._table_has_changed = True

    def release(self, slot: int, columns: slice) -> None:
        entries = self._table[slot, columns]
        self._users[entries[entries != _NO_PAGE] // self._parts] -= 1
        entries[:] = _NO_PAGE

    def shrink(self, spare_bytes: int) -> None:
        """Give memory back, if more than `spare_bytes` and more than half of it is unused."""
        used = self.used_pages + 1
        unused = self.held_pages - used
        if unused > max(used, spare_bytes // self.page_bytes, 0 if self._stored.is_cpu else self._least_pages):
            self._resize(max(used, self._least_pages))

    def _own(self, slot: int, column: int, start: int, free: int) -> None:
        shared = int(self._table[slot, column]) // self._parts
        if shared != _NO_PAGE:
            if self._users[shared] == 1:  # the others have taken their copies
                return
            # The token at `start` is copied too, since a step that was run ahead may have written it already.
            kept = max(0, start + 1 - column * PAGE_TOKENS)
            self._stored[free, :, :, :kept] = self._stored[shared, :, :, :kept]
            self._users[shared] -= 1
        self._table[slot, column] = free * self._parts
        self._users[free] = 1
        self._table_has_changed = True

    def _resize(self, pages: int) -> None:
        """Move the pages that are in use to the start of new memory."""
        old = self._stored
        new = ops.allocate((pages, *old.shape[1:]), old.dtype, old.device)
        live = np.flatnonzero(self._users)
        torch.index_select(old, 0, ops.to_device(live, old.device), out=new[: len(live)])
        # Nothing changes until here, so running out of memory above leaves the pool as it was.
        self._stored = new
        held = self._table != _NO_PAGE
        self._table[held] = np.searchsorted(live, self._table[held] // self._parts) * self._parts
        self._users = self._users[live]
        self._table_has_changed = True
        self.version += 1

    def _resize_table(self, slots: int, columns: int) -> None:
        old = self._table
        self._table = np.zeros((slots, columns), np.int64)
        self._table[: old.shape[0], : old.shape[1]] = old
        self._device_table = torch.from_numpy(self._table).to(self._stored.device)  # on a CPU, the same memory
        self.lengths = torch.cat([self.lengths, self.lengths.new_zeros(slots - len(self.lengths))])
        self.version += 1


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def _doubled(size: int, least: int) -> int:
    while size < least:
        size *= 2
    return size
