"""The files in `deploy/`: under a real Slurm, and a pod's commands with no Kubernetes."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml
from waiting import wait_for

DEPLOY = Path(__file__).parents[2] / "deploy"
NOBODY = 65534
SLURM_CONF = """\
ClusterName=test
SlurmctldHost=localhost
SlurmUser=root
AuthInfo=socket={0}/munge.socket
StateSaveLocation={0}
SlurmdSpoolDir={0}
SlurmctldPidFile={0}/slurmctld.pid
SlurmdPidFile={0}/slurmd.pid
ProctrackType=proctrack/pgid
MpiDefault=none
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
Prolog={0}/prolog
TaskProlog={0}/task-prolog
Epilog={0}/epilog
NodeName=localhost NodeAddr=127.0.0.1 CPUs=1
PartitionName=all Nodes=localhost Default=YES
"""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def mount(cluster, tmp_path):
    with cluster.mounted("--cache-dir", tmp_path, "--write-back", "--drain-rate", "2MB") as point:
        yield point


def undrained_bytes(cluster):
    return cluster.json("status")["filesystems"][0]["undrained_bytes"]


@pytest.fixture
def slurm(cluster, mount, monkeypatch):
    folder = shutil.copytree(DEPLOY / "slurm", cluster.folder / "slurm")
    with (folder / "settings").open("a") as settings:
        print(f"PATH={cluster.binary.parent}:$PATH SCRATCH_ROOT={folder}/scratch", file=settings)
        print(f"SCRATCH_QUOTA=1MiB WRITE_BACK_MOUNTS=({mount})", file=settings)
    (folder / "slurm.conf").write_text(SLURM_CONF.format(folder))
    monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
    # Slurm resolves no name on a host that has only 127.0.0.1.
    run("ip", "address", "add", "10.77.0.1/32", "dev", "lo")
    run("hostname", "localhost")
    run("mungekey", "--create", f"--keyfile={folder}/munge.key")
    files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "log", "seed")]
    with cluster.running("munged", "-F", "--force", f"--socket={folder}/munge.socket", *files):
        wait_for("munge", (folder / "munge.socket").exists)
        with cluster.running("slurmctld", "-D"), cluster.running("slurmd", "-D"):
            yield folder


def test_a_slurm_job_gets_its_scratch_and_its_data_and_leaves_nothing(cluster, top, mount, slurm):
    for name, mode in [("my set", 0o755), ("secret", 0o700), ("results", 0o777)]:
        (top / name).mkdir()
        (top / name / "file").write_bytes(os.urandom(100_000))
        (top / name).chmod(mode)

    def is_idle():
        return run("sinfo", "--noheader", "--format=%t") == "idle\n"

    wait_for("the node", is_idle)
    comment = f"--comment=stage:{mount}/my set:{mount}/secret:$(touch {slurm}/run):/absent"
    # The checkpoint takes 10 s to drain, so it outlasts the job.
    script = f"""echo draft >"$SCRATCH/draft"; ls "$SCRATCH/draft" >&2
        head -c 20000000 /dev/urandom >{mount}/results/checkpoint
        {cluster.binary} cache status {mount} --json"""
    nobody = {"user": NOBODY, "group": NOBODY, "extra_groups": [], "cwd": "/"}
    (pin,) = json.loads(run("srun", comment, "sh", "-ec", script, **nobody))["pins"]
    assert (pin["path"], pin["job"], pin["uid"]) == (f"{mount}/my set", "slurm-1", NOBODY)
    assert undrained_bytes(cluster) > 0

    wait_for("the epilog", is_idle)
    assert undrained_bytes(cluster) == 0
    assert cluster.json("cache", "status", mount)["pins"] == []
    assert not (slurm / "scratch/slurm-1").exists() and not (slurm / "run").exists()


def test_a_pods_containers_stage_drain_and_release(cluster, top, mount, tmp_path):
    pod = yaml.safe_load((DEPLOY / "kubernetes/job.yaml").read_text())["spec"]["template"]["spec"]
    (top / "imagenet").mkdir()
    (top / "imagenet/file").write_bytes(os.urandom(100_000))
    work, places = tmp_path / "work", {"/data": str(mount), "/scratch": str(tmp_path / "scratch")}
    work.mkdir()
    (work / "train.py").write_text(
        "import os, tempfile; assert tempfile.gettempdir().endswith('/scratch/pod-1')\n"
        f"open('{mount}/model', 'wb').write(os.urandom(3_000_000))"
    )

    def moved(text):
        return re.sub("|".join(places), lambda found: places[found[0]], text)

    for (container,), pins in [(pod["initContainers"], 1), (pod["containers"], 0)]:
        assert set(places) < {it["mountPath"] for it in container["volumeMounts"]}
        variables = {it["name"]: moved(it.get("value", "pod-1")) for it in container["env"]}
        variables["PATH"] = f"{cluster.binary.parent}:{os.environ['PATH']}"
        run(*container["command"], *map(moved, container["args"]), env=variables, cwd=work)
        assert len(cluster.json("cache", "status", mount)["pins"]) == pins
        assert (tmp_path / "scratch/pod-1").exists() == bool(pins)
    assert undrained_bytes(cluster) == 0
