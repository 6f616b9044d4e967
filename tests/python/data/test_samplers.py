import itertools
import pickle

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, RandomSampler

import samestep
from samestep import BatchSamplerShard, SeedableRandomSampler
from support import each_rank, flat, interleaved, need, randperm


@pytest.mark.parametrize("replacement", [False, True])
@pytest.mark.parametrize("num_samples", [None, 5, 100])
def test_the_sampler_equals_accelerates(replacement, num_samples):
    theirs = need("accelerate.data_loader").SeedableRandomSampler
    torch.manual_seed(11)
    for size, seed in itertools.product([1, 2, 33, 2500], [None, 0, 2**40 + 3, -5]):
        pair = [
            kind(
                range(size),
                replacement,
                num_samples,
                torch.Generator().manual_seed(99),
                data_seed=seed,
            )
            for kind in (SeedableRandomSampler, theirs)
        ]
        for epoch in (None, None, 4, None):
            for sampler in pair:
                next(iter(sampler))  # An unfinished pass stays in its epoch.
                if epoch is not None:
                    sampler.set_epoch(epoch)
            assert list(pair[0]) == list(pair[1])
            assert (len(pair[0]), pair[0].epoch) == (len(pair[1]), pair[1].epoch)


@pytest.mark.parametrize("flags", list(itertools.product([False, True], repeat=3)), ids=str)
def test_the_shard_equals_accelerates(flags):
    theirs = need("accelerate.data_loader").BatchSamplerShard
    drop_last, split, even = flags
    for size, batch_size, ranks in itertools.product(range(1, 27), range(1, 7), range(1, 6)):
        if split and batch_size % ranks:
            continue
        for index in range(ranks):
            expected = list(
                theirs(
                    BatchSampler(randperm(size, 3), batch_size, drop_last),
                    ranks,
                    index,
                    split,
                    even,
                )
            )
            for sampler in (randperm(size, 3), SeedableRandomSampler(range(size), data_seed=3)):
                ours = BatchSamplerShard(
                    BatchSampler(sampler, batch_size, drop_last), ranks, index, split, even
                )
                assert list(ours) == expected, (size, batch_size, ranks, index)
                assert len(ours) == len(expected)


def test_len_is_right_where_a_rank_gets_no_last_batch():
    shards = [
        BatchSamplerShard(BatchSampler(range(5), 4, False), 2, i, True, False) for i in (0, 1)
    ]
    assert [len(shard) for shard in shards] == [len(list(shard)) for shard in shards] == [2, 1]


class Ragged(list):
    batch_size = 2


def test_other_batch_samplers_are_dealt_whole():
    batches = Ragged([[0, 1, 2], [3], [4, 5], [6], [7, 8, 9]])
    assert interleaved(BatchSamplerShard(batches, 2, i) for i in (0, 1)) == [*batches, batches[0]]
    with pytest.raises(ValueError, match=r"one size, 2; got one of 3"):
        list(BatchSamplerShard(batches, 2, 0, split_batches=True))
    assert list(BatchSamplerShard(Ragged([[0, 1], [2, 3]]), 2, 1, split_batches=True)) == [[1], [3]]
    endless = BatchSamplerShard(BatchSampler(itertools.count(), 2, False), 2, 1)
    assert list(itertools.islice(endless, 2)) == [[2, 3], [6, 7]]


MAKERS = {
    "torch": lambda **seed: SeedableRandomSampler(range(30), **seed),
    "stateless": lambda **seed: SeedableRandomSampler(range(30), order="stateless", **seed),
    "weighted": lambda **seed: samestep.WeightedSampler(np.arange(10), 1000, **seed),
    "unique": lambda **seed: samestep.WeightedSampler(torch.arange(30.0), 24, False, **seed),
    "mixture": lambda **seed: samestep.MixtureSampler([20, 10], (1, 3), 40, **seed),
    "budget": lambda **seed: samestep.TokenBudgetBatchSampler(range(30), 60, **seed),
}


@pytest.mark.parametrize("name", MAKERS)
def test_samplers_pickle_and_take_their_seed_alike(name):
    torch.manual_seed(5)
    sampler = MAKERS[name]()
    first = list(sampler)
    assert first == list(MAKERS[name](data_seed=np.int64(5))) != list(MAKERS[name](data_seed=6))
    shard = BatchSamplerShard(
        sampler if name == "budget" else BatchSampler(sampler, 2, False), 2, 1
    )
    assert list(pickle.loads(pickle.dumps(shard))) == list(shard)
    assert list(pickle.loads(pickle.dumps(sampler))) == list(sampler) != first


@pytest.mark.parametrize("name", MAKERS)
def test_samplers_resume_resize_step_and_replay(name):
    def make(**options):
        sampler = MAKERS[name](data_seed=5)
        settings = (
            {"batch_sampler": sampler}
            if name == "budget"
            else {"sampler": sampler, "batch_size": 2}
        )
        return samestep.prepare(DataLoader(range(30), **settings), even_batches=False, **options)

    expected = list(MAKERS[name](data_seed=5))
    expected = flat(expected) if name == "budget" else expected
    first = make()
    batches = list(itertools.islice(first, 3))
    assert torch.equal(first.batch_at(0, 0), batches[0])
    for ranks in (1, 2, 4):
        loaders = each_rank(make, ranks)
        for loader in loaders:
            loader.load_state_dict(first.state_dict())
        assert flat(batches + interleaved(loaders)) == expected
    assert flat(batch for step in make().steps(micro_batches=3) for batch in step) == expected


def test_large_orders_start_at_once():
    loader = samestep.prepare(
        DataLoader(range(2**40), 4, shuffle=False, sampler=RandomSampler(range(2**40))),
        order="stateless",
    )
    assert next(iter(loader)).tolist() == loader.indices_at(0, 0)
    weights = torch.zeros(2**24 + 1)
    weights[-1] = 1
    assert list(samestep.WeightedSampler(weights, 2)) == [2**24] * 2
    narrow, wide = (
        samestep.WeightedSampler(torch.tensor([0.1, 0.7, 0.3]).to(t), 50, data_seed=1)
        for t in (torch.float32, torch.float64)
    )
    assert list(narrow) == list(wide)


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda: SeedableRandomSampler([]), ValueError, "size 0"),
        (lambda: SeedableRandomSampler(10), TypeError, "len.*int"),
        (lambda: SeedableRandomSampler(range(2**70)), ValueError, r"2\^62"),
        (lambda: SeedableRandomSampler(range(2**50)), ValueError, "stateless"),
        (lambda: SeedableRandomSampler([1], num_samples=-1), ValueError, "num_samples.*got -1"),
        (lambda: SeedableRandomSampler([1], data_seed=1.5), TypeError, "data_seed.*1.5"),
        (lambda: SeedableRandomSampler([1], replacement="no"), TypeError, "replacement.*'no'"),
        (lambda: SeedableRandomSampler([1]).set_epoch(2**64), ValueError, "epoch"),
        (lambda: BatchSamplerShard([[1]], 2, 2), ValueError, "process_index.*got 2"),
        (lambda: BatchSamplerShard([[1]], 2, 0, True), ValueError, "split_batches"),
        (
            lambda: BatchSamplerShard(BatchSampler([1], 10, False), 4, 0, True),
            ValueError,
            "Use 8 or 12",
        ),
        (lambda: samestep.WeightedSampler([1, float("nan")], 1), ValueError, "nan at index 1"),
        (lambda: samestep.WeightedSampler([[1, 2]], 1), TypeError, "flat"),
        (lambda: samestep.WeightedSampler([], 1), ValueError, "empty"),
        (lambda: samestep.MixtureSampler([1.5], [1], 1), TypeError, "integers"),
        (lambda: samestep.TokenBudgetBatchSampler([1, 9], 8), ValueError, "sample 1 has length 9"),
    ],
)
def test_bad_arguments(call, kind, words):
    with pytest.raises(kind, match=words):
        call()
