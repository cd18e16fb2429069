"""Managed backups."""

import contextlib
import itertools
import json
import os
import subprocess
import threading
import tomllib
import urllib.request

from rig import (
    MIB,
    cluster,
    files_in,
    keys_in,
    noise,
    objects_in,
    picture,
    refusal,
    run,
    wait_for,
    write,
)


def backups(url):
    return json.loads(run("backup", "list", url, "--json"))


def make_tree(top):
    write(top, {f"many/{number}": noise(number, 3000) for number in range(300)})
    write(
        top,
        {"large": noise(1, 70 * MIB), "empty": b"", "a b/é": b"x", os.fsdecode(b"no\xffutf"): b"y"},
    )
    script = """ln large again; ln -s ../large many/link; mkfifo pipe; mknod null c 1 3
        truncate -s 1T holes; echo middle >> holes; truncate -s 2T holes
        truncate -s 100K small-holes; echo end >> small-holes
        setfacl -m u:7:rw large; setfacl -m d:u:7:rwx many; chown -h 7:8 . many/link empty
        chmod 4755 empty; chmod 1777 .; touch -d 1960-01-01 many/1"""
    subprocess.run(["sh", "-ec", script], cwd=top, check=True, timeout=60)
    for path, name in [("", "user.top"), ("empty", "trusted.a"), ("large", "user.b")]:
        os.setxattr(top / path, name, b"\0\xff")


def generation(number):
    return noise(number, 100_000)


@contextlib.contextmanager
def writer(top):
    """Replaces 20 files in turn, each whole, with ever higher generations."""
    top.mkdir()
    stop = threading.Event()

    def work():
        for number in itertools.takewhile(lambda _: not stop.is_set(), itertools.count()):
            (top / "new").write_bytes(b"%8d" % number + generation(number))
            (top / "new").rename(top / str(number % 20))

    thread = threading.Thread(target=work)
    thread.start()
    try:
        wait_for("a whole round", (top / "19").exists)
        yield
        assert thread.is_alive()
    finally:
        stop.set()
        thread.join()


def test_a_backup_under_a_writer_restores_on_a_fresh_cluster(s3, bucket, tmp_path):
    url = f"s3://{bucket}/backups"
    with cluster(tmp_path / "old") as mount:
        make_tree(mount)
        with writer(mount / "moving"):
            run("snapshot", "create", "default", "before")
            run("backup", "on", "default", url, "--rate", "40MiB")
            [first] = wait_for("the first backup", lambda: backups(url))
        still = picture(mount / ".snapshots/before")
        run("backup", "now", "default")
        last = picture(mount)
    assert " is whole: " in run("backup", "verify", url, "--id", first["id"])

    with cluster(tmp_path / "new") as mount:
        run("backup", "restore", url, "default:/")
        assert picture(mount) == last
        run("backup", "restore", url, "default:/first", "--id", first["id"])
        restored = picture(mount / "first")
        for found in [still, restored]:
            for name in [it for it in found if it.parts[:1] == ("moving",)]:
                del found[name]
        assert restored == still
        # At any one moment the writer's files are 20 generations in a row.
        moving = [(mount / f"first/moving/{name}").read_bytes() for name in range(20)]
        assert all(it[8:] == generation(int(it[:8])) for it in moving)
        numbers = sorted(int(it[:8]) for it in moving)
        assert numbers == list(range(numbers[0], numbers[0] + 20))

        run("backup", "on", "default", url)
        assert "another filesystem" in refusal("backup", "now", "default")[0]


def test_backups_are_incremental_and_old_ones_go_with_what_only_they_need(
    s3, bucket, mount, tmp_path
):
    url = f"s3://{bucket}"
    s3.put_object(Bucket=bucket, Key="blobs/notes", Body=b"not ours")
    assert "backups are off" in refusal("backup", "now", "default")[0]
    write(mount, {"stays": noise(1, 20 * MIB), "goes": noise(2, 60 * MIB)})
    run("backup", "on", "default", url, "--keep", 2)
    wait_for("the first backup", lambda: backups(url))
    with open(mount / "stays", "r+b") as file:
        file.write(b"changed")
    (mount / "goes").rename(mount / "moved")
    assert "uploaded 4.0 MiB" in run("backup", "now", "default")
    (mount / "moved").unlink()
    for _ in range(3):
        run("backup", "now", "default")
    stored = objects_in(s3, bucket)
    assert len(backups(url)) == 2 and stored["blobs/notes"] == b"not ours"
    assert 20 * MIB < sum(map(len, stored.values())) < 41 * MIB
    run("backup", "restore", url, tmp_path / "local")
    assert files_in(tmp_path / "local") == files_in(mount)

    newest = backups(url)[-1]["id"]
    run("backup", "on", "default", url, "--every", "2s", "--keep", 3)
    wait_for("the schedule", lambda: all(it["id"] > newest for it in backups(url)))
    run("backup", "off", "default")
    assert run("policy", "list", "default", "--json") == "[]\n"


def test_backups_are_set_started_listed_and_deleted_by_rest(bucket, mount):
    url, base = f"s3://{bucket}", json.loads(run("status", "--json"))["api_url"]
    secret = tomllib.loads((mount.parent / "client.toml").read_text())["token"]

    def call(method, path, body=None):
        headers = {"Authorization": f"Bearer {secret}", "Content-Type": "application/json"}
        request = urllib.request.Request(
            f"{base}/v1/filesystems/default/{path}",
            body and json.dumps(body).encode(),
            headers,
            method=method,
        )
        with urllib.request.urlopen(request, timeout=60) as answer:
            return json.loads(answer.read() or "null")

    def ids():
        return [backup["id"] for backup in call("GET", "backups")["items"]]

    write(mount, {"first": b"1"})
    call("PUT", "backup", {"place": {"url": url}, "every_seconds": 86400, "keep": 5})
    [first] = wait_for("the first backup", ids)
    write(mount, {"second": b"2"})
    call("POST", "backups")
    [second] = wait_for("the second backup", lambda: ids()[1:])
    assert "newest" in refusal("backup", "delete", url, "--id", second)[0]
    call("DELETE", f"backups/{first}")
    assert ids() == [second] == [backup["id"] for backup in backups(url)]
    assert " is whole: 2 " in run("backup", "verify", url)
    call("DELETE", "policies/backup")
    assert call("GET", "policies")["items"] == []


def test_damage_is_named_and_never_restored_and_a_lost_blob_is_made_good(
    s3, bucket, mount, tmp_path
):
    url, files = f"s3://{bucket}", {"one": noise(1, 1000), "two": noise(2, 1000)}
    write(mount, files)
    assert "no backup" in refusal("backup", "verify", url)[0]
    run("backup", "on", "default", url)
    run("backup", "now", "default")
    [(key, blob)] = objects_in(s3, bucket, "blobs/").items()
    s3.put_object(Bucket=bucket, Key=f"blobs/{key}", Body=blob.replace(files["two"], bytes(1000)))
    for command in [["verify", url], ["restore", url, tmp_path / "back"]]:
        line, _ = refusal("backup", *command)
        assert " two: " in line and "is damaged" in line
    assert files_in(tmp_path / "back") == {"one": files["one"]}

    s3.delete_object(Bucket=bucket, Key=f"blobs/{key}")
    assert "is missing" in refusal("backup", "verify", url)[0]
    run("backup", "now", "default")
    assert " is whole: 2 " in run("backup", "verify", url)


def test_a_damaged_index_costs_no_sound_backup(s3, bucket, mount):
    url = f"s3://{bucket}"
    run("backup", "on", "default", url, "--keep", 3)
    wait_for("the first backup", lambda: backups(url))
    run("backup", "now", "default")
    first, second = keys_in(s3, bucket, "index/")
    s3.put_object(Bucket=bucket, Key=second, Body=b"junk")
    for count in [3, 4]:
        assert "is damaged" in run("backup", "now", "default")
        kept = keys_in(s3, bucket, "index/")
        assert first in kept and len(kept) == count


def test_a_prefix_is_claimed_before_its_first_backup_ends(s3, bucket, mount):
    write(mount, {"slow": noise(1, 30 * MIB)})
    run("backup", "on", "default", f"s3://{bucket}", "--rate", "100kB")
    wait_for("the claim", lambda: keys_in(s3, bucket))
    run("fs", "create", "other", "--protection", "1x")
    run("backup", "on", "other", f"s3://{bucket}")
    assert "another filesystem" in refusal("backup", "now", "other")[0]
