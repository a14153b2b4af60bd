"""The pages that hold keys and values, and which slot uses which (Kwon et al., 2023).

Slots that begin alike share pages. A slot that writes to a shared page gets a copy of its own first.
"""

from collections.abc import Sequence

import numpy as np
import torch

from treadle import ops
from treadle.settings.model import ModelConfig

PAGE_TOKENS = 32
_NO_PAGE = 0  # page 0 is never handed out, so an empty place in the table can still be read
_FIRST_PAGES = 17
_FIRST_TABLE = (16, 32)


class PagePool:
    """The pages of layers that keep the same tokens. A page has a part in each of those layers."""

    def __init__(self, config: ModelConfig, layers: int, window: int, dtype: torch.dtype, device: torch.device) -> None:
        self.window = window
        self.version = 0  # changes when a tensor moves, which outdates a recorded graph
        self.lengths = torch.zeros(0, dtype=torch.long, device=device)  # of each slot's source, for cross attention
        # Keys and values are the two halves of dimension 1.
        self._stored = torch.empty(
            layers, 2, 1, config.kv_heads, PAGE_TOKENS, config.head_width, dtype=dtype, device=device
        )
        self.page_bytes = self._stored.nbytes
        self._users = np.ones(1, np.int64)  # how many slots hold each page
        self._table = np.zeros((0, 0), np.int64)
        self._device_table = torch.from_numpy(self._table)
        self._table_has_changed = False

    def layer(self, index: int) -> ops.PagedKV:
        return ops.PagedKV(self._stored[index, 0], self._stored[index, 1], self._device_table)

    @property
    def used_pages(self) -> int:
        return int(np.count_nonzero(self._users)) - 1

    @property
    def nbytes(self) -> int:
        return self._stored.nbytes

    def holds(self, slot: int, position: int) -> bool:
        return bool(self._table[slot, position // PAGE_TOKENS] != _NO_PAGE)

    def reserve(self, slots: int, length: int = 0, pages: int = 0) -> None:
        """Have room for this many slots, for this length in each, and for this many more pages."""
        rows, columns = self._table.shape
        if slots > rows or length > columns * PAGE_TOKENS:
            wanted = (slots, pages_for(length))
            self._resize_table(
                *(
                    _doubled(max(*sizes), need)
                    for *sizes, need in zip(self._table.shape, _FIRST_TABLE, wanted, strict=True)
                )
            )
        if pages and (needed := self.used_pages + pages + 1) > len(self._users):
            self._resize(max(needed, len(self._users) * 3 // 2, _FIRST_PAGES))

    def make_writable(self, stretches: Sequence[tuple[int, int, int]]) -> None:
        """Give each (slot, start, end) pages of its own for the positions from start up to end."""
        table = self._table
        lacking = [
            (slot, column, start)
            for slot, start, end in stretches
            for column in range(start // PAGE_TOKENS, pages_for(end))
            if table[slot, column] == _NO_PAGE or self._users[table[slot, column]] > 1
        ]
        if lacking:
            self.reserve(0, pages=len(lacking))
            # The lowest pages go first, so that memory which was never needed is never touched.
            free = iter(np.flatnonzero(self._users == 0).tolist())
            for slot, column, start in lacking:
                self._own(slot, column, start, next(free))
        if self._table_has_changed and not self._stored.is_cpu:
            self._device_table.copy_(ops.to_device(self._table, self._stored.device))
        self._table_has_changed = False

    def share(self, source: int, target: int, columns: slice) -> None:
        """Let an empty slot hold some of another's pages."""
        pages = self._table[source, columns]
        self._table[target, columns] = pages
        self._users[pages[pages != _NO_PAGE]] += 1
        self._table_has_changed = True

    def release(self, slot: int, columns: slice) -> None:
        pages = self._table[slot, columns]
        if pages.any():
            self._users[pages[pages != _NO_PAGE]] -= 1
            pages[:] = _NO_PAGE

    def shrink(self, spare_bytes: int) -> None:
        """Give memory back, if more than `spare_bytes` and more than half of it is unused."""
        used = self.used_pages + 1
        if len(self._users) > used + max(used, spare_bytes // self.page_bytes, _FIRST_PAGES):
            self._resize(used + _FIRST_PAGES)

    def _own(self, slot: int, column: int, start: int, free: int) -> None:
        shared = int(self._table[slot, column])
        if shared != _NO_PAGE:
            if self._users[shared] == 1:  # the others have taken their copies
                return
            # The token at `start` is copied too, since a step that was run ahead may have written it already.
            kept = max(0, start + 1 - column * PAGE_TOKENS)
            self._stored[:, :, free, :, :kept] = self._stored[:, :, shared, :, :kept]
            self._users[shared] -= 1
        self._table[slot, column] = free
        self._users[free] = 1
        self._table_has_changed = True

    def _resize(self, pages: int) -> None:
        """Move the pages that are in use to the start of new memory."""
        old = self._stored
        new = ops.allocate((*old.shape[:2], pages, *old.shape[3:]), old.dtype, old.device)
        live = np.flatnonzero(self._users)
        index = ops.to_device(live, old.device)
        for before, after in zip(old.flatten(0, 1), new.flatten(0, 1), strict=True):
            torch.index_select(before, 0, index, out=after[: len(live)])
        # Nothing changes until here, so running out of memory above leaves the pool as it was.
        self._stored = new
        self._table[:] = np.searchsorted(live, self._table)
        self._users = np.pad(self._users[live], (0, pages - len(live)))
        self._table_has_changed = True
        self.version += 1

    def _resize_table(self, slots: int, columns: int) -> None:
        self._table = np.pad(self._table, ((0, slots - self._table.shape[0]), (0, columns - self._table.shape[1])))
        self._device_table = torch.from_numpy(self._table).to(self._stored.device)  # on a CPU, the same memory
        self.lengths = torch.cat([self.lengths, self.lengths.new_zeros(slots - len(self.lengths))])
        self.version += 1


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def _doubled(size: int, least: int) -> int:
    while size < least:
        size *= 2
    return size
