"""The command, with its processes killed, frozen and stopped. Each run must end as if nothing had happened."""

import os
import shutil
import socket
import subprocess
import sys
import time

import psutil
import pytest
from helpers import assert_close, assert_same_run, metrics_of

from treadle.launch.heartbeat import STEP, Heartbeat

STEPS = 120
RECIPE = f"""
model = "tiny"
objective = "ul2"
context = 32
batch = 4
steps = {STEPS}
seed = 0
dropout = 0.1
precision = "fp32"
save_every = 25
shape = {{ width = 32, layers = 2, head_width = 16, hidden = 48, vocabulary = 300 }}
report = {{ valid_every = 60, sample_tokens = 4 }}
"""
ENVIRONMENT = {"OMP_NUM_THREADS": "1"}


class Command:
    def __init__(self, recipe, out, *flags, launcher=(sys.executable,), **environment):
        self.out, self._log = out, out.with_name(f"log-{time.monotonic_ns()}")
        command = [*launcher, "-m", "treadle", "train", recipe, "--out", out, *flags]
        with self._log.open("w") as log:
            self.process = psutil.Popen(list(map(str, command)), stderr=log, env=os.environ | ENVIRONMENT | environment)

    def wait_for(self, happened):
        deadline = time.monotonic() + 200
        while not happened():
            assert self.process.poll() is None and time.monotonic() < deadline, self._log.read_text()
            time.sleep(0.001)

    def at_step(self, step):
        """The training processes, by rank, once the run has come this far."""
        lines = self.out / "metrics.jsonl"
        self.wait_for(lambda: lines.exists() and lines.read_bytes().count(b"\n") >= step)
        below = sorted(self.process.children(recursive=True), key=lambda each: each.pid)
        return [each for each in below if any(word in " ".join(each.cmdline()) for word in ("worker", "spawn_main"))]

    def ending(self, status=0):
        try:
            assert self.process.wait(200) == status, self._log.read_text()
        finally:
            if self.process.is_running():
                self.process.kill()
        return self._log.read_text()


@pytest.fixture(scope="module")
def recipe(tmp_path_factory, prose_file):
    path = tmp_path_factory.mktemp("recipe") / "recipe.toml"
    path.write_text(f"data = ['{prose_file}']{RECIPE}")
    return path


@pytest.fixture(scope="module")
def unbroken(recipe):
    def unbroken(procs):
        if not (out := recipe.with_name(f"unbroken-{procs}")).exists():
            Command(recipe, out, "--procs", procs).ending()
        return out

    return unbroken


PROCS = pytest.mark.parametrize("procs", [1, pytest.param(2, marks=pytest.mark.slow)])


@PROCS
def test_a_frozen_rank_and_a_dead_one_are_named_and_cost_only_time(recipe, unbroken, tmp_path, procs):
    command = Command(recipe, tmp_path / "run", "--procs", procs, "--step-timeout", 2)
    command.at_step(30)[-1].suspend()
    command.at_step(80)[-1].kill()
    log = command.ending()
    assert all(f"Rank {procs - 1}, in" in line for line in log.splitlines() if "Starting again" in line)
    assert "has been frozen for 2 s" in log and "has died" in log and "Traceback" not in log
    assert_same_run(command.out, unbroken(procs))


@PROCS
def test_sigterm_saves_and_a_kill_within_a_save_loses_nothing(recipe, unbroken, tmp_path, procs):
    command = Command(recipe, tmp_path / "run", "--procs", procs)
    command.at_step(5)
    command.process.terminate()
    log = command.ending(143)
    assert f"saved at step {len(metrics_of(command.out))}." in log
    command = Command(recipe, tmp_path / "run", "--procs", procs)
    ranks = command.at_step(30)
    command.wait_for(lambda: any(command.out.glob("checkpoints/.partial-*")))
    ranks[0].kill()
    command.process.kill()
    time.sleep(1)
    assert all(not each.is_running() or each.status() == psutil.STATUS_ZOMBIE for each in ranks)
    Command(recipe, tmp_path / "run", "--procs", procs).ending()
    assert_same_run(command.out, unbroken(procs))


@pytest.mark.slow
def test_a_rank_that_freezes_within_a_save_is_named(recipe, unbroken, tmp_path):
    command = Command(recipe, tmp_path / "run", "--procs", 2, "--shard", "--step-timeout", 2)
    ranks = command.at_step(5)
    command.wait_for(lambda: any(command.out.glob("checkpoints/.partial-*")))
    ranks[-1].suspend()
    log = command.ending()
    assert "Rank 1, in" in log and "has been frozen" in log and not any(command.out.glob("checkpoints/.partial-*"))
    assert_close(*([each["loss"] for each in metrics_of(run)[:40]] for run in (command.out, unbroken(2))))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("1 / 0", "Rank 0, in step 3, has failed: ZeroDivisionError"),
        ("time.sleep(999)", "in step 3, has made no progress"),
    ],
)
def test_restarts_are_bounded(recipe, tmp_path, fault, message):
    (tmp_path / "sitecustomize.py").write_text(
        "import time\nfrom treadle.launch.heartbeat import Heartbeat\nbegin = Heartbeat.begin\n"
        f"Heartbeat.begin = lambda self, kind, step=0: begin(self, kind, step) or (step == 3 and {fault})"
    )
    path = os.pathsep.join([str(tmp_path), *sys.path])
    log = Command(recipe, tmp_path / "run", "--restarts", 1, "--step-timeout", 1, PYTHONPATH=path).ending(1)
    assert log.count(message) == 2 and "failed 2 times" in log.splitlines()[-1] and "sitecustomize.py" in log


def test_patience_adapts_to_the_run(monkeypatch):
    clock, sent = iter([0, 500, 502, 520, 530]), []
    monkeypatch.setattr(time, "monotonic", lambda: next(clock))
    heartbeat = Heartbeat(None, sent.append)
    for step in range(5):
        heartbeat.begin(STEP, step)
    assert [each.patience for each in sent] == [3600, 5000, 60, 180, 180]


def torchrun(*flags):
    return [sys.executable, "-m", "torch.distributed.run", *flags]


@pytest.mark.slow
def test_torchrun_starts_the_job_again(recipe, unbroken, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = ["--nproc-per-node=2", "--max-restarts=1", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command = Command(recipe, tmp_path / "run", launcher=torchrun(*flags), GLOO_SOCKET_IFNAME="lo")
    next(each for each in command.at_step(40) if each.environ()["RANK"] == "1").kill()
    assert "Rank 1, in" in command.ending()
    assert_same_run(command.out, unbroken(2))


@pytest.fixture
def hosts():
    """Two network namespaces, with a cable between them."""
    names = [f"treadle{os.getpid()}{side}" for side in "ab"]
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", names[0]], capture_output=True).returncode:
        pytest.skip("needs iproute2 and the right to make network namespaces")
    try:
        lines = [f"netns add {names[1]}", f"-n {names[0]} link add cable type veth peer cable netns {names[1]}"]
        for index, name in enumerate(names):
            lines += [
                f"-n {name} {each}"
                for each in (f"addr add 10.0.0.{index + 1}/24 dev cable", "link set cable up", "link set lo up")
            ]
        for line in lines:
            subprocess.run(["ip", *line.split()], check=True)
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name])


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["torchrun", "slurm"])
def test_one_job_on_two_hosts(recipe, unbroken, tmp_path, hosts, launcher):
    commands = []
    for index, host in enumerate(hosts):
        environment = {"GLOO_SOCKET_IFNAME": "cable", "TREADLE_CACHE": str(tmp_path / host)}
        if launcher == "torchrun":
            start = torchrun("--nnodes=2", f"--node-rank={index}", "--master-addr=10.0.0.1")
        else:  # what srun would set
            variables = {"PROCID": index, "LOCALID": 0, "STEP_NUM_TASKS": 2, "STEP_TASKS_PER_NODE": "1(x2)"}
            variables |= {"JOB_ID": 7, "STEP_NODELIST": "h[1-2]"}
            environment |= {f"SLURM_{name}": str(value) for name, value in variables.items()} | {
                "MASTER_ADDR": "10.0.0.1"
            }
            start = [sys.executable]
        commands.append(
            Command(recipe, tmp_path / "run", "--shard", launcher=["ip", "netns", "exec", host, *start], **environment)
        )
    logs = [each.ending() for each in commands]
    assert "2 sharded" in logs[0] and "Training" not in logs[1]
    assert_close(*([each["loss"] for each in metrics_of(run)[:20]] for run in (tmp_path / "run", unbroken(1))))


@pytest.mark.slow
def test_a_refusal_reaches_every_rank_of_a_launcher(recipe, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        job = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    job |= {"LOCAL_RANK": "0", "GLOO_SOCKET_IFNAME": "lo"}
    commands = [Command(recipe, tmp_path / "run", "--memory", "1MB", RANK=rank, **job) for rank in "01"]
    assert all("needs at least" in each.ending(2) for each in commands)
