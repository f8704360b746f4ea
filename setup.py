"""Builds the CPU kernels: every C file in kernels/cpu/native, once for each instruction set."""

import os
import platform
import shutil
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

# Through the link, because that is the only path that an sdist has.
SOURCES = Path("samedraw/kernels/cpu/native")
if not SOURCES.is_dir():
    raise SystemExit("the links in samedraw/ are plain files here: clone with `git clone -c core.symlinks=true`")

# These come after the user's CFLAGS, so that no setting there lets the compiler reorder or fuse arithmetic.
FLAGS = ["-std=gnu11", "-O3", "-g0", "-fno-fast-math", "-ffp-contract=off", "-fno-math-errno", "-fvisibility=hidden"]

BUILDS = {"portable": []}
if platform.machine() == "x86_64":
    AVX2 = ["-mavx2", "-mfma", "-mf16c"]
    BUILDS["avx2"] = [*AVX2, "-DAVX2_BUILD"]
    BUILDS["avx512"] = [*AVX2, "-mavx512f", "-mavx512vl", "-mavx512dq", "-mavx512bw", "-DAVX512_BUILD"]


class BuildKernels(build_ext):
    def build_extensions(self):
        self.parallel = None  # the builds share the names of their object files
        super().build_extensions()

    def copy_file(self, source, target, *args, **kwargs):
        """Replace a library in one step: a running server may have the old one mapped, or be importing it."""
        staged = shutil.copy(source, f"{target}.{os.getpid()}.so")
        os.replace(staged, target)
        return target, True


def extension(build, flags):
    return Extension(
        f"samedraw.kernels.cpu._{build}",
        sources=sorted(map(str, SOURCES.glob("*.c"))),
        depends=sorted(map(str, SOURCES.glob("*.h"))),
        define_macros=[("BUILD", build), ("Py_LIMITED_API", "0x030B0000")],
        extra_compile_args=[*FLAGS, "-pthread", *flags],
        extra_link_args=["-pthread"],
        libraries=["m"],
        py_limited_api=True,
    )


setup(
    ext_modules=[extension(build, flags) for build, flags in BUILDS.items()],
    cmdclass={"build_ext": BuildKernels},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
