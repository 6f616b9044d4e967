// The coefficients of elementary.h, the constant one first in each table.
// scripts/fit_polynomials.py has computed them.
#pragma once

#include <array>

// NOLINTBEGIN(modernize-use-std-numbers): a coefficient may be near a famous number.
namespace samestep::arithmetic {

/// e^r, for r within half of ln 2.
inline constexpr std::array kExp = {0x1p+0F,        0x1p+0F,        0x1.fffffcp-2F, 0x1.55549p-3F,
                                    0x1.5558f6p-5F, 0x1.123a98p-7F, 0x1.6a22bap-10F};

/// (log(1 + f) - f) / f^2, for f from -0.293 to 0.415.
inline constexpr std::array kLog = {-0x1.fffff8p-2F, 0x1.55555p-2F,   -0x1.00043p-2F,
                                    0x1.99a3b4p-3F,  -0x1.542562p-3F, 0x1.2275e4p-3F,
                                    -0x1.0f4e4ep-3F, 0x1.0832e8p-3F,  -0x1.377f7cp-4F};

/// (tanh(x) - x) / x^3, in x^2, for x up to 0.625.
inline constexpr std::array kTanh = {-0x1.555534p-2F, 0x1.11075ep-3F, -0x1.b842f8p-5F,
                                     0x1.524de8p-6F, -0x1.7682bap-8F};

/// erf(x) / x - 1, in x^2, for x up to 1.
inline constexpr std::array kErfNear = {0x1.06eba8p-3F,  -0x1.81273ep-2F, 0x1.ce2d2p-4F,
                                        -0x1.b7fbb2p-6F, 0x1.5419e8p-8F,  -0x1.a48596p-11F,
                                        0x1.4ae3e8p-14F};

/// log(erfc(x)), in x - 1, for x from 1 to 4.
inline constexpr std::array kErfFar = {-0x1.d97fcp+0F, -0x1.51c9aap+1F, -0x1.afad36p-1F,
                                       -0x1.53f9p-5F,  0x1.4418cap-7F,  -0x1.dea99ep-10F,
                                       0x1.850abep-13F};

/// erfc(x) * e^(x^2) / t, in t - 1/2, where t = 2 / (2 + x), for x up to 10.5.
inline constexpr std::array kErfc = {
    0x1.058671c4fe56dp-1,  0x1.5fd386c8fb6c6p-1,  0x1.1e2dd7be8ffb4p-1, 0x1.2a8825181810bp-3,
    -0x1.6058a0e92bbb8p-3, -0x1.a873f56d75edap-4, 0x1.9157ad128a57bp-4, 0x1.b58a2bae86334p-5,
    -0x1.36bf0a9fac10bp-4, -0x1.a08a906ed6f31p-7, 0x1.298c3bd4006a1p-5};

/// erfinv(x) / x, in d - 1, where d^2 = -log(1 - x^2) < 4.
inline constexpr std::array kErfinvNear = {
    0x1.209b9bb0f546ap+0,  0x1.fb8fcc70a2acdp-2,   0x1.0f3121038cfc9p-2,   -0x1.072eaa36f859p-9,
    -0x1.735c37674f09fp-6, -0x1.423e75205f65dp-7,  0x1.71ee114b5eb74p-9,   0x1.85e423e8b1a62p-9,
    0x1.676af36ec0192p-12, -0x1.301cbfcb003d5p-11, -0x1.06d47a44230e5p-12, 0x1.e4d7d61b4e98ap-15,
    0x1.740a5a5352f55p-15};

/// The same in d - 3, for d from 2 to 4.
inline constexpr std::array kErfinvFar = {
    0x1.6a9efbd56a24dp+1,   0x1.006dca851cbap+0,   0x1.358327fb4e883p-7,   -0x1.f4f2effbfb0fp-8,
    0x1.748a1accb2b9fp-8,   -0x1.d260e76caa7b3p-9, 0x1.85f7cbbdae721p-10,  -0x1.3d9e41cc980c9p-13,
    -0x1.33cb3cab7b836p-12, 0x1.bb8096af5bf59p-13, -0x1.0edee2fbaeab1p-15, -0x1.033b595117741p-15,
    0x1.ada46f33a8352p-17};

/// (e^r - 1) / r.
inline constexpr std::array kExpSeries = {0x1p+0,
                                          0x1p-1,
                                          0x1.5555555555555p-3,
                                          0x1.5555555555555p-5,
                                          0x1.1111111111111p-7,
                                          0x1.6c16c16c16c17p-10,
                                          0x1.a01a01a01a01ap-13,
                                          0x1.a01a01a01a01ap-16};

/// 2 * atanh(s) / s, in s^2.
inline constexpr std::array kLogSeries = {0x1p+1,
                                          0x1.5555555555555p-1,
                                          0x1.999999999999ap-2,
                                          0x1.2492492492492p-2,
                                          0x1.c71c71c71c71cp-3,
                                          0x1.745d1745d1746p-3,
                                          0x1.3b13b13b13b14p-3};

/// sin(x) / x, in x^2.
inline constexpr std::array kSinSeries = {0x1p+0,
                                          -0x1.5555555555555p-3,
                                          0x1.1111111111111p-7,
                                          -0x1.a01a01a01a01ap-13,
                                          0x1.71de3a556c734p-19,
                                          -0x1.ae64567f544e4p-26,
                                          0x1.6124613a86d09p-33};

/// atan(z) / z, in z^2.
inline constexpr std::array kAtanSeries = {0x1p+0,
                                           -0x1.5555555555555p-2,
                                           0x1.999999999999ap-3,
                                           -0x1.2492492492492p-3,
                                           0x1.c71c71c71c71cp-4,
                                           -0x1.745d1745d1746p-4,
                                           0x1.3b13b13b13b14p-4,
                                           -0x1.1111111111111p-4,
                                           0x1.e1e1e1e1e1e1ep-5,
                                           -0x1.af286bca1af28p-5};

/// 1 / (2 pi), as a sum of numbers with 28 bits each.
inline constexpr std::array kTurnPieces = {0x1.45f306cp-3,  0x1.c9c882ap-31,  0x1.4fe13a8p-61,
                                           0x1.f47d4dp-88,  0x1.bb81b6cp-115, 0x1.4acc9ep-145,
                                           0x1.0e4107cp-172};

}  // namespace samestep::arithmetic
// NOLINTEND(modernize-use-std-numbers)
