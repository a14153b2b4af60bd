"""From what a user names to the data files that it means, and the reasons for leaving the others out."""

import fnmatch
import glob
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from treadle.checkpoints.locate import RUN_FILE
from treadle.console import note
from treadle.data.columns import paired_columns
from treadle.data.paths import STORE_FILE, TABLE_KINDS, TOKEN_KINDS, DataFile, kind_of, line_count
from treadle.errors import TreadleError
from treadle.hub import DATASET_SCHEME, dataset_named
from treadle.settings.data import Reading

Split = Literal["training", "validation", "test"]

_IN_FOLDERS = (".txt", ".text", ".md", ".rst", "", *TABLE_KINDS, *TOKEN_KINDS)
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e|copying|citation)([-_.]\w{1,9})?(\.(md|txt|rst))?"
    r"|(metadata|state|dataset_(info|infos|dict)|dataset-metadata)\.json|cache-\w+\.arrow",
    re.IGNORECASE,
)
_SPLITS: dict[str, Split] = {
    **dict.fromkeys(("train", "training"), "training"),
    **dict.fromkeys(("valid", "validation", "val", "dev", "eval"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_WORDS = "|".join(_SPLITS)
# A folder that is called after a split, or else that word within the file's name.
_SPLIT_WORD = re.compile(rf"(?<![^/])({_WORDS})(?=/)|(?<![a-z])({_WORDS})(?![a-z])(?=[^/]*$)")


@dataclass
class Found:
    files: list[DataFile] = field(default_factory=list)
    validation: list[DataFile] = field(default_factory=list)  # a data set's own split, beside its training split
    left_out: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # names, by the reason

    def leave_out(self, files: Sequence[DataFile], reason: str) -> None:
        for file in files:
            self.left_out[reason] += [path.name for path in file.paths]


def find_files(name: str, reading: Reading, split: Split) -> Found:
    """The files of a folder, glob, prefix or hub data set, in order. Of a data set with splits, those of `split`."""
    found = Found()
    if name.startswith(DATASET_SCHEME):
        _find_on_hub(name, reading, split, found)
    else:
        named = _named_paths(name, reading)
        folders = [path for path in named if path.is_dir() and not (path / STORE_FILE).exists()]
        files = [path.with_suffix(".bin") if path.suffix == ".idx" else path for path in named if path not in folders]
        found.files += _paired(list(dict.fromkeys(files)), reading)
        refuse_unpaired([file.path for file in found.files], reading, languages=True)
        for folder in folders:
            _choose_in_folder(folder, list(_walk(folder)), reading, split, found)
    # A store usually lies beside the text that it was prepared from.
    stores = [file for file in found.files if file.is_store]
    if len(stores) < len(found.files):
        found.leave_out(stores, "a token store among other data; give it a --data of its own")
    found.files = list(dict.fromkeys(file for file in found.files if file not in stores)) or stores
    if not found.files:
        raise TreadleError(
            f"{name} holds no data files. To take files of any type, use a glob such as '{name.rstrip('/')}/**/*.py'. "
            "For files that are paired by line, name their suffixes with --prompt and --response."
        )
    return found


def refuse_unpaired(paths: Sequence[Path], reading: Reading, languages: bool = False) -> None:
    """Stop where text files that would each be a document look like the two sides of pairs."""
    sides = next((file.paths for file in _paired(list(paths), reading) if file.columns), ())
    if languages and len(paths) > 1 and all(re.fullmatch(r"\.[a-z]{2}", kind_of(path)) for path in paths):
        stems = {path.with_name(path.name.rpartition(kind_of(path))[0]) for path in paths}
        if len(stems) == 1 and len({line_count(path, reading.encoding) for path in paths}) == 1:
            sides = tuple(paths)
    if sides:
        first, second = (kind_of(path)[1:] for path in sides[:2])
        raise TreadleError(
            f"{sides[0]} and {sides[1].name} could be two documents, or pairs of lines. For pairs, give both as one "
            f"--data '{sides[0].with_name(sides[0].name.rpartition(kind_of(sides[0]))[0])}.*' with --prompt {first} "
            f"--response {second}. For documents, rename one."
        )


def _named_paths(name: str, reading: Reading) -> list[Path]:
    path = Path(name).expanduser()
    if path.exists():
        return [path]
    if Path(f"{path}.idx").exists():
        return [Path(f"{path}.bin")]
    if matches := sorted(map(Path, glob.glob(str(path), recursive=True))):
        return matches
    with_suffixes = sorted(map(Path, glob.glob(f"{glob.escape(str(path))}.*")))
    if paired := [path for file in _paired(with_suffixes, reading) if file.columns for path in file.paths]:
        return paired
    raise TreadleError(f"There is no file or folder {name}.")


def _walk(top: Path) -> Iterator[Path]:
    """Files and token stores. Hidden files and runs' folders are passed over."""
    seen = set()  # links may lead round in a circle
    for folder, inner, names in os.walk(top, followlinks=True):
        is_new = os.path.realpath(folder) not in seen and RUN_FILE not in names
        seen.add(os.path.realpath(folder))
        goes_deeper = is_new and STORE_FILE not in names
        inner[:] = sorted(name for name in inner if goes_deeper and not _is_hidden(name))
        if STORE_FILE in names:
            yield Path(folder)
        elif is_new:
            yield from (Path(folder, name) for name in sorted(names) if not _is_hidden(name))


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _find_on_hub(address: str, reading: Reading, split: Split, found: Found) -> None:
    """Choose by the files' names, so that only what is used is downloaded."""
    repository, wanted = dataset_named(address)
    try:
        pinned, names = repository.listing()
        repository.remember(str(pinned.revision))
    except TreadleError:
        if (cached := repository.cached()) is None:
            raise
        note(f"Hugging Face did not answer, so {address} is read from what was downloaded before.")
        pinned = replace(repository, revision=cached.name)
        names = [path.relative_to(cached).as_posix() for path in _walk(cached)]
    top = Path(DATASET_SCHEME)  # which is no folder here
    paths = [top / name for name in sorted(names) if not any(map(_is_hidden, name.split("/")))]
    if named := [path for path in paths if fnmatch.fnmatchcase(path.relative_to(top).as_posix(), wanted)]:
        found.files = _paired(named, reading)
    else:
        _choose_in_folder(top / wanted, [path for path in paths if top / wanted in path.parents], reading, split, found)

    def downloaded(file: DataFile) -> DataFile:
        if (index := file.path.with_suffix(".idx")) in paths:
            pinned.download(index.relative_to(top).as_posix())
        return file._replace(paths=tuple(pinned.download(path.relative_to(top).as_posix()) for path in file.paths))

    found.files = [downloaded(file) for file in found.files]
    found.validation = [downloaded(file) for file in found.validation]


def _choose_in_folder(top: Path, paths: list[Path], reading: Reading, split: Split, found: Found) -> None:
    files = []
    for file in _paired([path for path in paths if path.suffix != ".idx"], reading):
        if _NOT_DATA.fullmatch(file.path.name):
            found.leave_out([file], "not data")
        elif file.columns or file.is_store or kind_of(file.path) in _IN_FOLDERS:
            files.append(file)
        else:
            found.leave_out([file], "of other types; a glob takes any")
    splits = _by_split(top, files)
    if not splits:
        found.files += files
        return
    found.files += splits.pop(split if split in splits else "test")
    if split == "training":
        found.validation += splits.pop("validation", [])
    for name, others in splits.items():
        found.leave_out(others, f"the {name} split" if name else "in no split")


def _by_split(top: Path, files: list[DataFile]) -> dict[Split | None, list[DataFile]]:
    """Empty unless the folder is a data set with splits.

    One novel with a train in its title must not make it one. So there must be a second split whose name begins in
    the same way, and most files must be in a split.
    """
    splits: dict[Split | None, list[DataFile]] = defaultdict(list)
    beginnings: dict[str, set[Split]] = defaultdict(set)
    for file in files:
        name = file.path.relative_to(top).as_posix()
        word = _SPLIT_WORD.search(name.lower())
        splits[_SPLITS[word[0]] if word else None].append(file)
        if word:
            beginnings[name[: word.start()]].add(_SPLITS[word[0]])
    whole = [beginning for beginning, present in beginnings.items() if "training" in present and len(present) > 1]
    if not whole or 2 * len(splits.get(None, ())) >= len(files):
        return {}
    if len(subsets := sorted({beginning.rpartition("/")[0] for beginning in whole})) > 1:
        raise TreadleError(
            f"The data set has several subsets: {', '.join(subsets[:20])}. Add the one that you mean to its path."
        )
    return dict(splits)


def _paired(paths: list[Path], reading: Reading) -> list[DataFile]:
    """Text files whose names differ only in the wanted columns, such as train.en and train.de, become one table."""
    tables: dict[Path, DataFile] = {}
    for columns in paired_columns(reading):
        column_word = re.compile(rf"(.*(?<![a-z\d]))({'|'.join(map(re.escape, columns))})((?![a-z\d]).*)", re.I)
        groups: dict[tuple[Path, str, str], dict[str, Path]] = defaultdict(dict)
        for path in paths:
            if kind_of(path) not in (*TABLE_KINDS, *TOKEN_KINDS) and (parts := column_word.fullmatch(path.name)):
                groups[path.parent, parts[1], parts[3]][parts[2].casefold()] = path
        for group in groups.values():
            if len(group) == len(columns):
                tables |= dict.fromkeys(group.values(), DataFile(tuple(group[name] for name in columns), columns))
    return list(dict.fromkeys(tables.get(path, DataFile((path,))) for path in paths))
