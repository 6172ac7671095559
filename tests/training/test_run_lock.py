import errno
import fcntl
import multiprocessing
import os
import pickle
import signal
import time
from pathlib import Path

import pytest

from lightning_lm.runs.lock import RunLock

FORK = multiprocessing.get_context("fork")
RUN = Path("run")


def is_free():
    """Whether another process can take the lock."""

    def attempt():
        os._exit(10 if RunLock(RUN).acquire() else 11)

    other = FORK.Process(target=attempt)
    other.start()
    other.join()
    return {10: True, 11: False}[other.exitcode]


def test_the_lock_keeps_out_other_processes_until_it_is_released():
    lock = RunLock(RUN)
    assert lock.acquire()
    pickle.loads(pickle.dumps(lock)).release()
    assert not is_free()
    lock.release()
    assert not any(RUN.iterdir())
    assert is_free()


def test_a_process_is_not_locked_out_by_its_own_earlier_attempt():
    earlier, later = RunLock(RUN), RunLock(RUN.absolute())
    assert earlier.acquire() and later.acquire()
    later.release()
    assert is_free()


def test_a_killed_job_blocks_nothing_even_if_its_forked_worker_lives_on():
    receiver, sender = FORK.Pipe(duplex=False)

    def job():
        lock = RunLock(RUN)
        lock.acquire()
        if os.fork() == 0:
            sender.send(os.getpid())
        time.sleep(60)
        os._exit(0)

    process = FORK.Process(target=job)
    process.start()
    worker = receiver.recv()
    try:
        assert not is_free()
        process.kill()
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        assert is_free()
    finally:
        process.kill()
        os.kill(worker, signal.SIGKILL)
        process.join()


def test_a_users_file_of_the_same_name_is_left_as_it_is():
    RUN.mkdir()
    (RUN / "run.lock").write_text("mine")
    lock = RunLock(RUN)
    assert lock.acquire() and not is_free()
    lock.release()
    assert (RUN / "run.lock").read_text() == "mine"


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK])
def test_a_run_goes_ahead_on_a_file_system_without_locks(number, monkeypatch):
    def flock(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(fcntl, "flock", flock)
    lock = RunLock(RUN)
    assert lock.acquire()
    lock.release()
    assert not any(RUN.iterdir())
