"""Each set-up has one real bottleneck, several times too narrow for the job."""

import contextlib
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

# It reads 10 MB a second, of files of 250 kB.
JOB = ["--step-time", "100ms", "--batch", "4", "--steps", "12", "--workers", "2"]


def fill(folder, count, size):
    folder.mkdir()
    for number in range(count):
        (folder / f"{number}.jpg").write_bytes(os.urandom(size))
    descriptor = os.open(folder, os.O_RDONLY)
    os.fsync(descriptor)
    os.close(descriptor)
    return folder


@pytest.fixture(scope="module")
def dataset(top):
    return fill(top / "<b>set", 200, 250_000).name


def examine(cluster, path, *flags):
    done = cluster.run("doctor", path, *flags, "--json", check=False)
    assert done.stdout, done.stderr
    report = json.loads(done.stdout)
    ratios = [round(it["ratio"], 2) for it in [*report["epochs"], report["more_workers"]] if it]
    print(ratios, report["findings"])
    assert done.returncode == (0 if report["passed"] else 1)
    assert report["passed"] == (report["cause"] is None)
    return report


@contextlib.contextmanager
def link_of(rate):
    limit = f"tc qdisc add dev lo root tbf rate {rate} burst 128k latency 100ms"
    subprocess.run(limit.split(), check=True)
    try:
        yield
    finally:
        subprocess.run(["tc", "qdisc", "del", "dev", "lo", "root"], check=True)


@pytest.fixture
def drive(tmp_path):
    """XFS on a loop device."""
    image, point = tmp_path / "image", tmp_path / "xfs"
    point.mkdir()
    subprocess.run(["mkfs.xfs", "-q", "-d", f"file,name={image},size=320m"], check=True)
    subprocess.run(["mount", "-o", "loop", image, point], check=True)
    yield point
    subprocess.run(["umount", point], check=True)
    image.unlink()


@contextlib.contextmanager
def limited(point, kind, limit):
    """Throttles this process's reads of the drive, and its children's, with a control group."""
    device, groups = point.stat().st_dev, Path("/proc/self/cgroup").read_text().splitlines()
    device = f"{os.major(device)}:{os.minor(device)}"
    if old := [line.split(":")[2] for line in groups if ":blkio:" in line]:
        root, name, line = "/sys/fs/cgroup/blkio", f"blkio.throttle.read_{kind}_device", limit
    else:
        old = [groups[-1].split(":")[2]]
        root, name, line = "/sys/fs/cgroup", "io.max", f"r{kind}={limit}"
    group = Path(root, f"sluicefs-test-{os.urandom(4).hex()}")
    group.mkdir()
    try:
        (group / name).write_text(f"{device} {line}")
        (group / "cgroup.procs").write_text("0")
        yield
    finally:
        Path(f"{root}{old[0]}/cgroup.procs").write_text("0")
        group.rmdir()


def test_a_healthy_fleet_passes_and_changes_nothing(cluster, top, dataset, tmp_path):
    def look():
        return {it.name: (it.stat(), it.read_bytes()) for it in (top / dataset).iterdir()}

    before, easy = look(), ["--step-time", "200ms", "--batch", "1", "--steps", "8"]
    fleet = [*easy, "--fleet", top / "meeting", "--hosts", "2"]
    with cluster.mounted() as one, cluster.mounted() as two, ThreadPoolExecutor() as pool:
        reports = list(pool.map(lambda it: examine(cluster, it / dataset, *fleet), [one, two]))
    for report in reports:
        assert report["passed"] and len(report["fleet"]) == 2 and len(report["servers"]) == 3
        assert (report["survey"]["files"], report["survey"]["median_bytes"]) == (200, 250_000)
        assert [epoch["is_cold"] for epoch in report["epochs"]] == [True, False, False]
    assert look() == before


def test_a_narrow_link_and_its_page_beside_a_baseline(cluster, dataset, tmp_path):
    baseline, page = tmp_path / "baseline.json", tmp_path / "page.html"
    with cluster.mounted() as mount:
        assert "PASS" in cluster.run("doctor", mount / dataset, *JOB, "--save", baseline).stdout
    with cluster.mounted() as mount, link_of("4mbps"):
        report = examine(cluster, mount / dataset, *JOB, "--baseline", baseline, "--html", page)
    assert report["cause"] == "network"
    assert report["comparison"]["is_alike"] and report["comparison"]["changes"][0]["has_regressed"]
    text = page.read_text()
    assert "<svg" in text and "&lt;b&gt;set" in text
    assert not any(word in text for word in ["<b>set", "<script", "src=", "href="])


def test_a_cold_cache_which_its_fix_mends(cluster, dataset, tmp_path):
    with cluster.mounted("--cache-dir", tmp_path) as mount:
        with link_of("4mbps"):
            assert examine(cluster, mount / dataset, *JOB)["cause"] == "cold_cache"
        cluster.run("stage", mount / dataset)
        with link_of("4mbps"):
            assert examine(cluster, mount / dataset, *JOB)["passed"]


def test_a_checkpoint_that_fills_the_link(cluster, top, dataset):
    saver = f"import os\nwhile True: open({str(top / 'saved')!r}, 'wb').write(os.urandom(32 << 20))"
    with (
        cluster.mounted() as mount,
        link_of("25mbps"),
        cluster.running(sys.executable, "-c", saver),
    ):
        assert examine(cluster, mount / dataset, *JOB)["cause"] == "checkpoint_interference"


def test_too_few_workers(cluster, drive):
    folder = fill(drive / "set", 700, 4000)
    job = ["--step-time", "20ms", "--batch", "5", "--decode-time", "5ms", "--workers", "1"]
    assert examine(cluster, folder, *job, "--steps", "125")["cause"] == "too_few_workers"


def test_too_little_cpu(cluster, drive):
    folder, cores = fill(drive / "set", 48, 4000), os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    try:
        assert examine(cluster, folder, *JOB, "--decode-time", "45ms")["cause"] == "cpu"
    finally:
        os.sched_setaffinity(0, cores)


@pytest.mark.parametrize(
    "size, kind, limit, cause",
    [(250_000, "bps", 4_000_000, "slow_drive"), (2000, "iops", 16, "file_shape")],
)
def test_a_throttled_drive(cluster, drive, size, kind, limit, cause):
    folder = fill(drive / "set", 48, size)
    with limited(drive, kind, limit):
        report = examine(cluster, folder, *JOB)
    assert report["cause"] == cause
    (checked,) = report["drives"]
    assert checked["file_system"] == "xfs" and checked["scheduler"] and checked["read_ahead_kib"]
