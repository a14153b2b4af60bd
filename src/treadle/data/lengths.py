"""How long an example comes out, from its text's length alone. Rows are planned with this arithmetic."""

from typing import NamedTuple

from numba.extending import register_jitable

NEXT_TOKEN, SUFFIX, SPANS = range(3)


class Task(NamedTuple):
    """What one example asks of the model: a denoiser, with any random rate already drawn."""

    kind: int
    rate: float
    mean_span: float
    head: int  # tokens before the text: the tokenizer's opening, and the mode's tag


class Limits(NamedTuple):
    context: int
    target_context: int  # of an encoder-decoder's decoder; 0 if there is no encoder
    sentinels: int


@register_jitable
def masking(task: Task, length: int, sentinels: int) -> tuple[int, int]:
    """How many tokens are masked, and in how many spans: T5's counts, but never none and never too many."""
    if task.kind == NEXT_TOKEN:
        return length, 0
    masked = max(1, min(round(length * task.rate), length - 1))
    if task.kind == SUFFIX:
        return masked, 0
    return masked, max(1, min(round(masked / task.mean_span), length - masked + 1, sentinels))


@register_jitable
def slots(task: Task, length: int, ends: bool, limits: Limits) -> tuple[int, int]:
    """The slots that an example takes in the row, and in the decoder's row if that is apart.

    `ends` says that the text ends its document, so that the end token is a target too.
    """
    masked, spans = masking(task, length, limits.sentinels)
    closed = task.kind == SPANS or limits.target_context > 0
    inputs = 1 if task.kind == NEXT_TOKEN else max(1, task.head + length - masked + spans + int(closed))
    targets = masked + spans + int(ends or task.kind == SPANS)
    return (inputs, targets) if limits.target_context else (inputs + targets - 1, 0)


@register_jitable
def longest_text(task: Task, available: int, room: tuple[int, int, int], limits: Limits) -> int:
    """The most of a document's remaining tokens whose example fits (the row, the decoder's row, both together)."""
    low, high = 0, min(available, room[2])
    while low < high:
        middle = (low + high + 1) // 2
        first, second = slots(task, middle, middle == available, limits)
        if first <= room[0] and second <= room[1] and first + second <= room[2]:
            low = middle
        else:
            high = middle - 1
    return low


@register_jitable
def pair_lengths(prompt: int, response: int, head: int, limits: Limits) -> tuple[int, int]:
    """How much of each is kept. The prompt gives way first, down to half of the row."""
    if limits.target_context:
        return min(prompt, limits.context - head - 1), min(response, limits.target_context)
    room = limits.context + 1 - (head if prompt else max(head, 1))
    kept = min(prompt, max(room // 2, room - response))
    return kept, min(response, room - kept)


@register_jitable
def pair_slots(prompt: int, response: int, head: int, limits: Limits) -> tuple[int, int]:
    prompt, response = pair_lengths(prompt, response, head, limits)
    return (head + prompt + 1, response) if limits.target_context else (max(1, head + prompt) + response - 1, 0)


@register_jitable
def target_share(task: Task) -> float:
    """Of a long example's tokens, the share that are targets."""
    sentinels = task.rate / task.mean_span if task.kind == SPANS else 0.0
    return (task.rate + sentinels) / (1 + 2 * sentinels)


@register_jitable
def suffix_rate(mean: float, uniform: float) -> float:
    """A suffix's share is uniform, over the widest range that has this mean."""
    return mean + (2 * uniform - 1) * min(mean, 1 - mean)
