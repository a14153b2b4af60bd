"""A treadle model inside EleutherAI's lm-evaluation-harness. Importing this needs the `eval` extra."""

import contextlib
import itertools
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import lm_eval
import numpy as np
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import postprocess_generated_text
from lm_eval.tasks import TaskManager
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from treadle.console import progress
from treadle.data.objectives import Example
from treadle.errors import TreadleError, reading, suggest
from treadle.evaluation.perplexity import scoring_objective
from treadle.language_model import LanguageModel
from treadle.scoring import score
from treadle.text.files import named_token

_OUR_NAMES = {"num_beams": "beams", "no_repeat_ngram_size": "no_repeat_ngram", "typical_p": "typical"}
_LENGTH_KEYS = ("max_gen_toks", "max_new_tokens", "max_tokens", "max_completion_tokens")


class HarnessModel(TemplateLM):
    """Only a request's context is ever in the bidirectional prefix or the encoder; its answer never is."""

    def __init__(self, lm: LanguageModel) -> None:
        super().__init__()
        self._lm = lm
        self._device = lm.engine.model.device
        self._across = lm.config.has_encoder
        self.backend = "seq2seq" if self._across else "causal"
        self._objective = scoring_objective("prefix-lm", lm.config.arch, lm.tokenizer, lm.context)

    @property
    def eot_token_id(self) -> int:
        return self._lm.tokenizer.roles.end

    @property
    def prefix_token_id(self) -> int:
        """The tokenizer's BOS, or else its end token, as in the harness's own backend. The config may differ."""
        tokenizer = self._lm.tokenizer
        options = self._lm.tokenizer.inherited.options
        has_bos = named_token(options, "bos_token") or tokenizer.opening or not options.get("eos_token")
        return tokenizer.roles.start if has_bos and not self._across else self.eot_token_id

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        return self._lm.tokenizer.encode(string, True) if add_special_tokens is False else self._lm.encode(string)

    def _loglikelihood_tokens(self, requests: Sequence[Any], **_: Any) -> list[tuple[float, bool]]:
        results = []
        with progress("Scoring", len(requests)) as show:
            for scored in score(
                self._lm.engine.model, (self._example(context, answer) for _, context, answer in requests)
            ):
                results.append((-float(scored.losses.sum(dtype=np.float64)), bool(scored.greedy.all())))
                show(len(results))
        return results

    def loglikelihood_rolling(self, requests: Sequence[Any], **_: Any) -> list[float]:
        room = self._lm.context - (self._objective.special.pair_tag is not None) - len(self._lm.tokenizer.opening)
        totals = []
        for request in requests:
            windows = get_rolling_token_windows(self.tok_encode(request.args[0]), self.prefix_token_id, room, 1)
            scores = self._loglikelihood_tokens([(None, *make_disjoint_window(window)) for window in windows])
            totals.append(sum(logprob for logprob, _ in scores))
        return totals

    def generate_until(self, requests: Sequence[Any], **_: Any) -> list[str]:
        # A task with `repeats` sends the same request several times, and each must be another sample.
        repeats: dict[str, Iterator[int]] = defaultdict(itertools.count)
        streams = [
            self._stream(text, given, next(repeats[text])) for text, given in (request.args for request in requests)
        ]
        for stream in streams:
            stream.start()
        texts = []
        with progress("Generating", len(streams)) as show:
            for stream, request in zip(streams, requests, strict=True):
                texts.append(postprocess_generated_text("".join(stream), _stops(request.args[1]), None))
                show(len(texts))
        return texts

    def _example(self, context: list[int], answer: list[int]) -> Example:
        """The oldest of a long context goes, as in the harness's own backends. The objective adds the framing."""
        context = self._lm.tokenizer.without_opening(context)
        head = len(self._objective.pair_head)
        if self._across:
            context = context[:-1] if context[-1:] == [self.eot_token_id] else context
            room = self._lm.context - head - 1
        else:
            room = self._lm.context + 1 - head - len(answer)
        if room < 0 or len(answer) > self._lm.context:
            raise TreadleError(f"An answer has {len(answer)} tokens, more than the context. Raise --context.")
        return self._objective.pair(
            np.array(context[max(0, len(context) - room) :], np.int64), np.array(answer, np.int64)
        )

    def _stream(self, text: str, given: dict[str, Any], choice: int) -> Any:
        options = {_OUR_NAMES.get(name, name): value for name, value in given.items() if name != "until"}
        sampled = options.pop("do_sample", None)
        lengths = [options.pop(key) for key in _LENGTH_KEYS if key in options]
        options["max_tokens"] = length = lengths[0] if lengths else 256
        if sampled is False or "temperature" not in options:
            options["temperature"] = float(bool(sampled))
        ids = self._lm.encode(text)
        room = self._lm.context if self._across else max(1, self._lm.context - length)
        if self._across:  # the harness's own backend counts an encoder's input into the decoder's limit
            options["max_tokens"] += min(len(ids), room) - 1
        stops = _stops(given) if options.get("beams", 1) == 1 else []  # a search's text is cut afterwards
        return self._lm.stream(ids[-room:], choice=choice, **{"seed": 0, "stop": stops, "overflow": "drop", **options})


def _stops(options: dict[str, Any]) -> list[str]:
    until = options.get("until") or ()
    return [stop for stop in ([until] if isinstance(until, str) else until) if stop]


def run_tasks(
    lm: LanguageModel,
    names: Sequence[str],
    folder: str | None = None,
    limit: int | None = None,
    shots: int | None = None,
) -> dict[str, dict[str, Any]]:
    """Each task's metrics. With `folder`, the tasks are the YAML files there."""
    if folder and not Path(folder).is_dir():
        raise TreadleError(f"There is no folder {folder}.")
    with contextlib.redirect_stdout(sys.stderr):
        manager = TaskManager(include_path=folder, include_defaults=folder is None)
        for name in names:
            if name not in manager.all_tasks:
                raise TreadleError(f"Unknown task '{name}'. {suggest(name, manager.all_tasks)[:300]}")
        with reading("the tasks' data"):
            results = lm_eval.simple_evaluate(
                HarnessModel(lm),
                tasks=list(names),
                task_manager=manager,
                limit=limit,
                num_fewshot=shots,
                bootstrap_iters=1000,
                log_samples=False,
            )
    return results["results"]
