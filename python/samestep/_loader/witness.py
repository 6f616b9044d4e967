"""Lets ranks compare what they have read, without making any of them wait for another."""

from collections import Counter
from contextlib import suppress

import torch.distributed as dist

from samestep._group import Group


class Witness:
    """Compares digests through the group's store.

    A collective would hang if one rank left its loop early. Here the first rank to reach a point
    leaves its digest, and each later one compares its own with that. `token` must be the same on
    all ranks, and must not be used by any other loader.
    """

    def __init__(self, group: Group, token: str) -> None:
        self._process_group = group.process_group if token else None
        self._token = token
        self._visits: Counter[str] = Counter()

    def __bool__(self) -> bool:
        """Tells whether there is anyone to compare with."""
        return self._process_group is not None

    def differs(self, point: str, digest: str) -> bool:
        """Tells whether another rank had another digest at `point`.

        An epoch may be read again after its sampler was changed on all ranks, so only equally
        numbered visits are compared.
        """
        if self._process_group is None:
            return False
        self._visits[point] += 1
        key = f"samestep/witness/{self._token}/{point}/{self._visits[point]}"
        # The store ends with rank 0, which may have finished its work and gone.
        with suppress(dist.DistError):
            return (
                self._process_group.get_group_store().compare_set(key, "", digest)
                != digest.encode()
            )
        return False
