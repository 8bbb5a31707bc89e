"""What the log says of a request whose end is corrected, or never written."""

from contextlib import closing

from gateway.audit.record import AttemptRecord
from gateway.audit.runs import close_dead_runs
from gateway.audit.spend import spend_since
from gateway.core.account import Account
from tests.support.audit_log import Log


def test_a_corrected_end_doubles_neither_the_spend_nor_the_reply(tmp_path):
    attempt = AttemptRecord("gpu", "llama", True, outcome="ok", changes='["seed"]', resumed_at=3, cost=0.5)
    with closing(Log(tmp_path)) as log:
        record = log.add("Hello", cost=0.5, attempts=[attempt])
        record.outcome, record.error = "cancelled", "The client left"
        log.write(record)
        assert [cost for _, _, cost in log.read(spend_since, "")] == [0.5]
    ended = log.query("SELECT outcome, error, response_text FROM requests")
    assert ended == [("cancelled", "The client left", "Fine.")]
    assert log.query("SELECT changes, resumed_at, cost FROM attempts") == [('["seed"]', 3, 0.5)]


def test_a_dead_gateways_attempts_are_charged_once(tmp_path):
    attempts = [
        AttemptRecord("gpu", "llama", True, outcome="truncated", prompt_tokens=10, cost=0.5),
        AttemptRecord("cloud", "gpt", False, prompt_tokens=12, cost=0.25),
    ]
    with closing(Log(tmp_path)) as living:
        with closing(Log(tmp_path)) as dead:
            dead.add("Priced", outcome="running", attempts=attempts)
            dead.add("Free", outcome="running")
        assert [spend[1:] for spend in living.maintain(close_dead_runs).spend] == [(Account("key", "app"), 0.75)]
        assert living.maintain(close_dead_runs).spend == []
        assert [spend.cost for spend in living.read(spend_since, "")] == [0.75]
    charged = living.query("SELECT cost, prompt_tokens, usage_estimated FROM requests ORDER BY id")
    assert charged == [(0.75, 12, 1), (None, None, None)]
