"""Metal that nobody here wrote: the c10/metal headers of the torch wheel, held to torch on the CPU."""

import math

import pytest
import torch

X = torch.rand(128, generator=torch.Generator().manual_seed(0)) * 6 + 0.05
# The header's expm1f reduces its argument with only the leading bits of ln 2, and a faithful run shows that.
LN2_SHORTFALL = math.log(2) - 6.93145752e-1

SPECIAL_FUNCTIONS = {
    "erf(x[i] - 3)": torch.erf(X - 3),
    "erfinv(x[i] / 7)": torch.erfinv(X / 7),
    "log1p(x[i])": torch.log1p(X),
    "expm1f(x[i])": torch.expm1(X.double() + LN2_SHORTFALL * torch.round(X / math.log(2))).float(),
    "digamma(x[i])": torch.digamma(X),
    "log_gamma(x[i])": torch.lgamma(X),
    "i0(x[i])": torch.i0(X),
    "i1(x[i])": torch.special.i1(X),
    "sinc(x[i])": torch.sinc(X),
    "zeta(x[i] + 1.5f, 2.0f)": torch.special.zeta(X + 1.5, 2.0),
    "bessel_j0_forward(x[i])": torch.special.bessel_j0(X),
    "spherical_bessel_j0(x[i])": torch.special.spherical_bessel_j0(X),
    "igamma(2.5f, x[i])": torch.igamma(torch.tensor(2.5), X),
    "floor_divide(int(i) - 64, 5)": torch.floor_divide(torch.arange(128) - 64, 5).float(),
}


@pytest.fixture(scope="module")
def values(evaluate):
    return evaluate([f"c10::metal::{call}" for call in SPECIAL_FUNCTIONS], X, "#include <c10/metal/special_math.h>")


@pytest.mark.parametrize("call", SPECIAL_FUNCTIONS)
def test_special_functions(values, call):
    torch.testing.assert_close(values[f"c10::metal::{call}"], SPECIAL_FUNCTIONS[call])


def test_reductions_over_simd_groups_and_threadgroups(run_snippet):
    body = """
      threadgroup float sums[2], maxima[2];
      y[i] = c10::metal::threadgroup_sum(sums, x[i], i % 64, 64);
      y[128 + i] = c10::metal::threadgroup_max(maxima, x[i], i % 64, 64);
      y[256 + i] = c10::metal::simd_argmax(x[i]).second;
      y[384 + i] = c10::metal::simd_sum(long(i) << 32) >> 32;"""
    sums, maxima, winners, wide_sums = run_snippet(body, X, "#include <c10/metal/reduction_utils.h>", outputs=4)
    torch.testing.assert_close(sums[::64], X.view(2, 64).sum(1))
    assert maxima[::64].equal(X.view(2, 64).amax(1))
    assert winners[::32].equal(X.view(4, 32).argmax(1).float())
    assert wide_sums[::32].equal(torch.arange(128.0).view(4, 32).sum(1))
