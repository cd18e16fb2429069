"""The REST API, as a script uses it and as a fuzzer does."""

import http.client
import os
import subprocess
import time
from pathlib import Path

import pytest

HERE = Path(__file__).parent


@pytest.fixture
def closed_s3(monkeypatch):
    """Whatever place a request names by default, the nodes find a closed port on the loopback."""
    for name in ["AWS_ENDPOINT_URL", "AWS_EC2_METADATA_SERVICE_ENDPOINT"]:
        monkeypatch.setenv(name, "http://127.0.0.1:9")


def test_schemathesis_finds_no_fault(closed_s3, doomed_api, tmp_path):
    command = ["schemathesis", "--config-file", HERE / "schemathesis.toml", "run", "--checks=all"]
    command += [f"{doomed_api.urls[0]}/v1/openapi.json", "--seed", os.environ.get("SEED", "1")]
    command += ["--max-examples", os.environ.get("EXAMPLES", "10"), "--no-color"]
    command += ["--header", f"Authorization: Bearer {doomed_api.secret}"]
    environment = os.environ | {"SCHEMATHESIS_HOOKS": "fuzz_hooks", "PYTHONPATH": str(HERE)}
    subprocess.run(command, cwd=tmp_path, env=environment, check=True, timeout=840)
    assert all(node["up"] for node in doomed_api.call("GET", "/v1/nodes")[1]["items"])


@pytest.mark.parametrize(
    ("path", "new", "other"),
    [
        ("/v1/filesystems", {"quota_bytes": 1 << 30}, {"protection": "2x"}),
        ("/v1/tokens", {"filesystem": "default"}, {"read_only": True}),
        (
            "/v1/volumes",
            {"size_bytes": 1 << 20, "access": {"allows_any_host": True}},
            {"size_bytes": 1 << 21},
        ),
        ("/v1/filesystems/default/snapshots", {}, None),
    ],
)
def test_a_create_can_be_repeated_and_a_delete_is_final(api, path, new, other):
    new = new | {"name": "twice"}
    assert [api.call("POST", path, new)[0] for _ in range(2)] == [201, 200]
    if other:
        assert api.call("POST", path, new | other)[1]["code"] == "conflict"
    assert [it["name"] for it in api.call("GET", path)[1]["items"]].count("twice") == 1
    calls = ["GET", "DELETE", "GET", "DELETE"]
    assert [api.call(method, f"{path}/twice")[0] for method in calls] == [200, 204, 404, 404]


def test_pages_give_each_item_once_while_others_come_and_go(api):
    def make(name):
        return api.call("POST", "/v1/tokens", {"name": name, "filesystem": "default"})

    names = [f"page{number}" for number in range(7)]
    assert all(make(name)[1]["secret"] for name in names)
    seen, after = [], "page"
    while after:
        page = api.call("GET", f"/v1/tokens?limit=2&after={after}")[1]
        assert len(page["items"]) <= 2 and not any(it.get("secret") for it in page["items"])
        seen, after = seen + [it["name"] for it in page["items"]], page["next"]
        make(f"early{len(seen)}")
        api.call("DELETE", f"/v1/tokens/{seen[-1]}")
    assert [name for name in seen if name.startswith("page")] == names


def test_a_monitor_sees_and_changes_nothing_and_changes_are_audited(api):
    new = {"name": "watcher", "administrator": True, "read_only": True}
    secret = api.call("POST", "/v1/tokens", new)[1]["secret"]
    assert api.call("GET", "/v1/status", secret=secret)[1]["healthy"]
    changes = [
        ("POST", "/v1/tokens", {"name": "mine", "administrator": True}),
        ("PATCH", "/v1/filesystems/default", {"quota_bytes": 1}),
        ("DELETE", "/v1/filesystems/default", None),
        ("POST", "/v1/filesystems/default/snapshots", {"name": "mine"}),
        ("PATCH", "/v1/nodes/2", {"maintenance_seconds": 5}),
        ("POST", "/v1/nodes", {"address": "127.0.0.4"}),
        ("POST", "/v1/devices", {"path": "nowhere"}),
    ]
    assert [api.call(*change, secret=secret)[0] for change in changes] == [403] * len(changes)
    newest = api.call("GET", "/v1/audit?limit=1", secret=secret)[1]["items"][0]
    assert (newest["token"], newest["address"]) == ("first", "127.0.0.1")
    assert "watcher" in newest["action"]


def test_what_is_past_a_limit_gets_a_4xx_that_says_so(api):
    refusals = [
        ("POST", "/v1/filesystems", {"name": "n" * 300}, 400, "name"),
        ("POST", "/v1/filesystems", {"name": "n", "quota": 1}, 400, "quota_bytes"),
        ("POST", "/v1/filesystems", b"{" + b" " * 70_000, 413, "64 KiB"),
        ("GET", "/v1/tokens?limit=1001", None, 400, "1000"),
    ]
    for method, path, body, status, word in refusals:
        found, problem = api.call(method, path, body)
        assert found == status and word in problem["message"], problem

    connection = http.client.HTTPConnection(
        api.urls[2].removeprefix("http://"), timeout=30, source_address=("127.0.0.77", 0)
    )
    began, served = time.monotonic(), 0
    for _ in range(2000):
        connection.request("GET", "/healthz")
        with connection.getresponse() as answer:
            answer.read()
            assert answer.status in (200, 429)
            served += answer.status == 200
    connection.close()
    assert 200 <= served <= 201 + 100 * (time.monotonic() - began)
