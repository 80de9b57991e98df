"""Atomic file replacement: the destination is either fully written or unchanged."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replace_atomically(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path with the suffix of `path`, and rename it to `path` on success."""
    destination = Path(path).resolve()
    if destination.exists() and not destination.is_file():
        raise ValueError(f"cannot write {path}: it is not a regular file")
    temporary_path = destination.with_name(f".{secrets.token_hex(8)}{Path(path).suffix}")
    try:
        temporary_path.touch(exist_ok=False)
        if destination.exists():
            shutil.copymode(destination, temporary_path)
        yield temporary_path
        with temporary_path.open("r+b") as file:
            os.fsync(file.fileno())
        temporary_path.replace(destination)
    except OSError as error:  # The original message names the temporary path.
        raise OSError(error.errno, error.strerror or str(error), os.fspath(path)) from None
    finally:
        temporary_path.unlink(missing_ok=True)
