"""`posterior`: the marginals of a conjugate model, as distributions.

They are the closed forms that the exact evidence integrates by.
"""

from typing import Any

import jax
import numpy as np
import numpyro.distributions as nd
from numpyro.distributions.transforms import AffineTransform, ExpTransform, PowerTransform
from scipy.special import softmax

from bayesdsl.comparison.evidence import Integrator
from bayesdsl.comparison.gamma_integrals import Gammas, gamma_integral
from bayesdsl.comparison.marginal import Marginal
from bayesdsl.dist.precise import precise
from bayesdsl.dist.scoring import unvalidated
from bayesdsl.errors import ModelError, quoted
from bayesdsl.graph.compiled import compiled
from bayesdsl.graph.evaluate import Values, evaluate, evaluate_on_host
from bayesdsl.language.model import Model, as_model
from bayesdsl.numerics.arrays import HostArray, float64
from bayesdsl.program.conditionals import conjugate_pairs
from bayesdsl.program.conditionals.conjugate_pairs import Conditional
from bayesdsl.program.conditionals.enumeration import CANDIDATE, Choice
from bayesdsl.program.conditionals.gaussian import NOISE, GaussianBlock
from bayesdsl.program.conditionals.hmm import StateChain
from bayesdsl.program.marginalize import ClosedForm, reads_of, sites_of

_LARGEST_COVARIANCE = 4000


def posterior(m: Model) -> dict[str, nd.Distribution]:
    """The marginal posterior of each site in closed form. A model that has none is refused.

    Args:
        m: A conjugate model with its data bound. Its priors may be improper.

    Returns:
        `{site: distribution}`, in double precision. Outcomes left without data and imputed cells are not among them.

    Example:
        >>> @bd.model
        ... def coin(heads, tosses):
        ...     p = bd.sample("p", dist.Beta(1, 1))
        ...     bd.observe("heads", dist.Binomial(tosses, p), heads)
        >>> law = bd.posterior(coin(7, 10))["p"]
        >>> isinstance(law, dist.Beta), float(law.concentration1), float(law.concentration0)
        (True, 8.0, 4.0)
    """
    m = as_model(m)
    m.require_sought_labels()
    integrator = Integrator(m, 0, keeps_sites=True)
    with float64(), unvalidated():
        found = gamma_integral(integrator.marginals[:2])
        if found is None or found[0].marginal.discrete:
            raise _no_closed_form((integrator.marginals[0] if found is None else found[0].marginal).left)
        marginal, gammas = found[0].marginal, found[1]
        if not np.isfinite(gammas.log_mass).all():
            raise ModelError(
                f"The posterior of {quoted(marginal.left)} is improper: there are too few data, or they vary too "
                "little. Give a proper prior."
            )
        laws = _scales(marginal, gammas)
        for form in marginal.forms:
            laws |= _marginals(form, marginal, gammas)
        return {name: precise(jax.tree.map(np.asarray, laws[name])) for name in m.statements.sites if name in laws}


def _no_closed_form(names: Any) -> ModelError:
    return ModelError(
        f"The posterior has no closed form, because {quoted(names)} cannot be integrated out by conjugacy. Use bd.fit. "
        "To see why, print bd.plan(m)."
    )


def _powered_gamma(shape: HostArray, rate: HostArray, power: float) -> nd.Distribution:
    """The law of x where x^power is Gamma."""
    if abs(power) == 1:
        return (nd.Gamma if power > 0 else nd.InverseGamma)(shape, rate)
    return nd.TransformedDistribution(nd.Gamma(shape, rate), PowerTransform(1 / power))


def _scales(marginal: Marginal, gammas: Gammas) -> dict[str, nd.Distribution]:
    laws, start = {}, 0
    for name in marginal.continuous:
        site = marginal.program.sites[name]
        shape, log_rate = (
            each[0, start : start + site.size].reshape(site.shape) for each in (gammas.shapes, gammas.log_rates)
        )
        power, start = float(gammas.powers[start]), start + site.size
        laws[name] = _powered_gamma(shape, np.exp(log_rate), power)
        if site.support.is_whole_line:
            laws[name] = nd.TransformedDistribution(
                nd.Gamma(shape, np.exp(log_rate)), [ExpTransform().inv, AffineTransform(0.0, 1 / power)]
            )
    return laws


def _marginals(form: ClosedForm, marginal: Marginal, gammas: Gammas) -> dict[str, nd.Distribution]:
    if isinstance(form, GaussianBlock):
        return _gaussian(form, marginal, gammas)
    name, *others = sites_of(form)
    if others or isinstance(form, StateChain) or not reads_of(form).isdisjoint(marginal.left):
        raise _no_closed_form([name, *others])
    return {name: _conjugate(form, marginal.base) if isinstance(form, Conditional) else _finite(name, form, marginal)}


def _finite(name: str, choice: Choice, marginal: Marginal) -> nd.Distribution:
    site, lowest = marginal.program.sites[name], marginal.program.ranges[name][0]
    if choice.density.size != site.size or lowest.min() < 0 or np.ptp(lowest):
        raise _no_closed_form([name])
    scores = [evaluate_on_host([choice.density], {**marginal.base, CANDIDATE: k})[0] for k in range(choice.states)]
    chances = softmax(np.nan_to_num(np.transpose(scores), nan=-np.inf), axis=1)
    chances = np.pad(chances, ((0, 0), (int(lowest.min()), 0))).reshape(*site.shape, -1)
    return nd.Bernoulli(chances[..., 1]) if choice.states == 2 == chances.shape[-1] else nd.Categorical(chances)


def _conjugate(conditional: Conditional, values: Values) -> nd.Distribution:
    family, parameters = conditional.family, evaluate_on_host(conditional.parameters, values)
    if family.power is not None:
        return _powered_gamma(parameters[0], parameters[1], family.power)
    builders = {
        conjugate_pairs.NORMAL: lambda precision, shift: nd.Normal(shift / precision, precision**-0.5),
        conjugate_pairs.BETA: nd.Beta,
        conjugate_pairs.DIRICHLET: nd.Dirichlet,
        conjugate_pairs.PARETO: nd.Pareto,
        conjugate_pairs.WISHART: lambda freedom, squares: nd.Wishart(freedom, rate_matrix=squares),
        conjugate_pairs.INVERSE_WISHART: nd.InverseWishart,
    }
    if family not in builders:
        raise _no_closed_form([conditional.site.name])
    return builders[family](*parameters)


def _gaussian(block: GaussianBlock, marginal: Marginal, gammas: Gammas) -> dict[str, nd.Distribution]:
    """Normal; or Student's t, where one Gamma variable scales the whole precision and leaves the mean alone."""
    if block.size > _LARGEST_COVARIANCE:
        raise ModelError(
            f"{quoted(block.drawn)} have {block.size:,} elements, and bd.posterior gives the covariance of at most "
            f"{_LARGEST_COVARIANCE:,}. Use bd.fit."
        )
    modes = gammas.modes[0]

    def spread(values: Values) -> Any:
        return jax.jacfwd(lambda noise: evaluate(list(block.drawn.values()), {**values, NOISE: noise}))(
            np.zeros(block.size)
        )

    program = compiled(spread, dict(marginal.base))

    def moments(point: HostArray) -> list[tuple[HostArray, HostArray]]:
        values = {**marginal.base, **jax.tree.map(np.asarray, marginal.values(point, np.zeros(0, np.int64), 0)[0])}
        roots = [np.asarray(root).reshape(-1, block.size) for root in program(values)]
        return [(mean, root @ root.T) for mean, root in zip(block.means(values).values(), roots, strict=True)]

    moved = [moments(modes + step) for step in np.diag(1 / gammas.powers)]
    laws = {}
    for k, (name, (mean, covariance)) in enumerate(zip(block.drawn, moments(modes), strict=True)):
        sd, freedom = np.sqrt(np.diag(covariance)), np.full(mean.size, np.inf)
        for shape, other in zip(gammas.shapes[0], moved, strict=True):
            shrinkage = np.log(sd**2 / np.diag(other[k][1]))
            is_scaled = np.abs(shrinkage - 1) < 1e-6
            is_plain = (is_scaled | (np.abs(shrinkage) < 1e-6)) & (
                np.abs(other[k][0] - mean).ravel() < 1e-6 * sd + 1e-14 * np.abs(mean).ravel()
            )
            if not is_plain.all():
                raise _no_closed_form([name])
            freedom[is_scaled] = 2 * shape
        laws[name] = _elliptical(mean, covariance, freedom)
    return laws


def _elliptical(mean: HostArray, covariance: HostArray, freedom: HostArray) -> nd.Distribution:
    """Joint for a vector whose elements depend on each other, and otherwise element by element."""
    sd, is_normal = np.sqrt(np.diag(covariance)), np.isinf(freedom).all()
    is_diagonal = np.allclose(covariance / np.outer(sd, sd), np.eye(mean.size), rtol=0, atol=1e-12)
    if mean.ndim == 1 and mean.size > 1 and (freedom == freedom[0]).all() and not (is_normal and is_diagonal):
        root = np.linalg.cholesky(covariance)
        return (
            nd.MultivariateNormal(mean, scale_tril=root)
            if is_normal
            else nd.MultivariateStudentT(freedom[0], mean, root)
        )
    sd, freedom = sd.reshape(mean.shape), freedom.reshape(mean.shape)
    return nd.Normal(mean, sd) if is_normal else nd.StudentT(np.minimum(freedom, 1e15), mean, sd)
