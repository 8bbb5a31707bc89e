"""`gateway replay`: a running gateway sends the requests, and this waits for it and compares the two sides."""

import socket
import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import click

from gateway.audit.events import Author
from gateway.audit.reading.filters import Filters
from gateway.audit.reading.repricing import Billed
from gateway.audit.readings import ids_of
from gateway.audit.record import timestamp
from gateway.batches.comparison import Pair, Side, Summary, pair_ids, read_pairs, summarise
from gateway.batches.replay import REPLAY_KEY, Chosen, choose, create_replay, latest_error
from gateway.batches.store import Batch, cancel_batch, find_batch
from gateway.cli.database import AuditLog
from gateway.cli.filters import filter_options
from gateway.cli.keys import managed_keys_of
from gateway.cli.options import config_option
from gateway.cli.output import counted, emit, json_line, money, one_line, print_rows, progress_bar
from gateway.config.schema import Config
from gateway.core.counts import Counts
from gateway.core.errors import ApiError, UserError
from gateway.core.jsonio import Json
from gateway.db.connection import Connection
from gateway.keys.keyring import Keyring
from gateway.routing.policy import Candidate, plan
from gateway.routing.repricing import Repricer
from gateway.server.configuration import load_config

_MAX_REQUESTS = 10_000
_POLL_SECONDS = 0.25
_STUCK_SECONDS = 5
_FIGURES = ("id", "model", "outcome", "error", "ms", "prompt_tokens", "completion_tokens", "cost")


@click.command()
@config_option
@click.option("--model", "target", metavar="NAME", required=True, help="The model to try.")
@click.option(
    "--limit", type=click.IntRange(1, _MAX_REQUESTS), default=50, show_default=True, help="The newest so many."
)
@click.option("--outside", is_flag=True, help="Also use upstreams that are not private. They may charge for it.")
@click.option("-y", "--yes", is_flag=True, help="With --outside, do not ask first.")
@click.option(
    "--format", type=click.Choice(("table", "jsonl")), default="table", help="jsonl has a line for each pair."
)
@partial(filter_options, model_flag="--from")
def replay(config_path: Path, target: str, limit: int, outside: bool, yes: bool, format: str, **wanted: Any) -> None:
    """Send logged requests to another model, and compare its answers with theirs."""
    config, _ = load_config(config_path)
    keyring = Keyring(config)
    keyring.managed = managed_keys_of(config)
    if REPLAY_KEY in (*keyring.managed.by_name, *(key.name for key in config.keys or ())):
        raise UserError(
            f"A key is named '{REPLAY_KEY}', which is the name of replays in the log. Give it another name."
        )
    candidates = _candidates(config, target, outside)
    log = AuditLog(config_path)
    with log.adding_events() as db:
        if not db.living_runs():
            raise UserError("No gateway is using this log. Start `gateway serve`, which sends the requests.")
        chosen = choose(db, Filters(**wanted), limit, target, outside, keyring, config)
        _announce(chosen)
        if outside:
            _note(_likely_cost(chosen.rows, candidates, config))
            if sys.stdin.isatty() and not yes:
                click.confirm("Send them?", abort=True, err=True)
        log.record_reading("replay", ids_of(db, [row["seq"] for row in chosen.rows]))
        author = Author(socket.gethostname(), log.seal_key)
        batch = _wait_for(db, create_replay(db, [row["id"] for row in chosen.rows], target, outside, author))
        pairs = []
        for pair in read_pairs(db, pair_ids(db, batch)):
            if format == "jsonl":
                emit(json_line(_as_json(pair)))
            pairs.append(pair.without_content())
    if format == "table":
        _print_summary(summarise(pairs), wanted["model"] or "original", target)
    if len(pairs) < batch.total:
        _note(
            f"{batch.total - len(pairs):,} were not sent: their content or their key's rules changed, or time ran out."
        )
    _note(f"The pairs are side by side in the dashboard, at /ui/replays/{batch.id}")
    if batch.status != "completed":
        raise UserError(f"The replay was {batch.status}.")


def _candidates(config: Config, model: str, may_go_outside: bool) -> list[Candidate]:
    decided = plan(config, model, is_low=True)
    candidates = decided.candidates_for(model)
    if not candidates:
        raise UserError(one_line(f"{decided.refusal()}."))
    if not (may_go_outside or any(each.upstream.private for each in candidates)):
        raise UserError(f"No private upstream serves '{one_line(model)}'. --outside lets the requests go to others.")
    return candidates


def _announce(chosen: Chosen) -> None:
    for reason, count in chosen.skipped.most_common():
        _note(f"Skipped {count:,}: {reason}.")
    if not chosen.rows:
        raise UserError("No request that matches can be replayed.")
    _note(f"Replaying {counted(len(chosen.rows), 'request')}. Tools that a provider would run are left out.")


def _likely_cost(rows: list[Json], candidates: list[Candidate], config: Config) -> str:
    """At the dearest upstream, for as many tokens as the originals had."""
    cost_of, totals = Repricer(config), []
    for model, upstream, settings in candidates:
        attempt = Billed(model, upstream.name, settings.name, timestamp(), None, [], True)
        calls = (Counts(row["prompt_tokens"] or 0, row["completion_tokens"] or 0) for row in rows)
        costs = [cost_of(attempt._replace(calls=[counts])) for counts in calls]
        if None in costs and not upstream.private:
            return f"The likely cost is not known: the upstream '{upstream.name}' has no price for this model."
        totals.append(sum(filter(None, costs)))
    return f"The likely cost is {money(max(totals))}, for as many tokens as the originals had."


def _wait_for(db: Connection, batch: Batch) -> Batch:
    """Ctrl-C cancels the replay."""
    said, moved_at = None, time.monotonic()
    try:
        with progress_bar(batch.total, show_pos=True) as bar:
            while not batch.ended_at:
                time.sleep(_POLL_SECONDS)
                batch = find_batch(db, batch.id)
                if more := batch.completed + batch.failed - bar.pos:
                    bar.update(more)
                    bar.pos, moved_at = batch.completed + batch.failed, time.monotonic()
                elif time.monotonic() > moved_at + _STUCK_SECONDS:
                    cause = latest_error(db, batch) if db.living_runs() else "No gateway is running"
                    if cause and cause != said:
                        _note(f"\nWaiting. {one_line(said := cause)}.")
    except KeyboardInterrupt:
        with suppress(ApiError):  # it has just ended
            cancel_batch(db, batch.id)
        raise UserError(f"The replay was cancelled. What it had is at /ui/replays/{batch.id}") from None
    return batch


def _as_json(pair: Pair) -> Json:
    def side(of: Side, place: int) -> Json:
        valid_json = pair.verdict.valid_json and pair.verdict.valid_json[place]
        answer = {"text": of.text, "tool_calls": [call._asdict() for call in of.calls], "valid_json": valid_json}
        return {name: of.row[name] for name in _FIGURES} | answer

    verdict = {name: value for name, value in pair.verdict._asdict().items() if name != "valid_json"}
    return {"original": side(pair.original, 0), "replay": side(pair.replay, 1)} | verdict


def _print_summary(summary: Summary, first: str, second: str) -> None:
    sides = summary.original, summary.replay
    rows: list[list[str | None]] = [
        ["requests", *[f"{summary.pairs:,}"] * 2],
        ["errors", *(f"{side.errors:,}" for side in sides)],
        ["median ms", *(None if side.median_ms is None else f"{side.median_ms:,.0f}" for side in sides)],
        ["95th percentile ms", *(None if side.p95_ms is None else f"{side.p95_ms:,.0f}" for side in sides)],
        ["prompt tokens", *(f"{side.prompt_tokens:,}" for side in sides)],
        ["completion tokens", *(f"{side.completion_tokens:,}" for side in sides)],
        ["cost", *(money(side.cost) for side in sides)],
    ]
    if summary.with_json:
        rows.append([f"valid JSON, of {summary.with_json:,}", *(f"{side.valid_json:,}" for side in sides)])
    if summary.with_tools:
        rows.append([f"same tool, of {summary.with_tools:,}", None, f"{summary.same_tools:,}"])
        rows.append([f"same arguments, of {summary.with_tools:,}", None, f"{summary.same_arguments:,}"])
    print_rows("table", ["", first, second], [rows])
    if summary.both_answered < summary.pairs:
        emit(f"\nTime, tokens and cost are of the {counted(summary.both_answered, 'request')} that both answered.\n")


def _note(text: str) -> None:
    click.echo(text, err=True)
