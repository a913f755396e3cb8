"""The centre and covariance of a block in unconstrained coordinates: first from its mode, then from the chains."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from bayesdsl import thresholds
from bayesdsl.graph.evaluate import Values, evaluate, evaluate_on_host, hoisted
from bayesdsl.graph.gradients import for_gradients
from bayesdsl.graph.node import Node, digest_of
from bayesdsl.kernels.protocol import State, States, Updates, for_chains, of_chains, stacked
from bayesdsl.numerics import lockstep
from bayesdsl.numerics.arrays import Array, HostArray
from bayesdsl.numerics.ascent import LOG_WIDTH, UNKNOWN_WIDTH, Mode, ascend, mode_at
from bayesdsl.numerics.elementary import as_target
from bayesdsl.numerics.operands import derived
from bayesdsl.program.program import Program
from bayesdsl.program.transforms import ChangeOfVariables
from bayesdsl.results.nested_rhat import start_count
from bayesdsl.search.density import CompiledDensity

_SAME_PLACE = 0.25  # a squared distance in standard deviations
_FAR_APART = 4.0  # the variance between chains, over that within them


@dataclass(frozen=True)
class BlockTarget:
    """A block of continuous sites, with its conditional density in unconstrained coordinates."""

    block: ChangeOfVariables
    density: Node
    seeks_mode: bool = True
    by_differences: bool = False
    """The search for the mode does without a compiled gradient, which for a few sites would cost more than it saves."""
    tuning: frozenset[str] = frozenset()
    """Variables that are no sites, and that only warm-up changes."""

    @classmethod
    def of(
        cls, program: Program, names: Sequence[str], conditional: Node | None = None, **options: Any
    ) -> "BlockTarget":
        block = ChangeOfVariables.of([site for name, site in program.sites.items() if name in names])
        return cls(block, block.density(conditional or program.conditional(names)), **options)

    @property
    def size(self) -> int:
        return self.block.unconstrained.size

    @property
    def widths(self) -> HostArray:
        """Nothing is known of the units of a whole line, but a log seldom spreads over more than a few."""
        return np.where(np.broadcast_to(self.block.is_unbounded, self.size), UNKNOWN_WIDTH, LOG_WIDTH)

    @property
    def is_dense(self) -> bool:
        return self.size <= thresholds.LARGEST_DENSE_METRIC

    @property
    def others(self) -> frozenset[str]:
        """The sites outside the block that its density reads."""
        return self.density.reads - self.tuning - {self.block.name}

    @derived
    def _for_gradients(self) -> Node:
        return for_gradients(self.density)

    def given(self, values: Values) -> Callable[[Array], Array]:
        density = hoisted([self.density if lockstep.is_on() else self._for_gradients], values, [self.block.name])
        return lambda unconstrained: as_target(density({self.block.name: unconstrained})[0])

    def unconstrained(self, values: Values) -> Array:
        return evaluate([self.block.inverse], values)[0]

    def sites(self, values: Values, unconstrained: Array, run: Callable[..., list[Array]] = evaluate) -> Updates:
        stored = run(list(self.block.stored.values()), {**values, self.block.name: unconstrained})
        return dict(zip(self.block.stored, stored, strict=True))

    def unwhiten(self, state: State, white: Array) -> Array:
        return state["cholesky"] @ white if self.is_dense else state["cholesky"] * white

    def observe(self, state: State, unconstrained: Array) -> State:
        """The state, with one more point in its sums."""
        offset = unconstrained - state["centre"]
        squares = jnp.outer(offset, offset) if self.is_dense else offset**2
        return {
            **state,
            "count": state["count"] + 1,
            "sum": state["sum"] + offset,
            "squares": state["squares"] + squares,
        }

    def cleared(self, chains: int, centre: HostArray, cholesky: HostArray) -> States:
        return for_chains(chains, centre=centre, cholesky=cholesky, count=0, sum=0 * centre, squares=0 * cholesky)

    def start(self, chains: Sequence[Values]) -> tuple[list[Updates], States, bool]:
        """Each chain seeks a mode from its own start, so that separate modes still show. Says if one was found."""
        points = np.array([evaluate_on_host([self.block.inverse], values)[0] for values in chains])
        with np.errstate(all="ignore"):
            modes = self._modes(chains, points) if self.is_dense and self.seeks_mode else []
        if not any(modes):
            cholesky = np.eye(self.size) if self.is_dense else np.ones(self.size)
            return [{} for _ in chains], self.cleared(len(chains), np.mean(points, axis=0), cholesky), False
        best = max(filter(None, modes), key=lambda mode: mode.log_mass)
        updates = [
            {} if mode is None else self._near(mode, values, point)
            for mode, values, point in zip(modes, chains, points, strict=True)
        ]
        return (
            updates,
            stacked([self.cleared(1, mode.point, mode.root) for mode in (mode or best for mode in modes)]),
            True,
        )

    @functools.cached_property
    def _compiled(self) -> CompiledDensity:
        return CompiledDensity.of(self.density, self.block.unconstrained, by_differences=self.by_differences)

    def _modes(self, chains: Sequence[Values], points: HostArray) -> list[Mode | None]:
        """Chains that share their density climb side by side, and share the modes that they reach."""
        if self.others and len(chains) > 1:
            return [self._modes([values], point[None])[0] for values, point in zip(chains, points, strict=True)]
        objective, modes = self._compiled.given(chains[0]), list[Mode]()
        ends = ascend(objective, points, self.widths)
        for row, point in enumerate(ends.points):
            known = (mode for mode in modes if mode.is_peak and mode.squared_distance(point) < _SAME_PLACE)
            modes.append(next(known, None) or mode_at(objective, ends, row, self.widths))
        return [mode if mode.is_peak else None for mode in modes]

    def _near(self, mode: Mode, values: Values, seed: HostArray) -> Updates:
        point = mode.dispersed(self._compiled.given(values), np.random.default_rng(list(digest_of(seed))))
        return self.sites(values, point, evaluate_on_host)

    def adapted(self, states: States, adapt: Callable[[States], States]) -> States:
        """Adapt all chains together; or those of each start alone if they lie far apart, as separate modes do.

        The chains of one start count as one long chain, since each has seen too little to know its own centre.
        """
        start_of_chain = np.arange(len(states["count"])) % start_count(len(states["count"]))
        groups = [np.flatnonzero(start_of_chain == start) for start in range(start_of_chain.max() + 1)]
        count = np.maximum(states["count"], 1)[:, None]
        means = np.stack([states["sum"][group].sum(axis=0) / count[group].sum() for group in groups])
        states = states | {"sum": means[start_of_chain] * states["count"][:, None]}
        offsets = states["sum"] / count
        squares = np.diagonal(states["squares"], axis1=1, axis2=2) if self.is_dense else states["squares"]
        if ((states["centre"] + offsets).var(axis=0) <= _FAR_APART * (squares / count - offsets**2).mean(axis=0)).all():
            return adapt(states)
        apart = stacked([adapt(of_chains(states, group)) for group in groups])
        return of_chains(apart, np.argsort(np.concatenate(groups)))

    def learnt(self, states: States, effective: float, trust: float, *, within: bool) -> tuple[HostArray, HostArray]:
        """The centre and covariance root from the sums, worth `effective` draws, against `trust` for the old ones.

        With `within`, differences between the chains do not count.
        """
        old_centre, old_cholesky = states["centre"][0], states["cholesky"][0]
        states = of_chains(states, states["count"] >= 4)  # a chain counts no draws while it visits another mode
        if not len(count := states["count"][:, None]) or effective < 2:
            return old_centre, old_cholesky
        offsets, share = states["sum"] / count, effective / (effective + trust)
        means = states["centre"] + offsets
        between = (means - means.mean(axis=0)) * (not within)
        centre = old_centre + share * (means.mean(axis=0) - old_centre)
        spreads = between.T @ between - offsets.T @ offsets if self.is_dense else (between**2 - offsets**2).sum(axis=0)
        seen = (states["squares"].T / states["count"]).T.mean(axis=0) + spreads / len(means)
        old = old_cholesky @ old_cholesky.T if self.is_dense else old_cholesky**2
        variances, old_variances = (np.diag(each) if self.is_dense else each for each in (seen, old))
        if not (np.isfinite(seen).all() and (variances > 0).all()):
            return old_centre, old_cholesky
        # Scales blend on a log scale, so that a start wrong by orders of magnitude is soon forgotten.
        spread = np.sqrt(variances**share * old_variances ** (1 - share))
        if not self.is_dense:
            return centre, spread
        shape_share = effective / (effective + trust + self.size)
        white = np.linalg.solve(old_cholesky * (np.sqrt(variances / old_variances))[:, None], np.eye(self.size))
        sizes, axes = np.linalg.eigh(white @ seen @ white.T)
        blended = np.linalg.solve(white, axes * np.maximum(sizes, 1e-3) ** (shape_share / 2))
        blended *= (spread / np.linalg.norm(blended, axis=1))[:, None]
        cholesky = np.linalg.qr(blended.T).R.T
        return centre, cholesky * np.sign(np.diag(cholesky))
