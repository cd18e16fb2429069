"""Four nodes and two clients, each in a network namespace on one bridge."""

import json
import os
import subprocess
from functools import partial
from pathlib import Path

import waiting

NODES = [f"node{number}" for number in (1, 2, 3, 4)]
CLIENTS = ["writer", "reader"]
ADDRESSES = {host: f"10.77.0.{number}" for number, host in enumerate(NODES + CLIENTS, 1)}
FILESYSTEMS = {"default": "3x", "coded": "2+1"}
NOBODY = "02:00:00:00:00:99"
wait_for = partial(waiting.wait_for, seconds=90)


def ip(line):
    subprocess.run(["ip", *line.split()], check=True, timeout=30)


def bridge(*arguments):
    subprocess.run([Path(__file__).parents[1] / "bridge", *arguments], check=True, timeout=30)


class Hosts:
    def __init__(self, binary, folder):
        self.binary, self.folder, self.processes = binary, folder, {}
        bridge("up")
        for host, address in ADDRESSES.items():
            bridge("plug", host, address)
        self.run("dev", "--dir", folder, "--nodes", "4", "--size", "4GiB", "--", "true")
        bridge("readdress", folder)
        for node in NODES:
            self.start_node(node)
        self.heal()
        self.run("fs", "create", "coded", "--protection", FILESYSTEMS["coded"])
        for client in CLIENTS:
            for name in FILESYSTEMS:
                path = self.mount(client, name)
                path.mkdir()
                self.start(client, path.name, "mount", name, path, "--config", self.config)
                wait_for(path, path.is_mount)

    @property
    def config(self):
        return self.folder / "client.toml"

    def mount(self, client, filesystem):
        return self.folder / f"{client}-{filesystem}"

    def run(self, *arguments):
        environment = {**os.environ, "SLUICEFS_CONFIG": str(self.config)}
        command = [self.binary, *arguments]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
        assert done.returncode == 0, f"{arguments}: {done.stdout}{done.stderr}"
        return done.stdout

    def start(self, host, name, *arguments):
        with (self.folder / f"{name}.log").open("a") as log:
            command = ["nsenter", f"--net=/run/netns/{host}", self.binary, *arguments]
            self.processes[name] = subprocess.Popen(command, stdout=log, stderr=log)

    def start_node(self, node):
        self.start(node, node, "node", "--config", self.folder / node / "node.toml")

    def server_of(self, client, filesystem):
        pid = self.processes[self.mount(client, filesystem).name].pid
        return int(Path(f"/proc/{pid}/task/{pid}/children").read_text().split()[-1])

    def heal(self):
        """Returns the status, once every chunk has its full protection."""
        return json.loads(self.run("status", "--json", "--wait", "120s"))

    def cut(self, sender, receiver):
        """The packets go to nobody, and the sender is not told."""
        entry = f"{ADDRESSES[receiver]} lladdr {NOBODY} dev eth0 nud permanent"
        ip(f"-n {sender} neigh replace {entry}")

    def mend(self, sender, receiver):
        ip(f"-n {sender} neigh del {ADDRESSES[receiver]} dev eth0")

    def stop(self):
        for process in reversed(self.processes.values()):
            process.terminate()
            try:
                process.wait(20)
            except subprocess.TimeoutExpired:
                process.kill()
