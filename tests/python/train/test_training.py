"""The reducer and checkpoints on one process."""

import collections
import copy
import errno
import pickle
import random
import resource
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import reference
import samestep
from support import Noisy, digest_of, loss_of, make_model, shuffled
from test_prepare import generator_states


def one_step(samples, batch_size=1, **settings):
    loader = samestep.prepare(DataLoader(samples, batch_size, **settings), seed=0, device="cpu")
    return next(iter(loader.steps(micro_batches=len(loader))))


def token_model_and_loss():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 9))
    model[1].weight = model[0].weight
    return model, lambda tokens: (nn.functional.cross_entropy(model(tokens), tokens), len(tokens))


SEQUENCES = [torch.arange(11) % 9, torch.arange(101) % 7]


def test_weights_make_micro_batches_equal_one_batch():
    model, loss = token_model_and_loss()
    whole = loss(torch.cat(SEQUENCES))[0]
    (expected,) = torch.autograd.grad(whole, model[0].weight)
    for batch_size in (1, 2):
        mean = samestep.GradientReducer(model).backward(
            one_step(SEQUENCES, batch_size, collate_fn=torch.cat), loss
        )
        torch.testing.assert_close((mean, model[0].weight.grad), (whole, expected))


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
        self.table = nn.Embedding(9, 2, sparse=True)
        self.half_, self.wide = (
            nn.Parameter(torch.ones(3, dtype=torch.bfloat16)),
            nn.Parameter(torch.ones((), dtype=torch.float64)),
        )
        self.complex = nn.Parameter(torch.randn(2, dtype=torch.complex64))
        self.frozen, self.unused = nn.Parameter(torch.ones(1), False), nn.Parameter(torch.ones(1))
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("constant", torch.ones(1).expand(4))

    def forward(self, index):
        self.calls = self.calls + 1 + index[0]
        x = torch.linspace(-1, 3, 18).view(1, 2, 3, 3) * (index + 0.3)
        rare = (self.half_ * index).sum() if index % 2 else 0
        return (
            self.conv(x).square().sum()
            + self.table(index).sum()
            + rare
            + (self.complex * index).abs().sum() * self.frozen[0]
            + self.wide * index[0] / 7
        )


def test_every_kind_of_parameter_follows_the_tree():
    model, weights = Odd(), [3, 0, 1, 7, 0.1, 2, 5]
    named = {name: p for name, p in model.named_parameters() if name not in ("frozen", "unused")}
    leaves = collections.defaultdict(list)
    for index, weight in enumerate(weights):
        with samestep.deterministic():
            gradients = torch.autograd.grad(
                model(torch.tensor([index])), list(named.values()), allow_unused=True
            )
        for name, gradient in zip(named, gradients, strict=True):
            wide = (
                None
                if gradient is None or not weight
                else gradient.to_dense().to(torch.promote_types(gradient.dtype, torch.float32))
            )
            leaves[name].append(
                None
                if wide is None
                else (torch.view_as_real(wide) if wide.is_complex() else wide) * weight
            )
    model.calls.zero_()
    model.unused.grad = torch.ones(1)
    step = one_step(range(7))
    samestep.GradientReducer(model).backward(
        step, lambda i: (model(i) * (1 if weights[i] else torch.nan), weights[i])
    )
    for name, parameter in named.items():
        found = parameter.grad.to_dense()
        found = torch.view_as_real(found) if found.is_complex() else found
        assert torch.equal(
            found, (reference.tree(leaves[name]) / reference.tree(weights)).to(found.dtype)
        ), name
    assert (model.frozen.grad, model.unused.grad, model.calls) == (None, None, 1)
    assert model.table.weight.grad.is_sparse
    assert model.conv.weight.grad.stride() == model.conv.weight.stride()


def test_micro_batches_are_keyed_and_the_callers_generators_stay():
    model, draws = nn.Linear(1, 1), []

    def loss(batch):
        draws.append((torch.rand(()).item(), np.random.rand(), random.random()))
        return model(batch.float()).sum()

    reducer, before = samestep.GradientReducer(model), generator_states()
    reducer.backward(one_step(range(3)), loss)
    kept = model.weight.grad
    assert generator_states() == before
    samestep.set_seed(9)
    assert reducer.backward(one_step(range(5)), lambda batch: (loss(batch), 0)) == 0
    assert draws[:3] == draws[3:6]
    assert len(set(draws)) == 5
    assert model.weight.grad is None
    reducer.backward(one_step(range(5)), loss)
    assert (kept.item(), model.weight.grad.item()) == (1, 2)


def test_autocast_clipping_and_compile():
    def train(wrap, outside):
        model = make_model().eval()
        wrapped, optimizer = wrap(model), torch.optim.SGD(model.parameters(), 0.1)
        reducer = samestep.GradientReducer(wrapped)
        for step in shuffled(Noisy(24)).steps(12):
            with torch.autocast("cpu", enabled=outside):
                reducer.backward(step, torch.autocast("cpu")(lambda batch: loss_of(wrapped, batch)))
            assert nn.utils.clip_grad_norm_(model.parameters(), 0.01) > 0.01
            optimizer.step()
        return nn.utils.parameters_to_vector(model.parameters())

    eager = train(lambda model: model, False)
    assert not torch.equal(eager, nn.utils.parameters_to_vector(make_model().parameters()))
    torch.testing.assert_close(train(lambda model: model, True), eager, atol=1e-5, rtol=0)
    torch.testing.assert_close(
        train(lambda model: torch.compile(model, backend="aot_eager"), False),
        eager,
        atol=1e-5,
        rtol=0,
    )


def test_the_reducer_refuses():
    with pytest.raises(ValueError, match="SyncBatchNorm"):
        samestep.GradientReducer(nn.SyncBatchNorm.convert_sync_batchnorm(make_model()))
    model = make_model()
    reducer, step, before = samestep.GradientReducer(model), one_step(Noisy(8), 4), digest_of(model)
    for function, kind, words in [
        (lambda batch: model(batch[1].float()), ValueError, r"float32\[4,3\]"),
        (lambda batch: loss_of(model, batch).item(), TypeError, "loss tensor"),
        (lambda batch: (loss_of(model, batch), -1), ValueError, "got -1"),
        (lambda batch: (loss_of(model, batch), float("nan")), ValueError, "got nan"),
    ]:
        with pytest.raises(kind, match=words):
            reducer.backward(step, function)
    with pytest.raises(ValueError, match="rank 1 of 2"):
        reducer.backward(next(iter(shuffled(8, num_processes=2, process_index=1).steps(8))), print)
    with pytest.raises(TypeError, match=r"loader\.steps"):
        reducer.backward([1], print)
    assert digest_of(model) == before


class Run:
    def __init__(self, seed=0, size=24, batch_size=4):
        self.model, self.loader = make_model(seed), shuffled(Noisy(size), batch_size)
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self.scheduler = torch.optim.lr_scheduler.MultiStepLR(self.optimizer, [2, 3])

    def train(self, steps, global_batch=8):
        reducer = samestep.GradientReducer(self.model)
        for _ in range(steps):
            reducer.backward(
                next(iter(self.loader.steps(global_batch))),
                lambda batch: loss_of(self.model, batch),
            )
            self.optimizer.step()
            self.scheduler.step()
        return self


def test_a_resumed_run_ends_with_the_same_weights(tmp_path):
    path = tmp_path / "naïve dir" / "file"
    first, second = Run().train(1), Run(seed=1)
    samestep.save_checkpoint(path, **{**vars(first), "model": torch.compile(first.model)}, step=1)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        warnings.filterwarnings("ignore", "Detected call of|Seems like")
        assert samestep.load_checkpoint(str(path), **vars(second)) == {"step": 1}
        assert digest_of(second.train(4).model) == digest_of(first.train(4).model)
    with pytest.warns(UserWarning, match="batch_size is 4, and this run's is 2"):
        samestep.load_checkpoint(path, **vars(third := Run(batch_size=2)))
    with pytest.warns(UserWarning, match="global batch is 8, and this run's is 6"):
        third.train(1, 6)
    with (
        samestep.deterministic(portable=False),
        pytest.warns(UserWarning, match="choice of CPU kernels"),
    ):
        samestep.load_checkpoint(path)


def test_plain_values_come_back_whole(tmp_path):
    values = {
        "path": Path("a b"),
        "scalars": [
            None,
            True,
            -(2**80),
            0.1,
            float("inf"),
            1j,
            "é\ud800",
            b"\xff",
            torch.half,
            torch.device("cpu"),
        ],
        "containers": {
            (1, 2): {3},
            1: collections.deque([1], 2),
            "1": collections.defaultdict(list, a=[torch.Size([1])]),
        },
        "generators": (random.getstate(), np.float32(2), np.str_("")),
    }
    arrays = {
        "a": np.arange(6).reshape(2, 3).T,
        "e": np.zeros((0, 2)),
        "t": torch.randn(2, 3, 4).permute(2, 0, 1),
        "s": torch.eye(2).to_sparse(),
        "same": {1: torch.ones(1), "1": torch.zeros(1)},
    }
    samestep.save_checkpoint(tmp_path / "file", **values, **arrays)
    loaded = samestep.load_checkpoint(tmp_path / "file")
    assert repr({name: loaded.pop(name) for name in values}) == repr(values)
    assert repr({name: loaded[name] for name in arrays}) == repr(arrays)
    assert loaded["t"].stride() == arrays["t"].stride()


class Trap:
    def __reduce__(self):
        return pytest.fail, ("the file's code ran",)


def test_what_does_not_fit_changes_nothing(tmp_path):
    path, target = tmp_path / "file", Run(seed=1, size=25).train(1)
    samestep.save_checkpoint(path, **vars(Run().train(2)))
    whole = path.read_bytes()
    before = copy.deepcopy({name: item.state_dict() for name, item in vars(target).items()})
    wider = nn.Sequential(*make_model()[:4], nn.Linear(9, 4))
    for objects, kind, words in [
        (vars(target), ValueError, "size is 24"),
        (
            {"scheduler": target.scheduler, "model": wider},
            ValueError,
            r"4\.weight is of shape \(3, 9\)",
        ),
        (
            {"model": target.model, "optimizer": torch.optim.SGD(target.model.parameters())},
            ValueError,
            "another kind",
        ),
        ({"optimizer": torch.optim.AdamW(wider.parameters())}, ValueError, "shape"),
        ({"model": target.model, "ema": wider}, ValueError, "no object named ema"),
        ({"step": 3}, TypeError, "returned"),
    ]:
        with pytest.raises(kind, match=words):
            samestep.load_checkpoint(path, **objects)
    for contents, words in [
        (whole[:-9], "cut off"),
        (whole[:999] + b"?" + whole[1000:], "damaged"),
        (b"", "cut off"),
        (pickle.dumps(Trap()), "no samestep"),
        (whole[:8] + b"\3" + whole[9:], "version 3"),
    ]:
        (tmp_path / "bad").write_bytes(contents)
        with pytest.raises(ValueError, match=words):
            samestep.load_checkpoint(tmp_path / "bad", model=target.model)
    with pytest.raises(FileNotFoundError, match="none"):
        samestep.load_checkpoint(tmp_path / "none")
    with pytest.raises(TypeError, match="extra/0 is a Trap"):
        samestep.save_checkpoint(path, extra=[Trap()])
    assert repr({name: item.state_dict() for name, item in vars(target).items()}) == repr(before)
    assert path.read_bytes() == whole


def test_a_full_disk_leaves_the_last_checkpoint_whole(tmp_path):
    samestep.save_checkpoint(tmp_path / "file", step=1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**22, limits[1]))
    try:
        with pytest.raises(OSError, match="unchanged") as error:
            samestep.save_checkpoint(tmp_path / "file", step=torch.ones(2**21))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert error.value.errno == errno.EFBIG
    assert samestep.load_checkpoint(tmp_path / "file") == {"step": 1}
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


@pytest.mark.parametrize("micro_batches", [1, 2, 3, 7, 8])
def test_a_gradient_of_negative_zero_keeps_its_sign(micro_batches):
    model = nn.Linear(1, 1)
    step = next(iter(shuffled(7, 1).steps(micro_batches)))
    samestep.GradientReducer(model).backward(step, lambda _: (model.weight * -0.0).sum())
    assert model.weight.grad.signbit().item()


def test_the_weights_are_added_along_the_tree():
    model, weights = nn.Linear(1, 1).double(), [2**53, 1, 1, 1]
    step = next(iter(samestep.prepare(DataLoader(range(4))).steps(4)))
    samestep.GradientReducer(model).backward(
        step, lambda i: (model.weight.sum() * (i.item() == 0), weights[i.item()])
    )
    # Added from left to right, each of the ones would be rounded away.
    assert model.weight.grad.item() == 2**53 / (2**53 + 2)


def test_a_model_may_change_its_shapes_and_dtype_between_steps():
    model = nn.Linear(2, 1, bias=False)
    reducer = samestep.GradientReducer(model)
    for width, dtype in [(2, torch.float32), (5, torch.float32), (5, torch.float64)]:
        model.weight.grad, model.weight.data = None, torch.zeros(1, width, dtype=dtype)
        step = next(iter(shuffled(4, 2).steps(4)))
        reducer.backward(step, lambda _: model.weight.sum() * 0.1)
        assert torch.equal(model.weight.grad, torch.full((1, width), 0.1, dtype=dtype))


def test_a_layer_is_told_the_version_that_saved_it(tmp_path):
    versions = []
    saved, loaded = nn.Linear(1, 1), nn.Linear(1, 1)
    saved._version = 7
    loaded.register_load_state_dict_pre_hook(lambda *given: versions.append(given[3]["version"]))
    samestep.save_checkpoint(tmp_path / "run", model=saved)
    samestep.load_checkpoint(tmp_path / "run", model=loaded)
    assert set(versions) == {7}


def test_a_longer_file_from_a_killed_save_leaves_nothing_behind(tmp_path):
    (tmp_path / "run.partial").write_bytes(b"x" * 100_000)
    samestep.save_checkpoint(tmp_path / "run", steps=3)
    assert samestep.load_checkpoint(tmp_path / "run") == {"steps": 3}


def test_a_saved_tensor_that_the_model_lacks_changes_nothing(tmp_path):
    samestep.save_checkpoint(tmp_path / "run", model=nn.Linear(2, 1))
    before = (model := nn.Linear(2, 1, bias=False)).weight.clone()
    with pytest.raises(ValueError, match="bias"):
        samestep.load_checkpoint(tmp_path / "run", model=model)
    assert torch.equal(model.weight, before)
