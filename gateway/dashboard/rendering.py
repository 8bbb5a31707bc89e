"""The templates, and how they write numbers and other people's text."""

import math
import re
from urllib.parse import urlencode

from jinja2 import Environment, PackageLoader, StrictUndefined

from gateway.audit.search.matches import Match
from gateway.core.jsonio import Json
from gateway.dashboard.client_settings import client_settings
from gateway.dashboard.excerpts import marked
from gateway.transcripts.request import UNTRANSLATED, what_was_found, where_found, why_no_content

NOTHING = "\N{EN DASH}"
# Control characters, and those that reorder the text around them.
_UNSEEN = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def render(template: str, values: Json) -> bytes:
    page = _templates.get_template(template).render(values)
    return _UNSEEN.sub(lambda found: f"\\u{ord(found[0]):04x}", page).encode(errors="replace")


def whole(number: float | None) -> str:
    return NOTHING if number is None else f"{number:,.0f}"


def compact(number: float | None) -> str:
    if number is None:
        return NOTHING
    rounded = float(f"{number:.3g}")
    for size, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if rounded >= size:
            return f"{rounded / size:g}{suffix}"
    return f"{rounded:g}"


def money(cost: float | None) -> str:
    """No currency sign: prices are in whichever the operator wrote them. Small sums keep two significant digits."""
    if cost is None:
        return NOTHING
    decimals = min(1 - math.floor(math.log10(cost)), 9) if 0 < cost < 0.1 else 2
    return f"{cost:,.{decimals}f}"


def total_cost(totals: Json) -> str:
    """Of a sum of requests, some of which may have had no known cost."""
    if not totals["without_cost"]:
        return money(totals["cost"])
    return f"≥ {money(totals['cost'])}" if totals["cost"] else "unknown"


def duration(milliseconds: float | None) -> str:
    if milliseconds is None:
        return NOTHING
    if milliseconds < 999.5:
        return f"{milliseconds:.0f} ms"
    return f"{milliseconds / 1000:.3g} s" if milliseconds < 120_000 else f"{milliseconds / 60_000:,.1f} min"


def brief_time(moment: str) -> str:
    """A time of the log's, to the second, and without seconds where it has none."""
    return moment[:19].removesuffix(":00")


def url(path: str, /, **query: object) -> str:
    return f"{path}?{urlencode({name: value for name, value in query.items() if value})}".removesuffix("?")


def requests_url(**filters: object) -> str:
    return url("/ui/requests", **filters)


def message_url(request_url: str, position: int, text: str | None = None) -> str:
    """The request's page, open at a message. Pages count messages from 1."""
    return f"{url(request_url, message=position + 1, text=text)}#message-{position + 1}"


def match_url(request_url: str, match: Match, text: str) -> str:
    """The request's page, open where a search found its text."""
    if match.position is not None:
        return message_url(request_url, match.position, text)
    return url(request_url, text=text) + ("#reply" if match.where == "reply" else "")


_templates = Environment(
    loader=PackageLoader("gateway.dashboard", ""),
    autoescape=True,
    undefined=StrictUndefined,
    auto_reload=False,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.filters |= {"whole": whole, "compact": compact, "money": money, "duration": duration}
_templates.globals |= {"NOTHING": NOTHING, "UNTRANSLATED": UNTRANSLATED}
_templates.globals |= {"total_cost": total_cost, "client_settings": client_settings}
_templates.globals |= {
    function.__name__: function
    for function in (url, requests_url, message_url, match_url, marked, what_was_found, where_found, why_no_content)
}
