"""`samestep build`, which compiles the library into the user's cache."""

import argparse
import fcntl
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from samestep_build.compiler import compile_library, torch_version
from samestep_build.locate import cached_prefix, source_root

SUMMARY = "compile the library for this Python's torch, into your cache"


def _build_once(prefix: Path, force: bool) -> None:
    """Compiles into `prefix`, which appears whole or not at all."""
    prefix.parent.mkdir(parents=True, exist_ok=True)
    # All ranks of a job may run this at once. One compiles, and the others find its library.
    with (prefix.parent / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if prefix.exists() and not force:
            return
        with tempfile.TemporaryDirectory(prefix="partial-", dir=prefix.parent) as name:
            work = Path(name)
            options = [f"-DSAMESTEP_PYTHON={sys.executable}"]
            compile_library(source_root(), work / "build", work / "new", options)
            if prefix.exists():
                prefix.rename(work / "old")
            (work / "new").rename(prefix)


def build(arguments: Sequence[str]) -> int:
    """Runs `samestep build`, and returns its exit status."""
    parser = argparse.ArgumentParser(
        prog="samestep build",
        description=SUMMARY,
        epilog="It obeys the variables XDG_CACHE_HOME, CXX, CMAKE_ARGS and MAX_JOBS.",
    )
    parser.add_argument("--force", action="store_true", help="compile even if the cache has one")
    options = parser.parse_args(arguments)
    if (version := torch_version(source_root())) is None:
        sys.exit(f"samestep build needs torch. Run: {sys.executable} -m pip install torch")
    prefix = cached_prefix(version)
    try:
        _build_once(prefix, options.force)
    except OSError as error:
        sys.exit(f"samestep build: {error}. Set XDG_CACHE_HOME to a folder that you can write to.")
    print(f"The library for torch {version} is in {prefix}")
    return 0
