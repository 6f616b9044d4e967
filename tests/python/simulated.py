"""Makes the device of tests/cpp/simulated torch's accelerator. This module becomes `torch.sim`."""

import os
import sys
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from support import BUILD

LIBRARY = BUILD / "tests/cpp/libsimulated_device.so"
#: Without this, activation checkpointing would not replay the device's random numbers.
_initialized = True


def install():
    torch.ops.load_library(LIBRARY)
    torch.utils.rename_privateuse1_backend("sim")
    torch._register_device_module("sim", sys.modules[__name__])
    # Python cannot make the device's backend, so it makes Gloo, which C++ then wraps.
    dist.Backend.register_backend("simnccl", dist.ProcessGroupGloo, devices=["sim"])
    make = c10d._new_process_group_helper

    def make_and_wrap(*arguments, **options):
        group, *rest = make(*arguments, **options)
        if isinstance(group, dist.ProcessGroup) and "simnccl" in dist.get_backend(group):
            torch.ops.simulated.install_backend(group.group_name)
        return group, *rest

    c10d._new_process_group_helper = make_and_wrap


def _index(device=None):
    index = torch.device("sim", device).index if isinstance(device, int) else None
    index = torch.device(device).index if isinstance(device, (str, torch.device)) else index
    return current_device() if index is None else index


def is_available():
    return True


is_initialized = is_available


def _lazy_init():
    torch.ops.simulated.start()


def _is_in_bad_fork():
    return False


def get_amp_supported_dtype():
    return [torch.bfloat16, torch.float16]


def get_device_name(device=None):
    return "a simulated device"


def device_count():
    return int(os.environ.get("SIMULATED_DEVICES", 4))


def current_device():
    return torch.accelerator.current_device_index()


def set_device(device):
    torch.accelerator.set_device_index(_index(device))


def device(device):
    return torch.accelerator.device_index(_index(device))


def synchronize(device=None):
    torch.accelerator.synchronize(_index(device))


def empty_cache():
    pass


def manual_seed_all(seed):
    for index in range(device_count()):
        torch.ops.simulated.generator(index).manual_seed(seed)


def get_rng_state(device=None):
    return torch.ops.simulated.generator(_index(device)).get_state()


def set_rng_state(state, device=None):
    torch.ops.simulated.generator(_index(device)).set_state(state)


def current_stream(device=None):
    return torch.accelerator.current_stream(_index(device))


class Stream(torch.Stream):
    def __new__(cls, device="sim", priority=0):
        return super().__new__(cls, device, priority=priority)


class Event(torch.Event):
    def __new__(cls):
        return super().__new__(cls, "sim")


@contextmanager
def stream(stream):
    before = current_stream(stream.device)
    torch.accelerator.set_stream(stream)
    try:
        yield
    finally:
        torch.accelerator.set_stream(before)
