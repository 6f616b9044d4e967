import re
import sys
import threading

import pytest
import torch
import torch.nn.functional as F

import samestep
from support import run

ops = torch.ops.samestep
pytestmark = pytest.mark.filterwarnings("ignore:.*deterministic")


def put(device="cpu"):
    torch.zeros(4, device=device).put_(
        torch.tensor([0, 0], device=device), torch.ones(2, device=device)
    )


def unpool_in_backward():
    x = torch.ones((), requires_grad=True)
    x.register_hook(
        lambda _: F.max_unpool2d(torch.ones(1, 1, 1), torch.zeros(1, 1, 1).long(), 2).sum()
    )
    x.backward()


def switches():
    cudnn = torch.backends.cudnn
    return (
        torch.are_deterministic_algorithms_enabled(),
        cudnn.deterministic,
        cudnn.benchmark,
        torch.get_num_threads(),
    )


def test_error_mode_raises_and_restores_the_switches(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    before = switches()
    with pytest.raises(RuntimeError, match="put_"), samestep.deterministic(threads=5) as guard:
        assert switches() == (True, True, False, 5)
        put()
    assert switches() == before
    assert [finding.op for finding in guard.findings] == ["aten::put_"]
    assert samestep.deterministic(threads=3)(switches)() == (True, True, False, 3)


def test_warn_mode_lists_each_op_once_from_any_thread_and_backward():
    with samestep.deterministic("warn") as guard:
        assert "No nondeterministic op" in str(guard)
        put()
        (thread := threading.Thread(target=put)).start()
        thread.join()
        unpool_in_backward()
    assert [(f.op, f.count) for f in guard.findings] == [
        ("aten::put_", 2),
        ("aten::max_unpool2d", 1),
    ]
    assert all(f.reason in str(guard) and f.advice in str(guard) for f in guard.findings)


@pytest.mark.parametrize(
    "allow", ["put_", ["aten::put_"], torch.ops.aten.put_, [torch.ops.aten.put_.default]], ids=str
)
def test_allow_exempts_the_named_op_alone(allow):
    with samestep.deterministic(allow=allow):
        put()
        with pytest.raises(RuntimeError, match="max_unpool"):
            unpool_in_backward()
        assert not torch.is_deterministic_algorithms_warn_only_enabled()


def test_allow_covers_what_a_custom_op_calls():
    @torch.library.custom_op("planted::puts", mutates_args=())
    def puts(x: torch.Tensor) -> torch.Tensor:
        put()
        return x.clone()

    with samestep.deterministic(allow="planted::puts"):
        assert puts(torch.ones(())) == 1
        with pytest.raises(RuntimeError, match="put_"):
            put()


def test_bad_options_change_nothing():
    for options, words in [
        ({"mode": "loud"}, "'loud'"),
        ({"threads": 0}, "got 0"),
        ({"allow": [3]}, "got 3"),
    ]:
        with pytest.raises((ValueError, TypeError), match=words):
            samestep.deterministic(**options)
    assert not torch.are_deterministic_algorithms_enabled()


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
    "reflection_pad2d_backward": (2, lambda x: torch._C._nn.reflection_pad2d(x, (1,) * 4)),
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
    "grid_sampler_2d_backward": (
        2,
        lambda x: F.grid_sample(x, x.new_zeros(2, 2, 2, 2), "nearest", align_corners=False),
    ),
    "grid_sampler_3d_backward": (
        3,
        lambda x: F.grid_sample(x, x.new_zeros(2, 2, 2, 2, 3), align_corners=False),
    ),
    "cumsum": (0, lambda x: x.detach().cumsum(0)),
    "scatter_reduce": (
        0,
        lambda x: x.detach().scatter_reduce(0, zeros_like(x, 2, 2), x.detach(), "prod"),
    ),
    "scatter_reduce_": (
        0,
        lambda x: x.detach().clone().scatter_reduce_(0, zeros_like(x, 2, 2), x.detach(), "prod"),
    ),
    "resize_": (0, lambda x: torch.quantize_per_tensor(x.detach(), 0.1, 0, torch.qint8).resize_(9)),
}


def findings_of(op, device, **options):
    dimensions, call = CALLS[op.removeprefix("aten::")]
    x = torch.rand(2, 2, *[4] * dimensions, device=device, requires_grad=True)
    with samestep.deterministic("warn", **options) as guard:
        if (out := call(x)).requires_grad:
            out.sum().backward()
    return [finding.op for finding in guard.findings]


@pytest.mark.parametrize("op", sorted(ops._alerts()))
def test_the_audit_sees_each_op_on_the_cpu(op):
    assert op in findings_of(op, "cpu", audit=True)
    assert op not in findings_of(op, "cpu", audit=True, allow=[op])


@pytest.mark.gpu
@pytest.mark.parametrize("op", sorted(ops._alerts()))
def test_each_op_of_the_audit_alerts_on_cuda(op):
    assert op in findings_of(op, "cuda")


def test_the_audit_heeds_arguments():
    x = torch.rand(3, 4, requires_grad=True)
    with samestep.deterministic(audit=True) as guard:
        F.cross_entropy(x, torch.tensor([0, 1, 2])).backward()
        torch.tensor([1, 2]).cumsum(0).bincount()
        F.embedding_bag(torch.tensor([[0, 1]]), x).sum().backward()
    assert guard.findings == []


def test_the_table_matches_torchs_own_documentation():
    text = torch.use_deterministic_algorithms.__doc__
    listed = re.split(r"\n\s*In addition", text.split("operations will throw a")[1])[0]
    entries = [" ".join(entry.split()) for entry in re.split(r"\n\s*\* ", listed)[1:]]
    documented = set()
    for entry in entries:
        if "CUDA" in entry or not re.search("MPS|ROCm|XPU", entry):
            documented |= {re.match(r":\w+:`([\w.]+)`", entry)[1].split(".")[-1]}
            documented |= set(re.findall(r"- ``(\w+)``", entry))
    assert len(documented) > 15
    assert {name for names in ops._alerts().values() for name in names.split()} == documented


@pytest.mark.parametrize(
    ("workspace", "started", "nccl", "expected"),
    [
        (None, False, False, []),
        (":16:8", True, False, []),
        (None, True, False, ["is missing, and CUDA has started: it is too late"]),
        (":1:1", True, True, ["is :1:1, not", "before the guard"]),
    ],
)
def test_what_is_reported_of_the_gpu_setup(workspace, started, nccl, expected):
    findings = [reason for _, reason, _, _ in ops._gpu_findings(workspace, started, nccl)]
    assert all(words in reason for words, reason in zip(expected, findings, strict=True))


def test_a_wrong_workspace_is_reported_and_replaced():
    code = """import samestep
with samestep.deterministic() as guard:
    print(guard, samestep._native.ops._settings())"""
    output = run(
        sys.executable, "-c", code, CUBLAS_WORKSPACE_CONFIG=":1:1", PYTHONWARNINGS=""
    ).stdout
    assert "is :1:1" in output
    assert '"cublas_workspace":":4096:8"' in output
