"""Checkpoints of sharded models: on other ranks, into other shardings, and damaged."""

import os
import shutil
import warnings
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Partial, Shard, distribute_tensor

import samestep
from sharding import (
    ADAMW,
    alone,
    assert_same,
    lanes_of,
    loader_of,
    loss_of,
    mesh_of,
    net,
    parallel,
    shard,
    whole,
)
from support import FROZEN, ROOT, each_check, gathered, on_ranks, rank, world


def folder():
    return Path(os.environ["FOLDER"])


class Training:
    def __init__(self, model, group=None, loader=None, optimizer=ADAMW):
        self.model, self.loader = model, loader or loader_of(group)
        self.optimizer = optimizer(model.parameters())
        self.reducer = samestep.GradientReducer(model, group)
        self.objects = {"model": model, "optimizer": self.optimizer, "loader": self.loader}

    def train(self, steps, batch=14):
        for _ in range(steps):
            step = next(iter(self.loader.steps(batch, interleaved=True)))
            self.reducer.backward(step, partial(loss_of, self.model))
            self.optimizer.step()
        return self

    def save(self, name):
        samestep.save_checkpoint(folder() / name, **self.objects)
        return self

    def load(self, name):
        samestep.load_checkpoint(folder() / name, **self.objects)
        return self

    def state(self):
        return whole({"model": self.model.state_dict(), **self.optimizer.state_dict()["state"]})


def forms():
    """The model in each way that this number of ranks can shard it, with other weights."""
    yield net(1)
    yield shard(net(1))
    yield shard(net(1), nested=False, shard_placement_fn=lambda p: Shard(p.dim() - 1))
    with torch.device("meta"):
        blank = shard(net())
    yield samestep.initialize(blank, seed=0, device="cpu")
    if world() == 4:
        yield shard(net(1), mesh_of(2, 2, names=("replica", "shard")))


def check_a_chain_of_resumes():
    """Each launch resumes what the last one saved, in every form, and saves one step later."""
    done = len(list(folder().glob("done-*")))
    expected = Training(net(), alone()).train(done + 1).state()
    runs = [Training(model).load("run") for model in forms()] if done else [Training(shard(net()))]
    for run in runs:
        assert_same(run.train(1).state(), expected)
    runs[-1].save("run")
    shards = sorted((folder() / "run.shards").iterdir())
    assert len(shards) == (2 if world() == 4 else world())
    dist.barrier()
    (folder() / f"done-{done}").touch()


@pytest.mark.usefixtures("backend")
def test_a_run_resumes_on_other_ranks_and_in_other_forms(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    for ranks in (3, 1, 4, 2):
        on_ranks(ranks, check_a_chain_of_resumes, folder=tmp_path)
    assert len(list(tmp_path.glob("done-*"))) == 4


def check_each_rank_writes_only_its_share():
    model = fully_shard(nn.Linear(300, 300), mesh=mesh_of())
    samestep.save_checkpoint(path := folder() / "sizes", model=model)
    sizes = [file.stat().st_size for file in Path(f"{path}.shards").iterdir()]
    assert len(sizes) == world() and max(sizes) < 1.02 * 4 * 300 * 301 / world()
    assert path.stat().st_size < 3000
    dist.barrier()
    samestep.save_checkpoint(path, model=nn.Linear(2, 2))
    assert not Path(f"{path}.shards").exists()


def check_a_bad_shard_is_named_and_changes_nothing():
    other = Training(shard(net(2))).train(1).save("other")
    Training(shard(net())).train(2).save("good")
    before = other.state()

    def flip(file):
        data = bytearray(file.read_bytes())
        data[len(data) // 2] ^= 1
        file.write_bytes(data)

    harms = {
        "missing": Path.unlink,
        "damaged": flip,
        "damaged|truncated": lambda file: os.truncate(file, 100),
        "is not the one": lambda file: shutil.copy(next(folder().glob("other.shards/1-*")), file),
    }
    for words, harm in harms.items():
        file = folder() / "bad.shards" / next(folder().glob("good.shards/1-*")).name
        if rank() == 0:
            shutil.copy(folder() / "good", folder() / "bad")
            shutil.copytree(folder() / "good.shards", file.parent, dirs_exist_ok=True)
            harm(file)
        dist.barrier()
        with pytest.raises(ValueError, match=words) as caught:
            other.load("bad")
        assert str(file) in str(caught.value) and other.loader.position == 14
        assert_same(other.state(), before)


def check_a_save_that_fails_on_one_rank_keeps_the_old_one():
    run = Training(shard(net())).train(1).save("kept")
    before, files = run.state(), set(folder().glob("kept.shards/*"))
    dist.barrier()
    (blocked := folder() / "kept.shards/1.partial").mkdir(exist_ok=True)
    with pytest.raises(OSError, match=r"kept\.shards/1"):
        run.train(1).save("kept")
    dist.barrier()
    assert set(folder().glob("kept.shards/*")) - {blocked} == files
    assert_same(run.load("kept").state(), before)


def check_an_unsharded_checkpoint_loads_into_shards():
    plain = Training(net()).train(2).save("plain")
    assert (folder() / "plain").read_bytes()[8] == 1
    assert_same(Training(shard(net(1))).load("plain").train(1).state(), plain.train(1).state())


def check_other_objects_with_shards():
    class Average:
        def __init__(self, model):
            self.state = {"copies": [p.detach().clone() for p in model.parameters()], "count": 1}

        def state_dict(self):
            return self.state

        def load_state_dict(self, state):
            self.state = state

    class Custom(torch.optim.AdamW):
        def load_state_dict(self, state):
            super().load_state_dict(state)

    def lone(seed):
        values = torch.randn(5, 2, generator=torch.Generator().manual_seed(seed))
        return nn.Parameter(distribute_tensor(values, mesh_of(), [Shard(0)]))

    old, new = (Training(shard(net(seed)), optimizer=Custom) for seed in (0, 1))
    old.train(1).objects.update(average=Average(old.model), lone=lone(0))
    new.objects.update(average=Average(new.model), lone=lone(1))
    old.save("objects"), new.load("objects")
    for actual, saved in zip(
        *([*r.objects["average"].state["copies"], r.objects["lone"]] for r in (new, old)),
        strict=True,
    ):
        assert actual.placements == saved.placements
        assert_same(actual.to_local(), saved.to_local())
    assert_same(new.train(1).state(), old.train(1).state())
    summand = type(lone(0)).from_local(torch.ones(2), mesh_of(), [Partial()])
    with pytest.raises(ValueError, match="redistribute"):
        samestep.save_checkpoint(folder() / "objects", summand=summand)
    with torch.device("meta"):
        blank = shard(net())
    with pytest.raises(ValueError, match="still on the meta device"):
        samestep.load_checkpoint(folder() / "objects", model=blank)


def check_tensor_parallel_checkpoints():
    mesh = mesh_of(2, 2, names=("dp", "tp"))
    run = Training(shard(parallel(mesh["tp"]), mesh["dp"]), mesh["dp"]).train(1).save("tp")
    assert_same(Training(net(1)).load("tp").state(), run.state())
    other = Training(parallel(mesh["tp"]), mesh["dp"]).load("tp")
    assert_same(other.train(1).save("tp").state(), run.train(1).state())
    assert_same(run.train(1).load("tp").state(), other.state())


def check_lanes_inside_torchs_checkpoint():
    def entries(run):
        model, optimizer = get_state_dict(run.model, run.optimizer)
        return {"model": model, "optimizer": optimizer, "loader": run.loader}

    def make(seed):
        model = net(seed)
        del model.unused
        return Training(shard(model), loader=lanes_of())

    old, new = make(0).train(2, 24), make(1)
    assert len({str(state) for state in gathered(old.loader.state_dict())}) == 1
    dcp.save(entries(old), checkpoint_id=folder() / "dcp")
    dcp.load(loaded := entries(new), checkpoint_id=folder() / "dcp")
    states = {"model_state_dict": loaded["model"], "optim_state_dict": loaded["optimizer"]}
    set_state_dict(new.model, new.optimizer, **states)
    assert_same(new.train(2, 24).state(), old.train(2, 24).state())


def check_frozen_files_load_into_shards():
    states = []
    for prepare in (lambda model: model, partial(fully_shard, mesh=mesh_of())):
        model = prepare(nn.Linear(1, 1, bias=False))
        optimizer = torch.optim.SGD(model.parameters(), lr=9)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "samestep. the checkpoint")
            samestep.load_checkpoint(FROZEN / "python.samestep", model=model, optimizer=optimizer)
        states.append(whole({**model.state_dict(), **optimizer.state[model.weight]}))
    assert_same(*states)
    assert states[0].keys() == {"weight", "momentum_buffer"}


CHECKS = {
    2: [
        check_a_bad_shard_is_named_and_changes_nothing,
        check_a_save_that_fails_on_one_rank_keeps_the_old_one,
        check_an_unsharded_checkpoint_loads_into_shards,
        check_other_objects_with_shards,
        check_lanes_inside_torchs_checkpoint,
        check_frozen_files_load_into_shards,
    ],
    4: [check_each_rank_writes_only_its_share, check_tensor_parallel_checkpoints],
}


@each_check(CHECKS)
def test_on_several_ranks(ranks, check, tmp_path):
    on_ranks(ranks, check, tmp_path)


@pytest.mark.filterwarnings("ignore:samestep. the checkpoint")
def test_a_checkpoint_of_version_2_opens():
    """Three ranks have saved it, from a layer whose elements count up."""
    model = nn.Linear(3, 4)
    values = samestep.load_checkpoint(ROOT / "tests/data/v2/sharded.samestep", model=model)
    assert model.weight.flatten().tolist() == list(range(12)) and values == {"steps": 7}
    assert model.bias.tolist() == [0, 1, 2, 3]
