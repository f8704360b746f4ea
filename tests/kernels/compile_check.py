"""Compile Triton kernels for GPUs that are not here.

`compiled_kernels("tests.x.y:launch_all")` runs that function in a process without the interpreter. It calls the
ordinary launchers on CPU tensors, and each launch becomes a compilation, specialised as on a real device.
"""

import importlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

TARGETS = {"sm_90": ("cuda", 90, 32), "gfx942": ("hip", "gfx942", 64)}


def compiled_kernels(launcher, target):
    """The names of the kernels that `launcher` ("module:function") launches, each compiled for `target`."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.kernels.compile_check", launcher, target]
    result = subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return set(json.loads(result.stdout.splitlines()[-1]))


def compile_launches(target):
    """From now on a launch only compiles. Returns the list that the compiled kernels are added to."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import JITFunction

    class AbsentDriver:
        def get_current_target(self):
            return GPUTarget(*TARGETS[target])

        def get_current_device(self):
            return 0

        def get_current_stream(self, device):
            return 0

    triton.runtime.driver.set_active(AbsentDriver())
    kernels, run = [], JITFunction.run
    JITFunction.run = lambda self, *args, grid, warmup, **options: kernels.append(
        run(self, *args, grid=grid, warmup=True, **options)
    )
    return kernels


def regroups_terms(kernel):
    """Whether some mma.sync takes other terms together than a wgmma would, which gives other bits."""
    widths = re.findall(r"= tt\.dot .*?xb?f16, .*?kWidth = (\d+)", kernel.asm.get("ttgir", ""))
    return any(width != "2" for width in widths)


if __name__ == "__main__":
    module, function = sys.argv[1].split(":")
    kernels = compile_launches(sys.argv[2])
    getattr(importlib.import_module(module), function)()
    if sys.argv[2] == "sm_90":
        assert not (regrouped := [kernel.name for kernel in kernels if regroups_terms(kernel)]), regrouped
    print(json.dumps([kernel.name for kernel in kernels if kernel.asm.get("cubin") or kernel.asm.get("hsaco")]))
