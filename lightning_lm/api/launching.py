"""Runs a sweep's points as `fit` commands: side by side on this machine, or as SLURM jobs through submitit."""

import importlib.util
import os
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Any, Protocol

from tqdm.auto import tqdm

from lightning_lm.data.cache import digest
from lightning_lm.errors import UserError
from lightning_lm.runs.lock import RunLock
from lightning_lm.runs.sweep_folder import Point


@dataclass(frozen=True)
class Job:
    """A point, its command line, and what its Trainer asks for. `devices` is 0 where the recipe names which."""

    point: Point
    arguments: list[str]
    accelerator: str
    devices: int
    nodes: int

    @property
    def fit(self) -> list[str]:
        """The arguments that start the run, and also resume it."""
        return ["fit", *self.arguments, f"--trainer.default_root_dir={self.point.run.path}", "--ckpt_path=last"]


class Launcher(Protocol):
    pause: float  # Seconds between two looks at what has ended.

    def try_start(self, job: Job) -> bool:
        """Start the job if there is room for it, and return whether it has started."""

    def ended(self) -> list[Job]:
        """Return the jobs that have ended since the last call."""

    def leave(self) -> None:
        """Called when the sweep ends, also early."""


def run_all(jobs: Sequence[Job], launcher: Launcher) -> None:
    """Return once every job has ended, well or badly."""
    waiting, left = list(jobs), len(jobs)
    with _exiting_on_sigterm(), tqdm(None, "Sweep", left, unit="point", smoothing=0) as bar:
        try:
            while left:
                waiting = [job for job in waiting if not launcher.try_start(job)]
                time.sleep(launcher.pause)
                if sys.stderr.isatty():
                    bar.refresh()
                for job in launcher.ended():
                    bar.write(f"{job.point.name} {'is complete' if job.point.is_complete() else 'has failed'}.")
                    bar.update()
                    left -= 1
        finally:
            launcher.leave()


def start(module: str, arguments: list[str], variables: Mapping[str, str] = {}, log: IO[bytes] | None = None) -> Any:
    """Start a Python module in a process of its own. Without -P, a folder named like a package would hide that."""
    command = [sys.executable, "-P", "-m", module, *arguments]
    return subprocess.Popen(command, env={**os.environ, **variables}, stdin=subprocess.DEVNULL, stdout=log, stderr=log)


class Machine:
    """The cores and the free GPUs of this machine."""

    pause = 0.2

    def __init__(self, every: Sequence[Job], free_gpus: Sequence[str], most: int | None) -> None:
        import joblib

        cores, ranks = joblib.cpu_count(), max(job.devices for job in every)
        on_gpus = [job.devices for job in every if job.accelerator == "cuda"]
        if max(on_gpus, default=0) > len(free_gpus):
            raise UserError(
                f"A point needs {max(on_gpus)} GPUs, and {len(free_gpus)} are free. Lower --trainer.devices, or wait."
            )
        self.free_gpus = list(free_gpus)
        if any(job.accelerator not in ("cpu", "cuda") or not job.devices for job in every):
            room = 1
        else:
            room = len(free_gpus) // min(on_gpus) if on_gpus else max(1, cores // ranks)
        # From all points, and not from those that are left, since the number of threads changes the rounding.
        self.most = min(most or room, len(every))
        self.threads = max(1, cores // (self.most * max(ranks, 1)))
        self._running: list[tuple[Job, Any, list[str]]] = []

    def try_start(self, job: Job) -> bool:
        needed = job.devices if job.accelerator == "cuda" else 0
        if len(self._running) >= self.most or needed > len(self.free_gpus) or _is_being_written(job.point):
            return False
        gpus, self.free_gpus = self.free_gpus[:needed], self.free_gpus[needed:]
        variables = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(self.threads))}
        if gpus:
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        _clear_status(job.point)
        with (job.point.logs / "fit.log").open("ab") as log:
            self._running.append((job, start("lightning_lm", job.fit, variables, log), gpus))
        return True

    def ended(self) -> list[Job]:
        ended = [entry for entry in self._running if entry[1].poll() is not None]
        for job, process, gpus in ended:
            self._running.remove((job, process, gpus))
            job.point.status_file.write_text(f"{process.returncode}\n", encoding="utf-8")
            self.free_gpus += gpus
        return [job for job, _, _ in ended]

    def leave(self) -> None:
        """Have the runs save and exit."""
        for _, process, _ in self._running:
            process.terminate()
        for _, process, _ in self._running:
            process.wait()


class Cluster:
    """A SLURM job for each point. One that nears its time limit saves, and puts itself back in the queue."""

    pause = 10.0

    def __init__(self, options: Mapping[str, Any]) -> None:
        if importlib.util.find_spec("submitit") is None:
            raise UserError("A sweep on SLURM needs an extra. In lightning_lm's folder, run pip install '.[slurm]'.")
        if shutil.which("sbatch") is None:
            raise UserError("SLURM's sbatch is not on the PATH. Start the sweep on a login node, or leave --slurm out.")
        self.options = {name.lstrip("-").replace("-", "_"): value for name, value in options.items()}
        if "time" not in self.options:
            raise UserError("A job on SLURM needs a time limit, as in --slurm time=04:00:00.")
        self._queue = self._queued()
        self._submitted: list[Job] = []

    def try_start(self, job: Job) -> bool:
        if _job_name(job) not in self._queue:  # Otherwise it is from an earlier call, which was ended.
            self._submit(job)
        self._submitted.append(job)
        return True

    def ended(self) -> list[Job]:
        try:
            queue = self._queued()
        except UserError:  # A busy controller does not answer now and then.
            return []
        ended = [job for job in self._submitted if _job_name(job) not in queue]
        self._submitted = [job for job in self._submitted if _job_name(job) in queue]
        return ended

    def leave(self) -> None:
        if self._submitted:
            tqdm.write(f"{len(self._submitted):,} jobs stay in SLURM's queue. The same command waits for them again.")

    def _submit(self, job: Job) -> None:
        import submitit

        _clear_status(job.point)
        tasks = max(job.devices, 1)
        options = {"nodes": job.nodes, "ntasks_per_node": tasks, "signal": "TERM@300", "requeue": True}
        if job.accelerator in ("gpu", "cuda") and not any(name.startswith(("gpus", "gres")) for name in self.options):
            options["gpus_per_node"] = tasks
        cpus = self.options.get("cpus_per_task")
        executor = submitit.SlurmExecutor(job.point.logs)
        executor.update_parameters(
            additional_parameters={**options, **self.options, "job_name": _job_name(job)},
            stderr_to_stdout=True,
            srun_args=[f"--cpus-per-task={cpus}"] if cpus else [],
            teardown=[
                "status=$?",
                'if [ "$status" -eq 143 ] || [ "$status" -eq 138 ]; then scontrol requeue "$SLURM_JOB_ID"; fi',
                f'echo "$status" > {shlex.quote(str(job.point.status_file.absolute()))}',
                'exit "$status"',
            ],
        )
        try:  # Each task becomes the command, so that the command itself gets SLURM's signals.
            executor.submit(os.execv, sys.executable, [sys.executable, "-P", "-m", "lightning_lm", *job.fit])
        except submitit.core.utils.FailedJobError as error:
            raise UserError(f"SLURM refused the job of {job.point.name}: {error}") from error

    @staticmethod
    def _queued() -> set[str]:
        """Return the names of the user's jobs. submitit would ask `sacct`, which needs a cluster with accounting."""
        answer = subprocess.run(["squeue", "--me", "--noheader", "--format=%j"], capture_output=True, text=True)
        if answer.returncode:
            raise UserError(f"SLURM's squeue failed: {answer.stderr.strip()}")
        return set(answer.stdout.split())


def _job_name(job: Job) -> str:
    return f"{job.point.name[:40]}-{digest(str(job.point.run.path.resolve()))[:8]}"


def _clear_status(point: Point) -> None:
    point.logs.mkdir(parents=True, exist_ok=True)
    point.status_file.unlink(missing_ok=True)


def _is_being_written(point: Point) -> bool:
    """Return whether a run still goes on, as it does when only the sweep's own process was killed."""
    if not point.run.path.is_dir():
        return False
    lock = RunLock(point.run.path)
    is_free = lock.acquire()
    lock.release()
    return not is_free


@contextmanager
def _exiting_on_sigterm() -> Iterator[None]:
    """Turn SIGTERM into an exception, so that the runs are told to stop. Only the main thread can."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    earlier = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, earlier)
