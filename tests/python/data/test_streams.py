"""Streams and lanes, on simulated ranks. test_distributed.py has them on real ones."""

import importlib.util
import json
import os
import random
from functools import partial
from itertools import islice

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

import samestep
from support import Rows, each_rank, flat, interleaved, need, noise


def prepared(stream, batch_size=3, workers=0, drop_last=False, **options):
    loader = DataLoader(stream, batch_size, num_workers=workers, drop_last=drop_last)
    return samestep.prepare(loader, seed=7, device="cpu", **options)


@pytest.mark.parametrize("flags", [{}, {"even_batches": False}, {"drop_last": True}], ids=str)
def test_a_stream_is_sharded_as_a_list_would_be(flags):
    for size in range(1, 20):
        for ranks in (1, 2, 3):
            streams, lists = (
                each_rank(partial(prepared, rows, 2, check=size > 5, **flags), ranks)
                for rows in (Rows(size), range(size))
            )
            assert flat(interleaved(streams)) == flat(interleaved(lists))
            assert {(s.epoch, s.position, s.state_dict()["size"]) for s in streams} == {
                (1, 0, size)
            }


@pytest.mark.parametrize("workers", [0, 2])
def test_a_shuffled_stream_resumes_and_gets_its_epoch(workers):
    whole = prepared(Rows(12, seed=1))
    expected = [flat(whole), flat(whole)]
    first, second = prepared(Rows(12, seed=1), 3, workers), prepared(Rows(12, seed=1), 2, workers)
    next(iter(first))
    second.load_state_dict(json.dumps(first.state_dict()))
    assert [flat(second), flat(second)] == [expected[0][3:], expected[1]]
    assert expected[0] != expected[1]
    assert whole.batch_at(1, 4, 2).tolist() == expected[1][4:6]
    with pytest.raises(ValueError, match="same rows"):
        (other := prepared(Rows(12, seed=2))).load_state_dict(first.state_dict())
        next(iter(other))


def test_the_last_batch_ends_the_epoch_and_short_passes_read_once():
    loader, Rows.reads = prepared(Rows(12), check=False), 0
    assert flat(next(iter(loader)) for _ in range(4)) == list(range(12))
    assert (loader.epoch, loader.position, Rows.reads) == (1, 0, 12)


class Augmented(IterableDataset):
    def __iter__(self):
        rows = random.sample(range(10), 10)
        return (noise() + row for row in rows)


def test_rows_are_keyed():
    def draws(ranks, workers):
        return torch.cat(
            interleaved(
                each_rank(partial(prepared, Augmented(), 2, workers, even_batches=False), ranks)
            )
        )

    assert torch.equal(draws(1, 0), draws(2, 2))


class Unseeded(IterableDataset):
    def __iter__(self):
        return iter(random.Random(os.getpid()).sample(range(10**9), 20))


class Broken(IterableDataset):
    def __iter__(self):
        yield from range(7)
        raise OSError("unreadable")


def test_streams_that_would_lose_rows_are_errors():
    with pytest.raises(ValueError, match="same rows every time"):
        list(prepared(Unseeded(), 3, 2))
    loader = prepared(Broken())
    for _ in range(2):
        with pytest.raises(OSError, match="epoch 0, position 7"):
            list(loader)
    with pytest.raises(ValueError, match="no row"):
        list(prepared(Rows(0)))


class Seekable(IterableDataset):
    reads = 0

    def __init__(self, honest):
        self.at, self.honest = 0, honest

    def __iter__(self):
        while self.at < 30:
            self.at += 1
            Seekable.reads += 1
            yield self.at - 1

    def state_dict(self):
        return {"at": self.at if self.honest else self.at + 1}

    def load_state_dict(self, state):
        self.at = state["at"]


@pytest.mark.parametrize("honest", [True, False])
def test_a_stream_restores_its_own_place_if_that_is_exact(honest):
    first, second = prepared(Seekable(honest), 3, 2), prepared(Seekable(honest))
    list(islice(first, 7))
    second.load_state_dict(first.state_dict())
    Seekable.reads = 0
    assert flat(second) == list(range(21, 30))
    assert Seekable.reads == (9 if honest else 31)
    assert flat(second) == list(range(30))


def by_position(loaders, steps=None):
    """All simulated ranks' batches, in the sequence of their positions."""
    found = {}
    for loader in loaders:
        for item in loader.steps(steps) if steps else loader:
            found.update({part.position: part.value.tolist() for part in loader._last[3]})
            assert steps is None or len(item.batches) == len(loader._last[3])
    return dict(sorted(found.items()))


@pytest.mark.parametrize("steps", [None, 24])
def test_lanes_give_one_sequence_on_any_ranks_and_workers(steps):
    stream = Rows(5, 30, 0, 9, 1, 19, seed=3)
    Rows.reads = 0
    # The probe would take that count for a sign of memory, and read a few rows again.
    expected = by_position([alone := prepared(stream, lanes=4, check=False)], steps)
    assert sorted(flat(expected.values())) == list(range(64))
    assert Rows.reads == 64
    lanes = [list(stream.shard(4, lane)) for lane in range(4)]
    assert (expected[0], expected[1]) == (lanes[0][:3], lanes[0][3:6] if steps else lanes[1][:3])
    for ranks, workers in [(1, 3), (2, 0), (2, 2), (4, 0), (4, 2)]:
        assert (
            by_position(each_rank(partial(prepared, stream, 3, workers, lanes=4), ranks), steps)
            == expected
        )
    assert all(
        alone.batch_at(0, position).tolist() == batch for position, batch in expected.items()
    )


@pytest.mark.parametrize("drop_last", [False, True])
def test_lanes_resume_anywhere_on_any_ranks(drop_last):
    make = partial(prepared, Rows(5, 20, 2, 9, seed=3), drop_last=drop_last, lanes=4)
    expected = list(by_position([make()]).values())
    assert len(flat(expected)) == (30 if drop_last else 36)
    for taken in range(1, len(expected)):
        first = make()
        list(islice(first, taken))
        for ranks in (1, 2, 4):
            loaders = each_rank(make, ranks)
            for loader in loaders:
                loader.load_state_dict(json.dumps(first.state_dict()))
            assert list(by_position(loaders).values()) == expected[taken:]
    next(iter(first))
    assert (first.epoch, first.position) == (1, 0)


def test_a_place_is_not_taken_for_that_of_another_epoch():
    loader = prepared(Rows(12, seed=1))
    state = {**loader.state_dict(), "epoch": 1}
    (expected := prepared(Rows(12, seed=1))).set_epoch(1)
    loader.load_state_dict({**state, "epoch": 0, "place": json.dumps([0, "h0", ""])})
    loader.set_epoch(1)
    assert flat(loader) == flat(expected)


def test_padding_repeats_the_first_rows_in_turn():
    loaders = each_rank(partial(prepared, Rows(7)), 2)
    assert flat(interleaved(loaders)) == [*range(7), *range(5)]


def test_lanes_refuse():
    with pytest.raises(ValueError, match=r"2 files and 4 lanes. Use fewer lanes, split"):
        prepared(Rows(1, 1), lanes=4)
    with pytest.raises(ValueError, match="3 ranks and 4 lanes"):
        prepared(Rows(1, 1, 1, 1), lanes=4, num_processes=3, process_index=0)
    with pytest.raises(ValueError, match="2 lanes and 3 micro-batches"):
        prepared(Rows(1, 1), lanes=2).steps(9)
    with pytest.raises(TypeError, match="num_shards"):
        prepared(Broken(), lanes=1)
    with pytest.raises(ValueError, match="no row"):
        list(prepared(Rows(0, 0), lanes=2))
    first, second = each_rank(partial(prepared, Rows(9, 9), lanes=2), 2)
    next(iter(first))
    second.load_state_dict(first.state_dict())
    with pytest.raises(ValueError, match="lane 1, whose place"):
        next(iter(second))
    with pytest.raises(ValueError, match="places"):
        second.load_state_dict({**first.state_dict(), "places": "[1"})


@pytest.fixture(autouse=True)
def _short_naps(monkeypatch):
    """`datasets` sleeps for seconds whenever a shuffled Parquet stream is closed."""
    if datasets := importlib.util.find_spec("datasets") and need("datasets"):
        monkeypatch.setattr(datasets.config, "SLEEP_TIME_ON_THREADS_SHUTDOWN", 0.2, raising=False)


def parquet_stream(folder, shuffle):
    datasets, files = need("datasets"), []
    for number, rows in enumerate(Rows(7, 3, 11, 6, 9, 8, 2, 14).files):
        files.append(str(folder / f"{number}.parquet"))
        datasets.Dataset.from_dict({"id": list(rows)}).to_parquet(files[-1])
    stream = datasets.load_dataset(
        "parquet", data_files=files, split="train", streaming=True, cache_dir=str(folder / "cache")
    )
    return stream.shuffle(seed=1, buffer_size=5) if shuffle else stream


def ids(rows):
    return torch.tensor([row["id"] for row in rows])


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("lanes", [None, 4])
def test_real_streams_resume_exactly(tmp_path, shuffle, lanes):
    stream = parquet_stream(tmp_path, shuffle)

    def make(workers=0, **options):
        loader = DataLoader(stream, 2, num_workers=workers, collate_fn=ids)
        return samestep.prepare(loader, seed=7, lanes=lanes, even_batches=False, **options)

    whole = make()
    epochs = [list(by_position([whole]).values()) for _ in range(2)]
    assert sorted(flat(epochs[0])) == sorted(flat(epochs[1])) == list(range(60))
    for taken, workers, ranks in [(3, 0, 2), (13, 2, 4), (22, 0, 1)]:
        first = make(workers)
        first.set_epoch(1)
        assert flat(islice(first, taken)) == flat(epochs[1][:taken])
        loaders = each_rank(partial(make, 2 - workers), ranks)
        for loader in loaders:
            loader.load_state_dict(json.loads(json.dumps(first.state_dict())))
        assert list(by_position(loaders).values()) == epochs[1][taken:]


def test_resumed_lanes_open_no_finished_file(tmp_path):
    make = partial(
        samestep.prepare, DataLoader(parquet_stream(tmp_path, False), 2, collate_fn=ids), lanes=2
    )
    first, second = make(), make()
    seen = flat(islice(first, 14))
    assert {0, 6, 7, 9, 10, 27, 35, 36} <= set(seen)
    for number in (0, 1, 4):
        (tmp_path / f"{number}.parquet").write_bytes(b"finished")
    second.load_state_dict(first.state_dict())
    assert sorted(seen + flat(second)) == list(range(60))


def test_a_stream_split_by_node_is_refused(tmp_path):
    split = need("datasets.distributed").split_dataset_by_node(
        parquet_stream(tmp_path, False), 0, 2
    )
    with pytest.raises(ValueError, match="split_dataset_by_node"):
        prepared(split)
