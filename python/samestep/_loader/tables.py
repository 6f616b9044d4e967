"""Recognises the classes of `datasets`, without ever importing it."""

import sys
from typing import Any

_ABSENT = type("Absent", (), {})


def class_named(name: str) -> Any:
    """That class of `datasets`, or, if the program has not imported it, one that nothing is of."""
    return getattr(sys.modules.get("datasets"), name, _ABSENT)
