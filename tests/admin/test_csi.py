"""The CSI driver, over its socket. Two of its processes stand for two machines.

With CSI_PROTO naming the specification's own csi.proto, the client is built from that.
"""

import contextlib
import errno
import os
import re
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest
from google.protobuf import descriptor_pb2, descriptor_pool, json_format, message_factory
from waiting import wait_for

OFFICIAL = os.environ.get("CSI_PROTO")
PROTO = Path(OFFICIAL or Path(__file__).parents[2] / "csi/schema/csi.proto")
MIB = 1 << 20
NUMBERS = {
    "CONTROLLER_SERVICE": 1,
    "ONLINE": 1,
    "CREATE_DELETE_VOLUME": 1,
    "EXPAND_VOLUME": 9,
    "STAGE_UNSTAGE_VOLUME": 1,
    "GET_VOLUME_STATS": 2,
    "MULTI_NODE_READER_ONLY": 3,
    "MULTI_NODE_MULTI_WRITER": 5,
    "BYTES": 1,
    "INODES": 2,
}
# The driver's schema has one message for several of the specification's.
SHARED_NAMES = {"mode": "number"} | dict.fromkeys(
    ["staging_target_path", "target_path", "volume_path"], "path"
)
WRITERS = {"mount": {}, "access_mode": {"mode": NUMBERS["MULTI_NODE_MULTI_WRITER"]}}
READERS = {"mount": {}, "access_mode": {"mode": NUMBERS["MULTI_NODE_READER_ONLY"]}}
BLOCK = {"block": {}, "access_mode": WRITERS["access_mode"]}


def spell(descriptor, value):
    if isinstance(value, list):
        return [spell(descriptor, item) for item in value]
    if descriptor is None or descriptor.GetOptions().map_entry:
        return value
    known = descriptor.fields_by_name
    named = {key if key in known else SHARED_NAMES[key]: item for key, item in value.items()}
    return {key: spell(known[key].message_type, item) for key, item in named.items()}


def kinds(capabilities):
    """Each one's variant, and the number in it."""
    variants = [it.ListFields()[0] for it in capabilities.capabilities]
    return [(field.name, inner.ListFields()[0][1]) for field, inner in variants]


@contextlib.contextmanager
def refused(code):
    with pytest.raises(grpc.RpcError) as raised:
        yield
    assert raised.value.code().name == code, raised.value.details()
    assert raised.value.details()


class Driver:
    def __init__(self, cluster, methods, *flags):
        self.cluster, self.methods = cluster, methods
        self.folder = Path(tempfile.mkdtemp(dir=cluster.folder))
        self.folder.chmod(0o755)
        subprocess.run(["mount", "--bind", "--make-shared", self.folder, self.folder], check=True)
        self.socket = self.folder / "csi.sock"
        self.command = [cluster.binary, "csi", f"--endpoint=unix://{self.socket}", *flags]
        self.start()

    def start(self):
        # As in a container, its mounts reach these tests only by propagation.
        apart = ["unshare", "--mount", "--propagation=unchanged"]
        self.process = subprocess.Popen([*apart, *self.command])
        # The authority is the one that a kubelet and the sidecars send.
        options = {"grpc.default_authority": "localhost", "grpc.initial_reconnect_backoff_ms": 100}
        self.channel = grpc.insecure_channel(f"unix:{self.socket}", list(options.items()))
        grpc.channel_ready_future(self.channel).result(60)

    def stop(self, how=signal.SIGTERM):
        self.channel.close()
        self.process.send_signal(how)
        return self.process.wait(60)

    def call(self, method, /, **fields):
        found = self.methods[method]
        asked, answer = map(message_factory.GetMessageClass, [found.input_type, found.output_type])
        request = json_format.ParseDict(spell(found.input_type, fields), asked())
        stub = self.channel.unary_unary(f"/{found.containing_service.full_name}/{method}")
        return answer.FromString(stub(request.SerializeToString(), timeout=60))

    def create(self, name, size=16 * MIB, **fields):
        usual = {"capacity_range": {"required_bytes": size}, "volume_capabilities": [WRITERS]}
        return self.call("CreateVolume", name=name, **usual | fields).volume

    def delete(self, volume):
        """As the provisioner does, it asks again while the last mount is ending."""

        def is_deleted():
            try:
                return self.call("DeleteVolume", volume_id=volume) is not None
            except grpc.RpcError as error:
                assert error.code().name == "FAILED_PRECONDITION", error

        wait_for("a deletion", is_deleted)

    def expand(self, volume, size):
        sizes = {"required_bytes": size}
        return self.call("ControllerExpandVolume", volume_id=volume, capacity_range=sizes)

    def stage(self, volume, use=WRITERS):
        (self.folder / "staged").mkdir(exist_ok=True)
        self.call("NodeStageVolume", **self.staging(volume), volume_capability=use)

    def staging(self, volume):
        return {"volume_id": volume, "staging_target_path": f"{self.folder}/staged"}

    def publish(self, volume, pod, use=WRITERS, readonly=False):
        fields = {"target_path": f"{self.folder}/{pod}", "readonly": readonly}
        self.call("NodePublishVolume", **self.staging(volume), volume_capability=use, **fields)
        return self.folder / pod

    def withdraw(self, volume, *pods):
        for pod in pods:
            self.call("NodeUnpublishVolume", volume_id=volume, target_path=f"{self.folder}/{pod}")
            assert not (self.folder / pod).exists()
        self.call("NodeUnstageVolume", **self.staging(volume))
        assert self.mounts() == []

    def mounts(self):
        points = [line.split()[1] for line in Path("/proc/mounts").read_text().splitlines()]
        return [Path(it).name for it in points if Path(it).parent == self.folder]

    def daemons(self):
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if f"{self.folder}/staged" in (process / "cmdline").read_text():
                    yield int(process.name)


@pytest.fixture(scope="module")
def methods(tmp_path_factory):
    if OFFICIAL:
        for name, number in NUMBERS.items():
            assert re.search(rf"\b{name} = {number};", PROTO.read_text())
    built, pool = tmp_path_factory.mktemp("csi") / "schema", descriptor_pool.DescriptorPool()
    protoc = [sys.executable, "-m", "grpc_tools.protoc", "--include_imports", f"-o{built}"]
    subprocess.run([*protoc, f"-I{PROTO.parent}", PROTO.name], check=True)
    for file in descriptor_pb2.FileDescriptorSet.FromString(built.read_bytes()).file:
        pool.Add(file)
    services = [pool.FindServiceByName(f"csi.v1.{it}") for it in ["Identity", "Controller", "Node"]]
    return {method.name: method for service in services for method in service.methods}


@pytest.fixture
def drivers(cluster, methods):
    started = []

    def start(*flags):
        started.append(Driver(cluster, methods, *flags))
        return started[-1]

    yield start
    for driver in started:
        for name in driver.mounts():
            subprocess.run(["umount", "--lazy", driver.folder / name], timeout=30)
        assert driver.stop() == 0 and not driver.socket.exists()
        subprocess.run(["umount", "--lazy", driver.folder], check=True, timeout=30)


@pytest.fixture
def driver(drivers):
    return drivers("--node-name=first")


@pytest.fixture
def volume(driver, request):
    made = driver.create(request.node.name).volume_id
    yield made
    driver.delete(made)


def filesystems(cluster):
    return {it["name"]: it for it in cluster.json("fs", "list")}


def test_it_says_what_it_is(driver, cluster):
    info = driver.call("GetPluginInfo")
    assert info.name == "csi.sluicefs.org"
    assert info.vendor_version in cluster.run("--version").stdout.split()
    assert driver.call("NodeGetInfo").node_id == "first"
    assert driver.call("Probe").ByteSize() == 0
    assert kinds(driver.call("GetPluginCapabilities")) == [
        ("service", NUMBERS["CONTROLLER_SERVICE"]),
        ("volume_expansion", NUMBERS["ONLINE"]),
    ]
    for method, names in [
        ("ControllerGetCapabilities", ["CREATE_DELETE_VOLUME", "EXPAND_VOLUME"]),
        ("NodeGetCapabilities", ["STAGE_UNSTAGE_VOLUME", "GET_VOLUME_STATS"]),
    ]:
        assert kinds(driver.call(method)) == [("rpc", NUMBERS[name]) for name in names]
    with pytest.raises(grpc.RpcError, match="UNIMPLEMENTED"):
        driver.channel.unary_unary("/csi.v1.Controller/CreateSnapshot")(b"", timeout=60)
    assert driver.socket.stat().st_mode & 0o777 == 0o600
    assert "in use" in cluster.run(*driver.command[1:], check=False).stderr


def test_two_machines_share_a_volume_and_every_call_can_be_repeated(driver, drivers, cluster):
    parameters = {"protection": "2+1", "csi.storage.k8s.io/pvc/name": "shared"}
    made, again = (driver.create("pvc-shared", parameters=parameters) for _ in range(2))
    assert made == again and made.capacity_bytes == 16 * MIB
    assert filesystems(cluster)["pvc-shared"]["protection"] == "2+1"
    volume, other = made.volume_id, drivers()
    for machine in [driver, other] * 2:
        machine.stage(volume)
        machine.publish(volume, "pod")
        assert machine.mounts() == ["staged", "pod"]
    here, there = driver.folder / "pod", other.folder / "pod"
    subprocess.run(["sh", "-c", f"echo one >{here}/file"], user=1234, check=True, timeout=60)
    with open(there / "file", "a") as file:
        file.write("two\n")
    assert (here / "file").read_text() == "one\ntwo\n"

    with pytest.raises(OSError) as full, open(here / "large", "wb") as file:
        file.write(os.urandom(24 * MIB))
        os.fsync(file)
    assert full.value.errno in (errno.EDQUOT, errno.ENOSPC)
    for size in [64, 64, 32]:
        assert driver.expand(volume, size * MIB).capacity_bytes == 64 * MIB
    (here / "large").write_bytes(os.urandom(24 * MIB))

    def usage():
        answer = other.call("NodeGetVolumeStats", volume_id=volume, volume_path=str(there))
        return {it.unit: it for it in answer.usage}

    wait_for("the new size", lambda: usage()[NUMBERS["BYTES"]].used // MIB == 24)
    assert usage()[NUMBERS["BYTES"]].total == 64 * MIB
    assert usage()[NUMBERS["INODES"]].used in (2, 3)

    with refused("FAILED_PRECONDITION"):
        driver.call("DeleteVolume", volume_id=volume)
    for machine in [driver, other] * 2:
        machine.withdraw(volume, "pod")
    driver.delete(volume)
    driver.call("DeleteVolume", volume_id=volume)
    assert "pvc-shared" not in filesystems(cluster)
    wait_for("the daemons' end", lambda: not [*driver.daemons(), *other.daemons()])


def test_readers_see_what_a_writer_wrote_and_cannot_write(driver, drivers, volume):
    other = drivers()
    driver.stage(volume)
    other.stage(volume, READERS)
    (driver.publish(volume, "writer") / "file").write_text("data")
    for pod in [
        driver.publish(volume, "by-flag", readonly=True),
        driver.publish(volume, "by-mode", READERS),
        other.publish(volume, "reader", READERS),
    ]:
        assert (pod / "file").read_text() == "data"
        with pytest.raises(OSError, match="Read-only"):
            (pod / "file").write_text("other")
    (driver.folder / "writer/file").unlink()
    with refused("ALREADY_EXISTS"):
        driver.publish(volume, "by-flag")
    with refused("ALREADY_EXISTS"):
        driver.publish(volume, "writer", readonly=True)
    with refused("ALREADY_EXISTS"):
        other.stage(volume)
    driver.withdraw(volume, "writer", "by-flag", "by-mode")
    other.withdraw(volume, "reader")


def test_mounts_outlive_the_driver_and_dead_ones_are_made_again(driver, volume, cluster):
    driver.stage(volume)
    old = driver.publish(volume, "old")
    driver.stop(signal.SIGKILL)
    (old / "file").write_text("kept")
    driver.start()
    driver.stage(volume)
    assert driver.mounts() == ["staged", "old"]

    # As when the driver's pod is deleted.
    for pid in sorted(driver.daemons()):
        os.kill(pid, signal.SIGKILL)
    wait_for("the daemons' end", lambda: not list(driver.daemons()))
    with pytest.raises(OSError):
        os.statvfs(old)
    assert (driver.publish(volume, "new") / "file").read_text() == "kept"
    driver.withdraw(volume, "old", "new")
    # The dead mount's session would hold a deletion up until it had expired.
    cluster.run("fs", "delete", volume.split(":")[0], "--yes", "--force")


def test_an_old_id_never_names_a_later_volume(driver, cluster):
    old = driver.create("pvc-reused").volume_id
    driver.delete(old)
    new = driver.create("pvc-reused").volume_id
    driver.call("DeleteVolume", volume_id=old)
    assert "pvc-reused" in filesystems(cluster)
    with refused("NOT_FOUND"):
        driver.stage(old)
    driver.delete(new)


def test_rival_calls_make_one_volume_whatever_its_name(driver, cluster):
    def create(_):
        try:
            return driver.create("a name: / with \N{SNOWMAN}" + "x" * 100).volume_id
        except grpc.RpcError as error:
            return error.code().name

    before = filesystems(cluster)
    with ThreadPoolExecutor(8) as pool:
        aborted, volume = sorted(set(pool.map(create, range(8))))
    assert aborted == "ABORTED"
    assert filesystems(cluster).keys() - before.keys() == {volume.split(":")[0]}
    driver.delete(volume)


def test_the_controller_refuses_with_the_codes_of_the_specification(driver, volume, cluster):
    before = filesystems(cluster).keys()
    for name, fields in [
        ("", {}),
        ("new", {"volume_capabilities": []}),
        ("new", {"volume_capabilities": [{"mount": {}}]}),
        ("new", {"volume_capabilities": [WRITERS, BLOCK]}),
        ("new", {"volume_capabilities": [WRITERS | {"mount": {"fs_type": "ext4"}}]}),
        ("new", {"size": -1}),
        ("new", {"parameters": {"protektion": "3x"}}),
        ("new", {"parameters": {"protection": "many"}}),
        ("new", {"parameters": {"protection": "8+2"}}),
        ("new", {"mutable_parameters": {"a": "b"}}),
        ("new", {"volume_content_source": {}}),
    ]:
        with refused("INVALID_ARGUMENT"):
            driver.create(name, **fields)
    with refused("OUT_OF_RANGE"):
        driver.create("new", capacity_range={"required_bytes": 2, "limit_bytes": 1})
    for fields in [{"size": 32 * MIB}, {"parameters": {"protection": "2x"}}]:
        with refused("ALREADY_EXISTS"):
            driver.create(volume.split(":")[0], **fields)
    assert filesystems(cluster).keys() == before

    for method, fields in [
        ("DeleteVolume", {}),
        ("ValidateVolumeCapabilities", {"volume_id": volume}),
        ("ControllerExpandVolume", {"volume_id": volume}),
        ("ControllerExpandVolume", {"capacity_range": {"required_bytes": 1}}),
    ]:
        with refused("INVALID_ARGUMENT"):
            driver.call(method, **fields)
    with refused("NOT_FOUND"):
        driver.expand("absent", MIB)
    driver.call("DeleteVolume", volume_id="never made")

    def validate(volume, *uses):
        return driver.call(
            "ValidateVolumeCapabilities", volume_id=volume, volume_capabilities=list(uses)
        )

    assert len(validate(volume, WRITERS, READERS).confirmed.volume_capabilities) == 2
    answer = validate(volume, BLOCK)
    assert not answer.HasField("confirmed") and "Filesystem" in answer.message
    with refused("NOT_FOUND"):
        validate("absent", WRITERS)


def test_the_node_refuses_with_the_codes_of_the_specification(driver, volume):
    staging, use = driver.staging(volume), {"volume_capability": WRITERS}
    pod = {"volume_id": volume, "target_path": f"{driver.folder}/pod"}
    for code, method, fields in [
        ("INVALID_ARGUMENT", "NodeStageVolume", staging),
        ("INVALID_ARGUMENT", "NodeStageVolume", staging | use | {"volume_id": ""}),
        ("INVALID_ARGUMENT", "NodeStageVolume", staging | use | {"staging_target_path": "here"}),
        ("NOT_FOUND", "NodeStageVolume", staging | use | {"volume_id": "absent"}),
        ("FAILED_PRECONDITION", "NodeStageVolume", staging | {"volume_capability": BLOCK}),
        ("INVALID_ARGUMENT", "NodePublishVolume", staging | use),
        ("INVALID_ARGUMENT", "NodePublishVolume", staging | pod),
        ("FAILED_PRECONDITION", "NodePublishVolume", pod | use),
        ("FAILED_PRECONDITION", "NodePublishVolume", staging | pod | use),
        ("NOT_FOUND", "NodePublishVolume", staging | pod | use | {"volume_id": "absent"}),
        ("INVALID_ARGUMENT", "NodeUnpublishVolume", {"volume_id": volume}),
        ("INVALID_ARGUMENT", "NodeUnstageVolume", {"volume_id": volume}),
        ("INVALID_ARGUMENT", "NodeGetVolumeStats", {"volume_id": volume}),
        ("NOT_FOUND", "NodeGetVolumeStats", {"volume_id": volume, "volume_path": "/tmp"}),
    ]:
        with refused(code):
            driver.call(method, **fields)
    with refused("INVALID_ARGUMENT"):
        driver.stage(volume, WRITERS | {"mount": {"mount_flags": ["no_such_option"]}})
    assert driver.mounts() == []

    # A volume that is written by hand has a filesystem's name for its id.
    log = driver.folder / "log"
    driver.stage("default", WRITERS | {"mount": {"mount_flags": ["noatime", f"log={log}"]}})
    assert log.exists()
    with refused("ALREADY_EXISTS"):
        driver.stage(volume)
    with refused("FAILED_PRECONDITION"):
        driver.call("NodeUnstageVolume", **staging)
    driver.withdraw("default")


def test_a_token_of_one_filesystem_mounts_it_and_makes_no_volume(drivers, cluster, tmp_path):
    cluster.run("token", "create", "default", f"--output={tmp_path}/client.toml")
    driver = drivers(f"--config={tmp_path}/client.toml")
    with refused("PERMISSION_DENIED"):
        driver.create("new")
    driver.stage("default")
    assert driver.publish("default", "pod").is_mount()
    driver.withdraw("default", "pod")
