"""Which of the libraries in the package and in the user's cache serves a torch."""

import hashlib
import os
import platform
import re
import sys
from pathlib import Path

#: The folder of the package `samestep`, which is always installed beside this one.
PACKAGE = Path(__file__).parents[1] / "samestep"
#: What CMake needs to compile the library, relative to the root of the sources.
SOURCES = ("CMakeLists.txt", "pyproject.toml", "cmake", "csrc", "include", "third_party")


def source_root() -> Path:
    """Returns the folder of the sources that the package bundles, or else that of the checkout."""
    bundled = PACKAGE / "source"
    return bundled if bundled.is_dir() else Path(__file__).resolve().parents[2]


def source_files(root: Path) -> list[Path]:
    """Lists the sources below `root`, as relative paths."""
    found = (path for name in SOURCES for path in (root / name, *(root / name).rglob("*")))
    # pip compiles the one script among them as it installs.
    return sorted(p.relative_to(root) for p in found if p.is_file() and p.suffix != ".pyc")


def _cache_of(torch_version: str) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    # One home folder may serve machines of several architectures.
    return cache.absolute() / "samestep" / f"torch-{torch_version}-{platform.machine()}"


def cached_prefix(torch_version: str) -> Path:
    """Returns where `samestep build` puts its library.

    The name holds a digest of the sources, so a library never serves another samestep's Python.
    """
    root, digest = source_root(), hashlib.sha256()
    for path in source_files(root):
        digest.update(bytes(path) + b"\0" + (root / path).read_bytes())
    return _cache_of(torch_version) / digest.hexdigest()[:16]


def portable_name(torch_version: str) -> str | None:
    """Returns the folder name of the library that serves all builds of a minor release.

    A nightly or a build from source has none, since its interface may be that of no release.
    """
    release = re.fullmatch(r"(\d+\.\d+)\.\d+(\.post\d+)?(\+(?!git).+)?", torch_version)
    return f"torch-{release[1]}" if release else None


def _built_for(prefix: Path) -> str | None:
    note = prefix / "lib/cmake/samestep/torch-version.txt"
    return note.read_text("utf-8-sig").strip() if os.path.isfile(note) else None


def no_library(torch_version: str, reason: str) -> ImportError:
    """Returns the error for a torch that no library serves."""
    return ImportError(
        f"samestep has no library for torch {torch_version}: {reason}. Run `samestep build`, or "
        f"`{sys.executable} -m samestep_build`. That compiles one into your cache, once, in a few "
        "minutes, and needs g++ 12 or later and CMake."
    )


def find_prefix(torch_version: str) -> Path:
    """Returns the folder that holds lib/libsamestep.so for this torch, or raises ImportError.

    A library that was compiled for exactly this torch goes before one from a wheel.
    """
    if (own := _built_for(PACKAGE)) == torch_version:
        return PACKAGE
    # Reading the sources takes a moment, which most users, who never build, need not spend.
    has_cache = os.path.isdir(_cache_of(torch_version))
    if has_cache and _built_for(found := cached_prefix(torch_version)):
        return found
    portable = {prefix.name: prefix for prefix in sorted(PACKAGE.glob("builds/torch-*"))}
    if prefix := portable.get(portable_name(torch_version) or ""):
        return prefix
    known = [*filter(None, [own]), *(name.removeprefix("torch-") for name in portable)]
    reason = f"it was built for torch {', '.join(known)}" if known else f"{PACKAGE} holds none"
    raise no_library(torch_version, reason)
