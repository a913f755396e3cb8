"""Labels as a JAX function uses them, before JAX wraps the negative ones and clamps the rest; and what they reach.

This is taint analysis. The elements that a label out of range touches are made to depend on a flag, the "doubt", and
the sparsity of each operation then tells which results depend on that flag.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core as jax_core

from bayesdsl.graph import build, loops
from bayesdsl.graph.algebra import lifted
from bayesdsl.graph.bounds import Bounds, bounds
from bayesdsl.graph.evaluate import substitute
from bayesdsl.graph.jacobian import reach
from bayesdsl.graph.jaxprs import CALLS, Importer, apply, chosen_mode, frames_of, jaxprs_in, line_of, loop_of, opened
from bayesdsl.graph.matrix import TooLargeError
from bayesdsl.graph.node import Node, constant, reading, variable
from bayesdsl.graph.operations import Lookup, Window
from bayesdsl.numerics.arrays import Array, HostArray, Shape, positions

_Cycles = Mapping[Node, Sequence[Node]]
"""Variables that stand for the carries of loops, each with the nodes that it comes from, which may read it in turn."""

Reached = dict[str, HostArray]
"""For each result of the function, the elements that may depend on something."""
_AsWritten = Callable[[HostArray, int], HostArray]
"""From labels for an array of some size to those that were written, where they were wrapped before tracing."""

_WRAPPED = -(2**30)  # added to a negative label in place of the length, so that it can be told later


class Traced:
    """A function from named arrays to named arrays, with its loops and branches opened."""

    def __init__(self, function: Callable[..., Mapping[str, Any]], variables: Mapping[str, Node]) -> None:
        self._variables = dict(sorted(variables.items()))
        shapes = {name: jax.ShapeDtypeStruct(node.shape, node.dtype) for name, node in variables.items()}
        self._closed, results = jax.make_jaxpr(function, return_shape=True)(shapes)
        self._names = sorted(results)

    def lookups(
        self, as_written: _AsWritten | None = None, held: Mapping[str, HostArray] | None = None
    ) -> Iterator[tuple[Lookup, Callable[[], Reached]]]:
        """Those with labels out of range, each with what these reach; and those whose labels read variables.

        `held` fixes some variables.
        """
        if _looks_up(self._closed):
            finder, given = _Finder(as_written), {name: constant(each) for name, each in (held or {}).items()}
            results = finder.run(self._closed, list((self._variables | given).values()))
            for lookup, doubt in finder.found:
                yield lookup, functools.partial(self._reached, results, doubt, finder.cycles)

    def changes(self, others: Iterable["Traced"]) -> Reached | None:
        """What is reached by the constants in which the others differ; None if more than constants differ."""
        finder, text = _Finder(None), str(self._closed.jaxpr)
        own = [np.asarray(value) for value in self._closed.consts]
        differ = [np.zeros(each.shape, bool) for each in own]
        for other in others:
            if str(other._closed.jaxpr) != text:
                return None
            for cells, first, second in zip(differ, own, map(np.asarray, other._closed.consts), strict=True):
                cells |= (first != second) & ~(np.isnan(first) & np.isnan(second))
        doubt = finder.doubt()
        for value, array, cells in zip(self._closed.consts, own, differ, strict=True):
            finder.stand_ins[id(value)] = finder.doubted(constant(array), cells, doubt)
        return self._reached(finder.run(self._closed, list(self._variables.values())), doubt, finder.cycles)

    @property
    def has_scan(self) -> bool:
        return _has_scan(self._closed)

    def tests_for_nan(self, gaps: HostArray) -> bool:
        """Whether it asks which elements are NaN, of a constant that has NaN in just these."""
        jaxpr, constants = opened(self._closed)
        pairs = zip(jaxpr.constvars, constants, strict=True)
        gappy = {var for var, value in pairs if var.aval.shape == gaps.shape and (np.isnan(value) == gaps).all()}
        for equation in jaxpr.eqns:
            name, inputs = equation.params.get("name", equation.primitive.name), _variables_in(equation.invars)
            if not gappy.isdisjoint(inputs):
                if "nan" in name or "finite" in name or (name in ("ne", "eq") and inputs[1:] == inputs[:1]):
                    return True
                gappy.update(var for var in equation.outvars if var.aval.dtype.kind == "f")
        return False

    def _reached(self, results: Sequence[Node], doubt: Node, cycles: _Cycles) -> Reached:
        return dict(zip(self._names, _spread(results, doubt, cycles), strict=True))


def _has_scan(closed: Any) -> bool:
    return any(
        equation.primitive.name == "scan" or any(map(_has_scan, jaxprs_in(list(equation.params.values()))))
        for equation in opened(closed)[0].eqns
    )


def _spread(roots: Sequence[Node], doubt: Node, cycles: _Cycles) -> list[HostArray]:
    """The elements of each root that may depend on the variable `doubt`."""
    seeds, bounds = {doubt}, Bounds({})
    while True:
        found: dict[Node, HostArray] = {}
        for node in reading([*roots, *itertools.chain(*cycles.values())], [min(seed.reads) for seed in seeds]):
            found[node] = np.full(node.size, node.operation is None)
            for position, source in enumerate(node.inputs):
                if source in found and found[source].any():
                    found[node] |= _passed_on(node, position, found[source]) & ~_is_cut(node, position, bounds)
        more = {each for each, nodes in cycles.items() if any(node in found and found[node].any() for node in nodes)}
        if more <= seeds:
            return [found.get(root, np.zeros(root.size, bool)).reshape(root.shape) for root in roots]
        seeds |= more


def _passed_on(node: Node, position: int, flags: HostArray) -> HostArray:
    try:
        links = None if node.dtype is None else reach(node, position)
    except TooLargeError:
        links = None
    return np.asarray(links is None or links @ flags.astype(float) > 0)


def _is_cut(node: Node, position: int, bounds: Bounds) -> HostArray:
    """Where the other input settles the result, as 0 does that of a product."""
    if node.op not in ("mul", "and") and not (node.op == "or" and node.dtype == np.bool_):
        return np.array(False)
    (low, high), settling = bounds.of(node.inputs[1 - position]), node.op == "or"
    return np.broadcast_to((low == settling) & (high == settling), node.shape).ravel()


def recorded(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, such that under a trace what reads no argument is computed at once, and is traced all the same.

    So the trace hides nothing, even of a function that needs values as it runs, as in `int(jnp.max(g))`.
    """

    def run(*arguments: Any) -> Any:
        with jax_core.take_current_trace() as parent, jax_core.set_current_trace(trace := _RecordingTrace(parent)):
            results = function(*arguments)
        return jax.tree.map(trace.traced, results)

    return run


class _RecordingTrace(jax.core.Trace):
    def __init__(self, parent: Any) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._parent = parent
        self._twins: dict[int, tuple[Array, Array]] = {}

    def traced(self, array: Array) -> Array:
        return self._twins.get(id(array), (array, array))[1]

    def stage_value(self, value: Array) -> Array:
        with jax.core.eval_context():
            return value if isinstance(value, jax.Array) else jax.device_put(value)

    def process_primitive(self, primitive: Any, arrays: Sequence[Array], params: Any, /) -> Any:
        twins = self._parent.process_primitive(primitive, [*map(self.traced, arrays)], params)
        if any(isinstance(array, jax.core.Tracer) for array in arrays):
            return twins
        values = primitive.impl(*arrays, **params)
        self._twins |= {id(pair[0]): pair for pair in zip(*map(jax.tree.leaves, (values, twins)), strict=True)}
        return values

    def process_custom_jvp_call(self, _: Any, function: Any, *rules_and_arrays: Any, **__: Any) -> Any:
        """No derivative is taken of what is recorded."""
        with jax_core.set_current_trace(self):
            return function.call_wrapped(*rules_and_arrays[-1])

    process_custom_vjp_call = process_custom_jvp_call


def _variables_in(atoms: Iterable[Any]) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, jax_core.Literal)]


def _looks_up(jaxpr: Any) -> bool:
    return any(map(_is_lookup, opened(jaxpr)[0].eqns))


def _is_lookup(equation: Any) -> bool:
    """NumPyro's `scan` takes each turn's value of a site by its own counter, which is always in range."""
    if _starts(equation) is not None or equation.params.get("name") == "_one_hot":
        return not any(code.co_name == "_subs_wrapper" for code, _ in frames_of(equation))
    return any(_looks_up(body) for value in equation.params.values() for body in jaxprs_in(value))


def _starts(equation: Any) -> slice | None:
    """Where the labels are among the inputs of an equation that indexes."""
    name = equation.primitive.name
    if name == "gather" or name.startswith("scatter"):
        return slice(1, 2)
    return {"dynamic_slice": slice(1, None), "dynamic_update_slice": slice(2, None)}.get(name)


class _Finder(Importer):
    """Imports only what leads to a label or a result. What a label out of range touches is put in doubt."""

    def __init__(self, as_written: _AsWritten | None) -> None:
        super().__init__(None)
        self.found: list[tuple[Lookup, Node]] = []
        self.cycles: dict[Node, list[Node]] = {}
        self.stand_ins: dict[int, Node] = {}
        self._as_written, self._count = as_written, itertools.count()
        self._doubts: dict[Node, Node] = {}
        self._needed: set[Any] = set()
        self._sums: set[tuple[Node, Node]] = set()
        self._callers = [""]

    def doubt(self) -> Node:
        """A flag that is in truth false."""
        flag = self._unknown((), np.bool_)
        self._doubts[flag] = constant(False)
        return flag

    def doubted(self, node: Node, cells: HostArray, doubt: Node) -> Node:
        if not cells.any():
            return node
        return lifted(lambda flag, x, y: jnp.where(flag & cells, x, y))(doubt, self._unknown((), node.dtype), node)

    def _undoubted(self, node: Node) -> Node:
        return substitute([node], self._doubts)[0] if self._doubts else node

    def _unknown(self, shape: Shape, dtype: Any) -> Node:
        return variable(f"\0{next(self._count)}", shape, dtype)

    def run(self, closed: Any, arguments: Sequence[Node], line: str = "") -> list[Node]:
        jaxpr = opened(closed)[0]
        self._needed.update(_variables_in(jaxpr.outvars))
        for equation in reversed(jaxpr.eqns):
            if not self._needed.isdisjoint(equation.outvars):
                self._needed.update(_variables_in(equation.invars))
            elif _is_lookup(equation):
                self._needed.update(_variables_in(equation.invars[_starts(equation) or slice(None)]))
        return super().run(closed, arguments, line)

    def _constant(self, value: Any, dtype: Any) -> Node:
        return self.stand_ins.get(id(value)) or super()._constant(value, dtype)

    def _equation(self, equation: Any, inputs: list[Node], line: str) -> list[Node]:
        name, called = equation.primitive.name, equation.params.get("name")
        is_lookup, is_needed = _is_lookup(equation), not self._needed.isdisjoint(equation.outvars)
        line = line or (line_of(equation) if is_lookup else "")
        if not is_lookup and not is_needed:
            return self._unknowns(equation)
        if name == "scan":
            return self._scan(equation, inputs)
        if name == "while" and is_lookup:
            return self._while(equation, inputs)
        if name == "cond" and not inputs[0].is_constant:
            branches = [self.run(branch, inputs[1:]) for branch in equation.params["branches"]]
            return [apply(lax.select_n, inputs[0], *cases) for cases in zip(*branches, strict=True)]
        if _starts(equation) is not None and is_lookup:
            return [self._indexing(equation, inputs, line, is_needed)]
        if name == "select_n" and (inputs[1], inputs[-1]) in self._sums:
            return [self._marked(inputs[1])]  # JAX would add the length to negative labels here
        if called == "_where" and self._callers[-1] == "_take" and (inputs[2], inputs[1]) in self._sums:
            return [self._marked(inputs[2])]
        if is_lookup and called != "_one_hot" and (name in CALLS or name == "cond"):
            self._callers.append(called)
            results = super()._equation(equation, inputs, "" if name == "cond" else line)
            self._callers.pop()
            return results
        results = Importer(None)._equation(equation, inputs, line)
        if name == "add" and results[0].dtype.kind == "i":
            self._sums.add((inputs[0], results[0]))
        if called == "_one_hot":
            (result,), labels = results, self._undoubted(inputs[0])
            lookup = Lookup(labels, result.size // max(labels.size, 1), line, may_skip=True)
            if (doubt := self._note(lookup)) is not None:
                is_last = result.shape[:-1] == labels.shape
                return [self.doubted(result, lookup.out_of_range[..., None] if is_last else np.array(True), doubt)]
        return results

    def _unknowns(self, equation: Any) -> list[Node]:
        return [self._unknown(var.aval.shape, _plain(var.aval.dtype)) for var in equation.outvars]

    def _marked(self, labels: Node) -> Node:
        known = self._undoubted(labels)
        if not known.is_constant or labels.dtype.itemsize < 4:
            return labels
        return lifted(jnp.add)(labels, np.where(known.value < 0, _WRAPPED, 0).astype(labels.dtype))

    def _note(self, lookup: Lookup) -> Node | None:
        """The doubt that it casts, if any label is out of range."""
        if lookup.labels.is_constant and not lookup.out_of_range.any():
            return None
        self.found.append((lookup, doubt := self.doubt()))
        return doubt if lookup.labels.is_constant else None

    def _indexing(self, equation: Any, inputs: list[Node], line: str, is_needed: bool) -> Node:
        name, where = equation.primitive.name, _starts(equation)
        assert where is not None
        window, is_read = _window(equation), name in ("gather", "dynamic_slice")
        starts = self._undoubted(build.join(inputs[where]) if name.startswith("dynamic") else inputs[1])
        columns, mode = positions(starts.shape), chosen_mode(equation)
        used, doubts = [], []
        for k, (axis, choices) in enumerate(zip(window.indexed_axes, window.choices, strict=True)):
            labels = build.take(starts, columns[..., k])
            if labels.is_constant:
                is_wrapped = (marked := labels.value.astype(np.int64)) <= _WRAPPED
                written = marked - is_wrapped * _WRAPPED
                used.append(written + is_wrapped * window.array_shape[axis])
                if self._as_written is not None and not is_wrapped.any():
                    written = self._as_written(written, choices)
                labels = constant(np.where(is_wrapped, written, 0) if mode == "skip" else written)
            lookup = Lookup(labels, choices, line, is_write=name in ("scatter", "dynamic_update_slice"))
            if mode != "clip" and (labels.is_constant or not mode) and (doubt := self._note(lookup)) is not None:
                doubts.append((np.expand_dims(lookup.out_of_range, window.window_axes), doubt))
        if not is_needed:
            return self._unknowns(equation)[0]
        inputs = [*inputs]
        if is_known := len(used) == starts.shape[-1]:  # the labels that JAX would use, with the doubts of those given
            change = (np.stack(used, -1) - starts.value).astype(starts.dtype)
            parts = change if name.startswith("dynamic") else [change]
            inputs[where] = [apply(jnp.add, each, part) for each, part in zip(inputs[where], parts, strict=True)]
        (result,) = Importer(None)._equation(equation, inputs, line)
        for cells, doubt in doubts:
            if not is_read:
                places = apply(functools.partial(window.locate, starts.shape[:-1]), used) if is_known else None
                cells = _overwritten(name, cells, inputs[1 if name.startswith("dynamic") else 2], places, result.shape)
            result = self.doubted(result, cells, doubt)
        return result

    def _while(self, equation: Any, inputs: list[Node]) -> list[Node]:
        params, carries = equation.params, self._unknowns(equation)
        tested, fixed = params["cond_nconsts"], len(inputs) - len(carries)
        goes_on = self.run(params["cond_jaxpr"], [*inputs[:tested], *carries])
        results = self.run(params["body_jaxpr"], [*inputs[tested:fixed], *carries])
        self.cycles |= {each: [*pair, *goes_on] for each, *pair in zip(carries, inputs[fixed:], results, strict=True)}
        return carries

    def _scan(self, equation: Any, inputs: list[Node]) -> list[Node]:
        """All turns side by side. A carry that cannot be had beforehand is a variable, tied to what is handed on."""
        loop = loop_of(equation)
        known = loops.known_by_turn(loop, [*map(self._undoubted, inputs)])
        by_turn = {str(k): node for k, node in enumerate(inputs) if str(k) not in loop.steps}
        is_sure = all(self._undoubted(inputs[int(name)]) is inputs[int(name)] for name in known)
        by_turn |= {name: known[name] for name in loop.steps if name in known and is_sure}
        for name, step in loop.steps.items():
            if name not in by_turn and step.dtype.kind != "f" and step.reads <= by_turn.keys() and loop.length:
                by_turn[name] = loops.handed_on(loop, inputs[int(name)], loops.mapped(loop, step, by_turn))
        left = {name: step for name, step in loop.steps.items() if name not in by_turn}
        by_turn |= {name: self._unknown((loop.length, *step.shape), step.dtype) for name, step in left.items()}
        nodes = [by_turn[str(k)] for k in range(len(inputs))]
        is_needed = not self._needed.isdisjoint(equation.outvars)

        def turn(*arrays: Array) -> list[Array]:
            results = jax_core.jaxpr_as_fun(jax_core.ClosedJaxpr(*opened(equation.params["jaxpr"])))(*arrays)
            return list(results) if is_needed else []

        each = jax.vmap(turn, tuple(None if k < loop.fixed else 0 for k in range(len(nodes))), axis_size=loop.length)
        try:
            closed = jax.make_jaxpr(each)(*(jax.ShapeDtypeStruct(node.shape, node.dtype) for node in nodes))
        except NotImplementedError:  # as for a callback with no rule for `vmap`
            return Importer(None)._equation(equation, inputs, "")
        results = self.run(closed, nodes)
        if not is_needed or not loop.length:
            return self._unknowns(equation)
        for name in left:
            self.cycles[by_turn[name]] = [loops.handed_on(loop, inputs[int(name)], results[int(name) - loop.fixed])]
        last = [apply(lambda x: x[0 if loop.reverse else -1], each) for each in results[: loop.carried]]
        return [*last, *results[loop.carried :]]


def _plain(dtype: Any) -> Any:
    """A random key has no dtype in NumPy."""
    return dtype if isinstance(dtype, np.dtype) else np.uint32


def _window(equation: Any) -> Window:
    name, params, shapes = equation.primitive.name, equation.params, [var.aval.shape for var in equation.invars]
    if name == "gather":
        return Window.of_gather(shapes[0], params["slice_sizes"], params["dimension_numbers"])
    if name.startswith("scatter"):
        return Window.of_scatter(shapes[0], shapes[2], params["dimension_numbers"])
    return Window.of_slice(shapes[0], params["slice_sizes"] if name == "dynamic_slice" else shapes[1])


def _overwritten(
    name: str, out_of_range: HostArray, updates: Node, places: Sequence[Node] | None, shape: Shape
) -> HostArray:
    """The cells that updates out of range spoil: none if they add 0, and all if they are lost."""
    if name == "scatter-add":
        low, high = bounds(updates, {})
        out_of_range = out_of_range & ((low != 0) | (high != 0))
    if places is None or (out_of_range & ~places[1].value).any():
        return np.asarray(out_of_range.any())
    spoilt = np.zeros(shape, bool)
    at, out_of_range = np.broadcast_arrays(places[0].value, out_of_range)
    spoilt.flat[at[out_of_range]] = True
    return spoilt
