"""The objectives alone, as a collator for someone else's trainer."""

import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from treadle.data.lengths import SUFFIX, suffix_rate
from treadle.data.objectives import Example, Objective, SpecialTokens
from treadle.errors import TreadleError, suggest
from treadle.ops import key_of
from treadle.settings.model import Arch
from treadle.settings.objectives import MIXTURES, Denoiser, ObjectiveName

IGNORED = -100


class Collator:
    """Corrupt lists of token ids, and pad them into the batch that a transformers model takes.

    `tags` maps a denoiser's kind to the id of its mode token. If an example has more spans than there are
    `sentinels`, it gets fewer and longer ones. A prefix decoder's batch also has `prefix_lengths`.
    """

    def __init__(
        self,
        objective: ObjectiveName | Sequence[Denoiser],
        arch: Arch,
        *,
        end: int,
        sentinels: Sequence[int] = (),
        tags: Mapping[str, int] | None = None,
        pad: int = 0,
        seed: int = 0,
    ) -> None:
        if isinstance(objective, str) and objective not in MIXTURES:
            raise TreadleError(f"Unknown objective '{objective}'. {suggest(objective, MIXTURES)}")
        denoisers = MIXTURES[objective] if isinstance(objective, str) else objective
        if not sentinels and any(denoiser.kind != "S" for denoiser in denoisers):
            raise TreadleError("Span corruption needs the ids of some 'sentinels'.")
        if tags is None and any(denoiser.spelled_tag for denoiser in denoisers):
            raise TreadleError("This mixture needs 'tags', such as {'R': id, 'S': id, 'X': id}, or {} for none.")
        special = SpecialTokens(end, end, list(sentinels), [(tags or {}).get(denoiser.kind) for denoiser in denoisers])
        self._objective = Objective(denoisers, arch, special, context=2**20)
        self._pad = pad
        self._seed = seed
        self._calls = 0

    def __call__(self, texts: Sequence[Any]) -> dict[str, Tensor]:
        """Each text is a list of ids without special tokens, or a mapping with one under "input_ids"."""
        self._calls += 1
        examples = [self._example(index, text) for index, text in enumerate(texts)]
        if self._objective.arch == "encoder-decoder":
            inputs = [example.source for example in examples]
            labels = [example.targets for example in examples]
        else:  # transformers shifts the labels itself
            inputs = [np.append(example.ids, example.targets[-1]) for example in examples]
            labels = [
                np.concatenate([np.full(example.scored[0] + 1, IGNORED), example.targets]) for example in examples
            ]
        batch = {
            "input_ids": _padded(inputs, self._pad),
            "attention_mask": _padded([np.ones_like(ids) for ids in inputs], 0),
            "labels": _padded(labels, IGNORED),
        }
        if self._objective.arch == "prefix":
            batch["prefix_lengths"] = torch.tensor([example.prefix for example in examples])
        return batch

    def _example(self, index: int, text: Any) -> Example:
        ids = np.asarray(text["input_ids"] if isinstance(text, Mapping) else text, np.int64)
        if not len(ids):
            raise TreadleError(f"Text {index} of the batch has no tokens.")
        # A loader's workers each count calls from 0 in every epoch, so their own seeds go in too.
        worker = torch.utils.data.get_worker_info()
        key = key_of(self._seed, worker.seed if worker else 0, self._calls, index, zlib.crc32(ids.tobytes()))
        random = np.random.default_rng([key, 1])
        denoiser = random.choice(len(self._objective.tasks), p=self._objective.weights)
        task = self._objective.tasks[denoiser]
        rate = suffix_rate(task.rate, random.random()) if task.kind == SUFFIX else task.rate
        return self._objective.example(ids, denoiser, rate, True, None, key)


def _padded(rows: Sequence[Any], value: int) -> Tensor:
    return pad_sequence([torch.from_numpy(row) for row in rows], batch_first=True, padding_value=value)
