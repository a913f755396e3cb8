"""Running a model's body under NumPyro's handlers, with JAX's failures put in the user's terms."""

import functools
import inspect
import itertools
import pkgutil
import re
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import lax
from numpyro import handlers
from numpyro.contrib.control_flow.scan import scan_wrapper
from numpyro.distributions import Distribution
from numpyro.primitives import Messenger

from bayesdsl.dist.markov import Markov
from bayesdsl.dist.scoring import is_factor, unvalidated
from bayesdsl.errors import ModelError, quoted
from bayesdsl.graph.code import LIBRARIES, users_line
from bayesdsl.graph.folding import folded
from bayesdsl.language.axes import Axes
from bayesdsl.language.binding import Arguments
from bayesdsl.language.checks import gaps_in_words
from bayesdsl.language.data import Data
from bayesdsl.language.point_masses import Expander
from bayesdsl.language.statements import Axis, missing_cells_of
from bayesdsl.language.text import text_among_numbers
from bayesdsl.numerics.arrays import Array, HostArray, Shape

_STRICT = (
    "scan", "while_loop", "fori_loop", "cond", "switch", "associative_scan", "select", "clamp", "concatenate", "conv",
    "dynamic_slice", "dynamic_update_slice", "dynamic_update_slice_in_dim", "dynamic_update_index_in_dim",
)  # fmt: skip
_NARROW = re.compile(r"(int|float|\b[if])(8|16|32)")
_lock = threading.RLock()


Message = dict[str, Any]

_NEEDS_A_VALUE = (jax.errors.ConcretizationTypeError, jax.errors.TracerIntegerConversionError)
_ADVICE = {
    "dtype object": "Turn labels into codes with bd.index.",
    "dtype <U": "Turn labels into codes with bd.index.",
    "integer or boolean type": "Labels are integers with no gaps: drop the missing rows, and use .astype(int).",
    "out of bounds": "Labels count from 0: subtract 1 if yours start at 1.",
    "Shapes must be": "A shape cannot depend on an unknown: take the largest, and mask with jnp.arange.",
    "'list'": "Write jnp.array([...]) in place of a list.",
    "read-only": "Arguments cannot be changed in place: use x = x.at[index].set(value).",
    "must have equal types": "Give a loop's first state the shape and type of the later ones, as in 0.0 for 0.",
    "must have the same support": "Give the mixture one that holds them all, as in support=dist.constraints.real.",
    "'scale' argument": "Weights cannot be negative. For weights that may be 0, use bd.observe(..., weights=).",
    "Too many indices": "If each group has a vector, name both of its axes, as in dims=('group', 'term').",
    "subsample": "Every row is used here: remove subsample_size.",
}
_MEETS_TEXT = re.compile(r"\b(str|string|object|ufunc|Labels|TextList|list)\b|<U|sequence")

_thread = threading.local()


@dataclass(frozen=True)
class BodyRun:
    axes: Axes
    freed: frozenset[str]


def current_run() -> BodyRun | None:
    return getattr(_thread, "run", None)


@dataclass(frozen=True)
class Body:
    """A model's function with its data, and the sites that are held fixed."""

    function: Callable[..., Any]
    arguments: Arguments
    fixed: Mapping[str, HostArray]
    levels: Mapping[str, pd.Index] = field(default_factory=dict)
    """For axes whose levels are not to come from these data."""
    freed: frozenset[str] = frozenset()
    """Observations whose data give only their shape, as if they were `None`."""
    power: float = 1.0
    """Of the likelihood."""
    edits: tuple[Callable[[], Messenger], ...] = ()
    """Each makes a handler to run the function under, and may declare sites of its own. The first is innermost."""
    expanded: frozenset[str] = frozenset()
    """Sites with point masses that run as a label and parts."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle finds a function by its name, which `@model` may have given to its wrapper."""
        function, rest = self.function, {name: each for name, each in vars(self).items() if name != "function"}
        with suppress(ImportError, AttributeError, ValueError):
            named = pkgutil.resolve_name(f"{function.__module__}:{function.__qualname__}")
            if named.__wrapped__ is function:
                return _of_wrapper, (named, rest)
        return functools.partial(Body, **rest), (function,)

    def run(
        self,
        supply: Callable[[Message], Array | None],
        *,
        key: Array | None = None,
        axes: dict[str, Axis] | None = None,
        folding: bool = True,
    ) -> dict[str, Message]:
        """Its statements by name, and into `axes` those that it defines.

        `supply` gives a site its value, or None to leave it its data. With `folding`, JAX computes at once whatever
        reads no unknown, so that Python can use it.
        """

        def value_of(message: Message) -> Array | None:
            if message["type"] != "sample" or is_factor(message["fn"]):
                return None
            if self.power != 1 and message["is_observed"]:
                message["scale"] = self.power * (1 if message["scale"] is None else message["scale"])
            if message["name"] in self.freed and message["is_observed"]:
                law = distribution_of(message)
                message.update(fn=law, value=None, is_observed=False, infer={**message["infer"], "is_outcome": True})
                message["kwargs"]["sample_shape"] = ()
            if not message["is_observed"] and _stands_for_data(message):
                message["scale"] = None  # a weight counts rows that were seen, and is no part of their distribution
            value = self.fixed[message["name"]].view(Data) if message["name"] in self.fixed else supply(message)
            # A scan in reverse hands a series out from its start, and stacks what it was given from the end.
            is_series = recorder.is_in_reverse and getattr(value, "ndim", 0) > len(distribution_of(message).shape())
            return jnp.flip(jnp.asarray(value), 0) if is_series else value

        def call() -> None:
            with ExitStack() as stack:
                for edit in reversed(self.edits):
                    stack.enter_context(edit())
                self.arguments.call(self.function)

        expander = Expander(call if key is None else handlers.seed(call, key), self.expanded)
        recorder = _Recorder(supplier := handlers.substitute(expander, substitute_fn=value_of))
        expander.outer = supplier, recorder
        with (
            _running(BodyRun(Axes(dict(self.levels), {} if axes is None else axes), self.freed)),
            handlers.block(),
            _widening(self.function),
            folded() if folding else nullcontext(),
        ):
            try:
                recorder()
            except ModelError as error:
                if (line := failing_line(error)) not in str(error):
                    error.args = (f"{error} This is at {line}.",)
                raise
            except (TypeError, ValueError, IndexError, AssertionError, AttributeError) as error:
                raise _explained(error, list(recorder.messages), self.arguments) from error
        return {name: message for name, message in recorder.messages.items() if name not in self.fixed}


def _stands_for_data(message: Message) -> bool:
    return bool(message["infer"].get("is_outcome") or message["name"].endswith(missing_cells_of("")))


def _of_wrapper(wrapper: Any, fields: dict[str, Any]) -> Body:
    return Body(wrapper.__wrapped__, **fields)


@contextmanager
def _running(run: BodyRun) -> Iterator[None]:
    with unvalidated(), np.errstate(all="ignore"):
        before, _thread.run = current_run(), run
        try:
            yield
        finally:
            _thread.run = before


class _Recorder(Messenger):  # type: ignore[misc]
    def __init__(self, function: Callable[[], None]) -> None:
        super().__init__(function)
        self.messages: dict[str, Message] = {}
        self.is_in_reverse = False

    def process_message(self, message: Message) -> None:
        name = message.get("name")
        if message.get("fn") is scan_wrapper:
            self.is_in_reverse = message["args"][-1]
        if message["type"] in ("sample", "deterministic") and name in self.messages:
            raise ModelError(
                f"'{name}' is declared twice: at {self.messages[name]['line']} and at {_current_line()}. Give each "
                "site its own name, or declare one site with shape= in place of a loop."
            )

    def postprocess_message(self, message: Message) -> None:
        if message.get("fn") is scan_wrapper:
            self.is_in_reverse = False
        if message["type"] in ("sample", "deterministic"):
            self.messages[message["name"]] = {**message, "line": _current_line(), "origin": _origin()}
        if type(message.get("fn")) is Markov:  # its step runs now, while the variables that it reads are as they were
            self.messages[message["name"]]["pieces"] = distribution_of(message).pieces(message["value"])


def distribution_of(message: Message) -> Distribution:
    """A site's distribution, at the full shape of its value."""
    d = message["fn"].expand_by(message["kwargs"].get("sample_shape", ()))
    if message["is_observed"] and not is_factor(d):
        return expand_to_data(message["name"], d, np.shape(message["value"]))
    return d


def expand_to_data(name: str, d: Distribution, shape: Shape) -> Distribution:
    """The distribution at the shape of its data, which it may never enlarge."""
    split = len(shape) - d.event_dim
    pairs = zip(d.batch_shape[::-1], (*shape[:split][::-1], *(1,) * len(d.batch_shape)), strict=False)
    if split < 0 or shape[split:] != d.event_shape or any(own not in (1, rows) for own, rows in pairs):
        raise ModelError(
            f"'{name}': the data have shape {shape} and the distribution has shape {d.shape()}. Each observation needs "
            "one set of parameters: fix the shapes, for instance with .ravel() on a column."
        )
    return d.expand(np.broadcast_shapes(d.batch_shape, shape[:split]))


def _current_line() -> str:
    return users_line(traceback.walk_stack(sys._getframe()))


def _origin() -> tuple[Any, ...]:
    """The calls in the user's code that lead here. The turns of a loop have the same ones."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    within = itertools.takewhile(lambda frame: frame.f_code is not Body.run.__code__, frames)
    own = [frame for frame in within if not frame.f_code.co_filename.startswith(LIBRARIES)]
    return tuple(_positions(frame.f_code)[frame.f_lasti // 2] for frame in own)


@functools.lru_cache(64)
def _positions(code: CodeType) -> list[Any]:
    """In the source, of each instruction."""
    return list(code.co_positions())


def failing_line(error: BaseException) -> str:
    return users_line(reversed(list(traceback.walk_tb(error.__traceback__))))


def _explained(error: Exception, declared: list[str], arguments: Arguments) -> ModelError:
    line = failing_line(error)
    culprits = quoted(name for name in declared if f"[{name!r}]" in str(error))
    unknown = f"the unknown {culprits}" if culprits else "an unknown"
    if isinstance(error, jax.errors.TracerBoolConversionError):
        return ModelError(
            f"A Python `if`, `while`, `and`, `or`, `max` or `min` reads {unknown} at {line}. A model is traced once "
            "for all values: use jnp.where(condition, a, b), jnp.maximum, & and |."
        )
    if isinstance(error, jax.errors.TracerArrayConversionError):
        return ModelError(
            f"NumPy is given {unknown} at {line}. Use jax.numpy in its place, and jnp.asarray(table)[index] to index "
            "an array that is not one of the model's arguments."
        )
    if isinstance(error, _NEEDS_A_VALUE):
        return ModelError(
            f"Python needs the value of {unknown} at {line}. Use jax.numpy in place of `math`, float() and int(); a "
            "shape, a slice or the length of a loop cannot depend on an unknown, so use a mask from jnp.arange."
        )
    if isinstance(error, jax.errors.NonConcreteBooleanIndexError):
        return ModelError(
            f"A boolean index reads an unknown at {line}, so the length of the result would be unknown too. Use "
            "jnp.where(condition, x, 0)."
        )
    after = f", after the site '{declared[-1]}'" if declared else ""
    cause = str(error).strip().rstrip(".") or type(error).__name__
    advice = next((f" {each}" for words, each in _ADVICE.items() if words in cause), "")
    if "integer or boolean type" in cause and (gaps := gaps_in_words(arguments.arrays)):
        advice += f" The argument {gaps}."
    if _MEETS_TEXT.search(cause):
        advice = text_among_numbers(arguments.values | arguments.leaves) or advice
    return ModelError(f"The model fails at {line}{after}: {cause}.{advice}")


def _widened(tree: Any) -> Any:
    """The arrays in the default types of their kinds. The functions give such arrays."""

    def widened(leaf: Any) -> Array:
        if callable(leaf):
            return lambda *positional: _widened(leaf(*positional))
        if _is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.floating):
            return jnp.asarray(leaf, float)
        return jnp.asarray(leaf, int) if _is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.signedinteger) else leaf

    return jax.tree.map(widened, tree)


def _is_array(value: Any) -> bool:
    return isinstance(value, jax.Array | np.ndarray | np.generic)


def _lenient(strict: Callable[..., Any]) -> Callable[..., Any]:
    """It differs only in calls that JAX refuses."""

    @functools.wraps(strict)
    def lenient(*positional: Any, **keywords: Any) -> Any:
        try:
            return strict(*positional, **keywords)
        except TypeError as error:
            if not _NARROW.search(str(error)):
                raise
        return strict(*_widened(positional), **_widened(keywords))

    return lenient


_LENIENT = {id(getattr(lax, name)): _lenient(getattr(lax, name)) for name in _STRICT}
# Many draws are computed under `vmap`, which a callback refuses unless it is told how.
_LENIENT[id(jax.pure_callback)] = functools.partial(jax.pure_callback, vmap_method="sequential")


@contextmanager
def _widening(function: Callable[..., Any]) -> Iterator[None]:
    """Let code that was written for 32 bits run in 64.

    A loop that starts from `jnp.zeros(n, jnp.int32)` gives back an int64, and `lax` will not promote one to the other.
    JAX has no hook for this, so lenient forms stand in for a while: in JAX, and where the model imported them.
    """
    spaces = vars(jax), vars(lax), getattr(inspect.unwrap(function), "__globals__", {})
    with _lock:
        found = [(space, name, each) for space in spaces for name, each in list(space.items()) if id(each) in _LENIENT]
        try:
            for space, name, strict in found:
                space[name] = _LENIENT[id(strict)]
            yield
        finally:
            for space, name, strict in found:
                space[name] = strict
