"""Launches, waits, memory and the bytes between machines. They are counted, and never timed."""

import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

import samestep
from accelerator import kind, launches, memory_left, on_devices, own_device, waits
from support import each_check, gathered, on_ranks, rank, shuffled, world
from test_reducer import assert_equal


class LanguageModel(nn.Module):
    """It has 51 parameters."""

    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True)
        self.embed, self.head = nn.Embedding(11, 16), nn.Linear(16, 11)
        self.layers = nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)

    def forward(self, tokens):
        logits = self.head(self.layers(self.embed(tokens)))
        return nn.functional.cross_entropy(logits.flatten(0, 1).float(), tokens.flatten())


class Convolutions(nn.Sequential):
    """It has buffers, which each micro-batch must start from anew."""

    def __init__(self):
        block = [[nn.Conv1d(5, 5, 1), nn.BatchNorm1d(5), nn.ReLU()] for _ in range(20)]
        super().__init__(nn.Embedding(11, 4), *(layer for layers in block for layer in layers))

    def forward(self, tokens):
        return super().forward(tokens).float().square().mean()


def tokens():
    return torch.randint(11, (400, 5), generator=torch.Generator().manual_seed(0))


def costs_of_the_last(steps, step):
    for _ in range(5):
        step(next(steps))
    with launches() as launched, waits() as waited:
        step(next(steps))
    return launched, waited


def costs(make, dtype, group=None, micro_batches=8):
    """Those of a plain loop that accumulates, and those of a reducer with token weights."""
    model = make().to(own_device(), dtype)
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
    loader = samestep.prepare(DataLoader(tokens(), 2), group=group)
    steps = iter(loader.steps(2 * micro_batches * world()))

    def plain(step):
        optimizer.zero_grad()
        for batch in step.batches[:]:
            (model(batch) * (batch > 0).sum()).backward()
        optimizer.step()

    def ours(step):
        reducer.backward(step, lambda batch: (model(batch), (batch > 0).sum()))
        optimizer.step()

    theirs = costs_of_the_last(steps, plain)
    optimizer.state.clear()
    reducer = samestep.GradientReducer(model, group)
    return theirs, costs_of_the_last(steps, ours)


def check_a_step_launches_little_more_than_a_plain_loop_and_waits_once():
    own_device()
    # Frameworks start a group without a backend for the CPU.
    group = dist.new_group(backend=dist.Backend.default_device_backend_map[kind()])
    cases = (
        (LanguageModel, torch.float32),
        (LanguageModel, torch.bfloat16),
        (Convolutions, torch.float32),
    )
    for make, dtype in cases:
        (plain, _), (launched, waited) = costs(make, dtype, group, 8 // world())
        assert launched.total() <= 1.10 * plain.total(), (plain.total(), launched - plain)
        assert waited.total() == 1, waited


def check_clipping_takes_at_most_60_launches_and_never_waits():
    for dtype in torch.float32, torch.bfloat16:
        model = LanguageModel().to(device := own_device(), dtype)
        model(tokens()[:2].to(device)).backward()
        samestep.clip_grad_norm_(model.parameters(), 1)
        with launches() as launched, waits() as waited:
            samestep.clip_grad_norm_(model.parameters(), 1)
        assert len(list(model.parameters())) == 51
        assert launched.total() <= 60 and not waited, (launched, waited)


def check_a_guard_fills_no_empty_tensor():
    device = own_device()
    with samestep.deterministic(), launches() as launched:
        torch.empty(4, device=device)
    assert not launched


def check_a_traced_step_waits_for_the_gradients_and_for_the_weights():
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(50))).to(device := own_device())
    optimizer, ones = torch.optim.SGD(model.parameters()), torch.ones(4, device=device)
    with samestep.trace(os.environ["FOLDER"]):
        for _ in range(2):
            with waits() as waited:
                model(ones).sum().backward()
                optimizer.step()
    assert waited.total() == 2, waited


def layer_size():
    return 2**19 if kind() == "sim" else 2**25


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(layer_size()))

    def forward(self, x):
        return x + 1 + (self.weight * x.sin()).sum()


class Wide(nn.Sequential):
    """Its gradients take 64 MiB, or 4 GiB on a real GPU, and it has next to no activations."""

    def __init__(self):
        super().__init__(*(Layer() for _ in range(32)))

    def forward(self, batch):
        return super().forward(batch[0].float())


def peak_and_means(slots, room, shard):
    model = Wide().to(device := own_device())
    for part in (*model, model) if shard else ():
        fully_shard(part, mesh=init_device_mesh(kind(), (world(),)))
    step = next(iter(shuffled(slots, 1, device=device).steps(slots, interleaved=shard)))
    reducer, copy = samestep.GradientReducer(model), 128 * layer_size() // (world() if shard else 1)
    with memory_left(device, int(room * copy)):
        torch.accelerator.reset_peak_memory_stats()
        before = torch.accelerator.memory_allocated()
        reducer.backward(step, model)
        peak = torch.accelerator.max_memory_allocated() - before
    ends = (getattr(p.grad, "to_local", p.grad.detach)()[[0, -1]] for p in model.parameters())
    return peak / copy, torch.cat(list(ends)).cpu()


def check_a_device_that_is_short_of_memory_holds_two_copies(shard=False):
    # On one rank 16 micro-batches need 4 nodes. The second of two ranks has the slots 11 to 21.
    slots = 16 if world() == 1 else 22
    short, found = peak_and_means(slots, 2.75, shard)
    roomy, expected = peak_and_means(slots, 100, shard)
    # The rest is a few buckets.
    assert short < 2.75 and roomy > 3
    assert_equal(found, expected)


def check_a_sharded_model_holds_two_copies_too():
    check_a_device_that_is_short_of_memory_holds_two_copies(shard=True)


EVERYWHERE = [
    check_a_step_launches_little_more_than_a_plain_loop_and_waits_once,
    check_a_device_that_is_short_of_memory_holds_two_copies,
]
ALONE = [
    check_clipping_takes_at_most_60_launches_and_never_waits,
    check_a_guard_fills_no_empty_tensor,
    check_a_traced_step_waits_for_the_gradients_and_for_the_weights,
]


@on_devices({1: [*EVERYWHERE, *ALONE], 2: EVERYWHERE})
def test_costs(ranks, check, tmp_path):
    on_ranks(ranks, check, tmp_path)


@pytest.mark.slow
@on_devices({1: [check_a_sharded_model_holds_two_copies_too]})
def test_the_memory_of_a_sharded_model(ranks, check):
    on_ranks(ranks, check)


def mean_on_machines(together, slots, group=None):
    os.environ["GROUP_RANK"] = str(rank() // together)
    weights = [nn.Parameter(torch.zeros(size)) for size in (2**20 + 3, 5, 2**19)]
    reducer = samestep.GradientReducer(weights, group)

    def loss(batch):
        source = torch.Generator().manual_seed(int(batch))
        return sum((w * torch.randn(len(w), generator=source)).sum() for w in weights)

    reducer.backward(next(iter(shuffled(slots, 1, group=group).steps(slots))), loss)
    return [w.grad for w in weights]


def check_no_more_bytes_cross_between_machines_than_in_a_ring():
    shuffled(1)
    together, alone = world() // 2, dist.new_subgroups(1)[0]
    for slots in world(), 2 * world():
        expected = mean_on_machines(1, slots, alone)
        torch.ops.strict_nccl.take_bytes_sent()
        assert_equal(mean_on_machines(together, slots), expected)
        sent = torch.ops.strict_nccl.take_bytes_sent()
        own = sum(n for to, n in enumerate(sent) if to // together != rank() // together)
        # A ring crosses between the machines twice, and each of its links carries this much.
        link = 2 * (world() - 1) / world() * sum(mean.nbytes for mean in expected)
        assert 0 < sum(gathered(own)) <= 1.25 * 2 * link


def check_machines_change_no_bit():
    shuffled(1)
    alone = dist.new_subgroups(1)[0]
    # With 4, one machine has 4 ranks and the other 2. With 1 or 2 slots, a machine has none.
    for together, slots in (2, 13), (3, 7), (4, 11), (3, 1), (2, 2):
        assert_equal(mean_on_machines(together, slots), mean_on_machines(1, slots, alone))


@pytest.mark.parametrize("ranks", [4, 8])
def test_the_bytes_between_two_machines(ranks, monkeypatch):
    monkeypatch.setenv("SAMESTEP_TEST_STRICT", "1")
    on_ranks(ranks, check_no_more_bytes_cross_between_machines_than_in_a_ring)


@each_check({6: [check_machines_change_no_bit]})
def test_on_several_machines(ranks, check):
    on_ranks(ranks, check)
