"""One fault a round. The jobs must get no error, lose no byte and never wait for long."""

import argparse
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

from hosts import ADDRESSES, CLIENTS, FILESYSTEMS, NODES, Hosts, wait_for
from jobs import Job

STALL_SECONDS = 5
# Where TCP's back-off can't be capped, a link stays silent for up to as long again as it was cut.
# A fault in that time would be a second one.
BACK_OFF_SECONDS = 0 if Path("/proc/sys/net/ipv4/tcp_rto_max_ms").exists() else 6


def kill(hosts, node, seconds):
    hosts.processes[node].kill()
    hosts.processes[node].wait()
    time.sleep(seconds)
    hosts.start_node(node)


def stop(hosts, node, seconds):
    hosts.processes[node].send_signal(signal.SIGSTOP)
    time.sleep(seconds)
    hosts.processes[node].send_signal(signal.SIGCONT)


def partition(hosts, node, seconds, others=ADDRESSES, outward=True, inward=True):
    others = [host for host in others if host != node]
    directions = [(node, it) for it in others if outward] + [(it, node) for it in others if inward]
    for direction in directions:
        hosts.cut(*direction)
    time.sleep(seconds)
    for direction in directions:
        hosts.mend(*direction)
    time.sleep(min(seconds, BACK_OFF_SECONDS))


def mute(hosts, node, seconds):
    partition(hosts, node, seconds, inward=False)


def deafen(hosts, node, seconds):
    partition(hosts, node, seconds, outward=False)


def cut_from_nodes(hosts, node, seconds):
    partition(hosts, node, seconds, NODES)


def cut_from_client(hosts, node, seconds):
    partition(hosts, node, seconds, [random.choice(CLIENTS)])


def corrupt(hosts, node, _):
    """Overwrites parts of the device until that has hit shards, and waits until none is bad."""

    def status():
        return hosts.heal()["nodes"]

    def mended():
        return sum(row["mended_shards"] for row in status())

    def strike():
        row = status()[NODES.index(node)]["devices"][0]
        with (hosts.folder / node / "device0").open("r+b") as device:
            start = device.seek(0, os.SEEK_END) - row["capacity_bytes"]
            for _ in range(60):
                offset = start + random.randrange(row["used_bytes"] + 1)
                os.pwrite(device.fileno(), random.randbytes(9000), offset)
            os.fsync(device.fileno())
        for name in FILESYSTEMS:
            wait_for("mending", lambda name=name: ": 0 bad shards" in hosts.run("fsck", name))
        return mended() > before

    before = mended()
    wait_for("a shard to be hit", strike)


def kill_readers_mount(hosts, _, seconds):
    for name in FILESYSTEMS:
        os.kill(hosts.server_of("reader", name), signal.SIGKILL)
    time.sleep(2)


def upgrade_writers_mount(hosts, _, seconds):
    for name in FILESYSTEMS:
        hosts.processes[hosts.mount("writer", name).name].send_signal(signal.SIGUSR2)
    time.sleep(2)


FAULTS = [
    *(kill, stop, partition, mute, deafen, cut_from_nodes, cut_from_client),
    *(corrupt, kill_readers_mount, upgrade_writers_mount),
]


def play(hosts, jobs, fault):
    """Returns the longest that one checkpoint took to save or to read."""
    status = hosts.heal()
    leaders = [status["leader"], *(row["leader"] for row in status["filesystems"])]
    node = random.choice([*(f"node{leader}" for leader in leaders), random.choice(NODES)])
    # A few last until the others have begun to rebuild the node's shards.
    seconds = random.uniform(13, 16) if random.random() < 0.1 else random.uniform(1, 7)
    print(f"{fault.__name__} {node} {seconds:.1f} s: ", end="", flush=True)
    fault(hosts, node, seconds)
    for job, wanted in [(job, job.progress() + 3) for job in jobs]:
        wait_for("more checkpoints", lambda job=job, wanted=wanted: job.progress() >= wanted)
    longest = max(job.take_longest() for job in jobs)
    print(f"longest wait {longest:.2f} s", flush=True)
    return longest


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sluicefs", required=True)
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--only", choices=[fault.__name__ for fault in FAULTS], action="append")
    args = parser.parse_args()
    faults = [fault for fault in FAULTS if not args.only or fault.__name__ in args.only]
    random.seed(args.seed)
    with tempfile.TemporaryDirectory() as folder:
        hosts = None
        try:
            hosts = Hosts(args.sluicefs, Path(folder))
            jobs = [Job(*(hosts.mount(it, name) for it in CLIENTS)) for name in FILESYSTEMS]
            waits = [play(hosts, jobs, faults[at % len(faults)]) for at in range(args.rounds)]
            hosts.heal()
            saved = sum(job.finish() for job in jobs)
            for name in FILESYSTEMS:
                print(hosts.run("fsck", name), end="")
            print(f"{args.rounds} rounds, {saved} checkpoints, longest wait {max(waits):.2f} s")
            assert max(waits) <= STALL_SECONDS, f"a job waited for over {STALL_SECONDS} s"
        except BaseException:
            for log in sorted(Path(folder).glob("*.log")):
                print(
                    f"== {log.name}", *log.read_text().splitlines()[-25:], sep="\n", file=sys.stderr
                )
            raise
        finally:
            for job in multiprocessing.active_children():
                job.kill()
            if hosts:
                hosts.stop()


if __name__ == "__main__":
    main()
