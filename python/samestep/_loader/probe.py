"""Finds out, at the cost of a few samples, whether a dataset is a function of index and key."""

import copy
from contextlib import suppress
from typing import Any

from torch.utils.data import default_collate, default_convert

from samestep._loader.fetch import Fetcher, Request
from samestep._native import ops
from samestep._nested import digest_text
from samestep._objects.generators import SavedStates, module_level
from samestep._objects.walk import MOST_ITEMS
from samestep._rng import as_in_a_worker, global_states, set_global_states

#: The number of a loader's first samples that are fetched twice.
PROBED = 4

_UNKEYED = (
    "samestep: {} gave two different results, and with rng=None nothing is keyed. Batches will "
    "differ after a resume or with other workers. Pass rng='sample', or check=False to accept this."
)
_INCOMPLETE = (
    f"samestep: the dataset holds generators in a container of over {MOST_ITEMS} items, and only "
    "those in the first ones are keyed. The other samples will differ after a resume or with other "
    "workers. Share one generator, or seed them from sample_seed() and pass check=False."
)


def _digest(value: Any) -> str:
    """Returns the value's digest, or "" if it has none. That is left out, never guessed at."""
    with suppress(Exception):
        return digest_text(value)
    return ""


def _digests(fetcher: Fetcher, samples: Any, count: int) -> list[str]:
    """Returns the digests of the first samples. What is no list of samples counts as one."""
    listed = fetcher.collates and isinstance(samples, (list, tuple))
    return [_digest(sample) for sample in (samples[:count] if listed else [samples])]


def first_sample(fetcher: Fetcher, request: Request) -> str:
    """Returns the digest of a request's first sample, or "" if this rank cannot fetch it yet."""
    saved = _saved_private(fetcher, request)
    with as_in_a_worker(), suppress(Exception):
        try:
            return str(fetcher(request, lambda samples: _digests(fetcher, samples, 1)[0]))
        finally:
            saved.restore()
    return ""


def _saved_private(fetcher: Fetcher, request: Request) -> SavedStates:
    """Without keys the fetcher does not look after the private generators, so a probe must."""
    if fetcher.keys or fetcher.inert:
        return SavedStates(())
    fetcher.private.refresh(request[1])
    return SavedStates(fetcher.private.generators())


def _collated_twice(fetcher: Fetcher, request: Request, samples: Any) -> tuple[Any, bool]:
    """Collates, and also tells whether a second try gives another batch."""
    spare = None
    if fetcher.collate not in (default_collate, default_convert):
        # A collate_fn may change its samples, and some samples cannot be copied.
        with suppress(Exception):
            spare = copy.deepcopy(samples)
    before = global_states(), SavedStates(fetcher.private.generators())
    batch = fetcher.collate(samples)
    if spare is None:
        return batch, False
    first, after = _digest(batch), (global_states(), _saved_private(fetcher, request))
    # Without keys the generators are left where the first try left them, since a collate_fn that
    # draws is then a fault in itself.
    if fetcher.keys:
        set_global_states(before[0])
        before[1].restore()
    try:
        return batch, _digest(fetcher.collate(spare)) != first
    except Exception:
        return batch, False
    finally:
        set_global_states(after[0])
        after[1].restore()


def probed(fetcher: Fetcher, request: Request, count: int) -> tuple[Any, str]:
    """Returns the request's batch, and a warning or "". Its first `count` samples are probed.

    The batch is fetched first and in the usual way, and every generator that can be reached is put
    back after the probe, so the probe changes no result.
    """
    first: list[str] = []
    collate_differs: list[bool] = []

    def look(samples: Any) -> Any:
        first[:] = _digests(fetcher, samples, count)
        batch, differs = _collated_twice(fetcher, request, samples)
        collate_differs[:] = [differs]
        return batch

    batch = fetcher(request, look)
    skipped = fetcher.skipped
    what = _first_difference(fetcher, request, count, first) or "collate_fn" * collate_differs[0]
    fetcher.skipped = skipped
    if what:
        text = what.encode(errors="backslashreplace")
        return batch, _UNKEYED.format(what) if fetcher.rng is None else ops._unrepeatable(text)
    return batch, _INCOMPLETE if fetcher.keys and fetcher.private.incomplete else ""


def _first_difference(fetcher: Fetcher, request: Request, count: int, first: list[str]) -> str:
    """Fetches the first samples again, and names the first that is not as in `first`."""
    indices = request[3]
    if fetcher.inert:
        return ""
    few = (*request[:3], indices[:count] if fetcher.collates else indices, *request[4:])
    saved = _saved_private(fetcher, request)
    outside = module_level(fetcher.dataset)
    before = SavedStates(outside)

    def again() -> list[str]:
        return list(fetcher(few, lambda samples: _digests(fetcher, samples, count)))

    try:
        with as_in_a_worker():
            # Only under keys of their own are a few samples the same as they are in a whole batch.
            if fetcher.rng != "sample" and few[3] != indices:
                first = again()
            pairs = zip(indices, first, again(), strict=False)
            # Equal samples prove little if a draw only decides on a rare augmentation. A generator
            # that is seeded for each sample is in one state after any two equal fetches.
            if drew := before.moved():
                once = SavedStates(outside)
                again()
                drew = once.moved()
    except Exception:
        # A dataset may insist on whole batches.
        return ""
    finally:
        saved.restore()
        before.restore()
    differing = (f"dataset index {i!r:.80}" for i, a, b in pairs if a and b and a != b)
    return next(differing, "a module's generator that the dataset draws from" * drew)
