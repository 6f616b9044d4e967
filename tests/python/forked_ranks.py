"""Runs `module.function`s on ranks that have torchrun's variables: forked_ranks.py COUNT NAME...

Importing torch takes seconds, so the ranks are forked from a process that has done that once.
"""

import importlib
import os
import signal
import sys

from ranks import free_port

os.environ.setdefault("OMP_NUM_THREADS", "1")
for heavy in ("torch", "torch._dynamo", "torch.distributed.fsdp"):
    importlib.import_module(heavy)


def be_rank(rank, names):
    import numpy as np
    import torch

    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    # Processes that were started apart have different random numbers.
    torch.seed()
    np.random.seed()
    if "SAMESTEP_TEST_STRICT" in os.environ:
        importlib.import_module("strict").install()
    for name in names:
        module, function = name.split(".")
        getattr(importlib.import_module(module), function)()
    print("all passed", flush=True)


def main(count, *names):
    os.environ.update(WORLD_SIZE=count, LOCAL_WORLD_SIZE=count)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()))
    children = set()
    for rank in range(int(count)):
        if (child := os.fork()) == 0:
            return be_rank(rank, names)
        children.add(child)
    while children:
        child, status = os.wait()
        children.remove(child)
        if status != 0:
            for other in children:
                os.kill(other, signal.SIGKILL)
            sys.exit(f"A rank ended with the status {status}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
