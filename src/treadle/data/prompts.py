"""Read a file of prompts, and frame each as the model's own data was."""

import re
from pathlib import Path
from typing import Any

from treadle.data.cells import as_template, cells_of, dotted_names, fields_of, fill, look_up, shown
from treadle.data.columns import PAIR_COLUMNS, PAIRS, Layout
from treadle.data.paths import DataFile, open_text
from treadle.data.readers import read_rows
from treadle.data.records import Filled, Pair
from treadle.errors import TreadleError
from treadle.settings.data import Reading


def read_prompts(path: Path, asked: str | None, tuned: Reading | None) -> tuple[list[Pair], str]:
    """The prompts, as pairs without responses, and a description of how they were read.

    `asked` is a column or a template from the user, and `tuned` is how the model's own data was read.
    """
    remembered = as_template(tuned.prompt) if tuned and tuned.prompt else None
    template = remembered if asked is None else as_template(asked)
    if not DataFile((path,)).is_table:
        return _from_lines(path, template, is_asked=asked is not None)
    header = Reading(text=template or "prompt")
    rows = [(cells_of(row, where), where) for row, where in read_rows(DataFile((path,)), header)]
    if not rows:
        return [], ""
    names = list(dict.fromkeys(name for cells, _ in rows for name in cells))
    if template and all(any(look_up(cells, field) is not None for cells, _ in rows) for field in fields_of(template)):
        layout = Layout(PAIRS, (template,))
    elif asked is None and (column := _usual_column(names)):
        layout = Layout(PAIRS, (f"{{{column}}}",))
        layout = layout.with_columns_beside(names) if tuned or column != "prompt" else layout
    else:
        columns = ", ".join(repr(dotted) for name in names for dotted in dotted_names(name, rows[0][0].get(name)))
        problem = "cannot tell which column holds the prompts" if asked is None else f"cannot find {asked!r}"
        raise TreadleError(f"{path}: {problem}. The columns are {columns:.400}. Name one with --prompt.")
    prompts = [_question(layout, cells, where) for cells, where in rows]
    return prompts, " + ".join([shown(layout.templates[0]), *map(repr, (*layout.joined, *layout.beside))])


def _from_lines(path: Path, template: str | None, is_asked: bool) -> tuple[list[Pair], str]:
    """A template with one field takes each line as that field. A line that is already in its form stays as it is."""
    with open_text(path, None) as file:
        lines = [line.removesuffix("\n") for line in file if line.strip()]
    fields = set(fields_of(template)) if template else set()
    if is_asked and len(fields) > 1:
        raise TreadleError(f"{path} is not a table, so --prompt may have only one field, which takes each line.")
    if template is None or len(fields) > 1 or not fill(template, {}).fixed:
        return [Pair(Filled(line, ((0, len(line)),)), Filled("")) for line in lines], "each line"
    field = fields.pop()
    form = re.compile(re.escape(fill(template, {field: "\0"}).text).replace("\0", ".*"))
    filled = [
        Filled(line, ((0, len(line)),)) if form.fullmatch(line) else fill(template, {field: line}) for line in lines
    ]
    return [Pair(prompt, Filled("")) for prompt in filled], f"each line, as {template!r}"


def _usual_column(names: list[str]) -> str | None:
    return names[0] if len(names) == 1 else next((prompt for prompt, _ in PAIR_COLUMNS if prompt in names), None)


def _question(layout: Layout, cells: Any, where: str) -> Pair:
    try:
        return layout.question(cells)
    except TreadleError as error:
        raise TreadleError(f"{where}: {error}") from None
