"""Format version 1: known answers, and stored files that every later version must continue from."""

import json
import random
import sys
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, SubsetRandomSampler

import reference
import samestep
from support import FROZEN, ROOT, Noisy, Rows, flat, randperm, run, shuffled

LINES = [
    line for line in (FROZEN / "known_answers.txt").read_text().splitlines() if line[:1].isalpha()
]
KNOWN = [
    (line.split(" = ")[0].split(), [int(n) for n in line.split(" = ")[1].split()]) for line in LINES
]


def known(kind):
    return [(words[1:], expected) for words, expected in KNOWN if words[0] == kind]


def numbers(text, kind=int):
    return [kind(number) for number in text.split(",")]


def test_the_reference_gives_the_known_answers():
    assert len(KNOWN) > 100
    for words, expected in KNOWN:
        assert reference.answer(*words) == expected, words


def test_samplers_give_the_known_answers():
    for (name, seed, epoch, start, count, *rest), expected in known("order"):
        replacement, options = name.endswith("replacement"), {"data_seed": int(seed)}
        if name.startswith("weighted"):
            sampler = samestep.WeightedSampler(
                numbers(rest[0], float), int(rest[1]), replacement, **options
            )
        elif name == "mixture":
            sampler = samestep.MixtureSampler(
                numbers(rest[0]), numbers(rest[1], float), int(rest[2]), **options
            )
        elif name == "token-budget":
            sampler = samestep.TokenBudgetBatchSampler(numbers(rest[0]), int(rest[1]), **options)
        else:
            sampler = samestep.SeedableRandomSampler(
                range(int(rest[0])), replacement, int(rest[1]), order=name.split("-")[0], **options
            )
        place = "batch_sampler" if name == "token-budget" else "sampler"
        loader = samestep.prepare(DataLoader(range(2**62), **{place: sampler}))
        assert loader.indices_at(int(epoch), int(start), int(count)) == expected, name


def test_packed_gives_the_known_answers():
    for (strategy, length, lengths), expected in known("packing"):
        packed = samestep.Packed(
            [[1] * n for n in numbers(lengths)], int(length), strategy=strategy
        )
        assert [
            n for i in range(len(packed)) for s in packed.segments(i) for n in (i, *s)
        ] == expected


def test_the_reducer_gives_the_known_answers():
    for (values, weights), (expected,) in known("tree"):
        values, weights = numbers(values, float), numbers(weights, float)
        model = torch.nn.Linear(1, 1, bias=False)
        step = next(
            iter(
                samestep.prepare(
                    DataLoader(list(zip(values, weights, strict=True))), device="cpu"
                ).steps(len(values))
            )
        )
        samestep.GradientReducer(model).backward(
            step, lambda batch, m=model: (m(batch[0].float()), batch[1])
        )
        assert model.weight.grad.view(torch.int32).item() % 2**32 == expected


def test_keys_seed_the_generators_as_documented():
    key = reference.key(reference.SAMPLE, 7, 2, 5)
    words = np.array([reference.word(key, i) for i in range(624)], np.uint64).view(np.uint32)
    torchs, numpys = np.random.MT19937(), np.random.MT19937()
    for twister, own in ((torchs, words[:624]), (numpys, words[624:])):
        twister.state = {"bit_generator": "MT19937", "state": {"key": own, "pos": 624}}
    assert shuffled(Noisy(9)).batch_at(2, 5)[1][0].tolist() == [
        torchs.random_raw() % 2**24 / 2**24,
        np.random.RandomState(numpys).rand(),
        random.Random(key).random(),
        np.random.default_rng(key).random(),
    ]


def loader_named(name):
    """The loaders whose states are stored, each with seed 7 and 24 samples."""
    if name in ("stream", "lanes"):
        return samestep.prepare(
            DataLoader(Rows(9, 15, seed=1), 4), seed=7, lanes=2 if name == "lanes" else None
        )
    if name == "token-budget":
        return samestep.prepare(
            DataLoader(range(24), batch_sampler=samestep.TokenBudgetBatchSampler(range(24), 50)),
            seed=7,
        )
    sampler = {
        "sequential": None,
        "torch": samestep.SeedableRandomSampler(range(24)),
        "stateless": samestep.SeedableRandomSampler(range(24), num_samples=20, order="stateless"),
        "weighted": samestep.WeightedSampler(range(24), 24),
        "mixture": samestep.MixtureSampler([20, 4], [1, 1], 24),
        "sampler": SubsetRandomSampler(range(24)),
    }[name]
    return samestep.prepare(DataLoader(range(24), 4, sampler=sampler), seed=7)


@pytest.mark.parametrize(
    ("name", "expected"), json.loads((FROZEN / "continuations.json").read_text()).items()
)
def test_stored_states_continue(name, expected):
    stored = (FROZEN / f"state-{name}.json").read_text()
    loader, undisturbed = loader_named(name), loader_named(name)
    loader.load_state_dict(stored)
    undisturbed.set_epoch(1)
    assert flat(loader) == flat(islice(undisturbed, 2, None)) == expected


@pytest.mark.filterwarnings("ignore:samestep. the checkpoint")
def test_the_stored_checkpoint_continues():
    model, loader = torch.nn.Linear(1, 1, bias=False), shuffled(12, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=9)
    values = samestep.load_checkpoint(
        FROZEN / "python.samestep", model=model, optimizer=optimizer, loader=loader
    )
    assert values == {"steps": 1, "notes": {"best": (0.5, None), 3: ["é", b"\0", True]}}
    reducer = samestep.GradientReducer(model)
    for step in loader.steps(4):
        reducer.backward(step, lambda batch: model(batch.float()[:, None]).mean())
        optimizer.step()
    momentum = expected = 0
    for position in (0, 4, 8):
        momentum = momentum / 2 + sum(randperm(12, 7)[position : position + 4]) / 4
        expected -= momentum
    assert model.weight.item() == expected


@pytest.mark.filterwarnings("ignore:samestep. the checkpoint")
def test_python_reads_the_model_loader_and_values_of_cpp():
    model, loader = torch.nn.ParameterDict({"weight": torch.zeros(2)}), shuffled(12, 2)
    assert samestep.load_checkpoint(FROZEN / "cpp.samestep", model=model, loader=loader) == {
        "steps": 1
    }
    assert model.weight.tolist() == [-sum(randperm(12, 7)[:4]) / 4] * 2
    assert flat(loader) == randperm(12, 7)[4:]


def test_the_stored_traces_open():
    diff = [sys.executable, "-m", "samestep", "diff", "--json", FROZEN / "trace"]
    assert json.loads(run(*diff, FROZEN / "trace").stdout)["steps_compared"] == 3
    verdict = json.loads(run(*diff, FROZEN / "trace-parted", status=1).stdout)
    assert (verdict["cause"], verdict["step"], verdict["op"]) == ("generator", 1, "aten::dropout")


def test_the_package_has_the_projects_version():
    assert f'version = "{samestep.__version__}"' in (ROOT / "pyproject.toml").read_text()
