"""A client's own request, for an upstream that speaks the same API."""

from collections.abc import Callable

from gateway.config.schema import Upstream
from gateway.core.call import Original
from gateway.core.fields import value_at, with_field, without
from gateway.core.jsonio import Json
from gateway.upstreams.exchange import Exchange


def with_settings(
    original: Original, exchange: Exchange, upstream: Upstream, in_own_terms: Callable[[Json], Json]
) -> Json:
    """A copy of the body, with the model's name and the operator's settings applied.

    The file may name a parameter as chat does, since that is how it is written for every other type of upstream.
    `in_own_terms` renames those, with a dot for one that lies inside an object.
    """
    sent, model = original.body, exchange.model
    exchange.dropped[:] = original.dropped  # the others were the losses of a translation that is not used
    body = without(sent, "model")
    body["model"] = model.name  # last, because servers written in Go would otherwise obey a later "Model"
    for name, value in in_own_terms(model.defaults).items():
        if value_at(sent, *name.split(".")) is None:
            body = with_field(body, tuple(name.split(".")), value)
    for name, value in (in_own_terms(model.overrides) | in_own_terms(dict.fromkeys(upstream.drop_params))).items():
        if value_at(sent, *name.split(".")) not in (None, value):
            exchange.dropped.append(name)
        body = with_field(body, tuple(name.split(".")), value)
    return body
