"""Writes and locks files so that no reader, crash or second writer meets half of one."""

import errno
import fcntl
import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_PARTIAL = re.compile(r"\.partial-[0-9a-f]{16}")


def read_if_present(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return None


def sync(path: Path) -> None:
    """Waits until a file's bytes, or a folder's names, are on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # how some network file systems say that a folder needs no syncing
            raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        os.close(descriptor)


def write_file(path: Path, data: bytes, *, scratch: Path | None = None, durable: bool = True) -> None:
    """Replaces `path` in one step, unless it already holds `data`.

    The new file is first written in the folder `scratch`, or else beside `path`. If it is `durable`, then after a
    power cut `path` holds all of the old bytes or all of the new.
    """
    if read_if_present(path) == data:
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = (scratch or path.parent) / f".partial-{secrets.token_hex(8)}"
    try:
        partial.write_bytes(data)
        if durable:
            sync(partial)
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        partial.unlink(missing_ok=True)
    if durable:
        sync(path.parent)


def is_partial(path: Path) -> bool:
    """Whether an interrupted `write_file` left it."""
    return _PARTIAL.fullmatch(path.name) is not None and path.is_file()


def _still_names(path: Path, descriptor: int) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(descriptor))
    except FileNotFoundError:
        return False


def _remove_if_last(path: Path, descriptor: int) -> None:
    with suppress(OSError):  # another process holds it, and will remove it in turn
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if _still_names(path, descriptor):
            path.unlink()


@contextmanager
def locked(path: Path, *, exclusive: bool) -> Iterator[None]:
    """Holds a lock file, which exists only while it is held. NFS does not share a folder's locks between hosts."""
    path.parent.mkdir(parents=True, exist_ok=True)
    while True:
        # NFS grants an exclusive lock only on a file that is open for writing.
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            with suppress(PermissionError):  # it is another user's, who has done this already
                os.fchmod(descriptor, path.parent.stat().st_mode & 0o666)  # for all who may write in the folder
            fcntl.flock(descriptor, fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH)
            # The last holder may have removed it while this one waited.
            if _still_names(path, descriptor):
                try:
                    yield
                finally:
                    _remove_if_last(path, descriptor)
                return
        finally:
            os.close(descriptor)


def remove_unless_locked(path: Path) -> bool:
    """Whether it was removed."""
    with path.open("r+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        path.unlink()
    return True
