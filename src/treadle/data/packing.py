"""Plan an epoch's rows from document lengths alone, without reading a token."""

from typing import Any

import numpy as np
from numba.extending import register_jitable

from treadle.data.corpus import FLAGS, LENGTH, PLAIN, PROMPT, WITH_NEXT
from treadle.data.lengths import (
    NEXT_TOKEN,
    SUFFIX,
    Limits,
    Task,
    longest_text,
    pair_slots,
    slots,
    suffix_rate,
    target_share,
)
from treadle.data.objectives import PAIR, Objective
from treadle.errors import TreadleError
from treadle.ops.noise import branch, random_word
from treadle.runtime.jit import jit

PIECE = np.dtype(
    [("row", "i8"), ("document", "i8"), ("offset", "i8"), ("length", "i4"), ("denoiser", "i4"), ("rate", "f8")]
)
_DECK = 128  # denoisers are dealt like cards, this many at a time, so that their proportions are exact


def plan_rows(documents: np.ndarray, objective: Objective, key: int) -> np.ndarray:
    """The pieces that hold every token once, in order of row. Each becomes one example."""
    order = _shuffled(documents, key)
    tasks = np.array(objective.tasks, np.float64)
    sizes = (objective.limits, objective.largest_example, len(objective.pair_head))
    pieces = _plan(documents, order, tasks, np.cumsum(objective.weights), *sizes, key)
    if len(documents) and not len(pieces):
        raise TreadleError("No example fits in a row. Raise --context or --target-context.")
    return pieces


def _shuffled(documents: np.ndarray, key: int) -> np.ndarray:
    """The documents' indices in random order, with each group's together."""
    joined = documents[:-1, FLAGS] & WITH_NEXT > 0
    if not joined.any():
        return np.random.RandomState(key).permutation(len(documents))
    group_of = np.concatenate([[0], np.cumsum(~joined)])
    return np.argsort(np.random.RandomState(key).permutation(group_of[-1] + 1)[group_of], kind="stable")


@register_jitable
def _group_slots(documents: np.ndarray, document: int, pair_head: int, limits: Limits) -> tuple[int, int]:
    """The room that a pair needs in each of the two rows, with the rest of its group."""
    inputs = targets = 0
    for member in range(document, len(documents)):
        prompt = documents[member, PROMPT]
        first, second = pair_slots(prompt, documents[member, LENGTH] - prompt, pair_head, limits)
        inputs += first
        targets += second
        if not documents[member, FLAGS] & WITH_NEXT:
            break
    return inputs, targets


@register_jitable
def _task(tasks: np.ndarray, denoiser: int, rate: float) -> Task:
    return Task(int(tasks[denoiser, 0]), rate, tasks[denoiser, 2], int(tasks[denoiser, 3]))


@register_jitable
def _deal(tasks: np.ndarray, cumulative: np.ndarray, by_shape: bool, key: int, denoisers: Any, rates: Any) -> None:
    """Fill a deck with denoisers in their exact proportions: shuffled, or from fewest targets to most."""
    ranks = np.empty(_DECK)
    shift = random_word(key, 0) / 2**32
    for card in range(_DECK):
        denoiser = 0
        while denoiser < len(tasks) - 1 and cumulative[denoiser] <= (card + shift) / _DECK:
            denoiser += 1
        rate = tasks[denoiser, 1]
        if tasks[denoiser, 0] == SUFFIX:
            rate = suffix_rate(rate, random_word(key, 1 + 2 * card) / 2**32)
        rank = random_word(key, 2 + 2 * card) / 2**32
        rank = target_share(_task(tasks, denoiser, rate)) + 0.1 * rank if by_shape else rank
        place = card
        while place and ranks[place - 1] > rank:
            ranks[place] = ranks[place - 1]
            denoisers[place] = denoisers[place - 1]
            rates[place] = rates[place - 1]
            place -= 1
        ranks[place] = rank
        denoisers[place] = denoiser
        rates[place] = rate


@jit()
def _plan(
    documents: np.ndarray,
    order: np.ndarray,
    tasks: np.ndarray,
    cumulative: np.ndarray,
    limits: Limits,
    largest: int,
    pair_head: int,
    key: int,
) -> np.ndarray:
    pieces = np.empty(1024, PIECE)
    count = 0
    denoisers = np.empty(_DECK, np.int64)
    rates = np.empty(_DECK)
    low = 0
    high = -1
    whole_row = (limits.context, limits.target_context, largest)
    row = used = used_targets = 0
    for document in order:
        length = documents[document, LENGTH]
        prompt = documents[document, PROMPT]
        offset = 0
        while offset < length:
            room = (limits.context - used, limits.target_context - used_targets, largest)
            if prompt != PLAIN:
                denoiser = PAIR
                rate = 0.0
                taken = length
                first, second = pair_slots(prompt, length - prompt, pair_head, limits)
                needed = _group_slots(documents, document, pair_head, limits)
                fits = needed[0] <= room[0] and needed[1] <= room[1]
            else:
                if low > high:
                    _deal(tasks, cumulative, limits.target_context > 0, branch(key, count), denoisers, rates)
                    low, high = 0, _DECK - 1
                # The deck is sorted by share of targets. Take from the end that fills whichever row is emptier.
                card = low if used_targets * limits.context > used * limits.target_context else high
                denoiser = denoisers[card]
                rate = rates[card]
                task = _task(tasks, denoiser, rate)
                left = length - offset
                taken = longest_text(task, left, room, limits)
                if count == 0 and 8 * limits.context < left:  # so that each epoch cuts a long text elsewhere
                    taken -= random_word(key, 0) % max(1, taken // 2)
                first, second = slots(task, taken, taken == left, limits)
                # Begin a new row rather than keep a very short piece, or cut a document that a whole row could hold.
                scrap = taken < (1 if task.kind == NEXT_TOKEN or not used else max(1, limits.context // 8))
                needlessly_cut = used > 0 and offset == 0 and longest_text(task, left, whole_row, limits) == left
                fits = taken == left or not (scrap or needlessly_cut)
                if fits:
                    low, high = (low + 1, high) if card == low else (low, high - 1)
            if not fits:
                if not used:
                    return pieces[:0]
                row += 1
                used = 0
                used_targets = 0
                continue
            if count == len(pieces):
                pieces = np.concatenate((pieces, pieces))
            piece = pieces[count]
            piece.row = row
            piece.document = document
            piece.offset = offset
            piece.length = taken
            piece.denoiser = denoiser
            piece.rate = rate
            count += 1
            offset += taken
            used += first
            used_targets += second
    return pieces[:count].copy()
