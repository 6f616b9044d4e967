"""prepare() on one process: settings, samplers, keys and devices."""

import collections
import dataclasses
import os
import pickle
import random
import signal
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils import data
from torch.utils.data import DataLoader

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
    shuffled,
    slowly,
)


def generator_states():
    return pickle.dumps((torch.get_rng_state().tolist(), np.random.get_state(), random.getstate()))


def test_a_samples_augmentation_depends_on_its_position_and_epoch_alone():
    def draws(ranks, workers, batch_size):
        loaders = each_rank(
            partial(shuffled, Noisy(11), batch_size, workers, even_batches=False), ranks
        )
        return torch.cat([batch[1] for _ in range(2) for batch in interleaved(loaders)])

    before = generator_states()
    expected = draws(1, 0, 3)
    assert expected.unique().numel() == expected.numel() == 88
    for case in [(1, 1, 3), (1, 4, 2), (2, 0, 1), (2, 2, 3), (2, 3, 4)]:
        assert torch.equal(draws(*case), expected)
    assert generator_states() == before
    assert torch.equal(
        shuffled(Noisy(11), num_processes=2, process_index=0).batch_at(1, 5, 99)[1], expected[16:]
    )


class Multiplies(Noisy):
    def __getitem__(self, index):
        matrix = torch.randn(64, 20_000)
        return (matrix @ matrix.T).sum() + matrix.sum(), torch.get_num_threads()


def test_fetching_uses_one_thread_with_or_without_workers():
    with samestep.deterministic(threads=4):
        here, there = (next(iter(shuffled(Multiplies(4), 4, workers))) for workers in (0, 2))
        assert torch.get_num_threads() == 4
    assert torch.equal(here[0], there[0])
    assert here[1].tolist() == [1] * 4


class Bulk(Noisy):
    def __getitems__(self, indices):
        return [(index, torch.rand(())) for index in indices]


def test_rng_batch_and_none():
    dataset = Bulk(8)
    first, second = (next(iter(shuffled(dataset, 4, workers, rng="batch"))) for workers in (0, 1))
    assert torch.equal(first[1], second[1])
    assert dataset.reads == 2 * 4, "only prepare() reads single samples, for its digests"
    torch.manual_seed(1)
    with refused("rng=None"):
        shuffled(dataset, rng=None)
    unkeyed = next(iter(shuffled(dataset, rng=None, check=False)))[1]
    assert torch.equal(unkeyed, torch.rand(4, generator=torch.Generator().manual_seed(1)))
    with pytest.raises(RuntimeError, match="rng='sample'"):
        next(iter(shuffled(Noisy(4), rng=None, check=False)))


def test_the_seed_comes_from_the_first_place_that_has_one():
    def order(sampler=None, generator=None, **options):
        plain = DataLoader(
            range(9), 9, shuffle=sampler is None, sampler=sampler, generator=generator
        )
        return flat(samestep.prepare(plain, **options))

    seedable = partial(
        samestep.SeedableRandomSampler, range(9), generator=torch.Generator().manual_seed(3)
    )
    for model_seed in (4, 5):
        samestep.set_seed(model_seed)
        assert order(seedable(data_seed=2), seed=np.uint64(1)) == randperm(9, 1)
        assert order(seedable(data_seed=torch.tensor(2))) == randperm(9, 2)
        assert order(seedable()) == randperm(9, 3)
        assert order(generator=torch.Generator().manual_seed(3)) == randperm(9, 3)
        assert order() == randperm(9, model_seed)


class Normal(Noisy):
    def __getitem__(self, index):
        return np.random.randn(), random.gauss(0, 1), torch.randn(())


@pytest.mark.parametrize("kind", [np.random.MT19937, np.random.PCG64])
def test_no_spare_normal_draw_leaks_between_samples(kind):
    before = np.random.get_bit_generator()
    np.random.set_bit_generator(kind(0))
    try:
        loader = shuffled(Normal(4))
        for pair, alone in zip(loader.batch_at(0, 0, 2), loader.batch_at(0, 1, 1), strict=True):
            assert pair[0] != pair[1] == alone[0]
    finally:
        np.random.set_bit_generator(before)


def test_set_seed_takes_any_integer():
    for seed in (0, -1, 2**64 + 5, np.int8(3)):
        samestep.set_seed(seed)
        first = generator_states()
        samestep.set_seed(int(seed) + 1)
        assert generator_states() != first
        samestep.set_seed(seed)
        assert generator_states() == first


class ByEpoch(data.Sampler):
    epoch = None

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(random.sample(range(24), 12 + 2 * self.epoch))


SAMPLERS = {
    "weighted": lambda: data.WeightedRandomSampler(torch.ones(24), 24, replacement=False),
    "subset": lambda: data.SubsetRandomSampler(
        range(24), generator=torch.Generator().manual_seed(1)
    ),
    "random": lambda: data.RandomSampler(range(24)),
}


@pytest.mark.parametrize("name", SAMPLERS)
def test_other_samplers_partition_the_data_and_resume(name):
    def make(**ranks):
        torch.manual_seed(ranks["process_index"])
        return samestep.prepare(
            DataLoader(range(24), sampler=SAMPLERS[name]()),
            seed=1,
            use_seedable_sampler=False,
            **ranks,
        )

    loaders = each_rank(make, 8)
    first, second = flat(interleaved(loaders)), flat(interleaved(loaders))
    assert sorted(first) == sorted(second) == list(range(24))
    assert first != second
    other = make(num_processes=1, process_index=0)
    other.load_state_dict({**loaders[3].state_dict(), "position": 5})
    assert flat(other) == second[5:]
    with pytest.raises(ValueError, match="digest"):
        other.load_state_dict({**loaders[3].state_dict(), "epoch": 0})


def test_a_sampler_gets_set_epoch_and_may_change_its_length():
    loader = samestep.prepare(DataLoader(range(24), 2, sampler=ByEpoch()))
    assert [(len(loader), len(list(loader))) for _ in range(2)] == [(6, 6), (7, 7)]
    loader.sampler.set_epoch(5)
    assert isinstance(loader.sampler, ByEpoch)
    assert (loader.epoch, loader.sampler.epoch, len(flat(loader))) == (5, 5, 22)


def test_weights_changed_between_epochs_count():
    sampler = data.WeightedRandomSampler([1.0, 0.0], 4)
    loader = samestep.prepare(DataLoader(range(2), 4, sampler=sampler))
    assert (flat(loader), len(loader)) == ([0] * 4, 1)
    sampler.weights = torch.tensor([0.0, 1.0])
    assert flat(loader) == [1] * 4


def test_a_dataset_that_grows_is_an_error():
    loader = shuffled(samples := [1, 2])
    samples.append(3)
    with pytest.raises(ValueError, match=r"had 2 samples.*has 3"):
        list(loader)


def test_the_callers_seedable_sampler_steers_the_loader():
    sampler = samestep.SeedableRandomSampler(range(9), data_seed=0)
    sampler.set_epoch(2)
    loader = samestep.prepare(DataLoader(range(9), 3, sampler=sampler))
    assert flat(loader) == randperm(9, 2)
    sampler.set_epoch(6)
    assert flat(loader) == randperm(9, 6)


def test_batch_samplers_and_keys_of_any_kind():
    batches = type("Ragged", (list,), {"batch_size": 2})([[0, 1, 2], [3], [4, 5]])
    loaders = each_rank(
        partial(samestep.prepare, DataLoader(range(6), batch_sampler=batches), seed=0), 2
    )
    assert flat(interleaved(loaders)) == [0, 1, 2, 3, 4, 5, 0, 1, 2]
    assert flat(samestep.prepare(DataLoader({"a": 1, "b": 2}, 2, sampler=["b", "a"]))) == [2, 1]
    assert list(samestep.prepare(DataLoader("abc", batch_size=None))) == ["a", "b", "c"]
    sliced = DataLoader(torch.arange(5), None, sampler=data.BatchSampler(range(5), 2, False))
    assert flat(samestep.prepare(sliced)) == list(range(5))


def mark_worker(worker_id):
    data.get_worker_info().dataset.size = 100 + worker_id


def collate_with_pid(samples):
    return (
        [sample[0] for sample in samples],
        data.get_worker_info().dataset.size,
        os.getpid(),
        random.random(),
    )


@pytest.mark.parametrize(
    ("context", "persistent"), [("fork", False), ("fork", True), slowly("spawn", True)]
)
def test_every_setting_survives(context, persistent):
    generator = torch.Generator().manual_seed(7)
    settings = {
        "num_workers": 2,
        "collate_fn": collate_with_pid,
        "worker_init_fn": mark_worker,
        "prefetch_factor": 3,
        "pin_memory": True,
        "timeout": 120,
        "persistent_workers": persistent,
        "generator": generator,
        "drop_last": True,
    }
    plain = DataLoader(Noisy(9), 4, shuffle=True, multiprocessing_context=context, **settings)
    before, state = dict(vars(plain)), generator.get_state()
    loader, other, number = samestep.prepare(plain, "text", 3)
    assert (other, number) == ("text", 3)
    assert isinstance(loader, DataLoader)
    assert all(getattr(loader, name) == value for name, value in settings.items())
    epochs = [list(zip(*loader, strict=True)) for _ in range(2)]
    assert [flat(epoch[0]) for epoch in epochs] == [randperm(9, 7)[:8], randperm(9, 8)[:8]]
    assert epochs[0][1] == (100, 101)
    assert (epochs[0][2] == epochs[1][2]) == persistent
    assert len({*epochs[0][3], *epochs[1][3]}) == 4
    assert vars(plain) == before
    assert torch.equal(generator.get_state(), state)


class Doubled(data.TensorDataset):
    def __getitem__(self, index):
        return tuple(2 * value for value in super().__getitem__(index))


@pytest.mark.parametrize("kind", [data.TensorDataset, Doubled])
def test_tensor_datasets_give_the_stock_loaders_batches(kind):
    dataset = kind(torch.randn(9, 2, 3).transpose(1, 2), torch.arange(9))
    for sampler in (randperm(9, 0), [-1, 3]):
        plain = DataLoader(dataset, 4, sampler=sampler)
        for ours, stock in zip(samestep.prepare(plain, device="cpu"), plain, strict=True):
            assert type(ours) is type(stock)
            assert all(
                a.equal(b) and a.stride() == b.stride() for a, b in zip(ours, stock, strict=True)
            )


@pytest.mark.parametrize("width", [1, 63, 64, 65, 128, 3136, 4095, 4096, 4097, 9000])
def test_rows_of_any_width_are_copied_whole(width):
    """The copy goes by cache lines for a page. These batches are too small for torch's threads."""
    generator = torch.Generator().manual_seed(width)
    table = torch.randint(256, (7, width), dtype=torch.uint8, generator=generator)
    loader = samestep.prepare(DataLoader(data.TensorDataset(table), 3, shuffle=True), seed=0)
    assert torch.equal(torch.cat([rows for (rows,) in loader]), table[loader.indices_at(0, 0, 7)])


Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Box:
    value: object


def test_nested_batches_move_and_text_stays():
    one = torch.ones(1)
    encoding = need("transformers").BatchEncoding({"ids": one, "text": ["raw"]})
    value = {"pair": Pair(one, "text"), "box": Box([one, (one, 3)]), "encoding": encoding}
    batch = next(iter(samestep.prepare(DataLoader([0], collate_fn=lambda _: value), device="meta")))
    box = batch["box"].value
    assert all(t.is_meta for t in (batch["pair"].left, box[0], box[1][0], batch["encoding"].ids))
    assert (batch["pair"].right, box[1][1], batch["encoding"]["text"]) == ("text", 3, ["raw"])
    assert not encoding.ids.is_meta


def test_seed_steps_differ_between_ranks_and_survive_a_resume():
    def masks(loader):
        return [
            (tuple(torch.nn.functional.dropout(torch.ones(64)).tolist()), random.random())
            for _ in loader
        ]

    everything = [masks(loader) for loader in each_rank(partial(shuffled, 32, seed_steps=True), 4)]
    assert len({mask for own in everything for mask, _ in own}) == 8
    loader = shuffled(32, seed_steps=True, num_processes=4, process_index=2)
    loader.load_state_dict({**loader.state_dict(), "position": 16})
    assert masks(loader) == everything[2][1:]


class Fails(Noisy):
    def __init__(self, how):
        super().__init__(12)
        self.how = how

    def __getitem__(self, index):
        if index == randperm(12, 7)[5]:
            if self.how == "die":
                os.kill(os.getpid(), signal.SIGKILL)
            raise self.how("unreadable")
        return index


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(("raised", "seen"), [(OSError, OSError), (StopIteration, RuntimeError)])
def test_a_datasets_error_tells_its_position(workers, raised, seen):
    loader = shuffled(Fails(raised), 4, workers)
    with pytest.raises(seen, match="epoch 0, position 5"):
        list(loader)
    assert loader.position == 4


def test_a_dead_worker_is_an_error_and_leaves_no_process():
    before = set(torch.multiprocessing.active_children())
    loader = samestep.prepare(
        DataLoader(Fails("die"), 4, True, num_workers=2, persistent_workers=True), seed=7
    )
    with pytest.raises(RuntimeError, match="worker"):
        list(loader)
    assert loader.position <= 4
    assert set(torch.multiprocessing.active_children()) <= before


def plain(**settings):
    return DataLoader(range(64), **settings)


RANKS = {"num_processes": 2, "process_index": 0}


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (
            lambda: samestep.prepare(plain(sampler=data.DistributedSampler(range(64), 2, 0))),
            ValueError,
            "Remove it and pass shuffle=True",
        ),
        (
            lambda: samestep.prepare(plain(batch_sampler=samestep.BatchSamplerShard([[1]]))),
            ValueError,
            "shards already",
        ),
        (lambda: samestep.prepare(plain(in_order=False)), ValueError, "in_order"),
        (lambda: samestep.prepare(shuffled(4)), ValueError, "prepared already"),
        (lambda: samestep.prepare(DataLoader([])), ValueError, "size 0"),
        (lambda: samestep.prepare(plain(sampler=iter([1]))), TypeError, "runs once"),
        (
            lambda: samestep.prepare(plain(sampler=samestep.WeightedSampler([1] * 65, 1))),
            ValueError,
            "65.*64",
        ),
        (lambda: samestep.prepare(plain(), **RANKS), ValueError, "seed="),
        (lambda: samestep.prepare(plain(), num_processes=2), ValueError, "together"),
        (lambda: samestep.prepare(torch.nn.ReLU(), **RANKS), ValueError, "a model"),
        (lambda: samestep.prepare(plain(), num_processes=2, process_index=2), ValueError, "got 2"),
        (lambda: samestep.prepare(plain(), rng="row"), ValueError, "'row'.*'sample'"),
        (lambda: samestep.prepare(plain(), device="tpu"), ValueError, "'tpu'"),
        (lambda: samestep.prepare(plain(), device="cuda:99"), ValueError, "GPU of its own"),
        (lambda: samestep.prepare(plain(), timeout=-1), ValueError, "got -1"),
        (lambda: samestep.prepare(plain(), group=-100), TypeError, "group"),
        (lambda: samestep.prepare(plain(), lanes=2), ValueError, "IterableDataset"),
        (
            lambda: samestep.prepare(plain(), slice_fn_for_dispatch=len),
            ValueError,
            "dispatch_batches",
        ),
        (lambda: shuffled(9).steps(6), ValueError, "6 and 4. Use 4 or 8"),
        (lambda: shuffled(9).steps(), TypeError, "one of them"),
        (lambda: shuffled(9, split_batches=True).steps(4), ValueError, "split_batches"),
        (
            lambda: samestep.prepare(plain(batch_sampler=[[1]])).steps(4),
            ValueError,
            "micro_batches",
        ),
        (lambda: shuffled(9).batch_at(0, 9), IndexError, "got 9"),
        (lambda: shuffled(9).indices_at(0, -1), IndexError, "got -1"),
        (lambda: shuffled(9).indices_at(0, 0, 0), ValueError, "count"),
        (lambda: shuffled(9).load_state_dict(None), TypeError, "dict"),
        (lambda: shuffled(9).load_state_dict('{"version": 1'), ValueError, "damaged"),
        (lambda: shuffled(9).gather_for_metrics(1), ValueError, "no batch yet"),
        (lambda: shuffled(9, **RANKS).gather_for_metrics(1), RuntimeError, "no communication"),
        (lambda: samestep.prepare(DataLoader(Rows(4))).indices_at(0, 0), TypeError, "batch_at"),
    ],
)
def test_bad_calls(call, kind, words):
    with pytest.raises(kind, match=words):
        call()


@pytest.mark.skipif(torch.cuda.is_available(), reason="it needs a machine without a GPU")
def test_the_gpu_that_fake_tensors_pretend_is_not_chosen():
    with torch._subclasses.FakeTensorMode():
        torch.ones(1)
    assert samestep.prepare(DataLoader(range(4))).device.type == "cpu"
