"""Containers that stand for machines: each has systemd, sshd and a network namespace."""

import contextlib
import os
import subprocess
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import waiting

NODES = {f"node{n}": f"10.0.0.{n}" for n in (1, 2, 3)}
CLIENTS = {f"client{n}": f"10.0.0.1{n}" for n in (1, 2)}
ADDRESSES = NODES | CLIENTS
BRIDGE = Path(__file__).parents[1] / "bridge"
TIMEOUT_SECONDS = 120
wait_for = partial(waiting.wait_for, seconds=TIMEOUT_SECONDS)


def run(*command: object, succeeds: bool = True) -> str:
    words = list(map(str, command))
    done = subprocess.run(
        words,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=TIMEOUT_SECONDS,
    )
    told = f"{' '.join(words)}\nended with {done.returncode}:\n{done.stdout}"
    assert (done.returncode == 0) == succeeds, told
    return done.stdout.strip()


class Machines:
    """`folder / NAME` is root's home on that machine, and what it mounts there is seen here too."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.exec_flags = ["--interactive", "--workdir=/root"]
        self.podman = ["podman", "--runtime=runc", "--cgroup-manager=cgroupfs"]
        self.podman += ["--storage-driver=vfs", f"--root={folder}/podman"]

    def command(self, name: str, *words: str) -> list[str]:
        return [*self.podman, "exec", *self.exec_flags, name, *words]

    def sh(self, name: str, script: str, succeeds: bool = True) -> str:
        command = self.command(name, "bash", "-euo", "pipefail", "-c", script)
        return run(*command, succeeds=succeeds)

    def each(self, names: Iterable[str], script: str) -> list[str]:
        with ThreadPoolExecutor(len(ADDRESSES)) as pool:
            return list(pool.map(lambda name: self.sh(name, script), names))

    def plug_drive(self, name: str) -> str:
        image = self.folder / f"{name}.drive"
        run("truncate", "--size=4G", image)
        device = run("losetup", "--find", "--show", image)
        # Detached while it is open, it lasts just as long as this process and the container.
        os.open(device, os.O_RDONLY)
        run("losetup", "--detach", device)
        return device

    def boot(self, name: str, root: Path) -> None:
        home = self.folder / name
        run(BRIDGE, "plug", name, ADDRESSES[name])
        home.mkdir(mode=0o700)
        run("cp", "-a", self.folder / "ssh", home / ".ssh")
        device = f"{self.plug_drive(name)}:/dev/nvme1n1" if name in NODES else "/dev/fuse"
        run(
            *self.podman,
            *("run", "--detach", f"--name={name}", f"--hostname={name}", "--systemd=always"),
            *("--ulimit=nofile=4096", "--ulimit=nproc=4096", f"--network=ns:/run/netns/{name}"),
            # The default filter forbids io_uring.
            *("--cap-add=sys_admin,audit_write", "--security-opt=seccomp=unconfined"),
            *(f"--add-host={host}:{address}" for host, address in ADDRESSES.items()),
            *(f"--device={device}", f"--volume={home}:/root:rshared"),
            *("--rootfs", f"{root}:O", "/sbin/init"),
        )
        # No mirror can be reached, and apt would take seconds to read these.
        self.sh(name, "rm -rf /var/lib/apt/lists/*")
        self.sh(name, "until systemctl start ssh; do sleep 0.1; done")

    @contextlib.contextmanager
    def running(self, root: Path) -> Iterator[None]:
        run("mount", "-t", "tmpfs", "run", "/run")
        run("mount", "--bind", "--make-shared", self.folder, self.folder)
        run(BRIDGE, "up")
        # The machines share the root's host key, which serves as their user's key too.
        key, ssh = root / "etc/ssh/ssh_host_ed25519_key", self.folder / "ssh"
        run("install", "-Dm", "600", key, ssh / "id_ed25519")
        public = key.with_suffix(".pub").read_text()
        (ssh / "authorized_keys").write_text(public)
        (ssh / "known_hosts").write_text(f"* {public}")
        try:
            for name in ADDRESSES:
                self.boot(name, root)
            yield
        except BaseException:
            logs = "journalctl -qn 20 -u 'sluicefs*' -u data.mount; tail -n 20 /var/log/sluicefs*"
            for name in ADDRESSES:
                subprocess.run(self.command(name, "sh", "-c", logs), input=b"", timeout=20)
            raise
        finally:
            run(*self.podman, "rm", "--all", "--force", "--time=0")
