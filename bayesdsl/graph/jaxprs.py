"""From JAX functions to graphs."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import CodeType
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core as jax_core

from bayesdsl.errors import ModelError
from bayesdsl.graph import build
from bayesdsl.graph.code import LIBRARIES, digest_of_code, keywords_of_call, line_in_words, reaches_users_code
from bayesdsl.graph.evaluate import evaluate_on_host, work
from bayesdsl.graph.node import Node, Operation, constant, digest_of, ordered, variable
from bayesdsl.graph.operations import HOST_ELEMENTWISE, Lookup, Window, host_version, output
from bayesdsl.numerics.arrays import Array, HostArray, Shape, compact, positions
from bayesdsl.numerics.runtime import without_garbage_collection
from bayesdsl.numerics.sparse import indicator

Rules = Mapping[str, Callable[[Any], Callable[..., Any] | None]]
"""By primitive: from an equation that gives floats to a function that is to take its place, or None."""
_LOOPS = ("scan", "while")
_WAIT_IN_A_LOOP = 4  # each operation waits for the one before, where those of an array go side by side
CALLS = {"jit", "pjit", "closed_call", "core_call", "remat", "remat2", "checkpoint"}
_INDEXING = {"gather", "dynamic_slice", "scatter", "scatter-add"}
_ELEMENTWISE = {*HOST_ELEMENTWISE, "integer_pow", "convert_element_type"}
_CUSTOM_DERIVATIVES = {"custom_jvp_call", "custom_vjp_call"}
_OPENED = ("_softmax", "_logsumexp_impl")  # so that the logarithm of a share can be taken exactly
REARRANGING: dict[str, Callable[..., Any]] = {
    "slice": lambda p, x: x[tuple(map(slice, p["start_indices"], p["limit_indices"], p["strides"] or [1] * x.ndim))],
    "rev": lambda p, x: np.flip(x, p["dimensions"]),
    "tile": lambda p, x: np.tile(x, p["reps"]),
    "concatenate": lambda p, *parts: np.concatenate(parts, p["dimension"]),
    "stack": lambda p, *parts: np.stack(parts, p["axis"]),
    "split": lambda p, x: np.split(x, np.cumsum(p["sizes"])[:-1], p["axis"]),
    "unstack": lambda p, x: list(np.moveaxis(x, p["axis"], 0)),
    "pad": lambda p, x, filler: _padded(x, filler, p["padding_config"]),
}


@without_garbage_collection()
def apply(function: Callable[..., Any], *arguments: Any, lookups: list[Lookup] | None = None) -> Any:
    """Call a JAX function on nodes, or on containers of them, and get nodes back. `lookups` collects its indexing."""
    leaves, structure = jax.tree.flatten(arguments)
    nodes = [leaf if isinstance(leaf, Node) else constant(leaf) for leaf in leaves]
    shapes = [jax.ShapeDtypeStruct(node.shape, node.dtype) for node in nodes]
    jaxpr, results = jax.make_jaxpr(function, return_shape=True)(*jax.tree.unflatten(structure, shapes))
    return jax.tree.unflatten(jax.tree.structure(results), Importer(lookups).run(jaxpr, nodes))


def with_constants_lifted(
    function: Callable[..., Any], operands: Sequence[Array], *example: Any, rules: Rules
) -> tuple[Callable[[list[Array]], list[Array]], list[Array], Any]:
    """`function(operands, *example)` from one list of arrays to another; its constants; and the tree of its results.

    The constants come first in the list. They are the arrays that it closes over, which XLA would otherwise copy into
    the program and fold, slowly, and the operands that it reads, in the order in which it first does.
    """
    try:
        closed, results = jax.make_jaxpr(function, return_shape=True)(operands, *example)
    except ValueError as error:
        if "callbacks do not support JVP" not in str(error):
            raise
        raise ModelError(
            "This needs a gradient, and a jax.pure_callback has none. Give it one with jax.custom_jvp, or use bd.fit "
            "with its own choice of kernels."
        ) from error
    jaxpr, fixed = with_equations_replaced(closed.jaxpr, rules) if rules else closed.jaxpr, len(closed.consts)
    arrays = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *operands], strict=False))
    atoms = [*(atom for equation in jaxpr.eqns for atom in equation.invars), *jaxpr.outvars]
    read = list(dict.fromkeys(atom for atom in atoms if not isinstance(atom, jax_core.Literal) and atom in arrays))

    def lifted(flat: list[Array]) -> list[Array]:
        given = list(map(dict(zip(read, flat, strict=False)).get, arrays))
        return list(jax.core.eval_jaxpr(jaxpr, given[:fixed], *given[fixed:], *flat[len(read) :]))

    return lifted, [arrays[var] for var in read], jax.tree.structure(results)


def with_equations_replaced(value: Any, rules: Rules) -> Any:
    """For a jaxpr, or any parameter of an equation. It is the very same if no rule applies within it."""
    if isinstance(value, tuple | list):
        items = [with_equations_replaced(item, rules) for item in value]
        return value if all(map(operator.is_, items, value)) else getattr(value, "_make", type(value))(items)
    if not isinstance(value, jax_core.ClosedJaxpr | jax_core.Jaxpr):
        return value
    jaxpr = opened(value)[0]
    equations = [_replaced(equation, rules) for equation in jaxpr.eqns]
    if all(map(operator.is_, equations, jaxpr.eqns)):
        return value
    new = jaxpr.replace(eqns=equations)
    return new if value is jaxpr else jax_core.ClosedJaxpr(new, opened(value)[1])


def _replaced(equation: Any, rules: Rules) -> Any:
    params, rule = equation.params, rules.get(equation.primitive.name)
    if rule is None or equation.outvars[0].aval.dtype.kind not in "fc" or (function := rule(equation)) is None:
        new = {key: with_equations_replaced(value, rules) for key, value in params.items()}
        return equation if all(new[key] is params[key] for key in params) else equation.replace(params=new)
    shapes = [jax.ShapeDtypeStruct(atom.aval.shape, atom.aval.dtype) for atom in equation.invars]
    (call,) = opened(jax.make_jaxpr(jax.jit(function))(*shapes))[0].eqns
    return call.replace(invars=equation.invars, outvars=equation.outvars)


def _padded(array: HostArray, filler: HostArray, config: Sequence[tuple[int, int, int]]) -> HostArray:
    """`lax.pad`, which would be compiled for each shape. The gradient of every slice has one."""
    for axis, (before, after, between) in enumerate(config):
        places = before + (between + 1) * np.arange(array.shape[axis])
        length = (places[-1] + 1 if len(places) else before) + after
        index = np.where(np.isin(np.arange(length), places), (np.arange(length) - before) // (between + 1), -1)
        array = np.insert(array, array.shape[axis], filler, axis).take(index, axis)
    return array


def _eagerly(function: Callable[..., Any], *arguments: Any) -> Any:
    with jax.ensure_compile_time_eval():
        return jax.tree.map(np.asarray, function(*arguments))


def _loop_on_host(traced: Callable[..., Any]) -> Callable[..., Any]:
    from bayesdsl.graph.jit import Jitted  # which imports this file

    program = Jitted(traced)

    def run(*arrays: Array) -> Any:
        with jax.core.eval_context():  # even while something else is being traced
            return jax.tree.map(np.asarray, program(*arrays))

    return run


def opened(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    return (jaxpr.jaxpr, jaxpr.consts) if isinstance(jaxpr, jax_core.ClosedJaxpr) else (jaxpr, ())


def jaxprs_in(value: Any) -> Iterator[Any]:
    if isinstance(value, jax_core.ClosedJaxpr | jax_core.Jaxpr):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from jaxprs_in(item)


class Importer:
    """Turns equations into nodes, with nested calls opened up."""

    def __init__(self, lookups: list[Lookup] | None) -> None:
        self._lookups = lookups

    def run(self, closed: Any, arguments: Sequence[Node], line: str = "") -> list[Node]:
        jaxpr, constants = opened(closed)
        nodes = dict(zip(jaxpr.invars, arguments, strict=True))
        nodes |= {
            var: self._constant(value, var.aval.dtype) for var, value in zip(jaxpr.constvars, constants, strict=True)
        }

        def read(atom: Any) -> Node:
            aval = atom.aval
            return self._constant(atom.val, aval.dtype) if isinstance(atom, jax_core.Literal) else nodes[atom]

        for equation in jaxpr.eqns:
            if equation.outvars:
                results = self._equation(equation, [read(atom) for atom in equation.invars], line)
                nodes |= zip(equation.outvars, results, strict=True)
        return [read(atom) for atom in jaxpr.outvars]

    def _constant(self, value: Any, dtype: Any) -> Node:
        """JAX arrays never change. A NumPy array may be the user's own."""
        return constant(np.asarray(value) if isinstance(value, jax.Array) else np.array(value, dtype))

    def _equation(self, equation: Any, inputs: list[Node], line: str) -> list[Node]:
        name, params, result = equation.primitive.name, equation.params, equation.outvars[0].aval
        if self._lookups is not None and not line and name in CALLS | _INDEXING:
            line = line_of(equation)
        if self._lookups is not None and params.get("name") == "_one_hot":
            self._lookups.append(Lookup(inputs[0], result.size // max(inputs[0].size, 1), line, may_skip=True))
        if name in CALLS or _function_name(equation) in _OPENED:
            return self.run(params.get("jaxpr", params.get("call_jaxpr")), inputs, line)
        if name == "cond" and inputs[0].is_constant:
            return self.run(params["branches"][int(inputs[0].value)], inputs[1:], line)
        if name == "add_any":
            return [apply(jnp.add, *inputs)]
        if name in ("copy", "copy_p", "device_put"):
            return inputs
        if name == "squeeze" or (name == "reshape" and params["dimensions"] is None):
            return [build.reshape(inputs[0], result.shape)]
        if name == "broadcast_in_dim" and (axes := list(params["broadcast_dimensions"])) == sorted(axes):
            lengths = dict(zip(axes, inputs[0].shape, strict=True))
            aligned = tuple(lengths.get(axis, 1) for axis in range(result.ndim))
            return [build.broadcast(build.reshape(inputs[0], aligned), result.shape)]
        if name in REARRANGING:
            return _rearranged(functools.partial(REARRANGING[name], params), inputs)
        is_checked = self._lookups is not None and name in _INDEXING and not chosen_mode(equation)
        indexed = self._indexed(name, params, inputs, result.shape, line if is_checked else None)
        if indexed is not None:
            return [indexed]
        operation = _operation(equation)
        if not equation.primitive.multiple_results or (name in _CUSTOM_DERIVATIVES and len(equation.outvars) == 1):
            return [build.make(operation, inputs, result.shape, result.dtype)]
        together = build.make(operation, inputs, (), None)
        avals = [var.aval for var in equation.outvars]
        return [build.make(output(k), [together], aval.shape, aval.dtype) for k, aval in enumerate(avals)]

    def _indexed(self, name: str, params: Any, inputs: list[Node], shape: Shape, line: str | None) -> Node | None:
        """With a `line`, its labels are noted."""
        if name == "gather":
            window = Window.of_gather(inputs[0].shape, params["slice_sizes"], params["dimension_numbers"])
            fills = params["mode"] == lax.GatherScatterMode.FILL_OR_DROP and _is_chosen(params["fill_value"])
            at, in_range = self._locate(window, inputs[1], line)
            taken = build.broadcast(build.take(inputs[0], at), shape)
            return apply(lambda ok, x: jnp.where(ok, x, params["fill_value"]), in_range, taken) if fills else taken
        if name == "dynamic_slice":
            at, _ = self._locate(Window.of_slice(inputs[0].shape, shape), build.join(inputs[1:]), line)
            return build.broadcast(build.take(inputs[0], at), shape)
        if name in ("scatter", "scatter-add") and (inputs[1].is_constant or self._lookups is not None):
            array, starts, updates = inputs
            window = Window.of_scatter(array.shape, updates.shape, params["dimension_numbers"])
            clips = params["mode"] == lax.GatherScatterMode.CLIP
            at, in_range = self._locate(window, starts, line)
            if not starts.is_constant:
                return None
            kept = np.broadcast_to(in_range.value | clips, updates.shape)
            targets, origins = np.broadcast_to(at.value, updates.shape)[kept], positions(updates.shape)[kept]
            if name == "scatter":
                index = positions(shape)
                index.flat[targets] = array.size + origins
                return build.take(build.join([array, updates]), index)
            if array.dtype == np.float64 or (array.dtype == np.int64 and not updates.is_constant):
                reals = updates if array.dtype == np.float64 else apply(lambda counts: counts.astype(float), updates)
                sums = build.matvec(indicator(targets, origins, (array.size, updates.size)), reals, isolate=True)
                added: Node = apply(lambda old, new: old + new.astype(old.dtype), array, build.reshape(sums, shape))
                return added
        return None

    def _locate(self, window: Window, starts: Node, line: str | None) -> tuple[Node, Node]:
        columns = positions(starts.shape)
        labels = [build.take(starts, columns[..., k]) for k in range(starts.shape[-1])]
        if self._lookups is not None and line is not None:
            self._lookups += [Lookup(*use, line) for use in zip(labels, window.choices, strict=True)]
        locate = functools.partial(window.locate, starts.shape[:-1])
        if starts.is_constant:
            at, in_range = map(constant, locate([compact(label.value) for label in labels], np))
        else:
            at, in_range = apply(locate, labels)
        return at, in_range


def _function_name(equation: Any) -> str | None:
    """Of a function with a derivative rule of its own."""
    is_custom = equation.primitive.name == "custom_jvp_call"
    return opened(equation.params["call_jaxpr"])[0].debug_info.func_name if is_custom else None


def frames_of(equation: Any) -> Iterator[tuple[CodeType, int]]:
    """The code that made an equation, innermost first, and the offset of the call in each."""
    traceback = equation.source_info.traceback
    return zip(*traceback.raw_frames(), strict=True) if traceback else iter(())


def _users_call(equation: Any) -> tuple[CodeType, int] | None:
    return next((frame for frame in frames_of(equation) if not frame[0].co_filename.startswith(LIBRARIES)), None)


def line_of(equation: Any) -> str:
    if (call := _users_call(equation)) is None:
        return "an unknown line"
    return line_in_words(call[0].co_filename, equation.source_info.traceback.code_addr2line(*call))


def chosen_mode(equation: Any) -> Literal["clip", "skip"] | None:
    """What the user asked indexing to do with labels out of range.

    The jaxpr does not tell: a write drops them by default, and `vmap` turns `x[i]` into a gather that clips.
    """
    mode, is_read = equation.params.get("mode"), equation.primitive.name == "gather"
    if mode == lax.GatherScatterMode.FILL_OR_DROP and is_read:
        return "skip" if _is_chosen(equation.params["fill_value"]) else None
    if mode == lax.GatherScatterMode.CLIP and "vmap" not in str(equation.source_info.name_stack):
        return "clip"
    if mode in (None, lax.GatherScatterMode.PROMISE_IN_BOUNDS) or (call := _users_call(equation)) is None:
        return None
    return None if "mode" not in keywords_of_call(*call) else "clip" if mode == lax.GatherScatterMode.CLIP else "skip"


class Loop(NamedTuple):
    """A `scan`. Its inputs are those that stay fixed, then the first carries, then those with a row for each turn."""

    body: list[Node]
    """The next carries and then the outputs, from variables that are numbered as the inputs."""
    fixed: int
    carried: int
    length: int
    reverse: bool

    @property
    def steps(self) -> dict[str, Node]:
        """The next value of each carry, by its variable."""
        return {str(self.fixed + k): node for k, node in enumerate(self.body[: self.carried])}

    def varies(self, node: Node) -> bool:
        """Whether a node of the body may differ from turn to turn."""
        return any(int(name) >= self.fixed for name in node.reads)


def loop_of(equation: Any, body: list[Node] | None = None) -> Loop:
    inner, params = opened(equation.params["jaxpr"])[0], equation.params
    carried = sum(a.aval.ndim == b.aval.ndim for a, b in zip(equation.outvars, inner.outvars, strict=True))
    whole = sum(a.aval.ndim == b.aval.ndim for a, b in zip(equation.invars, inner.invars, strict=True))
    return Loop(body or _body(params["jaxpr"]), whole - carried, carried, params["length"], params["reverse"])


def _is_chosen(fill: Any) -> bool:
    """Whether the user gave this fill value; JAX's own are NaN and the least integer."""
    return fill is not None and not np.isnan(fill) and fill not in (-(2**31), -(2**63))


def _rearranged(rearrange: Callable[..., Any], inputs: list[Node]) -> list[Node]:
    starts = np.cumsum([0, *(node.size for node in inputs)])
    moved = rearrange(*(start + positions(node.shape) for start, node in zip(starts, inputs, strict=False)))
    source = build.join(inputs) if len(inputs) > 1 else inputs[0]
    return [build.take(source, np.asarray(index)) for index in (moved if isinstance(moved, list) else [moved])]


def _operation(equation: Any) -> Operation:
    primitive, params, result = equation.primitive, dict(equation.params), equation.outvars[0].aval
    name, bind_params = primitive.name, primitive.get_bind_params(equation.params)

    def traced(*arrays: Array) -> Any:
        # A rule gets constants as they are given, and that of `odeint` indexes its times with a tracer.
        return primitive.bind(*(map(jnp.asarray, arrays) if name in _CUSTOM_DERIVATIVES else arrays), **bind_params)

    if name in _ELEMENTWISE and params.get("out_dtype") is None:
        meaning = [params[key] for key in ("y", "new_dtype") if key in params]
        host = host_version(name, params, ())
        assert host is not None
        if name == "convert_element_type":
            bind_params = {**bind_params, "weak_type": False}
        identity = digest_of(name, *meaning)
        return Operation(name, identity, _broadcasting(traced, name), host, params, True, origin="primitive")

    bodies = [_body(jaxpr) for value in params.values() for jaxpr in jaxprs_in(value)]
    plain = {key: value for key, value in params.items() if not any(jaxprs_in(value)) and not _is_rule(name, value)}
    stable = {key: digest_of_code(value) if " at 0x" in repr(value) else value for key, value in plain.items()}
    identity = digest_of(name, stable, *(node.digest for body in bodies for node in body))
    origin: Literal["primitive", "user"] = "user" if _holds_users_code(name, params, bodies) else "primitive"
    waiting = _WAIT_IN_A_LOOP * sum(bool(node.inputs) for body in bodies for node in ordered(body)) * (name in _LOOPS)
    inner_work = (sum(work(body) for body in bodies) + waiting) * (params.get("length") or 1) if bodies else None
    if name in _CUSTOM_DERIVATIVES and len(equation.outvars) == 1:
        (body,) = bodies
        pointwise = all(node.is_elementwise or node.op == "broadcast" or not node.inputs for node in ordered(body))

        def on_host(*arrays: Array) -> Array:
            return evaluate_on_host(body, {str(k): array for k, array in enumerate(arrays)})[0]

        ops = frozenset[str]().union(*(node.ops for node in ordered(body)))
        facts = {"pointwise": pointwise, "name": _function_name(equation), "ops": ops, "body": body[0]}
        return Operation(name, identity, lambda *x: traced(*x)[0], on_host, facts, work=inner_work, origin=origin)
    if name == "dot_general":
        contracted = params["dimension_numbers"][0][0]
        inner_work = result.size * math.prod(equation.invars[0].aval.shape[axis] for axis in contracted) / 2
    elif name == "optimization_barrier":
        inner_work = 0
    elif name in ("cholesky", "lu", "eigh", "triangular_solve"):
        inner_work = result.size * equation.invars[0].aval.shape[-1] / 4
    host = host_version(name, params, result.shape) or (
        _loop_on_host(traced) if name in _LOOPS else functools.partial(_eagerly, traced)
    )
    plain |= {"loop": loop_of(equation, bodies[0])} if name == "scan" else {}
    results = tuple(itertools.chain(*bodies))
    return Operation(name, identity, traced, host, plain, work=inner_work, bodies=results, origin=origin)


def _holds_users_code(name: str, params: dict[str, Any], bodies: list[list[Node]]) -> bool:
    """Beyond what the bodies compute."""
    inner = (node.operation for body in bodies for node in ordered(body))
    if any(operation is not None and operation.origin == "user" for operation in inner):
        return True
    if name in _CUSTOM_DERIVATIVES:
        return reaches_users_code(list(params.values()))
    return any(" at 0x" in repr(value) for value in params.values() if not any(jaxprs_in(value)))


def _is_rule(name: str, value: Any) -> bool:
    """A derivative rule prints its address, and does not change what the call computes."""
    return name in _CUSTOM_DERIVATIVES and not isinstance(value, bool | int)


def _body(closed: Any) -> list[Node]:
    """A nested jaxpr as a graph of numbered variables."""
    avals = [var.aval for var in opened(closed)[0].invars]
    return Importer(None).run(closed, [variable(str(k), aval.shape, aval.dtype) for k, aval in enumerate(avals)])


def _broadcasting(bind: Callable[..., Array], name: str) -> Callable[..., Array]:
    def traced(*arrays: Array) -> Array:
        shape = np.broadcast_shapes(*map(np.shape, arrays))
        fitting = (shape,) if name in ("select_n", "clamp") else (shape, ())
        return bind(*(array if np.shape(array) in fitting else jnp.broadcast_to(array, shape) for array in arrays))

    return traced
