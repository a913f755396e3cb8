"""`risk`: the expected loss of estimators over the data that a model can give, by summation or by simulation.

An average over some data sets is finite even where the risk is not, so infinite risks are looked for in three ways: at
the ends of the data's range, in the last terms of a sum, and in the Pareto tail of simulated losses.
"""

import contextlib
import math
from collections.abc import Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import ndtri

from bayesdsl.errors import ModelError, Problem, warn
from bayesdsl.graph.evaluate import evaluate, evaluate_on_host
from bayesdsl.language.model import Model
from bayesdsl.language.statements import Statements
from bayesdsl.numerics import batching
from bayesdsl.numerics.arrays import HostArray, float64
from bayesdsl.results.fit import labelled
from bayesdsl.results.pareto import mean_looks_infinite, outgrows_a_log_normal, pareto_k
from bayesdsl.sampling.options import chosen_seed, whole_number
from bayesdsl.studies.design import Design
from bayesdsl.studies.estimators import BayesRule, ByRow, Data, Losses, in_words, rows_of
from bayesdsl.studies.lattice import DEPTHS, MOST_STATES, PILOT, Lattice, OutcomeDensity, States, ancestry, with_point
from bayesdsl.studies.scoring import Averages, RunningAverages, Scorer, Scores, summed

_PLENTY = 500_000
"""With this many data sets, a tail on the border of having a mean is told from one whose mean is finite."""
_GROWTH = 8
_LEAST_K = 0.6
_EXTREMES = 12
_TIES_AT_A_CAP = 5
_MOST_CELLS = 64
_FALSE_VERDICTS = 1e-3
_ROUNDING = 1e-9
_STATES_IN_ALL = 2**22
_RIM_SHARES = (1e-6, 1e-4)  # of the risk, from the rarest data listed: what is aimed for, and what will do
_FURTHER_NUMBERS = 2**25
_CAUSES = {
    "infinite_value": "some data that the model can produce, however rarely, make the estimate or its loss infinite. "
    "Give the estimator a finite value for all data, as by adding 1/2 to each count.",
    "divergent_sum": "the sum over ever rarer data keeps growing. Use a loss that grows more slowly, or bound the "
    "estimator.",
    "infinite_loss": (
        "the simulated values have a tail that looks too heavy to have a mean. Use a loss that grows more slowly, or "
        "bound the estimator."
    ),
}
_UNSETTLED = (
    "Very rare data sets make up much of a risk or a bias, and the sum over them did not settle. The true figure may "
    "be infinite, or far from the simulated one. Use a loss that grows more slowly, or bound the estimator."
)


def risk(
    m: Model,
    estimators: Mapping[Any, Any],
    loss: Any,
    *,
    target: str,
    at: Mapping[str, Any] | None = None,
    replicates: int = 10_000,
    seed: int | None = None,
    device: Any = "auto",
    progress: bool | Literal["auto"] = "auto",
) -> "Risk":
    """The frequentist risk, bias and mean squared error of some estimators.

    Small discrete data sets are summed over exactly. Others are simulated, with the same data for all estimators.

    Args:
        m: The model. Its observed outcomes give only the shapes of the simulated ones.
        estimators: `{label: rule}`. A rule is a function of `{observed site: value}`, or `bd.BayesRule()`.
        loss: A function `(theta, action)`, such as `bd.loss.Quadratic()`. It is summed over elements.
        target: The site or deterministic quantity that is estimated, or one element, such as `"effect[Oak]"`.
        at: `{site: true values}`. Other sites are drawn from their priors, so `None` gives the integrated (Bayes) risk.
        replicates: How many data sets to simulate at each point.
        seed: Fixes the simulated data sets.
        device: Where the refits of `bd.BayesRule()` run, as for `bd.fit`.
        progress: Whether to show the progress of those refits.

    Returns:
        A `Risk`, with `risk`, `bias` and `mse` by estimator and point, their Monte Carlo errors, `method` and
        `problems`. `dominates(a, b)` compares two estimators.

    Example:
        >>> @bd.model
        ... def trials(n):
        ...     bd.observe("x", dist.Binomial(n, bd.sample("p", dist.Beta(1, 1))))
        >>> rules = {"share": lambda data: data["x"] / 10}
        >>> print(bd.risk(trials(10), rules, bd.loss.Quadratic(), target="p", at={"p": [0.1, 0.5]}).risk.values)
        [[0.009 0.025]]
    """
    design, seed, replicates = Design(m), chosen_seed(seed), whole_number("replicates", replicates, 2)
    design.add_target(target)
    points = design.points(at)
    if not isinstance(estimators, Mapping) or not estimators:
        raise ModelError(
            f"estimators must map labels to rules, as in {{'mean': lambda data: data['x'].mean()}}; got {estimators!r}."
        )
    with float64():
        bayes = {
            k: rule.actions(design, target, loss, replicates, seed=seed, device=device, progress=progress)
            for k, rule in enumerate(estimators.values())
            if isinstance(rule, BayesRule)
        }
        scorer = Scorer(estimators, design.outcomes, design.statements.quantities[target].shape, Losses(loss), bayes)
        study = _RiskStudy(design, scorer, target, replicates, seed)
        exact = study.by_summation(points)
        found = exact or [study.by_simulation(point) for point in points]
    refitters = {scorer.labels[k]: each.refitter for k, each in bayes.items() if each.refitter}
    of_refits = (
        Problem(each.kind, f"For the estimator {label!r}, {each}", each.sites)
        for label, refitter in refitters.items()
        for each in refitter.problems
    )
    problems = (*study.problems, *of_refits)
    warn(problems)
    return Risk(
        **_labelled(found, design, target, list(estimators), points),
        target=target,
        loss=loss,
        at=tuple(points[0]),
        method="summation" if exact else "simulation",
        seed=seed,
        unconverged=sum(each.unconverged for each in refitters.values()),
        problems=problems,
    )


@dataclass(frozen=True, eq=False, repr=False)
class Risk:
    """What `bd.risk` returns: arrays by estimator and point.

    The points are labelled by their values where a single number sets each.

    Attributes:
        risk: The expected loss.
        mcse: Its Monte Carlo error.
        bias: The mean error, by element of the target too.
        bias_mcse: Its Monte Carlo error.
        mse: The mean squared error, summed over elements, whatever the loss.
        mse_mcse: Its Monte Carlo error.
        paired_mcse: The error of the difference in risk between an estimator and a rival.
        target: What is estimated.
        loss: The loss that was given.
        at: The sites that the points fix: none for the integrated risk.
        method: `"summation"` or `"simulation"`.
        seed: The seed that repeats the result.
        unconverged: How many refits of the Bayes rule did not converge.
        problems: The reasons to doubt it, and the causes of infinite figures.
    """

    risk: xr.DataArray
    mcse: xr.DataArray
    bias: xr.DataArray
    bias_mcse: xr.DataArray
    mse: xr.DataArray
    mse_mcse: xr.DataArray
    paired_mcse: xr.DataArray
    target: str
    loss: Any
    at: tuple[str, ...]
    method: Literal["summation", "simulation"]
    seed: int
    unconverged: int = 0
    problems: tuple[Problem, ...] = ()

    def dominates(self, a: Hashable, b: Hashable) -> bool:
        """Whether `a` is better than `b` at some of these points and worse at none, beyond the paired error."""
        labels = self.risk.indexes["estimator"].tolist()
        for label in (a, b):
            if label not in labels:
                raise ModelError(f"There is no estimator {label!r}; there are {labels}.")
        i, j = labels.index(a), labels.index(b)
        own, rival = self.risk.to_numpy()[[i, j]]
        errors = -ndtri(_FALSE_VERDICTS / len(own)) * self.paired_mcse.to_numpy()[i, j]
        margin = np.nan_to_num(errors + _ROUNDING * np.minimum(abs(own), abs(rival)), posinf=0)
        return bool((own <= rival + margin).all() and (own < rival - margin).any())

    def to_frame(self) -> pd.DataFrame:
        """One row for each estimator and point. The bias is there for a scalar target."""
        columns = {"risk": self.risk, "mcse": self.mcse, "bias": self.bias, "mse": self.mse}
        return pd.DataFrame({name: each.to_series() for name, each in columns.items() if each.ndim == 2})

    def __repr__(self) -> str:
        name = getattr(self.loss, "__name__", None) or repr(self.loss)
        kind = f"Risk at values of {', '.join(self.at)}" if self.at else "Integrated risk"
        frame = self.to_frame() if self.at else self.to_frame().droplevel("point")
        table = frame.to_string(float_format="{:.4g}".format, max_rows=40)
        return "\n".join([f"{kind}, for '{self.target}' under {name}, by {self.method}", table, *self.problems])


class _Infinity(NamedTuple):
    estimator: int
    figure: int
    point: Data
    kind: str


class _RiskStudy:
    def __init__(self, design: Design, scorer: Scorer, target: str, replicates: int, seed: int) -> None:
        self._design, self._scorer, self._target = design, scorer, target
        self._replicates, self._seed, self._node = replicates, seed, design.statements.quantities[target]
        self._figures = len(scorer.labels) * scorer.width
        self._are_discrete = [design.statements.sites[name].support.is_discrete for name in design.outcomes]
        self._truth = ByRow(lambda values: evaluate([self._node], values)[0])
        self._density = OutcomeDensity(design.statements, design.outcomes)
        self._is_unsettled = False
        self._infinite: list[_Infinity] = []

    @property
    def problems(self) -> list[Problem]:
        """One for each estimator, about the first of its figures that is infinite anywhere."""
        found = []
        for k, label in enumerate(self._scorer.labels):
            if own := [each for each in self._infinite if each.estimator == k]:
                first = min(own, key=lambda each: each.figure)
                what = ("risk", "mean squared error", "bias")[min(first.figure, 2)]
                where = f" at {in_words(rows_of(first.point, None), 0)}" if first.point else ""
                where += " and elsewhere" if any(each.point is not first.point for each in own) else ""
                message = f"The {what} of {label!r} is not finite{where}: {_CAUSES[first.kind]}"
                found.append(Problem(first.kind, message, [self._target]))
        return [*found, Problem("unsettled_sum", _UNSETTLED, [self._target])] if self._is_unsettled else found

    def by_summation(self, points: list[dict[str, HostArray]]) -> list[Averages] | None:
        """None unless every point can be summed."""
        lattice, found = Lattice(self._design.statements, self._unfixed(points[0])), []
        if not lattice.is_countable:
            return None
        most = min(MOST_STATES, _STATES_IN_ALL // len(points), 8 * batching.NUMBERS_AT_ONCE // self._figures)
        most = min(most, max(self._replicates, PILOT)) if self._scorer.refits else most
        for point in points:
            if (averages := self._summed(lattice, point, most)) is None:
                self._infinite.clear()
                return None
            found.append(averages)
        return found

    def by_simulation(self, point: Data) -> Averages:
        design, scorer, names = self._design, self._scorer, [*self._design.outcomes, self._target]
        running, numbers = (
            RunningAverages(scorer.errors_recur(all(self._are_discrete))),
            self._figures + len(scorer.labels) ** 2,
        )
        numbers += sum(design.statements.sites[name].size for name in design.outcomes)
        parts = math.ceil(self._replicates / batching.batch_size(numbers, self._replicates))
        size = math.ceil(self._replicates / parts)  # so that the last batch wastes little
        seeds = np.random.SeedSequence(self._seed).generate_state(parts + 1).tolist()
        for batch, seed in zip(batching.batches(self._replicates, size), seeds, strict=False):
            count = batch.stop - batch.start
            values = rows_of(design.simulated(point, size, seed, names), slice(count))
            running.add(scorer(values, values[self._target], np.full(count, 1 / self._replicates), seed))

        def more_figures(k: int) -> Iterator[HostArray]:
            count = min(_PLENTY, _FURTHER_NUMBERS // numbers) if k in scorer.plain else 0
            batches = design.in_batches(point, count, seeds[-1], names, size)
            for seed, values in enumerate(batches):
                figures = scorer.of_plain(k, values, values[self._target], seed, checks=False)
                yield figures[~np.isnan(figures).any(axis=1)]

        averages = running.averages()
        for k, means in enumerate(averages.mean.copy()):
            self._mark(averages, k, means, point, "infinite_value")
            tails = _infinite_means(running.first_figures(k), more_figures(k))
            self._mark(averages, k, np.where(np.isfinite(means), tails, 0), point, "infinite_loss")
        if scorer.plain and any(self._are_discrete):
            self._try_the_ends(averages, point, self._pilot(point))
        return averages

    def _unfixed(self, point: Data) -> list[str]:
        return ancestry(self._design.statements, [*self._design.outcomes, *self._node.reads], point)

    def _pilot(self, point: Data) -> Data:
        return self._design.simulated(point, PILOT, self._seed, self._unfixed(point))

    @np.errstate(invalid="ignore", over="ignore")
    def _summed(self, lattice: Lattice, point: Data, most: int) -> Averages | None:
        pilot, averages, shares, reached = self._pilot(point), None, np.array(np.inf), 0
        for depth in DEPTHS:
            if shares.max() <= _RIM_SHARES[0] or (states := lattice.at(point, pilot, depth, most)) is None:
                break
            scores = self._of_states(states, point, is_far=depth > DEPTHS[0])
            parts = states.chances[:, None, None] * scores.figures
            rim = np.abs(parts[states.is_rim]).sum(axis=0)
            shares, ways = np.nan_to_num(rim / np.abs(parts).sum(axis=0)), parts[states.is_rim].sum(axis=0) / rim
            averages, reached = summed(scores, states.chances), depth
        if averages is None or self._scorer.draws_actions:
            return None
        if (diverges := shares > _RIM_SHARES[1]).any() and reached < DEPTHS[-1]:
            self._is_unsettled = True
            return None
        limits = np.where(np.isclose(abs(ways), 1), ways * np.inf, np.nan)  # terms of both signs have no sum
        for k, means in enumerate(averages.mean.copy()):
            self._mark(averages, k, means, point, "infinite_value")
            self._mark(averages, k, np.where(diverges[k], limits[k], 0), point, "divergent_sum")
        self._try_the_ends(averages, point, pilot)
        return averages

    def _of_states(self, states: States, point: Data, *, is_far: bool) -> Scores:
        truth = self._truth(with_point(states.values, point))
        if is_far and len(self._scorer.plain) == len(self._scorer.labels):
            # A power of a large count wraps round as an integer. An estimator that indexes by counts needs integers.
            with contextlib.suppress(TypeError, IndexError, ModelError):
                return self._scorer(
                    {name: 1.0 * each for name, each in states.values.items()}, truth, states.chances, 0
                )
        return self._scorer(states.values, truth, states.chances, 0)

    def _try_the_ends(self, averages: Averages, point: Data, pilot: Data) -> None:
        values = _at_the_ends(self._design.statements, self._design.outcomes, {**point, **rows_of(pilot, 0)})
        for k in self._scorer.plain if values else ():
            # An estimator need not be defined for data that will never be seen.
            with contextlib.suppress(ArithmeticError, LookupError, ValueError), np.errstate(all="ignore"):
                figures = self._scorer.of_plain(k, values, self._truth(values), 0, checks=False)
                if np.isinf(figures).any():
                    is_possible = np.isfinite(self._density.of_rows(values))
                    means = np.where(np.isinf(figures), figures, 0)[is_possible].sum(axis=0)
                    self._mark(averages, k, np.where(means == 0, 0, means + averages.mean[k]), point, "infinite_value")

    def _mark(self, averages: Averages, k: int, means: HostArray, point: Data, kind: str) -> None:
        if (is_infinite := ~np.isfinite(means)).any():
            self._infinite.append(_Infinity(k, int(is_infinite.argmax()), point, kind))
            averages.mark_infinite(k, means)


def _infinite_means(figures: HostArray, more: Iterator[HostArray]) -> HostArray:
    """For each figure of (data set, figure): what its mean is if the tail makes it infinite, and otherwise 0.

    While a tail is heavy enough to leave doubt, batches of `more` are added.
    """
    while (is_doubtful := _may_be_too_heavy(figures)) and len(figures) < _PLENTY:
        parts, wanted = [figures], min(_GROWTH * len(figures), _PLENTY)
        while sum(map(len, parts)) < wanted and (part := next(more, None)) is not None:
            parts.append(part)
        if len(parts) == 1:
            break
        figures = np.concatenate(parts)
    if not is_doubtful:
        return np.zeros(figures.shape[1])
    errors = figures[:, 2:]
    size = errors if errors.shape[1] == 1 else np.sqrt(figures[:, 1:2])
    sizes = np.abs(figures)
    with np.errstate(invalid="ignore"):
        is_infinite = mean_looks_infinite(sizes, np.hstack([size, size, errors]))
        if len(figures) >= _PLENTY // 5:
            is_infinite |= outgrows_a_log_normal(sizes)
    is_infinite &= (sizes == sizes.max(axis=0)).sum(axis=0) < _TIES_AT_A_CAP
    is_infinite[1] |= is_infinite[2:].any()
    signs = np.sign(np.take_along_axis(figures, np.argsort(sizes, axis=0)[-_EXTREMES:], axis=0))
    return np.where(is_infinite, np.where(np.ptp(signs, axis=0) < 2, np.copysign(np.inf, signs[-1]), np.nan), 0)


def _may_be_too_heavy(figures: HostArray) -> bool:
    """Whether k of the loss or the squared error is within three standard errors of 1, or above it."""
    error = 2 / math.sqrt(3 * math.sqrt(len(figures)))
    return bool((pareto_k(np.abs(figures[:, :2])) > max(1 - 3 * error, _LEAST_K)).any())


def _at_the_ends(statements: Statements, outcomes: Collection[str], row: Data) -> Data:
    """Copies of one row of values, with counts moved to the ends of their range: singly, by site, and all together.

    Such data may be too rare to be listed or simulated, and are where estimators divide by zero.
    """
    changes: list[dict[str, HostArray]] = []
    for side in ("low", "high"):
        together = {}
        for site in (statements.sites[name] for name in outcomes):
            if not site.support.is_discrete or (node := getattr(site.support, side)) is None:
                continue
            value, end = row[site.name], evaluate_on_host([node], row)[0]
            together[site.name] = end = np.where(np.isfinite(end), end, value).astype(value.dtype)
            places = np.arange(site.size).reshape(site.shape)
            cells = np.unique(np.linspace(0, site.size - 1, _MOST_CELLS).astype(int))
            changes += [{site.name: end}, *({site.name: np.where(places == cell, end, value)} for cell in cells)]
        changes += [together] if together else []
    return {name: np.stack([each.get(name, row[name]) for each in changes]) for name in row} if changes else {}


def _labelled(
    found: list[Averages], design: Design, target: str, labels: list[Any], points: list[dict[str, HostArray]]
) -> dict[str, Any]:
    mean, mcse, paired = (np.stack(each, axis=-2) for each in zip(*found, strict=True))
    scalars = {name: np.array([each[name] for each in points]) for name, value in points[0].items() if not value.ndim}
    varying = [name for name in points[0] if any((each[name] != points[0][name]).any() for each in points)]
    setting = varying or list(points[0])
    index = pd.Index(labels, tupleize_cols=False)
    coords = {
        **{name: ("point", each) for name, each in scalars.items()},
        "estimator": ("estimator", index),
        "point": scalars[setting[0]] if len(setting) == 1 and setting[0] in scalars else np.arange(len(points)),
    }
    dims, shape = ("estimator", "point"), (*mean.shape[:2], *design.statements.quantities[target].shape)
    arrays = {"paired_mcse": xr.DataArray(paired.swapaxes(1, 2), dims=("estimator", "rival", "point"))}
    for names, figures in ((("risk", "mse", "bias"), mean), (("mcse", "mse_mcse", "bias_mcse"), mcse)):
        arrays |= {name: xr.DataArray(figures[..., k], dims=dims) for k, name in enumerate(names[:2])}
        arrays[names[2]] = labelled({target: figures[..., 2:].reshape(shape)}, design.statements, dims)[target]
    arrays["paired_mcse"].coords["rival"] = ("rival", index)
    return {name: each.assign_coords(coords).rename(name) for name, each in arrays.items()}
