"""Export policies."""

import json
import os
import signal

from relay import error
from rig import MIB, keys_in, noise, objects_in, refusal, run, wait_for, write


def state():
    return json.loads(run("policy", "list", "default", "--json"))[0]


def wait_for_export(path):
    wait_for(path, lambda: state()["summary"] == f"exported {path}")


def under(folder, files):
    return {f"{folder}/{name}": content for name, content in files.items()}


def test_a_finished_checkpoint_goes_once_and_an_unfinished_one_never(s3, bucket, mount, relay):
    files = {"model": noise(1, 17 * MIB), "z/optimizer": b"o"}
    for step in [1, 2, 3]:
        write(mount / f"runs/a/step-{step}", files)
    write(mount, {"runs/a/other/DONE": b""})
    run(
        "policy",
        "export",
        "default",
        "weights",
        "/runs/*/step-*",
        f"s3://{bucket}/out",
        "--marker",
        "DONE",
        *relay.flags,
    )
    relay.fault = lambda method, path: error(403, "AccessDenied") if "optimizer" in path else None
    write(mount, {"runs/a/step-2/DONE": b""})
    assert "optimizer" in wait_for("a fault", lambda: state()["fault"])
    assert set(objects_in(s3, bucket)) == {"out/runs/a/step-2/model"}
    relay.fault = lambda method, path: None
    wait_for_export("/runs/a/step-2")
    assert "/DONE" in relay.puts()[-1] and state()["fault"] is None
    assert objects_in(s3, bucket) == under("out/runs/a/step-2", files | {"DONE": b""})

    # Another node takes over, and knows what has been done.
    relay.requests.clear()
    leader = json.loads(run("status", "--json"))["filesystems"][0]["leader"]
    os.kill(int((mount.parent / f"node{leader}/pid").read_text()), signal.SIGKILL)
    write(mount, {"runs/a/step-3/DONE": b""})
    wait_for_export("/runs/a/step-3")
    assert not any("step-2" in path or "step-1" in path for _, path in relay.requests)
    assert sum("partNumber" in path for path in relay.puts()) == 2
    assert len(objects_in(s3, bucket)) == 6


def test_a_checkpoint_that_is_renamed_into_place_goes_with_its_lock(s3, locking_bucket, mount):
    export = ["policy", "export", "default", "weights"]
    assert "no pattern" in refusal(*export, "/a/**", f"s3://{locking_bucket}", "--renamed")[0]
    write(mount, {"a.pt.tmp": b"whole", "b.pt.tmp": b"half", ".c.pt": b"hidden"})
    run(*export, "*.pt", f"s3://{locking_bucket}", "--renamed", "--retain", "1d")
    (mount / "a.pt.tmp").rename(mount / "a.pt")
    wait_for_export("/a.pt")
    assert objects_in(s3, locking_bucket) == {"a.pt": b"whole"}
    assert s3.head_object(Bucket=locking_bucket, Key="a.pt")["ObjectLockMode"] == "GOVERNANCE"


def test_a_marker_never_stands_beside_a_mixture(s3, bucket, mount, relay):
    write(mount / "latest", {"one": b"1", "two": b"1", "DONE": b""})
    run(
        "policy",
        "export",
        "default",
        "latest",
        "latest",
        f"s3://{bucket}",
        "--marker",
        "DONE",
        *relay.flags,
    )
    wait_for_export("/latest")
    relay.fault = lambda method, path: error(403, "AccessDenied") if "/two" in path else None
    (mount / "latest/DONE").unlink()
    write(mount / "latest", {"one": b"22", "two": b"22", "DONE": b""})
    wait_for("a fault", lambda: state()["fault"])
    assert objects_in(s3, bucket, "latest/") == {"one": b"22", "two": b"1"}
    relay.fault = lambda method, path: None
    wait_for("the fault to pass", lambda: not state()["fault"])
    assert objects_in(s3, bucket, "latest/") == {"one": b"22", "two": b"22", "DONE": b""}


def test_a_checkpoint_that_fails_holds_no_other_up_and_a_late_file_follows(s3, bucket, mount):
    write(mount, {"step-1/DONE": b""})
    (mount / "step-1/link").symlink_to("DONE")
    run("policy", "export", "default", "all", "step-*", f"s3://{bucket}", "--marker", "DONE")
    assert "--skip-links" in wait_for("a fault", lambda: state()["fault"])
    for name in ["step-2/DONE", "step-2/late"]:
        write(mount, {name: b""})
        wait_for(name, lambda name=name: {name, "step-2/DONE"} == set(keys_in(s3, bucket)))
