"""`deploy/monitoring` under a real Prometheus.

The cluster is these tests' own, on the scrape config's addresses and with TLS. The last ruins it.
"""

import contextlib
import json
import os
import re
import shutil
import socket
import ssl
import subprocess
import sys
import time
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path

import pytest
import yaml
from prometheus_client.openmetrics.parser import text_string_to_metric_families
from waiting import wait_for

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy/monitoring"
GROUPS = yaml.safe_load((DEPLOY / "alerts.yml").read_text())["groups"]
RULES = [rule for group in GROUPS for rule in group["rules"]]
NODES, CLIENT, PROMETHEUS = ["10.0.0.1", "10.0.0.2", "10.0.0.3"], "10.0.1.1", "127.0.0.1:9090"
MIB = 1 << 20

# Each rank waits twice as long as it works. NVML is a test double.
LOADER = """
import runpy, sys, time
from unittest.mock import Mock
sys.modules["pynvml"] = nvml = Mock(NVMLError=OSError)
nvml.nvmlDeviceGetCount.return_value, nvml.nvmlDeviceGetUUID.return_value = 1, "GPU-0"
nvml.nvmlDeviceGetUtilizationRates.return_value.gpu = 40
for _ in runpy.run_path(sys.argv[1])["Watched"](iter(lambda: time.sleep(0.2), 0), port=9400):
    time.sleep(0.1)
"""


def listens(address, port):
    with socket.socket() as probe:
        return probe.connect_ex((address, port)) == 0


class Site:
    def __init__(self, cluster, stack):
        self.cluster, self.stack, self.processes = cluster, stack, {}
        self.folder = cluster.folder / "monitoring"
        self.point = self.folder / 'a "mount"} 1\nwith \\ in it'
        self.config = f"--config={self.folder}/{NODES[0]}/client.toml"
        shutil.copytree(DEPLOY, self.folder)

    def start(self, name, *command, **variables):
        with open(self.folder / f"{name}.log", "w") as log:
            environment = {**os.environ, "SLUICEFS_LOG_FORMAT": "JSON", **variables}
            self.processes[name] = subprocess.Popen(command, stderr=log, env=environment)
        self.stack.enter_context(self.processes[name])
        self.stack.callback(self.processes[name].kill)

    def start_node(self, address):
        home, first = self.folder / address, f"--config={self.folder}/{NODES[0]}/node.toml"
        machine = [f"--dir={home}", f"--metadata={home}/m", f"--device={home}.img", "--size=1GiB"]
        if address == NODES[0]:
            self.cluster.run("init", "--address", address, *machine)
        else:
            self.cluster.run("invite", address, "--output", f"{home}.toml", first)
            self.cluster.run("join", f"{home}.toml", *machine)
        self.start(address, self.cluster.binary, "node", f"--config={home}/node.toml")
        wait_for("a node's port", lambda: listens(address, 7443))
        wait_for("a ready node", lambda: self.get(address, "/readyz")[0] == 200)

    def start_prometheus(self):
        token = ["--administrator", "--read-only", "--secret-only", self.config]
        self.cluster.run("token", "create", *token, f"--output={self.folder}/sluicefs-token")
        shutil.copy(self.folder / NODES[0] / "ca.pem", self.folder / "sluicefs-ca.pem")
        config = self.folder / "prometheus.yml"
        config.write_text(config.read_text().replace("15s", "1s"))
        flags = [f"--config.file={config}", f"--storage.tsdb.path={self.folder}/series"]
        self.start("prometheus", "prometheus", *flags, f"--web.listen-address={PROMETHEUS}")

    def read(self):
        """Once from the nodes, and once through the mount, which may have it in its cache."""
        self.cluster.run("cp", "data:/file", self.folder / "copy", self.config)
        (self.folder / "copy").unlink()
        direct = ["dd", f"if={self.point}/file", "of=/dev/null", "bs=1M", "iflag=direct"]
        subprocess.run(direct, check=True, timeout=60)

    def get(self, node, path, secret=None):
        trust = ssl.create_default_context(cafile=self.folder / NODES[0] / "ca.pem")
        headers = {"Authorization": f"Bearer {secret}"} if secret else {}
        request = urllib.request.Request(f"https://{node}:7443{path}", headers=headers)
        try:
            answer = urllib.request.urlopen(request, timeout=10, context=trust)
        except urllib.error.HTTPError as refusal:
            answer = refusal
        with answer:
            return answer.status, answer.read().decode()

    def secret(self):
        return (self.folder / "sluicefs-token").read_text().strip()

    def ask(self, path, **parameters):
        url = f"http://{PROMETHEUS}/api/v1/{path}?{urllib.parse.urlencode(parameters)}"
        with urllib.request.urlopen(url, timeout=10) as answer:
            return json.load(answer)["data"]

    def series(self, query):
        return self.ask("query", query=query)["result"]

    def expect(self, query, *values):
        """Waits until `query` gives those values, or with none of them, any number."""
        deadline = time.monotonic() + 40
        while True:
            found = [float(it["value"][1]) for it in self.series(f"({query}) < Inf")]
            if found == list(values) if values else found:
                return
            assert time.monotonic() < deadline, f"{query} gives {found}"
            time.sleep(0.1)

    def alerts(self):
        return {alert["labels"]["alertname"] for alert in self.ask("alerts")["alerts"]}


@pytest.fixture(scope="module")
def site(cluster):
    with contextlib.ExitStack() as stack:
        for address in [*NODES, CLIENT]:
            subprocess.run(["ip", "address", "add", address, "dev", "lo"], check=True)
            stack.callback(subprocess.run, ["ip", "address", "del", f"{address}/32", "dev", "lo"])
        site = Site(cluster, stack)
        site.start_node(NODES[0])
        # It takes 5 s to find its targets.
        site.start_prometheus()
        for address in NODES[1:]:
            site.start_node(address)
        for rank in "01":
            monitor = ROOT / "client/python/sluicefs/monitor.py"
            site.start(f"rank{rank}", sys.executable, "-c", LOADER, monitor, LOCAL_RANK=rank)
        cluster.run("fs", "create", "data", "--quota=64MiB", "--max-files=100", site.config)
        site.point.mkdir()
        flags = [f"--metrics={CLIENT}:9420", f"--cache-dir={site.folder}/cache", "--write-back"]
        site.start("mount", cluster.binary, "mount", "data", site.point, *flags, site.config)
        stack.callback(subprocess.run, ["umount", "--lazy", site.point], timeout=30)
        wait_for("a mount", site.point.is_mount)
        (site.point / "file").write_bytes(os.urandom(8 * MIB))
        wait_for("Prometheus", lambda: listens("127.0.0.1", 9090))
        site.expect("sum(up)", 6)
        yield site


def test_each_alert_has_a_case_that_fires_and_one_that_does_not():
    subprocess.run(["promtool", "test", "rules", DEPLOY / "alerts-test.yml"], check=True)
    tests = yaml.safe_load((DEPLOY / "alerts-test.yml").read_text())["tests"]
    cases = [case for test in tests for case in test["alert_rule_test"]]
    alerts = {rule["alert"] for rule in RULES if "alert" in rule}
    assert {case["alertname"] for case in cases if "exp_alerts" in case} == alerts
    assert {case["alertname"] for case in cases if "exp_alerts" not in case} == alerts


def test_the_values_are_those_of_the_work_done(site):
    site.expect("sluicefs_mount_written_bytes_total", 8 * MIB)
    site.expect("sluicefs_mount_drained_bytes_total", 8 * MIB)
    site.expect("sluicefs_mount_undrained_bytes", 0)
    site.expect("sluicefs_filesystem_bytes", *[8 * MIB] * 3)
    site.expect("sluicefs_filesystem_quota_bytes", *[64 * MIB] * 3)
    site.expect("sluicefs_filesystem_spare_failures", 1, 1, 1)
    site.expect(f"round(sluicefs_device_written_bytes_total / {MIB})", 8, 8, 8)
    site.expect("sum(sluicefs_member_up)", 9)
    site.expect("max(sluicefs_gpu_utilization_ratio)", 0.4)

    site.read()
    site.expect("sluicefs_mount_read_bytes_total", 8 * MIB)
    site.expect('sluicefs_mount_read_seconds_bucket{le="+Inf"} >= 8')
    site.expect(f"round(sum(sluicefs_device_read_bytes_total) / {MIB}) >= 8")
    site.expect("sum(sluicefs_device_read_seconds_total) / sum(sluicefs_device_reads_total) > 0")


def test_a_name_stays_text(site):
    [found] = site.series("sluicefs_mount_written_bytes_total")
    assert found["metric"]["path"] == str(site.point)


def test_every_query_names_only_metrics_that_exist_and_every_panel_has_data(site):
    site.read()
    # Another client's file, which the mount must ask about.
    site.cluster.run("cp", DEPLOY / "alerts.yml", "data:/other", site.config)
    assert (site.point / "other").exists()
    panels = json.loads((DEPLOY / "dashboard.json").read_text())["panels"]
    targets = [target for panel in panels for target in panel.get("targets", [])]
    queries = [target["expr"].replace("$__rate_interval", "1m") for target in targets]
    assert queries
    for query in queries:
        site.expect(query)
    for query in queries + [rule["expr"] for rule in RULES]:
        site.series(query)
        for name in re.findall(r"[\w:]*sluicefs_[\w:]+", query):
            site.expect(name)


def test_only_the_starved_loader_raises_an_alert(site):
    # On a busy machine a drive may truly be slow.
    wanted, allowed = {"SluicefsLoaderWaiting"}, {"SluicefsSlowDrive"}
    wait_for("one alert", lambda: site.alerts() - allowed == wanted)
    loaded = [rule for group in site.ask("rules")["groups"] for rule in group["rules"]]
    assert [rule["health"] for rule in loaded] == ["ok"] * len(RULES)


def test_the_metrics_pass_promtool_and_are_all_in_the_docs(site):
    with urllib.request.urlopen(f"http://{CLIENT}:9420/metrics", timeout=10) as answer:
        sheets = [answer.read().decode(), site.get(NODES[0], "/metrics", site.secret())[1]]
    documented = re.findall(r"`(\w+)", (ROOT / "docs/monitoring.md").read_text())
    for sheet in sheets:
        for family in text_string_to_metric_families(sheet):
            name = family.name + ("_total" if family.type == "counter" else "")
            assert name.removeprefix("sluicefs_") in documented
            # promtool reads the older format, whose comments give a counter's whole name.
            sheet = re.sub(rf"(?m)^(# \w+) {family.name} ", rf"\1 {name} ", sheet)
        subprocess.run(["promtool", "check", "metrics"], input=sheet, text=True, check=True)


def test_health_needs_no_token_and_metrics_do(site):
    assert site.get(NODES[0], "/healthz") == site.get(NODES[0], "/readyz") == (200, "ok\n")
    assert site.get(NODES[0], "/metrics")[0] == 401
    with urllib.request.urlopen(f"http://{CLIENT}:9420/healthz", timeout=10) as answer:
        assert answer.read() == b"ok\n"


def test_logs_are_json_and_hold_no_token(site):
    log = (site.folder / f"{NODES[0]}.log").read_text()
    lines = [json.loads(line) for line in log.splitlines()]
    assert lines and all(line.keys() >= {"timestamp", "level", "target"} for line in lines)
    assert site.secret() not in log


def test_lost_nodes_raise_their_alerts(site):
    site.processes[NODES[2]].kill()
    wanted = {"SluicefsNodeDown", "SluicefsDataDegraded"}
    wait_for("alerts of a lost node", lambda: wanted <= site.alerts())
    site.processes[NODES[1]].kill()
    wait_for("no quorum", lambda: "SluicefsNoQuorum" in site.alerts())
    assert [site.get(NODES[0], path)[0] for path in ["/healthz", "/readyz"]] == [200, 503]
