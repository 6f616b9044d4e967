"""clip_grad_norm_ against torch's, and against exact arithmetic."""

import math
from fractions import Fraction

import pytest
import torch

import samestep


def holding(*gradients):
    parameters = [torch.zeros(g.shape, dtype=g.dtype, requires_grad=True) for g in gradients]
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient.clone()
    return parameters


@pytest.mark.parametrize("norm_type", [1, 2, "inf"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.complex64])
@pytest.mark.parametrize("max_norm", [0.5, 1e9])
def test_it_agrees_with_torch(norm_type, dtype, max_norm):
    gradients = [torch.randn(shape, dtype=dtype) * 3 for shape in ((), (300, 7), (5,))]
    ours, theirs = holding(*gradients), holding(*gradients)
    norm = samestep.clip_grad_norm_([*ours, torch.ones(1), ours[0]], max_norm, norm_type)
    expected = torch.nn.utils.clip_grad_norm_(theirs, max_norm, norm_type)
    torch.testing.assert_close(norm.to(expected.dtype), expected)
    torch.testing.assert_close([p.grad for p in ours], [p.grad for p in theirs])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("size", [1e-30, 1, 1e30])
def test_the_norm_is_the_one_in_the_formats_page(dtype, size):
    values = (torch.randn(999) * torch.randn(999).exp() * size).to(dtype)
    largest = values.abs().max().item()
    whole = sum(math.floor(Fraction((v * (1 / largest)) ** 2) * 2**60) for v in values.tolist())
    digits = whole >> 60, (whole >> 30) % 2**30 / 2**30, whole % 2**30 / 2**60
    expected = math.sqrt(digits[0] + digits[1] + digits[2]) * largest
    # One float64 gradient makes the result float64, so that no bit is rounded away.
    wide = torch.zeros(1, dtype=torch.float64)
    assert samestep.clip_grad_norm_(holding(values, wide), math.inf).item() == expected
    assert expected == pytest.approx(values.double().norm().item(), rel=1e-13)


def test_no_cut_or_sequence_or_thread_count_changes_a_bit():
    values, wide = torch.randn(5_000_000), torch.zeros(1, dtype=torch.float64)
    norms = set()
    for threads, pieces in [
        (1, [values]),
        (2, values.flip(0).split(99_991)),
        (2, [values.view(50, -1).T]),
    ]:
        with samestep.deterministic(threads=threads):
            norms.add(samestep.clip_grad_norm_(holding(*pieces, wide), 1).item())
    assert len(norms) == 1


def test_sparse_zero_and_missing_gradients():
    table = torch.nn.Embedding(5, 1, sparse=True)
    table(torch.tensor([1, 1, 1, 4, 4, 4, 4])).sum().backward()
    assert samestep.clip_grad_norm_(table.parameters(), 2.5) == 5
    torch.testing.assert_close(table.weight.grad.to_dense()[:, 0], torch.tensor([0, 1.5, 0, 0, 2]))
    assert samestep.clip_grad_norm_(holding(torch.zeros(3), torch.zeros(0)), 1) == 0
    assert samestep.clip_grad_norm_([], 1) == 0


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_norm_that_is_not_finite(bad, dtype):
    parameters = holding(torch.ones(2, dtype=dtype), torch.tensor([1, -bad], dtype=dtype))
    with pytest.raises(RuntimeError, match=f"norm is -?{bad}"):
        samestep.clip_grad_norm_(parameters, 1, error_if_nonfinite=True)
    assert parameters[0].grad.tolist() == [1, 1]
    assert str(samestep.clip_grad_norm_(parameters, 1).item()) == str(bad)


def test_it_refuses():
    for arguments, kind, words in [
        ((holding(torch.ones(1)), -1), ValueError, "got -1"),
        ((holding(torch.ones(1)), 1, 3), ValueError, "got 3"),
        ((holding(torch.ones(1)), None), TypeError, "None"),
        ((torch.nn.Linear(1, 1), 1), TypeError, r"model\.parameters"),
    ]:
        with pytest.raises(kind, match=words):
            samestep.clip_grad_norm_(*arguments)
