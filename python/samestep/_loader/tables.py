"""Recognises the classes of `datasets`, without ever importing it."""

import sys
from typing import Any

_ABSENT = type("Absent", (), {})


def class_named(name: str) -> Any:
    """Returns that class of `datasets`, for use with isinstance().

    If the program has not imported `datasets`, no object can be of its classes. The result is then
    a class without instances, so that samestep need not depend on the library.
    """
    return getattr(sys.modules.get("datasets"), name, _ABSENT)
