"""Nodes and devices come and go by the REST API."""

import contextlib
import os
import subprocess

from waiting import wait_for


@contextlib.contextmanager
def blank_drive(path):
    with path.open("wb") as file:
        file.truncate(1 << 30)
    attach = ["losetup", "--find", "--show", path]
    drive = subprocess.run(attach, check=True, capture_output=True, text=True).stdout.strip()
    try:
        yield drive
    finally:
        subprocess.run(["losetup", "--detach", drive], check=True)


def drain_and_remove(cluster, api, path):
    assert api.call("DELETE", path)[0] == 409
    assert api.call("PATCH", path, {"draining": True})[1]["draining"]
    wait_for("the drain", lambda: api.call("DELETE", path)[0] == 204)
    assert api.call("GET", path)[0] == 404


def test_a_device_and_a_node_take_over_from_those_that_are_removed(doomed_cluster, doomed_api):
    cluster, api, folder = doomed_cluster, doomed_api, doomed_cluster.folder
    data = os.urandom(20 << 20)
    (folder / "kept").write_bytes(data)
    cluster.run("cp", folder / "kept", "default:/kept")
    old = api.call("GET", "/v1/nodes/1")[1]["devices"][0]["id"]

    invitation = api.call("POST", "/v1/nodes", {"address": "127.0.0.4"})[1]["invitation"]
    (folder / "invitation").write_text(invitation)
    places = ["--dir", folder / "new", "--metadata", folder / "new/metadata"]
    drive = ["--device", folder / "new-device", "--size", "1GiB"]
    cluster.run("join", folder / "invitation", *places, *drive)

    node = [cluster.binary, "node", "--config", folder / "new/node.toml"]
    with blank_drive(folder / "drive") as drive, cluster.running(*node):
        added = [api.call("POST", "/v1/devices", {"path": drive}) for _ in range(2)]
        assert [status for status, _ in added] == [201, 200]
        drain_and_remove(cluster, api, f"/v1/devices/{old}")
        wait_for("node 4", lambda: api.call("GET", "/v1/nodes/4")[1]["up"])
        drain_and_remove(cluster, api, "/v1/nodes/3")

        status = cluster.json("status", "--wait", "1min")
        devices = {node["id"]: [it["path"] for it in node["devices"]] for node in status["nodes"]}
        assert sorted(devices) == [1, 2, 4] and devices[1] == [drive]
        cluster.run("fsck", "default")
        cluster.run("cp", "default:/kept", folder / "back")
        assert (folder / "back").read_bytes() == data
