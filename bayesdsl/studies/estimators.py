"""Estimators and losses applied to many data sets: the user's own functions, and the Bayes rule by refitting."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.distributions import Distribution

from bayesdsl.decision import estimate
from bayesdsl.decision import loss as losses
from bayesdsl.dist.variates import draw
from bayesdsl.errors import FitWarning, ModelError
from bayesdsl.graph.jit import Jitted
from bayesdsl.language.columns import to_array
from bayesdsl.language.model import Model
from bayesdsl.numerics.arrays import Array, HostArray, Shape
from bayesdsl.numerics.batching import batch_size, map_batches
from bayesdsl.numerics.random import RandomStream
from bayesdsl.results.draws import as_draws
from bayesdsl.studies.design import Design
from bayesdsl.studies.refits import Refitter

Data = Mapping[str, HostArray]
"""Outcomes by name, as (data set, ...)."""
_ROWS_A_BATCH, _NUMBERS_A_BATCH = 2**12, 2**18  # small, since even one row is padded to a whole batch
_ESS = (1000, 20_000)
_BUILT_IN = tuple(getattr(losses, name) for name in losses.__all__)


class Randomised(NamedTuple):
    """What a randomised rule returns: it takes `actions[k]` with probability `probabilities[k]`.

    Attributes:
        actions: The possible actions, along the first axis.
        probabilities: One for each action. They add up to 1.

    Example:
        >>> @bd.model
        ... def trials(n):
        ...     bd.observe("x", dist.Binomial(n, bd.sample("p", dist.Beta(1, 1))))
        >>> rules = {"toss": lambda data: bd.Randomised([0.0, 1.0], [0.5, 0.5])}
        >>> print(bd.risk(trials(1), rules, bd.loss.Quadratic(), target="p", at={"p": [0.5]}).risk.values)
        [[0.25]]
    """

    actions: Any
    probabilities: Any


@dataclass(frozen=True)
class BayesRule:
    """An estimator for `bd.risk` that fits a model to each data set, and takes the Bayes estimate.

    Its risk is always measured under the model and the loss that `bd.risk` is given.

    Args:
        model: The model to fit, such as one with another prior. It needs the same outcomes and target, with the same
            shapes. By default, the model of the call.
        loss: The loss that the estimate minimises. By default, the loss of the call.

    Example:
        >>> @bd.model
        ... def trials(n):
        ...     bd.observe("x", dist.Binomial(n, bd.sample("p", dist.Beta(1, 1))))
        >>> found = bd.risk(trials(4), {"bayes": bd.BayesRule()}, bd.loss.Quadratic(), target="p", at={"p": [0.5]})
        >>> print(found.risk.values.round(2))
        [[0.03]]
    """

    model: Model | None = None
    loss: Any = None

    def actions(self, design: Design, target: str, loss: Any, replicates: int, **options: Any) -> "BayesActions":
        """For the study of `design`, whose loss is `loss`."""
        own = design if self.model is None else _refitted_in_place_of(design, self.model, target)
        return BayesActions(own, target, loss if self.loss is None else self.loss, replicates, **options)


def _refitted_in_place_of(design: Design, model: Model, target: str) -> Design:
    own = Design(model)
    own.add_target(target)
    if not set(own.outcomes) <= set(design.outcomes):
        raise ModelError(
            f"The model of a BayesRule has the outcomes {own.outcomes}, and the study simulates {design.outcomes}. "
            "Give the outcomes the same names in both models."
        )
    for name in (*own.outcomes, target):
        fitted, simulated = (each.statements.quantities[name] for each in (own, design))
        if fitted.shape != simulated.shape:
            raise ModelError(
                f"'{name}' has shape {fitted.shape} in the model of a BayesRule, and {simulated.shape} in the study. "
                "Bind both models to data of the same size."
            )
        for dims in zip(own.statements.dims[name], design.statements.dims[name], strict=True):
            first, second = (each.statements.coords.get(dim) for each, dim in zip((own, design), dims, strict=True))
            if first is not None and second is not None and not first.equals(second):
                raise ModelError(
                    f"'{name}' has other labels in the model of a BayesRule than in the study, or has them in another "
                    "order. Give both models the same levels= in bd.index."
                )
    for name in own.outcomes:
        if own.statements.sites[name].support.is_discrete and not design.statements.sites[name].support.is_discrete:
            raise ModelError(
                f"'{name}' is discrete in the model of a BayesRule, and the study simulates continuous values of it. "
                "Give the rule a model that allows the simulated data."
            )
    return own


class ByRow:
    """A function of one row of each argument. It is compiled once, or called row by row if JAX cannot trace it.

    Rows are never broadcast through it, as a sum over the data would then run over the data sets too.
    """

    def __init__(self, function: Callable[..., Any], numbers: int = 0) -> None:
        """`numbers` is the size of the work on one row, where that is more than the row itself."""
        self._function, self._numbers = function, numbers
        self._program: Any = Jitted(jax.vmap(function))

    def __call__(self, *arguments: Any) -> Any:
        leaves = jax.tree.leaves(arguments)
        count, numbers = len(leaves[0]), max(self._numbers, sum(leaf[0].size for leaf in leaves))
        size = batch_size(numbers, _ROWS_A_BATCH, _NUMBERS_A_BATCH)
        if self._program is not None:
            with contextlib.suppress(Exception):  # a true fault is raised again below
                return map_batches(lambda rows: self._program(*rows_of(arguments, rows)), count, size)
        parts = [
            self._function(*jax.tree.map(lambda each: each.copy(), rows_of(arguments, row))) for row in range(count)
        ]
        self._program = None
        return jax.tree.map(lambda *each: np.stack(each), *parts)


def rows_of(arrays: Any, rows: Any) -> Any:
    return jax.tree.map(lambda each: each[rows], arrays)


def as_table(arrays: Data) -> HostArray:
    """A row for each data set, and a column for each element."""
    return np.hstack([each.reshape(len(each), -1) for each in arrays.values()])


def in_words(data: Data, row: int) -> str:
    return ", ".join(
        f"{name} = {np.array2string(np.asarray(each[row]), precision=4, threshold=10)}" for name, each in data.items()
    )


def one_data_set(design: Design, data: Any) -> dict[str, HostArray]:
    """A user's `{observed site: value}`, checked."""
    if not isinstance(data, Mapping) or not set(design.outcomes) <= set(data):
        raise ModelError(f"The data must map each of the outcomes {design.outcomes} to its value; got {data!r}.")
    found = {}
    for name in design.outcomes:
        site, value = design.statements.sites[name], to_array(name, data[name])
        if value.shape != site.shape:
            raise ModelError(f"The data give '{name}' shape {value.shape}, and in the model it has shape {site.shape}.")
        if site.support.is_discrete and (value % 1).any():
            raise ModelError(f"'{name}' is discrete, but the data give it a value that is not a whole number.")
        found[name] = value.astype(site.variable.dtype)
    return found


class _Outcomes(dict[str, Array]):
    def __missing__(self, name: str) -> Array:
        raise ModelError(
            f"A function of the data asks for {name!r}, but it is given only the outcomes {list(self)}. Take "
            "covariates and other fixed data from outside the function."
        )


def called(function: Callable[..., Any], data: Mapping[str, Array]) -> Any:
    return function(_Outcomes(data))


def real_numbers(value: Any, what: str) -> Array:
    is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))
    array = jnp.asarray(value) if is_traced else np.asarray(value)
    if array.dtype.kind not in "biuf":
        raise ModelError(f"{what} must return real numbers, and returned {value!r}.")
    return array


class Estimator:
    """A user's rule, read as actions (data set, choice, ...) and their probabilities (data set, choice)."""

    def __init__(self, function: Any, shape: Shape | None, what: str) -> None:
        if not callable(function) or isinstance(function, type | Distribution):
            raise ModelError(
                f"{what} must be a function of the data, as in lambda data: data['x'].mean(), or bd.BayesRule(); got "
                f"{function!r}."
            )
        self._function, self._shape, self._what, self._by_row = function, shape, what, ByRow(self._of_one)
        self.draws_actions = False
        """Whether it has returned a distribution whose values cannot be listed."""

    def unchecked(self, data: Data, seed: int) -> Randomised:
        keys = np.random.default_rng([seed, 2]).integers(2**64, size=len(next(iter(data.values()))), dtype=np.uint64)
        if each := getattr(self._function, "for_each", None):
            found = each(data)
            self.shaped(found[:1])
            return Randomised(found[:, None], np.ones((len(keys), 1)))
        return Randomised(*self._by_row(data, keys))

    def __call__(self, data: Data, seed: int) -> Randomised:
        actions, chances = self.unchecked(data, seed)
        if (is_nan := np.isnan(actions).reshape(len(actions), -1).any(axis=1)).any():
            raise ModelError(
                f"{self._what} gives NaN for {in_words(data, int(is_nan.argmax()))}. An estimator must return a "
                "number for all data that the model can produce. Handle this case with jnp.where."
            )
        if not (is_sound := (chances >= 0).all(axis=1) & (abs(chances.sum(axis=1) - 1) < 1e-6)).all():
            row = int(is_sound.argmin())
            raise ModelError(
                f"{self._what} gives the probabilities {chances[row]} for {in_words(data, row)}. They must be at least "
                "0 and add up to 1."
            )
        return Randomised(actions, chances)

    def _of_one(self, data: Mapping[str, Array], key: Array) -> tuple[Array, Array]:
        result = called(self._function, data)
        if isinstance(result, Distribution):
            if result.has_enumerate_support and not result.shape():
                with contextlib.suppress(jax.errors.JAXTypeError):  # how many values it has may depend on the data
                    values = result.enumerate_support()
                    result = Randomised(values, jnp.exp(result.log_prob(values)))
            if isinstance(result, Distribution):
                self.draws_actions, result = True, draw(RandomStream(key), result)
        if not isinstance(result, Randomised):
            return self.shaped(real_numbers(result, self._what)[None]), np.ones(1)
        actions, chances = (real_numbers(each, self._what) for each in result)
        if chances.ndim != 1 or actions.shape[:1] != chances.shape:
            raise ModelError(
                f"{self._what} gives actions of shape {actions.shape} and probabilities of shape {chances.shape}. List "
                "one probability for each action."
            )
        return self.shaped(actions), chances

    def shaped(self, actions: Array) -> Array:
        shape = actions.shape[1:]
        if self._shape is None or shape == self._shape:
            return actions
        if np.prod(shape) == np.prod(self._shape) == 1:
            return actions.reshape(-1, *self._shape)
        raise ModelError(
            f"{self._what} returns shape {shape}, and the target has shape {self._shape}. Return one estimate for each "
            "element of the target."
        )


class Losses:
    """A loss, summed over elements, of each row's truth and action."""

    def __init__(self, loss: Any) -> None:
        if not callable(loss) or isinstance(loss, type):
            raise ModelError(f"loss must be a function (theta, action), such as bd.loss.Quadratic(); got {loss!r}.")
        self.of_one = lambda truth, action: real_numbers(loss(truth, action), "The loss").sum() * 1.0
        self._by_row = ByRow(self.of_one)

    def __call__(self, truth: HostArray, actions: HostArray) -> HostArray:
        return np.asarray(self._by_row(truth, actions))

    def checked(self, truth: HostArray, actions: HostArray, whose: str) -> HostArray:
        losses = self(truth, actions)
        if (is_nan := np.isnan(losses)).any():
            row = is_nan.argmax()
            raise ModelError(
                f"The loss is NaN where the target is {truth[row]} and {whose} is {actions[row]}. Make the estimator "
                "return only values at which the loss is defined."
            )
        return losses


class BayesActions:
    """Discrete data sets recur. Each is fitted once, and more closely the fewer they are."""

    def __init__(self, design: Design, target: str, loss: Any, replicates: int, **options: Any) -> None:
        self._design, self._target, self._loss = design, target, loss
        self._losses, self._replicates, self._options = Losses(loss), replicates, options
        self._may_recur = all(design.statements.sites[name].support.is_discrete for name in design.outcomes)
        self._known: dict[bytes, HostArray] = {}
        self.refitter: Refitter | None = None

    def __call__(self, data: Data) -> tuple[HostArray, HostArray, HostArray]:
        """The actions, their Monte Carlo errors, and a number that is the same for rows that share a fit."""
        data = {name: data[name] for name in self._design.outcomes}
        table, first, group = np.unique(as_table(data), axis=0, return_index=True, return_inverse=True)
        known, keys = self._known if self._may_recur else {}, [row.tobytes() for row in table]
        if new := [row for row, key in enumerate(keys) if key not in known]:
            known.update(
                zip((keys[row] for row in new), self._fitted(rows_of(data, first[new]), len(new)), strict=True)
            )
        found = np.stack([known[key] for key in keys])[group.ravel()]
        return found[:, 0], found[:, 1], group.ravel()

    def _fitted(self, data: Data, count: int) -> HostArray:
        if self.refitter is None:
            ess = np.clip(_ESS[0] * self._replicates / count if self._may_recur else 0, *_ESS)
            self.refitter = Refitter(self._design, [self._target], ess=float(ess), **self._options)
        found = np.empty((count, 2, *self._design.statements.quantities[self._target].shape))
        for rows, draws in self._refits(self.refitter, data):
            found[rows] = np.stack(self._of_batch(draws[self._target]), axis=1)
        return found

    def _refits(self, refitter: Refitter, data: Data) -> Iterator[tuple[HostArray, Data]]:
        try:
            yield from refitter.each(data)
        except ModelError as error:
            raise ModelError(
                f"A BayesRule could not fit '{self._design.model.name}' to the simulated data. Its model must allow "
                f"all the data that the study can produce. The fit said: {error}"
            ) from error

    def _of_batch(self, draws: HostArray) -> tuple[HostArray, ...]:
        loss, is_scalar = self._loss, draws.ndim == 3
        is_intrinsic = isinstance(loss, losses.Intrinsic)
        if isinstance(loss, _BUILT_IN) and (is_scalar or not (is_intrinsic or getattr(loss, "weight", None))):
            return _estimated(draws, loss)
        if is_scalar:  # shown all replicates at once, a user's loss might sum over them
            return _estimated(draws, self._pair_by_pair)
        each = [_estimated(one, loss) for one in np.moveaxis(draws, 2, 0)]
        return tuple(map(np.stack, zip(*each, strict=True)))

    def _pair_by_pair(self, theta: HostArray, action: HostArray) -> HostArray:
        theta, action = np.broadcast_arrays(theta, action)
        return self._losses(theta.ravel(), action.ravel()).reshape(theta.shape)


def _estimated(draws: HostArray, loss: Any) -> tuple[HostArray, HostArray]:
    with warnings.catch_warnings(action="ignore", category=FitWarning):  # about the expected loss, which is not used
        found = estimate(as_draws(draws, chains=True), loss)
    return np.asarray(found.value), np.nan_to_num(np.asarray(found.mcse), posinf=0)
