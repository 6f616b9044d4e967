"""on_error="skip"."""

import warnings
from contextlib import contextmanager
from itertools import islice

import pytest
import torch
from torch.utils.data import DataLoader, SubsetRandomSampler

import samestep
from support import Noisy, Rows, each_rank, flat, interleaved, shuffled

row = pytest.mark.row
BAD = {3, 70, 71, 150}


class Corrupt(Noisy):
    def __init__(self, size=200, bad=BAD):
        super().__init__(size)
        self.bad = bad

    def __getitem__(self, index):
        sample = super().__getitem__(index)
        if index in self.bad:
            raise OSError(f"bad sector\x1b in {index}")
        return sample


class Bulk(Corrupt):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


@contextmanager
def heard():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", samestep.ReproducibilityWarning)
        yield (texts := [])
    texts += [str(w.message) for w in caught if w.category is samestep.ReproducibilityWarning]


def joined(batches):
    return [torch.cat(part) for part in zip(*batches, strict=True)]


@row("a sample that fails, and is skipped")
@pytest.mark.parametrize(
    ("dataset", "rng"), [(Corrupt, "sample"), (Bulk, "sample"), (Bulk, "batch")]
)
def test_the_same_samples_stand_in_on_any_ranks_and_in_a_replay(dataset, rng):
    def make(batch_size=5, **options):
        return shuffled(dataset(), batch_size, on_error="skip", rng=rng, **options)

    with heard() as texts:
        indices, noise = expected = joined(make())
    assert len(texts) == 4 and any(
        r"dataset index 70 at" in t and r"OSError: bad sector\x1b in 70" in t for t in texts
    )
    clean = joined(shuffled(Noisy(200), 5, rng=rng))
    kept = indices == clean[0]
    assert set(clean[0][~kept].tolist()) == BAD and not BAD & set(indices.tolist())
    with heard():
        torch.testing.assert_close(
            joined(interleaved(each_rank(make, 4))), expected, rtol=0, atol=0
        )
        torch.testing.assert_close(joined(make(workers=1)), expected, rtol=0, atol=0)
        torch.testing.assert_close(
            joined(make().batch_at(0, p) for p in range(0, 200, 5)), expected, rtol=0, atol=0
        )
        assert joined(make(8))[0].equal(indices)
        steps = islice(make(7).steps(21, across_epochs=True), 19)
        twice = make()
        assert (
            flat(b[0] for step in steps for b in step.batches)
            == flat(b[0] for _ in "ab" for b in twice)[:399]
        )
    assert rng == "batch" or noise.equal(clean[1])


def test_a_spare_is_never_a_sample_that_the_sampler_holds_out():
    mixture = samestep.MixtureSampler([100, 100], [1, 0], 100)
    for sampler in (
        SubsetRandomSampler(range(100)),
        mixture,
        samestep.WeightedSampler([1] * 100 + [0] * 100, 100),
    ):
        plain = DataLoader(Corrupt(bad=range(30)), 4, sampler=sampler)
        with heard():
            seen = flat(
                batch[0]
                for batch in samestep.prepare(plain, on_error="skip", max_skipped=0.5, device="cpu")
            )
        assert len(seen) == 100 and min(seen) >= 30 and max(seen) < 100


def test_a_fault_that_passes_changes_nothing():
    class Flaky(Corrupt):
        def __getitem__(self, index):
            try:
                return super().__getitem__(index)
            finally:
                self.bad = self.bad - {index}

    torch.testing.assert_close(
        joined(shuffled(Flaky(), on_error="skip")), joined(shuffled(Noisy(200))), rtol=0, atol=0
    )


def test_too_many_failures_raise():
    loader = shuffled(Corrupt(bad=range(11)), on_error="skip")
    with (
        heard() as texts,
        pytest.raises(RuntimeError, match=r"11 of the epoch's 200 samples.*max_skipped=0.05"),
    ):
        list(loader)
    assert len(texts) == 10 and "warns again at 100" in texts[-1] and loader.epoch == 0
    with pytest.raises(RuntimeError, match=r"bad sector.*so did all its spares"):
        list(shuffled(Corrupt(bad=range(200)), on_error="skip", max_skipped=1))


def test_what_cannot_be_skipped_is_refused():
    budget = samestep.TokenBudgetBatchSampler([1, 2], 4)
    for plain, options, words in [
        (DataLoader(Rows(4)), {}, "map-style"),
        (DataLoader(range(2), batch_sampler=budget), {}, "budget"),
        (DataLoader(range(2)), {"max_skipped": 5}, "share from 0 to 1; got 5"),
    ]:
        with pytest.raises(ValueError, match=words):
            samestep.prepare(plain, on_error="skip", **options)


def test_a_warning_names_the_line_of_the_caller():
    loader = shuffled(Corrupt(), on_error="skip", max_skipped=1)
    with pytest.warns(samestep.ReproducibilityWarning) as caught:
        list(loader)
    assert {warning.filename for warning in caught} == {__file__}
