"""`decide`, held to the table in docs/guides/routing.md."""

import re

import pytest

from gateway.config.schema import Routing
from gateway.core.errors import Fault, Repair, UpstreamError
from gateway.routing.failures import Failure, Step, decide
from gateway.routing.policy import Target
from testbed.harness import ROOT

HERE, ELSEWHERE = Target("chat", "one"), Target("chat", "two")


def failure(fault, target=HERE, is_committed=False, **details):
    return Failure(target, UpstreamError(fault, "failed", **details), is_committed)


def decisions(*failures, retries=1):
    history = []
    for each in failures:
        history.append((each, decide(each, history, Routing(retries=retries))))
    return [decision for _, decision in history]


def steps(*failures, **options):
    return [decision.step for decision in decisions(*failures, **options)]


def test_each_fault_leads_where_the_manual_says():
    manual = (ROOT / "docs/guides/routing.md").read_text()
    rows = [line.split("|") for line in manual.partition("What happens |")[2].partition("\n\n")[0].splitlines()[2:]]
    meanings = {"Retry": Step.RETRY, "The next": Step.NEXT, "Sent again": Step.REPAIR, "Returned": Step.GIVE_UP}
    meanings["A private"] = Step.NEXT_PRIVATE
    seen, step = set(), None
    for _, _, codes, what_happens, _ in rows:
        step = next((step for words, step in meanings.items() if what_happens.strip().startswith(words)), step)
        for fault in map(Fault, re.findall(r"`(\w+)`", codes)):
            assert steps(failure(fault, repair=Repair("new") if fault is Fault.STALE else None)) == [step], fault
            seen.add(fault)
    assert seen == set(Fault)


def test_retries_are_counted_for_each_upstream_and_their_pauses_double():
    made = decisions(*[failure(Fault.RESET)] * 3, failure(Fault.RESET, ELSEWHERE), retries=2)
    assert [(each.step, each.backoff, each.counts_for_health) for each in made] == [
        (Step.RETRY, 0.2, True),
        (Step.RETRY, 0.4, False),
        (Step.NEXT, 0, False),
        (Step.RETRY, 0.2, True),
    ]


def test_each_repair_is_tried_once_and_uses_no_retry():
    first, second = (failure(Fault.BAD_REQUEST, repair=Repair(name)) for name in "ab")
    made = steps(first, second, failure(Fault.RESET), first)
    assert made == [Step.REPAIR, Step.REPAIR, Step.RETRY, Step.NEXT_PRIVATE]


def test_a_long_retry_after_moves_on_and_rests_the_upstream():
    (decision,) = decisions(failure(Fault.RATE_LIMITED, retry_after=900))
    assert (decision.step, decision.rest) == (Step.NEXT, 900)


def test_paid_work_is_not_asked_for_twice():
    assert steps(failure(Fault.RESET, repeatable=False)) == [Step.NEXT]


@pytest.mark.parametrize("fault", Fault)
def test_nothing_follows_once_content_has_left(fault):
    assert steps(failure(fault, is_committed=True, repair=Repair("any"))) == [Step.GIVE_UP]
