"""Tells a trace which line of the caller's program is running."""

import ctypes
import os
import sys
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from samestep_build.locate import PACKAGE

_LIBRARIES = tuple(f"{path}{os.sep}" for path in (Path(torch.__file__).parent, PACKAGE))
#: The C strings that _locate() has returned. They are kept so that their addresses stay valid.
_texts: list[Any] = []


@cache
def _address_of(file: str, line: int) -> int:
    text = ctypes.create_string_buffer(f"{file}:{line}".encode(errors="replace"))
    _texts.append(text)
    return ctypes.addressof(text)


def _locate() -> int | None:
    """Returns the address of "file:line" for the innermost frame outside torch and samestep.

    C++ calls this to learn which line of the caller's program an op comes from.
    """
    frame: FrameType | None = sys._getframe().f_back
    while frame is not None:
        if not (file := frame.f_code.co_filename).startswith(_LIBRARIES):
            return _address_of(file, frame.f_lineno)
        frame = frame.f_back
    return None


locator = ctypes.CFUNCTYPE(ctypes.c_void_p)(_locate)
