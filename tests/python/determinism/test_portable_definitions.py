"""The portable kernels give the very bits of their definitions, and of the known answers."""

import platform
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import samestep
import scalar_model as model
import ulp_errors
from support import BUILD, ROOT, run, torch_threads

ANSWERS = (ROOT / "tests/data/v4/kernels.txt").read_text()
PROGRAM = Path("tests/cpp/determinism/arithmetic")


@pytest.fixture(autouse=True)
def _portable():
    with samestep.deterministic():
        yield


def assert_same_bits(ours, expected):
    for one, right in zip(ours, expected, strict=True):
        right = torch.from_numpy(np.array(right, np.float32)).reshape(one.shape)
        assert one.detach().view(torch.int32).equal(right.view(torch.int32)), (one, right)


def both_ways(function, *inputs):
    """The result and the gradients, and then the gradient of the result that they are for."""
    leaves = [x.clone().requires_grad_() for x in inputs]
    grad = torch.randn((result := function(*leaves)).shape)
    return [result, *torch.autograd.grad(result, leaves, grad)], grad.numpy()


def layouts(x):
    """The same matrix in rows, in columns, and with gaps at an odd address."""
    return x, x.T.contiguous().T, torch.empty(len(x), 2 * x.shape[1] + 1)[:, 1::2].copy_(x)


@pytest.mark.parametrize("length", [1, 7, 32, 33, 1000, 1025, 5000])
def test_sums_in_any_layout(length):
    x, y = torch.randn(3, length), torch.randn(length)
    sums = [model.total(row) for row in x.numpy()]
    spreads = [model.moments(row)[1] / length for row in x.numpy()]
    norms = [np.sqrt(model.total(row * row)) for row in x.numpy()]
    dots = [model.total(row * y.numpy()) for row in x.numpy()]
    for own in layouts(x):
        ours = own.sum(1), own.mean(1), own.var(1, correction=0), own.norm(dim=1), own @ y
        assert_same_bits(ours, [sums, np.array(sums) / length, spreads, norms, dots])
        assert_same_bits([own.sum()], [model.total(x.numpy().flat)])
        assert (own.double() / 3).sum(1).tolist() == [
            model.total(row, float) for row in (x.double() / 3).tolist()
        ]


def test_a_sum_of_three_levels():
    x = torch.randn(1024 * 1024 + 3000)
    assert_same_bits([x.sum()], [model.total(x.numpy())])


@pytest.mark.parametrize(("rows", "depth", "columns"), [(7, 5, 67), (3, 1300, 5), (1, 129, 1)])
def test_products_in_any_layout(rows, depth, columns):
    left, right, bias = torch.randn(rows, depth), torch.randn(depth, columns), torch.randn(columns)
    plain = model.product(left.numpy(), right.numpy())
    added = [
        [model.fma(0.7, b, np.float32(0.3) * x) for x, b in zip(row, bias, strict=True)]
        for row in plain
    ]
    for a in layouts(left):
        for b in layouts(right):
            assert_same_bits([a @ b, torch.addmm(bias, a, b, alpha=0.3, beta=0.7)], [plain, added])


@pytest.mark.parametrize(
    ("inputs", "outputs", "stride", "groups"),
    [(16, 2, 1, 1), (4, 6, 2, 2), (5, 5, 1, 5), (2, 17, 3, 1)],
)
def test_convolutions(inputs, outputs, stride, groups):
    x, w = torch.randn(2, inputs, 7, 6), torch.randn(outputs, inputs // groups, 3, 3)
    convolve = partial(F.conv2d, stride=stride, padding=1, groups=groups)
    for form in (torch.contiguous_format, torch.channels_last):
        ours, grad = both_ways(convolve, x.contiguous(memory_format=form), w)
        assert_same_bits(ours, model.convolution(x.numpy(), w.numpy(), grad, stride, 1, groups))


NARROW = {
    "exp": (model.exp, -110, 88),
    "log": (model.log, 0, 9),
    "tanh": (model.tanh, -3, 3),
    "erf": (model.erf, -5, 5),
    "sigmoid": (model.sigmoid, -20, 20),
    "sqrt": (np.sqrt, 0, 9),
    "rsqrt": (lambda x: 1 / np.sqrt(x), 0, 9),
}


@pytest.mark.parametrize("name", [*NARROW, *model.WIDE])
def test_elementary_functions(name):
    function, low, high = {**NARROW, **model.WIDE}[name]
    x = torch.empty(501).uniform_(low, high)
    expected = [function(one) for one in (x.numpy() if name in NARROW else x.tolist())]
    assert_same_bits([getattr(torch, name)(x)], [expected])


@pytest.mark.parametrize(
    "name", ["gelu", "gelu_tanh", "silu", "mish", "softplus", "elu", "hardswish"]
)
def test_activations(name):
    function = getattr(F, name, partial(F.gelu, approximate="tanh"))
    ours, grad = both_ways(function, x := 3 * torch.randn(301))
    assert_same_bits(ours, zip(*map(getattr(model, name), x.numpy(), grad), strict=True))


def test_arithmetic_that_torch_fuses_on_some_cpus():
    x, y, z = torch.rand(3, 301)
    ours = (
        x.add(y, alpha=0.3),
        x.addcmul(y, z, value=0.3),
        x.addcdiv(y, z, value=0.3),
        x.lerp(y, z),
        x**z,
    )
    k, expected = np.float32(0.3), []
    for a, b, c in zip(x.numpy(), y.numpy(), z.numpy(), strict=True):
        lerp = model.fma(c, b - a, a) if c < 0.5 else model.fma(c - 1, b - a, b)
        power = model.exp64(float(c) * model.log64(float(a)))
        expected.append((model.fma(b, k, a), model.fma(k * b, c, a), a + k * b / c, lerp, power))
    assert_same_bits(ours, zip(*expected, strict=True))


@pytest.mark.parametrize("function", [torch.softmax, torch.log_softmax])
def test_softmax_along_rows_and_columns(function):
    x = 3 * torch.randn(2, 1100)
    for turned in (partial(function, dim=1), lambda x: function(x.T, 0).T):
        ours, grad = both_ways(turned, x)
        rows = map(model.softmax, x.numpy(), grad, [function is torch.log_softmax] * 2)
        assert_same_bits(ours, zip(*rows, strict=True))


def test_layer_norm():
    x, w, b = torch.randn(40, 70), torch.randn(70), torch.randn(70)
    ours, grad = both_ways(lambda x, w, b: F.layer_norm(x, (70,), w, b), x, w, b)
    rows = [
        model.layer_norm(row, w.numpy(), b.numpy(), g, 1e-5)
        for row, g in zip(x.numpy(), grad, strict=True)
    ]
    y, dx, terms = map(np.array, zip(*rows, strict=True))
    assert_same_bits(ours, [y, dx, [*map(model.total, terms.T)], [*map(model.total, grad.T)]])


@pytest.mark.parametrize("form", [torch.contiguous_format, torch.channels_last])
def test_batch_norm(form):
    x, w, b = torch.randn(5, 3, 15, 17).contiguous(memory_format=form), *torch.randn(2, 3)
    ours, grad = both_ways(lambda x, w, b: F.batch_norm(x, None, None, w, b, True), x, w, b)
    for c in range(3):
        given = x[:, c].flatten().numpy(), w.numpy()[c], b.numpy()[c], grad[:, c].flatten()
        own = [one[:, c] if one.dim() == 4 else one[c] for one in ours]
        assert_same_bits(own, model.batch_norm(*given, 1e-5))


def test_attention():
    q, (k, v) = torch.randn(1, 1, 9, 12), torch.randn(2, 1, 1, 150, 12)
    ours, grad = both_ways(partial(F.scaled_dot_product_attention, scale=0.3), q, k, v)
    assert_same_bits(ours, model.attention(*(x[0, 0].numpy() for x in (q, k, v)), grad[0, 0], 0.3))


def test_fused_adamw():
    weight, grad = torch.randn(2, 1100)
    expected = [
        model.adamw(w, g, 0.1, 0.3) for w, g in zip(weight.numpy(), grad.numpy(), strict=True)
    ]
    weight.grad = grad
    torch.optim.AdamW([weight], 0.1, weight_decay=0.3, fused=True).step()
    assert_same_bits([weight], [expected])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.half])
def test_half_precision_is_float32_rounded_once(dtype):
    x, y = (100 * torch.randn(2, 70, 70)).to(dtype)
    for function in (torch.mm, F.gelu, torch.sum, partial(torch.softmax, dim=1), torch.atan2):
        inputs = (x, y) if function in (torch.mm, torch.atan2) else (x / 30,)
        assert function(*inputs).equal(function(*(one.float() for one in inputs)).to(dtype))


def test_the_model_of_threefry_gives_the_published_answers():
    # These are from the known-answer file of Random123, by the authors of the function.
    assert model.threefry((0, 0), (0, 0)) == (0x9D1C5EC6, 0x8BD50731)
    assert model.threefry((0x13198A2E, 0x03707344), (0x243F6A88, 0x85A308D3)) == (
        0xBA3E4725,
        0xF27D669E,
    )


def test_draws():
    def drawn(name, *arguments):
        return getattr(torch.empty(160), name)(
            *arguments, generator=torch.Generator().manual_seed(5)
        )

    # torch's generator is the Mersenne Twister, as NumPy's old one is.
    words = np.random.RandomState(5).randint(2**32, size=160).tolist()
    keyed = [model.keyed_uniform(words[0] << 32 | words[1], i) for i in range(160)]
    assert_same_bits(
        [drawn("uniform_", -1, 2)], [[model.fma(w % 2**24 * 2**-24, 3, -1) for w in words]]
    )
    assert_same_bits(
        [drawn("normal_")], [[model.normal_sixteen(words[i : i + 16]) for i in range(0, 160, 16)]]
    )
    assert_same_bits([drawn("bernoulli_", 0.3)], [[u < np.float32(0.3) for u in keyed]])
    assert_same_bits([drawn("exponential_", 2)], [[-model.log(u) / 2 for u in keyed]])


@pytest.mark.parametrize("name", ["uniform_", "normal_"])
@pytest.mark.parametrize("shape", [(3,), (16,), (5, 7), (2000,)])
def test_these_draws_take_torchs_numbers(name, shape):
    def drawn(**options):
        generator = torch.Generator().manual_seed(5)
        with samestep.deterministic(**options):
            tensors = [
                getattr(x, name)(generator=generator)
                for x in (torch.empty(shape), torch.empty(*shape, 2)[..., 0])
            ]
        return tensors, torch.randint(2**30, (4,), generator=generator)

    torch.testing.assert_close(drawn(portable=True), drawn(portable=False), atol=1e-4, rtol=0)


def test_bernoulli_draws_are_unbiased_and_independent():
    draws = torch.empty(2, 1 << 20).bernoulli_(0.3).double() - 0.3
    lagged = [
        (draws[0] * draws[i].roll(lag)).mean() for i, lag in ((0, 1), (0, 16), (0, 32), (1, 0))
    ]
    # Each is within four standard deviations.
    assert draws.mean().abs() < 4 * 0.46 / 1448 and max(map(abs, lagged)) < 4 * 0.21 / 1024


@pytest.mark.parametrize("name", ulp_errors.FUNCTIONS)
def test_elementary_functions_are_within_2_ulp_on_a_sample(name):
    with torch_threads(1):
        assert ulp_errors.largest_error(name, step=4099)[0] <= ulp_errors.LIMIT


@pytest.mark.parametrize(
    ("width", "threads"), [("plain", 1), ("fma3", 3), ("avx2", 2), ("avx512", 7), ("neon", 2)]
)
def test_known_answers(width, threads):
    flag = {"plain": "", "fma3": " fma ", "avx2": " avx2", "avx512": " avx512dq", "neon": " asimd"}[
        width
    ]
    if flag not in Path("/proc/cpuinfo").read_text():
        pytest.skip(f"this CPU has no {width}")
    assert run(BUILD / PROGRAM / "known_answers", width, threads).stdout == ANSWERS


@pytest.mark.skipif(
    not (shutil.which("aarch64-linux-gnu-g++") and shutil.which("qemu-aarch64")),
    reason="it needs Debian's g++-aarch64-linux-gnu and qemu-user",
)
def test_known_answers_on_arm(tmp_path):
    flags = "SYSTEM_NAME=Linux", "SYSTEM_PROCESSOR=aarch64", "CXX_COMPILER=aarch64-linux-gnu-g++"
    flags += ("EXE_LINKER_FLAGS=-static",)
    run("cmake", "-S", ROOT / PROGRAM, "-B", tmp_path, *(f"-DCMAKE_{flag}" for flag in flags))
    run("cmake", "--build", tmp_path)
    for width in ("plain", "neon"):
        assert run("qemu-aarch64", tmp_path / "known_answers", width, 2).stdout == ANSWERS


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86 has several widths")
def test_wide_code_shares_no_function_with_narrow_code():
    """The linker would keep one copy of it, perhaps with instructions that a CPU lacks."""
    for width in ("fma3", "avx2", "avx512"):
        (file,) = BUILD.glob(f"CMakeFiles/arithmetic_{width}.dir/**/*.o")
        weak = [line for line in run("nm", "-C", file).stdout.splitlines() if " W " in line]
        assert weak and [line for line in weak if f"with_{width}" not in line] == []
