"""Randomness that is not in the global generators: it is keyed, or the loader refuses it."""

import copy
import os
import queue
import random
import threading
import time
import tracemalloc
import types
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, SubsetRandomSampler

import reference
import samestep
from support import (
    Noisy,
    each_rank,
    flat,
    interleaved,
    loud,
    need,
    randperm,
    refused,
    resumed,
    shuffled,
)

row = pytest.mark.row


class Transformed(Dataset):
    def __init__(self, transform, size=12):
        self.transform, self.size = transform, size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.transform(index)


def assert_reproducible(make_dataset, **options):
    """The samples vary, and are the same on any workers and ranks, after a resume and in replay."""

    def make(workers=0, **ranks):
        return shuffled(make_dataset(), 2, workers, **options, **ranks)

    def joined(batches):
        return torch.cat([torch.as_tensor(batch) for batch in batches])

    whole = make()
    first, second = joined(whole), joined(whole)
    assert len({tuple(sample.flatten().tolist()) for sample in (*first, *second)}) == 24
    assert torch.equal(joined(make(2)), first)
    for workers in (0, 2):
        assert torch.equal(joined(interleaved(each_rank(partial(make, workers), 3))), first)
        assert torch.equal(joined(resumed(partial(make, workers), 2)), first)
    assert torch.equal(joined([whole.batch_at(1, 4)]), second[4:6])


class Holder:
    def __init__(self, generator, draw):
        self.generator, self.draw = generator, draw

    def __call__(self, index):
        return self.draw(self.generator)


class Slotted:
    __slots__ = ("generator",)

    def __init__(self):
        self.generator = random.Random(1)

    def __call__(self, index):
        return self.generator.random()


class Lazy:
    generator = None

    def __call__(self, index):
        self.generator = self.generator or np.random.default_rng(0)
        return self.generator.random()


def by_class():
    class Shared:
        generator = np.random.RandomState(0)

        def __call__(self, index):
            return self.generator.randn()

    return type("Child", (Shared,), {})()


def by_closure():
    nested = {"all": [(random.Random(0),)]}
    return lambda index: nested["all"][0][0].gauss(0, 1)


def by_default_argument():
    def transform(index, generator=np.random.default_rng(0)):  # noqa: B008
        return generator.random()

    return transform


HOLDERS = {
    "Generator": lambda: Holder(np.random.default_rng(), np.random.Generator.random),
    "Philox": lambda: Holder(np.random.Generator(np.random.Philox()), np.random.Generator.random),
    "RandomState": lambda: Holder(np.random.RandomState(), np.random.RandomState.randn),
    "RandomState on PCG64": lambda: Holder(
        np.random.RandomState(np.random.PCG64()), np.random.RandomState.randn
    ),
    "Random": lambda: Holder(random.Random(), random.Random.random),
    "torch": lambda: Holder(torch.Generator(), lambda own: torch.randn((), generator=own)),
    "bound method": lambda: Holder(random.Random().random, lambda draw: draw()),
    "partial": lambda: partial(lambda own, index: own.random(), np.random.default_rng()),
    "slots": Slotted,
    "class attribute": by_class,
    "closure": by_closure,
    "default argument": by_default_argument,
    "made at the first call": Lazy,
}


@row("a generator that the dataset or `collate_fn` holds")
@pytest.mark.parametrize("name", HOLDERS)
def test_private_generators_are_keyed(name):
    assert_reproducible(lambda: Transformed(HOLDERS[name]()))


def test_they_are_keyed_once_a_batch_with_rng_batch():
    assert_reproducible(lambda: Transformed(HOLDERS["Generator"]()), rng="batch")


def test_a_collates_generator_is_keyed_and_each_has_a_key_of_its_own():
    def make(workers):
        pair = [random.Random(0), random.Random(0)]
        plain = DataLoader(
            range(8), 2, num_workers=workers, collate_fn=lambda _: [own.random() for own in pair]
        )
        return flat(samestep.prepare(plain, seed=0))

    assert make(0) == make(2)
    assert len(set(make(0))) == 8


def test_a_private_generators_key_is_as_documented():
    import zlib

    sample = reference.key(reference.SAMPLE, 7, 2, 5)
    key = reference.key(9, sample, 0, 0, zlib.crc32(b".dataset.transform.generator"))
    for name, expected in [
        ("Random", random.Random(key).random()),
        ("Generator", np.random.default_rng(key).random()),
        ("RandomState", np.random.RandomState(divmod(key, 2**32)).randn()),
    ]:
        assert shuffled(Transformed(HOLDERS[name]())).batch_at(2, 5, 1).item() == expected


def reseed_in_worker(worker):
    torch.utils.data.get_worker_info().dataset.transform = HOLDERS["Generator"]()


def test_generators_that_replace_others_are_found():
    dataset = Transformed(HOLDERS["Generator"]())
    expected = flat(shuffled(dataset))
    plain = DataLoader(dataset, 4, True, num_workers=2, worker_init_fn=reseed_in_worker)
    assert flat(samestep.prepare(plain, seed=7)) == expected
    seen = []
    for batch in shuffled(dataset):
        seen += batch.tolist()
        dataset.transform = HOLDERS["Generator"]()
    assert seen == expected


def test_the_caller_gets_a_shared_generator_back():
    holder = HOLDERS["Random"]()
    before = holder.generator.getstate()
    list(shuffled(Transformed(holder)))
    assert holder.generator.getstate() == before


class FixedOnce:
    def __init__(self):
        self.generator, self.table = np.random.default_rng(3), None

    def __call__(self, index):
        if self.table is None:
            self.table = self.generator.permutation(12)
        return self.table[index]


def test_programs_that_were_reproducible_keep_their_bits():
    def derived(own, index):
        return random.Random(own.initial_seed() + index).random()

    for make in (FixedOnce, lambda: partial(derived, torch.Generator().manual_seed(5))):
        for workers in (0, 2):
            plain = DataLoader(Transformed(make()), 2, num_workers=workers)
            assert flat(samestep.prepare(plain)) == flat(DataLoader(Transformed(make()), 2))
    # A global generator that a dataset also holds keeps the global key.
    held = Transformed(Holder(random.random, lambda draw: draw()))
    assert flat(shuffled(held)) == flat(shuffled(Transformed(lambda _: random.random())))


@row("a generator under `rng=None`")
def test_rng_none_keys_nothing_and_refuses_what_draws():
    make = lambda: DataLoader(Transformed(Slotted()), 4)  # noqa: E731
    with refused("rng=None.*check=False"):
        samestep.prepare(make(), rng=None)
    assert flat(samestep.prepare(make(), rng=None, check=False)) == flat(make())


IMAGE = np.random.default_rng(0).integers(0, 255, (24, 24, 3), np.uint8)


def with_albumentations():
    library = need("albumentations")
    steps = [
        library.RandomCrop(16, 16),
        library.OneOf([library.GaussNoise(p=1), library.ColorJitter(p=1)], p=1),
    ]
    pipeline = library.Compose([*steps, library.HorizontalFlip()])
    return Transformed(lambda index: pipeline(image=IMAGE)["image"])


def with_monai():
    # MONAI uses this decorator as it is imported, and newer releases of torch lack it.
    vars(torch.jit).setdefault("interface", lambda kind: kind)
    transforms, data = need("monai.transforms"), need("monai.data")
    steps = [
        transforms.RandSpatialCrop(16),
        transforms.RandGaussianNoise(1.0),
        transforms.RandFlip(0.5),
    ]
    return data.Dataset([IMAGE.transpose(2, 0, 1) / 255] * 12, transforms.Compose(steps))


def with_torchvision():
    v2 = need("torchvision.transforms.v2")
    image = need("PIL.Image").fromarray(IMAGE)
    pipeline = v2.Compose([v2.RandomResizedCrop(16), v2.ColorJitter(0.5), v2.PILToTensor()])
    return Transformed(lambda index: pipeline(image))


@row("Albumentations, MONAI, torchvision")
@pytest.mark.parametrize("make", [with_albumentations, with_monai, with_torchvision])
def test_real_augmentation_libraries(make):
    assert_reproducible(make)


ELSEWHERE, LATE, TOOLS = random.Random(), None, types.ModuleType("tools")
TOOLS.noise = np.random.default_rng()
PIPELINE = [Holder(torch.Generator(), lambda own: torch.randn((), generator=own))]


def by_a_helper(index):
    return sum(ELSEWHERE.random() for _ in range(2))


def by_a_late_global(index):
    global LATE
    LATE = LATE or random.Random()
    return LATE.random()


@row("a generator that a dataset's function names as a global, or makes")
@pytest.mark.parametrize(
    "draw",
    [
        lambda index: by_a_helper(index),
        lambda index: TOOLS.noise.random(),
        lambda index: PIPELINE[0](index),
        by_a_late_global,
        lambda index: np.random.default_rng().random(),
        lambda index: np.random.RandomState().rand() + random.Random().random(),
        lambda index: ELSEWHERE.seed(samestep.sample_seed()) or ELSEWHERE.random(),
    ],
)
def test_globals_and_new_generators_are_keyed(draw):
    assert_reproducible(lambda: Transformed(draw))
    assert random.Random().random() != random.Random().random()
    assert np.random.default_rng().random() != np.random.default_rng().random()


class Rare:
    generator = None

    def __call__(self, index):
        if index % 3 == 2:
            self.generator = self.generator or np.random.default_rng(0)
        return self.generator.random() if index % 3 == 2 else random.random()


def test_a_generator_that_only_some_samples_make_is_keyed_from_the_first():
    assert_reproducible(lambda: Transformed(Rare()), check=False)


@row("other state that a sample depends on")
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("rng", ["sample", "batch"])
def test_what_cannot_be_reached_is_refused(rng, workers):
    dataset = Transformed(lambda _: random.SystemRandom().random())
    with refused(r"dataset index \d+ gave two different results.*sample_seed.*check=False"):
        shuffled(dataset, 6, workers, rng=rng)
    assert len(flat(shuffled(dataset, check=False))) == 12


def test_a_collate_is_probed_too():
    with refused("collate_fn gave two"):
        samestep.prepare(DataLoader(range(8), 2, collate_fn=lambda _: time.time_ns()))


@pytest.mark.parametrize("batch_size", [1, 3, 8])
def test_the_probe_fetches_four_samples_twice(batch_size):
    dataset = Noisy(24)
    loader = shuffled(dataset, batch_size)
    assert dataset.reads == 2 * 4
    list(loader), list(loader)
    assert dataset.reads == 2 * 4 + 2 * 24


class Opaque:
    def __array__(self, *arguments, **options):
        raise NotImplementedError


def popping(samples):
    return [sample.pop("x") + random.random() for sample in samples]


def test_the_probe_raises_no_false_alarm():
    samples = Transformed(lambda i: {"x": i, "nan": float("nan"), "at": object(), "odd": Opaque()})
    assert len(flat(samestep.prepare(DataLoader(samples, 6, collate_fn=popping)))) == 12
    locked = Transformed(lambda i: {"x": i, "lock": threading.Lock()})
    assert len(flat(samestep.prepare(DataLoader(locked, 6, collate_fn=popping)))) == 12

    stored = [{"x": torch.tensor(float(i))} for i in range(12)]
    in_place = lambda rows: [row.pop("x").add_(1) for row in rows]  # noqa: E731
    assert flat(samestep.prepare(DataLoader(stored, 6, collate_fn=in_place))) == list(range(1, 13))

    class Bulk(Transformed):
        def __getitems__(self, indices):
            return list(torch.randn(len(indices), 3))

    assert len(list(shuffled(Bulk(None, 24), 12, rng="batch"))) == 2


@row("generators past the first 1,024 items of a container")
def test_a_walk_that_was_cut_short_says_so():
    generators = [random.Random(i) for i in range(1100)]
    with refused("over 1024 items"):
        samestep.prepare(DataLoader(Transformed(lambda i: generators[i].random(), 1100)))


def test_the_walk_copies_no_data_and_finds_a_transform_behind_it():
    dataset = Transformed([[[[HOLDERS["Generator"]()]]]])
    dataset.samples = [{"tokens": [i]} for i in range(300_000)]
    holder = dataset.transform
    dataset.transform = lambda index: holder[0][0][0][0](index)
    tracemalloc.start()
    try:
        expected = flat(shuffled(dataset))
        assert tracemalloc.get_traced_memory()[1] < 2_000_000
    finally:
        tracemalloc.stop()
    assert flat(shuffled(dataset)) == expected


def in_background(loader, work):
    """Iterates on a thread, one batch ahead of `work` on this one."""
    batches = queue.Queue(1)

    def fetch():
        for batch in loader:
            batches.put(batch)
        batches.put(None)

    (thread := threading.Thread(target=fetch)).start()
    while (batch := batches.get()) is not None:
        work(batch)
    thread.join()


def train(batch):
    return torch.rand(1000)[0].item(), batch[1].tolist()


@row("a thread that iterates the loader while another trains")
def test_a_background_thread_fetches_in_a_worker():
    seen, pids = [], []
    expected = [train(batch) for batch in shuffled(Noisy(40))]
    samestep.set_seed(0)
    in_background(shuffled(Noisy(40)), lambda batch: seen.append(train(batch)))
    assert seen == expected
    loader = shuffled(Transformed(lambda _: os.getpid()))
    in_background(loader, lambda batch: pids.extend(batch.tolist()))
    assert os.getpid() not in pids and set(flat(loader)) == {os.getpid()}


@row("a state of plain batches that another thread takes ahead")
def test_a_state_cannot_know_how_far_a_thread_is_ahead():
    loader = shuffled(Noisy(40), 4, 2)
    with loud("state was taken while another thread"):
        in_background(loader, lambda _: loader.state_dict())


def test_training_on_a_thread_of_its_own_is_fine():
    loader, seen = shuffled(Noisy(40)), []
    (thread := threading.Thread(target=lambda: seen.extend(map(train, loader)))).start()
    thread.join()
    assert len(seen) == 10
    assert loader.state_dict()["position"] == 40


def unseeded(size=16, **settings):
    return samestep.prepare(DataLoader(range(size), 4, "sampler" not in settings, **settings))


@row("two shuffled loaders without a seed, or one made anew in each epoch")
@pytest.mark.parametrize("kind", ["shuffle", "sampler", "generator"])
def test_further_loaders_shuffle_differently(kind):
    def orders():
        samestep.set_seed(3)
        settings = {
            "shuffle": {},
            "sampler": {"sampler": SubsetRandomSampler(range(16))},
            "generator": {"generator": torch.Generator().manual_seed(3)},
        }[kind]
        return [tuple(flat(unseeded(**settings))) for _ in range(3)]

    assert len(set(first := orders())) == 3 and orders() == first
    assert kind == "sampler" or list(first[0]) == randperm(16, 3)


def test_a_resume_continues_the_loaders_that_are_made_anew():
    loaders = [unseeded() for _ in range(2)]
    next(iter(loaders[1]))
    state, rest, third = loaders[1].state_dict(), flat(loaders[1]), flat(unseeded())
    samestep.set_seed(0)
    (again := unseeded()).load_state_dict(state)
    assert (flat(again), flat(unseeded())) == (rest, third)


def test_loaders_that_are_meant_alike_keep_their_orders():
    for epoch in range(3):
        (loader := unseeded()).set_epoch(epoch)
        assert flat(copy.deepcopy(loader)) == flat(loader) == randperm(16, epoch)
    assert flat(unseeded(17)) == randperm(17, 0)
    for _ in range(2):
        assert flat(shuffled(16)) == randperm(16, 7)
        assert flat(unseeded(generator=torch.Generator().manual_seed(3))) == randperm(16, 3)
