"""What the tests on a device need, alike for the simulated one and for CUDA.

They run in processes of their own, whose variable SAMESTEP_TEST_DEVICE is "sim" or "cuda". Where
there are too few real GPUs, the ranks share one by posing as several machines, which NCCL joins
through loopback.
"""

import os
import tempfile
import warnings
from collections import Counter
from contextlib import contextmanager
from itertools import product

import pytest
import torch
from torch.utils.data import DataLoader

import samestep
import simulated
from support import rank, world

KINDS = ["sim", pytest.param("cuda", marks=pytest.mark.gpu)]
#: Makes a rank the only one of its machine.
APART = {
    "LOCAL_RANK": "0",
    "LOCAL_WORLD_SIZE": "1",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
}


def on_devices(checks, kinds=("sim", "cuda")):
    """As each_check() of support.py, for checks that each run on all these kinds of device."""
    cases = [
        pytest.param(
            ranks,
            check,
            kind,
            id=f"{check.__name__.removeprefix('check_')}-{ranks}-{kind}",
            marks=[pytest.mark.gpu] * (kind == "cuda"),
        )
        for ranks, listed in checks.items()
        for check, kind in product(listed, kinds)
    ]
    by_cases = pytest.mark.parametrize(("ranks", "check", "kind"), cases, indirect=["kind"])
    return lambda test: pytest.mark.usefixtures("kind")(by_cases(test))


def kind():
    return os.environ["SAMESTEP_TEST_DEVICE"]


def start():
    """Called in each rank before its check."""
    if kind() == "sim":
        simulated.install()
    elif torch.cuda.device_count() < world():
        os.environ.update(APART, NCCL_HOSTID=str(rank()))


def own_device():
    """Starts the process group, and returns the device that prepare() chooses by default."""
    device = samestep.prepare(DataLoader(range(4)), timeout=120).device
    assert device.type == kind()
    return device


@contextmanager
def launches():
    """Yields a Counter, which after the block holds the kernels and copies that it has started."""
    found = Counter()
    if kind() == "sim":
        torch.ops.simulated.take_launches()
        yield found
        found.update(torch.ops.simulated.take_launches())
        return
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        yield found
        torch.cuda.synchronize()
    on_gpu = torch.autograd.DeviceType.CUDA
    found.update(event.name for event in profile.events() if event.device_type == on_gpu)


@contextmanager
def waits():
    """Does the same for the times that the host has waited for the device."""
    found = Counter()
    if kind() == "sim":
        torch.ops.simulated.take_waits()
        yield found
        found.update(torch.ops.simulated.take_waits())
        return
    torch.cuda.set_sync_debug_mode("warn")
    # A wait inside of a torch.ops call warns on the process's standard error, and not in Python.
    with warnings.catch_warnings(record=True) as caught, tempfile.TemporaryFile("w+") as log:
        warnings.simplefilter("always")
        standard_error = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            yield found
        finally:
            os.dup2(standard_error, 2)
            os.close(standard_error)
        log.seek(0)
        found.update("in C++" for line in log if "called a synchronizing" in line)
    torch.cuda.set_sync_debug_mode("default")
    found.update(f"{w.filename}:{w.lineno}" for w in caught if "synchronizing" in str(w.message))


@contextmanager
def memory_left(device, size):
    """Within the block, the device has only so many more bytes."""
    if kind() == "sim":
        torch.ops.simulated.cap_memory(device.index, torch.accelerator.memory_allocated() + size)
        yield
        torch.ops.simulated.cap_memory(device.index, 2**40)
        return
    # NCCL and the allocator's rounding need some room, so `size` should be several times this.
    torch.cuda.empty_cache()
    free = torch.cuda.mem_get_info()[0] - size - 2**29
    _ballast = torch.empty(free, dtype=torch.uint8, device=device)
    yield
