"""The dashboards and the alert rules."""

import json
import re

import yaml

from deploy.grafana import generate
from tests.support.mesh import ROOT
from tests.support.programs import need, output_of

RULES = ROOT / "deploy" / "prometheus"


def test_the_dashboards_are_current():
    """If not: python -m deploy.grafana.generate"""
    assert {path.name: path.read_text() for path in generate.FOLDER.iterdir()} == generate.files()


def test_every_query_of_the_dashboards_parses(tmp_path):
    panels = [panel for text in generate.files().values() for panel in json.loads(text)["panels"]]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    rules = [
        {"record": f"q{number}", "expr": query.replace("$__rate_interval", "1m")}
        for number, query in enumerate(queries)
    ]
    path = tmp_path / "queries.yml"
    path.write_text(json.dumps({"groups": [{"name": "queries", "rules": rules}]}))
    assert f"{len(rules)} rules found" in output_of(need("promtool"), "check", "rules", path)


def test_the_alerts_pass_their_unit_tests():
    assert "SUCCESS" in output_of(need("promtool"), "test", "rules", RULES / "alerts_test.yml")


def test_every_alert_is_seen_to_fire_and_is_explained():
    alerts = set(re.findall(r"- alert: (\w+)", (RULES / "alerts.yml").read_text()))
    tests = yaml.safe_load((RULES / "alerts_test.yml").read_text())["tests"]
    cases = [case for test in tests for case in test["alert_rule_test"]]
    assert {case["alertname"] for case in cases if "exp_alerts" in case} == alerts
    manual = (ROOT / "docs" / "monitoring.md").read_text()
    assert set(re.findall(r"`(Radixmesh[A-Z]\w+)`", manual)) == alerts
