"""Writes this version's sample. It runs only when it is named, as CONTRIBUTING.md shows."""

import json
import os
import signal
import subprocess
import tomllib
from pathlib import Path

import pytest
from rig import attempt, cluster, objects_in, run, write
from sample import BLOCKS, CODED, HERE, LOGGED, NODES, UNDRAINED, fill, writing_back
from volume import HOST, connected


@pytest.fixture
def archive():
    path = HERE / f"{os.environ['SAMPLE']}.tar.xz"
    assert not path.exists(), "a sample is never replaced"
    return path


def test_write(archive, s3, bucket, tmp_path):
    folder = tmp_path / "cluster"
    run("dev", "--dir", folder, "--size", "64MiB", "--", "true")
    with cluster(folder) as mount:
        fill(mount / "tree")
        write(mount, {"deleted": b"only in the snapshot"})
        run("snapshot", "create", "default", "first")
        (mount / "deleted").unlink()
        run("backup", "on", "default", f"s3://{bucket}")
        run("backup", "now", "default")
        run("backup", "off", "default")
        write(tmp_path / "backup", objects_in(s3, bucket))
        attempt("fs", "create", "coded", "--protection", "2+1").check_returncode()
        write(tmp_path, {"coded": CODED, "logged": LOGGED})
        run("cp", tmp_path / "coded", "coded:/file")
        run("quota", "set", "default:/tree", "--files", 999)
        made = run("volume", "create", "disk", "--size", "1MiB", "--allow-host", HOST, "--json")
        with connected(json.loads(made)) as disk:
            disk.write(BLOCKS)
        attempt("token", "create", "coded", "--name", "reader", "--read-only").check_returncode()

    # The stop has left all that in the state files. The rest is to be in the logs alone.
    with cluster(folder), writing_back(tmp_path, "--drain-rate", "100kB") as (point, mount):
        run("cp", tmp_path / "logged", "default:/logged")
        run("stage", point / "tree", "--job", "kept")
        with open(point / "undrained", "wb") as file:
            file.write(UNDRAINED)
            file.flush()
            os.fsync(file.fileno())
        servers = Path(f"/proc/{mount.pid}/task/{mount.pid}/children").read_text().split()
        nodes = [(folder / node / "pid").read_text() for node in NODES]
        for pid in [mount.pid, *servers, *nodes]:
            os.kill(int(pid), signal.SIGKILL)
        subprocess.run(["umount", "--lazy", point], check=True, timeout=60)

    # No credential is kept.
    config = tomllib.loads((folder / "node1/node.toml").read_text())
    (tmp_path / "cluster-id").write_text(config["cluster"])
    kept = [f"cluster/{node}/{name}" for node in NODES for name in ("device0", "metadata")]
    command = ["tar", "-cSJf", archive, "--exclude=reserve", "cluster-id", "tier", "backup", *kept]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"XZ_OPT": "-9"}, check=True)
