"""on_error="skip", in the caller's process and in a worker. csrc/order/skips.h has the rules."""

from collections.abc import Callable
from typing import Any

from samestep._loader.orders import Epoch
from samestep._native import ops
from samestep._warning import warn

#: For each sample that was skipped: its number in the batch, and what its fetch raised.
Skipped = list[tuple[int, str]]
_STRETCH = ops._spares_per_stretch()


def spares_of(epoch: Epoch, position: int, count: int, wrap: int) -> list[list[Any]]:
    """Returns each sample's spares. Neighbours share one list, which is pickled only once."""
    spares: list[list[Any]] = []
    while len(spares) < count:
        later, own = divmod(position + len(spares), wrap) if wrap else (0, position + len(spares))
        first = own - own % _STRETCH
        end = min(first + _STRETCH, wrap or first + _STRETCH)
        spares += [epoch.spares(later, first)] * (end - own)
    return spares[:count]


def fetch_instead(
    fetch: Callable[[Any], Any], index: Any, key: int, spares: list[Any]
) -> tuple[Any, str | None]:
    """Goes on after `fetch(index)` has raised. Returns a sample, and the cause if it is a spare."""
    cause = None
    # An index may be any object, so C++ is given numbers that stand for them.
    for number in ops._retries(-1, key, list(range(len(spares)))):
        try:
            return fetch(index if number < 0 else spares[number]), cause
        except MemoryError:
            raise
        except Exception as error:
            cause, last = cause or f"{type(error).__name__}: {error}", error
    raise RuntimeError(f"It failed ({cause}), and so did all its spares.") from last


class Skips:
    """Warns of the samples that fetches have skipped, and raises if they are too many."""

    def __init__(self, most: float, ranks: int) -> None:
        self._handle = ops._skips(most, ranks)

    def note(
        self,
        epoch: int,
        position: int,
        size: int,
        indices: list[Any],
        skipped: Skipped,
        wrap: int,
        replay: bool = False,
    ) -> None:
        for i, cause in skipped:
            later, own = divmod(position + i, wrap) if wrap else (0, position + i)
            texts = (
                text.encode(errors="backslashreplace") for text in (f"{indices[i]!r:.80}", cause)
            )
            # An epoch that may be endless is judged by what has been read of it.
            known = size if size >= 0 else max(own, 2**16)
            warn(self._handle.note(epoch + later, own, known, next(texts), next(texts), replay))
