"""Where a stream stands, and that as a part of a state."""

import json
import re
from typing import Any, NamedTuple

from samestep._order.state import damaged


class Place(NamedTuple):
    """Where a stream stands: after `rows` rows, with what is needed to return there and verify."""

    rows: int = 0
    #: The digest of the next row; "end" if there is none, and empty if it is unknown.
    next: str = ""
    #: The stream's own state as JSON; empty if it cannot restore itself exactly.
    state: str = ""
    #: The running digest of all rows so far; empty if it is unknown, as after a state of version 1.
    digest: str = ""
    #: With a state, the running digest once the look-ahead has been read too.
    ahead: str = ""


def place_from(fields: Any) -> Place:
    """Returns the Place for a list from a state. Raises ValueError if it is damaged."""
    kinds = [type(field) for field in fields] if isinstance(fields, list) else None
    whole = kinds in ([int, str, str], [int, str, str, str, str]) and fields[0] >= 0
    if not (whole and all(re.fullmatch("([0-9a-f]{16})?", digest) for digest in fields[3:])):
        raise damaged(f"a place in a stream is {fields!r:.80}")
    return Place(*fields)


def parse_places(state: dict[str, Any], name: str) -> Any:
    """Decodes a state's JSON field. One that is not JSON comes back as is, for later checks."""
    try:
        return json.loads(state[name])
    except (KeyError, TypeError, ValueError, RecursionError):
        return state.get(name)
