"""`samedraw serve` as a child process, and the processes below it."""

import contextlib
import os
import re
import subprocess
import sys
import time

import psutil

SAMEDRAW = [sys.executable, "-m", "samedraw"]


def plain_environment(**variables):
    """Without the settings that keep Ray local, which the server must make for itself."""
    ours = ("RAY_", "GLOO_", "NCCL_", "SAMEDRAW_", "VLLM_")
    return {name: value for name, value in os.environ.items() if not name.startswith(ours)} | variables


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.05)


def _find_below(root, matches):
    found = []
    for process in psutil.Process(root).children(recursive=True):
        with contextlib.suppress(psutil.Error):  # it may have ended since it was listed
            if matches(process):
                found.append(process)
    return found


def find_workers(root=None, name="TargetWorker"):
    """The actors below a process, by the name that `ps` shows."""
    return _find_below(root, lambda process: name in "".join(process.cmdline()))


def find_ray_servers(root=None):
    return _find_below(root, lambda process: process.name() in ("gcs_server", "raylet"))


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Server:
    def __init__(self, log, *flags, **variables):
        self._log = log
        with log.open("w") as errors:
            self.process = subprocess.Popen(
                [*SAMEDRAW, "serve", "--port", "0", "--grpc-port", "0", *map(str, flags)],
                stdout=subprocess.PIPE,
                stderr=errors,
                env=plain_environment(**variables),
                text=True,
            )

    def wait_until_ready(self):
        announced = re.fullmatch(r"ready: gRPC at (\S+), HTTP at (\S+)\n", self.process.stdout.readline())
        assert announced, self.log
        self.address, self.url = announced.groups()
        return self

    @property
    def log(self):
        return self._log.read_text()

    @property
    def workers(self):
        return find_workers(self.process.pid)

    @property
    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self.process:
            self.process.kill()
