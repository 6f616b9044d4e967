"""A small model with all that makes sharding hard, and ways to train it sharded and whole."""

from functools import cache, partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import parallel as tp
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import samestep
from support import Rows, world

WORDS, WIDTH = 11, 6


@cache
def mesh_of(*shape, names=None):
    samestep.prepare(device="cpu")
    return init_device_mesh("cpu", shape or (world(),), mesh_dim_names=names)


@cache
def alone():
    """A process group of this rank only."""
    mesh_of()
    return dist.new_subgroups(1)[0]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.drop = nn.LayerNorm(WIDTH), nn.Dropout(0.2)
        self.up, self.down = nn.Linear(WIDTH, 10), nn.Linear(10, WIDTH)

    def forward(self, x):
        return x + self.drop(self.down(self.up(self.norm(x)).tanh()))


class Net(nn.Module):
    """It has tied, frozen and unused parameters, one of a single row, and running statistics."""

    def __init__(self, recompute=None, branches=False):
        super().__init__()
        self.embed, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.head.weight = self.embed.weight
        self.blocks = nn.ModuleList(Block() for _ in range(3))
        self.gate, self.unused = nn.Linear(WIDTH, 1), nn.Linear(2, 2)
        self.statistics = nn.BatchNorm1d(4)
        self.blocks[1].up.weight.requires_grad_(False)
        self.recompute, self.branches = recompute, branches

    def forward(self, tokens):
        x, blocks = self.statistics(self.embed(tokens)), list(self.blocks)
        if self.branches:
            # Micro-batches differ in which blocks they run, in what sequence, and how often.
            blocks = [blocks[i] for i in torch.randint(3, (int(tokens[0, 0]) % 4,))]
        for block in blocks:
            plain = self.recompute is None
            x = block(x) if plain else checkpoint(block, x, use_reentrant=self.recompute)
        return self.head(x * self.gate(x).sigmoid()) + 0


def net(seed=0, **options):
    torch.manual_seed(seed)
    return Net(**options)


def shard(model, mesh=None, nested=True, **options):
    for part in (*(model.blocks if nested else ()), model):
        fully_shard(part, mesh=mesh_of() if mesh is None else mesh, **options)
    return model


def parallel(mesh):
    model = net()
    plan = {"up": tp.ColwiseParallel(), "down": tp.RowwiseParallel()}
    for block in model.blocks:
        tp.parallelize_module(block, mesh, plan)
    return model


def tokens(size=33):
    return torch.randint(WORDS, (size, 5), generator=torch.Generator().manual_seed(1))


def loader_of(group=None, data=None, **options):
    data = tokens() if data is None else data
    plain = DataLoader(data, 2, shuffle=torch.is_tensor(data))
    return samestep.prepare(plain, **{"seed": 3, "device": "cpu", "group": group, **options})


class Text(Rows):
    def shard(self, num_shards, index):
        return Text(files=self.files[index::num_shards])

    def __iter__(self):
        return (tokens(99)[row] for row in super().__iter__())


def lanes_of(group=None):
    """Twelve lanes, which end one after another."""
    return loader_of(group, Text(9, 3, 12, 7, 1, 8, 5, 6, 4, 10, 2, 11), lanes=12)


def loss_of(model, batch):
    logits = model(batch[:, :-1]).float()
    return nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())


def weighted(model, batch):
    """A third of the micro-batches have the weight 0, and so no backward pass."""
    return loss_of(model, batch), int(batch.sum()) % 3


def whole(state):
    """A copy of a state in which each DTensor is a plain tensor. Collective."""
    if isinstance(state, dict):
        return {key: whole(value) for key, value in state.items()}
    if hasattr(state, "full_tensor"):
        state = state.full_tensor()
    return state.detach().clone() if torch.is_tensor(state) else state


def assert_same(actual, expected):
    """Compares bits, so that -0 differs from 0."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected:
            try:
                assert_same(actual[key], expected[key])
            except AssertionError as error:
                raise AssertionError(f"{key}: {error}") from None
    elif torch.is_tensor(expected):
        bits = [t.contiguous().flatten().view(torch.uint8) for t in (actual, expected)]
        assert actual.shape == expected.shape and torch.equal(*bits), (
            (actual - expected).abs().max()
        )
    else:
        assert actual == expected


ADAMW = partial(torch.optim.AdamW, lr=0.01)


def train(
    model,
    loader=None,
    group=None,
    loss=loss_of,
    batch=14,
    optimizer=ADAMW,
    interleaved=True,
    **more,
):
    """One epoch with clipping. Returns the whole weights, and each step's loss and norm."""
    loader = loader or loader_of(group)
    reducer, results = samestep.GradientReducer(model, group, **more), []
    optimizer = optimizer(model.parameters())
    for step in loader.steps(batch, interleaved=interleaved):
        mean = reducer.backward(step, partial(loss, model))
        results.append((mean.item(), samestep.clip_grad_norm_(model.parameters(), 0.5).item()))
        optimizer.step()
    return {**whole(model.state_dict()), "results": results}


def reference(model, **options):
    """What the reducer gives for a plain model on one rank, with steps that are not interleaved."""
    return train(model, group=alone(), interleaved=False, **options)
