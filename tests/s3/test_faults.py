"""Sync with a bucket that does not behave, or that is named wrongly."""

import collections

from relay import DROP, error
from rig import MIB, SECRET, files_in, noise, objects_in, refusal, run, write


def flip(body):
    return body[:-1] + bytes([body[-1] ^ 1])


def test_keys_that_cannot_be_paths_are_reported_and_skipped(s3, bucket, relay, tmp_path):
    # The server would tidy these up, so they get into its listing on the way.
    bad = ["../out", "a/../../out", "a//b", "/abs", "./dot", "n" * 256, "both", "nul%00"]
    for key in ["p/good", "p/both/inner"]:
        s3.put_object(Bucket=bucket, Key=key, Body=b"x")
    extra = "".join(
        f"<Contents><Key>p/{key}</Key><Size>1</Size></Contents>" for key in bad
    ).encode()
    relay.spoil_answer = lambda method, path, body: body.replace(
        b"<Contents>", extra + b"<Contents>", 1
    )
    write(tmp_path / "t/in", {"mine": b"m"})
    said = refusal("sync", f"s3://{bucket}/p", tmp_path / "t/in", "--delete", *relay.flags)
    assert sum("can't use the key" in line for line in said) == len(bad), said
    assert files_in(tmp_path) == {"t/in/good": b"x", "t/in/both/inner": b"x", "t/in/mine": b"m"}


def test_throttling_errors_and_dropped_connections_are_retried(s3, bucket, relay, tmp_path):
    files = {"small": b"small", "large": noise(1, 33 * MIB)}
    write(tmp_path / "t", files)
    faults = [error(503, "SlowDown"), DROP, error(500, "InternalError"), None]
    tries = collections.Counter()

    def fault(method, path):
        tries[method, path] += 1
        return faults[min(tries[method, path], len(faults)) - 1]

    relay.fault = fault
    run("sync", tmp_path / "t", f"s3://{bucket}", *relay.flags)
    assert objects_in(s3, bucket) == files
    assert "Uploads" not in s3.list_multipart_uploads(Bucket=bucket)
    tries.clear()
    run("sync", f"s3://{bucket}", tmp_path / "back", *relay.flags)
    assert files_in(tmp_path / "back") == files


def test_bytes_that_change_on_the_way_are_never_kept(s3, bucket, relay, tmp_path):
    files, spoilt = {"small": b"small", "large": noise(1, 33 * MIB)}, set()
    write(tmp_path / "t", files)

    def spoil_once(method, path, body):
        is_first = method == "PUT" and path not in spoilt
        spoilt.add(path)
        return flip(body) if is_first else body

    relay.spoil_request = spoil_once
    run("sync", tmp_path / "t", f"s3://{bucket}", *relay.flags)
    assert objects_in(s3, bucket) == files and len(relay.puts()) == 8
    relay.spoil_answer = lambda method, path, body: flip(body) if "GetObject" in path else body
    said = refusal("sync", f"s3://{bucket}", tmp_path / "back", *relay.flags)
    assert sum("don't match its ETag" in line for line in said) == 2
    assert files_in(tmp_path / "back") == {}


def test_a_listing_that_fails_part_of_the_way_deletes_nothing(s3, bucket, relay, tmp_path):
    files = {str(number): b"x" for number in range(1001)}
    write(tmp_path / "t", files)
    run("sync", tmp_path / "t", f"s3://{bucket}")
    relay.fault = lambda method, path: (
        error(403, "AccessDenied") if "continuation" in path else None
    )
    [line] = refusal("sync", f"s3://{bucket}", tmp_path / "t", "--delete", *relay.flags)
    assert "denies access" in line
    [line] = refusal("sync", f"s3://{bucket}/misspelt", tmp_path / "t", "--delete")
    assert "no key has that prefix" in line
    assert files_in(tmp_path / "t") == files


def test_each_mistake_gets_one_line(s3, bucket, relay, tmp_path, monkeypatch):
    write(tmp_path / "t", {"a": b"a"})
    relay.fault = lambda method, path: error(
        301, "PermanentRedirect", **{"x-amz-bucket-region": "eu-west-3"}
    )
    url = f"s3://{bucket}"
    for arguments, variables, words in [
        ([url], {"AWS_SECRET_ACCESS_KEY": SECRET + "x"}, "refuses these credentials"),
        ([url], {"AWS_ACCESS_KEY_ID": "nobody"}, "refuses these credentials"),
        (["s3://absent"], {}, "no such bucket"),
        ([url, *relay.flags], {}, "--region eu-west-3"),
        ([url, "--endpoint-url", "http://127.0.0.1:1"], {}, "can't reach"),
        ([url, "--endpoint-url", f"http://me:{SECRET}@127.0.0.1:1"], {}, "no credentials"),
        ([f"s3://me:{SECRET}@{bucket}"], {}, "bucket's name"),
        ([url, "--profile", "absent"], {}, "credentials"),
        ([url], {"AWS_CA_BUNDLE": f"{tmp_path}/t/a"}, "AWS_CA_BUNDLE"),
    ]:
        [line] = refusal("sync", tmp_path / "t", *arguments, **variables)
        assert words in line

    # The relay now plays the instance metadata service.
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", relay.flags[1])
    relay.requests.clear()
    [line] = refusal("sync", tmp_path / "t", url)
    assert "no AWS credentials" in line and relay.requests == []
    refusal("sync", tmp_path / "t", url, "--instance-credentials")
    assert relay.requests[0] == ("PUT", "/latest/api/token")
