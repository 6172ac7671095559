"""Keeps two jobs from writing one run folder at once."""

import errno
from contextlib import suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

_NO_LOCKS_HERE = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


class RunLock:
    """A lock on a run folder. It ends with its process, however that ends, and forked loader workers do not keep it."""

    def __init__(self, folder: Path) -> None:
        self.file = folder / "run.lock"
        self._lock: BaseFileLock | None = None

    def __getstate__(self) -> dict[str, object]:
        """Return the state of a copy, such as a spawned loader worker's, which holds no lock."""
        return {"file": self.file, "_lock": None}

    def acquire(self) -> bool:
        """Return False if another process holds the lock. Where the file system has no locks, the run goes ahead."""
        # A singleton, so that a process never locks itself out. A preserved file is neither written nor deleted.
        lock = FileLock(self.file.resolve(), is_singleton=True, thread_local=False, preserve_lock_file=True)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            return False
        except OSError as error:
            if error.errno not in _NO_LOCKS_HERE:
                raise
        self._lock = lock
        return True

    def release(self) -> None:
        if self._lock is None:
            return
        with suppress(OSError):  # The folder may be gone, and Windows does not delete an open file.
            if self.file.stat().st_size == 0:  # Ours is empty. Any other is the user's, of the same name.
                self.file.unlink()
        self._lock.release(force=True)
        self._lock = None
