"""Real torchrun processes. Each check_ function runs on every rank."""

import json
import os
from functools import cache, partial
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.utils import data
from torch.utils.data import DataLoader

import samestep
from support import (
    Noisy,
    Rows,
    digest_of,
    each_check,
    flat,
    gathered,
    loss_of,
    make_model,
    on_ranks,
    randperm,
    rank,
    shuffled,
    world,
)
from test_training import SEQUENCES, Odd, token_model_and_loss

prepare = partial(samestep.prepare, device="cpu", timeout=200)
ALONE = {"num_processes": 1, "process_index": 0}


@cache
def own_group(size=1):
    prepare()
    groups = [dist.new_group(list(range(first, first + size))) for first in range(0, world(), size)]
    return groups[rank() // size]


def trained(steps, group=None, global_batch=28, checkpoint=None, loader=None):
    with samestep.deterministic(threads=1):
        loader = loader or shuffled(Noisy(59), group=group)
        model = make_model(rank() if group is None else 0)
        objects = {
            "model": model,
            "loader": loader,
            "optimizer": torch.optim.Adam(model.parameters()),
        }
        reducer = samestep.GradientReducer(model, group)
        if checkpoint and checkpoint.exists():
            samestep.load_checkpoint(checkpoint, **objects)
        for _ in range(steps):
            loss = reducer.backward(next(iter(loader.steps(global_batch))), partial(loss_of, model))
            objects["optimizer"].step()
        if checkpoint:
            samestep.save_checkpoint(checkpoint, **objects)
        return digest_of(model), loss.item()


def check_the_same_weights():
    for global_batch in (8, 28, 32):
        assert trained(9, None, global_batch) == trained(9, own_group(), global_batch)
    results = []
    for group in (None, own_group()):
        torch.manual_seed(0)
        odd, (model, loss) = Odd(), token_model_and_loss()
        samestep.GradientReducer(odd, group).backward(
            next(iter(prepare(DataLoader(range(5)), group=group).steps(6))), odd
        )
        loader = prepare(DataLoader(SEQUENCES, collate_fn=torch.cat), group=group)
        samestep.GradientReducer(model, group).backward(next(iter(loader.steps(2))), loss)
        results.append([odd.calls, *(p.grad for p in (*odd.parameters(), *model.parameters()))])
    torch.testing.assert_close(*results, rtol=0, atol=0)


def check_resume():
    folder = Path(os.environ["FOLDER"])
    done = len(list(folder.glob("done-*")))
    assert trained(2, checkpoint=folder / "file") == trained(2 * done + 2, own_group())
    if rank() == 0:
        (folder / f"done-{done}").touch()


def check_shards_and_metrics():
    torch.manual_seed(100 + rank())
    loader = prepare(DataLoader(range(24), 2, shuffle=True))
    assert flat(loader.gather_for_metrics(batch) for batch in loader) == randperm(24, 100)
    sampler = data.WeightedRandomSampler(torch.ones(101), 50, replacement=False)
    loader = prepare(DataLoader(range(101), 8, sampler=sampler))
    picked = flat(loader.gather_for_metrics(batch) for batch in loader)
    assert len(picked) == len(set(picked)) == 50
    for size, batch_size in [(21, 2), (101, 8), (3, 1), (100, 3)]:
        loader = prepare(DataLoader(range(size), batch_size))
        rows = [
            loader.gather_for_metrics(
                {
                    "pair": (b, b[:, None].half()),
                    "text": [str(i) for i in b.tolist()],
                    "array": b.numpy(),
                }
            )
            for b in loader
        ]
        assert (
            flat(row["pair"][0] for row in rows)
            == flat(row["pair"][1][:, 0] for row in rows)
            == list(range(size))
        )
        assert [text for row in rows for text in row["text"]] == [str(i) for i in range(size)]
        assert np.concatenate([row["array"] for row in rows]).tolist() == list(range(size))
    with pytest.raises(ValueError, match="one row for each sample"):
        loader.gather_for_metrics(torch.ones(()))
    stepped = [loader.gather_for_metrics(flat(step)) for step in loader.steps(21)]
    assert flat(stepped) == list(range(100))
    ragged = prepare(DataLoader(range(6), batch_sampler=[[0, 1, 2], [3], [4], [5], [0, 5]]))
    objects = [
        ragged.gather_for_metrics([torch.ones(i) for i in b], use_gather_object=True)
        for b in ragged
    ]
    assert [len(item) for items in objects for item in items] == [0, 1, 2, 3, 4, 5, 0, 5]
    uneven = prepare(DataLoader(range(world() + 1)), even_batches=False)
    with pytest.raises(ValueError, match="equally many"):
        uneven.gather_for_metrics(next(iter(uneven)))


def check_disagreements():
    odd = int(rank() == 1)
    for loader, options, words in [
        (DataLoader(range(9)), {"seed": 5 + odd}, r"seed; got 5 on ranks? 0.*; 6 on rank 1"),
        (DataLoader(range(9 + odd)), {}, "size.*10 on rank 1"),
        (DataLoader(range(9), 1 + odd), {}, "batch_size.*2 on rank 1"),
        (DataLoader(range(9)), {"even_batches": odd}, "even_batches"),
        (DataLoader(range(9), sampler=randperm(9, odd)), {}, "first indices"),
        (DataLoader(Rows(64, seed=odd)), {}, "first rows"),
    ]:
        with pytest.raises(ValueError, match=words) as error:
            prepare(loader, **options)
        assert len(set(gathered(str(error.value)))) == 1
    model, loader = make_model(), shuffled(Noisy(99))
    reducer = samestep.GradientReducer(model)
    with pytest.raises(ZeroDivisionError if odd else RuntimeError, match="zero"):
        reducer.backward(
            next(iter(loader.steps(16))), lambda batch: loss_of(model, batch) * (1 / (1 - odd))
        )
    if rank() == 0:
        next(iter(loader))
    with pytest.raises(
        ValueError, match=r"position \d+\) on rank 0; \(epoch 0, position 16\) on rank"
    ):
        reducer.backward(next(iter(loader.steps(16))), partial(loss_of, model))
    with pytest.raises(ValueError, match="position"):
        loader.gather_for_metrics(torch.ones(4))
    with pytest.raises(OSError, match="cannot write"):
        samestep.save_checkpoint("/proc/none/file", step=1)
    with pytest.raises(ValueError, match="DDP"):
        samestep.GradientReducer(prepare(model))


def check_ddp_equals_one_big_batch():
    def train(seedable, batch_size, **ranks):
        torch.manual_seed(0)
        plain = DataLoader(Noisy(96), batch_size, shuffle=True)
        loader = prepare(plain, seed=1, use_seedable_sampler=seedable, **ranks)
        model = (
            torch.nn.Linear(4, 3)
            if ranks
            else prepare(torch.nn.Linear(4, 3), ddp_kwargs={"bucket_cap_mb": 1})
        )
        optimizer = torch.optim.SGD(model.parameters(), 0.5)
        for batch in (batch for _ in range(2) for batch in loader):
            optimizer.zero_grad()
            loss_of(model, batch).backward()
            optimizer.step()
        return model

    for seedable in (True, False):
        wrapped, alone = train(seedable, 4), train(seedable, 4 * world(), **ALONE)
        torch.testing.assert_close(wrapped.state_dict(), alone.state_dict())
    assert isinstance(wrapped, torch.nn.parallel.DistributedDataParallel)
    assert type(samestep.unwrap(wrapped)) is torch.nn.Linear
    wrapped.load_state_dict(alone.state_dict())
    torch.nn.Sequential(wrapped).load_state_dict(torch.nn.Sequential(alone).state_dict())


class ShardedRun:
    """A run under FSDP, as a process that has just started would set it up."""

    def __init__(self, seed_steps, weights_seed=0):
        torch.manual_seed(weights_seed)
        # It has no BatchNorm, whose buffers differ between ranks and are saved from one only.
        layers = torch.nn.Linear(4, 8), torch.nn.Dropout(0.5), torch.nn.Linear(8, 3)
        self.model = fully_shard(torch.nn.Sequential(*layers))
        self.optimizer = torch.optim.Adam(self.model.parameters(), 0.1)
        self.loader = shuffled(Noisy(16 * world()), seed_steps=seed_steps)
        torch.manual_seed(0)

    def train(self, steps):
        for _ in range(steps):
            self.optimizer.zero_grad()
            loss_of(self.model, next(iter(self.loader))).backward()
            self.optimizer.step()
        return self

    def entries(self):
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optimizer": optimizer, "loader": self.loader}

    def load(self, folder):
        dcp.load(entries := self.entries(), checkpoint_id=folder)
        set_state_dict(
            self.model,
            self.optimizer,
            model_state_dict=entries["model"],
            optim_state_dict=entries["optimizer"],
        )
        return self

    def weights(self):
        return [parameter.full_tensor().tolist() for parameter in self.model.parameters()]


def check_fsdp_keeps_its_dropout_over_a_resume():
    shuffled(8)  # It starts the process group, which FSDP needs.

    def resumed(seed_steps):
        folder = Path(os.environ["FOLDER"]) / f"fsdp-{seed_steps}"
        first = ShardedRun(seed_steps).train(6)
        dcp.save(first.entries(), checkpoint_id=folder)
        second = ShardedRun(seed_steps, weights_seed=1).load(folder)
        assert (second.loader.epoch, second.loader.position) == (1, 8 * world())
        assert second.weights() == first.weights() != second.train(4).weights()
        return second.weights()

    assert resumed(seed_steps=True) == ShardedRun(seed_steps=True).train(10).weights()
    # Without seed_steps the resumed run draws other masks, so the equality above is its doing.
    assert resumed(seed_steps=False) != ShardedRun(seed_steps=False).train(10).weights()


def check_sub_groups():
    # Ranks 0 and 2 are one tensor-parallel group: they hold the same place in their data groups.
    seen = gathered(flat(shuffled(16, 2, group=own_group(2))))
    assert seen[0] == seen[2] != seen[1] == seen[3]
    assert sorted(seen[0] + seen[1]) == list(range(16))
    assert flat(shuffled(16, 2, group=own_group(2), dispatch_batches=True)) == seen[rank()]


def cut(batch, rows, process_index, num_processes):
    return batch[rows]


def check_dispatch():
    for options in (
        {},
        {"slice_fn_for_dispatch": cut},
        {"even_batches": False},
        {"split_batches": True},
    ):
        size, Rows.reads = 2 * world(), 0
        loader = prepare(
            DataLoader(Rows(75, seed=rank()), size), dispatch_batches=True, seed=1, **options
        )
        next(iter(loader))
        state = loader.state_dict()
        assert len({json.dumps(own) for own in gathered(state)}) == 1
        rest = flat(loader)
        assert rank() == 0 or Rows.reads == 0
        same = prepare(
            DataLoader(Rows(75, seed=0), size),
            seed=1,
            **{name: value for name, value in options.items() if value is not cut},
        )
        same.load_state_dict(state)
        assert rest == flat(same)
    assert trained(4, loader=shuffled(Noisy(59), dispatch_batches=True)) == trained(4)
    with pytest.raises((TypeError, RuntimeError), match="NoneType"):
        list(prepare(DataLoader([None] * 8), dispatch_batches=True))


class NoisyRows(Rows):
    def shard(self, num_shards, index):
        return NoisyRows(files=self.files[index::num_shards])

    def __iter__(self):
        return (Noisy(1)[row] for row in super().__iter__())


def check_lanes():
    make = partial(prepare, DataLoader(Rows(5, 30, 9, 20), 3), lanes=4, seed=1)
    expected = flat(make(**ALONE))
    loader, Rows.reads = make(), 0
    rows = [loader.gather_for_metrics(batch) for batch in islice(loader, 3)]
    state, taken = loader.gather_state_dict(), len(flat(rows))
    assert loader.state_dict() == state
    rows += [loader.gather_for_metrics(batch) for batch in loader]
    assert flat(rows) == expected
    # The count itself is a sign of memory, so the probe reads a lane's first rows again.
    assert 64 <= sum(gathered(Rows.reads)) <= 64 + 8 * world() and loader.epoch == 1
    (alone := make(**ALONE)).load_state_dict(state)
    more = flat(islice(alone, 3))
    assert more == expected[taken : taken + len(more)]
    loader.load_state_dict(alone.state_dict())
    assert flat(loader.gather_for_metrics(batch) for batch in loader) == flat(alone)
    # The state is the same on any ranks, even where only one of them knows that a lane is empty.
    with_empty = partial(prepare, DataLoader(Rows(9, 9, 9, 0), 3), lanes=4, seed=1)
    loader, alone = with_empty(), with_empty(**ALONE)
    next(iter(loader.steps(12))), next(iter(alone.steps(12)))
    assert loader.gather_state_dict() == alone.state_dict()
    noisy = partial(
        prepare, DataLoader(NoisyRows(6, 30, 8, 20), 4, num_workers=rank() % 2), lanes=4, seed=1
    )
    assert trained(6, None, 32, loader=noisy()) == trained(
        6, own_group(), 32, loader=noisy(group=own_group())
    )


def check_a_load_that_fails_on_one_rank_changes_none():
    path = Path(os.environ["FOLDER"]) / "unfit"
    samestep.save_checkpoint(path, model=torch.nn.Linear(2, 1))
    model = torch.nn.Linear(2 + rank(), 1)
    before = model.weight.clone()
    with pytest.raises((ValueError, RuntimeError), match="weight"):
        samestep.load_checkpoint(path, model=model)
    assert torch.equal(model.weight, before)
    samestep.save_checkpoint(other := path.with_name("other"), steps=1)
    with pytest.raises(ValueError, match="checksum"):
        samestep.load_checkpoint(other if rank() else path)


def check_a_buffer_that_grows_reaches_every_rank():
    model = torch.nn.Linear(1, 1)
    model.register_buffer("seen", torch.zeros(1, dtype=torch.int64))

    def loss_of_batch(batch):
        model.seen.resize_(2).copy_(batch + 1)
        return model.weight.sum()

    step = next(iter(prepare(DataLoader(range(2), 2)).steps(2)))
    samestep.GradientReducer(model).backward(step, loss_of_batch)
    assert model.seen.tolist() == [1, 2]


EVERYWHERE = [
    check_the_same_weights,
    check_shards_and_metrics,
    check_disagreements,
    check_ddp_equals_one_big_batch,
    check_dispatch,
    check_a_load_that_fails_on_one_rank_changes_none,
    check_a_buffer_that_grows_reaches_every_rank,
]
CHECKS = {
    3: EVERYWHERE,
    2: [*EVERYWHERE, check_lanes, check_fsdp_keeps_its_dropout_over_a_resume],
    4: [*EVERYWHERE, check_lanes, check_sub_groups],
}


@each_check(CHECKS)
def test_ranks(ranks, check, tmp_path):
    on_ranks(ranks, check, tmp_path)


@pytest.mark.usefixtures("backend")
def test_resume_on_other_numbers_of_ranks(tmp_path):
    for ranks in (3, 1, 2):
        on_ranks(ranks, check_resume, folder=tmp_path)
    assert len(list(tmp_path.glob("done-*"))) == 3
