"""Models made from another by changing the distribution of one site."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from numpyro.primitives import Messenger

from bayesdsl.dist.scoring import unwrap
from bayesdsl.dist.truncated import Truncated
from bayesdsl.errors import ModelError
from bayesdsl.language.model import Model, as_model
from bayesdsl.language.running import Message

Change = Callable[[Any, Any], Any]
"""From the distribution of each element, and the site's data if it has any, to the new distribution."""


def with_law(m: Model, name: str, prepare: Callable[[], Change]) -> Model:
    """`prepare` runs before the body, and may declare sites of its own."""
    body = m.unchanged_body()
    return Model(dataclasses.replace(body, edits=(*body.edits, functools.partial(_Changer, name, prepare))))


class _Changer(Messenger):  # type: ignore[misc]
    def __init__(self, name: str, prepare: Callable[[], Change]) -> None:
        super().__init__()
        self._name, self._change = name, prepare()

    def process_message(self, message: Message) -> None:
        if message["type"] == "sample" and message["name"] == self._name:
            old, elements = message["fn"], unwrap(message["fn"])
            new = self._change(elements.base, message["value"]).expand(elements.shape)
            message["fn"] = (new if elements.mask is None else new.mask(elements.mask)).to_event(old.event_dim)


def restrict(m: Model, /, **bounds: tuple[Any, Any]) -> Model:
    """The model with these sites kept within `(low, high)`, and their priors renormalised. `None` is an open end."""
    m = as_model(m)
    for name, ends in bounds.items():
        if name not in m.statements.sites:
            raise ModelError(
                f"restrict names '{name}', which is not an unknown of the model: {list(m.statements.sites)}."
            )
        site, parents = m.statements.sites[name], m.statements.factors[name].terms.reads - {name}
        if not isinstance(ends, tuple | list) or len(ends) != 2:
            raise ModelError(f"restrict takes a pair for '{name}', as in {name}=(0, None); got {ends!r}.")
        if parents or site.event_shape or not site.is_proper:
            raise ModelError(
                f"restrict needs a proper scalar prior that reads no other unknown, and '{name}' has none. Write the "
                "hypothesis as a model of its own, with dist.Truncated."
            )
        m = with_law(m, name, functools.partial(_truncating, *ends))
    return m


def _truncating(low: Any, high: Any) -> Change:
    return lambda d, _: Truncated(d, low, high)
