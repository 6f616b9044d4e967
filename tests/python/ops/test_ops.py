import sys

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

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


def test_digests_that_are_taken_together_are_those_of_each_tensor():
    generator = torch.Generator().manual_seed(0)
    # The large ones cross the chunks of 32 MiB, and one ends where a chunk does.
    sizes = [0, 1, 7, 8, 9, 0, (32 << 20) - 40, 70 << 20, 3, 0]
    tensors = [torch.randint(256, (n,), generator=generator, dtype=torch.uint8) for n in sizes]
    tensors += [torch.randn(3, 5, generator=generator).t(), tensors[4][1:], torch.tensor(True)]
    for some in (tensors, tensors[:1], tensors[:7], []):
        assert ops._digest_together(some) == [ops.digest(tensor).item() for tensor in some]


class Kernels(TorchDispatchMode):
    """Lists the ops that are not views, each of which is at least one launch on a GPU."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        if op.namespace == "samestep":
            with self:
                return op.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *arguments)
        self.names += [] if op.is_view else [op.overloadpacket.__name__]
        return op(*arguments, **options or {})


def test_the_kernels_and_waits_of_digests_do_not_grow_with_the_tensors():
    def kernels(count):
        tensors = [torch.ones(5, i + 1) for i in range(count)]
        with Kernels() as seen:
            ops._digest_together(tensors)
        return seen.names

    few, many = kernels(2), kernels(300)
    assert few == many and 10 < len(many) <= 40
    # The host waits for a device where it reads a number, a size or a copy of a result.
    waits = [name for name in many if name in ("_local_scalar_dense", "nonzero", "copy_")]
    assert waits == ["copy_"] == many[-1:]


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
    assert "ImportError: samestep has no library for torch 2.99.0" in message
    assert "Run `samestep build`" in message


def test_only_public_symbols_are_exported():
    lines = run("nm", "-DC", "--defined-only", samestep._native.library_path).stdout.splitlines()
    assert all("samestep" in line for line in lines)
    assert any("random_order" in line for line in lines)
    assert not any(
        name in line
        for line in lines
        for name in ("samestep::Reduction::", "Record::", "samestep::Peers::")
    )
