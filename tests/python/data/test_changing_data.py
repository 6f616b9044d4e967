"""Data that changes between epochs, or differs between ranks."""

import itertools
import os
import random
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.utils import data
from torch.utils.data import DataLoader, Dataset, IterableDataset

import samestep
from support import (
    Noisy,
    Rows,
    each_check,
    flat,
    gathered,
    on_ranks,
    rank,
    refused,
    shuffled,
    world,
)

row = pytest.mark.row
prepare = partial(samestep.prepare, device="cpu", timeout=200)


class Curriculum(Dataset):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.epoch


class Secretive(Curriculum):
    """It has no `epoch` that tells who set it."""

    def set_epoch(self, epoch):
        self.stage = epoch

    def __getitem__(self, index):
        return getattr(self, "stage", 0)


WORKERS = {
    "none": {},
    "new": {"num_workers": 2},
    "persistent": {"num_workers": 2, "persistent_workers": True},
}


def over(dataset, workers="none", shuffle=True):
    return prepare(DataLoader(dataset, 2, shuffle, **WORKERS[workers]), seed=0)


@row("a dataset with `set_epoch`")
@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize(
    "wrap", [lambda one: one, lambda one: data.ConcatDataset([data.Subset(one, range(4))])]
)
def test_the_dataset_is_in_the_loaders_epoch(workers, wrap):
    loader = over(wrap(Curriculum()), workers)
    assert [flat(loader) for _ in range(3)] == [[0] * 4, [1] * 4, [2] * 4]
    seen = [(batch.tolist(), loader.batch_at(1, 0).tolist()) for batch in loader]
    assert seen == [([3, 3], [1, 1])] * 2
    (other := over(wrap(Curriculum()), workers)).load_state_dict(loader.state_dict())
    assert flat(other) == [4] * 4
    loader.sampler.set_epoch(9)
    assert flat(loader) == [9] * 4


class Paired(Curriculum):
    partner = 0

    def set_epoch(self, epoch):
        self.partner = random.random()

    def __getitem__(self, index):
        return self.partner, os.getpid()


def test_what_set_epoch_draws_is_keyed_and_persistent_workers_stay():
    def epochs(workers):
        loader = over(Paired(), workers)
        return [[column.tolist() for column in next(iter(list(loader)))] for _ in range(3)]

    here, there = epochs("none"), epochs("persistent")
    assert [partners for partners, _ in here] == [partners for partners, _ in there]
    assert len({partners[0] for partners, _ in here}) == 3
    assert len({pids[0] for _, pids in there}) == 1


@pytest.mark.parametrize(
    ("kind", "workers"),
    [(Curriculum, "persistent"), (Curriculum, "none"), (Secretive, "none"), (Secretive, "new")],
)
def test_a_caller_who_steers_the_dataset_wins(kind, workers):
    loader = over(dataset := kind(), workers)
    for stage in (10, 20, 30):
        dataset.set_epoch(stage)
        assert flat(loader) == [stage] * 4


def test_a_dataset_that_was_moved_once_is_left_alone():
    (early := Curriculum()).set_epoch(5)
    loaders = over(early), over(late := Curriculum())
    late.set_epoch(5)
    assert {index for loader in loaders * 3 for index in flat(loader)} == {5}


def test_loaders_may_share_a_dataset():
    dataset = Curriculum()
    train, evaluation = over(dataset), over(dataset, shuffle=False)
    for epoch in range(3):
        assert [batch.tolist() for batch in train if list(evaluation)] == [[epoch] * 2] * 2
    for epoch in range(5, 8):
        (anew := over(dataset)).set_epoch(epoch)
        assert flat(anew) == [epoch] * 4


@row("weights assigned to a sampler of torch's or your own after `prepare()`")
@pytest.mark.parametrize("in_place", [False, True])
def test_weights_assigned_before_the_first_pass_count(in_place):
    sampler = data.WeightedRandomSampler([1.0, 0.0], 4)
    loader = prepare(DataLoader(range(2), 4, sampler=sampler), seed=0)
    len(loader), loader.state_dict()
    if in_place:
        sampler.weights.copy_(torch.tensor([0.0, 1.0]))
    else:
        loader.sampler.weights = torch.tensor([0.0, 1.0])
    assert flat(loader) == [1] * 4


@row("weights assigned to one of samestep's samplers after `prepare()`")
@pytest.mark.parametrize("mixes", [False, True])
def test_assigned_weights_count_from_the_next_epoch(mixes):
    def make():
        mixture = samestep.MixtureSampler([4, 4], [1, 1], 8)
        sampler = mixture if mixes else samestep.WeightedSampler([1] * 8, 8)
        return prepare(DataLoader(range(8), 2, sampler=sampler), seed=0)

    loader, unchanged, seen = make(), flat(make()), []
    for batch in loader:
        seen += batch.tolist()
        loader.sampler.weights = weights = [0, 1] if mixes else [0] * 4 + [1] * 4
    assert seen == unchanged and min(seen) < 4 <= min(next(iter(loader)))
    assert loader.indices_at(0, 0, 8) == unchanged
    resumed = make()
    if not mixes:
        with refused("digest|weights|order"):
            resumed.load_state_dict(loader.state_dict())
        resumed.sampler.weights = weights
    resumed.load_state_dict(loader.state_dict())
    assert flat(resumed) == flat(loader)
    with pytest.raises(AttributeError, match=r"initial_seed cannot be changed.*new sampler"):
        loader.sampler.initial_seed = 5


def test_weights_may_change_in_place_or_without_a_loader():
    sampler = samestep.WeightedSampler([1, 1], 8)
    sampler.weights[0] = 0
    assert list(sampler) == [1] * 8
    sampler.weights, sampler.num_samples = [1, 0], 3
    assert list(sampler) == [0] * 3
    (mixture := samestep.MixtureSampler([4, 4], [1, 1], 8)).weights = [1, 0]
    assert max(mixture) < 4


class Resize:
    size = 1

    def __call__(self, index):
        return index * self.size


class Scaled(Dataset):
    def __init__(self):
        self.offset, self.transform = 0, Resize()

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return self.transform(index) + self.offset, os.getpid()


@row("an attribute of the dataset or its transform that the loop assigns")
@pytest.mark.parametrize("workers", ["new", "persistent"])
def test_a_change_to_the_dataset_reaches_the_workers(workers):
    def history(workers):
        loader, seen, pids = over(data.Subset(inner := Scaled(), range(12)), workers), [], set()
        for _ in range(2):
            for values, pid in loader:
                seen.append(values.tolist()), pids.update(pid.tolist())
                # Only a new value starts the workers again.
                inner.offset = 1000 * (len(seen) // 4) + 0.5
            inner.transform.size = 100
        return seen, len(pids)

    assert (there := history(workers))[0] == history("none")[0] and there[1] < 12


class Prefetcher:
    def __init__(self, loader):
        self.parts = {"loader": loader}


@row("a prefetcher or other wrapper around a `DataLoader`")
@pytest.mark.parametrize(
    "wrap",
    [Prefetcher, iter, itertools.cycle, lambda one: [one], lambda one: (batch for batch in one)],
)
def test_a_wrapper_is_refused(wrap):
    wrapper = wrap(DataLoader(range(4)))
    with pytest.raises(TypeError, match=f"the {type(wrapper).__name__} holds a DataLoader.*first"):
        prepare(wrapper)
    assert prepare(wrapper, check=False) is wrapper
    optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).parameters())
    prepare(wrap(shuffled(4)), optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1), Noisy(4))


def errors_of_all_ranks(work):
    try:
        work()
    except ValueError as error:
        return list(filter(None, gathered(str(error))))
    return list(filter(None, gathered("")))


class OpensLate(Dataset):
    """It must not be touched before the workers start, as with a handle of HDF5's or LMDB's."""

    def __init__(self, first):
        self.first = first

    def __len__(self):
        return 8

    def __getitem__(self, index):
        self.opened_in = os.getpid()
        return self.first + index


def check_other_data_of_one_size():
    own = range(16 * rank(), 16 * rank() + 16)
    for dataset, workers in [
        (own, 0),
        (data.TensorDataset(torch.tensor(own)), 0),
        (OpensLate(rank()), 1),
    ]:
        with refused("got different samples.*whole dataset"):
            shuffled(dataset, 2, workers)
    assert not hasattr(dataset, "opened_in")
    shuffled(own, check=False), shuffled(Noisy(8)), shuffled(own, dispatch_batches=True)


class ByRank(IterableDataset):
    def __iter__(self):
        return iter(range(dist.get_rank(), 32, dist.get_world_size()))


class ByEnvironment(IterableDataset):
    def __iter__(self):
        return iter(range(rank(), 32, int(os.environ["WORLD_SIZE"])))


class OnlyHere(IterableDataset):
    def __iter__(self):
        if dist.get_rank() > 0 and dist.get_world_size() > 1:
            raise FileNotFoundError
        return iter(range(dist.get_world_size(), 32))


def check_a_split_stream_is_not_dispatched_in_silence():
    prepare()
    for stream in (
        ByRank(),
        ByEnvironment(),
        Rows(files=[[1, 2], [3, 4], [5, 6]][rank() :: world()]),
    ):
        with refused("each rank other rows.*only rank 0"):
            prepare(DataLoader(stream), dispatch_batches=True)
    loader = prepare(DataLoader(OnlyHere()), dispatch_batches=True, even_batches=False)
    assert sorted(flat(gathered(flat(loader)))) == list(range(world(), 32))


class Drifting(IterableDataset):
    """The ranks read the same first rows, and in epoch 1 other ones from row 20 on."""

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return (row + (rank() if row >= 20 and self.epoch == 1 else 0) for row in range(200))


def check_streams_that_drift():
    loader = prepare(DataLoader(Drifting(), 2), seed=0)
    assert errors_of_all_ranks(lambda: list(loader)) == []
    for batches in (None, 20):
        loader = prepare(DataLoader(Drifting(), 2), seed=0)
        loader.set_epoch(1)
        texts = errors_of_all_ranks(partial(list, itertools.islice(loader, batches)))
        # At each point all but the first rank to arrive raise, and that one at its next.
        assert len(texts) in (world() - 1, world())
        assert all("ranks have read different rows" in text for text in texts)
    # A rank that leaves its loop early keeps nobody waiting.
    loader = prepare(DataLoader(Rows(200), 2), seed=0)
    assert errors_of_all_ranks(partial(list, itertools.islice(loader, 1 if rank() else None))) == []


def check_samplers_that_drift():
    sampler = data.WeightedRandomSampler(torch.ones(8), 8)
    loader = prepare(DataLoader(range(8), sampler=sampler), seed=0)
    assert errors_of_all_ranks(lambda: list(loader)) == []
    sampler.weights[rank()] = 1000
    texts = errors_of_all_ranks(lambda: list(loader))
    assert len(texts) >= world() - 1
    assert all("samplers give different indices in epoch 1" in text for text in texts)


def check_a_copy_stays_in_its_group():
    import copy

    loader = prepare(DataLoader(range(12), 2))
    other = copy.deepcopy(loader)
    assert flat(other.gather_for_metrics(batch) for batch in other) == list(range(12))


CHECKS = [
    check_other_data_of_one_size,
    check_a_split_stream_is_not_dispatched_in_silence,
    check_streams_that_drift,
    check_samplers_that_drift,
    check_a_copy_stays_in_its_group,
]


@row("each rank holds other data of the same size")
@row("a stream that splits itself by rank, under `dispatch_batches`")
@row("a stream or a sampler that drifts apart between ranks")
@each_check({3: CHECKS})
def test_ranks_that_differ(ranks, check, tmp_path):
    on_ranks(ranks, check, tmp_path)
