"""Four nodes and two clients, each in a network namespace on one bridge."""

import json
import os
import re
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


class Hosts:
    def __init__(self, binary, folder):
        self.binary, self.folder, self.processes = binary, folder, {}
        self.connect()
        self.run("dev", "--dir", folder, "--nodes", "4", "--size", "4GiB", "--", "true")
        self.move_in()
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

    def connect(self):
        os.makedirs("/run/netns", exist_ok=True)
        subprocess.run(["mount", "-t", "tmpfs", "tmpfs", "/run/netns"], check=True)
        for line in [
            "link set lo up",
            "link add hub up type bridge",
            "addr add 10.77.0.99/24 dev hub",
        ]:
            ip(line)
        for host, address in ADDRESSES.items():
            ip(f"netns add {host}")
            ip(f"link add {host} up master hub type veth peer name eth0 netns {host}")
            for line in [f"addr add {address}/24 dev eth0", "link set eth0 up", "link set lo up"]:
                ip(f"-n {host} {line}")

    def move_in(self):
        """Gives the cluster that `dev` made on loopback the hosts' addresses."""
        for node in NODES:
            path = self.folder / node / "node.toml"
            text = re.sub(r'(?m)^(\d) = ".*"', r'\1 = "10.77.0.\1:7000"', path.read_text())
            path.write_text(re.sub(r"(?m)^fabric = .*", f'fabric = "{ADDRESSES[node]}:4420"', text))
        nodes = json.dumps([f"{ADDRESSES[node]}:7000" for node in NODES])
        self.config.write_text(
            re.sub(r"(?s)nodes = \[.*?\]", f"nodes = {nodes}", self.config.read_text())
        )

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
