"""Tells a trace which line of the caller's program is running."""

import ctypes
import os
import sys
from pathlib import Path
from types import FrameType
from typing import Any

import torch

_LIBRARIES = tuple(
    f"{path}{os.sep}" for path in (Path(torch.__file__).parent, Path(__file__).parents[1])
)
#: The C strings that _locate() has returned. They are kept so that their addresses stay valid.
_sources: dict[tuple[str, int], Any] = {}


def _locate() -> int | None:
    """Returns the address of "file:line" for the innermost frame outside torch and samestep.

    C++ calls this to learn which line of the caller's program an op comes from.
    """
    frame: FrameType | None = sys._getframe().f_back
    while frame is not None and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    if frame is None:
        return None
    line = frame.f_code.co_filename, frame.f_lineno
    if line not in _sources:
        text = f"{line[0]}:{line[1]}".encode(errors="replace")
        _sources[line] = ctypes.create_string_buffer(text)
    return ctypes.addressof(_sources[line])


locator = ctypes.CFUNCTYPE(ctypes.c_void_p)(_locate)
