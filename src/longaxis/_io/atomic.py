"""Atomic output: a file appears complete or not at all."""

import errno
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from longaxis.exceptions import InputError

PathLike = str | os.PathLike[str]

# Errors that only a write can raise. Python attaches no file name to them.
_CAPACITY_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def write_atomically(path: PathLike, inputs: Iterable[PathLike] = ()) -> Iterator[Path]:
    """Yield a temporary sibling of `path` that replaces it only if the block succeeds."""
    with write_all_atomically([path], inputs) as (temporary,):
        yield temporary


@contextmanager
def write_all_atomically(
    paths: Iterable[PathLike], inputs: Iterable[PathLike] = ()
) -> Iterator[list[Path]]:
    """Yield a temporary sibling for each path, and rename them once all are written."""
    targets = {_make_temporary_path(target): target for target in check_outputs(paths, inputs)}
    with ExitStack() as cleanup:
        for temporary, target in targets.items():
            cleanup.callback(temporary.unlink, missing_ok=True)
            with _attribute_errors({temporary: target}):
                temporary.touch(exist_ok=False)
        with _attribute_errors(targets):
            yield list(targets)
        for temporary, target in targets.items():
            # A full disk may be reported only when the data is flushed.
            with _attribute_errors({temporary: target}), temporary.open("rb+") as file:
                os.fsync(file.fileno())
            if target.exists():
                temporary.chmod(target.stat().st_mode & 0o777)
        for temporary, target in targets.items():
            temporary.replace(target)


@contextmanager
def create_directories(directories: Iterable[Path]) -> Iterator[None]:
    """Create the missing directories, and remove them again if the block fails."""
    ancestors = {path for directory in directories for path in (directory, *directory.parents)}
    missing = sorted(path for path in ancestors if not path.exists())
    try:
        for directory in missing:
            directory.mkdir(exist_ok=True)
        yield
    except BaseException:
        for directory in reversed(missing):
            with suppress(OSError):
                directory.rmdir()
        raise


def check_outputs(paths: Iterable[PathLike], inputs: Iterable[PathLike] = ()) -> list[Path]:
    """Reject paths that cannot or must not be written. Return the paths with links resolved."""
    input_ids = {_get_file_id(Path(path)) for path in inputs} - {None}
    targets: dict[Path, None] = {}
    for name in (os.fspath(path) for path in paths):
        if name in ("", "-") or name.endswith(("/", os.sep)):
            raise InputError(f'"{name}" does not name a file.', "Give a file name.")
        path = Path(name)
        target = path.resolve()
        if not target.parent.is_dir():
            problem = f'there is no directory "{path.parent}".'
            raise InputError(problem, "Create it first.", location=str(path))
        if target.exists() and not target.is_file():
            kind = "a directory" if target.is_dir() else "not a regular file"
            raise InputError(f"{path} is {kind}.", "Give a file name.")
        if _get_file_id(target) in input_ids:
            raise InputError(f"{path} is also an input and would be lost.", "Choose another name.")
        if target in targets:
            raise InputError(f"{path} would be written twice.", "Give each output its own name.")
        targets[target] = None
    return list(targets)


@contextmanager
def _attribute_errors(targets: dict[Path, Path]) -> Iterator[None]:
    """Name the target in an OSError that writing its temporary file raises."""
    try:
        yield
    except OSError as error:
        if error.filename is None and error.errno in _CAPACITY_ERRORS and targets:
            # Files are written in turn, so the largest modification time marks the failed one.
            temporary = max(targets, key=lambda path: path.exists() and path.stat().st_mtime_ns)
        elif (temporary := Path(str(error.filename))) not in targets:
            raise
        raise OSError(error.errno, error.strerror, str(targets[temporary])) from None


def _get_file_id(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _make_temporary_path(target: Path) -> Path:
    # Hidden, so that a directory of shards stays readable after SIGKILL. The suffix is kept,
    # because writers such as np.save depend on it.
    return target.with_name(f".partial-{os.urandom(6).hex()}-{target.name[-50:]}")
