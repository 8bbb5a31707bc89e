"""What the log says of a request whose end is corrected, or never written."""

from contextlib import closing

from gateway.audit.record import AttemptRecord
from tests.support.audit_log import Log


def test_a_corrected_end_doubles_neither_the_spend_nor_the_reply(tmp_path):
    attempt = AttemptRecord("gpu", "llama", True, outcome="ok", changes='["seed"]', resumed_at=3, cost=0.5)
    with closing(Log(tmp_path)) as log:
        record = log.add("Hello", cost=0.5, attempts=[attempt])
        record.outcome, record.error = "cancelled", "The client left"
        log.write(record)
        assert [cost for _, _, cost in log.store.spend_since("")] == [0.5]
    ended = log.query("SELECT outcome, error, response_text FROM requests")
    assert ended == [("cancelled", "The client left", "Fine.")]
    assert log.query("SELECT changes, resumed_at, cost FROM attempts") == [('["seed"]', 3, 0.5)]
