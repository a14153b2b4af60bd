"""Tokenise ahead of time, into a folder that `--data` then takes."""

import dataclasses
import itertools
import os
from pathlib import Path
from typing import Any

from treadle.checkpoints.locate import is_preset, named_tokenizer
from treadle.console import note
from treadle.data.sources import Source, require_text, tokenizer_for
from treadle.data.store import read_store, write_store
from treadle.data.summary import section
from treadle.errors import TreadleError
from treadle.settings.data import Reading, as_list
from treadle.settings.fields import parse
from treadle.settings.presets import PRESETS
from treadle.storage import new_folder, require_unused
from treadle.text.chat import with_template_file
from treadle.text.files import write_tokenizer


def prepare(model: str | os.PathLike[str], data: Any, out: str | os.PathLike[str], **reading: Any) -> int:
    """Write a token store for `model`, which for a preset learns a tokenizer. Returns the number of tokens."""
    out = Path(out).expanduser()
    how = parse(Reading, reading)
    require_unused(out)
    sources = [source.without_validation() for source in Source.open_all(as_list(data), how)]
    if not sources:
        raise TreadleError("There is no data to prepare.")
    for path in (path for source in sources for path in (*source.stores, *source.token_files)):
        raise TreadleError(f"{path} is already tokenised. Give it to --data as it is.")
    tokenizer = tokenizer_for(sources, PRESETS[str(model)].vocabulary) if is_preset(model) else named_tokenizer(model)
    tokenizer = with_template_file(tokenizer, how.chat_template)
    together = Source.together(sources)
    with new_folder(out) as folder:
        write_store(folder, itertools.chain.from_iterable(source.records() for source in sources), tokenizer, how)
        # The store's tokenizer carries the columns, so that a run on the store can remember them.
        write_tokenizer(
            tokenizer.with_roles(reading=dataclasses.replace(how, chat_template=None)), folder, closed=False
        )
        corpus = read_store(folder, tokenizer)
        require_text(corpus, together.name)
    note("\n".join(section("Data", together.describe(corpus))))
    return corpus.tokens
