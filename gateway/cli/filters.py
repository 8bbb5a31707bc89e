"""The options that pick requests from the log. Each is named as its field of `Filters` is."""

from functools import partial

import click

from gateway.audit.reading.filters import ANY_FAILURE, FAILURES, NULLABLE, OUTCOMES
from gateway.audit.reading.times import parse_time
from gateway.cli.options import Command
from gateway.core.errors import UserError


def one_value(_context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> str | None:
    """Ignoring a value, or an unset shell variable, would give a wrong answer that looks right."""
    if len(values) > 1:
        raise UserError(f"Give {option.opts[0]} only once.")
    if not values:
        return None
    if not values[0]:
        raise UserError(f"{option.opts[0]} is empty.")
    return values[0]


def _one_filter(context: click.Context, option: click.Parameter, values: tuple[str, ...]) -> str | None:
    if len(values) > 1:
        raise UserError(f"Give {option.opts[0]} only once. `gateway sql` can match several values.")
    value = one_value(context, option, values)
    return parse_time(value) if value and option.name in ("since", "until") else value


def filter_options(command: Command, model_flag: str = "--model") -> Command:
    option = partial(click.option, multiple=True, callback=_one_filter)
    options = [
        option("--key", metavar="NAME", help="Only this key's requests."),
        option("--team", metavar="NAME", help="Only this team's requests."),
        option("--user", metavar="ID", help="Only this end user's requests."),
        option("--conversation", metavar="ID", help="Only this conversation's requests."),
        option(model_flag, "model", metavar="NAME", help="Only requests for this model."),
        option("--batch", metavar="ID", help="Only the requests of this batch or replay."),
        option("--upstream", metavar="NAME", help="Only requests that ended at this upstream."),
        option("--tried", metavar="NAME", help="Only requests with any attempt at this upstream."),
        option("--guard", metavar="NAME", help="Only requests in which this guard found something."),
        option("--tool", metavar="NAME", help="Only requests in which this tool was called."),
        option(
            "--outcome",
            type=click.Choice((*OUTCOMES, ANY_FAILURE)),
            help=f"Only requests that ended so. {ANY_FAILURE} is any of {', '.join(FAILURES)}.",
        ),
        click.option(
            "--without", type=click.Choice(NULLABLE), multiple=True, help="Only requests that have none. Repeatable."
        ),
        option("--since", metavar="TIME", help="30m, '1 hour', 7d, today, 14:05, or a date and time. Times are UTC."),
        option("--until", metavar="TIME", help="Only requests that started before this, such as now."),
        option("--text", "--grep", metavar="TEXT", help="Only requests that contain this."),
    ]
    for add_to in reversed(options):
        command = add_to(command)
    return command
