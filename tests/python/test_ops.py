import sys

import numpy as np
import pytest
import torch

import reference
import samestep
from support import randperm, run

ops = torch.ops.samestep


@pytest.mark.parametrize("order", ["torch", "stateless"])
def test_indices_pass_opcheck_and_compile(order):
    torch.library.opcheck(ops.indices.default, (100, -1, 2, 10, 20, order))

    def lookup(data, start):
        return data[ops.indices(100, 5, 0, start, 8, order)], ops.digest(data)

    compiled, data = torch.compile(lookup, fullgraph=True, backend="aot_eager"), torch.randn(100)
    for start in (0, 8, 16):
        assert all(map(torch.equal, compiled(data, start), lookup(data, start)))


def test_indices_are_randperms_and_do_not_depend_on_threads():
    assert ops.indices(50, 40, 2, 10, 30).tolist() == randperm(50, 42)[10:40]
    assert ops.indices(50, 0, 0, 50, 0).shape == (0,)
    whole = ops.indices(10**6, 1, 0, 5, 10**6 - 5, "stateless")
    with samestep.deterministic(threads=1):
        assert torch.equal(whole, ops.indices(10**6, 1, 0, 0, 10**6, "stateless")[5:])


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((0, 0, 0, 0, 0), "size.*got 0"),
        ((9, 0, -1, 0, 1), "epoch.*got -1"),
        ((9, 0, 0, 5, 5), "count.*got 5"),
        ((9, 0, 0, 0, 1, "best"), '"best".*stateless'),
        ((2**50, 0, 0, 0, 1), "GiB.*stateless"),
        ((2**50, 0, 0, 0, 2**50, "stateless"), "GiB.*fewer"),
    ],
)
def test_indices_refuse(arguments, words):
    with pytest.raises(ValueError, match=words) as error:
        ops.indices(*arguments)
    assert "frame #" not in str(error.value)


def test_digest_passes_opcheck_and_equals_the_reference():
    torch.library.opcheck(ops.digest.default, (torch.randn(3, 4, requires_grad=True),))
    array = np.random.default_rng(0).random((5, 7))
    assert ops.digest(torch.from_numpy(array).t()).item() % 2**64 == reference.digest(array.T)


def dense_dtypes():
    kinds = {value for value in vars(torch).values() if isinstance(value, torch.dtype)}
    return sorted((kind for kind in kinds if not str(kind).startswith("torch.q")), key=str)


@pytest.mark.parametrize("dtype", dense_dtypes(), ids=str)
def test_digest_covers_every_dtype_on_both_paths(dtype):
    raw = torch.randint(2, (6, 5 * dtype.itemsize), dtype=torch.uint8)
    changed = raw.clone()
    changed[2, 0] ^= 1
    whole = raw.view(dtype)
    assert ops.digest(whole) == ops._digest_on_device(whole) != ops.digest(changed.view(dtype))
    assert ops.digest(whole[::2]) == ops.digest(raw[::2].contiguous().view(dtype))


def test_digest_sees_through_lazy_views():
    value = torch.randn(4, dtype=torch.complex64)
    assert ops.digest(value.conj()) == ops.digest(value.conj().resolve_conj()) != ops.digest(value)
    assert ops.digest(torch.ones(1).expand(5)) == ops.digest(torch.ones(5))
    assert ops.digest(torch.ones(2, 3)) != ops.digest(torch.ones(3, 2))


def test_the_library_alone_gives_the_ops():
    code = """import sys, torch
torch.ops.load_library(sys.argv[1])
print(torch.ops.samestep.indices(5, 1, 0, 0, 5).tolist())"""
    assert run(sys.executable, "-c", code, samestep._native.library_path).stdout.strip() == str(
        randperm(5, 1)
    )


def test_another_torch_is_an_import_error():
    code = "import torch; torch.__version__ = '2.99.0'; import samestep"
    message = run(sys.executable, "-c", code, status=1).stderr
    assert "ImportError: samestep was built for torch" in message
    assert "--no-build-isolation" in message


def test_only_public_symbols_are_exported():
    lines = run("nm", "-DC", "--defined-only", samestep._native.library_path).stdout.splitlines()
    assert all("samestep" in line for line in lines)
    assert any("random_order" in line for line in lines)
    assert not any(
        name in line
        for line in lines
        for name in ("samestep::Reduction::", "Record::", "samestep::Peers::")
    )
