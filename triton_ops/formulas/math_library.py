"""The rest of C's math library, for derived formulas. Each takes float32 or float64.

The interpreter has no libdevice, and these keep the tested kernel the same as the compiled one.
"""

from __future__ import annotations

import math

import torch

from triton_ops._runtime.language import jit, tl
from triton_ops.formulas.elementary import (
    INF,
    at_most,
    clamp,
    decay,
    decay_of_square,
    divide,
    expm1,
    log1p,
    maximum,
    polynomial,
    regular_log1p,
    sqrt,
)
from triton_ops.formulas.normal import tail_ratio
from triton_ops.formulas.on_torch import torch_has

_PI = tl.constexpr(math.pi)
_LN2 = tl.constexpr(math.log(2))
_LOG2_E = tl.constexpr(1 / math.log(2))
_ROOT2 = tl.constexpr(math.sqrt(2))
_HALF_LN_2PI = tl.constexpr(math.log(2 * math.pi) / 2)

# These three pairs are from tests/data/fit_coefficients.py.
# fmt: off
_ATAN32 = tl.constexpr((
    -0.3333333173306352, 0.1999973932983558, -0.14278568748210602, 0.11033764115313455,
    -0.08656880430154522, 0.06250169444749563, -0.03587153898204336, 0.013507771427020535,
    -0.002386997316724113,
))
_ATAN64 = tl.constexpr((
    -0.3333333333333333, 0.1999999999999753, -0.14285714285384132, 0.11111111093490827,
    -0.09090908590891934, 0.07692298971033217, -0.06666564699289104, 0.05881506877793656,
    -0.052579733342841106, 0.04737749579527779, -0.04260356632601652, 0.03749486812535247,
    -0.031277189066996385, 0.023696731580048622, -0.015535152475414177, 0.008368931178450162,
    -0.0034958859739163094, 0.0010496035084968515, -0.00019996189377901382, 1.806195461861215e-05,
))
_LGAMMA32 = tl.constexpr((
    0.42278433509846713, -0.10031727463565486, 0.03296498784241912, -0.012384943218388256,
    0.004998996088804245, -0.0021022424319810575, 0.0009125944839177137, -0.0004251541309955558,
    0.0001917396866859988, -5.283973561217694e-05, 2.3881607269246455e-05, -3.85804751925309e-05,
    1.8091513104471092e-05,
))
_LGAMMA64 = tl.constexpr((
    0.42278433509846713, -0.10031730167435392, 0.03296500062115691, -0.012384192193371805,
    0.004998641164627129, -0.0021081308339216706, 0.0009153769240386907, -0.0004057073983775151,
    0.0001825526153982638, -8.309511477709561e-05, 3.816907658276081e-05, -1.7661767658452517e-05,
    8.221234475942905e-06, -3.846858091533014e-06, 1.8113906873056685e-06, -8.54560908975883e-07,
    3.958940459367468e-07, -1.878442644643758e-07, 1.042041826608264e-07, -4.9827532071170234e-08,
    5.910565853507869e-09, -2.7296358592514825e-09, 1.6194359237484174e-08, -7.842557720538356e-09,
    -4.312495770350818e-09, 2.0986002157033107e-09, 1.5746606982777302e-09, -7.639292345836201e-10,
))
_STIRLING32 = tl.constexpr((0.08333331256291478, -0.0027743867241490578, 0.0007085910531350363))
_STIRLING64 = tl.constexpr((
    0.08333333333333333, -0.002777777777767353, 0.0007936507891020488, -0.0005952373063227016,
    0.000841678862598761, -0.0019135564194573535, 0.006266355072207451, -0.02591763548428459,
    0.11229667461420963, -0.41302940091672014, 1.0364376287210755, -1.2591741378706647,
))
# fmt: on
# The series of sin(πr)/r in r², to where it has converged at r = ½.
_SINPI64 = tl.constexpr(
    tuple((-1) ** k * math.pi ** (2 * k + 1) / math.factorial(2 * k + 1) for k in range(11))
)
_SINPI32 = tl.constexpr(getattr(_SINPI64, "value", _SINPI64)[:6])
# The Bernoulli numbers B₂ to B₁₄, for the asymptotic series of ψ and ψ′.
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)
_TRIGAMMA = tl.constexpr(_BERNOULLI)
_DIGAMMA = tl.constexpr(tuple(b / (2 * k) for k, b in enumerate(_BERNOULLI, start=1)))


@jit
def _fitted(x: tl.tensor, SINGLE: tl.constexpr, DOUBLE: tl.constexpr) -> tl.tensor:
    if x.dtype == tl.float32:
        return polynomial(x, SINGLE)
    else:
        return polynomial(x, DOUBLE)


# Signs and rounding.


@torch_has(torch.signbit)
@jit
def signbit(x: tl.tensor) -> tl.tensor:
    if x.dtype == tl.float32:
        return x.to(tl.int32, bitcast=True) < 0
    else:
        return x.to(tl.int64, bitcast=True) < 0


@torch_has(torch.neg)
@jit
def negated(x: tl.tensor) -> tl.tensor:
    """Triton's `-x` is 0 − x, which loses the sign of a zero."""
    return x * -1


@torch_has(torch.copysign)
@jit
def copysign(x: tl.tensor, sign: tl.tensor) -> tl.tensor:
    return tl.where(signbit(sign), negated(tl.abs(x)), tl.abs(x))


@torch_has(torch.trunc)
@jit
def trunc(x: tl.tensor) -> tl.tensor:
    return tl.where(x < 0, tl.ceil(x), tl.floor(x))


@torch_has(torch.round)
@jit
def nearest(x: tl.tensor) -> tl.tensor:
    """The nearest whole number, and the even one at a tie."""
    a = tl.abs(x)
    below = tl.floor(a)
    up = (a - below > 0.5) | ((a - below == 0.5) & _is_odd(below))
    return copysign(tl.where(up, below + 1, below), x)


@jit
def _is_odd(x: tl.tensor) -> tl.tensor:
    return x - 2 * tl.floor(x * 0.5) == 1


@torch_has(torch.fmod)
@jit
def fmod(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Binary long division, in which every step is exact. Compiled, `%` rounds the quotient."""
    rest, divisor = tl.broadcast(tl.abs(x), tl.abs(y))
    defined = (rest < INF) & (divisor > 0)
    bits = tl.where(defined & (rest >= divisor), tl.log2(rest) - tl.log2(divisor), 0.0)
    steps = tl.max(bits.to(tl.int32) + tl.full((1,), 3, tl.int32))
    multiple = divisor
    for _ in range(steps):
        multiple = tl.where(multiple * 2 <= rest, multiple * 2, multiple)
    for _ in range(steps):
        rest = tl.where(rest >= multiple, rest - multiple, rest)
        multiple = tl.where(multiple > divisor, multiple * 0.5, multiple)
    return tl.where(defined, copysign(rest, x), float("nan"))


@torch_has(lambda x, y: torch.div(x, y, rounding_mode="trunc"))
@jit
def integer_quotient(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Unlike Python's, Triton's `//` rounds towards zero."""
    return x // y


@torch_has(torch.fmod)
@jit
def integer_rest(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return x % y


# Exponentials, logarithms and powers.


@torch_has(torch.exp)
@jit
def exp(x: tl.tensor) -> tl.tensor:
    """Compiled for float32, `tl.exp` has an error that grows with |x|."""
    if x.dtype == tl.float32:
        return decay(1.0, maximum(-x, -176.0))
    else:
        return tl.exp(x)


@jit
def _scaled_exp2(r: tl.tensor, n: tl.tensor) -> tl.tensor:
    """2ʳ·2ⁿ in float32, for a whole n. Two factors reach subnormals, which `tl.exp2` flushes."""
    n = clamp(n, -252.0, 252.0).to(tl.int32)
    first, second = ((n >> 1) + 127) << 23, (n - (n >> 1) + 127) << 23
    return tl.exp2(r) * first.to(tl.float32, bitcast=True) * second.to(tl.float32, bitcast=True)


@torch_has(torch.exp2)
@jit
def exp2(x: tl.tensor) -> tl.tensor:
    if x.dtype == tl.float32:
        x = clamp(x, -200.0, 200.0)
        return _scaled_exp2(x - tl.floor(x), tl.floor(x))
    else:
        return tl.exp2(x)


@jit
def _positive_power(a: tl.tensor, y: tl.tensor) -> tl.tensor:
    """aʸ for 0 < a < ∞. With a = 2ᵏ·m and m near 1, y·k is formed without rounding."""
    if a.dtype == tl.float32:
        subnormal = a < 2.0**-125
        bits = tl.where(subnormal, a * 2.0**24, a).to(tl.int32, bitcast=True)
        # The constant holds the bits of √½.
        exponent = (bits - 0x3F3504F3) >> 23
        m = (bits - (exponent << 23)).to(tl.float32, bitcast=True)
        k = tl.where(subnormal, exponent - 24, exponent).to(tl.float32)
        y = clamp(y, -(2.0**40), 2.0**40)
        head = (y.to(tl.int32, bitcast=True) & -4096).to(tl.float32, bitcast=True)
        rest = y * (regular_log1p(m - 1) * _LOG2_E) + (y - head) * k
        n = tl.floor(head * k + rest)
        return _scaled_exp2(clamp((head * k - n) + rest, -2.0, 2.0), n)
    else:
        k = tl.floor(tl.log2(a) + 0.5)
        m = a * tl.exp2(-tl.floor(k * 0.5)) * tl.exp2(tl.floor(k * 0.5) - k)
        y = clamp(y, -(2.0**80), 2.0**80)
        head = (y.to(tl.int64, bitcast=True) & -4096).to(tl.float64, bitcast=True)
        rest = y * tl.log2(m) + (y - head) * k
        n = tl.floor(head * k + rest)
        half = tl.floor(n * 0.5)
        return tl.exp2(clamp((head * k - n) + rest, -2.0, 2.0)) * tl.exp2(half) * tl.exp2(n - half)


@jit
def _any_power(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    a = tl.abs(x)
    found = tl.where((a == 0) == (y > 0), 0.0, INF).to(a.dtype)
    found = tl.where((a == 0) | (a == INF), found, _positive_power(a, y))
    found = tl.where(signbit(x) & _is_odd(y), negated(found), found)
    undefined = (x != x) | (y != y) | ((x < 0) & (a < INF) & (y != tl.floor(y)))
    return tl.where((y == 0) | (x == 1), 1.0, tl.where(undefined, float("nan"), found))


@torch_has(torch.pow)
@jit
def power(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """C's `pow`. Squares and first powers are exact, and quick where y is one number."""
    if len(y.shape) == 0:
        if y == 2:
            found = x * x
        elif y == 1:
            found = x
        else:
            found = _any_power(x, y)
        return found
    else:
        return tl.where(y == 2, x * x, tl.where(y == 1, x, _any_power(x, y)))


@torch_has(torch.pow)
@jit
def integer_power(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """As in PyTorch, a negative exponent gives 0 unless the base is ±1."""
    base, exponent = tl.broadcast(x, tl.abs(y))
    found = base * 0 + 1
    for _ in range(x.dtype.primitive_bitwidth):
        found = tl.where((exponent & 1) != 0, found * base, found)
        base, exponent = base * base, exponent >> 1
    return tl.where((y < 0) & (tl.abs(x) != 1), 0, found).to(x.dtype)


@torch_has(torch.hypot)
@jit
def hypot(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    small, large = at_most(tl.abs(x), tl.abs(y)), maximum(tl.abs(x), tl.abs(y))
    ratio = tl.where(large == 0, 0.0, divide(small, large))
    return tl.where((tl.abs(x) == INF) | (tl.abs(y) == INF), INF, large * sqrt(1 + ratio * ratio))


# Trigonometric and hyperbolic functions.


@torch_has(torch.atan2)
@jit
def atan2(y: tl.tensor, x: tl.tensor) -> tl.tensor:
    small, large = at_most(tl.abs(x), tl.abs(y)), maximum(tl.abs(x), tl.abs(y))
    ratio = tl.where(large == 0, 0.0, tl.where(small == INF, 1.0, divide(small, large)))
    square = ratio * ratio
    angle = ratio + ratio * square * _fitted(square, _ATAN32, _ATAN64)
    angle = tl.where(tl.abs(y) > tl.abs(x), _PI / 2 - angle, angle)
    return copysign(tl.where(signbit(x), _PI - angle, angle), y)


@torch_has(torch.asin)
@jit
def asin(x: tl.tensor) -> tl.tensor:
    return atan2(x, sqrt((1 - x) * (1 + x)))


@torch_has(torch.acos)
@jit
def acos(x: tl.tensor) -> tl.tensor:
    return atan2(sqrt((1 - x) * (1 + x)), x)


@jit
def _half_exp(a: tl.tensor) -> tl.tensor:
    """eᵃ/2, which is finite a little further out than eᵃ."""
    root = exp(a * 0.5)
    return root * 0.5 * root


@torch_has(torch.sinh)
@jit
def sinh(x: tl.tensor) -> tl.tensor:
    a = tl.abs(x)
    rise, half = expm1(a), _half_exp(a)
    return copysign(tl.where(a < 1, 0.5 * (rise + rise / (rise + 1)), half - 0.25 / half), x)


@torch_has(torch.cosh)
@jit
def cosh(x: tl.tensor) -> tl.tensor:
    half = _half_exp(tl.abs(x))
    return half + 0.25 / half


@torch_has(torch.asinh)
@jit
def asinh(x: tl.tensor) -> tl.tensor:
    a = tl.abs(x)
    near = log1p(a + a * a / (1 + sqrt(1 + a * a)))
    return copysign(tl.where(a < 2.0**28, near, tl.log(a) + _LN2), x)


@torch_has(torch.acosh)
@jit
def acosh(x: tl.tensor) -> tl.tensor:
    excess = x - 1
    near = tl.where(x < 1, float("nan"), log1p(excess + sqrt(excess * (x + 1))))
    return tl.where(x < 2.0**28, near, tl.log(x) + _LN2)


@torch_has(torch.atanh)
@jit
def atanh(x: tl.tensor) -> tl.tensor:
    a = tl.abs(x)
    return copysign(0.5 * log1p(2 * a / (1 - a)), x)


# Special functions.


@torch_has(torch.erfc)
@jit
def erfc(x: tl.tensor) -> tl.tensor:
    a = at_most(tl.abs(x), 28.0)
    tail = decay_of_square(2 * tail_ratio(a * _ROOT2), a, 1.0)
    return tl.where(x < 0, 2 - tail, tail)


@jit
def _sinpi(r: tl.tensor) -> tl.tensor:
    """sin(πr) for |r| ≤ ½."""
    return r * _fitted(r * r, _SINPI32, _SINPI64)


@torch_has(torch.lgamma)
@jit
def lgamma(x: tl.tensor) -> tl.tensor:
    """Exactly 0 at 1 and 2. Below 0 it comes from the reflection formula."""
    a = tl.abs(x)
    log = tl.log(a)
    # Below 1, Γ(a) = Γ(a + 1)/a.
    past_one, past_two = tl.where(a < 1, a, a - 1), tl.where(a < 1, a - 1, a - 2)
    near = past_one * past_two * _fitted(past_two, _LGAMMA32, _LGAMMA64)
    inverse = 1 / a
    remainder = inverse * _fitted(inverse * inverse, _STIRLING32, _STIRLING64)
    far = (a - 0.5) * (log - 1) + (remainder + (_HALF_LN_2PI - 0.5))
    positive = tl.where(a < 1, near - log, tl.where(a <= 3, near, far))
    reflected = -tl.log(_sinpi(tl.abs(a - nearest(a))) * (1 / _PI)) - log - positive
    # Beside 0 the two sides agree, and a subnormal would lose its bits in the sine.
    found = tl.where(x < -(2.0**-60), reflected, positive)
    return tl.where((a == INF) | ((x <= 0) & (x == tl.floor(x))), INF, found)


@jit
def _shifted_sum(a: tl.tensor, SQUARED: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """a + n for an n at which the asymptotic series have converged, and Σ 1/(a + k) for k < n."""
    STEPS: tl.constexpr = 4 if a.dtype == tl.float32 else 12
    total = tl.zeros_like(a)
    for k in tl.static_range(STEPS - 1, -1, -1):
        term = 1 / (a + k)
        if SQUARED:
            term *= term
        total += term
    return a + STEPS, total


@torch_has(torch.digamma)
@jit
def digamma(x: tl.tensor) -> tl.tensor:
    far, passed = _shifted_sum(tl.where(x < 0, 1 - x, x), False)
    inverse = 1 / far
    square = inverse * inverse
    found = tl.log(far) - (0.5 * inverse + square * polynomial(square, _DIGAMMA)) - passed
    r = x - nearest(x)
    reflected = tl.where(r == 0, float("nan"), found - _sinpi(0.5 - tl.abs(r)) * _PI / _sinpi(r))
    return tl.where(x < 0, reflected, tl.where(x == 0, negated(1 / x), found))


@torch_has(lambda x: torch.polygamma(1, x))
@jit
def trigamma(x: tl.tensor) -> tl.tensor:
    far, passed = _shifted_sum(tl.where(x < 0, 1 - x, x), True)
    inverse = 1 / far
    square = inverse * inverse
    found = passed + inverse + square * (0.5 + inverse * polynomial(square, _TRIGAMMA))
    pole = _PI / _sinpi(x - nearest(x))
    return tl.where(x < 0, pole * pole - found, found)
