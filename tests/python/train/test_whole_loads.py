"""A load gives back all that was saved, bit for bit and for the same data, or it raises."""

import os
import shutil
import threading
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import ConcatDataset, DataLoader, TensorDataset

import samestep
from sharding import assert_same, mesh_of, whole
from support import Noisy, digest_of, each_check, loud, make_model, on_ranks, rank, shuffled

row = pytest.mark.row


class MasterWeights(torch.optim.Optimizer):
    """It keeps float32 and integer state for bfloat16 weights, some of it in containers."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            state = self.state[parameter]
            state.setdefault("master", parameter.float()).mul_(1 - 1e-4)
            state["codes"] = torch.tensor([1001, -77], dtype=torch.int16)
            state["nested"] = {"scales": [torch.tensor(1 / 3, dtype=torch.float64)]}
            parameter.copy_(state["master"])


def assert_state_keeps_its_bits(path, wrap=lambda model: model):
    optimizers = []
    for seed in 0, 1:
        torch.manual_seed(seed)
        model = wrap(nn.Linear(4, 6).bfloat16())
        optimizers.append(optimizer := MasterWeights(model.parameters()))
        optimizer.step()
        call = samestep.load_checkpoint if seed else samestep.save_checkpoint
        call(path, model=model, optimizer=optimizer)
    saved, loaded = (whole(one.state_dict()["state"]) for one in optimizers)
    assert saved[0]["master"].dtype == torch.float32
    torch.testing.assert_close(loaded, saved, rtol=0, atol=0)


@pytest.mark.filterwarnings("error")
@row("an optimizer with float32 state for bfloat16 weights")
def test_an_optimizers_state_keeps_its_dtypes_and_bits(tmp_path):
    assert_state_keeps_its_bits(tmp_path / "run")


def test_a_stock_optimizer_keeps_float32_moments_also_in_a_load_of_its_own(tmp_path):
    model = nn.Linear(2, 3).bfloat16()
    old, new = (torch.optim.AdamW(model.parameters()) for _ in range(2))
    moments = {"step": torch.ones(()), "exp_avg": torch.rand(3, 2), "exp_avg_sq": torch.rand(3, 2)}
    old.state[model.weight] = moments
    samestep.save_checkpoint(tmp_path / "run", model=model, optimizer=old)
    samestep.load_checkpoint(tmp_path / "run", optimizer=new)
    torch.testing.assert_close(new.state[model.weight], moments, rtol=0, atol=0)


def test_the_moments_follow_a_model_that_was_converted(tmp_path):
    def stepped(dtype, call):
        optimizer = torch.optim.Adam((model := nn.Linear(2, 2).to(dtype)).parameters())
        model.weight.sum().backward()
        optimizer.step()
        call(tmp_path / "run", model=model, optimizer=optimizer)
        optimizer.step()
        return optimizer.state[model.weight]["exp_avg"].dtype

    stepped(torch.float32, samestep.save_checkpoint)
    assert stepped(torch.bfloat16, samestep.load_checkpoint) == torch.bfloat16


@row("a resume that leaves out a saved object")
def test_a_resume_must_name_every_saved_object(tmp_path):
    def objects(seed):
        optimizer = torch.optim.SGD((model := make_model(seed)).parameters())
        decay = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        return {"model": model, "optimizer": optimizer, "loader": shuffled(8), "decay": decay}

    samestep.save_checkpoint(path := tmp_path / "run", **(old := objects(0)), steps=1)
    new = objects(1)
    before = digest_of(new["model"])

    def load(*names, **options):
        return samestep.load_checkpoint(path, **{name: new[name] for name in names}, **options)

    with pytest.raises(ValueError, match=r"leaves out the saved \[.?decay.?\].*strict=False"):
        load("model", "optimizer", "loader")
    assert digest_of(new["model"]) == before
    with pytest.raises(TypeError, match="strict"):
        load("model", strict="no")
    load("loader"), load("optimizer", "decay"), load("loader", "model")
    assert load("model", "optimizer", "loader", strict=False) == {"steps": 1}
    assert digest_of(new["model"]) == digest_of(old["model"])


def numbers(size=12, shift=0):
    return TensorDataset(torch.arange(size) + shift)


def records(folder, label=0):
    return [{"path": f"{folder}/{i}.png", "label": i + label} for i in range(12)]


OTHER_DATA = {
    "tensors": (numbers(), numbers(shift=1)),
    "another sequence": (list(range(12)), list(range(12))[::-1]),
    "only strings": (list("abcdefghijkl"), list("ABCDEFGHIJKL")),
    "records": (records("/a"), records("/a", label=1)),
}


@row("other data of the same size, after a resume")
@pytest.mark.parametrize("kind", OTHER_DATA)
def test_a_state_refuses_other_data(kind):
    saved, other = OTHER_DATA[kind]
    next(iter(old := shuffled(saved)))
    with pytest.raises(ValueError, match=r"other data: 4 of 4 .*check=False"):
        (new := shuffled(other)).load_state_dict(old.state_dict())
    assert new.position == 0
    (new := shuffled(other, check=False)).load_state_dict(old.state_dict())
    assert new.position == 4


def mixture(sizes, shift=0, **options):
    data = ConcatDataset([numbers(sizes[0]), numbers(sizes[1], 100 + shift)])
    sampler = samestep.MixtureSampler(sizes, [1, 1], 16, **options)
    return samestep.prepare(DataLoader(data, 2, sampler=sampler), seed=0)


SAME_DATA = {
    "paths that moved": (lambda: shuffled(records("/a")), lambda: shuffled(records("/b"))),
    "augmented, with workers and another batch size": (
        lambda: shuffled(Noisy(12)),
        lambda: shuffled(Noisy(12), 3, workers=1, rng="batch"),
    ),
    "the state's seed": (lambda: shuffled(Noisy(12)), lambda: shuffled(Noisy(12), seed=None)),
    "grown sources": (lambda: mixture([5, 7]), lambda: mixture([8, 9], initial_sizes=[5, 7])),
}


@pytest.mark.parametrize("kind", SAME_DATA)
def test_a_state_takes_the_same_data(kind):
    old, new = (make() for make in SAME_DATA[kind])
    next(iter(old))
    assert "samples" in old.state_dict()
    new.load_state_dict(old.state_dict())
    assert new.position == old.position


def test_one_source_of_a_mixture_is_other_data():
    with pytest.raises(ValueError, match="other data: 2 of 4"):
        mixture([5, 7], shift=1).load_state_dict(mixture([5, 7]).state_dict())


def test_other_samples_only_warn_on_another_machine_and_not_from_the_other_language():
    state, other = shuffled(numbers()).state_dict(), shuffled(numbers(shift=1))
    language, machine, digests = state["samples"].split(" ", 2)
    with loud("The machine or the build has changed too"):
        other.load_state_dict({**state, "samples": f"{language} 00000000 {digests}"})
    other.load_state_dict({**state, "samples": f"c++ {machine} {digests}"})


def folder():
    return Path(os.environ["FOLDER"])


def sharded(seed):
    torch.manual_seed(seed)
    return fully_shard(nn.Linear(40, 40), mesh=mesh_of())


def check_sharded_state_keeps_its_bits():
    assert_state_keeps_its_bits(folder() / "master", partial(fully_shard, mesh=mesh_of()))


def check_files_that_are_links_into_a_store():
    samestep.save_checkpoint(path := folder() / "linked", model=(model := sharded(0)))
    if rank() == 0:
        (folder() / "store").mkdir()
        for number, file in enumerate([path, *folder().glob("linked.shards/*")]):
            file.symlink_to(file.rename(folder() / f"store/{number}"))
    torch.distributed.barrier()
    samestep.load_checkpoint(path, model=(other := sharded(1)))
    assert_same(whole(other.state_dict()), whole(model.state_dict()))


def check_a_file_that_only_some_ranks_have_is_not_missing():
    samestep.save_checkpoint(folder() / "only0", steps=1)
    with pytest.raises(OSError, match="which other ranks have") as caught:
        samestep.load_checkpoint(folder() / f"only{rank()}")
    assert not isinstance(caught.value, FileNotFoundError)
    with pytest.raises(FileNotFoundError):
        samestep.load_checkpoint(folder() / "nowhere")


def check_loads_that_race_with_saves():
    """A thread replaces the checkpoint as a save does: new shards, the file, no old shards."""
    # With few versions, two attempts could see the same by chance, which real saves never give.
    models, done = [sharded(seed) for seed in range(40)], threading.Event()
    for number, model in enumerate(models):
        samestep.save_checkpoint(folder() / f"version{number}", model=model, number=number)
    samestep.save_checkpoint(path := folder() / "racing", model=models[0], number=0)

    def replace_often():
        number = 0
        while rank() == 0 and not done.wait(0.002):
            old, number = list(folder().glob("racing.shards/*")), (number + 1) % len(models)
            for shard in folder().glob(f"version{number}.shards/*"):
                os.link(shard, folder() / "racing.shards" / shard.name)
            os.replace(shutil.copy(folder() / f"version{number}", folder() / "next"), path)
            for shard in old:
                shard.unlink()

    (thread := threading.Thread(target=replace_often)).start()
    try:
        target = sharded(99)
        for _ in range(200):
            number = samestep.load_checkpoint(path, model=target)["number"]
            assert target.weight.to_local().equal(models[number].weight.to_local())
    finally:
        done.set()
        thread.join()


CHECKS = [
    check_sharded_state_keeps_its_bits,
    check_files_that_are_links_into_a_store,
    check_a_file_that_only_some_ranks_have_is_not_missing,
    check_loads_that_race_with_saves,
]


@each_check({2: CHECKS}, backends=["gloo"])
def test_on_two_ranks(ranks, check, tmp_path):
    on_ranks(ranks, check, tmp_path)
