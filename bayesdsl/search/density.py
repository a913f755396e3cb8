"""A log density and its gradient at many points, compiled once for all who ask."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any
from weakref import WeakValueDictionary

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from bayesdsl import thresholds
from bayesdsl.graph.compiled import compiled
from bayesdsl.graph.evaluate import Values, evaluate, hoisted, work
from bayesdsl.graph.gpu import footprint, in_gpu_form
from bayesdsl.graph.gradients import for_gradients
from bayesdsl.graph.node import Node, ordered
from bayesdsl.numerics.arrays import Array, HostArray
from bayesdsl.numerics.ascent import RowObjective
from bayesdsl.numerics.batching import batch_size, batches
from bayesdsl.numerics.elementary import as_target
from bayesdsl.numerics.operands import Untraced
from bayesdsl.program.smoothness import is_open_ended

_NUMBERS_A_CALL = 2**13
_MOST_ROWS = 256
_WORK_OF_A_ROW = 300
_CHEAP = 6e4  # below it, a search takes less time than its compilation
_COSTLY = 1e6  # from here, leaving the gradient out where it is not needed repays a second compilation
_TURNS_OF_A_LOOP = 5  # as an ODE solver's, of which `work` counts one; most take more, but so will their fit
_EVALUATIONS, _SECONDS_A_TRIP = 1000, 3e-4  # about those of a search, and what each costs in going to a GPU and back
_in_use: WeakValueDictionary[tuple[bytes, bool, Any], "CompiledDensity"] = WeakValueDictionary()
_offered_gpu: ContextVar[Any] = ContextVar("offered GPU", default=None)


@contextmanager
def offering(gpu: Any) -> Iterator[None]:
    """Densities that are made meanwhile run on this GPU, if there is one and a search would end sooner there."""
    token = _offered_gpu.set(gpu)
    try:
        yield
    finally:
        _offered_gpu.reset(token)


class CompiledDensity(Untraced):
    """A scalar node as a function of one vector variable. Any other variables are arguments of the same program."""

    def __init__(self, density: Node, vector: Node, *, by_differences: bool) -> None:
        self._density, self._name, self._size = density, min(vector.reads), vector.size
        variables = {min(node.reads): node for node in ordered([density]) if node.op == "variable"}
        self._others = {name: node for name, node in variables.items() if name != self._name}
        self._rows, self._by_differences = batch_size(self._size, _MOST_ROWS, _NUMBERS_A_CALL), by_differences
        turns = _TURNS_OF_A_LOOP if any(map(is_open_ended, ordered([density]))) else 1
        once = turns * work([density], [self._name]) + _WORK_OF_A_ROW
        self._is_brief = once < _CHEAP and turns == 1
        self.gradient_work = (2 * self._size + 1 if by_differences else 3) * once
        self._has_own_values = by_differences or once > _COSTLY
        self.value_work = once if self._has_own_values else self.gradient_work
        self._offered = _offered_gpu.get()

    @functools.cached_property
    def _gpu(self) -> Any:
        saved = _EVALUATIONS * (self.gradient_work / thresholds.CORE_WORK_A_SECOND - _SECONDS_A_TRIP)
        if self._offered is None or saved < thresholds.GPU_SECONDS_TO_COMPILE:
            return None
        traced = footprint(
            lambda values: evaluate([self._density], values), {**self._zeros, self._name: np.zeros(self._size)}
        )
        passes = self.gradient_work / self.value_work
        spent = 2 * traced.seconds_to_compile + _EVALUATIONS * passes * traced.seconds(self.value_work, self._offered)
        return self._offered if spent < saved else None

    @property
    def _zeros(self) -> Values:
        return {name: np.zeros(node.shape, node.dtype) for name, node in self._others.items()}

    @classmethod
    def of(cls, density: Node, vector: Node, *, by_differences: bool = False) -> "CompiledDensity":
        """Equal nodes are one object, so a kernel finds the program that the search compiled."""
        made = cls(density, vector, by_differences=by_differences)
        return _in_use.setdefault((density.digest, by_differences, made._offered), made)

    def given(self, values: Values) -> RowObjective:
        others = {name: np.asarray(values[name], node.dtype) for name, node in self._others.items()}
        others = jax.device_put(others, self._gpu)

        def run(program: Callable[..., Array], points: HostArray) -> HostArray:
            found, rows = [], np.zeros((self._rows, self._size))
            for batch in batches(len(points), self._rows) if len(points) else [slice(0, 0)]:
                count = batch.stop - batch.start
                rows[:count] = points[batch]
                found.append(np.asarray(program(rows, np.int64(count), others))[:count])
            return np.concatenate(found)

        def log_density(points: HostArray) -> HostArray:
            return run(self._values if self._has_own_values else self._gradients, points)[:, 0]

        def value_and_grad(points: HostArray) -> tuple[HostArray, HostArray]:
            return (both := run(self._gradients, points))[:, 0], both[:, 1:]

        if self._by_differences:
            return RowObjective.by_differences(log_density)
        return RowObjective(log_density, value_and_grad)

    @functools.cached_property
    def _values(self) -> Callable[..., Array]:
        return self._compiled(lambda density, point: density(point)[None], 1)

    @functools.cached_property
    def _gradients(self) -> Callable[..., Array]:
        return self._compiled(lambda density, point: jnp.append(*jax.value_and_grad(density)(point)), 1 + self._size)

    def _compiled(self, at: Callable[[Callable[[Array], Array], Array], Array], width: int) -> Callable[..., Array]:
        """The rows go one by one, so that a call costs only what those in use do."""
        node = self._density if self._is_brief or self._gpu else for_gradients(self._density)
        name, shape = self._name, (self._rows, width)

        def by_row(points: Array, count: Array, others: Values) -> Array:
            density = hoisted([node], others, [name])

            def fill(row: Array, results: Array) -> Array:
                point = lax.dynamic_index_in_dim(points, row, keepdims=False, allow_negative_indices=False)
                found = at(lambda point: as_target(density({name: point})[0]), point)
                return lax.dynamic_update_index_in_dim(results, found, row, 0, allow_negative_indices=False)

            return lax.fori_loop(0, count, fill, jnp.zeros(shape))

        example = np.zeros((self._rows, self._size)), np.int64(0), self._zeros
        if self._gpu is None:
            return compiled(by_row, *example, is_brief=self._is_brief)
        with jax.default_device(self._gpu):
            return compiled(in_gpu_form(by_row), *example)
