"""Effects that follow their hyperparameters: coordinates in which their full conditional is nearly standard normal.

An effect in standard form is u, with a standard normal prior, and the rest of the model sees e = T u. With the
likelihood taken as exp(b'e - e'He / 2), u has the precision P = I + T'HT = LL', and z = L'u - L⁻¹T'b is white whatever
the hyperparameters make of T. So z is non-centred where the data are weak and centred where they are strong, and no
funnel is left. The Gaussian stand-in is fitted in warm-up, and a poor one costs only time.

The coordinates come in this order:
1. The small hyperparameters, as they are.
2. The head, of all other small sites. If its effects are few or tied together, it is one dense stage. Otherwise it is
   whitened group by group, after a constant matrix has given it its correlations, which needs no factorisation.
3. The tail, with a stage for each large site on the whole line. It is whitened group by group, given the head.
4. Any other large sites, as they are.
"""

import functools
import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from bayesdsl import thresholds
from bayesdsl.graph import build
from bayesdsl.graph.algebra import add, lifted, subtract, sum_of
from bayesdsl.graph.evaluate import substitute
from bayesdsl.graph.node import Node, Operation, applied, constant, digest_of, variable
from bayesdsl.graph.operations import output
from bayesdsl.graph.sums import total
from bayesdsl.numerics.arrays import Array, HostArray, Shape, namespace
from bayesdsl.numerics.small_matrices import back_substituted, eliminated
from bayesdsl.numerics.vectorised import quickest_log
from bayesdsl.program.independence import all_at_once, components
from bayesdsl.program.program import Program
from bayesdsl.program.standard_form import Effect, effects_among
from bayesdsl.program.transforms import ChangeOfVariables, transform_of

_WIDEST_UNROLLED = 4
_WORK_OF_A_FACTORISATION = 0.2  # times the cube of its size


class Part(NamedTuple):
    """Consecutive coordinates, as (group, member), with the `Effect.root` that they have."""

    start: int
    shape: tuple[int, ...]
    root: Node

    @property
    def place(self) -> slice:
        return slice(self.start, self.start + math.prod(self.shape))


@dataclass(frozen=True)
class Stage:
    parts: tuple[Part, ...]
    width: int
    """Of the blocks on the diagonal of its precision."""
    leaders: int = 0
    """It follows so many of the first coordinates."""

    @property
    def place(self) -> slice:
        return slice(self.parts[0].start, self.parts[-1].place.stop)

    @property
    def size(self) -> int:
        return sum(math.prod(part.shape) for part in self.parts)

    @property
    def stand_in(self) -> list[Node]:
        """Variables for b, the blocks of H, and how b falls as each leader rises."""
        shapes = (self.size,), (self.size // self.width, self.width, self.width), (self.leaders, self.size)
        return [variable(f"\0stand-in {self.place.start} {k}", shape) for k, shape in enumerate(shapes)]

    def times(self, roots: Sequence[Array], rows: Array, *, transposed: bool = False) -> Array:
        """The block-diagonal matrix of its roots, times a vector or a matrix."""
        xp, found = namespace(rows, *roots), []
        cuts = [part.start - self.place.start for part in self.parts[1:]]
        for part, root, own in zip(self.parts, roots, xp.split(rows, cuts) if cuts else [rows], strict=True):
            if part.shape[1] == 1:
                found.append(root.reshape(-1, *[1] * (own.ndim - 1)) * own)
            else:
                found.append(((root.mT if transposed else root) @ own.reshape(*part.shape, -1)).reshape(own.shape))
        return xp.concatenate(found)

    def precision(self, roots: Sequence[Array], blocks: Array, is_effect: HostArray) -> Array:
        half = self.times(roots, blocks.reshape(-1, self.width), transposed=True).reshape(blocks.shape).mT
        whole = self.times(roots, half.reshape(-1, self.width), transposed=True).reshape(blocks.shape)
        return whole + namespace(whole).asarray(is_effect).reshape(-1, self.width, 1) * np.eye(self.width)

    def mapped(self, is_effect: HostArray, is_forward: bool, *arrays: Array) -> tuple[Array, Array, Array]:
        """From z to u, or back; then e; and the log Jacobian of the way forward. It works on NumPy arrays too."""
        given, linear, blocks, *roots = arrays
        if namespace(*arrays) is jnp and 1 < self.width <= _WIDEST_UNROLLED and self.size > self.width:
            return _unrolled(is_forward, given, linear, blocks, *roots)
        lower, mean, log_jacobian = self.factored(is_effect, linear, blocks, *roots)
        return *self.solved(is_forward, given, lower, mean, *roots), log_jacobian

    def factored(self, is_effect: HostArray, linear: Array, blocks: Array, *roots: Array) -> tuple[Array, Array, Array]:
        """L, L⁻¹T'b and the log Jacobian: the part of `mapped` that does not read the effects."""
        precision, pull = self.precision(roots, blocks, is_effect), self.times(roots, linear, transposed=True)
        if self.width == 1:
            lower = diagonal = namespace(precision).sqrt(precision.ravel())
            mean = pull / lower
        else:
            lower = _cholesky(precision)
            mean, diagonal = _solved(lower, pull.reshape(-1, self.width, 1)), (lower * np.eye(self.width)).sum(axis=-1)
        return lower, mean, -(quickest_log if namespace(diagonal) is jnp else np.log)(diagonal).sum()

    def solved(self, is_forward: bool, given: Array, lower: Array, mean: Array, *roots: Array) -> tuple[Array, Array]:
        if self.width == 1:
            found = (mean + given) / lower if is_forward else lower * given - mean
        else:
            columns = given.reshape(-1, self.width, 1)
            found = _solved(lower, mean + columns, transposed=True) if is_forward else lower.mT @ columns - mean
        return found.ravel(), self.times(roots, found.ravel() if is_forward else given)

    def nodes(self, is_effect: HostArray, is_forward: bool, given: Node, linear: Node, blocks: Node) -> list[Node]:
        """`mapped` in a graph. One dense block takes two operations, so that its factor can be hoisted."""
        roots, layout = [part.root for part in self.parts], [part.shape for part in self.parts]

        def results(
            run: Callable[..., Any], first: Sequence[Any], inputs: list[Node], shapes: list[Shape], work: float
        ) -> list[Node]:
            identity, run = digest_of(run.__name__, *first, layout), functools.partial(run, *first)
            together = applied(Operation("whitening", identity, run, run, work=work), [*inputs, *roots], (), None)
            return [applied(output(k), [together], shape, given.dtype) for k, shape in enumerate(shapes)]

        both = [given.shape, given.shape]
        if not self.size == self.width > 1:
            return results(self.mapped, [is_effect, is_forward], [given, linear, blocks], [*both, ()], self.work)
        shapes: list[Shape] = [blocks.shape, (1, self.size, 1), ()]
        lower, mean, log_jacobian = results(self.factored, [is_effect], [linear, blocks], shapes, self.work)
        return [*results(self.solved, [is_forward], [given, lower, mean], both, self.size**2 / 2), log_jacobian]

    @property
    def work(self) -> float:
        each = 10 if self.width <= _WIDEST_UNROLLED else _WORK_OF_A_FACTORISATION
        return self.size * (20 + 4 * self.width + each * self.width**2)


def _unrolled(is_forward: bool, given: Array, linear: Array, blocks: Array, root: Array) -> tuple[Array, Array, Array]:
    """`Stage.mapped` for many small groups, with the groups along the last axis."""
    width = root.shape[-1]
    (root, blocks), members = (jnp.moveaxis(each, 0, -1) for each in (root, blocks)), range(width)
    given, linear = (each.reshape(-1, width).T for each in (given, linear))
    sides = jnp.concatenate([sum(blocks[:, k, None] * root[k] for k in members), linear[:, None]], axis=1)
    rows = eliminated([*(np.eye(width, width + 1)[..., None] + sum(root[k, :, None] * sides[k] for k in members))])
    if is_forward:
        found = standard = back_substituted(rows, [rows[j][width] + given[j] for j in members])
    else:
        standard = given
        found = jnp.stack([sum(rows[j][k] * given[k] for k in members[j:]) - rows[j][width] for j in members])
    seen = jnp.asarray(sum(root[:, k] * standard[k] for k in members))
    return found.T.ravel(), seen.T.ravel(), -quickest_log(math.prod(rows[j][j] for j in members)).sum()


def _cholesky(matrices: Array) -> Array:
    if namespace(matrices) is jnp:
        return lax.linalg.cholesky(matrices, symmetrize_input=False)
    try:
        return np.linalg.cholesky(matrices)
    except np.linalg.LinAlgError:
        return np.full(matrices.shape, np.nan)


def _solved(lower: Array, columns: Array, *, transposed: bool = False) -> Array:
    if namespace(lower, columns) is jnp:
        return lax.linalg.triangular_solve(lower, columns, left_side=True, lower=True, transpose_a=transposed)
    return np.linalg.solve(lower.mT if transposed else lower, columns)


@dataclass(frozen=True, eq=False)
class Whitening:
    effects: tuple[str, ...]
    standard: ChangeOfVariables
    likelihood: Node
    """The log density of the standard coordinates, less the priors of the effects."""
    priors: Node
    is_effect: HostArray
    is_hyperparameter: HostArray
    head: tuple[Stage, ...]
    tail: tuple[Stage, ...]
    is_mixed: bool
    """The head gets its correlations from a constant matrix."""
    has_loose_tail: bool
    """No term of the density reads two of its groups."""

    @classmethod
    def of(cls, program: Program, names: Sequence[str]) -> "Whitening | None":
        """None if the sites have no effects that would gain, or if other steps move what they depend on."""
        if set[str]().union(*(factor.terms.reads for factor in program.blanket(names))) - set(names) - program.given:
            return None
        effects, hyperparameters = effects_among(program, names)
        if not effects:
            return None
        # A penalty may come before its weight is declared, and a transform reads only the sites before it.
        weights = set[str]().union(*(each.terms.reads for effect in effects.values() for each in effect.penalties))
        names = sorted(names, key=lambda name: name not in weights or name in effects)
        sites, priors = [program.sites[name] for name in names], {n for each in effects.values() for n in each.priors}
        transforms = [effects[site.name].transform if site.name in effects else transform_of(site) for site in sites]
        sizes = {name: each.unconstrained.size for name, each in zip(names, transforms, strict=True)}
        is_loose = functools.cache(lambda name: name in effects and _has_loose_groups(program, effects[name]))
        small = [name for name in names if name in hyperparameters and sizes[name] <= thresholds.LARGEST_LEADER]
        fields = [site.name for site in sites if site.support.is_whole_line]
        head, tail = _divided(
            {name: sizes[name] for name in names if name not in hyperparameters}, effects, fields, is_loose
        )
        is_tied = any(effects[name].root.reads and not is_loose(name) for name in head if name in effects)
        order = [*dict.fromkeys([*small, *head, *tail, *names])]
        standard = ChangeOfVariables.of(sites, transforms, order)
        starts = dict(zip(order, itertools.accumulate([sizes[name] for name in order], initial=0), strict=False))

        def part(name: str) -> Part:
            if name not in effects:
                return Part(starts[name], (sizes[name], 1), constant(np.ones((1, 1, 1))))
            return Part(starts[name], effects[name].shape, substitute([effects[name].root], standard.values)[0])

        def by_coordinate(chosen: Collection[str]) -> HostArray:
            return np.repeat([name in chosen for name in order], [sizes[name] for name in order])

        jacobians, parts = dict(zip(names, standard.log_jacobians, strict=True)), _merged([*map(part, head)])
        rest = sum_of(total(each.terms, names) for each in program.blanket(names) if each.name not in priors)
        few, width, many = (int(by_coordinate(each).sum()) for each in (small, head, tail))
        leaders = few + width if (few + width) * many <= thresholds.LARGEST_SHEAR else 0
        return cls(
            tuple(effects),
            standard,
            replace(standard, log_jacobians=[jacobians[name] for name in names if name not in effects]).density(rest),
            sum_of(lifted(jnp.sum)(jacobians[name]) for name in effects),
            by_coordinate(effects),
            by_coordinate(hyperparameters),
            (Stage(parts, width, few),) if is_tied else tuple(Stage((each,), each.shape[1]) for each in parts),
            tuple(Stage((each,), each.shape[1], leaders) for each in map(part, tail)),
            bool(head) and not is_tied,
            len(tail) == 1 and is_loose(tail[0]),
        )

    @property
    def stages(self) -> tuple[Stage, ...]:
        return *self.head, *self.tail

    @property
    def place(self) -> slice:
        """Of the coordinates that it changes."""
        return slice(self.stages[0].place.start, self.stages[-1].place.stop)

    @property
    def leaders(self) -> int:
        """The coordinates before the tail."""
        return self.stages[0].parts[0].start + sum(stage.size for stage in self.head)

    @property
    def mixing(self) -> list[Node]:
        """Variables for the constant matrix, on all the leaders, and for its inverse."""
        return [variable(f"\0mixing {k}", (self.leaders, self.leaders)) for k in range(2 * self.is_mixed)]

    @functools.cached_property
    def tuning(self) -> list[str]:
        """The names of all that warm-up fits."""
        return [min(node.reads) for node in itertools.chain(*(stage.stand_in for stage in self.stages), self.mixing)]

    @functools.cached_property
    def forward(self) -> tuple[Node, Node]:
        """The standard coordinates as a function of the white ones, and the log Jacobian up to a constant."""
        return self._mapped(is_forward=True)

    @functools.cached_property
    def backward(self) -> Node:
        return self._mapped(is_forward=False)[0]

    @property
    def white(self) -> tuple[ChangeOfVariables, Node]:
        """The sites as functions of the white coordinates, and the log density of those."""
        standard, (plain, log_jacobian) = self.standard, self.forward
        nodes = add(self.likelihood, self.priors), *standard.stored.values()
        density, *stored = substitute(nodes, {standard.unconstrained: plain})
        (inverse,) = substitute([self.backward], {standard.unconstrained: standard.inverse})
        block = replace(standard, stored=dict(zip(standard.stored, stored, strict=True)), inverse=inverse)
        return block, add(density, log_jacobian)

    def _mapped(self, *, is_forward: bool) -> tuple[Node, Node]:
        """Both kinds of coordinates have one variable, since they share the hyperparameters that the roots read."""
        vector, few = self.standard.unconstrained, self.place.start

        def segment(whole: Node, start: int, stop: int) -> Node:
            return build.take(whole, np.arange(start, stop))

        first, log_jacobians = segment(vector, 0, self.leaders), []
        first = lifted(jnp.matmul)(self.mixing[0], first) if self.is_mixed and is_forward else first
        pieces, seen = [segment(vector, 0, few)], [segment(vector, 0, few)]
        for stage in self.stages:
            (linear, blocks, crossed), is_head = stage.stand_in, stage in self.head
            linear = subtract(linear, lifted(jnp.matmul)(build.join(seen), crossed)) if stage.leaders else linear
            given = segment(first if is_head else vector, stage.place.start, stage.place.stop)
            found = stage.nodes(self.is_effect[stage.place], is_forward, given, linear, blocks)
            pieces.append(found[0])
            seen += found[1:2] if is_head else []
            log_jacobians.append(found[2])
        if self.is_mixed and not is_forward:
            mixed = 1 + len(self.head)
            pieces[1:mixed] = [
                segment(lifted(jnp.matmul)(self.mixing[1], build.join(pieces[:mixed])), few, self.leaders)
            ]
        return build.join([*pieces, segment(vector, self.place.stop, vector.size)]), sum_of(log_jacobians)


def _has_loose_groups(program: Program, effect: Effect) -> bool:
    """Whether they are many, and independent given the other sites."""
    (groups, members), name = effect.shape, effect.site.name
    if groups < thresholds.FEWEST_GROUPS:
        return False
    return all_at_once(program, name) is not None if members == 1 else components(program, [name]).count == groups


def _divided(
    sizes: Mapping[str, int], effects: Mapping[str, Effect], fields: Collection[str], is_loose: Callable[[str], bool]
) -> tuple[list[str], list[str]]:
    """The head and the tail."""
    head = sorted(sizes, key=sizes.__getitem__)
    tail = [*itertools.islice(filter(is_loose, reversed(head)), 1)]
    head = [name for name in head if name not in tail]
    while sum(sizes[name] for name in head) > thresholds.LARGEST_HEAD:
        tail += [name for name in [head.pop()] if name in effects or name in fields]
    return sorted(head, key=lambda name: name in effects and effects[name].shape[1] > 1), tail


def _merged(parts: list[Part]) -> tuple[Part, ...]:
    """With those of single members, which come first, as one."""
    single = [part for part in parts if part.shape[1] == 1]
    if not single:
        return tuple(parts)
    root = build.join([build.broadcast(part.root, (*part.shape, 1)) for part in single])
    return Part(parts[0].start, (root.size, 1), build.reshape(root, (root.size, 1, 1))), *parts[len(single) :]
