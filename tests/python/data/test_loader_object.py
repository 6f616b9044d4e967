"""The prepared loader as an object: replay, nested passes, zip, copies and unusual samplers."""

import copy
import gc
import multiprocessing
import pickle
import random
import sys
from functools import partial
from itertools import chain, count, islice, repeat, zip_longest

import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, Sampler

import samestep
from support import (
    Noisy,
    Rows,
    each_rank,
    flat,
    interleaved,
    need,
    randperm,
    refused,
    resumed,
    run,
    shuffled,
)

row = pytest.mark.row


class Rolling(Sampler):
    def __init__(self):
        self.generator = random.Random(0)

    def __len__(self):
        return 64

    def __iter__(self):
        return iter(self.generator.sample(range(64), 64))


class ShufflesInPlace(Rolling):
    def __init__(self):
        self.indices = list(range(64))

    def __iter__(self):
        random.Random(0).shuffle(self.indices)
        return iter(self.indices)


@row("`batch_at` with a sampler that has memory")
@pytest.mark.parametrize("kind", [Rolling, ShufflesInPlace])
def test_replay_leaves_a_sampler_with_memory_alone(kind):
    stock = kind()
    expected = [list(stock) for _ in range(5)]
    loader = samestep.prepare(DataLoader(range(64), 4, sampler=kind()), seed=0)
    seen = [flat(loader) for _ in range(3)] + [flat(islice(loader, 8))]
    for epoch in (2, 3, 4):
        assert loader.batch_at(epoch, 4).tolist() == expected[epoch][4:8]
    for epoch in (0, 1, 9):
        with pytest.raises(ValueError, match=f"epoch {epoch} cannot be read again.*memory"):
            loader.indices_at(epoch, 0)
    seen[3] += flat(loader)
    assert [*seen, flat(loader)] == expected


def test_any_epoch_of_a_sampler_without_memory_is_replayed():
    sampler = torch.utils.data.SubsetRandomSampler(range(9))
    make = partial(samestep.prepare, DataLoader(range(9), 9, sampler=sampler), seed=0)
    loader = make()
    epochs = [flat(loader) for _ in range(5)]
    for one in (loader, make()):
        assert [one.indices_at(epoch, 0) for epoch in (4, 0, 2)] == [epochs[e] for e in (4, 0, 2)]


@row("a nested `iter()` during an unshuffled pass")
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("steps", [False, True])
@pytest.mark.parametrize("look", [lambda loader: next(iter(loader)), list])
def test_a_nested_pass_leaves_an_unshuffled_one_alone(look, steps, workers):
    plain = DataLoader(range(12), 4, num_workers=workers, persistent_workers=workers > 0)
    loader, seen = samestep.prepare(plain), []
    for item in islice(loader.steps(4) if steps else loader, 10):
        seen += flat(item) if steps else item.tolist()
        assert flat([look(loader)] if look is not list else look(loader))[:4] == [0, 1, 2, 3]
        assert look is list or loader.state_dict()["position"] == len(seen)
    assert (seen, loader.epoch, loader.position) == (list(range(12)), 1, 0)


def test_an_iterator_that_was_put_aside_does_not_hold_the_epoch_back():
    loader = samestep.prepare(DataLoader(range(12), 4))
    next(forgotten := iter(loader))
    assert [(len(flat(loader)), loader.epoch) for _ in range(2)] == [(12, 1), (12, 2)]
    del forgotten


@row("`zip(short, long)`")
@pytest.mark.parametrize("turn", [1, -1])
@pytest.mark.parametrize(
    "form", [lambda one: one, lambda one: one.steps(1)], ids=["plain", "steps"]
)
def test_zip_gives_whole_passes_and_resumes(turn, form):
    def make():
        return [shuffled(10, 1), shuffled(25, 1)][::turn]

    def indices(pair):
        return [flat(item)[0] if isinstance(item, samestep.Step) else item.item() for item in pair]

    def epochs(loaders, states):
        for _ in range(loaders[0].epoch, 3):
            for pair in zip(*map(form, loaders), strict=False):
                yield indices(pair)[::turn]
                states.append([loader.state_dict() for loader in loaders])
            yield "end"
            states.append([loader.state_dict() for loader in loaders])

    whole = list(epochs(make(), states := []))
    orders = (zip(randperm(10, 7 + e), randperm(25, 7 + e), strict=False) for e in range(3))
    assert whole == [item for pairs in orders for item in (*map(list, pairs), "end")]
    for number, saved in enumerate(states, 1):
        for loader, state in zip(loaders := make(), saved, strict=True):
            loader.load_state_dict(state)
        assert list(epochs(loaders, [])) == whole[number:], number


def test_a_loader_that_is_cycled_beside_another_goes_on():
    short, long = shuffled(3, 1), shuffled(10, 1)
    endless = chain.from_iterable(repeat(short))
    assert [b.item() for b, _ in zip(long, endless, strict=False)] == randperm(10, 7)
    assert len(list(zip_longest(shuffled(3, 1), long))) == 10


def test_other_ways_of_using_two_loaders_go_on_from_the_cursor():
    short, long, equal = shuffled(10, 1), shuffled(25, 1), shuffled(10, 1, seed=1)
    evaluation = samestep.prepare(DataLoader(range(25)))
    for epoch in range(3):
        short.set_epoch(epoch), long.set_epoch(epoch)
        assert len(list(zip(short, long, equal, evaluation, strict=False))) == 10
    long.set_epoch(0)
    for _ in range(2):
        for number, _ in enumerate(islice(long, 10)):
            assert number > 0 or len(list(short)) == 10
    batches = iter(shuffled(25, 1))
    assert [len(list(zip(short, batches, strict=False))) for _ in range(2)] == [10, 10]


@row("`loader.batch_sampler`")
@pytest.mark.parametrize(
    "settings", [{"batch_size": 3, "shuffle": True}, {"batch_sampler": [[0], [1, 2], [3, 4, 5]]}]
)
def test_the_batch_sampler_is_this_ranks(settings):
    plain = DataLoader(range(17), **settings)
    for loader in each_rank(partial(samestep.prepare, plain, seed=0), 2):
        assert isinstance(loader.batch_sampler, type(plain.batch_sampler))
        for _ in range(2):
            listed = list(loader.batch_sampler)
            assert len(loader.batch_sampler) == len(listed)
            assert listed == [batch.tolist() for batch in loader]


class Endless(Sampler):
    """As detection trainers have: one shuffle after another, from the global generator."""

    reads = 0

    def __iter__(self):
        while True:
            Endless.reads += 8
            yield from torch.randperm(8).tolist()


class EndlessWithALength(Endless):
    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length


@row("an endless sampler")
@pytest.mark.parametrize(
    "settings",
    [
        lambda: {"sampler": Endless(), "batch_size": 1000},
        lambda: {"sampler": EndlessWithALength(8), "batch_size": 1000},
        lambda: {"sampler": EndlessWithALength(sys.maxsize), "batch_size": 1000},
        lambda: {
            "batch_sampler": type(
                "Own", (BatchSampler,), {"__iter__": lambda self: BatchSampler.__iter__(self)}
            )(Endless(), 1000, False)
        },
    ],
)
def test_an_endless_sampler_just_works(settings):
    def make(**ranks):
        return samestep.prepare(DataLoader(range(8), **settings()), seed=0, rng=None, **ranks)

    Endless.reads = 0
    loader = make()
    assert Endless.reads < 100_000
    batches = [batch.tolist() for batch in islice(loader, 300)]
    indices = flat(batches)
    assert all(sorted(indices[i : i + 8]) == list(range(8)) for i in range(0, 300_000, 8))
    assert len({tuple(batch) for batch in batches}) == 300
    assert flat(interleaved(islice(one, 100) for one in each_rank(make, 3))) == indices
    list(islice(first := make(), 200))
    for one in (make(), loader):
        one.load_state_dict(first.state_dict())
        assert one.batch_at(0, 0).tolist() == batches[0]
        assert [batch.tolist() for batch in islice(one, 100)] == batches[200:]
    assert list(islice(loader.batch_sampler, 2)) == batches[:2]


class Unsized:
    def __iter__(self):
        return (random.randrange(1000) for _ in range(150_001))


@pytest.mark.parametrize("drop_last", [False, True])
def test_a_long_sampler_without_a_length_still_ends(drop_last):
    sized = type("Sized", (Unsized,), {"__len__": lambda self: 150_001})

    def make(kind=Unsized, **ranks):
        plain = DataLoader(range(1000), 500, sampler=kind(), drop_last=drop_last)
        return samestep.prepare(plain, seed=0, rng=None, **ranks)

    expected = flat(make(sized))
    assert flat(loader := make()) == flat(resumed(make, 290)) == expected
    assert (len(loader), loader.epoch) == (300 if drop_last else 301, 1)
    assert flat(interleaved(each_rank(make, 2))) == flat(
        interleaved(each_rank(partial(make, sized), 2))
    )
    (later := make()).load_state_dict(make(sized).state_dict())
    assert flat(later) == expected


def test_an_endless_sampler_has_no_length_and_holds_little():
    loader = samestep.prepare(
        DataLoader(
            range(2**62), 2**14, sampler=type("Counts", (), {"__iter__": lambda self: count()})()
        ),
        rng=None,
    )
    assert [batch[0].item() for batch in islice(loader, 200)] == list(range(0, 200 * 2**14, 2**14))
    assert len(loader._feed._order.epoch(0, 0)._later) < 40
    with pytest.raises(TypeError, match="no end"):
        len(loader)


@row("`drop_last` with no whole batch")
@pytest.mark.parametrize("data", [range(3), Rows(3)], ids=["list", "stream"])
def test_epochs_without_a_batch_are_refused(data):
    loader = samestep.prepare(DataLoader(data, 4, drop_last=True))
    with refused("drop_last leaves no batch.*3 positions.*needs 4"):
        list(loader)
    assert list(samestep.prepare(DataLoader(data, 4, drop_last=True), check=False)) == []


@row("persistent workers of a loader that is dropped in mid-epoch")
@pytest.mark.parametrize(
    ("data", "lanes"), [(range(400), None), (Rows(400), None), (Rows(200, 200), 2)]
)
def test_persistent_workers_end_with_their_loader(data, lanes):
    before = set(multiprocessing.active_children())
    gc.disable()
    try:
        loader = samestep.prepare(
            DataLoader(data, 2, num_workers=2, persistent_workers=True), lanes=lanes
        )
        next(iter(loader))
        assert len(set(multiprocessing.active_children()) - before) == 2
        del loader
        assert set(multiprocessing.active_children()) <= before
    finally:
        gc.enable()


COPIED = {
    "shuffled": lambda: shuffled(16, num_processes=2, process_index=1),
    "unshuffled": lambda: samestep.prepare(DataLoader(range(16), 4)),
    "implicit seed": lambda: samestep.prepare(
        DataLoader(range(16), 4, True, num_workers=1, persistent_workers=True)
    ),
    "sampler": lambda: samestep.prepare(
        DataLoader(range(9), sampler=samestep.WeightedSampler(range(9), 9))
    ),
    "stream": lambda: samestep.prepare(DataLoader(Rows(20, seed=1), 4)),
    "lanes": lambda: samestep.prepare(DataLoader(Rows(9, 15), 4), lanes=2),
}


@row("`pickle` and `deepcopy`")
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda one: pickle.loads(pickle.dumps(one))])
@pytest.mark.parametrize("name", COPIED)
def test_a_copy_goes_on_from_the_same_cursor_by_itself(name, clone):
    loader = COPIED[name]()
    next(iter(loader))
    samestep.set_seed(99)
    other = clone(loader)
    assert other.state_dict() == loader.state_dict()
    assert [flat(other), flat(other)] == [flat(loader), flat(loader)]
    other.sampler.set_epoch(7)
    assert (other.epoch, loader.epoch) == (7, 2)


class Configured(DataLoader):
    def __init__(self, size):
        super().__init__(Noisy(size), 2, collate_fn=self.indices)
        self.steps, self.position = 100, "left"

    def indices(self, samples):
        return [index for index, _ in samples]


@row("a `DataLoader` subclass with a constructor of its own")
def test_subclasses_work():
    assert [step.batches for step in samestep.prepare(Configured(4)).steps(2)] == [
        [[0, 1]],
        [[2, 3]],
    ]
    # The library scripts two small classes as it is imported, and newer releases of torch cannot.
    vars(torch.jit).setdefault("script", lambda kind: kind)
    graphs, loaders = need("torch_geometric.data"), need("torch_geometric.loader")
    samples = [
        graphs.Data(x=torch.full((i + 1, 1), i), edge_index=torch.zeros(2, 1).long())
        for i in range(6)
    ]
    stock = loaders.DataLoader(samples, batch_size=2)
    ours = interleaved(each_rank(partial(samestep.prepare, stock, seed=0), 3))
    assert [(b.x.tolist(), b.batch.tolist()) for b in ours] == [
        (b.x.tolist(), b.batch.tolist()) for b in stock
    ]


def test_torchdatas_loader_gives_no_warning():
    stock = need("torchdata.stateful_dataloader").StatefulDataLoader(range(8), 2, shuffle=True)
    assert sorted(flat(samestep.prepare(stock, seed=0))) == list(range(8))


@row("a subclass that changes how it is iterated")
@pytest.mark.parametrize("name", ["__iter__", "_get_iterator", "__len__"])
def test_an_override_that_is_bypassed_is_named(name):
    with refused(f"does not call Own.{name}"):
        samestep.prepare(type("Own", (DataLoader,), {name: lambda self: None})(range(4)))


@row("a subclass that never calls `DataLoader.__init__`")
def test_a_subclass_without_settings_is_refused_by_name():
    with pytest.raises(TypeError, match=r"the Bare has not called.*super\(\)"):
        samestep.prepare(type("Bare", (DataLoader,), {"__init__": lambda self: None})())


def test_a_pass_that_is_open_at_exit_prints_nothing(new_processes):
    loader = "samestep.prepare(torch.utils.data.DataLoader(range(9)))"
    program = f"import samestep, torch; batches = iter({loader}); next(batches)"
    assert run(sys.executable, "-c", program).stderr == ""
