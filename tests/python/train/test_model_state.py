"""What a forward pass writes, and other ways for training to depend on ranks or a resume."""

import gc
import os
import warnings
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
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
    loud,
    make_model,
    on_ranks,
    rank,
    refused,
    shuffled,
    torch_threads,
)
from test_distributed import NoisyRows, own_group
from test_reducer import assert_equal, gradients
from test_training import one_step

row = pytest.mark.row


class Renormed(nn.Embedding):
    def __init__(self):
        super().__init__(40, 8, max_norm=1.0)

    def forward(self, x):
        return super().forward((x * 39).long())


class ActNorm(nn.Module):
    """Takes its scale from the first data that it sees, behind autograd's back."""

    def __init__(self, assigns=False):
        super().__init__()
        self.scale, self.ready, self.assigns = nn.Parameter(torch.ones(4)), False, assigns

    def forward(self, x):
        if not self.ready and self.assigns:
            self.scale.data = 1 / x.std(0)
        elif not self.ready:
            self.scale.data.copy_(1 / x.std(0))
        self.ready = True
        return x * self.scale


class Centred(nn.Linear):
    def __init__(self):
        super().__init__(4, 1)
        self.register_buffer("centre", None)

    def forward(self, x):
        if self.centre is None:
            self.centre = x.mean(0)
        return super().forward(x - self.centre)


class Growing(nn.Linear):
    adds_to = ("bank", "sizes")

    def __init__(self):
        super().__init__(4, 1)
        self.register_buffer("bank", torch.zeros(1, 4))
        self.register_buffer("sizes", torch.zeros(0))

    def forward(self, x):
        self.bank = torch.cat([self.bank, x[: 1 + int(x[0, 0] > 0.5)]])
        self.sizes.resize_(len(self.bank)).fill_(x[0, 1])
        if not hasattr(self, "late"):
            self.register_buffer("late", x[0].clone())
        return super().forward(x - self.bank.mean(0) * self.sizes.sum() + self.late)


class Cached(nn.Linear):
    """Keeps its cache's length in a plain attribute, as rotary embeddings do."""

    def __init__(self):
        super().__init__(4, 1)
        self.length = 0

    def forward(self, x):
        if (wanted := 1 + int(x[0, 0] * 50)) > self.length:
            self.length = wanted
            self.register_buffer("table", torch.arange(wanted) / 50, persistent=False)
        return super().forward(x) * self.table[wanted - 1]


class Parent(nn.Module):
    """Initializes its child, and remembers that in a plain tensor."""

    def __init__(self):
        super().__init__()
        self.child, self.done = nn.Linear(4, 2), torch.tensor(False)

    def forward(self, x):
        if not self.done:
            self.child.weight.data.copy_(x[:2])
            self.done = torch.tensor(True)
        return self.child(x)


class Shifting(nn.Linear):
    adds_to = ("now",)

    def __init__(self):
        super().__init__(4, 1)
        self.register_buffer("now", torch.ones(4))
        self.register_buffer("before", torch.zeros(4))

    def forward(self, x):
        self.before, self.now = self.now, self.now + x[0]
        return super().forward(x * self.now - self.before)


WRITERS = [Parent, Shifting, Renormed, ActNorm, partial(ActNorm, True), Centred, Growing, Cached]


def train(make, group=None, steps=4, path=None, loader=None):
    torch.manual_seed(0)
    model, loader = make(), loader or shuffled(Noisy(34), 2, group=group)
    objects = {
        "model": model,
        "loader": loader,
        "optimizer": torch.optim.SGD(model.parameters(), 0.01, 0.9),
    }
    reducer = samestep.GradientReducer(
        model, group, combine=dict.fromkeys(getattr(model, "adds_to", ()), "first")
    )
    if path and path.exists():
        samestep.load_checkpoint(path, **objects)
    for _ in range(steps):
        reducer.backward(
            next(iter(loader.steps(8))), lambda batch: model(batch[1].float()).sin().mean()
        )
        objects["optimizer"].step()
    if path:
        samestep.save_checkpoint(path, **objects)
    return model


@row("a forward pass that writes parameters")
@pytest.mark.parametrize("make", WRITERS)
def test_each_micro_batch_starts_afresh_and_the_first_is_kept(make):
    def fresh():
        torch.manual_seed(0)
        return make()

    model, step = fresh(), one_step(torch.rand(6, 4), 2)
    alone = [fresh() for _ in step]
    for twin, batch in zip(alone, step, strict=True):
        twin(batch).sin().mean().backward()
    samestep.GradientReducer(model).backward(step, lambda batch: model(batch).sin().mean())
    expected = [sum(column) / 3 for column in zip(*map(gradients, alone), strict=True)]
    torch.testing.assert_close(gradients(model), expected)
    assert_equal(model.state_dict(), alone[0].state_dict())
    assert_equal(dict(model.named_buffers()), dict(alone[0].named_buffers()))
    assert [getattr(model, n, 0) for n in ("ready", "length")] == [
        getattr(alone[0], n, 0) for n in ("ready", "length")
    ]


@row("buffers that start as `None`, appear or grow")
@pytest.mark.parametrize("make", [Centred, Growing, Cached])
def test_such_buffers_resume(make, tmp_path):
    train(make, steps=2, path=tmp_path / "run")
    assert_equal(train(make, steps=2, path=tmp_path / "run").state_dict(), train(make).state_dict())
    with pytest.raises(ValueError, match="no object named other"):
        samestep.load_checkpoint(tmp_path / "run", model=(model := make()), other=make())
    assert [b.shape for b in model.buffers()] == [b.shape for b in make().buffers()]


@pytest.mark.parametrize("make", WRITERS)
def test_a_step_that_fails_leaves_no_trace(make):
    model = make()
    before = digest_of(model), dict(vars(model)), len(list(model.buffers()))
    with pytest.raises(ZeroDivisionError):
        samestep.GradientReducer(model).backward(
            one_step(torch.rand(4, 4), 2), lambda x: [model(x), 1 / 0]
        )
    assert (digest_of(model), vars(model), len(list(model.buffers()))) == before


def test_an_initialization_in_a_later_step_is_undone_too():
    model, step = ActNorm(), one_step(torch.rand(6, 4), 2)
    reducer, starts = samestep.GradientReducer(model), []
    for model.ready in (True, True, False):
        reducer.backward(
            step, lambda x: (starts.append(model.scale.sum().item()), model(x).sum())[1]
        )
    assert starts == [4] * 9 and torch.equal(model.scale, 1 / step.batches[0].std(0))


@row("an initialization whose flag lies outside the model")
def test_a_flag_out_of_reach():
    model, done = nn.Linear(4, 4), []

    def loss(x):
        if not done:
            done.append(nn.init.eye_(model.weight))
        return model(x).sum()

    with refused("by none of the others"):
        samestep.GradientReducer(model).backward(one_step(torch.rand(6, 4), 2), loss)


def test_an_autocast_around_the_step_forgets_a_written_parameter():
    def gradient(outside):
        torch.manual_seed(0)
        table = nn.Embedding(6, 4, max_norm=1.0)
        loss = torch.autocast("cpu")(
            lambda i: nn.functional.linear(table(i), table.weight).float().sum()
        )
        with torch.autocast("cpu") if outside else nullcontext():
            samestep.GradientReducer(table).backward(one_step(range(6), 2), loss)
        return table.weight.grad

    assert_equal(gradient(True), gradient(False))


def test_a_saved_parameter_is_never_taken_for_a_new_buffer(tmp_path):
    (model := train(Centred)).gate = nn.Parameter(torch.ones(1))
    samestep.save_checkpoint(tmp_path / "run", model=model)
    with pytest.raises(ValueError, match="gate"):
        samestep.load_checkpoint(tmp_path / "run", model=Centred())


def test_a_number_that_describes_a_cache_out_of_reach_is_left_alone():
    model = nn.Linear(1, 1)
    model.calls = 0

    def loss(batch):
        model.calls, model.cache = model.calls + 1, [batch]
        return model.bias.sum()

    samestep.GradientReducer(model).backward(one_step(range(3)), loss)
    assert model.calls == 3


@row("a parameter that a compiled or custom op writes, or that a forward pass makes")
def test_writes_that_cannot_be_undone():
    model, seen = nn.Linear(1, 1), []
    reducer = samestep.GradientReducer(model)

    def writes_unseen(batch):
        seen.append(model.bias.item())
        model.bias.detach().numpy()[0] += 1
        torch.autograd.graph.increment_version(model.bias)
        return model.weight.sum()

    for _ in range(2):
        reducer.backward(one_step(range(2)), writes_unseen)
    assert seen[0] == seen[1] != seen[2] == seen[3]
    # Only a reducer's first step keeps a copy of all parameters.
    (reducer := samestep.GradientReducer(model)).backward(
        one_step(range(2)), lambda _: model.bias.sum()
    )
    with refused("bias was written.*cannot be undone"):
        reducer.backward(one_step(range(2)), writes_unseen)

    def replaces(batch):
        model.bias = nn.Parameter(torch.ones(1))
        return model.weight.sum()

    with refused(r"Linear\.bias a new parameter"):
        reducer.backward(one_step(range(2)), replaces)


def gan(group, updates_last=False):
    torch.manual_seed(0)
    maker, judge = (
        nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, n)) for n in (4, 1)
    )
    sides = [
        (samestep.GradientReducer(m, group), torch.optim.SGD(m.parameters(), 0.1))
        for m in (judge, maker)
    ]
    losses = [
        lambda b: (judge(maker(torch.randn(2, 4))) - judge(b[1].float())).sigmoid().mean(),
        lambda b: -judge(maker(torch.randn(2, 4))).sigmoid().mean(),
    ]
    for step in shuffled(Noisy(28), 2, group=group).steps(12):
        for draw, (reducer, optimizer) in enumerate(sides):
            reducer.backward(step, losses[draw], draw=draw)
            if not updates_last:
                optimizer.step()
        for _, optimizer in sides if updates_last else ():
            optimizer.step()
    return digest_of(maker), digest_of(judge)


def check_the_same_state():
    for make in WRITERS:
        many, one = train(make), train(make, own_group())
        assert_equal(
            (many.state_dict(), list(many.buffers())), (one.state_dict(), list(one.buffers()))
        )
    for updates_last in (False, True):
        assert gan(None, updates_last) == gan(own_group(), updates_last)


def check_a_reducer_on_one_rank_only():
    alone = own_group()
    model = make_model(rank())
    reducer, before = rank() == 0 and samestep.GradientReducer(model, alone), digest_of(model)
    assert digest_of(train(make_model)) == digest_of(train(make_model, alone))
    assert digest_of(model) == before, reducer


def check_a_dropped_reducer_that_only_one_rank_collects():
    def student_and_teacher(group):
        student, teacher = make_model(), make_model(1)
        # Only the collector can free a reducer that is part of a cycle, and it runs on one rank.
        cycle = [samestep.GradientReducer(teacher, group)]
        cycle.append(cycle)
        del cycle
        if rank() == 0:
            gc.collect()
        reducer = samestep.GradientReducer(student, group)
        for step in shuffled(Noisy(24), 2, group=group).steps(12):
            reducer.backward(step, lambda batch: loss_of(student, batch) + loss_of(teacher, batch))
        return digest_of(student), digest_of(teacher)

    gc.disable()
    assert student_and_teacher(None) == student_and_teacher(own_group())


def outsider(step_it=True, call=lambda f, x: f(x), also=lambda scale: []):
    model, scale = nn.Linear(4, 1), nn.Parameter(torch.ones(()))
    reducer = samestep.GradientReducer([model, *also(scale)])
    optimizer = torch.optim.SGD([*model.parameters(), *[scale] * step_it], 0.1)
    for step in shuffled(Noisy(24), 2).steps(8):
        optimizer.zero_grad()
        reducer.backward(
            step, lambda b: call(lambda y: y * scale, model(b[1].float().requires_grad_())).mean()
        )
        optimizer.step()


def check_outsiders():
    for call in (lambda f, x: f(x), partial(checkpoint, use_reentrant=True)):
        with refused(r"float32\[\].*belongs to no reducer"):
            outsider(call=call)
    outsider(step_it=False)
    outsider(also=lambda scale: [scale])
    # A tensor whose gradient comes from elsewhere is the same on all ranks.
    model, own = nn.Linear(4, 1), nn.Parameter(torch.ones(()))
    reducer, optimizer = samestep.GradientReducer(model), torch.optim.SGD([own], 0.1)
    for step in shuffled(Noisy(24), 2).steps(8):
        loss = reducer.backward(step, lambda b: (model(b[1].float()) * own).mean())
        optimizer.zero_grad()
        (own * loss).backward()
        optimizer.step()


def check_lanes_that_end():
    def counted(group):
        loader = samestep.prepare(
            DataLoader(NoisyRows(2, 2, 10, 12), 2), lanes=4, seed=1, group=group, device="cpu"
        )
        return train(make_model, group, steps=6, loader=loader)

    model = counted(None)
    assert model[1].num_batches_tracked == 6 and digest_of(model) == digest_of(counted(own_group()))


def check_all_ranks_hear_of_gaps():
    model = nn.Linear(1, 1)
    plain = DataLoader(
        [None, *[1.0] * 11], 2, collate_fn=lambda rows: kept(rows).sum()[None, None].expand(5, 1)
    )
    loader = samestep.prepare(plain, device="cpu")
    with refused("None"):
        samestep.GradientReducer(model).backward(
            next(iter(loader.steps(12))), lambda x: model(x).mean()
        )


def check_a_save_after_a_failure_on_one_rank():
    model, loader, path = make_model(), shuffled(Noisy(40)), Path(os.environ["FOLDER"]) / "run"
    reducer = samestep.GradientReducer(model)
    with pytest.raises((ZeroDivisionError, RuntimeError)):
        for step in loader.steps(12):
            reducer.backward(
                step, lambda b, at=step.position: loss_of(model, b) * (1 / (at + rank() - 13))
            )
    samestep.save_checkpoint(path, loader=loader)
    samestep.load_checkpoint(path, loader=loader)
    assert set(gathered(loader.position)) == {12}
    (step := next(iter(loader.steps(12)))).batches[: rank() == 1] = []
    with pytest.raises((ValueError, RuntimeError), match="give it the weight 0"):
        reducer.backward(step, partial(loss_of, model))


CHECKS = [
    check_the_same_state,
    check_a_reducer_on_one_rank_only,
    check_a_dropped_reducer_that_only_one_rank_collects,
    check_outsiders,
    check_all_ranks_hear_of_gaps,
    check_a_save_after_a_failure_on_one_rank,
]


@row("several models, each with a reducer")
@row("a trained tensor that belongs to no reducer")
@row("buffers once lane 0 has ended")
@each_check({3: CHECKS, 2: [*CHECKS, check_lanes_that_end]})
def test_on_ranks(ranks, check, tmp_path):
    on_ranks(ranks, check, tmp_path)


def kept(rows):
    return torch.tensor([[row] for row in rows if row is not None])


class Holes(Rows):
    def shard(self, num_shards, index):
        return Holes(files=self.files[index::num_shards])

    def __iter__(self):
        return (None if row == 5 else 1.0 for row in super().__iter__())


@row("samples that are `None`, which `collate_fn` drops")
@pytest.mark.parametrize(
    ("dataset", "workers", "options"),
    [
        ([1.0] * 5 + [None] + [1.0] * 10, 0, {}),
        ([1.0] * 5 + [None] + [1.0] * 10, 1, {"dispatch_batches": True}),
        (Holes(16), 0, {}),
        (Holes(8, 8), 0, {"lanes": 2}),
    ],
)
def test_dropped_samples(dataset, workers, options):
    model = nn.Linear(1, 1)
    loader = samestep.prepare(
        DataLoader(dataset, 2, num_workers=workers, collate_fn=kept), device="cpu", **options
    )
    reducer = samestep.GradientReducer(model)
    for step in loader.steps(4):
        # The loss is the number of rows, so that its mean shows their weights.
        counts = [len(batch) for batch in step]
        loss = reducer.backward(step, lambda x: model(x).mean() * 0 + len(x))
        assert loss.item() == pytest.approx(sum(n * n for n in counts) / sum(counts))


@row("`(loss, accuracy)` in place of `(loss, weight)`")
def test_accuracies_as_weights():
    model, step = nn.Linear(1, 1), one_step(range(3))
    reducer = samestep.GradientReducer(model)
    for weights in ([0.5] * 3, [0, 1, 1], [0.5, 2.5, 1], [3, 4, 5]):
        reducer.backward(step, lambda i, weights=weights: (model.bias.sum(), weights[i]))
    reducer.backward(step, lambda i: {"loss": model.bias.sum(), "weight": 0.25 * (i + 1)})

    def accuracies(i):
        return (model.bias * i).sum(), torch.tensor([0.25, 1, 0.75])[i]

    with refused("accuracies"):
        reducer.backward(step, accuracies)
    samestep.GradientReducer(model, check=False).backward(step, accuracies)
    assert model.bias.grad == (1 + 2 * 0.75) / 2


LOADERS = {
    "indexed": lambda: shuffled(12, 2),
    "stream": lambda: samestep.prepare(DataLoader(Rows(12), 2), seed=0, device="cpu"),
    "lanes": lambda: samestep.prepare(DataLoader(Rows(6, 6), 2), seed=0, device="cpu", lanes=2),
}


@row("a save after a step that raised")
@pytest.mark.parametrize("kind", LOADERS)
@pytest.mark.parametrize("failing", [0, 1, 2])
def test_a_state_repeats_the_step_that_failed(kind, failing):
    model, loader = nn.Linear(1, 1), LOADERS[kind]()
    reducer, whole = (
        samestep.GradientReducer(model),
        [flat(step) for step in LOADERS[kind]().steps(4)],
    )

    def rest(state):
        (resumed := LOADERS[kind]()).load_state_dict(state)
        return [flat(step) for step in resumed.steps(4)] if resumed.epoch == 0 else []

    seen = []
    for number, step in enumerate(loader.steps(4)):
        seen.append(flat(step))
        if number == failing:
            with pytest.raises(ZeroDivisionError):
                reducer.backward(step, lambda _: 1 / 0)
            assert rest(loader.state_dict()) == whole[number:]
        else:
            reducer.backward(step, lambda _: model.bias.sum())
            assert rest(loader.state_dict()) == whole[number + 1 :]
    # Going on with the loop skips the step on purpose.
    assert (seen, rest(loader.state_dict())) == (whole, [])


def test_a_step_that_is_tried_again_or_is_half_done():
    model, loader = nn.Linear(1, 1), shuffled(12, 2)
    reducer, step = samestep.GradientReducer(model), next(iter(loader.steps(4)))
    with pytest.raises(KeyboardInterrupt):
        reducer.backward(step, lambda _: (_ for _ in ()).throw(KeyboardInterrupt))
    assert loader.state_dict()["position"] == 0
    reducer.backward(step, lambda _: model.bias.sum())
    assert loader.state_dict()["position"] == 4
    with pytest.raises(ZeroDivisionError):
        reducer.backward(step, lambda _: 1 / 0)
    with loud("repeats the whole step"):
        assert loader.state_dict()["position"] == 0


class Fusable(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(16, 16), nn.BatchNorm1d(16)

    def forward(self, x):
        y = self.norm(self.linear(x))
        return (torch.tanh(y) * torch.sigmoid(y) / (y * y + 1.3) + torch.erf(y)).sum()


@row("TorchScript's graph optimizer")
def test_a_scripted_model_gives_the_same_bits_on_every_call():
    def scripted():
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.manual_seed(0)
            return torch.jit._script.script(Fusable())

    def plain_call(model):
        model.zero_grad()
        model(x).backward()
        return model.linear.weight.grad.numpy().tobytes()

    def reduced_call(model):
        samestep.GradientReducer(model).backward(one_step(x, 8), model)
        return model.linear.weight.grad.numpy().tobytes()

    x, model = torch.randn(8, 16), scripted()
    with torch_threads(1):
        optimized = [plain_call(model) for _ in range(4)]
    assert optimized[0] != optimized[-1]
    assert len({reduced_call(model) for _ in range(4)}) == 1
    with samestep.deterministic(portable=False):
        assert {reduced_call(model) for _ in range(4)} == {optimized[0]}
        assert model.norm.num_batches_tracked == 12
        model = scripted()
        assert {plain_call(model) for _ in range(4)} == {optimized[0]}
    assert torch._C._get_graph_executor_optimize()
