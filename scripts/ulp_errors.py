"""Measures each portable elementary function's largest error over all float32 inputs.

The reference is torch's float64 kernel. It exits with 1 if an error is above 2 ulp. Name some
functions to measure only those.
"""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

import torch

import samestep

FUNCTIONS = (
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "rsqrt"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh"),
    *("asinh", "acosh", "atanh", "erf", "erfc", "erfinv"),
)
LIMIT = 2
#: So many inputs at a time stay in the cache.
_STRETCH = 1 << 15


def errors(ours: torch.Tensor, exact: torch.Tensor) -> torch.Tensor:
    """Each error in units of the last place. It is infinite where only one of them is NaN."""
    # Keeping only the exponent's bits gives the power of two at or below a number.
    unit = (exact.view(torch.int64) & (0x7FF << 52)).view(torch.float64)
    unit = unit.clamp_(2.0**-126, 2.0**127).mul_(2.0**-23)
    found = ours.double().sub_(exact).abs_().div_(unit)
    if not found.max().isfinite():
        same = (ours == exact.float()) | (ours.isnan() & exact.isnan())
        found = found.nan_to_num_(torch.inf, torch.inf).masked_fill_(same & ~ours.isfinite(), 0)
    return found


def largest_error(name: str, step: int = 1) -> tuple[float, float]:
    """The largest error over every `step`th input, and the input that has it."""
    torch.set_num_threads(1)
    function, worst = getattr(torch, name), (0.0, 0.0)
    offsets = torch.arange(_STRETCH).mul_(step).int()
    with samestep.deterministic():
        for first in range(-(2**31), 2**31, _STRETCH * step):
            x = (offsets + first).view(torch.float32)
            ours = function(x)
            # Most stretches give one constant, NaN, or the input itself. The true functions are
            # monotonic there, so the error is largest at an end, and the slow reference is spared.
            low, high = ours.view(torch.int32).aminmax()
            if low == high or ours.equal(x) or ours.isnan().all():
                x, ours = x[:: _STRETCH - 1], ours[:: _STRETCH - 1]
            found = errors(ours, function(x.double()))
            if (error := found.max().item()) > worst[0]:
                worst = error, x[found.argmax()].item()
    return worst


if __name__ == "__main__":
    names, passed = sys.argv[1:] or FUNCTIONS, True
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        for name, (error, x) in zip(names, pool.map(largest_error, names), strict=True):
            print(f"{name:<8}{error:.3f} ulp at {x!r}", flush=True)
            passed = passed and error <= LIMIT
    sys.exit(0 if passed else 1)
