"""`@model`, the model that binding data to it gives, and the models that `fix` and `restrict` make from that."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec

import jax
import numpy as np
import pandas as pd
from numpyro.primitives import Messenger

from bayesdsl.dist.joint_prior import JointPrior
from bayesdsl.dist.scoring import unwrap
from bayesdsl.dist.truncated import Truncated
from bayesdsl.errors import ModelError, quoted
from bayesdsl.language.alignment import aligned, check_order
from bayesdsl.language.binding import bind
from bayesdsl.language.checks import check, without_hidden_gaps
from bayesdsl.language.columns import to_array
from bayesdsl.language.data import noting_derived_integers
from bayesdsl.language.elements import Element, ElementEdit, as_split
from bayesdsl.language.fingerprints import Fingerprint, exact_digest
from bayesdsl.language.hypotheses import read_interval, refuse_if_the_mass_moves, with_element, without_element_edits
from bayesdsl.language.label_checks import check_labels
from bayesdsl.language.labels import noting_comparisons
from bayesdsl.language.likelihood import Likelihood
from bayesdsl.language.perturbation_checks import check_columns, check_swallowed_gaps
from bayesdsl.language.point_masses import as_parts, to_expand
from bayesdsl.language.running import Body, Message, current_run
from bayesdsl.language.statements import Statements
from bayesdsl.language.tracing import trace
from bayesdsl.numerics.arrays import HostArray, float64
from bayesdsl.numerics.runtime import refuse_if_forked
from bayesdsl.results.display import card
from bayesdsl.results.elements import find_element

_P = ParamSpec("_P")

Change = Callable[[Any, Any], Any]
"""From the distribution of each element, and the site's data if it has any, to the new distribution."""


class Model:
    """A model with its data bound, traced and checked.

    Call a function that is decorated with `@bd.model` to get one. It never changes, and printing it lists its sites.

    Attributes:
        name: The name of the function.
    """

    def __init__(self, body: Body, *, expands: bool = True) -> None:
        body = dataclasses.replace(body, expanded=frozenset())
        self.name: str = getattr(body.function, "__name__", "model")
        with float64():
            with noting_derived_integers() as derived, noting_comparisons() as sought:
                statements, lookups = trace(body)
            if (other := aligned(body, statements, lookups)) is not body:
                with noting_derived_integers() as derived:
                    statements, lookups = trace(body := other)
            self.body, self._unmatched = body, next(filter(None, sought.values()), None)
            check(statements, body.arguments.arrays)
            check_labels(body, statements, lookups, derived)
            check_swallowed_gaps(body, statements)
            check_columns(body, statements)
            check_order(body, statements)
            if expands and (expanded := to_expand(statements)):
                self.body = dataclasses.replace(body, expanded=expanded)
                statements = trace(self.body)[0]
            self.statements = without_hidden_gaps(statements)

    @property
    def declared(self) -> "Model":
        """With each site as the user declared it. A sampler takes one that has point masses in parts."""
        return self._unexpanded if self.body.expanded else self

    @functools.cached_property
    def _unexpanded(self) -> "Model":
        return Model(self.unchanged_body(), expands=False)

    @functools.cached_property
    def fingerprint(self) -> str:
        return str(Fingerprint.of(self.statements))

    @functools.cached_property
    def statements(self) -> Statements:
        """A model from another process is traced on first use, since a pool hangs if its worker fails on receipt."""
        sent, statements = Fingerprint.read(self.fingerprint), self._traced_again()
        found = Fingerprint.of(statements)
        if found.tracer == sent.tracer and found.outline != sent.outline:
            raise self._changed()
        return statements

    @property
    def likelihood(self) -> Likelihood:
        """The distribution of the outcomes, as a function of the parameters."""
        return Likelihood(self.declared.unchanged_body(), self.declared.statements)

    @property
    def split_sites(self) -> list[str]:
        """Those in which `fix` or `restrict` has singled out an element."""
        return [edit.site for edit in self.body.edits if isinstance(edit, ElementEdit)]

    def require_sought_labels(self) -> None:
        """Refuse a comparison with a label that no row has. Rows to predict may lack it; rows to fit may not."""
        if self._unmatched:
            raise ModelError(self._unmatched)

    def unchanged_body(self) -> Body:
        """The body, for running again. It may read variables outside itself, which must not have changed since."""
        if exact_digest(self.statements) != exact_digest(self._traced_again()):
            raise self._changed()
        return self.body

    def _traced_again(self) -> Statements:
        with float64():
            return without_hidden_gaps(trace(self.body)[0])

    def _changed(self) -> ModelError:
        return ModelError(
            f"'{self.name}' uses something that has changed since its data were bound, such as a global variable or a "
            "random number generator. Call the model function again, or pass that value as an argument."
        )

    def __copy__(self) -> "Model":
        return self

    def __deepcopy__(self, _: Any) -> "Model":
        """A model never changes, so it is its own copy."""
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {"body": self.body, "name": self.name, "fingerprint": self.fingerprint, "_unmatched": self._unmatched}

    @functools.cached_property
    def statements_in_32_bits(self) -> Statements:
        body = self.unchanged_body()
        with jax.enable_x64(False), np.errstate(all="ignore"):
            return without_hidden_gaps(trace(body)[0])

    def __repr__(self) -> str:
        lines = [f"Model {self.name}"]
        for name, factor in self.declared.statements.factors.items():
            shape = f" {list(factor.value.shape)}" if factor.value.shape and factor.role != "factor" else ""
            law = "factor" if factor.role == "factor" else f"~ {factor.family_name}"
            lines.append(f"  {name}{shape} {law}" + (" (observed)" if factor.role == "likelihood" else ""))
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        return card([line.strip() for line in repr(self).splitlines()])


def model(function: Callable[_P, Any]) -> Callable[_P, Model]:
    """Make a model of a function, which may be an unchanged NumPyro model.

    Args:
        function: It takes the data, and declares the model with `bd.sample` and `bd.observe`.

    Returns:
        A function with the same arguments. Calling it copies and checks the data, and gives a `Model`. Called from
        inside another model, it runs as a helper function does.

    Example:
        >>> @bd.model
        ... def coin(heads, tosses):
        ...     p = bd.sample("p", dist.Beta(1, 1))
        ...     bd.observe("heads", dist.Binomial(tosses, p), heads)
        >>> coin(7, 10)
        Model coin
          p ~ Beta
          heads ~ Binomial (observed)
    """

    @functools.wraps(function)
    def bound(*positional: _P.args, **keywords: _P.kwargs) -> Any:
        if current_run() is not None:
            return function(*positional, **keywords)
        return Model(Body(function, bind(function, positional, keywords), {}))

    return bound


def fix(m: Model, named: Mapping[str, Any] | None = None, /, **values: Any) -> Model:
    """The model with some parameters held at constants, such as the null of a Bayes factor.

    The prior of a fixed parameter is dropped. If it is one element of a multivariate prior, the other elements get
    their conditional prior.

    Args:
        m: A model with its data bound.
        named: Values by name, in a dict. Name a single element as the summary prints it, by position or by label:
            `bd.fix(m, {"b[1]": 0, "effect[Oak]": 0})`.
        **values: For a whole site, a value of its shape, or one number for all its elements. For some of its
            elements, a dict by label, as in `effect={"Oak": 0}`.

    Returns:
        A `Model` in which these are no longer unknown. A site that is fixed only in part keeps its name and shape in
        the draws.

    Example:
        >>> @bd.model
        ... def coin(heads, tosses):
        ...     p = bd.sample("p", dist.Beta(1, 1))
        ...     bd.observe("heads", dist.Binomial(tosses, p), heads)
        >>> bd.fix(coin(7, 10), p=0.5)
        Model coin
          heads ~ Binomial (observed)
    """
    values = _by_element({**(named or {}), **values})
    whole, places = _whole_model(as_model(m), values, "fix")
    sites = {site: values[text] for text, (site, at) in places.items() if not at}
    body = without_element_edits(m.unchanged_body(), sites)
    body = dataclasses.replace(body, fixed={**body.fixed, **site_values(whole, sites, "fix")})
    for text, (site, at) in places.items():
        if at:
            if site in sites or (value := to_array(text, values[text])).ndim:
                raise ModelError(f"fix takes one number for '{text}', and no value for the whole of '{site}' with it.")
            number = float(site_values(whole, {site: value}, "fix")[site][at])
            body = with_element(body, whole.statements, site, Element(text, at, number))
    return Model(body)


def restrict(m: Model, named: Mapping[str, Any] | None = None, /, **bounds: Any) -> Model:
    """The model with the priors of some parameters truncated to intervals, as for a one-sided test.

    The prior must be proper. It may depend on other unknowns only if it is symmetric and is cut at its centre, as
    `Cauchy(0, sd)` is at 0. Of a multivariate prior, one element can be restricted.

    Args:
        m: A model with its data bound.
        named: Bounds by name, in a dict. Name a single element as the summary prints it, by position or by label:
            `bd.restrict(m, {"effect[Oak]": (0, None)})`.
        **bounds: For each site, `(low, high)`, with `None` for an open end. For some of its elements, a dict by label.

    Returns:
        A `Model` whose truncated priors are renormalised.

    Example:
        >>> @bd.model
        ... def coin(heads, tosses):
        ...     p = bd.sample("p", dist.Beta(1, 1))
        ...     bd.observe("heads", dist.Binomial(tosses, p), heads)
        >>> biased = bd.restrict(coin(7, 10), p=(0.5, None))
        >>> float(bd.log_density(biased)({"p": 0.4}))
        -inf
    """
    bounds = _by_element({**(named or {}), **bounds})
    whole, places = _whole_model(as_model(m), bounds, "restrict")
    for text, (site, at) in places.items():
        low, high = read_interval(text, bounds[text], () if at else whole.statements.sites[site].shape)
        if not whole.statements.sites[site].is_proper:
            raise ModelError(
                "restrict needs a proper prior, so that the truncated prior can be renormalised, and the prior of "
                f"'{site}' is improper. Give '{site}' a proper prior."
            )
        if at:
            element = Element(text, at, low=float(low), high=float(high))
            m = Model(with_element(m.unchanged_body(), whole.statements, site, element))
            continue
        if whole.statements.sites[site].event_shape:
            raise ModelError(
                f"The prior of '{site}' ties its elements together, so they cannot all be restricted. Restrict one "
                f"element, as in bd.restrict(m, **{{'{site}[0]': (0, None)}})."
            )
        refuse_if_the_mass_moves(whole.statements, site, np.array(np.nan), low, high)
        m = with_law(m, site, functools.partial(_truncating, low, high))
    return m


def _by_element(given: Mapping[str, Any]) -> dict[str, Any]:
    """A dict by label stands for the elements that it names."""
    found: dict[str, Any] = {}
    for name, value in given.items():
        found |= (
            {f"{name}[{key}]": each for key, each in value.items()} if isinstance(value, Mapping) else {name: value}
        )
    return found


def _in_order_of_levels(statements: Statements, name: str, value: Any, argument: str) -> Any:
    """A dict, or a Series with labels, is matched by label. Row numbers are no labels."""
    dims = statements.dims.get(name, ())
    levels = statements.coords.get(dims[0]) if len(dims) == 1 else None
    if levels is None or not isinstance(value, Mapping | pd.Series):
        return value
    series = value if isinstance(value, pd.Series) else pd.Series(dict(value))
    if series.index.is_unique and levels.isin(series.index).all():
        return series.reindex(levels).to_numpy()
    if isinstance(value, pd.Series) and (series.index.dtype.kind == "i" or not levels.isin(series.index).any()):
        return value
    raise ModelError(
        f"{argument} needs one value of '{name}' for each of {quoted(levels.tolist())}, and it has values for "
        f"{quoted(series.index.tolist())}."
    )


def _whole_model(m: Model, given: dict[str, Any], verb: str) -> tuple[Model, dict[str, tuple[str, tuple[int, ...]]]]:
    """The model in which the named sites are still in one piece; and the site and the position that each name means."""
    statements, split = m.declared.statements, m.split_sites
    if any(factor.family is JointPrior for factor in statements.factors.values()):
        raise ModelError(f"This model has Jeffreys' prior. Call bd.{verb} first, and bd.priors.jeffreys on its result.")
    shapes = {name: node.shape for name, node in statements.quantities.items() if name in [*statements.sites, *split]}
    labels = {name: [statements.coords.get(dim) for dim in statements.dims[name]] for name in shapes}
    shapes |= {name: site.shape for name, site in statements.sites.items()}
    for text in given:
        if not any(text == name or text.startswith(f"{name}[") for name in shapes):
            raise ModelError(f"{verb} names '{text}', which is not an unknown of the model: {list(shapes)}.")
    named = {text: find_element(text, shapes, labels) for text in given}
    if again := {site for site, _ in named.values()}.intersection(split):
        m = Model(without_element_edits(m.unchanged_body(), again))
    return m.declared, named


def as_model(m: Any) -> Model:
    """The argument of a verb, refused clearly if it is not a bound model."""
    if not isinstance(m, Model):
        if hasattr(m, "dataset"):
            raise ModelError(
                f"A model with its data is needed, and this is a {type(m).__name__}, which holds only draws. Pass the "
                "model first, as in bd.loo(m, fit)."
            )
        name = getattr(m, "__name__", "my_model")
        raise ModelError(
            f"A model with its data is needed, as in {name}(data) for a function under @bd.model; got {m!r}."
        )
    refuse_if_forked()
    return m


def site_values(m: Model, values: Any, argument: str) -> dict[str, Any]:
    """Values that a user gave for some sites, checked and at each site's shape and type."""
    found: dict[str, Any] = {}
    for name, value in values.items():
        if name in m.split_sites and (parts := as_split(m.statements, name, to_array(name, value))):
            found |= site_values(m, parts, argument)
            continue
        if name not in m.statements.sites:
            raise ModelError(
                f"{argument} names '{name}', which is not an unknown of the model: {list(m.statements.sites)}."
            )
        site, array = m.statements.sites[name], to_array(name, _in_order_of_levels(m.statements, name, value, argument))
        if array.shape not in ((), site.shape):
            raise ModelError(f"{argument} gives '{name}' shape {array.shape}, and the site has shape {site.shape}.")
        if not np.isfinite(array).all() or (site.support.is_discrete and (array % 1).any()):
            kind = "whole" if site.support.is_discrete else "finite"
            raise ModelError(f"{argument} gives '{name}' a value that is not a {kind} number.")
        found[name] = np.broadcast_to(array, site.shape).astype(site.variable.dtype)
    return found


def starting_values(m: Model, values: Any) -> dict[str, Any]:
    """`init=`, for the sites that the sampler moves."""
    if not isinstance(values, Mapping):
        raise ModelError(f"init= maps sites to values, as in {{'mu': 0.0}}; got {values!r}.")
    parts = {name: each for name, each in values.items() if name in m.statements.parts}
    found = site_values(m.declared, {name: each for name, each in values.items() if name not in parts}, "init")
    with float64():
        for name in [name for name in found if name not in m.statements.sites]:
            found |= as_parts(m.statements, name, found.pop(name), found)
    return found | site_values(m, parts, "init")


def with_law(m: Model, name: str, prepare: Callable[[], Change]) -> Model:
    """`prepare` runs before the body, and may declare sites of its own."""
    body = m.unchanged_body()
    # A site is split into its elements only once its law is settled.
    splits = [k for k, edit in enumerate(body.edits) if isinstance(edit, ElementEdit) and edit.site == name]
    edits = list(body.edits)
    edits.insert(min(splits, default=len(edits)), functools.partial(_Changer, name, prepare))
    return Model(dataclasses.replace(body, edits=tuple(edits)))


class _Changer(Messenger):  # type: ignore[misc]
    def __init__(self, name: str, prepare: Callable[[], Change]) -> None:
        super().__init__()
        self._name, self._change = name, prepare()

    def process_message(self, message: Message) -> None:
        if message["type"] == "sample" and message["name"] == self._name:
            old, elements = message["fn"], unwrap(message["fn"])
            new = self._change(elements.base, message["value"]).expand(elements.shape)
            message["fn"] = (new if elements.mask is None else new.mask(elements.mask)).to_event(old.event_dim)


def _truncating(low: HostArray, high: HostArray) -> Change:
    return lambda d, _: Truncated(d, low, high)
