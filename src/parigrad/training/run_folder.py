"""Chooses the folder of a run, and keeps other runs out of it."""

import itertools
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from parigrad.core.errors import FileError
from parigrad.training import checkpoints, model_folder

RUNS = Path("runs")
METRICS, TRACE = "metrics.jsonl", "trace.json"
OWN_NAMES = (checkpoints.FOLDER, METRICS, "tensorboard", TRACE)
_LOCK = ".parigrad.lock"


def chosen_by_runs(stem: str | None = None) -> list[Path]:
    """The folders of earlier runs that had no --out."""
    return [folder for folder in RUNS.glob(f"{stem or '*'}-[0-9]*") if checkpoints.stored_in(folder)]


def made_by_a_run(folder: Path) -> tuple[str, ...]:
    """The names there that are a run's. As text they would change with each save, and no run on it could resume."""
    with suppress(OSError):
        if checkpoints.stored_in(folder):
            return *OWN_NAMES, *model_folder.saved_files(with_tokenizer=True)
    return ()


def latest(stem: str | None) -> Path | None:
    """Of those, the one that saved last."""
    folders = chosen_by_runs(stem)
    return max(folders, key=lambda folder: (folder / checkpoints.FOLDER).stat().st_mtime_ns, default=None)


@contextmanager
def claimed(folder: Path | None, stem: str) -> Iterator[Path]:
    """Makes sure that the run can save there, by default in a new folder. One that stays empty is removed again."""
    with ExitStack() as stack:
        place = folder or RUNS
        if os.path.lexists(place) and not os.path.isdir(place):
            raise FileError(f"cannot save to {place}: it is a file. Give --out a folder.")
        for path in reversed([path for path in (place, *place.parents) if not os.path.lexists(path)]):
            stack.callback(_remove_if_empty, path)
        try:
            place.mkdir(parents=True, exist_ok=True)
            if folder is None:
                stack.callback(_remove_if_empty, place := _new_folder(stem))
            with tempfile.TemporaryFile(dir=place, buffering=0) as probe:
                probe.write(b"\0")
        except OSError as error:
            raise FileError(f"cannot save to {place}: {error.strerror}. Give --out a folder you can write.") from None
        stack.enter_context(_locked(place))
        yield place


def check_use(folder: Path, saves_tokenizer: bool, resume: bool, overwrite: bool) -> None:
    """Refuses to replace anything but what this run was told to go on with, or to overwrite."""
    has_checkpoints = bool(checkpoints.stored_in(folder))
    if not (resume and has_checkpoints):  # A save that was killed may have left some of the model's files alone.
        model_folder.refuse_foreign_files(folder, saves_tokenizer)
    has_model = model_folder.holds_model(folder)
    if resume and has_model and not has_checkpoints:
        raise FileError(
            f"{folder} holds a model, but no checkpoint to resume from. To train that model further, use "
            f"--model {folder} with another --out."
        )
    if not (resume or overwrite) and (has_model or has_checkpoints or os.path.lexists(folder / METRICS)):
        raise FileError(
            f"{folder} holds another run. {'Go on with it with --resume, replace' if has_checkpoints else 'Replace'} "
            "it with --overwrite, or give --out another folder."
        )
    model_folder.remove_drafts(folder)


def _new_folder(stem: str) -> Path:
    for number in itertools.count(1):
        with suppress(FileExistsError):  # Making it is the test, since another run may be choosing too.
            (path := RUNS / f"{stem}-{number}").mkdir()
            break
    return path


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """The system ends the lock with the process, however that ends."""
    import filelock

    lock = filelock.FileLock(folder / _LOCK, fallback_to_soft=False)  # A soft one would outlive a killed run.
    try:
        lock.acquire(timeout=2)  # A run that was just killed may take a moment to go.
    except filelock.Timeout:
        raise FileError(f"another run is using {folder}. Stop it first, or give --out another folder.") from None
    except (NotImplementedError, OSError):
        pass  # Some clusters' file systems have no locks.
    try:
        yield
    finally:
        with suppress(OSError):
            (folder / _LOCK).unlink()
        lock.release()
