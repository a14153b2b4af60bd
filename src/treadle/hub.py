"""Models and data sets from the Hugging Face hub, through its client and its cache."""

import contextlib
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from treadle.errors import TreadleError, read_json
from treadle.storage import atomically

DATASET_SCHEME = "hf://"
_FRESH_SECONDS = 24 * 3600  # for which a cached model is used without asking the hub for a newer one
_NAME = r"(\w[\w.-]*(?:/\w[\w.-]*)?)"


@dataclass(frozen=True)
class Repository:
    name: str
    revision: str | None  # a branch, a tag or a commit
    kind: str

    def listing(self) -> tuple[Self, list[str]]:
        """The same repository at the commit that the revision means now, and the names of its files."""
        import huggingface_hub as hub

        with self._asking():
            info: Any = hub.repo_info(self.name, revision=self.revision, repo_type=self.kind, timeout=10)
        return replace(self, revision=info.sha), [file.rfilename for file in info.siblings or ()]

    def download(self, file: str) -> Path:
        import huggingface_hub as hub

        with self._asking():
            return Path(hub.hf_hub_download(self.name, file, revision=self.revision, repo_type=self.kind))

    def download_all(self, files: list[str]) -> Path:
        """Returns the folder that holds them."""
        import huggingface_hub as hub

        with self._asking():
            return Path(
                hub.snapshot_download(self.name, revision=self.revision, repo_type=self.kind, allow_patterns=files)
            )

    def files_of(self, commit: str) -> list[str] | None:
        """All that the hub has at that commit, if its client has cached the list."""
        with contextlib.suppress(TreadleError, KeyError):
            return list(read_json(self._cache / "trees" / f"{commit}.json")["files"])
        return None

    def cached(self) -> Path | None:
        """The folder of what has been downloaded so far. Importing the hub's client would take longer than a load."""
        with contextlib.suppress(OSError):
            commit = self.revision if self._is_commit else self._reference.read_text().strip()
            if (folder := self._cache / "snapshots" / str(commit)).is_dir():
                return folder
        return None

    def is_fresh(self) -> bool:
        """Whether the cached copy may be used unasked. A branch or a tag that was named is always looked up."""
        if self.revision:
            return self._is_commit
        return time.time() < self._reference.stat().st_mtime + _FRESH_SECONDS

    def remember(self, commit: str) -> None:
        """Note what the revision means, as the hub's client does, and so when it was last looked up."""
        if not self._is_commit:
            with contextlib.suppress(TreadleError), atomically(self._reference) as path:  # a cache may be read-only
                path.write_text(commit)

    @property
    def _is_commit(self) -> bool:
        return bool(re.fullmatch("[0-9a-f]{40}", self.revision or ""))

    @property
    def _cache(self) -> Path:
        from huggingface_hub import constants

        return Path(constants.HF_HUB_CACHE) / f"{self.kind}s--{self.name.replace('/', '--')}"

    @property
    def _reference(self) -> Path:
        return self._cache / "refs" / (self.revision or "main")

    @contextlib.contextmanager
    def _asking(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the client passes on the errors of its HTTP library
            cause = str(error).strip().partition("\n")[0]
            name = f"{self.name}@{self.revision}" if self.revision else self.name
            raise TreadleError(
                f"'{name}' is not a folder here, and Hugging Face did not provide it ({cause}). "
                f"Check the name, the connection, and for a gated {self.kind} HF_TOKEN."
            ) from None


def model_named(name: str) -> Repository | None:
    """None unless `name` has the form OWNER/NAME or OWNER/NAME@REVISION."""
    parts = re.fullmatch(rf"{_NAME}(?:@(\w[\w.-]*(?:/\w[\w.-]*)*))?", name)
    return Repository(parts[1], parts[2], "model") if parts else None


def dataset_named(name: str) -> tuple[Repository, str]:
    """The repository, and the file, folder or glob within it."""
    parts = re.fullmatch(rf"{DATASET_SCHEME}datasets/{_NAME}(?:@(\w[\w.-]*))?(?:/(.*))?", name)
    if not parts:
        raise TreadleError(f"Cannot read {name}. Write hf://datasets/OWNER/NAME, with @REVISION or /PATH if need be.")
    return Repository(parts[1], parts[2], "dataset"), parts[3] or ""
