"""The strict backend refuses what NCCL would, and the process groups end without hanging."""

import sys
import threading

import pytest
import torch
import torch.distributed as dist

from samestep._distributed.group import join
from support import each_check, on_ranks, rank, run, slowly


def refused(words):
    return pytest.raises(RuntimeError, match=f"strict: .*{words}")


def check_each_rule():
    join("test")
    peer, one = 1 - rank(), torch.ones(2)
    with refused("calls differ"):
        dist.all_reduce(one) if rank() else dist.broadcast(one, 0)
    with refused("calls differ"):
        dist.all_reduce(torch.ones(1 + rank()))
    with refused("contiguous"):
        dist.all_reduce(torch.ones(2, 2).t())
    with refused("no dtype Short"):
        dist.all_reduce(one.short())
    with refused("tags"):
        dist.send(one, peer, tag=1)
    with refused("deadlock"):
        dist.isend(one, peer)
    with refused(r"sends Float\[2\] into Float\[3\]"):
        dist.group.WORLD.alltoall([torch.ones(3), torch.ones(3)], [one, one]).wait()
    dist.send(one * 5, peer) if rank() else dist.recv(one, peer)
    assert one.tolist() == ([1, 1] if rank() else [5, 5])


def check_two_threads_at_once():
    join("test")
    errors, other = [], dist.new_group(backend="gloo")

    def reduce():
        try:
            dist.all_reduce(torch.ones(1))
        except RuntimeError as error:
            errors.append(str(error))
            dist.barrier(other)

    # The first of rank 0's threads waits for rank 1, which waits for the second to be refused.
    if rank() == 1:
        dist.barrier(other)
    threads = [threading.Thread(target=reduce) for _ in range(2 - rank())]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    assert ["two threads" in error for error in errors] == [True] * (1 - rank())


@each_check({2: [check_each_rule, check_two_threads_at_once]}, backends=["strict"])
def test_the_strict_backend_enforces_each_rule(ranks, check, tmp_path):
    on_ranks(ranks, check, tmp_path)


@pytest.mark.parametrize(
    ("ending", "peers", "aborted"),
    [("pass", "", False), ("1 / 0", "GONE", True), slowly("sys.exit(1)", "GONE", True)],
)
def test_a_program_ends_though_its_shutdown_would_wait_for_ever(ending, peers, aborted):
    code = f"import sys, strict, samestep; strict.install(); samestep.prepare(0); {ending}"
    variables = {"WORLD_SIZE": "1", **({"STRICT_PEERS_ARE_GONE": "1"} if peers else {})}
    outcome = run(sys.executable, "-c", code, status=int(aborted), timeout=120, **variables)
    assert ("strict: aborted" in outcome.stdout) == aborted
