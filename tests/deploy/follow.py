"""follow.py DIR ROOT BINARY [OLD_BINARY]: runs the guide's blocks, and checks what it promises."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from machines import ADDRESSES, CLIENTS, NODES, TIMEOUT_SECONDS, Machines, run, wait_for

HERE = Path(__file__).parent
PROJECT = HERE.parent.parent
BEGAN = time.monotonic()
NODE_PID = "systemctl show --value -p MainPID sluicefs-node"
RESTARTS = "systemctl show --value -p NRestarts sluicefs-node"


def step(name: str) -> None:
    print(f"-- {name} (at {time.monotonic() - BEGAN:.0f} s)")


class Guide:
    def __init__(self, machines: Machines) -> None:
        self.machines = machines
        parts = re.split(r"^##+ (.*)\n", (PROJECT / "docs/deploy.md").read_text(), flags=re.M)
        self.blocks = {
            heading: re.findall(r"^```sh\n(.*?)^```", text, flags=re.M | re.S)
            for heading, text in zip(["", *parts[1::2]], parts[::2], strict=True)
        }
        self.unread = {heading for heading, blocks in self.blocks.items() if blocks}

    def follow(self, heading: str, between=lambda: None) -> str:
        """Calls `between` after each machine that must go alone. Returns all that was printed."""
        step(heading)
        assert self.blocks[heading], f"{heading} has no commands"
        self.unread.discard(heading)
        printed = []
        for block in self.blocks[heading]:
            line = re.match(r"# on (.*?)(, one at a time)?\n", block)
            assert line, f"a block under {heading} names no machine"
            names = re.split(", | and ", line[1])
            for group in [[name] for name in names] if line[2] else [names]:
                printed += self.machines.each(group, block)
                between()
        return "\n".join(printed)


class Load:
    """Each client writes, and reads what the other has written."""

    def __init__(self, machines: Machines, folder: str) -> None:
        machines.sh("client1", f"mkdir {folder}")
        code, paths = (HERE / "load.py").read_text(), [f"{folder}/{name}" for name in CLIENTS]
        self.jobs = [
            subprocess.Popen(
                machines.command(name, "python3", "-c", code, *pair),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
            for name, pair in zip(CLIENTS, [paths, paths[::-1]], strict=True)
        ]

    def counts(self) -> list[int]:
        counts = []
        for job in self.jobs:
            print(file=job.stdin, flush=True)
            line = job.stdout.readline()
            assert line, "the load has failed"
            counts += map(int, line.split())
        return counts

    def goes_on(self) -> None:
        before = self.counts()
        wait_for("the load", lambda: all(map(int.__gt__, self.counts(), before)))

    def finish(self) -> None:
        print(f"files written and checked by each client: {self.counts()}")
        for job in self.jobs:
            job.stdin.close()
        assert not any(job.wait(TIMEOUT_SECONDS) for job in self.jobs), "the load has failed"


@contextlib.contextmanager
def loaded(machines: Machines, folder: str) -> Iterator[Load]:
    load = Load(machines, folder)
    load.goes_on()
    yield load
    load.goes_on()
    load.finish()


def hand_out(machines: Machines, package: str, folder: str) -> None:
    for name in ADDRESSES:
        place = machines.folder / name / folder
        place.mkdir(exist_ok=True)
        (place / Path(package).name).unlink(missing_ok=True)
        shutil.copy(package, place)


def build_packages(machines: Machines, binary: str) -> str:
    """Returns the first. The one in new/ differs only in its revision."""
    step("build the packages")
    stripped, packages = machines.folder / "sluicefs", []
    run("strip", "-o", stripped, binary)
    for revision, folder in [(1, "."), (2, "new")]:
        settings = [f"REVISION={revision}", "DPKG_DEB_COMPRESSOR_TYPE=none"]
        built = run("env", *settings, PROJECT / "deploy/debian/build", stripped, machines.folder)
        packages.append(built.splitlines()[-1])
        hand_out(machines, packages[-1], folder)
    return packages[0]


def status(machines: Machines) -> dict:
    return json.loads(machines.sh("node1", "sluicefs status --json --wait 1min"))


def check_package(machines: Machines) -> None:
    machines.sh(
        "node1",
        """cd /usr/share
        ls man/man1/sluicefs{,-init,-node}.1.gz man/man8/mount.sluicefs.8.gz doc/sluicefs/copyright
        . bash-completion/completions/sluicefs
        complete -p sluicefs
        dpkg-query -Wf '${Depends}' sluicefs | grep 'libc6 (>= '
        [ -z "$(dpkg --verify sluicefs)" ]
        [ -z "$(systemd-analyze verify --man=no sluicefs-node.service 2>&1)" ]
        [ "$(systemctl show --value -p LimitMEMLOCK sluicefs-node)" = infinity ]""",
    )
    assert machines.sh("node1", NODE_PID) == "0", "installing it started a node"


def check_preflight(machines: Machines) -> None:
    machines.sh("node1", "yes | head -c 32M >occupied || true")
    here, drive = "--address 10.0.0.1", "--device /dev/nvme1n1"
    for flags, complaint in [
        (f"{here} --device occupied", "--force"),
        (f"{here} --device /dev/nvme9n1 --size 1G", "does not exist"),
        (f"{here} --device small --size 1M", "too small"),
        (f"{here} {drive} {drive}", "given twice"),
        (f"{here} {drive} --api-port 22", "can't listen on 10.0.0.1:22"),
        (f"{here} {drive} --metadata /run/metadata", "is in RAM"),
        (f"{here} {drive} --allow 10.0.1.0/24", "would shut out"),
        (f"--address 10.0.0.2 {drive}", "no address of this machine"),
    ]:
        said = machines.sh("node1", f"sluicefs init {flags}", succeeds=False)
        assert complaint in said, said
    machines.sh(
        "node1",
        """[ ! -e /etc/sluicefs ] && [ ! -e /var/lib/sluicefs ] && [ ! -e small ] || exit
        cmp -n 1M /dev/nvme1n1 /dev/zero
        cmp -n 32M occupied <(yes)""",
    )


def check_guards(machines: Machines, printed: str) -> None:
    for name in ADDRESSES:
        assert not machines.sh(name, "find /etc/sluicefs -type f ! -perm 600")
    secrets = machines.sh("node1", "cat /etc/sluicefs/cluster.secret").split()
    secrets += machines.each(
        ["node1", "client1"], r"""sed -n 's/^token = "\(.*\)"/\1/p' /etc/sluicefs/client.toml"""
    )
    logs = machines.each(NODES, "journalctl") + machines.each(CLIENTS, "cat /var/log/sluicefs*")
    assert not any(secret in text for secret in secrets for text in [printed, *logs])
    for name, command, complaint in [
        ("node1", "sluicefs init --address 10.0.0.1 --device /dev/nvme1n1", "a node already"),
        ("node1", "sluicefs invite 10.0.1.1 --output invitation", "outside `allow`"),
        ("node1", "curl -f --cacert /etc/sluicefs/ca.pem https://10.0.0.3:7443/v1/status", "401"),
        ("client1", "sluicefs fs create another", "administrator"),
        ("client1", "mount -t sluicefs -o noexec data /mnt", "noexec"),
        ("client1", "mount -t sluicefs -o ro data /mnt && touch /mnt/file", "Read-only"),
    ]:
        said = machines.sh(name, command, succeeds=False)
        assert complaint in said, said
    # From /, `mount` takes a bare name for the folder's.
    machines.sh("client1", "umount /mnt; cd /; mount -t sluicefs data /mnt; umount /mnt; mount -a")
    assert len(machines.sh("client1", "findmnt -nt fuse.sluicefs").splitlines()) == 1


def run_acceptance_cases(machines: Machines) -> None:
    step("the acceptance cases")
    machines.each(CLIENTS, "mkdir data; mount --bind /data data")
    mounts = [machines.folder / name / "data" for name in CLIENTS]
    assert all(map(os.path.ismount, mounts)) and len({it.stat().st_dev for it in mounts}) == 2
    print(run(sys.executable, HERE.parent / "acceptance/cases.py", *mounts).splitlines()[-1])
    machines.each(CLIENTS, "umount data")


def install_and_restart(guide: Guide, heading: str, load: Load) -> None:
    each = guide.machines.each
    before = each(NODES, NODE_PID)
    guide.follow(heading)
    assert each(NODES, NODE_PID) == before, "the package restarted a node"
    guide.follow("Restart the nodes", between=load.goes_on)
    each(NODES, f'[ "/proc/$({NODE_PID})/exe" -ef /usr/bin/sluicefs ]')
    assert set(each(NODES, RESTARTS)) == {"0"}, "a node has crashed"


def check_recoveries(guide: Guide) -> None:
    machines = guide.machines
    machines.sh("node2", "systemctl kill --signal KILL sluicefs-node")
    guide.follow("Remove the package")
    machines.sh("node3", "[ ! -e /usr/bin/sluicefs ]")
    wait_for("node3 to stop", lambda: not machines.sh("node3", "pgrep -x sluicefs || true"))
    machines.sh("node3", "dpkg -i sluicefs_*.deb; systemctl enable --now sluicefs-node")
    for address in (NODES["node2"], NODES["node3"]):
        ready = f"curl -K api.conf https://{address}:7443/readyz"
        machines.sh("node1", f"until {ready}; do sleep 0.2; done")
    assert machines.sh("node2", RESTARTS) == "1"
    machines.sh("node3", "sluicefs status --wait 1min; sluicefs fsck data")


def check_client_becoming_a_node(machines: Machines) -> None:
    """An invitation is for one machine, and that machine's mounts keep their own token."""
    invite = "sluicefs invite 10.0.0.11 --output invitation"
    machines.sh("node1", f"{invite}; scp -p invitation client1:; scp -p invitation client2:")
    join = "sluicefs join invitation --device drive --size 1G"
    assert "no address of this machine" in machines.sh("client2", join, succeeds=False)
    said = machines.sh("client1", f"cp /etc/sluicefs/client.toml .; {join}")
    assert "this machine is node 4" in said, said
    machines.sh("client1", "cmp {.,/etc/sluicefs}/client.toml")
    machines.sh("client1", "sluicefs token list --config /etc/sluicefs/admin.toml")


def wipe(machines: Machines) -> None:
    machines.each(CLIENTS, "! mountpoint /data || umount /data")
    machines.each(
        NODES, "systemctl disable --now sluicefs-node; rm -rf /etc/sluicefs /var/lib/sluicefs"
    )
    machines.each(NODES, "fallocate --punch-hole --length 4G /dev/nvme1n1")


def issue_certificates(machines: Machines) -> None:
    new = ["openssl", "req", "-x509", "-noenc", "-newkey=ec", "-pkeyopt=ec_paramgen_curve:P-256"]
    ca, ca_key = machines.folder / "node1/ca.pem", machines.folder / "ca.key"
    run(*new, "-subj=/CN=Our CA", "-out", ca, "-keyout", ca_key)
    for name, address in NODES.items():
        home = machines.folder / name
        run(
            *(*new, f"-subj=/CN={name}", "-CA", ca, "-CAkey", ca_key),
            *("-out", home / "node.pem", "-keyout", home / "node.key"),
            f"-addext=subjectAltName=DNS:node.sluicefs,IP:{address}",
            "-addext=extendedKeyUsage=serverAuth,clientAuth",
            "-addext=basicConstraints=CA:FALSE",
        )


def found_old_cluster(machines: Machines, package: str, old: str) -> None:
    """The old binary may have no `init` and no manual, so `dev` makes its credentials."""
    step("found a cluster of the old version")
    tree, made = machines.folder / "old-package", machines.folder / "old-cluster"
    run("dpkg-deb", "--raw-extract", package, tree)
    run("strip", "-o", tree / "usr/bin/sluicefs", old)
    run("dpkg-deb", "-Znone", "--build", tree, package)
    hand_out(machines, package, ".")
    run(old, "dev", "--dir", made, "--size=1G", "--", "true")
    cluster = re.search("^cluster = .*", (made / "node1/node.toml").read_text(), flags=re.M)[0]
    seeds = [f'"{address}:7420"' for address in NODES.values()]
    client = (made / "client.toml").read_text()
    client = re.sub(r"nodes = \[.*?\]", f"nodes = [{', '.join(seeds)}]", client, flags=re.S)
    for number, (name, address) in enumerate(ADDRESSES.items(), 1):
        folder = machines.folder / name / "sluicefs"
        folder.mkdir()
        (folder / "client.toml").write_text(client)
        if name in NODES:
            files = {"ca": "ca.pem", "certificate": "node.pem", "key": "node.key"}
            files["secret"] = "cluster.secret"
            for file in files.values():
                shutil.copy(made / name / file, folder)
            settings = files | {"fabric": f"{address}:4420", "metadata": "/var/lib/sluicefs"}
            lines = [f"id = {number}", cluster, 'devices = ["/dev/nvme1n1"]']
            lines += [f'{key} = "{value}"' for key, value in settings.items()]
            lines += ["[nodes]", *(f"{n} = {seed}" for n, seed in enumerate(seeds, 1))]
            (folder / "node.toml").write_text("\n".join(lines))
    machines.each(ADDRESSES, "dpkg -i sluicefs_*.deb; cp -rT sluicefs /etc/sluicefs")
    config = "--config /etc/sluicefs/node.toml"
    machines.each(NODES, f"systemd-run --unit first sluicefs node --bootstrap {config}")
    machines.exec_flags.append("--env=SLUICEFS_CONFIG=/etc/sluicefs/client.toml")
    machines.sh("node1", "sluicefs status --wait 1min; sluicefs fs create data")
    machines.each(NODES, "systemctl stop first; systemctl start sluicefs-node")
    machines.each(CLIENTS, "sluicefs mount data /data --daemon")


def upgrade_old_cluster(guide: Guide) -> None:
    machines = guide.machines
    with loaded(machines, "/data/load") as load:
        install_and_restart(guide, "Upgrade", load)
        level = status(machines)["feature_level"]
        install_and_restart(guide, "Roll back", load)
        install_and_restart(guide, "Upgrade", load)
        assert status(machines)["feature_level"] == level
        guide.follow("Finalize")
        assert status(machines)["feature_level"] > level
    machines.sh("node1", "sluicefs token create data; sluicefs fsck data")


def main(folder: str, root: str, binary: str, old: str | None = None) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("out of time"))
    machines = Machines(Path(folder))
    guide = Guide(machines)
    with machines.running(Path(root)):
        package = build_packages(machines, binary)
        guide.follow("Install")
        check_package(machines)
        guide.follow("Check a machine")
        check_preflight(machines)
        printed = guide.follow("Found the cluster") + guide.follow("Add the other nodes")
        assert [node["up"] for node in status(machines)["nodes"]] == [True] * 3
        printed += guide.follow("Make a filesystem and a token") + guide.follow("Mount it")
        check_guards(machines, printed)
        run_acceptance_cases(machines)

        with loaded(machines, "/data/load") as load:
            install_and_restart(guide, "Upgrade", load)
            install_and_restart(guide, "Roll back", load)
            guide.follow("Finalize")
            guide.follow("Upgrade the clients")
            taken_over = "until grep 'serves the mount' /var/log/sluicefs*; do sleep 0.1; done"
            machines.each(CLIENTS, taken_over)
        check_recoveries(guide)
        check_client_becoming_a_node(machines)

        wipe(machines)
        issue_certificates(machines)
        guide.follow("Your own certificates")
        assert [node["up"] for node in status(machines)["nodes"]] == [True] * 2
        machines.sh("node1", "curl -f --cacert ca.pem https://10.0.0.2:7443/healthz")
        assert not guide.unread, f"these sections were not followed: {guide.unread}"

        if old:
            wipe(machines)
            found_old_cluster(machines, package, old)
            upgrade_old_cluster(guide)
        step("done")


main(*sys.argv[1:])
