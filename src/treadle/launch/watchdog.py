"""Run a job in other processes, notice one that dies or freezes, and start again from the last checkpoint.

It imports no PyTorch, so it costs little time and memory.
"""

import contextlib
import itertools
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import psutil

from treadle.console import note
from treadle.errors import RunFailed
from treadle.launch.heartbeat import STEP, Phase, before_any_phase, stop_requests, stopped_by
from treadle.launch.ranks import launcher_rank
from treadle.runs import saved_steps

_TICK = 0.1  # seconds
_GRACE = 2.0  # extra seconds, so that a frozen rank is reported by its own host and not by those waiting for it


class _Failure(Exception):
    """One that starting again may mend."""


@dataclass
class _Rank:
    number: int
    process: psutil.Process | None
    phase: Phase
    phases: int = 0  # begun so far
    suspended: float = 0.0  # seconds
    ending: tuple[str, Any] | None = None

    def __str__(self) -> str:
        kind, step = self.phase[:2]
        return f"Rank {self.number}, in " + (f"step {step}" if kind == STEP else f"the {kind}")

    @property
    def status(self) -> str:
        with contextlib.suppress(psutil.NoSuchProcess):
            if self.process:
                return self.process.status()
        return psutil.STATUS_ZOMBIE


def supervise(target: str, job: Any, out: Path, step_timeout: float | None, restarts: int) -> Any:
    """Call the function `target`, written "module:name", with `job` in a worker, and return what rank 0's call does.

    `out` is the run's folder. A new checkpoint there counts as progress, and gives back all the `restarts`.
    """
    orders = (target, pickle.dumps(job), step_timeout)
    # A job on several hosts must start again on all of them, which is its launcher's business.
    restarts = 0 if launcher_rank() else restarts
    failures = 0
    reached = None
    with stop_requests() as stop:
        while True:
            try:
                with _Attempt(orders, step_timeout) as attempt:
                    return attempt.watch(stop)
            except _Failure as failure:
                if stop:
                    raise stopped_by(stop[0]) from None
                saved = saved_steps(out)
                failures = failures + 1 if saved == reached else 1
                reached = saved
                if failures > restarts:
                    tried = f" It has failed {failures} times since its last checkpoint." if restarts else ""
                    raise RunFailed(f"{failure}{tried} The same command resumes.") from None
                note(f"{failure} Starting again from the last checkpoint ({failures} of {restarts}).")


class _Attempt(contextlib.ExitStack):
    def __init__(self, orders: Any, step_timeout: float | None) -> None:
        super().__init__()
        self._orders = orders
        self._step_timeout = step_timeout
        self._quiet = 0.0  # seconds since any rank last began a phase
        self._ranks: dict[int, _Rank] = {}  # by process id
        self._connections: dict[Connection, _Rank | None] = {}
        # Only this user can enter the folder, so only this job can reach the socket.
        parent = None if len(tempfile.gettempdir()) < 70 else "/tmp"  # a socket's path may have about 100 bytes
        address = os.path.join(
            self.enter_context(tempfile.TemporaryDirectory(prefix="treadle-", dir=parent)), "watchdog"
        )
        self._listener = self.enter_context(socket.create_server(address, family=socket.AF_UNIX))
        code = "import sys; from treadle.launch.worker import work; work(sys.argv[1])"
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        self._first = subprocess.Popen([sys.executable, "-P", "-c", code, address], env=environment)
        self.callback(self._kill_all)
        rank_info = launcher_rank()
        self._register({self._first.pid: rank_info.rank if rank_info else 0})

    def watch(self, stop: list[int]) -> Any:
        ranks = self._ranks.values()
        told = False
        while not all(rank.ending for rank in ranks):
            began = time.monotonic()
            self._listen()
            if stop and not told:
                if not any(rank.phases > 1 for rank in ranks):  # no step has begun, so nothing is lost
                    raise stopped_by(stop[0])
                self._signal_all(signal.SIGTERM)
                told = True
            # A long gap means that this process was suspended too, as by Ctrl-Z or a closed lid.
            self._judge(min(time.monotonic() - began, 5 * _TICK))
        kind, value = next(rank.ending for rank in ranks if rank.ending)  # the first process's
        if kind == "raise":
            raise stopped_by(stop[0]) if stop else value
        return value

    def _listen(self) -> None:
        for ready in wait([self._listener, *self._connections], _TICK):
            if not isinstance(ready, Connection):
                self._connections[self.enter_context(Connection(self._listener.accept()[0].detach()))] = None
                continue
            try:
                kind, value = ready.recv()
                rank = self._connections[ready]
                if kind == "ranks":
                    self._register(value)
                if rank is None:
                    self._connections[ready] = self._ranks[next(iter(value))]
                    ready.send(self._orders)
                elif kind == "phase":
                    rank.phase = value
                    rank.phases += 1
                    self._quiet = 0.0
                elif kind != "ranks":
                    rank.ending = (kind, value)
            except (EOFError, OSError):
                del self._connections[ready]

    def _register(self, numbers: dict[int, int]) -> None:
        for pid in numbers.keys() - self._ranks.keys():
            self._ranks[pid] = _Rank(numbers[pid], None, before_any_phase(self._step_timeout))
            with contextlib.suppress(psutil.NoSuchProcess):
                self._ranks[pid].process = psutil.Process(pid)

    def _judge(self, seconds: float) -> None:
        ranks = self._ranks.values()
        self._quiet += seconds
        endings = [(rank, *rank.ending) for rank in ranks if rank.ending]
        for _, kind, value in endings:
            if kind == "raise" and isinstance(value, Exception):  # a user's mistake, which no restart would fix
                raise value
        if any(kind == "failed" for _, kind, _ in endings):
            time.sleep(3 * _TICK)  # the cause may be another rank's death, which should be named
        for rank in ranks:
            status = rank.status
            if status == psutil.STATUS_ZOMBIE:
                raise _Failure(f"{rank}, has died.")
            rank.suspended = rank.suspended + seconds if status == psutil.STATUS_STOPPED else 0.0
            if rank.suspended >= rank.phase.timeout - 2 * _TICK:
                raise _Failure(f"{rank}, has been frozen for {rank.suspended:.0f} s.")
        for rank, kind, value in endings:
            if kind == "failed":
                note(value)
                raise _Failure(f"{rank}, has failed: {value.strip().splitlines()[-1][:200].rstrip('.')}.")
        if self._quiet > max(rank.phase.patience for rank in ranks) + _GRACE:
            self._signal_all(signal.SIGUSR1)  # each prints where it is
            time.sleep(3 * _TICK)
            last = min(ranks, key=lambda rank: (not rank.suspended, rank.phases))
            others = (
                "" if all(rank.phases > last.phases for rank in ranks if rank is not last) else ", nor has any other"
            )
            raise _Failure(f"{last}, has made no progress for {self._quiet:.0f} s{others}.")

    def _signal_all(self, number: int) -> None:
        for rank in self._ranks.values():
            with contextlib.suppress(psutil.NoSuchProcess):
                if rank.process:
                    rank.process.send_signal(number)

    def _kill_all(self) -> None:
        known = [rank.process for rank in self._ranks.values() if rank.process]
        helpers = []
        for process in known:
            with contextlib.suppress(psutil.NoSuchProcess):
                helpers += process.children(recursive=True)
        for process in itertools.chain(known, helpers):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self._first.wait()
