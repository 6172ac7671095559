"""Keeps two jobs from writing one run folder at once."""

import errno
import os
import sys
from pathlib import Path


class RunLock:
    """A POSIX record lock. It ends with its process, however that ends, and forked loader workers do not keep it."""

    def __init__(self, folder: Path) -> None:
        self.file = folder / "run.lock"
        self._descriptor: int | None = None

    def acquire(self) -> bool:
        """False if another process holds it. Where the system has no such locks, the run goes ahead."""
        if sys.platform == "win32":
            return True
        import fcntl

        self.file.parent.mkdir(parents=True, exist_ok=True)
        while self._descriptor is None:
            descriptor = os.open(self.file, os.O_RDWR | os.O_CREAT, 0o666)
            try:
                fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno in (errno.EACCES, errno.EAGAIN):
                    os.close(descriptor)
                    return False
            if self.file.exists() and os.path.samestat(os.fstat(descriptor), self.file.stat()):
                self._descriptor = descriptor
            else:  # Its holder has just released and deleted it.
                os.close(descriptor)
        return True

    def release(self) -> None:
        if self._descriptor is not None:
            if os.fstat(self._descriptor).st_size == 0:  # Ours is empty. Any other is the user's, of the same name.
                self.file.unlink(missing_ok=True)
            os.close(self._descriptor)
            self._descriptor = None
