"""The guard's table of nondeterministic kernels, beside torch's libraries and a real GPU."""

import inspect
import platform
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import samestep
from alert_sites import alert_sites
from support import ALERTS

aten = torch.ops.aten
pytestmark = pytest.mark.filterwarnings("ignore:.*(deterministic|in beta|reduce argument)")
needs_cuda_library = pytest.mark.skipif(
    not torch.version.cuda or platform.machine() != "x86_64",
    reason="it reads the machine code of torch's CUDA library for x86-64",
)


def resize(mode, dimensions, **options):
    return dimensions, lambda x: F.interpolate(x, scale_factor=2, mode=mode, **options)


def zeros_like(x, *shape):
    return torch.zeros(shape, dtype=torch.long, device=x.device)


#: For each op of the table: its input's spatial dimensions, and a call that reaches it.
CALLS = {
    "avg_pool3d_backward": (3, lambda x: F.avg_pool3d(x, 2)),
    "_adaptive_avg_pool2d_backward": (2, lambda x: F.adaptive_avg_pool2d(x, 3)),
    "_adaptive_avg_pool3d_backward": (3, lambda x: F.adaptive_avg_pool3d(x, 3)),
    "max_pool3d_with_indices_backward": (3, lambda x: F.max_pool3d(x, 2)),
    "adaptive_max_pool2d_backward": (2, lambda x: F.adaptive_max_pool2d(x, 3)),
    "adaptive_max_pool3d_backward": (3, lambda x: F.adaptive_max_pool3d(x, 3)),
    "fractional_max_pool2d_backward": (2, lambda x: F.fractional_max_pool2d(x, 2, 2)),
    "fractional_max_pool3d_backward": (3, lambda x: F.fractional_max_pool3d(x, 2, 2)),
    "max_unpool2d": (2, lambda x: F.max_unpool2d(x, zeros_like(x, *x.shape), 2)),
    "max_unpool3d": (3, lambda x: F.max_unpool3d(x, zeros_like(x, *x.shape), 2)),
    "upsample_linear1d_backward": resize("linear", 1),
    "upsample_bilinear2d_backward": (
        2,
        lambda x: torch._C._nn.upsample_bilinear2d(x, (9, 9), False),
    ),
    "_upsample_bilinear2d_aa_backward": resize("bilinear", 2, antialias=True),
    "upsample_bicubic2d_backward": (2, lambda x: torch._C._nn.upsample_bicubic2d(x, (9, 9), False)),
    "_upsample_bicubic2d_aa_backward": resize("bicubic", 2, antialias=True),
    "upsample_trilinear3d_backward": (
        3,
        lambda x: torch._C._nn.upsample_trilinear3d(x, (9, 9, 9), False),
    ),
    "reflection_pad1d_backward": (1, lambda x: torch._C._nn.reflection_pad1d(x, (1, 1))),
    "replication_pad1d_backward": (1, lambda x: aten.replication_pad1d(x, (1,) * 2)),
    "replication_pad2d_backward": (2, lambda x: aten.replication_pad2d(x, (1,) * 4)),
    "replication_pad3d_backward": (3, lambda x: aten.replication_pad3d(x, (1,) * 6)),
    "reflection_pad3d_backward": (3, lambda x: torch._C._nn.reflection_pad3d(x, (1,) * 6)),
    "nll_loss2d_forward": (2, lambda x: F.nll_loss(x, zeros_like(x, 2, 4, 4))),
    "_ctc_loss_backward": (1, lambda x: F.ctc_loss(x, zeros_like(x, 2, 1) + 1, [2, 2], [1, 1])),
    "_embedding_bag_dense_backward": (
        0,
        lambda x: F.embedding_bag(zeros_like(x, 1, 2), x, mode="max"),
    ),
    "put_": (0, lambda x: x.clone().put_(zeros_like(x, 2), x[0].detach())),
    "histc": (0, lambda x: x.detach().histc()),
    "bincount": (0, lambda x: zeros_like(x, 2).bincount(x[0].detach())),
    "median": (0, lambda x: x.median(0).values),
    "nanmedian": (0, lambda x: x.nanmedian(0).values),
    "grid_sampler_2d_backward": (
        2,
        lambda x: F.grid_sample(x, x.new_zeros(2, 2, 2, 2), "nearest", align_corners=False),
    ),
    "grid_sampler_3d_backward": (
        3,
        lambda x: F.grid_sample(x, x.new_zeros(2, 2, 2, 2, 3), align_corners=False),
    ),
    "cudnn_grid_sampler_backward": (
        2,
        lambda x: F.grid_sample(x, x.new_zeros(2, 2, 2, 2), align_corners=True),
    ),
    "scatter_reduce": (
        0,
        lambda x: x.detach().scatter_reduce(0, zeros_like(x, 2, 2), x.detach(), "prod"),
    ),
    "scatter_reduce_": (
        0,
        lambda x: x.detach().clone().scatter_reduce_(0, zeros_like(x, 2, 2), x.detach(), "prod"),
    ),
    "scatter": (
        0,
        lambda x: x.detach().scatter(0, zeros_like(x, 2, 2), x.detach(), reduce="multiply"),
    ),
    "scatter_": (
        0,
        lambda x: (
            x.detach().clone().scatter_(0, zeros_like(x, 2, 2), x.detach(), reduce="multiply")
        ),
    ),
    "index_reduce": (0, lambda x: x.index_reduce(0, zeros_like(x, 2), x, "amax")),
    "index_reduce_": (0, lambda x: x.clone().index_reduce_(0, zeros_like(x, 2), x, "mean")),
}


def findings_of(op, device, **options):
    dimensions, call = CALLS[op.removeprefix("aten::")]
    x = torch.rand(2, 2, *[4] * dimensions, device=device, requires_grad=True)
    with samestep.deterministic("warn", **options) as guard:
        if (out := call(x)).requires_grad:
            out.sum().backward()
    return [finding.op for finding in guard.findings]


@pytest.mark.parametrize(
    "op", [op for op, row in ALERTS.items() if not row.python_avoids and "cudnn" not in op]
)
def test_the_audit_sees_each_op_on_the_cpu(op):
    assert op in findings_of(op, "cpu", audit=True)
    assert op not in findings_of(op, "cpu", audit=True, allow=[op])


@pytest.mark.gpu
@pytest.mark.parametrize("op", ALERTS)
def test_each_op_of_the_audit_alerts_on_cuda(op):
    assert op in findings_of(op, "cuda", stand_ins=None)


def test_the_audit_heeds_arguments():
    x = torch.rand(3, 4, requires_grad=True)
    with samestep.deterministic(audit=True) as guard:
        F.cross_entropy(x, torch.tensor([0, 1, 2])).backward()
        torch.tensor([1, 2]).bincount()
        F.pad(x.cumsum(0)[None], (1, 1, 1, 1), "reflect").sum().backward()
        F.adaptive_max_pool3d(x.view(1, 2, 2, 3), (1, 2, 1)).sum().backward()
        x.detach().scatter(0, zeros_like(x, 1, 1), x.detach(), reduce="add")
        F.embedding_bag(torch.tensor([[0, 1]]), x).sum().backward()
    assert guard.findings == []


@needs_cuda_library
def test_the_table_has_the_alert_sites_of_the_installed_libraries():
    folder = Path(torch.__file__).parent / "lib"
    sites = alert_sites(folder / "libtorch_cuda.so") | alert_sites(folder / "libtorch_cpu.so")
    # Deterministic mode takes another kernel for a plain scatter. The other is for the CPU alone.
    sites -= {"scatter_cuda_kernel", "quantized_resize_cpu_"}
    unlisted = {site for site in sites if not any(row.site in site for row in ALERTS.values())}
    assert unlisted == set()
    silent = {op for op, row in ALERTS.items() if not any(row.site in site for site in sites)}
    assert silent == {op for op, row in ALERTS.items() if row.silent}


@needs_cuda_library
def test_the_guard_alerts_in_the_place_of_a_silent_cuda_kernel():
    def overridden():
        dumps = {op: torch._C._dispatch_dump(op) for op in ALERTS}
        return {op for op, dump in dumps.items() if re.search(r"\nCUDA: .*overrides.cpp", dump)}

    with samestep.deterministic(stand_ins=None):
        assert overridden() == {op for op, row in ALERTS.items() if row.silent} != set()
    assert overridden() == set()


def test_the_audit_spares_what_python_avoids_on_cuda():
    source = inspect.getsource(F.interpolate) + inspect.getsource(F.pad)
    avoided = {op for op, row in ALERTS.items() if row.python_avoids}
    decompositions = {
        "_upsample_linear_vec": ["upsample_bilinear2d", "upsample_trilinear3d"],
        "upsample_bicubic2d_vec": ["upsample_bicubic2d"],
        "_replication_pad": [f"replication_pad{n}d" for n in (1, 2, 3)],
    }
    used = {
        f"aten::{op}_backward"
        for name, ops in decompositions.items()
        for op in ops
        if name in source
    }
    assert avoided == used & ALERTS.keys()
    assert [op for op in avoided if findings_of(op, "cpu", audit=True)] == []
