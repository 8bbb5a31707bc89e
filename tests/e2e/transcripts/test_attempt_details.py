"""How `show`, the dashboard and the metrics present a resumed stream, and each attempt's changes and cost."""

import html
import re
from contextlib import closing

from gateway.audit.record import AttemptRecord
from gateway.server.prometheus import Traffic
from tests.support.audit_log import Log, record


def resumed():
    attempts = [
        AttemptRecord("gpu", "llama", True, outcome="truncated", cost=0.25, changes='["seed","<b>\\u001b"]'),
        AttemptRecord("spare", "llama", True, outcome="failed", resumed_at=9),
        AttemptRecord("cloud", "llama", False, outcome="ok", cost=0.5, resumed_at=9),
    ]
    return record("Go on", reply="Once upon a time", attempts=attempts, upstream="cloud", cost=0.75, stream=True)


def test_show(tmp_path):
    with closing(Log(tmp_path)) as log:
        log.write(resumed())
        shown = log.run("show", "last").stdout
    assert "│ Once upon\n│ [resumed by cloud]\n│  a time\n" in shown
    assert "1: changed seed, <b>\\x1b\n" in shown and "3: resumed the stream after 9 characters\n" in shown
    assert re.search(r"gpu .* truncated .*0\.25", shown) and re.search(r"cloud .* ok .*0\.5", shown)


async def test_the_request_page(start_gateway, scripted):
    gateway = await start_gateway((await scripted()).config())
    await gateway.open_dashboard()
    with closing(Log(gateway.folder)) as log:
        log.write(request := resumed())
    page = (await gateway.get(f"/ui/requests/{request.id}")).body.decode()
    text = " ".join(html.unescape(re.sub("<[^>]+>", " ", page)).split())
    assert "Once upon Resumed here by cloud a time" in text and "Resumed the stream after 9 characters" in text
    assert "Changed: seed, <b>" in text and "cost 0.25" in text and "cost 0.5" in text


def test_the_metrics():
    traffic = Traffic()
    traffic.add([resumed()], "chat")
    traffic.count(traffic.take_sums())
    value = traffic.registry.get_sample_value
    route = {"key": "app", "model": "chat"}
    assert [value("gateway_cost_total", route | {"upstream": name}) for name in ("gpu", "cloud")] == [0.25, 0.5]
    ends = (("gpu", "truncated"), ("spare", "failed"), ("cloud", "ok"))
    counts = [value("gateway_resumed_streams_total", {"upstream": name, "outcome": end}) for name, end in ends]
    assert counts == [None, 1, 1]
