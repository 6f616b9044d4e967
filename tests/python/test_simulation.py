"""Faults are planted, to show that the simulated device catches what a GPU would punish."""

import signal
import sys
import threading

import pytest
import torch
import torch.distributed as dist

from accelerator import launches, memory_left, on_devices, own_device, waits
from support import on_ranks, run, world


def caught(words):
    return pytest.raises(RuntimeError, match=f"simulated: .*{words}")


def check_a_missing_wait_between_streams():
    main, side, x = torch.sim.current_stream(), torch.sim.Stream(), torch.ones(4, device="sim")
    with torch.sim.stream(side), caught("has not waited for stream 0, which writes"):
        x + 1
    side.wait_stream(main)
    with torch.sim.stream(side):
        y = x + 1
    with caught("which reads its memory"):
        x.zero_()
    with caught("which writes its memory"):
        y.sum()
    main.wait_stream(side)
    assert y.sum() == 8


def check_memory_that_is_freed_too_early():
    for announced in True, False:
        x, side = torch.ones(4, device="sim"), torch.sim.Stream()
        side.wait_stream(torch.sim.current_stream())
        with torch.sim.stream(side):
            x.mul_(2)
        if announced:
            x.record_stream(side)
        del x
        if announced:
            torch.ones(4, device="sim")
    with caught("freed while stream .* still needs it"):
        torch.ones(4, device="sim")


def check_a_copy_to_the_host_arrives_late():
    late = torch.ones(2, device="sim").to("cpu", non_blocking=True)
    assert late.isnan().all()
    torch.accelerator.synchronize()
    assert late.tolist() == [1, 1]


def check_a_collective_that_nobody_waits_for():
    x = torch.ones(2, device=own_device())
    work = dist.all_reduce(x, async_op=True)
    with caught("has not waited"):
        x.sum()
    work.wait()
    assert x.tolist() == [world()] * 2


def check_a_generator_that_has_no_key():
    def draw():
        torch.default_generator.manual_seed(0)
        return torch.dropout(torch.ones(64, device="sim"), 0.5, True).tolist()

    assert draw() != draw()
    torch.manual_seed(1)
    first = draw()
    torch.manual_seed(1)
    assert draw() == first


def check_the_counters_the_cap_and_the_thread():
    x, threads = torch.ones(4, device=(device := own_device()), requires_grad=True), []
    x.register_hook(lambda _: threads.append(threading.get_ident()))
    with launches() as launched, waits() as waited:
        (x.view(2, 2) * 2).sum().item()
    assert (launched.total(), waited.total()) == (3, 1)
    x.sum().backward()
    assert threads != [threading.get_ident()]
    with memory_left(device, 1000), pytest.raises(torch.OutOfMemoryError):
        torch.empty(251, device=device)
    with caught("same device"):
        x + torch.ones(4)


CHECKS = [
    check_a_missing_wait_between_streams,
    check_memory_that_is_freed_too_early,
    check_a_copy_to_the_host_arrives_late,
    check_a_generator_that_has_no_key,
    check_the_counters_the_cap_and_the_thread,
]


@on_devices({1: CHECKS, 2: [check_a_collective_that_nobody_waits_for]}, ["sim"])
def test_the_simulation_notices(ranks, check):
    on_ranks(ranks, check)


def test_a_read_by_the_host_crashes():
    code = "import ctypes, torch, simulated; simulated.install(); x = torch.ones(1, device='{}')"
    read = "; print(ctypes.c_float.from_address(x.data_ptr()).value)"
    assert run(sys.executable, "-c", code.format("cpu") + read).stdout == "1.0\n"
    run(sys.executable, "-c", code.format("sim") + read, status=-signal.SIGSEGV)
