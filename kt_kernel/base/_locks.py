"""Locks between processes."""

import errno
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock


@contextmanager
def locked(file: Path, busy: str | None = None) -> Iterator[None]:
    """Waits for the lock, or with `busy` raises that message if it is taken.

    `file` is removed afterwards. The system frees the lock of a process that dies, so a stale file does no harm.
    """
    lock = FileLock(file)
    try:
        lock.acquire(blocking=busy is None)
    except TimeoutError:
        raise ValueError(busy) from None
    except OSError as error:
        if error.errno not in (errno.ENOLCK, errno.EOPNOTSUPP):  # as on some network file systems
            raise
        message = f"{file.parent} has no locks ({error.strerror}), so a second writer there would go unnoticed"
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    try:
        yield
    finally:
        file.unlink(missing_ok=True)
        lock.release()
