"""Each stand-in beside torch's own kernel, on seeded random shapes, strides and options."""

import random
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import samestep
from support import ALERTS, DEVICES

aten = torch.ops.aten
pytestmark = pytest.mark.filterwarnings("ignore:.*(in beta|reduce argument of torch.scatter)")


class Draw(random.Random):
    """Draws a call's arguments. The tensors do not depend on the device or the dtype."""

    def __init__(self, seed, device="cpu", dtype=torch.float64, most=9):
        super().__init__(seed)
        self.device, self.dtype, self.most = device, dtype, most
        self.generator = torch.Generator().manual_seed(seed)

    def flip(self):
        return self.random() < 0.5

    def sizes(self, count, least=1):
        return [self.randint(least, max(least, self.most)) for _ in range(count)]

    def strided(self, tensor):
        """The same values: contiguous, channels-last, transposed, or with gaps."""
        kind = self.randrange(4) if tensor.dim() > 1 else 0
        if kind == 1:
            return tensor.movedim(1, -1).contiguous().movedim(-1, 1)
        if kind == 2:
            return tensor.transpose(0, -1).contiguous().transpose(0, -1)
        return torch.stack([tensor, tensor], -1)[..., 0] if kind == 3 else tensor

    def values(self, *shape):
        values = torch.randn(shape, generator=self.generator, dtype=torch.float64)
        return self.strided(values.to(self.device, self.dtype))

    def indices(self, end, *shape):
        return self.strided(torch.randint(end, shape, generator=self.generator).to(self.device))

    def image(self, dimensions, least=1, batched=False):
        batch = [self.randint(1, 2)] if batched or self.flip() else []
        # Many channels take another path than few.
        channels = self.choice([1, 3, 17] if self.most > 4 else [1, 2])
        return self.values(*batch, channels, *self.sizes(dimensions, least))


def adaptive(function, dimensions):
    def draw(d):
        size = d.sizes(dimensions, least=2)
        return (lambda x: function(x, size)), d.image(dimensions)

    return draw


def window(d):
    kernel = [d.randint(1, 3) for _ in range(d.choice([1, 3]))]
    stride = d.choice([[], [d.randint(1, 3) for _ in range(3)]])
    return kernel, stride, [d.randint(0, k // 2) for k in kernel]


def avg_pool3d(d):
    options = (*window(d), d.flip(), d.flip(), d.choice([None, None, 5]))
    return (lambda x: aten.avg_pool3d(x, *options)), d.image(3, least=3)


def max_pool3d(d):
    options = (*window(d), [d.randint(1, 2)], d.flip())
    return (lambda x: aten.max_pool3d_with_indices(x, *options)[0]), d.image(3, 5, batched=True)


def fractional(function, dimensions):
    def draw(d):
        x = d.image(dimensions, least=4, batched=True)
        samples = d.values(*x.shape[:2], dimensions).sigmoid().clamp(max=0.9).contiguous()
        return (lambda x: function(x, 2, 2, _random_samples=samples)), x

    return draw


def unpool(dimensions):
    def draw(d):
        x = d.image(dimensions)
        size, plane = [2 * n for n in x.shape[-dimensions:]], x.shape[-dimensions:].numel()
        # Without repeated indices, torch's own result is well defined.
        places = d.values(*x.shape[:-dimensions], plane << dimensions).double().argsort(stable=True)
        places = places[..., :plane].reshape(x.shape).contiguous()
        if dimensions == 2:
            return (lambda x: aten.max_unpool2d(x, places, size)), x
        return (lambda x: aten.max_unpool3d(x, places, size, [2] * 3, [0] * 3)), x

    return draw


def resize(op, dimensions):
    def draw(d):
        x, corners = d.image(dimensions, least=2, batched=True), d.flip()
        size, factors = d.sizes(dimensions, least=2), None
        if d.flip():
            # Where 1.05 keeps a size, torch's antialiased backward pass fails gradcheck itself.
            near_one = 1 if "_aa" in str(op) else 1.05
            size, factors = None, [d.choice([0.6, 1, near_one, 1.7, 2, 3]) for _ in size]
        return (lambda x: op(x, size, corners, factors)), x

    return draw


def pad(op, dimensions, reflects):
    def draw(d):
        x = d.image(dimensions, least=3)
        sizes = reversed(x.shape[-dimensions:])
        padding = [d.randint(-1, n - 1 if reflects else n + 2) for n in sizes for _ in range(2)]
        return (lambda x: op(x, padding)), x

    return draw


def grid_sample(op, dimensions):
    def draw(d):
        x = d.image(dimensions, batched=True)
        grid = d.values(len(x), *d.sizes(dimensions), dimensions) * d.choice([0.5, 2])
        options = d.randrange(3 if dimensions == 2 else 2), d.randrange(3), d.flip()
        return (lambda x, grid: op(x, grid, *options)), x, grid

    return draw


def nll_loss(d):
    x = d.image(2, batched=True)
    target = d.indices(x.shape[1], len(x), *x.shape[2:]).clone()
    ignored = d.choice([-100, 0, 255]) if x.shape[1] > 1 and target.numel() > 1 else -100
    target[d.indices(4, *target.shape) == 0] = ignored
    target[0, 0, 0] = x.shape[1] - 1
    weight = d.values(x.shape[1]).abs() + 0.1 if d.flip() else None
    options = {"ignore_index": ignored, "reduction": d.choice(["mean", "sum"])}
    return (lambda x: F.nll_loss(x.contiguous(), target, weight, **options)), x


def bincount(d):
    count, least = d.randint(0, 99), d.choice([0, 20])
    numbers, weights = d.indices(9, count).to(d.choice([torch.int64, torch.uint8])), d.values(count)
    return (lambda: numbers.bincount(weights, least),)


def histc(d):
    x, bins, limits = d.image(2), d.randint(1, 20), d.choice([(0, 0), (-1, 1), (-0.25, 3)])
    x = (x * 4).round() / 4 if d.flip() else x
    return (lambda: x.histc(bins, *limits),)


def scatter_arguments(d):
    target = d.values(*d.sizes(d.randint(1, 3)))
    dim = d.randrange(-target.dim(), target.dim())
    shape = [d.randint(1, n) for n in target.shape]
    shape[dim] = d.randint(1, 2 * d.most)
    index = d.indices(target.shape[dim], *shape)
    if d.flip():
        slices = target.movedim(dim, -1).shape[:-1]
        index = d.indices(target.shape[dim], shape[dim]).expand(*slices, -1).movedim(-1, dim)
    return target, dim, index, d.values(*index.shape)


def scatter_reduce(d):
    (target, dim, index, source), options = scatter_arguments(d), {"include_self": d.flip()}
    op = d.choice([torch.scatter_reduce, lambda x, *a, **k: x.clone().scatter_reduce_(*a, **k)])
    return (lambda x, y: op(x, dim, index, y, "prod", **options)), target, source


def scatter(d):
    target, dim, index, source = scatter_arguments(d)
    source, out = F.pad(source, (0, 2)), target.new_empty(0)
    return d.choice(
        [
            (lambda: target.clone().scatter_(dim, index, source, reduce="multiply"),),
            (
                lambda: torch.scatter(
                    target, dim, index, source, reduce="multiply", out=out
                ).clone(),
            ),
        ]
    )


def index_reduce(d):
    target = d.values(*d.sizes(d.randint(1, 3)))
    dim = d.randrange(-target.dim(), target.dim())
    index = d.indices(target.shape[dim], d.randint(1, 2 * d.most))
    source = d.values(*target.index_select(dim, index).shape)
    reduce, options = d.choice(["prod", "prod", "mean", "amax", "amin"]), {"include_self": d.flip()}
    op = d.choice([torch.index_reduce, lambda x, *a, **k: x.clone().index_reduce_(*a, **k)])
    return (lambda x, y: op(x, dim, index, y, reduce, **options)), target, source


#: For each op with a stand-in, what draws a function that reaches it, and that function's inputs.
CASES = {
    "_adaptive_avg_pool2d_backward": adaptive(F.adaptive_avg_pool2d, 2),
    "_adaptive_avg_pool3d_backward": adaptive(F.adaptive_avg_pool3d, 3),
    "adaptive_max_pool2d_backward": adaptive(F.adaptive_max_pool2d, 2),
    "adaptive_max_pool3d_backward": adaptive(F.adaptive_max_pool3d, 3),
    "avg_pool3d_backward": avg_pool3d,
    "max_pool3d_with_indices_backward": max_pool3d,
    "fractional_max_pool2d_backward": fractional(F.fractional_max_pool2d, 2),
    "fractional_max_pool3d_backward": fractional(F.fractional_max_pool3d, 3),
    "max_unpool2d": unpool(2),
    "max_unpool3d": unpool(3),
    "upsample_linear1d_backward": resize(aten.upsample_linear1d.vec, 1),
    "upsample_bilinear2d_backward": resize(aten.upsample_bilinear2d.vec, 2),
    "upsample_trilinear3d_backward": resize(aten.upsample_trilinear3d.vec, 3),
    "upsample_bicubic2d_backward": resize(aten.upsample_bicubic2d.vec, 2),
    "_upsample_bilinear2d_aa_backward": resize(aten._upsample_bilinear2d_aa.vec, 2),
    "_upsample_bicubic2d_aa_backward": resize(aten._upsample_bicubic2d_aa.vec, 2),
    "reflection_pad1d_backward": pad(aten.reflection_pad1d, 1, reflects=True),
    "reflection_pad3d_backward": pad(aten.reflection_pad3d, 3, reflects=True),
    "replication_pad1d_backward": pad(aten.replication_pad1d, 1, reflects=False),
    "replication_pad2d_backward": pad(aten.replication_pad2d, 2, reflects=False),
    "replication_pad3d_backward": pad(aten.replication_pad3d, 3, reflects=False),
    "grid_sampler_2d_backward": grid_sample(torch.grid_sampler, 2),
    "grid_sampler_3d_backward": grid_sample(torch.grid_sampler, 3),
    "nll_loss2d_forward": nll_loss,
    "bincount": bincount,
    "histc": histc,
    "scatter": scatter,
    "scatter_reduce": scatter_reduce,
    "index_reduce": index_reduce,
}
# A kernel that is deterministic in this release of torch is not replaced.
OPS = [op for op in CASES if f"aten::{op}" in ALERTS]
NO_GRADIENT = ("bincount", "histc", "scatter")


def stand_ins(**options):
    return samestep.deterministic(stand_ins="all", **options)


def outcome(op, seed, guard, **how):
    """The result of a drawn call, and the gradients of its inputs."""
    d = Draw(seed, **how)
    function, *inputs = CASES[op](d)
    inputs = [x.requires_grad_() for x in inputs]
    with guard:
        result = function(*inputs)
        gradients = torch.autograd.grad(result, inputs, d.values(*result.shape)) if inputs else ()
    return [result.detach(), *gradients]


def test_every_stand_in_has_a_case():
    replaced = {op[6:].rstrip("_") for op, row in ALERTS.items() if row.stand_in}
    # On CUDA, grid_sampler chooses cuDNN for some of its case's draws.
    assert replaced - {"cudnn_grid_sampler_backward"} == set(OPS)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("op", OPS)
def test_it_agrees_with_torchs_kernel(op, device):
    for seed in range(60):
        dtype, error = (torch.float32, 1e-4) if seed % 3 == 0 else (torch.float64, 1e-11)
        how = {"device": device, "dtype": dtype}
        ours, again = (outcome(op, seed, stand_ins(), **how) for _ in range(2))
        torch.testing.assert_close(ours, again, rtol=0, atol=0)
        torchs = outcome(op, seed, nullcontext(), **how)
        torch.testing.assert_close(ours, torchs, rtol=error, atol=error, msg=f"{seed}: {{}}".format)


@pytest.mark.parametrize("op", [op for op in OPS if op not in NO_GRADIENT])
def test_it_passes_gradcheck(op):
    for seed in range(4):
        function, *inputs = CASES[op](d := Draw(seed, most=4))
        # With factors that keep all sizes, torch's backward pass is not that of its forward pass.
        if "upsample" in op and function(*inputs).shape == inputs[0].shape:
            continue
        with stand_ins():
            inputs = [x.requires_grad_() for x in inputs]
            assert torch.autograd.gradcheck(function, inputs, fast_mode=d.most < inputs[0].numel())


def test_antialiasing_that_keeps_one_size_passes_gradcheck():
    x = torch.rand(1, 1, 5, 7, dtype=torch.float64, requires_grad=True)
    resized = partial(F.interpolate, scale_factor=(1.05, 2), mode="bilinear", antialias=True)
    with stand_ins():
        assert torch.autograd.gradcheck(resized, x)


def ops_within(op, guard, seed):
    """The names and arguments of the ops that `op` calls, at any depth."""
    with torch.profiler.profile(record_shapes=True) as profile:
        outcome(op, seed, guard)

    def below(event):
        return [inner for child in event.cpu_children for inner in (child, *below(child))]

    calls = [event for event in profile.events() if event.name.rstrip("_") == f"aten::{op}"]
    return [event for call in calls for event in below(call)]


@pytest.mark.parametrize("op", OPS)
def test_it_replaces_the_kernel_and_uses_no_op_of_the_table(op):
    def harmless(event):
        # These are in the table only with weights, with a reduction, and for a product.
        return (
            (event.name == "aten::bincount" and not event.input_shapes[1])
            or (event.name == "aten::nll_loss2d_forward" and event.concrete_inputs[3] == 0)
            or (event.name == "aten::scatter_" and len(event.input_shapes) == 4)
            or (event.name == "aten::scatter_reduce" and op == "index_reduce" and not sorts)
        )

    differs = False
    for seed in range(4):
        ours = ops_within(op, guard := stand_ins(audit=True), seed)
        sorts = any(event.name == "aten::sort" for event in ours)
        assert [e.name for e in ours if e.name in ALERTS and not harmless(e)] == []
        assert guard.findings == []
        differs |= len(ours) != len(ops_within(op, nullcontext(), seed))
    assert differs


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_is_summed_in_single_precision_even_under_autocast(dtype):
    grad = torch.rand(1, 2, 300, 300, generator=torch.Generator().manual_seed(0)).to(dtype)
    arguments = [300, 300], [1, 2, 3, 3], False
    with stand_ins(), torch.autocast("cpu", dtype):
        ours = aten.upsample_bicubic2d_backward(grad, *arguments)
    torch.testing.assert_close(
        ours, aten.upsample_bicubic2d_backward(grad.double(), *arguments).to(dtype)
    )


def test_an_infinite_gradient_spreads_no_further_than_in_torch():
    x = torch.rand(1, 1, 12, 12, requires_grad=True)
    grid = torch.tensor([[[[0.1, 0.1], [5.0, 5.0], [torch.nan, 0.0]]]])

    def finite(function):
        result = function(x)
        grad = torch.ones_like(result)
        grad[..., 0, :] = torch.inf
        return torch.autograd.grad(result, x, grad)[0].isfinite()

    for function in (
        lambda x: F.adaptive_avg_pool2d(x, 5),
        lambda x: F.grid_sample(x, grid, align_corners=False),
    ):
        with stand_ins():
            ours = finite(function)
        assert ours.equal(finite(function)) and ours.any() and not ours.all()


def test_empty_batches_and_second_derivatives_work():
    x = torch.rand(2, 2, 5, 5, dtype=torch.float64, requires_grad=True)
    functions = [
        lambda x: F.adaptive_avg_pool2d(x, 3),
        lambda x: F.adaptive_max_pool2d(x, 3),
        lambda x: F.interpolate(x, 7, mode="bicubic"),
        lambda x: F.pad(x, (1, 2, 0, 1), "replicate"),
    ]
    with stand_ins():
        for function in functions:
            assert torch.autograd.gradgradcheck(function, x, fast_mode=True)
            assert not torch.autograd.grad(function(x[:0]).sum(), x)[0].any()


def test_bad_arguments_are_refused_as_torch_refuses_them():
    x, index = torch.rand(3, 3), torch.tensor([[0, 1, 3]])
    calls = [
        lambda: x.scatter_reduce(1, index, x, "prod"),
        lambda: x.scatter_reduce(1, -index, x, "prod"),
        lambda: x.scatter_reduce(0, index.repeat(1, 2) % 3, x, "prod"),
        lambda: x.scatter_reduce(0, index % 3, x.double(), "prod"),
        lambda: x.index_reduce(0, index[0], x, "amax"),
        lambda: x.index_reduce(0, index[0, :2], x, "prod"),
        lambda: x.index_reduce(0, index[0] % 3, x, "sum"),
        lambda: (-index[0]).bincount(x[0]),
        lambda: index[0].bincount(x[0, :2]),
        lambda: x.histc(0),
        lambda: x.histc(4, 2, 1),
        lambda: (x / 0).histc(),
        lambda: aten.max_unpool2d(x[None], torch.full((1, 3, 3), 16), [4, 4]),
        lambda: aten.max_unpool2d(x[None], index, [4, 4]),
        lambda: F.nll_loss(x[None, :, None], index[None]),
    ]
    for call in calls:
        for guard in (nullcontext(), stand_ins()):
            with guard, pytest.raises((RuntimeError, IndexError, ValueError)):
                call()


def unpool_once():
    return F.max_unpool2d(torch.ones(1, 1, 1), torch.zeros(1, 1, 1).long(), 2)


def test_they_hold_while_a_guard_that_asks_for_them_lives():
    with samestep.deterministic() as outer:
        with stand_ins(), samestep.deterministic():
            assert unpool_once().sum() == 1
        with pytest.raises(RuntimeError, match='stand_ins="cuda"'):
            unpool_once()
    assert 'stand_ins="cuda"' in outer.findings[0].advice
    with samestep.deterministic(stand_ins="cuda"), pytest.raises(RuntimeError, match='"all"'):
        unpool_once()
    assert "overrides.cpp" not in torch._C._dispatch_dump("aten::max_unpool2d")
    with pytest.raises(ValueError, match="no stand_ins 'gpu'"):
        samestep.deterministic(stand_ins="gpu")


def test_the_audit_lists_what_they_leave():
    numbers = torch.ones(3, dtype=torch.long)
    with samestep.deterministic(audit=True, stand_ins="cuda") as guard:
        numbers.float().histc()
        assert numbers.scatter_reduce(0, numbers, numbers * 2, "prod").tolist() == [1, 8, 1]
    (finding,) = guard.findings
    assert finding.op == "aten::scatter_reduce" and "stand_ins" not in finding.advice


class UNet(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.up = torch.nn.Conv2d(3, 8, 3), torch.nn.Conv2d(16, 4, 1)

    def forward(self, x):
        x = self.down(F.pad(x, (1,) * 4, "replicate")).relu()
        small, places = F.max_pool2d(x, 2, return_indices=True)
        context = F.interpolate(F.adaptive_avg_pool2d(small, 3), 16, mode="bicubic", antialias=True)
        return self.up(torch.cat([F.max_unpool2d(small, places, 2), context], 1))


def train_unet(device, guard):
    torch.manual_seed(0)
    model, x = UNet().to(device), torch.randn(4, 3, 16, 16).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    with guard:
        for _ in range(5):
            optimizer.zero_grad()
            F.cross_entropy(model(x), x.argmax(1)).backward()
            optimizer.step()
    return list(model.parameters())


@pytest.mark.parametrize("device", DEVICES)
def test_a_unet_that_the_guard_stops_trains_with_them(device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    with pytest.raises(RuntimeError, match="does not have a deterministic"):
        train_unet(device, samestep.deterministic(stand_ins=None))
    first, second = (train_unet(device, stand_ins()) for _ in range(2))
    assert all(map(torch.equal, first, second))
    torch.testing.assert_close(first, train_unet(device, nullcontext()), rtol=1e-3, atol=1e-4)
