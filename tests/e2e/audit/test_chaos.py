"""The short form of testbed/chaos/single.py."""

from testbed.chaos import single as chaos

FEATURES_USED = (
    "lines answered",
    "cache hits",
    "tool calls",
    "answers to tokens",
    "answers to managed keys",
    "answers of the split",
    "calls to the Responses upstream",
    "exports of traces",
)


async def test_nothing_is_lost_leaked_or_passed_off_as_whole(tmp_path):
    figures, findings = await chaos.run(tmp_path, requests=600, kills=2, seconds=45, seed=1, awaits_alerts=False)

    assert {name: cases for name, cases in findings.items() if cases} == {}
    # A run in which nothing went wrong, or nothing went right, would prove nothing.
    assert {"ok", "rejected", "failed", "truncated", "cancelled", "interrupted"} <= figures.keys()
    assert figures["whole answers"] > 50
    assert figures["forwarded"] > figures["sent"] / 2
    assert [name for name in FEATURES_USED if not figures[name]] == []


async def test_nor_through_any_accident(tmp_path):
    accidents = len(chaos.ACCIDENTS)
    figures, findings = await chaos.run(
        tmp_path, requests=600, kills=0, seconds=2, seed=1, accidents=accidents, awaits_alerts=False
    )

    assert {name: cases for name, cases in findings.items() if cases} == {}
    assert figures["whole answers"] > 20
