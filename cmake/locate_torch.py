"""Prints, as a CMake list, the version of this Python's torch and the folders that may hold it."""

import runpy
import sys
from importlib.util import find_spec
from pathlib import Path

spec = find_spec("torch")
if spec is None or spec.origin is None:
    sys.exit(f"{sys.executable} has no torch. Run: {sys.executable} -m pip install torch")
folder = Path(spec.origin).parent
version = runpy.run_path(str(folder / "version.py"))["__version__"]
# conda keeps the headers and libraries in the environment's prefix.
print(version, folder, sys.prefix, sys.base_prefix, sep=";")
