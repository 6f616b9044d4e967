"""Builds the C++ library with CMake, for the torch that the package will run with."""

import os
import shlex
import shutil
import subprocess
import sys
import zlib
from pathlib import Path

import setuptools

if int(setuptools.__version__.split(".")[0]) < 77:
    sys.exit(
        f"samestep needs setuptools 77; got {setuptools.__version__}. "
        'Run pip install "setuptools>=77" cmake ninja, and then this command again.'
    )

from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
NO_TORCH = """
samestep is compiled for the torch that it will run with, and {python} has none. Run:

    pip install torch "setuptools>=77" cmake ninja
    pip install --no-build-isolation SOURCE

with SOURCE the checkout, sdist or git URL.
"""


def unisolated() -> dict[str, str]:
    """pip's build isolation hides the environment's packages through these variables."""
    hiding = (
        ("PYTHONPATH", "PYTHONNOUSERSITE")
        if "pip-build-env" in os.environ.get("PYTHONPATH", "")
        else ()
    )
    return {name: value for name, value in os.environ.items() if name not in hiding}


def torch_version() -> str | None:
    command = [sys.executable, str(ROOT / "cmake" / "locate_torch.py")]
    found = subprocess.run(command, env=unisolated(), capture_output=True, text=True, check=False)
    return found.stdout.split(";")[0] if found.returncode == 0 else None


class Binary(setuptools.Distribution):  # type: ignore[misc]
    def has_ext_modules(self) -> bool:
        return True


class AnyPython(bdist_wheel):  # type: ignore[misc]
    """The library does not link Python."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


class CMake(build_ext):  # type: ignore[misc]
    def run(self) -> None:
        if (version := torch_version()) is None:
            sys.exit(NO_TORCH.format(python=sys.executable))
        # An isolated build's own CMake is a script that needs the isolation's variables.
        try:
            import cmake as package

            folder = package.CMAKE_BIN_DIR
        except (ImportError, AttributeError):
            folder = None
        if (cmake := shutil.which("cmake", path=folder)) is None:
            sys.exit("samestep needs CMake. Run: pip install cmake ninja")
        # CMake remembers where torch is, so each torch gets a folder of its own.
        build = (
            Path(self.build_temp).resolve() / f"{version}-{zlib.crc32(os.fsencode(sys.prefix)):x}"
        )
        inplace = self.inplace or getattr(self, "editable_mode", False)
        prefix = (ROOT / "python" if inplace else Path(self.build_lib).resolve()) / "samestep"
        options = [
            f"-DSAMESTEP_PYTHON={sys.executable}",
            *shlex.split(os.environ.get("CMAKE_ARGS", "")),
        ]
        if ccache := shutil.which("ccache"):
            options.append(f"-DCMAKE_CXX_COMPILER_LAUNCHER={ccache}")
        jobs = os.environ.get("MAX_JOBS") or str(min(16, len(os.sched_getaffinity(0))))
        for arguments in (
            ["-S", str(ROOT), "-B", str(build), *options],
            ["--build", str(build), "--parallel", jobs],
            ["--install", str(build), "--prefix", str(prefix)],
        ):
            # With paths relative to the source, ccache serves pip's temporary copies too.
            variables = {**unisolated(), "CCACHE_BASEDIR": str(ROOT), "CCACHE_NOHASHDIR": "1"}
            subprocess.run([cmake, *arguments], env=variables, check=True)


built_for = torch_version()
setuptools.setup(
    distclass=Binary,
    cmdclass={"build_ext": CMake, "bdist_wheel": AnyPython},
    install_requires=[f"torch=={built_for.split('+')[0]}" if built_for else "torch>=2.11", "numpy"],
)
