"""Sync with a bucket that behaves."""

import io
import json
import os

import pytest
from botocore.exceptions import ClientError
from relay import error
from rig import MIB, files_in, noise, objects_in, refusal, run, started, wait_for, write

ODD = {
    name: name.encode() for name in ["a b/c+d", "a b/100%", "%41/é 数据", "q?x=1&y#z", "tab\there"]
}


def test_a_tree_round_trips_exactly_and_then_nothing_moves(s3, bucket, mount, relay):
    files = {f"many/{number}": noise(number, 2000) for number in range(1100)}
    files |= ODD | {"empty": b"", "large": noise(1, 40 * MIB + 1)}
    write(mount / "set", files)
    (mount / "set/bare").mkdir()
    (mount / "set/large").chmod(0o750)
    url = f"s3://{bucket}/in here"

    run("sync", "default:/set", url)
    assert objects_in(s3, bucket, "in here/") == files | {"bare/": b""}
    assert s3.head_object(Bucket=bucket, Key="in here/large")["ETag"].endswith('-3"')
    run("sync", url, "default:/back")
    assert files_in(mount / "back") == files and (mount / "back/bare").is_dir()
    for name in files:
        was, now = (mount / "set" / name).stat(), (mount / "back" / name).stat()
        assert (now.st_mode, now.st_mtime_ns) == (was.st_mode, was.st_mtime_ns)
    layouts = [run("layout", f"default:/back/many/{number}") for number in range(500, 520)]
    # A file that is packed starts part of the way into its stripe.
    assert sum(it.splitlines()[2].split()[4] != "0" for it in layouts) > 10

    for ends in [(mount / "set", url), (url, "default:/back")]:
        relay.requests.clear()
        said = run("sync", *ends, "--delete", *relay.flags)
        assert said.startswith("copied 0 (0 B), updated 0 and deleted 0")
        assert all(
            method == "HEAD" or "list-type" in it or "uploads" in it
            for method, it in relay.requests
        )
        assert run("sync", *ends, "--verify").startswith("the ends are the same")


def test_another_tools_objects_come_in_and_are_not_sent_back(s3, bucket, tmp_path):
    files = ODD | {"parts": noise(2, 20 * MIB)}
    s3.put_object(Bucket=bucket, Key="marked/")
    for key, content in files.items():
        s3.upload_fileobj(io.BytesIO(content), bucket, key)
    run("sync", f"s3://{bucket}", tmp_path / "in")
    assert files_in(tmp_path / "in") == files and (tmp_path / "in/marked").is_dir()
    os.utime(tmp_path / "in/parts", (1, 1))
    assert run("sync", tmp_path / "in", f"s3://{bucket}").startswith("copied 0 ")


def test_filters_dry_runs_shards_and_deletions(s3, bucket, tmp_path):
    files = {f"{folder}/{name}": b"x" for folder in range(8) for name in ["a.pt", "b.tmp"]}
    write(tmp_path / "t", files)
    for key in ["p/old.pt", "p/old.tmp", "px/other.pt"]:
        s3.put_object(Bucket=bucket, Key=key, Body=b"o")
    sync = ["sync", tmp_path / "t", f"s3://{bucket}/p", "--exclude", "*.tmp"]
    assert "would copy 8 (8 B), update 0 and delete 1" in run(*sync, "--delete", "--dry-run")
    counts = [int(run(*sync, "--shard", f"{index}/3").split()[1]) for index in range(3)]
    assert sum(counts) == 8 and max(counts) < 8 and len(objects_in(s3, bucket)) == 11
    run(*sync, "--delete")
    assert set(objects_in(s3, bucket)) == {"p/old.tmp", "px/other.pt"} | {
        f"p/{n}/a.pt" for n in range(8)
    }

    was = (tmp_path / "t/3/a.pt").stat()
    (tmp_path / "t/3/a.pt").write_bytes(b"y")
    os.utime(tmp_path / "t/3/a.pt", ns=(was.st_atime_ns, was.st_mtime_ns))
    assert "differ in 1 " in refusal(*sync, "--verify")[0]
    (tmp_path / "t/link").symlink_to("0")
    assert "--skip-links" in refusal(*sync)[0]
    assert run(*sync, "--skip-links", "--checksum").startswith("copied 1 ")


def test_a_killed_sync_resumes_and_leaves_no_stray_upload(s3, bucket, mount, relay):
    files = {"large": noise(3, 100 * MIB)}
    write(mount / "set", files)
    sync = ["sync", "default:/set", f"s3://{bucket}"]

    def parts():
        uploads = s3.list_multipart_uploads(Bucket=bucket).get("Uploads", [])
        listed = (
            s3.list_parts(Bucket=bucket, Key="large", UploadId=it["UploadId"]) for it in uploads
        )
        return [part for it in listed for part in it.get("Parts", [])]

    with started(*sync, "--rate", "10MiB", "--jobs", 1):
        wait_for("two parts", lambda: len(parts()) >= 2)
    sent = len(parts())
    assert objects_in(s3, bucket) == {}
    run(*sync, *relay.flags)
    assert len(relay.puts()) <= 7 - sent
    assert objects_in(s3, bucket) == files
    assert "Uploads" not in s3.list_multipart_uploads(Bucket=bucket)

    def saved_mib():
        return (
            max([int(it.name.split("-")[-1], 16) for it in mount.glob("back/.slu*")], default=0)
            // MIB
        )

    back = ["sync", f"s3://{bucket}", "default:/back"]
    with started(*back, "--rate", "4MiB"):
        wait_for("a draft to be saved", saved_mib)
    left = 100 - saved_mib()
    assert run(*back).startswith(f"copied 1 ({left}.0 MiB)")
    assert files_in(mount / "back") == files


def test_a_file_that_changed_after_a_kill_does_not_keep_its_old_time(s3, bucket, relay, tmp_path):
    write(tmp_path / "t", {"large": noise(3, 40 * MIB)})
    sync = ["sync", tmp_path / "t", f"s3://{bucket}"]
    relay.fault = lambda method, path: (
        error(403, "AccessDenied") if "partNumber=3" in path else None
    )
    refusal(*sync, "--jobs", 1, *relay.flags)
    with open(tmp_path / "t/large", "r+b") as file:
        file.seek(39 * MIB)
        file.write(b"changed")
    os.utime(tmp_path / "t/large", (7, 7))
    run(*sync)
    assert s3.head_object(Bucket=bucket, Key="large")["Metadata"]["mtime"] == "7.000000000"
    assert objects_in(s3, bucket) == files_in(tmp_path / "t")

    (tmp_path / "t/large").unlink()
    write(tmp_path / "t", {"large/inner": b"x"})
    assert "--delete would replace it" in refusal(*sync)[0]


def test_an_upload_holds_one_moment_of_a_checkpoint_that_moves(s3, bucket, mount, relay):
    first = {f"shard{number}": noise(number, 2 * MIB) for number in range(4)}
    write(mount / "set", first)
    with started(
        "sync", mount / "set", f"s3://{bucket}", "--jobs", 1, "--rate", "3MiB", *relay.flags
    ) as sync:
        wait_for("the first file", relay.puts)
        write(mount / "set", dict.fromkeys(first, b"newer"))
        assert sync.wait(60) == 0
    assert objects_in(s3, bucket) == first


def test_a_locked_version_stays_and_is_fetched_by_its_id(s3, locking_bucket, bucket, tmp_path):
    url, top, record = f"s3://{locking_bucket}/w", tmp_path / "t", tmp_path / "versions"
    first = {"small": b"one", "large": noise(4, 17 * MIB)}
    write(top, first)
    assert "no object lock" in refusal("sync", top, f"s3://{bucket}", "--retain", "1d")[0]
    run("sync", top, url, "--retain", "1d", "--compliance", "--versions", record)
    ids = {it["path"]: it["version_id"] for it in map(json.loads, record.read_text().splitlines())}
    assert ids.keys() == first.keys()
    write(top, dict.fromkeys(first, b"second"))
    run("sync", top, url)
    for path, version in ids.items():
        with pytest.raises(ClientError, match="AccessDenied"):
            s3.delete_object(Bucket=locking_bucket, Key=f"w/{path}", VersionId=version)
    run("sync", url, tmp_path / "all", "--from-versions", record)
    assert files_in(tmp_path / "all") == first
    run("sync", f"{url}/small", tmp_path / "one", "--version-id", ids["small"])
    assert files_in(tmp_path / "one") == {"small": b"one"}
    # What is there already gets its lock without being sent again.
    for term, updated in [("1h", 2), ("1h", 0), ("2d", 2), ("1d", 0)]:
        assert run("sync", top, url, "--retain", term).startswith(
            f"copied 0 (0 B), updated {updated} "
        )
    [line] = refusal(
        "sync", url, tmp_path / "no", "--from-versions", record, AWS_ACCESS_KEY_ID="nobody"
    )
    assert "refuses these credentials" in line


def test_a_profile_gives_the_keys_and_the_endpoint(s3, bucket, tmp_path):
    write(tmp_path / "t", {"a": b"a"})
    keys = (
        f"aws_access_key_id = tester\naws_secret_access_key = {os.environ['AWS_SECRET_ACCESS_KEY']}"
    )
    (tmp_path / "config").write_text(
        f"[profile lab]\n{keys}\nendpoint_url = {s3.meta.endpoint_url}\n"
    )
    with pytest.MonkeyPatch.context() as patch:
        for name in ["AWS_ENDPOINT_URL", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"]:
            patch.delenv(name)
        run(
            "sync",
            tmp_path / "t",
            f"s3://{bucket}",
            "--profile",
            "lab",
            AWS_CONFIG_FILE=f"{tmp_path}/config",
        )
    assert objects_in(s3, bucket) == {"a": b"a"}
