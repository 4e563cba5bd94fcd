"""Where a model's or tokenizer's files are: in a folder, or in a repository on the hub and so in its cache."""

import os
import re
from collections.abc import Collection
from pathlib import Path

from parigrad.core.errors import FileError
from parigrad.core.extras import require

CONFIG, GENERATION_CONFIG = "config.json", "generation_config.json"
_PART = r"\w([\w.-]*\w)?"
_HUB_NAME = re.compile(rf"(?P<repository>{_PART}(/{_PART})?)(?P<file>(/{_PART})*/{_PART}\.gguf)?", re.ASCII)
_PATIENCE_SECONDS = 10
_NOT_THERE = "Give a folder, a GGUF file, or a hub name such as HuggingFaceTB/SmolLM2-135M-Instruct."


class Folder:
    def __init__(self, path: Path) -> None:
        self.name, self._path = str(path), path

    def find(self, name: str) -> Path | None:
        # A link that leads nowhere is a fault to report, not a file that the model goes without.
        return self._path / name if os.path.lexists(self._path / name) else None

    def names(self) -> Collection[str]:
        return sorted(os.listdir(self._path))

    def absence(self, name: str, cure: str) -> FileError:
        return FileError(f"{self.name} has no {name}. {cure}")

    def get(self, name: str, cure: str) -> Path:
        if (path := self.find(name)) is None:
            raise self.absence(name, cure)
        return path


class Repository(Folder):
    """Asks the hub once what the repository holds. If it gets no answer, it uses the cache alone."""

    def __init__(self, name: str) -> None:
        self.name, self._hub = name, require("huggingface_hub")
        self._commit: str | None = None
        self._listed: list[str] = []
        self._failure: Exception | None = None
        try:
            info = self._hub.model_info(name, timeout=_PATIENCE_SECONDS)
            self._listed = [file.rfilename for file in info.siblings or ()]
        except Exception as error:  # The client passes on those of its HTTP library, which differs among versions.
            self._failure = error

    def find(self, name: str) -> Path | None:
        path = self._cached(name) if self._failure else self._download(name) if name in self._listed else None
        if path is not None and self._commit is None:
            self._commit = path.parents[name.count("/")].name  # So that all files are of one version.
        return path

    def _cached(self, name: str) -> Path | None:
        try:
            found = self._hub.try_to_load_from_cache(self.name, name, revision=self._commit)
        except ValueError:  # No repository can have this name.
            return None
        return Path(found) if isinstance(found, str) else None

    def _download(self, name: str) -> Path:
        try:
            return Path(self._hub.hf_hub_download(self.name, name, revision=self._commit))
        except Exception as error:
            raise self._unavailable(name, error.__cause__ or error) from None

    def names(self) -> Collection[str]:
        return self._listed

    def absence(self, name: str, cure: str) -> FileError:
        return self._unavailable(name, self._failure) if self._failure else super().absence(name, cure)

    def _unavailable(self, name: str, error: BaseException) -> FileError:
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403, 404) or isinstance(error, self._hub.errors.HFValidationError):
            return FileError(
                f"{self.name} is no file or folder here, and the hub has no such model that you may read "
                f"({f'status {status}' if status else 'not a valid name'}, for {name}). Check the name. For a gated "
                "or private model, accept its terms and run: hf auth login"
            )
        if isinstance(error, self._hub.errors.OfflineModeIsEnabled):
            cause, cure = "HF_HUB_OFFLINE is set", "Unset that"
        elif isinstance(error, OSError) and error.filename:
            cause, cure = f"{error.filename} cannot be written ({error.strerror})", "Set HF_HOME to a place with room"
        else:
            detail = f"status {status}" if status else str(error).partition("\n")[0] or type(error).__name__
            cause = f"the hub at {self._hub.constants.ENDPOINT} cannot be reached ({detail})"
            cure = "Check the connection"
        return FileError(
            f"cannot get {name} of {self.name}: that is no folder here, the file is not in the cache, and {cause}. "
            f"{cure}, or give the path of a copy."
        )


def locate(source: str | os.PathLike[str]) -> Folder | Path:
    """A single file is given as its path. What exists here goes before a hub name."""
    if not (text := os.fspath(source)):
        raise FileError(f"the model's name is empty. {_NOT_THERE}")
    if os.path.exists(path := Path(os.path.expanduser(text))):
        return Folder(path) if path.is_dir() else path
    match = _HUB_NAME.fullmatch(text) if isinstance(source, str) else None
    if match is None or match["repository"].endswith((".gguf", ".safetensors")):
        raise FileError(f"{text} does not exist. {_NOT_THERE}")
    repository = Repository(match["repository"])
    return repository.get(match["file"][1:], "Check the file's name.") if match["file"] else repository
