"""Loads the C++ library, if it was built for this torch."""

from pathlib import Path
from typing import Any

import torch

_LIB = Path(__file__).parent / "lib"
_REBUILD = "pip install --no-build-isolation --no-cache-dir --force-reinstall --no-deps SOURCE"

#: For CMAKE_PREFIX_PATH, so that find_package(samestep) finds the library in this package.
cmake_prefix_path = str(_LIB / "cmake")
library_path = str(_LIB / "libsamestep.so")

try:
    _built_for = (_LIB / "cmake/samestep/torch-version.txt").read_text("utf-8-sig").strip()
except FileNotFoundError:
    raise ImportError(
        f"samestep: the C++ library is missing from {_LIB}. Install the package: {_REBUILD}"
    ) from None
# torch's C++ interface changes with every build, and a mismatch would crash.
if _built_for != str(torch.__version__):
    raise ImportError(
        f"samestep was built for torch {_built_for}, and this is torch {torch.__version__}. "
        f"Build it again, with SOURCE its checkout, sdist or git URL: {_REBUILD}"
    )
torch.ops.load_library(library_path)

ops: Any = torch.ops.samestep
classes: Any = torch.classes.samestep
