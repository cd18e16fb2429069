"""What earlier versions have stored opens whole: devices, Raft logs, metadata, a tier, a backup."""

import json
import os
import re
import shutil
import signal
import subprocess

import pytest
from rig import cluster, files_in, picture, run
from sample import BLOCKS, CODED, HERE, LOGGED, NODES, UNDRAINED, fill, writing_back
from volume import connected


@pytest.fixture(params=sorted(HERE.glob("*.tar.xz")) or [None], ids=lambda path: path and path.name)
def sample(request, tmp_path):
    (tmp_path / "sample").mkdir()
    subprocess.run(["tar", "-xf", request.param, "-C", tmp_path / "sample"], check=True, timeout=60)
    return tmp_path / "sample"


@pytest.fixture
def tree(tmp_path):
    return picture(fill(tmp_path / "expected"))


def listed(*command):
    return json.loads(run(*command, "--json"))


def test_a_cluster_and_a_tier_open_after_a_crash(s3, sample, tree, tmp_path):
    folder, cluster_id = tmp_path / "cluster", (sample / "cluster-id").read_text()
    run("dev", "--dir", folder, "--size", "64MiB", "--", "true")
    for node in NODES:
        shutil.rmtree(folder / node / "metadata")
        for stored in (sample / "cluster" / node).iterdir():
            stored.replace(folder / node / stored.name)
        config = folder / node / "node.toml"
        config.write_text(
            re.sub("(?m)^cluster = .*", f'cluster = "{cluster_id}"', config.read_text())
        )

    assert "kept" in run("cache", "status", sample / "tier")
    with cluster(folder) as mount:
        with writing_back(sample) as (point, _):
            assert "of which 0 B was fetched" in run("stage", point / "tree", "--job", "kept")
            assert picture(point / "tree") == tree
            run("drain", point)
        assert (mount / "undrained").read_bytes() == UNDRAINED
        assert (mount / "logged").read_bytes() == LOGGED
        assert picture(mount / "tree") == picture(mount / ".snapshots/first/tree") == tree
        assert (mount / ".snapshots/first/deleted").read_bytes() == b"only in the snapshot"
        assert not (mount / "deleted").exists()
        assert [it["quota_files"] for it in listed("quota", "list", "default")] == [None, 999]
        [volume] = listed("volume", "list")
        assert volume["size_bytes"] == 1 << 20
        with connected(volume) as disk:
            assert disk.read(1 << 20) == BLOCKS.ljust(1 << 20, b"\0")
        assert [it["name"] for it in listed("token", "list") if it["read_only"]] == ["reader"]
        run("fsck", "default")
        run("fsck", "coded")
        # The parity is now needed.
        os.kill(int((folder / "node3/pid").read_text()), signal.SIGKILL)
        run("cp", "coded:/file", tmp_path / "coded")
        assert (tmp_path / "coded").read_bytes() == CODED


def test_a_backup_restores(s3, bucket, sample, tree, tmp_path):
    for key, content in files_in(sample / "backup").items():
        s3.put_object(Bucket=bucket, Key=key, Body=content)
    assert " is whole: " in run("backup", "verify", f"s3://{bucket}")
    run("backup", "restore", f"s3://{bucket}", tmp_path / "restored")
    assert picture(tmp_path / "restored/tree") == tree
