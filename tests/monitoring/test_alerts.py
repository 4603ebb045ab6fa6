import json
import re

import yaml

from tests.harness.tools import ROOT

FILE = ROOT / "charts/lockstep/files/alerts.yaml"
RULES = {rule["alert"]: rule for rule in yaml.safe_load(FILE.read_text())["groups"][0]["rules"]}
RUNNING = 'job_state{state="Running"}', "1x60"

# Series at one sample a minute: those that fire the alert within the hour, and those that must not.
CASES = [
    (
        "LockstepJobStalled",
        [RUNNING, ("job_step", "1+1x20 21x40")],
        [RUNNING, ("job_step", "1+1x60")],
    ),
    (
        "LockstepJobStalled",
        [RUNNING, ("job_step", "7x60")],
        [('job_state{state="Succeeded"}', "1x60"), ("job_step", "7x60")],
    ),
    (
        "LockstepLossNotFinite",
        [("train_loss", "1x50" + " NaN" * 10)],
        [("train_loss", "1x58 NaN 1")],
    ),
    ("LockstepLossNotFinite", [("train_loss", "1x50" + " -Inf" * 10)], [("train_loss", "-3x60")]),
    (
        "LockstepJobFailingRepeatedly",
        [("job_failures_total", "0x50 1 2 3x8")],
        [("job_failures_total", "9x50 10 11x9")],
    ),
    (
        "LockstepJobPending",
        [
            ('job_state{state="Pending",reason="A"}', "1x45 stale"),
            ('job_state{state="Pending",reason="B"}', "_x45 1x20"),
        ],
        [('job_state{state="Pending"}', "_x40 1x20")],
    ),
    (
        "LockstepFaultyNode",
        [('node_faults{faulty_node="a",reason="Straggler"}', "_x30 1x30")],
        [('node_faults{faulty_node="a",reason="Straggler"}', "_x55 1x5")],
    ),
    (
        "LockstepStraggler",
        [('straggler{rank="3"}', "0x30 1x30")],
        [('straggler{rank="3"}', "0x55 1x5")],
    ),
    (
        "LockstepCheckpointOld",
        [("checkpoint_age_seconds", "3000+60x60")],
        [("checkpoint_age_seconds", "0+30x60")],
    ),
    ("LockstepCheckpointOld", [("storage_error", "1x60")], [("storage_error", "0x55 1x5")]),
    (
        "LockstepStepsLost",
        [("job_steps_lost_total", "0x50 4x10")],
        [("job_steps_lost_total", "0x10 4x50")],
    ),
    (
        "LockstepReplicaMismatch",
        [("replica_mismatches_total", "1x50 2x10")],
        [
            ('replica_mismatches_total{pod="old"}', "0x10 1x40 stale"),
            ('replica_mismatches_total{pod="new"}', "_x50 0 1x10"),
        ],
    ),
    (
        "LockstepReplicaMismatch",
        [("replica_mismatches_total", "_x50 0 1x10")],
        [("replica_mismatches_total", "_x50 0x10")],
    ),
    (
        "LockstepStateOnOneNode",
        [("survives_node_loss", "1x30 0x30")],
        [("survives_node_loss", "0x60")],
    ),
    ("LockstepNoWarmSpare", [("spares", "1x20 0x40")], [("spares", "1x50 0x10")]),
    ("LockstepOperatorDown", [("operator_leader", "1x40 0x20")], [("operator_leader", "1x57 0x3")]),
    ("LockstepOperatorDown", [], [("operator_leader", "1x60")]),
]


def scenario(alert, series, *, fires):
    def named(name):
        metric, _, labels = name.rstrip("}").partition("{")
        return f'lockstep_{metric}{{namespace="a",training_job="b",{labels}}}'

    expected = {"labels": "{}", "value": int(fires)}
    firing = f'count(ALERTS{{alertname="{alert}",alertstate="firing"}}) or vector(0)'
    return {
        "interval": "1m",
        "input_series": [{"series": named(name), "values": values} for name, values in series],
        "promql_expr_test": [{"expr": firing, "eval_time": "60m", "exp_samples": [expected]}],
    }


def test_each_alert_fires_for_its_trouble_only(promtool, tmp_path):
    assert {case[0] for case in CASES} == set(RULES)
    promtool("check", "rules", FILE)
    tests = [scenario(alert, bad, fires=True) for alert, bad, _ in CASES]
    tests += [scenario(alert, good, fires=False) for alert, _, good in CASES]
    (tmp_path / "test.yaml").write_text(json.dumps({"rule_files": [str(FILE)], "tests": tests}))
    promtool("test", "rules", tmp_path / "test.yaml")


def test_each_alert_has_a_runbook_entry_and_can_be_disabled():
    entries = re.findall(r"^## (\w+)$", (ROOT / "docs/runbook.md").read_text(), re.MULTILINE)
    schema = json.loads((ROOT / "charts/lockstep/values.schema.json").read_text())
    alerts = schema["properties"]["monitoring"]["properties"]["alerts"]["properties"]
    assert list(RULES) == entries == alerts["disabled"]["items"]["enum"]
    assert all(
        r["for"] and r["labels"]["severity"] and r["annotations"]["summary"] for r in RULES.values()
    )
