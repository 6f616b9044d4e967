"""Gives process groups the backend of tests/cpp/strict, which enforces NCCL's rules."""

import torch
from torch.distributed import ProcessGroup
from torch.distributed import distributed_c10d as c10d

from support import BUILD


def install():
    """From now on, a group has the strict backend alone, unless its maker asks for Gloo by name."""
    torch.ops.load_library(BUILD / "tests/cpp/libstrict_nccl.so")
    for name in ("init_process_group", "new_group"):
        patched = _strictly(getattr(c10d, name), default=name == "init_process_group")
        for module in (c10d, torch.distributed, torch.distributed.device_mesh):
            setattr(module, name, patched)


def _strictly(make, default):
    def made(*arguments, **options):
        result = make(*arguments, **options)
        group = c10d._get_default_group() if default else result
        if isinstance(group, ProcessGroup) and (default or not options.get("backend")):
            torch.ops.strict_nccl.install(group.group_name)
        return result

    return made
