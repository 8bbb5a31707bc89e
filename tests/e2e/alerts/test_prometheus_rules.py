"""The rules in deploy/, with the real promtool."""

import os
import re
import subprocess
from pathlib import Path

import pytest
import yaml

from testbed.harness import ROOT
from testbed.provision import promtool

RULES = ROOT / "deploy/prometheus-rules.yaml"
CASES = Path(__file__).with_name("rule_cases.yaml")


def test_the_rules_are_valid_and_each_fires_when_it_should():
    if not promtool() and not os.environ.get("CI"):
        pytest.skip("there is no `promtool` on the PATH")
    for arguments in (("check", "rules", RULES), ("test", "rules", CASES)):
        checked = subprocess.run([promtool(), *arguments], capture_output=True, text=True)
        assert checked.returncode == 0, checked.stdout + checked.stderr
    cases = [case for test in yaml.safe_load(CASES.read_text())["tests"] for case in test["alert_rule_test"]]
    fired = {case["alertname"] for case in cases if case.get("exp_alerts")}
    assert fired == set(re.findall(r"alert: (\w+)", RULES.read_text()))


async def test_the_rules_name_metrics_that_the_gateway_has(start_gateway, scripted):
    gateway = await start_gateway((await scripted()).config())
    exposed = re.findall(r"# TYPE (\w+)", (await gateway.get("/metrics")).body.decode())
    assert set(re.findall(r"gateway_\w+", RULES.read_text())) <= set(exposed)
