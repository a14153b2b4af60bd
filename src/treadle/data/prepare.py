"""Tokenise ahead of time, into a folder that `--data` then takes."""

import itertools
import os
from pathlib import Path
from typing import Any

from treadle.checkpoints.locate import named_tokenizer
from treadle.data.paths import STORE_FILE
from treadle.data.sources import Source, tokenizer_for
from treadle.data.store import write_store
from treadle.errors import TreadleError, read_json
from treadle.settings.data import Reading, as_list
from treadle.settings.fields import parse
from treadle.settings.presets import PRESETS
from treadle.storage import new_folder, require_unused
from treadle.text.files import write_tokenizer


def prepare(model: str | os.PathLike[str], data: Any, out: str | os.PathLike[str], **reading: Any) -> int:
    """Write a token store for `model`, which for a preset learns a tokenizer. Returns the number of tokens."""
    out, how = Path(out).expanduser(), parse(Reading, reading)
    require_unused(out)
    sources = [Source.open(each, how) for each in as_list(data)]
    for path in (path for source in sources for path in (*source.stores, *source.token_files)):
        raise TreadleError(f"{path} is already tokenised. Give it to --data as it is.")
    tokenizer = tokenizer_for(sources, PRESETS[model].vocabulary) if model in PRESETS else named_tokenizer(model)
    with new_folder(out) as folder:
        write_store(folder, itertools.chain.from_iterable(source.records() for source in sources), tokenizer)
        write_tokenizer(tokenizer, folder, closed=False)
        if not (tokens := read_json(folder / STORE_FILE)["tokens"]):
            raise TreadleError(
                f"{', '.join(source.name for source in sources)} holds no text. Give data that is not empty."
            )
    return tokens
