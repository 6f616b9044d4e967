"""on_error="skip", in the caller's process and in a worker. csrc/order/skips.h has the rules."""

from collections.abc import Callable
from typing import Any

from samestep._base.warning import warn
from samestep._data.indexed.orders import Epoch
from samestep._native import SkipsHandle, ops

#: For each sample that was skipped: its number in the batch, and what its fetch raised.
Skipped = list[tuple[int, str]]


def spares_of(epoch: Epoch, number: int, position: int, count: int, wrap: int) -> list[list[Any]]:
    """Returns each sample's spares. Neighbours share one list, which is pickled only once."""
    spares: list[list[Any]] = []
    for own_epoch, first, samples in ops._stretches(number, position, count, wrap):
        spares += [epoch.spares(own_epoch, first)] * samples
    return spares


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


def note_skipped(
    skips: SkipsHandle, request: tuple[Any, ...], skipped: Skipped, size: int, replay: bool
) -> None:
    """Warns of the samples that a fetch has skipped, and raises if they are too many.

    `request` is the fetch's Request, and `size` that of its epoch, or -1 if that may be endless.
    """
    _, first_epoch, first, indices, wrap, _ = request
    for i, cause in skipped:
        epoch, position = ops._wrapped(first_epoch, first + i, wrap)
        index, why = (t.encode(errors="backslashreplace") for t in (f"{indices[i]!r:.80}", cause))
        # An epoch that may be endless is judged by what has been read of it.
        known = size if size >= 0 else max(position, 2**16)
        warn(skips.note(epoch, position, known, index, why, replay))
