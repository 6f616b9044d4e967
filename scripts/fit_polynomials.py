"""Prints csrc/determinism/kernels/arithmetic/polynomials.h, to show where its numbers come from.

Those numbers define the bits of users' weights, so the header is not made anew by the build.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import mpmath
from mpmath import erf, erfc, erfinv, exp, log, log1p, mpf, sqrt, tanh

Function = Callable[[Any], Any]
mpmath.mp.dps = 80


def fit(target: Function, weight: Function, low: float, high: float, terms: int) -> list[float]:
    """The polynomial with nearly the least weighted error, by Lawson's reweighted least squares."""
    count = 6 * terms + 40
    nodes = [mpmath.cos(mpmath.pi * (i + 0.5) / count) for i in range(count)]
    points = [(mpf(high) + low + (mpf(high) - low) * node) / 2 for node in nodes]
    rows = [[weight(x) * x**power for power in range(terms)] for x in points]
    wanted = [weight(x) * target(x) for x in points]
    emphasis = [mpf(1)] * count
    for _ in range(12):
        matrix = mpmath.matrix([[e * v for v in r] for e, r in zip(emphasis, rows, strict=True)])
        values = mpmath.matrix([e * v for e, v in zip(emphasis, wanted, strict=True)])
        solution = mpmath.lu_solve(matrix.T * matrix, matrix.T * values)
        errors = [abs(mpmath.fdot(r, solution) - v) for r, v in zip(rows, wanted, strict=True)]
        emphasis = [e * sqrt(d / max(errors)) for e, d in zip(emphasis, errors, strict=True)]
    return [float(value) for value in solution]


def relative_fit(target: Function, low: float, high: float, terms: int) -> list[float]:
    return fit(target, lambda x: 1 / target(x), low, high, terms)


def scaled_erfc(x: Any) -> Any:
    a = 2 / (x + 0.5) - 2
    return erfc(a) * exp(a * a) / (x + 0.5)


def erfinv_ratio(depth: Any) -> Any:
    x = sqrt(1 - exp(-depth * depth))
    return erfinv(x) / x


def turn_pieces() -> list[float]:
    rest, pieces = 1 / (2 * mpmath.pi), []
    for place in range(30, 210, 28):
        pieces.append(mpmath.floor(rest * 2**place) / 2**place)
        rest -= pieces[-1]
    return [float(piece) for piece in pieces]


def table(name: str, comment: str, values: Sequence[float], single: bool = False) -> str:
    if single:
        with mpmath.workprec(24):
            values = [float(mpf(value)) for value in values]
    digits = [value.hex().split("p") for value in map(float, values)]
    numbers = ", ".join(f"{a.rstrip('0').rstrip('.')}p{b}{'F' * single}" for a, b in digits)
    return f"/// {comment}\ninline constexpr std::array {name} = {{{numbers}}};\n"


def main() -> None:
    exp_rest = fit(lambda r: (exp(r) - 1 - r) / r**2, lambda r: r * r / exp(r), -0.347, 0.347, 5)
    log_rest = fit(lambda f: (log1p(f) - f) / f**2, lambda f: f * f / log1p(f), -0.293, 0.415, 9)
    tanh_rest = fit(lambda s: (tanh(sqrt(s)) / sqrt(s) - 1) / s, lambda s: s, 0, 0.391, 5)
    erf_near = fit(lambda s: erf(sqrt(s)) / sqrt(s) - 1, lambda s: 1, 0, 1, 7)
    erf_far = fit(lambda x: log(erfc(x + 1)), lambda x: erfc(x + 1) + 1e-7, 0, 3, 7)
    near = relative_fit(lambda x: erfinv_ratio(x + 1), -1, 1, 13)
    far = relative_fit(lambda x: erfinv_ratio(x + 3), -1, 1, 13)
    sine = [(-1) ** i / math.factorial(2 * i + 1) for i in range(7)]
    tables = [
        table("kExp", "e^r, for r within half of ln 2.", [1, 1, *exp_rest], True),
        table("kLog", "(log(1 + f) - f) / f^2, for f from -0.293 to 0.415.", log_rest, True),
        table("kTanh", "(tanh(x) - x) / x^3, in x^2, for x up to 0.625.", tanh_rest, True),
        table("kErfNear", "erf(x) / x - 1, in x^2, for x up to 1.", erf_near, True),
        table("kErfFar", "log(erfc(x)), in x - 1, for x from 1 to 4.", erf_far, True),
        table(
            "kErfc",
            "erfc(x) * e^(x^2) / t, in t - 1/2, where t = 2 / (2 + x), for x up to 10.5.",
            relative_fit(scaled_erfc, -0.34, 0.5, 11),
        ),
        table("kErfinvNear", "erfinv(x) / x, in d - 1, where d^2 = -log(1 - x^2) < 4.", near),
        table("kErfinvFar", "The same in d - 3, for d from 2 to 4.", far),
        table("kExpSeries", "(e^r - 1) / r.", [1 / math.factorial(i + 1) for i in range(8)]),
        table("kLogSeries", "2 * atanh(s) / s, in s^2.", [2 / (2 * i + 1) for i in range(7)]),
        table("kSinSeries", "sin(x) / x, in x^2.", sine),
        table("kAtanSeries", "atan(z) / z, in z^2.", [(-1) ** i / (2 * i + 1) for i in range(10)]),
        table("kTurnPieces", "1 / (2 pi), as a sum of numbers with 28 bits each.", turn_pieces()),
    ]
    print("// The coefficients of elementary.h, the constant one first in each table.")
    print("// scripts/fit_polynomials.py has computed them.\n#pragma once\n\n#include <array>\n")
    print("// NOLINTBEGIN(modernize-use-std-numbers): a coefficient may be near a famous number.")
    print("namespace samestep::arithmetic {\n", *tables, sep="\n")
    print("}  // namespace samestep::arithmetic\n// NOLINTEND(modernize-use-std-numbers)")


if __name__ == "__main__":
    main()
