"""The alert rules, evaluated by Prometheus' own promtool."""

import json
import re

import yaml

from flannel.daemon.collectors import Tunnel
from flannel.daemon.metrics import Metrics
from flannel.daemon.peer_probe import PeerProbe
from flannel.model.options import Options
from tests.support.hosts import run
from tests.support.manifest import DEPLOY
from tests.support.tools import ROOT, installed

RULES = DEPLOY / "chart/files/alerts.yaml"
ALERTS = [rule["alert"] for rule in yaml.safe_load(RULES.read_text())["groups"][0]["rules"]]
ANSWERED, BLOCKED, UNREACHABLE = (
    f'flannel_probed_peers result="{each}"' for each in ("answered", "blocked", "unreachable")
)
FAILED_ADDS = 'flannel_cni_call_seconds_count command="ADD",result="error"'
AVAILABLE = 'flannel_addresses_available network="cbr0",family="ipv4"'
IN_USE = 'flannel_addresses_in_use network="cbr0"'
# Each series has a sample a minute, for half an hour.
HEALTHY = {
    "up": "1x30",
    "flannel_build_info": "1x30",
    "flannel_ready": "1x30",
    ANSWERED: "2x30",
    BLOCKED: "0x30",
    UNREACHABLE: "0x30",
    'flannel_peer_faults kind="other-vni"': "0x30",
    'flannel_cni_call_seconds_count command="ADD",result="ok"': "0+5x30",
    FAILED_ADDS: "3x30",
    AVAILABLE: "143x30",
    IN_USE: "110x30",
    "flannel_addresses_leaked": "0x30",
    "flannel_lost_pods": "0x30",
    "flannel_tunnel_refused_senders": "0x30",
}
SILENT = 'flannel_silent_peer peer="n2",family="ipv4",result="{}"'
CASES = [
    (None, {}),
    (None, {ANSWERED: "0x30"}),  # The only node.
    (None, {ANSWERED: "1x30", UNREACHABLE: "1x30", SILENT.format("unreachable"): "1x30"}),
    (None, {"flannel_ready": "1x27 0x2", "flannel_addresses_leaked": "0x27 5x2"}),
    (None, {FAILED_ADDS: "3x21 4x8"}),
    (None, {"up": "0x30", "flannel_build_info": "_x30"}),  # Another program's target.
    ("FlannelDown", {"up": "1x10 0x19", "flannel_build_info": "1x10 stale"}),
    ("FlannelNotReady", {"flannel_ready": "1x10 0x19"}),
    ("FlannelTunnelDown", {ANSWERED: "2x27 0x2", BLOCKED: "0x27 2x2"}),
    ("FlannelTunnelDown", {ANSWERED: "2x27 0x2", UNREACHABLE: "0x27 2x2"}),
    ("FlannelPeerBlocked", {BLOCKED: "1x30", SILENT.format("blocked"): "1x30"}),
    ("FlannelPeerFaulty", {'flannel_peer_faults kind="other-vni"': "1x30"}),
    ("FlannelCallsFailing", {FAILED_ADDS: "0+1x30"}),
    ("FlannelAddressesLow", {AVAILABLE: "20x30", IN_USE: "233x30"}),
    ("FlannelAddressesLeaked", {"flannel_addresses_leaked": "5x30"}),
    ("FlannelLostPods", {"flannel_lost_pods": "1x30"}),
    ("FlannelTunnelSenderRefused", {"flannel_tunnel_refused_senders": "1x30"}),
]


def test_each_fault_raises_its_alert_and_no_other(tmp_path):
    def series(written, values):
        name, _, labels = written.partition(" ")
        return {"series": f'{name}{{job="flannel",instance="n1",{labels}}}', "values": values}

    def case(alert, changes):
        expected = [{"labels": f'{{alertname="{alert}"}}', "value": 1}] if alert else []
        firing = 'count by (alertname) (ALERTS{alertstate="firing"})'
        return {
            "interval": "1m",
            "input_series": [series(*each) for each in (HEALTHY | changes).items()],
            "promql_expr_test": [{"expr": firing, "eval_time": "30m", "exp_samples": expected}],
        }

    assert {alert for alert, _ in CASES} == {None, *ALERTS}
    suite = {"rule_files": [str(RULES)], "tests": [case(*each) for each in CASES]}
    (tmp_path / "suite.yaml").write_text(json.dumps(suite))
    promtool = installed("prometheus") / "usr/bin/promtool"
    run([promtool, "check", "rules", RULES])
    run([promtool, "test", "rules", tmp_path / "suite.yaml"])


def test_the_rules_and_the_manual_name_the_metrics_that_the_daemon_has(tmp_path):
    metrics = Metrics(Options(subnet_file=str(tmp_path / "subnet.env"), ipam_dir=str(tmp_path)))
    metrics.registry.register(Tunnel(PeerProbe([], print), []))
    names = {each.name for each in metrics.registry.collect() if each.name.startswith("flannel_")}
    names.add("flannel_tunnel_refused_senders")  # It takes a VTEP, so tests/linux reads it.
    page = (ROOT / "docs/monitoring.md").read_text()

    def named(text):
        return {re.sub("_(count|total|bucket)$", "", n) for n in re.findall(r"flannel_\w+", text)}

    assert named(RULES.read_text()) <= names
    assert named(page) == names
    assert set(re.findall(r"\| `(Flannel\w+)` \|", page)) == set(ALERTS)
