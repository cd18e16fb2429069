#!/usr/bin/env python3
"""Measures how throughput grows with nodes, a very large file, and many clients. Needs root."""

import contextlib
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from dev_cluster import (
    BRIDGE,
    TIMEOUT_SECONDS,
    cluster,
    drop_caches,
    own_namespaces,
    peak_mib,
    run,
    run_measures,
    seconds,
    verify,
    wait_for,
    write,
)

LINK_MBIT = 240
CLIENTS = 500
LARGE_MIBS = 40 << 10


@contextlib.contextmanager
def running(*command: str | Path) -> Iterator[subprocess.Popen[bytes]]:
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextlib.contextmanager
def wired(node: int) -> Iterator[str]:
    """A namespace on the bridge, whose link is capped each way."""
    name, cap = f"node{node}", f"root tbf rate {LINK_MBIT}mbit burst 256k latency 50ms"
    run(BRIDGE, "plug", name, f"10.77.0.{node}")
    run(*f"tc qdisc add dev {name} {cap}".split())
    run(*f"tc -n {name} qdisc add dev eth0 {cap}".split())
    try:
        yield name
    finally:
        run("ip", "link", "delete", name)
        run("ip", "netns", "delete", name)


def one_file(binary: str, parent: Path, nodes: int) -> list[float]:
    """The MB/s at which one thread writes one file through a mount, and then reads it."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=parent)))
        run(binary, "dev", "--dir", folder, f"--nodes={nodes}", "--protection=1x", "--", "true")
        client = folder / "client.toml"
        run(BRIDGE, "readdress", folder)
        for node in range(1, nodes + 1):
            name = stack.enter_context(wired(node))
            serve: list[str | Path] = [binary, "node", "--config", folder / name / "node.toml"]
            stack.enter_context(running("nsenter", f"--net=/run/netns/{name}", *serve))
        run(binary, "--config", client, "status", "--wait", "1min")
        point = folder / "mnt"
        stack.enter_context(running(binary, "--config", client, "mount", "default", point))
        wait_for("the mount", point.is_mount, TIMEOUT_SECONDS)
        flags = ["--only=checkpoint", "--jobs=1", f"--size={nodes * 128}MiB", "--json"]
        return [
            row["bytes_per_second"] / 1e6
            for row in json.loads(run(binary, "bench", point, *flags))["rows"]
        ]


def links(binary: str, parent: Path) -> str:
    speeds = {nodes: one_file(binary, parent, nodes) for nodes in (1, 2, 4, 8)}
    lines = [f"links of {LINK_MBIT / 8:.0f} MB/s; written, and read; each with its share of linear"]
    for nodes, both in speeds.items():
        cells = (
            f"{it:.0f} MB/s ({it / one / nodes:.0%})"
            for it, one in zip(both, speeds[1], strict=True)
        )
        lines.append(f"  {nodes} nodes: {', '.join(cells)}")
    return "\n".join(lines)


def large(binary: str, parent: Path) -> str:
    with cluster(binary, parent, size="18GiB", protection="1x") as dev:
        times = [seconds(partial(write, dev.folder / "a/large", LARGE_MIBS))]
        drop_caches()
        times.append(seconds(partial(verify, dev.folder / "b/large", LARGE_MIBS)))
        peak = max(map(peak_mib, dev.processes()))
    written, read = (LARGE_MIBS * 1.048576 / taken for taken in times)
    return f"written at {written:.0f} MB/s, read at {read:.0f}; no process took over {peak} MiB"


def clients(binary: str, parent: Path) -> str:
    """Each is a process with a session of its own, and checks what the next one wrote."""
    with cluster(binary, parent) as dev, contextlib.ExitStack() as stack:
        command = [binary, "bench", "default:/", "--json", f"--config={dev.folder}/client.toml"]
        command += ["--only=checkpoint,loose", "--jobs=1", "--size=2MiB", "--files=10"]
        command += [f"--fleet={dev.folder}/fleet", f"--hosts={CLIENTS}"]
        processes = [stack.enter_context(running(*command)) for _ in range(CLIENTS)]
        reports = [process.communicate()[0] for process in processes]
        if failed := sum(process.returncode != 0 for process in processes):
            raise OSError(f"{failed} of {CLIENTS} clients failed")
        rows: list[Any] = json.loads(reports[0])["rows"]
        peak = max(map(peak_mib, dev.processes()))
    rates = (
        f"{it['step']} {it['bytes_per_second'] / 1e6:.0f} MB/s, {it['items_per_second']:.0f}/s"
        for it in rows
    )
    return f"{'; '.join(rates)}; no node took over {peak} MiB"


if __name__ == "__main__":
    own_namespaces()
    measures: dict[str, Callable[[str, Path], str]] = {
        "links": links,
        "large": large,
        "clients": clients,
    }
    sys.exit(run_measures(__doc__, measures, free_gib=48))
