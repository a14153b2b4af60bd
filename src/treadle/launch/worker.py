"""A training process under the watchdog. It reports each phase, and then how it ended."""

import contextlib
import faulthandler
import os
import pickle
import pkgutil
import signal
import sys
import threading
import traceback
from multiprocessing.connection import Client, Connection
from pathlib import Path

from treadle.console import console
from treadle.errors import TreadleError, reading
from treadle.launch.heartbeat import Heartbeat
from treadle.launch.ranks import RankInfo, launcher_rank


def work(address: str, rank_info: RankInfo | None = None) -> None:
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    rank_info = rank_info or launcher_rank()
    watchdog = Client(address, "AF_UNIX")
    watchdog.send(("ranks", {os.getpid(): rank_info.rank if rank_info else 0}))
    target, pickled_job, step_timeout = watchdog.recv()
    threading.Thread(target=_end_with, args=(watchdog,), daemon=True).start()
    console.quiet = bool(rank_info and rank_info.rank)

    def start_others(count: int) -> RankInfo:
        import torch.multiprocessing

        # On one machine nothing needs a port that others could reach.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
        first = RankInfo(0, count, 0, count, f"file://{Path(address).with_name('rendezvous')}")
        others = torch.multiprocessing.spawn(_work_beside, (address, first), count - 1, join=False)
        watchdog.send(("ranks", {pid: rank for rank, pid in enumerate(others.pids(), 1)}))
        return first

    ending: tuple[str, object]
    try:
        with reading("the job in a worker, which imports the functions that were handed in"):
            job = pickle.loads(pickled_job)
        run = pkgutil.resolve_name(target)
        heartbeat = Heartbeat(step_timeout, lambda phase: watchdog.send(("phase", phase)))
        ending = ("done", run(job, heartbeat, rank_info, start_others))
    except (TreadleError, KeyboardInterrupt, SystemExit) as cause:
        ending = ("raise", cause)
    except Exception as error:
        is_path = isinstance(error, OSError) and error.filename
        ending = ("raise", error) if is_path else ("failed", traceback.format_exc())
    watchdog.send(ending)
    # The watchdog ends all ranks together. If one left first, the others would report a broken connection.
    threading.Event().wait()


def _work_beside(index: int, address: str, first: RankInfo) -> None:
    work(address, first._replace(rank=index + 1, local_rank=index + 1))


def _end_with(watchdog: Connection) -> None:
    """If the command is killed, its processes must not train on, nor hold the folder."""
    with contextlib.suppress(EOFError, OSError):
        watchdog.recv()
    os._exit(1)
