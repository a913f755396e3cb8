"""Hamiltonian Monte Carlo in the coordinates of `program/whitening.py`, with the fit of their Gaussian stand-ins.

The fit needs only gradients, on the host, in the terms that the likelihood sees.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import block_diag

from bayesdsl import thresholds
from bayesdsl.graph.evaluate import Values, evaluate_on_host
from bayesdsl.graph.node import digest_of
from bayesdsl.kernels.adaptation import BlockTarget
from bayesdsl.kernels.hmc import Hamiltonian, kept_points, matrix_power
from bayesdsl.kernels.protocol import State, States, Updates, for_chains, of_chains, stacked
from bayesdsl.numerics.arrays import Array, HostArray
from bayesdsl.numerics.ascent import LOG_WIDTH, Mode, RowObjective, ascend, ascend_to_mass
from bayesdsl.numerics.operands import Untraced
from bayesdsl.numerics.random import RandomStream
from bayesdsl.program.whitening import Stage, Whitening
from bayesdsl.search.density import CompiledDensity

_NUDGE = 1e-6  # of a coordinate's size, for finite differences
_NEARLY_ZERO = 1e-100
_GRADIENTS_A_FIT, _FEWEST_POINTS, _EARLY_POINTS, _MOST_POINTS = 500, 4, 8, 32
_PROBES = 4  # each with random signs, which average out what the groups of a site do to one another
_GRADIENTS_FOR_ROOM, _MOST_ROUNDS_FOR_ROOM = 1000, 12
_LEAST_CURVATURE = 0.25  # of the mean, for a site with no prior to bound what the probes get wrong
_BALANCINGS = 6
_CLIMBS, _STEPS_UPHILL = 3, 30
_SHRINKINGS = np.array([[1], [0.1], [0.01]])
_FARTHEST_START = 4.0  # in units of an effect's scale
_WINDOWS_TO_FIT = 4  # the last window of the first round learns the metric under the map that stays
_Roots = dict[Stage, list[HostArray]]


@dataclass(frozen=True, kw_only=True)
class WhitenedHamiltonian(Hamiltonian):
    fit: "StandInFit"
    stand_ins: tuple[str, ...]

    @classmethod
    def of(cls, whitening: Whitening) -> "WhitenedHamiltonian":
        target = BlockTarget(*whitening.white, tuning=frozenset(whitening.tuning))
        return cls(target, fit=StandInFit(whitening, target.widths), stand_ins=tuple(whitening.tuning))

    def init(self, chains: Sequence[Values]) -> tuple[list[Updates], States]:
        with np.errstate(all="ignore"):
            updates, states = zip(*(self._started(*start) for start in self.fit.starts(chains)), strict=True)
        return list(updates), stacked(states)

    def _started(self, point: HostArray, stand_ins: list[HostArray], scales: HostArray) -> tuple[Updates, States]:
        sites = self.target.sites(self.fit.named(stand_ins), point, evaluate_on_host)
        return sites, self._placed(point, stand_ins, scales)

    def _placed(self, point: HostArray, stand_ins: list[HostArray], scales: HostArray) -> States:
        begun = self.target.cleared(1, point, np.diag(scales) if self.target.is_dense else scales)
        return begun | self._first_tuning(1, is_placed=True) | _state_of(1, stand_ins, 0)

    def step(self, values: Values, state: State, random: RandomStream, adaptation_rate: Array) -> tuple[Updates, State]:
        return super().step(self._with_stand_ins(values, state), state, random, adaptation_rate)

    def _with_stand_ins(self, values: Values, state: State) -> dict[str, Array]:
        return {**values, **dict(zip(self.stand_ins, state["stand_ins"], strict=True))}

    def _adapt(self, states: States, *, reshape: bool) -> States:
        windows, stand_ins = states["windows"][0], of_chains(states["stand_ins"], 0)
        if reshape and (windows < _WINDOWS_TO_FIT or windows % 2) and len(points := kept_points(self._points(states))):
            with np.errstate(all="ignore"):
                stand_ins = self.fit.improved(
                    stand_ins, points, _MOST_POINTS if windows >= _WINDOWS_TO_FIT - 1 else _EARLY_POINTS
                )
        own = _state_of(len(states["count"]), stand_ins, windows + reshape)
        return super()._adapt(states, reshape=reshape) | own

    def _points(self, states: States) -> HostArray:
        return np.asarray(states["points"])


def _state_of(chains: int, stand_ins: Sequence[HostArray], windows: float) -> States:
    copies = [np.repeat(each[None], chains, axis=0) for each in stand_ins]
    return {"stand_ins": copies} | for_chains(chains, windows=windows)


@dataclass(frozen=True, eq=False)
class StandInFit(Untraced):
    """The stand-ins are a list in the order of `Whitening.tuning`."""

    whitening: Whitening
    widths: HostArray

    @functools.cached_property
    def _likelihood(self) -> RowObjective:
        return CompiledDensity.of(self.whitening.likelihood, self.whitening.standard.unconstrained).given({})

    def named(self, stand_ins: Sequence[Array]) -> Values:
        return dict(zip(self.whitening.tuning, stand_ins, strict=True))

    def _standard(self, stand_ins: Sequence[HostArray], white: HostArray) -> HostArray:
        values, name = self.named(stand_ins), self.whitening.standard.name
        return np.array([evaluate_on_host(self.whitening.forward[:1], {**values, name: each})[0] for each in white])

    # Starts

    def starts(self, chains: Sequence[Values]) -> Iterator[tuple[HostArray, list[HostArray], HostArray]]:
        """For each chain: a white point around the bulk that it climbs to, the stand-ins there, and a first metric."""
        whitening, is_effect, is_held = self.whitening, self.whitening.is_effect, self.whitening.is_hyperparameter

        def value_and_grad(points: HostArray) -> tuple[HostArray, HostArray]:
            (heights, slopes), effects = self._likelihood.value_and_grad(points), points * is_effect
            return heights - (effects**2).sum(axis=1) / 2, slopes - effects

        objective = RowObjective(lambda points: value_and_grad(points)[0], value_and_grad)
        points, widths = np.array([*map(self._shrunk, chains)]), np.where(is_effect, 1, self.widths)
        points, _, scales, _ = ascend(objective.holding(self._is_shrunk | is_held), points, widths, _STEPS_UPHILL)
        for _ in range(_CLIMBS):
            ends = ascend_to_mass(objective, points, widths, _STEPS_UPHILL, scales, is_held)
            points = np.array([*map(self._rescaled, ends.points, ends.scales)])
            scales = ends.scales * [
                self._spreads(old) / self._spreads(new) for old, new in zip(ends.points, points, strict=True)
            ]
        for point, metric in zip(points, np.where(is_held, thresholds.FIRST_SCALE, scales), strict=True):
            stand_ins, metric[whitening.place] = self._fitted(point[None], metric), 1
            (white,) = evaluate_on_host([whitening.backward], {**self.named(stand_ins), whitening.standard.name: point})

            def log_density(white: HostArray, stand_ins: list[HostArray] = stand_ins) -> HostArray:
                return objective.log_density(self._standard(stand_ins, white))

            near = Mode(white, float(objective.log_density(point[None])[0]), metric / 3, 0)
            rng = np.random.default_rng(list(digest_of(point)))
            yield near.dispersed(replace(objective, log_density=log_density), rng), stand_ins, metric

    @functools.cached_property
    def _is_shrunk(self) -> HostArray:
        """The effects and the other large sites. The others are first fitted without them."""
        whitening = self.whitening
        is_large = np.arange(len(self.widths)) >= whitening.leaders
        return np.asarray(whitening.is_effect | (is_large & ~whitening.is_hyperparameter))

    def _shrunk(self, values: Values) -> HostArray:
        """The standard point, with smaller effects if they fit better. Large ones may lie on a plateau."""
        (point,) = evaluate_on_host([self.whitening.standard.inverse], values)
        smaller = _SHRINKINGS * np.clip(np.nan_to_num(point), -_FARTHEST_START, _FARTHEST_START)
        shrunk = np.where(self._is_shrunk, smaller, point)
        return np.asarray(shrunk[self._likelihood.log_density(shrunk).argmax()])

    def _rescaled(self, point: HostArray, scales: HostArray) -> HostArray:
        """A step of EM for each hyperparameter that is a plain scale. The effects stay as the likelihood sees them."""
        axes, spreads, moved = np.eye(self.whitening.place.start, len(point)), self._spreads(point), point
        for axis in axes:
            growth = np.nan_to_num(np.log(self._spreads(point + _NUDGE * axis) / spreads)) / _NUDGE
            if (is_scaled := np.abs(growth) > 1e-6).any() and np.ptp(growth[is_scaled]) < 1e-6:
                sizes = (point**2 + scales**2) * (spreads / self._spreads(moved)) ** 2
                change = np.log(np.append(sizes[is_scaled], 1).mean()) / 2 / growth[is_scaled][0]
                moved = moved + axis * np.clip(change, -LOG_WIDTH, LOG_WIDTH)
        seen = _times(self._roots(point), point[None]) + (moved - point)
        moved = _times(_inverses(self._roots(moved)), seen)
        return np.asarray(moved[0] if np.isfinite(self._likelihood.log_density(moved)).all() else point)

    def _spreads(self, point: HostArray) -> HostArray:
        """Of each coordinate under its prior, in the terms that the likelihood sees."""
        squares = {stage: [root**2 for root in roots] for stage, roots in self._roots(point).items()}
        return np.sqrt(_times(squares, np.ones((1, len(point)))) + _NEARLY_ZERO**2).ravel()

    # The stand-ins

    def improved(self, stand_ins: list[HostArray], white: HostArray, most: int) -> list[HostArray]:
        """From as many of these white points as it can afford."""
        affordable = np.clip(_GRADIENTS_A_FIT // (self.whitening.leaders + _PROBES), _FEWEST_POINTS, most)
        chosen = np.unique(np.linspace(0, len(white) - 1, affordable).round().astype(int))
        points = self._standard(stand_ins, white[chosen])
        found = self._fitted(points, points.std(axis=0))
        return found if all(np.isfinite(each).all() for each in found) else stand_ins

    def _fitted(self, points: HostArray, scales: HostArray) -> list[HostArray]:
        """From the likelihood's slope and curvature, averaged over standard points of about these `scales`.

        The tail is summed out of the head's, as a Gaussian would be at typical hyperparameters.
        """
        whitening, count = self.whitening, self.whitening.leaders
        around, typical = _Differences(self, points, scales), self._roots(np.median(points, axis=0))
        crossed = around.curvature(np.eye(count, points.shape[1]))
        blocks = {stage: _positive(around.blocks(stage), lambda sizes: np.fmax(sizes, 0)) for stage in whitening.tail}
        for stage in (stage for stage in whitening.tail if not whitening.is_effect[stage.place].any()):
            blocks[stage] = np.fmax(blocks[stage], _LEAST_CURVATURE * blocks[stage].mean() + _NEARLY_ZERO)
        white, pulls, resisted = self._room(around, typical, blocks, crossed)
        shifts = _times(typical, white)
        spared, standard = shifts @ crossed.T, _times(_inverses(typical), around.centre[None])[0]
        marginal = crossed[:, :count] - spared - spared.T + resisted
        slope, own = around.slope.copy(), slice(whitening.place.start, count)
        slope[:count] += white @ (standard * whitening.is_effect) - shifts @ slope
        if whitening.head:
            floor = np.where(whitening.is_effect, 0, self.widths**-2.0)[own]
            marginal[own, own] = _positive(marginal[None, own, own], np.abs)[0] + np.diag(floor)
        found = []
        for stage in whitening.stages:
            if stage in whitening.head:
                groups = np.arange(stage.place.start, stage.place.stop).reshape(-1, stage.width, 1)
                blocks[stage] = marginal[groups, groups.mT]
            follows = (marginal if stage in whitening.head else pulls)[: stage.leaders, stage.place]
            linear = (
                slope[stage.place] + (blocks[stage] @ around.centre[stage.place].reshape(-1, stage.width, 1)).ravel()
            )
            found += [linear + around.centre[: stage.leaders] @ follows, blocks[stage], follows]
        return found + (self._mixing(marginal, typical, blocks) if whitening.is_mixed else [])

    def _room(
        self, around: "_Differences", roots: _Roots, blocks: dict[Stage, HostArray], crossed: HostArray
    ) -> tuple[HostArray, HostArray, HostArray]:
        """How far the tail falls as each leader rises; the pulls that move it so far; and the curvature of those moves.

        Where its groups are tied, each may not make room as if no other did, and conjugate gradients share it out.
        """
        whitening, is_effect = self.whitening, self.whitening.is_effect
        stages = [stage for stage in whitening.tail if stage.leaders]
        precisions = {stage: stage.precision(roots[stage], blocks[stage], is_effect[stage.place]) for stage in stages}
        inverses = {stage: _inverse(each) for stage, each in precisions.items()}
        residual = _times(roots, crossed, transposed=True)
        direction = preconditioned = _by_blocks(inverses, residual)
        if whitening.has_loose_tail or not direction.any():
            return direction, crossed, direction @ residual.T
        white, resistance = np.zeros((2, *crossed.shape))
        for _ in range(np.clip(_GRADIENTS_FOR_ROOM // (len(crossed) * around.count), 1, _MOST_ROUNDS_FOR_ROOM)):
            change = _times(roots, around.curvature(_times(roots, direction)), transposed=True) + direction * is_effect
            size = np.vecdot(residual, preconditioned)[:, None]
            length = np.fmax(_finite(size / np.vecdot(direction, change)[:, None]), 0)
            white, resistance, residual = (
                white + length * direction,
                resistance + length * change,
                residual - length * change,
            )
            preconditioned = _by_blocks(inverses, residual)
            direction = preconditioned + _finite(np.vecdot(residual, preconditioned)[:, None] / size) * direction
        return white, _times(_inverses(roots), _by_blocks(precisions, white), transposed=True), white @ resistance.T

    def _mixing(self, marginal: HostArray, roots: _Roots, blocks: dict[Stage, HostArray]) -> list[HostArray]:
        """The matrix that gives the head its joint normal law at these roots, where its stages see only the blocks."""
        whitening, few, mixing = self.whitening, self.whitening.place.start, np.eye(len(marginal))
        head, is_effect = {stage: roots[stage] for stage in whitening.head}, whitening.is_effect
        precisions = [stage.precision(roots[stage], blocks[stage], is_effect[stage.place]) for stage in head]
        inverse = block_diag(*(each for own in precisions for each in _inverse(np.linalg.cholesky(own))))
        joint = _times(head, _times(head, marginal, transposed=True).T, transposed=True) + np.diag(
            is_effect[: len(mixing)]
        )
        root = matrix_power(inverse @ joint[few:, few:] @ inverse.T, -0.5)
        mixing[few:, few:], mixing[few:, :few] = root, -root @ root @ inverse @ joint[few:, :few]
        return [mixing, np.linalg.inv(mixing)]

    def _roots(self, point: HostArray) -> _Roots:
        stages = self.whitening.stages
        nodes = [part.root for stage in stages for part in stage.parts]
        found = iter(evaluate_on_host(nodes, {self.whitening.standard.name: point}))
        return {stage: [np.nan_to_num(next(found)) for _ in stage.parts] for stage in stages}


class _Differences:
    """Derivatives of the likelihood in the terms that it sees, averaged over some points."""

    def __init__(self, fit: StandInFit, points: HostArray, scales: HostArray) -> None:
        self._fit, self._rng, whitening = fit, np.random.default_rng(0), fit.whitening
        roots = [*map(fit._roots, points)]
        self._inverses, self.count = [*map(_inverses, roots)], len(points)
        self._seen = np.concatenate([*map(_times, roots, points[:, None])])
        self._slopes = [self._slopes_near(k, point[None])[0] for k, point in enumerate(self._seen)]
        self.centre, self.slope = self._seen.mean(axis=0), _finite(np.mean(self._slopes, axis=0))
        sizes = np.abs(self._seen).max(axis=0) + scales * fit._spreads(points[0]) + _NEARLY_ZERO
        for part in (part for stage in whitening.stages for part in stage.parts if part.root.reads):
            pooled = np.flatnonzero(whitening.is_effect[part.place]) + part.start
            sizes[pooled] = np.fmax(sizes[pooled], _NUDGE**0.5 * sizes[pooled].max())  # or some would not show
        self._nudges = _NUDGE * sizes

    def _slopes_near(self, k: int, seen: HostArray) -> HostArray:
        moves = (seen != self._seen[k])[:, self._fit.whitening.is_hyperparameter].any(axis=1)
        found = np.empty_like(seen)
        for rows in filter(len, [np.flatnonzero(~moves), *np.flatnonzero(moves)[:, None]]):
            inverses = _inverses(self._fit._roots(seen[rows[0]])) if moves[rows[0]] else self._inverses[k]
            slopes = self._fit._likelihood.value_and_grad(_times(inverses, seen[rows]))[1]
            found[rows] = _times(inverses, slopes, transposed=True)
        return found

    def _curvature_at(self, k: int, directions: HostArray) -> HostArray:
        steps = 1 / np.fmax(np.abs(directions / self._nudges).max(axis=1, keepdims=True), _NEARLY_ZERO)
        return _finite((self._slopes[k] - self._slopes_near(k, self._seen[k] + steps * directions)) / steps)

    def curvature(self, directions: HostArray) -> HostArray:
        """Each row times minus the Hessian."""
        return np.asarray(sum(self._curvature_at(k, directions) for k in range(len(self._seen))) / len(self._seen))

    def blocks(self, stage: Stage) -> HostArray:
        """Those on the diagonal of minus the Hessian."""
        width, probes = stage.width, 1 if self._fit.whitening.has_loose_tail or stage.size == stage.width else _PROBES
        nudges, total = self._nudges[stage.place].reshape(-1, width), 0
        directions = np.zeros((probes * width, len(self.centre)))
        for k in range(len(self._seen)):
            signs = self._rng.choice([-1.0, 1.0], (probes, 1, len(nudges), 1))
            directions[:, stage.place] = (signs * np.eye(width)[:, None] * nudges).reshape(len(directions), -1)
            total += (signs * self._curvature_at(k, directions)[:, stage.place].reshape(probes, width, -1, width)).mean(
                0
            )
        return np.asarray(np.swapaxes(total, 0, 1) / nudges[:, :, None] / len(self._seen))


def _finite(array: HostArray) -> HostArray:
    return np.where(np.isfinite(array), array, 0)


def _times(roots: _Roots, rows: HostArray, *, transposed: bool = False) -> HostArray:
    """Each row, with the coordinates of these stages multiplied by their roots."""
    rows = rows.copy()
    for stage, own in roots.items():
        rows[:, stage.place] = stage.times(own, rows[:, stage.place].T, transposed=transposed).T
    return rows


def _by_blocks(matrices: dict[Stage, HostArray], rows: HostArray) -> HostArray:
    """Each row times the blocks of these stages, and 0 elsewhere."""
    found = np.zeros(rows.shape)
    for stage, own in matrices.items():
        found[:, stage.place] = (
            (own @ rows[:, stage.place].T.reshape(-1, stage.width, len(rows))).reshape(-1, len(rows)).T
        )
    return found


def _inverses(roots: _Roots) -> _Roots:
    return {stage: [*map(_inverse, own)] for stage, own in roots.items()}


def _inverse(matrices: HostArray) -> HostArray:
    matrices = matrices + _NEARLY_ZERO * np.eye(matrices.shape[-1])
    try:
        return 1 / matrices if matrices.shape[-1] == 1 else np.linalg.inv(matrices)
    except np.linalg.LinAlgError:
        return np.linalg.pinv(matrices)


def _positive(matrices: HostArray, mend: Callable[[HostArray], HostArray]) -> HostArray:
    """Symmetric, and with their eigenvalues mended in units that balance the rows (Ruiz, 2001)."""
    matrices, units = _finite(matrices + matrices.mT) / 2, np.ones((*matrices.shape[:2], 1))
    for _ in range(_BALANCINGS):
        units = np.fmax(units * np.abs(matrices / units / units.mT).max(axis=2, keepdims=True) ** 0.5, _NEARLY_ZERO)
    sizes, axes = np.linalg.eigh(matrices / units / units.mT)
    return np.asarray(units * axes * (mend(sizes) + 1e-12)[:, None] @ (units * axes).mT)
