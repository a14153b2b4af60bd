"""Answer the prompts of some pairs, and compare the answers with their responses."""

import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from treadle.console import progress
from treadle.data.batches import pair_example
from treadle.data.encoding import Encoder
from treadle.data.objectives import Example, Objective
from treadle.data.sources import Source
from treadle.data.store import read_store
from treadle.errors import TreadleError
from treadle.language_model import LanguageModel
from treadle.storage import atomically
from treadle.text import Tokenizer

_BATCH = 64


class _Case(NamedTuple):
    """Of a conversation, only the first reply."""

    ids: list[int]  # of the prompt, as the model gets it
    response_tokens: int
    prompt: str
    response: str


def predict(lm: LanguageModel, sources: Sequence[Source], objective: Objective, limit: int | None, path: Path) -> float:
    """Answer greedily, write each answer, and return the share that match, but for the white space round them."""
    everything = (case for source in sources for case in _cases(source, lm.tokenizer, objective))
    cases = list(itertools.islice(everything, limit))
    longest = 2 * max(case.response_tokens for case in cases)
    matches = 0
    with (
        atomically(path) as partial,
        partial.open("w", encoding="utf-8") as file,
        progress("Generating", len(cases)) as show,
    ):
        for start in range(0, len(cases), _BATCH):
            batch = cases[start : start + _BATCH]
            answers = lm.generate([case.ids for case in batch], max_tokens=longest, temperature=0)
            for case, answer in zip(batch, answers, strict=True):
                matches += case.response.strip() == answer.text.strip()
                record = {"prompt": case.prompt, "response": case.response, "prediction": answer.text}
                file.write(json.dumps(record, ensure_ascii=False) + "\n")
            show(start + len(batch))
    return matches / len(cases)


def _cases(source: Source, tokenizer: Tokenizer, objective: Objective) -> Iterator[_Case]:
    """The texts are the file's own, since decoding tokens would lose what the tokenizer cannot spell."""
    for folder in source.stores:
        corpus = read_store(folder, tokenizer)
        if corpus.summary.unknown:
            raise TreadleError(f"{folder} has lost some of its text to unknown tokens. Give the files themselves.")
        for document in range(len(corpus.documents)):
            prompt, rest, scored = corpus.read_pair(document)
            texts = (tokenizer.decode(prompt), tokenizer.decode(rest[: _first_reply(scored)]))
            yield _case(pair_example(corpus, objective, document), scored, *texts)
    for batch in Encoder(tokenizer, source.reading).batches(source.records() if source.texts else ()):
        for ids, flags, opens, prompt_text, response_text in (
            encoded.documents[0] for encoded in batch if encoded.documents
        ):
            assert flags is not None
            first = int(flags.argmax())
            example = objective.pair(ids[:first], ids[first:], flags[first:], opens)
            yield _case(example, flags[first:], prompt_text, response_text)


def _case(example: Example, scored: np.ndarray, prompt: str, response: str) -> _Case:
    return _Case(example.prompt.tolist(), _first_reply(scored), prompt, response)


def _first_reply(scored: np.ndarray) -> int:
    """Its length in tokens."""
    return int(np.append(scored, False).argmin())
