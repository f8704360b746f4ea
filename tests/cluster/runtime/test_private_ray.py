import ipaddress
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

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
    generate = [
        sys.executable,
        "-P",
        "-m",
        "samedraw",
        "generate",
        "hello",
        "--model",
        ".",
        "--device",
        "cpu",
        "-tp",
        "2",
    ]

    result = subprocess.run(
        [*isolate, *trace, tmp_path / "trace", *generate, "--seed", "1", "--max-tokens", "8", "--ignore-eos"],
        cwd=folder,
        env=plain_environment(),
        capture_output=True,
        text=True,
    )

    assert result.returncode == 0 and "[seed 1, 8 tokens" in result.stderr, result.stderr
    calls = (tmp_path / "trace").read_text(errors="replace")
    addresses = set(re.findall(r'inet_(?:addr\(|pton\(AF_INET6, )"(?:::ffff:)?([^"]+)"', calls))
    assert "127.0.0.1" in addresses
    assert [address for address in addresses if not ipaddress.ip_address(address).is_loopback] == []
