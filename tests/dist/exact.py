"""Every family's log density, and the tails of the scalar ones, in mpmath."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import mpmath as mp
import numpy as np
from mpmath import exp, log, log1p, loggamma, pi, sqrt

from bayesdsl import dist
from bayesdsl.dist import transforms


class Case(NamedTuple):
    kinds: str
    """A letter a parameter: "+" is positive, "r" is real, "p" is a probability, and "1" stays near one."""
    make: Callable[..., Any]
    density: Callable[..., Any]
    """Of the value and the parameters."""
    values: list
    tails: Callable[..., Any] | None = None
    """The chances of being at most the value, and above it."""


REALS, POSITIVE, SHARES = [-3.0, 0.0, 1.0, 40.0], [1e-9, 0.3, 1.0, 40.0], [1e-9, 0.3, 0.5, 0.999]
COUNTS, SIGNS = [0, 1, 3, 9], np.array([-1.0, 1.0])
TRIL, PAIRS = np.array([[1.0, 0], [0.5, 2]]), [[0.0, 0], [1, -3]]
SQUARES = [np.eye(2), TRIL @ TRIL.T]
CORRELATIONS = [np.eye(3), np.array([[1, 0.5, 0], [0.5, 1, 0.25], [0, 0.25, 1]])]
PATH = np.array([[0.0, 1], [1, 0]])


def expit(x):
    return 1 / (1 + exp(-x))


def decay(x):
    """exp(-x), where mpmath would need too many digits for the exponent."""
    return exp(-min(x, mp.mpf(10) ** 320))


def grow(x):
    return exp(min(x, 800))


def by_hazard(hazard):
    return -mp.expm1(-min(hazard, 1e6)), decay(hazard)


def normal(x, loc=0, scale=1):
    return -(((x - loc) / scale) ** 2) / 2 - log(scale * sqrt(2 * pi))


def normal_tails(z):
    outer = mp.ncdf(-abs(z)) if abs(z) < 1e20 else decay(z * z / 2) / abs(z) / sqrt(2 * pi)
    return (outer, 1 - outer) if z < 0 else (1 - outer, outer)


def half_normal_tails(z):
    return mp.erf(min(z, 100) / sqrt(2)), 2 * normal_tails(z)[1]


def multivariate_normal(x, covariance):
    x, tril = mp.matrix(list(np.ravel(x))), cholesky(covariance)
    return sum(normal(z) - log(tril[k, k]) for k, z in enumerate(solved(tril, x)))


def cholesky(matrix):
    return mp.cholesky(mp.matrix(np.asarray(matrix).tolist()), tol=0)


def solved(tril, x):
    found = []
    for k in range(len(x)):
        found.append((x[k] - sum(tril[k, j] * found[j] for j in range(k))) / tril[k, k])
    return found


def log_beta(*weights):
    return sum(map(loggamma, weights)) - loggamma(sum(weights))


def gamma(x, a, rate):
    return a * log(rate * x) - rate * x - loggamma(a) - log(x)


def beta(x, a, b):
    return (a - 1) * log(x) + (b - 1) * log1p(-x) - log_beta(a, b)


def student(square, df, size=1):
    return loggamma((df + size) / 2) - loggamma(df / 2) - size * log(df * pi) / 2 - (df + size) / 2 * log1p(square / df)


def arrangements(*counts):
    return loggamma(sum(counts) + 1) - sum(loggamma(count + 1) for count in counts)


def poisson(x, rate):
    return x * log(rate) - rate - loggamma(x + 1)


def binomial(x, n, odds):
    return arrangements(x, n - x) + x * log(odds) - n * log1p(odds)


def negative_binomial(x, n, odds):
    return arrangements(x, n - 1) + x * log(odds) - (n + x) * log1p(odds)


def fraction(first, term, tolerance=1e-30):
    """first + a1 / (b1 + a2 / (b2 + ...)), where term(n) is (an, bn)."""
    value, c, d, n = first, first, 0, 0
    while True:
        before = value
        for n in (n + 1, n + 2):  # noqa: B020
            a, b = term(n)
            c, d = b + a / c, 1 / (b + a * d)
            value *= c * d
        if abs(value / before - 1) < tolerance:
            return value


def gamma_tails(x, a):
    front = exp(a * log(x) - x - loggamma(a))
    if x < a + 30:
        terms = [1 / a]
        while terms[-1] > terms[0] * min(a, 1) / 10**30:
            terms.append(terms[-1] * x / (a + len(terms)))
        below = front * sum(terms)
        return below, 1 - below
    above = front / fraction(x - a + 1, lambda n: (n * (a - n), x - a + 2 * n + 1))
    return 1 - above, above


def beta_tails(odds, a, b):
    if odds > (a + 1) / (b + 1):
        return beta_tails(1 / odds, b, a)[::-1]
    x = odds / (1 + odds)

    def term(n):
        m = n // 2
        return (-(a + m) * (a + b + m) if n % 2 else m * (b - m)) * x / ((a + n - 1) * (a + n)), 1

    below = (
        exp(a * log(odds) - (a + b) * log1p(odds) - log_beta(a, b)) / a / fraction(mp.mpf(1), term, min(a, 1) / 10**30)
    )
    return below, 1 - below


def student_tails(z, df):
    outer = beta_tails(df / z**2, df / 2, mp.mpf(0.5))[0] / 2 if z else mp.mpf(0.5)
    return (outer, 1 - outer) if z < 0 else (1 - outer, outer)


def between(low, high):
    """The log of the chance between two points, from the tails at each."""
    return log(low[1] - high[1] if low[0] > high[1] else high[0] - low[0])


def asymmetric(x, scale, k):
    return (x / k if x < 0 else -x * k) / scale - log(scale * (k + 1 / k))


def asymmetric_tails(x, scale, k):
    outer = decay(-x / k / scale) * k**2 / (1 + k**2) if x < 0 else decay(x * k / scale) / (1 + k**2)
    return (outer, 1 - outer) if x < 0 else (1 - outer, outer)


def wishart(matrix, df, scale, *, inverse=False):
    """Of size two, for a scale matrix that is a multiple of the identity."""
    log_det, trace = log(matrix[0, 0] * matrix[1, 1] - matrix[0, 1] ** 2), np.trace(matrix)
    if inverse:
        log_det, trace, scale = -log_det, trace / exp(log_det), 1 / scale
    normaliser = df * log(2 * scale) + log(pi) / 2 + loggamma(df / 2) + loggamma((df - 1) / 2)
    return (df + (3 if inverse else -3)) / 2 * log_det - trace / scale / 2 - normaliser


def of_factor(density):
    return lambda x, *at: density(x @ x.T, *at) + log(4 * x[0, 0] ** 2 * x[1, 1])


def lkj(x, eta):
    normaliser = 1.5 * log(pi) + loggamma(eta) + loggamma(eta + 0.5) - 2 * loggamma(eta + 1)
    return (eta - 1) * log(mp.det(mp.matrix(x.tolist()))) - normaliser


def lkj_of_factor(x, eta):
    x = np.array([row / sqrt(row @ row) for row in x])
    return lkj(x @ x.T, eta) + log(x[1, 1])


def log_i0e(x):
    return log(mp.besseli(0, x)) - x if x < 1e20 else -log(2 * pi * x) / 2


def von_mises(x, k):
    return k * (mp.cos(x) - 1) - log(2 * pi) - log_i0e(k)


def sine_bivariate(x, first, second):
    """With a correlation of half the most that leaves one mode, by the series of Singh, Hnizdo and Demchuk (2002)."""

    def ratio(m, k):
        return exp(log(mp.besseli(m, k)) - k - log_i0e(k)) if k < 1e20 else 1

    with mp.workdps(50):
        series = sum(mp.binomial(2 * m, m) / mp.mpf(16) ** m * ratio(m, first) * ratio(m, second) for m in range(16))
    height = sqrt(first * second) / 2 * mp.sin(x[0]) * mp.sin(x[1])
    return von_mises(x[0], first) + von_mises(x[1], second) + height - log(series)


def projected_normal(x, length):
    along, power = length * x[0], len(x) - 1
    if along < -1e6:
        log_moment = normal(along) + log(power) - (power + 1) * log(-along)
    else:
        below, height = normal_tails(along)[0], exp(normal(along))
        log_moment = log(along * below + height if power == 1 else (along**2 + 1) * below + along * height)
    return log_moment - (length**2 - along**2 + power * log(2 * pi)) / 2


def copula(tails, marginals):
    """With a correlation of a half."""

    def score(below, above):
        target = log(min(below, above))
        z = -sqrt(-2 * target)
        for _ in range(12 * (z > -1e9)):
            z -= (log(mp.ncdf(z)) - target) * mp.ncdf(z) / mp.npdf(z)
        return z if below < above else -z

    a, b = (score(*each) for each in tails)
    return normal(b, a / 2, sqrt(0.75)) - normal(b) + sum(marginals)


def power_law(x, alpha, high):
    area = (exp((alpha + 1) * log(high)) - exp((alpha + 1) * log(0.25))) / (alpha + 1) if alpha != -1 else log(4 * high)
    return alpha * log(x) - log(area)


def hurdle(x, gate_odds, density, at_zero=None):
    kept = 0 if at_zero is None else log(-mp.expm1(max(at_zero, -1e6)))
    return -log1p(1 / gate_odds) if x == 0 else density(x) - log1p(gate_odds) - kept


def inflated(x, gate_odds, density):
    return log(gate_odds * (x == 0) + exp(density(x))) - log1p(gate_odds)


def odds(p):
    return p / (1 - p)


def located(make, density, tails):
    return Case("r+", make, lambda x, m, s: density((x - m) / s) - log(s), REALS, lambda x, m, s: tails((x - m) / s))


def symmetric(beyond):
    return lambda z: (beyond(-z), 1 - beyond(-z)) if z < 0 else (1 - beyond(z), beyond(z))


def pair(a, b):
    return jnp.stack([a, b])


def logistic(z):
    return -abs(z) - 2 * log1p(decay(abs(z)))


def cauchy_tails(z):
    return mp.atan2(1, -z) / pi, mp.atan2(1, z) / pi


def mills(x):
    """Φ(-x) / φ(x), for x above 0."""
    return mp.ncdf(-x) / mp.npdf(x) if x < 1e4 else mp.hyp2f0(0.5, 1, -2 / x**2) / x


def log_ncdf(z):
    return normal(z) + log(mills(-z)) if z < 0 else log1p(-normal_tails(z)[1])


def log_shifted(x, gap):
    return normal(x) + log(mills(x + gap)) if x + gap > 0 else gap * (x + gap / 2) + log_ncdf(-x - gap)


def less_and_more(x, gap):
    if x > 0:
        return (less := decay(-normal(x)) * (mills(x) - mills(x + gap))), 1 - less
    more = decay(-log_ncdf(x)) + decay(-log_shifted(x, gap))
    return 1 - more, more


def extreme_hazard(x, s, xi):
    return -log1p(xi * x / s) / xi


SCALARS = {
    "HalfStudentT": Case("++", dist.HalfStudentT, lambda x, df, s: student((x / s) ** 2, df) + log(2 / s), POSITIVE),
    "SkewNormal": Case(
        "+r",
        lambda s, a: dist.SkewNormal(0.0, s, a),
        lambda x, s, a: log(2) + normal(x, 0, s) + log_ncdf(a * x / s),
        REALS,
    ),
    "ExGaussian": Case(
        "++",
        lambda s, rate: dist.ExGaussian(0.0, s, rate),
        lambda x, s, rate: log(rate) + log_shifted(-x / s, rate * s),
        REALS,
        lambda x, s, rate: less_and_more(-x / s, rate * s),
    ),
    "InverseGaussian": Case(
        "++",
        dist.InverseGaussian,
        lambda x, m, shape: log(shape / (2 * pi * x**3)) / 2 - shape * (x / m - 1) ** 2 / (2 * x),
        POSITIVE,
        lambda x, m, shape: less_and_more(sqrt(shape / x) * (x / m - 1), 2 * sqrt(shape / x))[::-1],
    ),
    "GeneralizedExtremeValue": Case(
        "++",
        lambda s, xi: dist.GeneralizedExtremeValue(0.0, s, xi),
        lambda x, s, xi: (xi + 1) * extreme_hazard(x, s, xi) - decay(-extreme_hazard(x, s, xi)) - log(s),
        POSITIVE,
        lambda x, s, xi: by_hazard(decay(-extreme_hazard(x, s, xi)))[::-1],
    ),
    "ZeroOneInflatedBeta": Case(
        "+p",
        lambda size, zoi: dist.ZeroOneInflatedBeta(0.25, size, zoi, 0.5),
        lambda x, size, zoi: log(zoi / 2) if x in (0, 1) else log1p(-zoi) + beta(x, size / 4, 3 * size / 4),
        [0.0, 0.3, 0.5, 1.0],
    ),
    "Normal": located(dist.Normal, normal, normal_tails),
    "Cauchy": located(dist.Cauchy, lambda z: -log(pi * (1 + z * z)), cauchy_tails),
    "Laplace": located(dist.Laplace, lambda z: -abs(z) - log(2), symmetric(lambda z: decay(z) / 2)),
    "Logistic": located(dist.Logistic, logistic, symmetric(lambda z: decay(z) / (1 + decay(z)))),
    "Gumbel": located(dist.Gumbel, lambda z: -z - grow(-z), lambda z: by_hazard(grow(-z))[::-1]),
    "SoftLaplace": located(
        dist.SoftLaplace,
        lambda z: log(2 / pi) - abs(z) - log1p(decay(2 * abs(z))),
        symmetric(lambda z: 2 / pi * mp.atan(decay(z))),
    ),
    "StudentT": Case(
        "++",
        lambda df, s: dist.StudentT(df, 0.0, s),
        lambda x, df, s: student((x / s) ** 2, df) - log(s),
        REALS,
        lambda x, df, s: student_tails(x / s, df),
    ),
    "AsymmetricLaplace": Case(
        "++", lambda s, k: dist.AsymmetricLaplace(0.0, s, k), asymmetric, REALS, asymmetric_tails
    ),
    "AsymmetricLaplaceQuantile": Case(
        "+p",
        lambda s, q: dist.AsymmetricLaplaceQuantile(0.0, s, q),
        lambda x, s, q: log(q * (1 - q) / s) - x / s * (q - (x < 0)),
        REALS,
        lambda x, s, q: asymmetric_tails(x, s * sqrt(odds(q)) / q, sqrt(odds(q))),
    ),
    "Uniform": Case(
        "++",
        lambda a, b: dist.Uniform(-a, b),
        lambda x, a, b: -log(a + b),
        [0.0],
        lambda x, a, b: (a / (a + b), b / (a + b)),
    ),
    "HalfNormal": Case(
        "+", dist.HalfNormal, lambda x, s: normal(x, 0, s) + log(2), POSITIVE, lambda x, s: half_normal_tails(x / s)
    ),
    "HalfCauchy": Case(
        "+",
        dist.HalfCauchy,
        lambda x, s: log(2 * s / pi / (s * s + x * x)),
        POSITIVE,
        lambda x, s: (2 / pi * mp.atan2(x, s), 2 / pi * mp.atan2(s, x)),
    ),
    "LogNormal": Case(
        "r+",
        dist.LogNormal,
        lambda x, m, s: normal(log(x), m, s) - log(x),
        POSITIVE,
        lambda x, m, s: normal_tails((log(x) - m) / s),
    ),
    "Exponential": Case("+", dist.Exponential, lambda x, r: log(r) - r * x, POSITIVE, lambda x, r: by_hazard(r * x)),
    "Gamma": Case("++", dist.Gamma, gamma, POSITIVE, lambda x, a, r: gamma_tails(r * x, a)),
    "Chi2": Case(
        "+", dist.Chi2, lambda x, df: gamma(x, df / 2, 0.5), POSITIVE, lambda x, df: gamma_tails(x / 2, df / 2)
    ),
    "InverseGamma": Case(
        "++",
        dist.InverseGamma,
        lambda x, a, r: gamma(1 / x, a, r) - 2 * log(x),
        POSITIVE,
        lambda x, a, r: gamma_tails(r / x, a)[::-1],
    ),
    "Weibull": Case(
        "++",
        dist.Weibull,
        lambda x, s, k: log(k / x) + k * log(x / s) - grow(k * log(x / s)),
        POSITIVE,
        lambda x, s, k: by_hazard(grow(k * log(x / s))),
    ),
    "Gompertz": Case(
        "++",
        dist.Gompertz,
        lambda x, c, r: log(c * r) + r * x - c * mp.expm1(min(r * x, 2000)),
        POSITIVE,
        lambda x, c, r: by_hazard(c * mp.expm1(min(r * x, 2000))),
    ),
    "Dagum": Case(
        "+++",
        dist.Dagum,
        lambda x, p, a, s: log(a * p / x) - p * log1p((s / x) ** a) - log1p((x / s) ** a),
        POSITIVE,
        lambda x, p, a, s: by_hazard(p * log1p((s / x) ** a))[::-1],
    ),
    "Levy": Case(
        "+",
        lambda s: dist.Levy(0.0, s),
        lambda x, s: gamma(1 / x, 0.5, s / 2) - 2 * log(x),
        POSITIVE,
        lambda x, s: half_normal_tails(sqrt(s / x))[::-1],
    ),
    "Pareto": Case(
        "p+",
        dist.Pareto,
        lambda x, s, a: log(a / x) - a * log(x / s),
        [1.5, 40.0],
        lambda x, s, a: by_hazard(a * log(x / s)),
    ),
    "LogUniform": Case("p+", lambda a, b: dist.LogUniform(a, 2 + b), lambda x, a, b: -log(x * log((2 + b) / a)), [1.5]),
    "LowerTruncatedPowerLaw": Case(
        "+p",
        lambda a, low: dist.LowerTruncatedPowerLaw(-2 - a, low),
        lambda x, a, low: log((a + 1) / x) - (a + 1) * log(x / low),
        [1.0, 40.0],
    ),
    "DoublyTruncatedPowerLaw": Case(
        "r+",
        lambda a, high: dist.DoublyTruncatedPowerLaw(a - 1, 0.25, 2 + high),
        lambda x, a, high: power_law(x, a - 1, 2 + high),
        [0.25, 1.0, 1.5],
    ),
    "Beta": Case("++", dist.Beta, beta, SHARES, lambda x, a, b: beta_tails(odds(x), a, b)),
    "BetaProportion": Case(
        "+",
        lambda k: dist.BetaProportion(0.5, k),
        lambda x, k: beta(x, k / 2, k / 2),
        SHARES,
        lambda x, k: beta_tails(odds(x), k / 2, k / 2),
    ),
    "Kumaraswamy": Case(
        "++",
        dist.Kumaraswamy,
        lambda x, a, b: log(a * b) + (a - 1) * log(x) + (b - 1) * log1p(-(x**a)),
        SHARES,
        lambda x, a, b: by_hazard(-b * log1p(-(x**a))),
    ),
    "RelaxedBernoulliLogits": Case(
        "+r",
        dist.RelaxedBernoulliLogits,
        lambda x, t, logit: logistic(t * log(odds(x)) - logit) + log(t / x / (1 - x)),
        SHARES,
    ),
    "VonMises": Case("+", lambda k: dist.VonMises(0.0, k), von_mises, [0.0, 1e-9, 3.0]),
    "TruncatedPolyaGamma": Case(
        "1",
        lambda _: dist.TruncatedPolyaGamma(),
        lambda x, _: log(
            sum((-1) ** n * (2 * n + 1) * exp(-((2 * n + 1) ** 2) / x / 8) for n in range(7)) / sqrt(2 * pi * x**3)
        ),
        [0.001, 0.3, 1.0],
    ),
}

COUNTING = {
    "Poisson": Case("+", dist.Poisson, poisson, COUNTS, lambda x, r: gamma_tails(r, x + 1)[::-1]),
    "BernoulliProbs": Case("p", dist.Bernoulli, lambda x, p: binomial(x, 1, odds(p)), [0, 1]),
    "BernoulliLogits": Case("r", dist.BernoulliLogits, lambda x, t: binomial(x, 1, exp(t)), [0, 1]),
    "BinomialProbs": Case(
        "p",
        lambda p: dist.Binomial(10, p),
        lambda x, p: binomial(x, 10, odds(p)),
        COUNTS,
        lambda x, p: beta_tails(1 / odds(p), 10 - x, x + 1),
    ),
    "BinomialLogits": Case(
        "r",
        lambda t: dist.Binomial(10, logits=t),
        lambda x, t: binomial(x, 10, exp(t)),
        COUNTS,
        lambda x, t: beta_tails(exp(-t), 10 - x, x + 1),
    ),
    "GeometricProbs": Case(
        "p", dist.Geometric, lambda x, p: log(p) + x * log1p(-p), COUNTS, lambda x, p: by_hazard(-(x + 1) * log1p(-p))
    ),
    "GeometricLogits": Case(
        "r",
        dist.GeometricLogits,
        lambda x, t: negative_binomial(x, 1, exp(-t)),
        COUNTS,
        lambda x, t: by_hazard((x + 1) * log1p(exp(t))),
    ),
    **{
        name: Case(
            kinds,
            getattr(dist, name),
            lambda x, *at, convert=convert: negative_binomial(x, *convert(*at)),
            COUNTS,
            lambda x, *at, convert=convert: beta_tails(1 / convert(*at)[1], convert(*at)[0], x + 1),
        )
        for name, kinds, convert in [
            ("GammaPoisson", "++", lambda n, rate: (n, 1 / rate)),
            ("NegativeBinomial2", "++", lambda mean, n: (n, mean / n)),
            ("NegativeBinomialProbs", "+p", lambda n, p: (n, odds(p))),
            ("NegativeBinomialLogits", "+r", lambda n, t: (n, exp(t))),
        ]
    },
    "BetaBinomial": Case(
        "++",
        lambda a, b: dist.BetaBinomial(a, b, 9),
        lambda x, a, b: arrangements(x, 9 - x) + log_beta(a + x, b + 9 - x) - log_beta(a, b),
        COUNTS,
    ),
    "BetaNegativeBinomial": Case(
        "+++",
        dist.BetaNegativeBinomial,
        lambda x, a, b, n: arrangements(x, n - 1) + log_beta(a + x, b + n) - log_beta(a, b),
        COUNTS,
    ),
    "DiscreteUniform": Case("1", lambda _: dist.DiscreteUniform(0, 10**15), lambda x, _: -log(10**15 + 1), COUNTS),
    "CategoricalProbs": Case(
        "++", lambda a, b: dist.Categorical(pair(a, b)), lambda x, a, b: binomial(x, 1, b / a), [0, 1]
    ),
    "CategoricalLogits": Case(
        "r", lambda t: dist.Categorical(logits=t * SIGNS), lambda x, t: binomial(x, 1, exp(2 * t)), [1, 1, 1]
    ),
    "OrderedLogistic": Case(
        "r+",
        lambda t, c: dist.OrderedLogistic(t, pair(0.0, c)),
        lambda x, t, c: log([expit(-t), expit(t) * expit(c - t) * by_hazard(c)[0], expit(t - c)][int(x)]),
        [0, 1, 2],
    ),
    "MultinomialProbs": Case(
        "++", lambda a, b: dist.Multinomial(4, pair(a, b)), lambda x, a, b: binomial(x[0], 4, a / b), [[0, 4], [3, 1]]
    ),
    "MultinomialLogits": Case(
        "r",
        lambda t: dist.Multinomial(7, logits=t * np.array([0.25, 1.0])),
        lambda x, t: binomial(x[0], 7, exp(-0.75 * t)),
        [[0, 7]] * 3,
    ),
    "DirichletMultinomial": Case(
        "++",
        lambda a, b: dist.DirichletMultinomial(pair(a, b), 4),
        lambda x, a, b: arrangements(*x) + log_beta(a + x[0], b + x[1]) - log_beta(a, b),
        [[0, 4], [3, 1]],
    ),
}

HUGE = 10**15
LARGE_COUNTS = {
    "Poisson of 1e15": Case("1", lambda r: dist.Poisson(r * HUGE), lambda x, r: poisson(x, r * HUGE), [HUGE, HUGE + 1]),
    "Binomial of 1e15": Case(
        "1",
        lambda t: dist.Binomial(2 * HUGE, logits=jnp.log(t)),
        lambda x, t: binomial(x, 2 * HUGE, t),
        [HUGE, HUGE + 1],
    ),
    "NegativeBinomial2 of 1e15": Case(
        "+",
        lambda n: dist.NegativeBinomial2(1e15, n),
        lambda x, n: negative_binomial(x, n, HUGE / n),
        [HUGE, HUGE + 1],
    ),
    "Multinomial of 1e15": Case(
        "1",
        lambda w: dist.Multinomial(2 * HUGE, pair(w, 1.0)),
        lambda x, w: binomial(x[0], 2 * HUGE, w),
        [[HUGE, HUGE]],
    ),
}

JOINT = {
    "Dirichlet": Case(
        "++", lambda a, b: dist.Dirichlet(pair(a, b)), lambda x, a, b: beta(x[0], a, b), [[0.5, 0.5], [0.25, 0.75]]
    ),
    "StickBreaking": Case("+", lambda c: dist.StickBreaking(c, 2), lambda x, c: beta(x[0], 1, c), [[0.25, 0.75]]),
    "Ordered": Case(
        "+",
        lambda df: dist.Ordered(dist.StudentT(df), 2),
        lambda x, df: log(2) + sum(student(each**2, df) for each in x),
        [[-1.0, 3.0]],
    ),
    "Markov": Case(
        "+",
        lambda df: dist.Markov(dist.StudentT(df), lambda last: dist.StudentT(df, last), 2),
        lambda x, df: student(x[0] ** 2, df) + student((x[1] - x[0]) ** 2, df),
        PAIRS,
    ),
    "MultivariateStudentT": Case(
        "++",
        lambda df, s: dist.MultivariateStudentT(df, np.zeros(2), s * TRIL),
        lambda x, df, s: student((x[0] ** 2 + (x[1] - x[0] / 2) ** 2 / 4) / s**2, df, 2) - log(2 * s * s),
        PAIRS,
    ),
    "LowRankMultivariateNormal": Case(
        "+",
        lambda v: dist.LowRankMultivariateNormal(np.zeros(3), np.r_[TRIL + 1, [[1, 0]]], jnp.stack([1.0, v, 1.0])),
        lambda x, v: multivariate_normal(x, (w := np.r_[TRIL + 1, [[1, 0]]]) @ w.T + np.diag([1, v, 1])),
        [[1.0, -3.0, 0.5]],
    ),
    **{
        name: Case("+", make, lambda x, s, c=covariance: multivariate_normal(x, c(s)), values)
        for name, make, covariance, values in [
            (
                "MultivariateNormal",
                lambda s: dist.MultivariateNormal(0.0, s * SQUARES[1]),
                lambda s: s * SQUARES[1],
                PAIRS,
            ),
            (
                "MatrixNormal",
                lambda s: dist.MatrixNormal(np.zeros((2, 1)), TRIL, s * np.eye(1)),
                lambda s: s * s * SQUARES[1],
                [[[1.0], [-3.0]]],
            ),
            (
                "CAR",
                lambda s: dist.CAR(np.zeros(2), 0.5, s, PATH),
                lambda s: np.array([[4, 2], [2, 4]]) / (3 * s),
                PAIRS,
            ),
            (
                "CirculantNormal",
                lambda s: dist.CirculantNormal(np.zeros(2), s * np.array([2.0, 1])),
                lambda s: s * (1 + np.eye(2)),
                PAIRS,
            ),
            (
                "GaussianRandomWalk",
                lambda s: dist.GaussianRandomWalk(s, 2),
                lambda s: s * s * np.array([[1, 1], [1, 2]]),
                PAIRS,
            ),
            (
                "GaussianStateSpace",
                lambda s: dist.GaussianStateSpace(2, np.eye(1), s * np.eye(1)),
                lambda s: s * np.array([[1, 1], [1, 2]]),
                [[[1.0], [-3.0]]],
            ),
            (
                "EulerMaruyama",
                lambda s: dist.EulerMaruyama(np.arange(2.0), lambda x, t: (0 * x, s), dist.Normal(0.0, s)),
                lambda s: s * s * np.array([[1, 1], [1, 2]]),
                PAIRS,
            ),
        ]
    },
    "ZeroSumNormal": Case(
        "+", lambda s: dist.ZeroSumNormal(s, (2,)), lambda x, s: normal(x[0] * sqrt(2), 0, s), [[1.0, -1.0]]
    ),
    "ICAR": Case(
        "+", lambda s: dist.ICAR([[0, 1]], s, size=2), lambda x, s: normal(2 * x[0], 0, s) + log(2) / 2, [[1.0, -1.0]]
    ),
    "Wishart": Case(
        "++",
        lambda df, r: dist.Wishart(2 + df, np.eye(2) / r),
        lambda x, df, r: wishart(x, 2 + df, 1 / r),
        SQUARES,
    ),
    "InverseWishart": Case(
        "++",
        lambda df, s: dist.InverseWishart(2 + df, np.eye(2) * s),
        lambda x, df, s: wishart(x, 2 + df, s, inverse=True),
        SQUARES,
    ),
    "WishartCholesky": Case(
        "++",
        lambda df, r: dist.WishartCholesky(2 + df, np.eye(2) / r),
        of_factor(lambda x, df, r: wishart(x, 2 + df, 1 / r)),
        [np.eye(2), TRIL],
    ),
    "InverseWishartCholesky": Case(
        "++",
        lambda df, s: dist.InverseWishartCholesky(2 + df, np.eye(2) * s),
        of_factor(lambda x, df, s: wishart(x, 2 + df, s, inverse=True)),
        [np.eye(2), TRIL],
    ),
    "LKJ": Case("+", lambda eta: dist.LKJ(3, eta), lkj, [*CORRELATIONS, np.eye(3) + 1e-9 * (1 - np.eye(3))]),
    "LKJCholesky": Case("+", lambda eta: dist.LKJCholesky(3, eta), lkj_of_factor, [*np.linalg.cholesky(CORRELATIONS)]),
    "ProjectedNormal": Case(
        "+",
        lambda c: dist.ProjectedNormal(c * np.array([1.0, 0, 0])),
        projected_normal,
        [[1.0, 0, 0], [-0.6, 0.8, 0], [-1.0, 0, 0]],
    ),
    "ProjectedNormal on a circle": Case(
        "+", lambda c: dist.ProjectedNormal(c * np.array([1.0, 0])), projected_normal, [[0.6, 0.8], [-1.0, 0]]
    ),
    "SineBivariateVonMises": Case(
        "+1",
        lambda a, b: dist.SineBivariateVonMises(0.0, 0.0, a, b, weighted_correlation=0.5),
        sine_bivariate,
        [[0.0, 0.0], [1.0, -2.0]],
    ),
    "SineSkewed": Case(
        "+",
        lambda k: dist.SineSkewed(dist.VonMises(np.zeros(1), k).to_event(1), np.array([0.5])),
        lambda x, k: von_mises(x[0], k) + log1p(mp.sin(x[0]) / 2),
        [[1e-9], [-2.0]],
    ),
    "GaussianCopula": Case(
        "+",
        lambda r: dist.GaussianCopula(dist.Exponential(r), (1 + np.eye(2)) / 2),
        lambda x, r: copula([by_hazard(r * each) for each in x], [log(r) - r * each for each in x]),
        [[0.3, 40.0]],
    ),
    "GaussianCopulaBeta": Case(
        "+",
        lambda a: dist.GaussianCopulaBeta(a, 1.0, (1 + np.eye(2)) / 2),
        lambda x, a: copula([by_hazard(-a * log(each))[::-1] for each in x], [beta(each, a, 1) for each in x]),
        [[0.3, 0.9]],
    ),
}

COMPOUND = {
    "TransformedDistribution": Case(
        "+",
        lambda df: dist.TransformedDistribution(dist.StudentT(df), transforms.ExpTransform()),
        lambda x, df: student(log(x) ** 2, df) - log(x),
        POSITIVE,
    ),
    "FoldedDistribution": Case(
        "+", lambda df: dist.FoldedDistribution(dist.StudentT(df)), lambda x, df: log(2) + student(x * x, df), POSITIVE
    ),
    "MixtureSameFamily": Case(
        "++",
        lambda a, r: dist.Mixture(dist.Categorical(np.ones(2)), dist.Gamma(a, r * np.array([1.0, 2.0]))),
        lambda x, a, r: log((exp(gamma(x, a, r)) + exp(gamma(x, a, 2 * r))) / 2),
        POSITIVE,
    ),
    "MixtureGeneral": Case(
        "++",
        lambda s, w: dist.MixtureGeneral(
            dist.Categorical(pair(w, 1.0)), [dist.Delta(0.0), dist.Cauchy(0.0, s)], support=dist.constraints.real
        ),
        lambda x, s, w: hurdle(x, w, lambda x: log(s / pi / (s * s + x * x))),
        REALS,
    ),
    "ZeroInflatedPoisson": Case(
        "p+", dist.ZeroInflatedPoisson, lambda x, p, r: inflated(x, odds(p), lambda x: poisson(x, r)), COUNTS
    ),
    "ZeroInflatedProbs": Case(
        "p+",
        lambda p, n: dist.ZeroInflatedNegativeBinomial2(2.0, n, gate=p),
        lambda x, p, n: inflated(x, odds(p), lambda x: negative_binomial(x, n, 2 / n)),
        COUNTS,
    ),
    "ZeroInflatedLogits": Case(
        "r+",
        lambda t, r: dist.ZeroInflatedDistribution(dist.Poisson(r), gate_logits=t),
        lambda x, t, r: inflated(x, exp(t), lambda x: poisson(x, r)),
        COUNTS,
    ),
    "ZeroInflatedDistribution": Case(
        "r+",
        lambda t, s: dist.ZeroInflatedDistribution(dist.Laplace(0.0, s), gate_logits=t),
        lambda x, t, s: hurdle(x, exp(t), lambda x: -abs(x) / s - log(2 * s)),
        REALS,
    ),
    "HurdlePoisson": Case(
        "p+",
        lambda p, r: dist.HurdlePoisson(p, r),
        lambda x, p, r: hurdle(x, odds(p), lambda x: poisson(x, r), -r),
        COUNTS,
    ),
    "HurdleProbs": Case(
        "++",
        lambda mean, n: dist.HurdleNegativeBinomial2(0.5, mean, n),
        lambda x, m, n: hurdle(x, 1, lambda x: negative_binomial(x, n, m / n), -n * log1p(m / n)),
        COUNTS,
    ),
    "HurdleLogits": Case(
        "r+",
        lambda t, df: dist.HurdleLogits(dist.StudentT(df), t),
        lambda x, t, df: hurdle(x, exp(t), lambda x: student(x * x, df)),
        REALS,
    ),
    "HurdleGamma": Case(
        "++",
        lambda a, r: dist.HurdleGamma(0.5, a, r),
        lambda x, a, r: hurdle(x, 1, lambda x: gamma(x, a, r)),
        [0.0, *POSITIVE],
    ),
    "HurdleLogNormal": Case(
        "p+",
        lambda p, s: dist.HurdleLogNormal(p, 0.0, s),
        lambda x, p, s: hurdle(x, odds(p), lambda x: normal(log(x), 0, s) - log(x)),
        [0.0, *POSITIVE],
    ),
    "Truncated": Case(
        "+",
        lambda n: dist.Truncated(dist.NegativeBinomial2(2.0, n), low=1),
        lambda x, n: negative_binomial(x, n, 2 / n) - log(-mp.expm1(-n * log1p(2 / n))),
        COUNTS[1:],
    ),
    "Truncated on both sides": Case(
        "+",
        lambda s: dist.Truncated(dist.LogNormal(0.0, s), 0.5, 50.0),
        lambda x, s: normal(log(x), 0, s) - log(x) - between(normal_tails(log(0.5) / s), normal_tails(log(50) / s)),
        [1.0, 40.0],
    ),
    "LeftTruncatedDistribution": Case(
        "+",
        lambda df: dist.TruncatedDistribution(dist.StudentT(df), low=9.0),
        lambda x, df: student(x * x, df) - log(student_tails(mp.mpf(9), df)[1]),
        [10.0, 40.0],
    ),
    "RightTruncatedDistribution": Case(
        "r+",
        lambda m, s: dist.TruncatedCauchy(m, s, high=1.0),
        lambda x, m, s: log(s / pi / (s * s + (x - m) ** 2) / cauchy_tails((1 - m) / s)[0]),
        [-3.0, 0.0],
    ),
    "TwoSidedTruncatedDistribution": Case(
        "+",
        lambda s: dist.TruncatedNormal(0.0, s, low=1.0, high=3.0),
        lambda x, s: normal(x, 0, s) - between(normal_tails(1 / s), normal_tails(3 / s)),
        [1.5, 2.0],
    ),
    "LeftTruncatedGamma": Case(
        "+",
        lambda a: dist.TruncatedGamma(a, 1.0, low=0.25),
        lambda x, a: gamma(x, a, 1) - log(gamma_tails(mp.mpf(0.25), a)[1]),
        POSITIVE[1:],
    ),
    "RightTruncatedGamma": Case(
        "+",
        lambda r: dist.TruncatedGamma(3.0, r, high=2.0),
        lambda x, r: gamma(x, 3, r) - log(gamma_tails(2 * r, 3)[0]),
        POSITIVE[:3],
    ),
    "TwoSidedTruncatedGamma": Case(
        "+",
        lambda r: dist.TruncatedGamma(3.0, r, low=0.25, high=2.0),
        lambda x, r: gamma(x, 3, r) - between(gamma_tails(r / 4, 3), gamma_tails(2 * r, 3)),
        POSITIVE[1:3],
    ),
    "LeftCensoredDistribution": Case(
        "r+",
        lambda m, s: dist.LeftCensoredDistribution(dist.Normal(m, s), True),
        lambda x, m, s: log(normal_tails((x - m) / s)[0]),
        REALS,
    ),
    "RightCensoredDistribution": Case(
        "+", lambda r: dist.RightCensoredDistribution(dist.Exponential(r), True), lambda x, r: -r * x, POSITIVE
    ),
    "IntervalCensoredDistribution": Case(
        "+",
        lambda r: dist.IntervalCensoredDistribution(dist.Exponential(r), False, False),
        lambda x, r: log(by_hazard(r * (x[1] - x[0]))[0]) - r * x[0],
        [[0.3, 1.0], [40.0, 41.0]],
    ),
}

CASES = SCALARS | COUNTING | LARGE_COUNTS | JOINT | COMPOUND
