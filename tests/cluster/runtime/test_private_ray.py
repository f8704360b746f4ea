import contextlib
import ipaddress
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from samedraw.cluster.runtime import private_ray
from samedraw.workers.config import StartupError
from tests.cluster.servers import plain_environment

# Runs its arguments with loopback up. In a new network namespace there is no other interface.
RAISE_LOOPBACK = """
import fcntl, os, socket, struct, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH14x", b"lo", 0x49))
os.execvp(sys.argv[1], sys.argv[1:])
"""


def test_a_private_ray_touches_only_loopback_and_runs_no_code_from_its_folder(tmp_path, tiny_model):
    isolate = ["unshare", "--map-root-user", "--net", sys.executable, "-c", RAISE_LOOPBACK]
    trace = ["strace", "-f", "-qq", "--seccomp-bpf", "-e", "trace=bind,connect,sendto,sendmsg,sendmmsg", "-o"]
    if not shutil.which("unshare") or subprocess.run([*isolate, *trace, "/dev/null", "true"]).returncode:
        pytest.skip("needs strace, and a network namespace to keep in whatever a regression would send")
    folder = Path(shutil.copytree(tiny_model, tmp_path / "model"))
    (folder / "safetensors.py").write_text("raise SystemExit('a checkpoint was imported')")
    flags = "--model . --device cpu -tp 2 --drafter none --seed 1 --max-tokens 2 --ignore-eos"
    generate = [sys.executable, "-P", "-m", "samedraw", "generate", "hello", *flags.split()]

    result = subprocess.run(
        [*isolate, *trace, tmp_path / "trace", *generate],
        cwd=folder,
        env=plain_environment(),
        capture_output=True,
        text=True,
    )

    assert result.returncode == 0 and "[seed 1, 2 tokens" in result.stderr, result.stderr
    calls = (tmp_path / "trace").read_text(errors="replace")
    addresses = set(re.findall(r'inet_(?:addr\(|pton\(AF_INET6, )"(?:::ffff:)?([^"]+)"', calls))
    assert "127.0.0.1" in addresses
    assert [address for address in addresses if not ipaddress.ip_address(address).is_loopback] == []


@pytest.mark.parametrize(
    ("statuses", "starts"), [([os.EX_TEMPFAIL, 0], True), ([os.EX_TEMPFAIL] * 3, False), ([1], False)]
)
def test_only_a_start_that_timed_out_is_tried_again_and_not_for_ever(monkeypatch, statuses, starts):
    def keeper(*arguments):
        script = f"exit {status}" if (status := left.pop(0)) else "echo address"
        return subprocess.Popen(["sh", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    left = list(statuses)
    monkeypatch.setattr(private_ray, "start_child", keeper)
    monkeypatch.setattr(private_ray, "_confine_to_loopback", lambda: None)
    node = private_ray.PrivateRay()
    with contextlib.nullcontext() if starts else pytest.raises(StartupError, match="did not start"):
        assert node.wait_for_address() == "address"
    node.close()
    assert not left
