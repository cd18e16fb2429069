//! `sluicefs volume` and `sluicefs target`, with this project's own host. The guest has Linux's.

use std::fs;
use std::net::{SocketAddr, TcpListener};

use rustix::process::Signal;
use serde_json::Value;
use sluicefs_fabric::{BlockError, BlockHost, DeviceAddress, HostOptions, Objects};
use sluicefs_proto::id::DeviceId;
use sluicefs_proto::nvme::Nqn;
use sluicefs_target::{Drive, FormatOptions};

use crate::rig::{MIB, Rig, assert_same, pattern, proc_field, wait_for};

pub const HOST: &str = "nqn.2026-01.org.example:host";
const SECRET: &str = "DHHC-1:00:AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAACtVQoZ:";

pub fn connect(address: SocketAddr, nqn: &str) -> Result<BlockHost, BlockError> {
    let connect_timeout = std::time::Duration::from_secs(30);
    let options = HostOptions { host_nqn: Nqn::new(HOST), connect_timeout, ..Default::default() };
    BlockHost::connect(address, nqn, 1, options)
}

/// Makes a volume of 8 MiB for [`HOST`], and returns where it is.
pub fn create(rig: &Rig, name: &str, flags: &[&str]) -> (SocketAddr, String) {
    let create = ["volume", "create", name, "--size", "8M", "--allow-host", HOST];
    let made = rig.json(&[&create, flags].concat());
    let address = format!("{}:{}", made["address"].as_str().unwrap(), made["port"]);
    (address.parse().unwrap(), made["nqn"].as_str().unwrap().into())
}

pub fn contents(host: &mut BlockHost) -> Vec<u8> {
    let mut bytes = vec![1; 8 * MIB];
    host.read(0, &mut bytes).unwrap();
    bytes
}

/// Starts a target on a free port, and returns that with the NQN of its volume `disk`.
pub fn start_target(rig: &mut Rig, flags: &[&str]) -> (SocketAddr, String) {
    // No outgoing connection takes a port on this address, so the port stays free.
    let address = TcpListener::bind("127.0.0.2:0").unwrap().local_addr().unwrap();
    rig.start_with(rig.command(&[&["target", "--listen", &address.to_string()], flags].concat()));
    let said = rig.text("out");
    (
        address,
        said.lines().find_map(|line| line.strip_prefix("volume disk is ")).unwrap_or("").into(),
    )
}

fn listed(rig: &Rig) -> Vec<Value> {
    serde_json::from_slice(&rig.run(&["volume", "list", "--json"])).unwrap()
}

#[test]
fn a_volume_is_served_through_sweeps_and_with_no_quorum_and_its_space_comes_back() {
    let mut rig = Rig::started(&["--size", "64M"]);
    let (address, nqn) = create(&rig, "disk", &["--node", "2"]);
    let (mut host, data) = (connect(address, &nqn).unwrap(), pattern(1, 8 * MIB));
    assert_same(&contents(&mut host), &[0; MIB].repeat(8));
    host.write(0, &data).and_then(|()| host.flush()).unwrap();

    rig.kill_nodes(&[1, 2, 3]);
    rig.start_nodes(&[2], &[]);
    assert_same(&contents(&mut connect(address, &nqn).unwrap()), &data);
    rig.restart_nodes(&[1, 3]);
    rig.put("file", &data);
    assert_same(&contents(&mut connect(address, &nqn).unwrap()), &data);
    let [row] = &listed(&rig)[..] else { panic!("not one volume") };
    assert_eq!([&row["name"], &row["state"], &row["nqn"]], ["disk", "ready", &nqn]);

    let used = || rig.status()["nodes"][1]["devices"][0]["used_bytes"].as_u64().unwrap();
    wait_for("both to be counted", || (used() > 16 << 20).then_some(()));
    rig.run(&["volume", "delete", "disk"]);
    assert!(listed(&rig).is_empty() && connect(address, &nqn).is_err());
    wait_for("the space", || (used() < 9 << 20).then_some(()));
    assert_same(&rig.get("file"), &data);
}

#[test]
fn a_change_waits_for_a_node_that_is_down_and_secrets_are_never_shown() {
    let mut rig = Rig::started(&["--size", "64M"]);
    let (address, nqn) = create(&rig, "disk", &["--node", "3"]);
    fs::write(rig.path("key"), format!("{SECRET}\r\n")).unwrap();
    rig.kill_nodes(&[3]);
    let update = ["volume", "update", "disk", "--allow-any-host", "--host-secret", "key"];
    rig.assert_refused(&update, &["node 3 is down", "when it is back"]);
    rig.restart_nodes(&[3]);
    wait_for("the secret to apply", || {
        connect(address, &nqn).err().filter(|error| error.to_string().contains("authentication"))
    });
    rig.assert_refused(&update[..4], &["has a secret", "--no-secret"]);
    let shown = rig.say(&["volume", "list"]) + &rig.say(&["volume", "list", "--json"]);
    assert!(shown.contains("any, by secret"), "{shown}");
    assert!(!(shown + &rig.text("d/node3/log")).contains("AAAA"));
    rig.run(&[&update[..4], &["--no-secret"]].concat());
    assert_eq!(listed(&rig)[0]["transports"], serde_json::json!(["tcp"]));
    connect(address, &nqn).unwrap();
}

#[test]
fn a_volume_whose_device_is_missing_is_not_forgotten() {
    let mut rig = Rig::started(&["--size", "64M"]);
    let (address, nqn) = create(&rig, "disk", &["--node", "3"]);
    let (device, aside) = (rig.path("d/node3/device0"), rig.path("aside"));
    let settings: toml::Table = rig.text("d/node3/node.toml").parse().unwrap();
    let cluster = u128::from_str_radix(settings["cluster"].as_str().unwrap(), 16).unwrap();
    rig.kill_nodes(&[3]);
    fs::rename(&device, &aside).unwrap();
    Drive::format(&device, &FormatOptions { cluster, create_bytes: Some(64 << 20), force: false })
        .unwrap();
    rig.restart_nodes(&[3]);
    // Until it reports its new device, its old report stands.
    rig.fresh_status();
    rig.assert_refused(&["volume", "delete", "disk"], &["device", "is missing"]);
    assert_eq!(listed(&rig).len(), 1);

    rig.kill_nodes(&[3]);
    fs::rename(&aside, &device).unwrap();
    rig.restart_nodes(&[3]);
    rig.run(&["volume", "delete", "disk"]);
    assert!(listed(&rig).is_empty() && connect(address, &nqn).is_err());
}

#[test]
fn mistakes_are_named_and_leave_no_volume() {
    let rig = Rig::started(&["--size", "64M"]);
    create(&rig, "taken", &[]);
    fs::write(rig.path("torn"), SECRET.replace("tVQ", "tVR")).unwrap();
    for (flags, words) in [
        (&["taken", "--size", "1M"][..], &["taken", "exists"][..]),
        (&["a b", "--size", "1M"], &["a b", "letters"]),
        (&["v", "--size", "0"], &["empty"]),
        (&["v", "--size", "1G"], &["1.0 GiB free", "--size"]),
        (&["v", "--size", "1M", "--node", "9"], &["node 9"]),
        (&["v", "--size", "1M", "--allow-host", "gpu-01"], &["gpu-01", "hostnqn"]),
        (&["v", "--size", "1M", "--host-secret", "torn"], &["torn", "checksum"]),
        (&["v", "--size", "1M", "--host-secret", SECRET], &["in place of a file"]),
    ] {
        rig.assert_refused(&[&["volume", "create", "--allow-host", HOST], flags].concat(), words);
    }
    rig.assert_refused(&["volume", "delete", "v"], &["\"v\"", "volume list"]);
    rig.assert_refused(&["volume", "delete", ""], &["empty"]);
    assert_eq!(listed(&rig).len(), 1);
}

#[test]
fn a_standalone_target_keeps_its_volumes_and_objects_and_spares_other_data() {
    let mut rig = Rig::new();
    let (data, secret) = (pattern(1, 8 * MIB), "s".repeat(32));
    fs::write(rig.path("secret"), &secret).unwrap();
    let usual = ["--device", "device", "--object-secret", "secret"];
    let first = ["--device-size", "32M", "--volume", "disk=8M", "--allow-host", HOST];
    let objects = |rig: &Rig, target| {
        let id = u64::from_str_radix(rig.text("out").split(' ').nth(1).unwrap(), 16).unwrap();
        let device = DeviceAddress { target, device: DeviceId(id) };
        Objects::new(device, secret.as_bytes(), HostOptions::default()).unwrap()
    };
    let (address, nqn) = start_target(&mut rig, &[&usual[..], &first].concat());
    let mut host = connect(address, &nqn).unwrap();
    host.write(0, &data).and_then(|()| host.flush()).unwrap();
    objects(&rig, address).put(9, b"object").unwrap();
    rig.stop_with(Signal::KILL);

    let (address, again) = start_target(&mut rig, &usual);
    assert_same(&contents(&mut connect(address, &again).unwrap()), &data);
    assert_eq!((again, objects(&rig, address).get(9, 2..6).unwrap()), (nqn, b"ject".to_vec()));
    assert!(rig.stop_with(Signal::TERM).success());

    fs::write(rig.path("foreign"), pattern(2, 32 * MIB)).unwrap();
    let twin = ["--device", "twin", "--device-size", "32M", "--volume", "disk=8M"];
    start_target(&mut rig, &twin);
    rig.stop_with(Signal::TERM);
    for (flags, words) in [
        ("--device foreign", &["foreign", "--force"][..]),
        ("--device device --volume disk=9M --allow-any-host", &["disk", "size"]),
        ("--device device --allow-any-host", &["--volume"]),
        ("--device device --delete-volume disk --volume disk=1G --allow-any-host", &["not fit"]),
        ("--device device --device twin --volume disk=8M --allow-any-host", &["both hold"]),
        ("--device device --memory 32M", &["--memory"]),
        ("--memory 900T", &["of RAM"]),
        ("--memory 32M --buffer-memory 1M", &["16 MiB"]),
    ] {
        let line = format!("target --listen {address} {flags}");
        rig.assert_refused(&line.split(' ').collect::<Vec<_>>(), words);
    }
    assert_same(&fs::read(rig.path("foreign")).unwrap(), &pattern(2, 32 * MIB));
    assert_eq!(start_target(&mut rig, &["--device", "device", "--delete-volume", "disk"]).1, "");
}

#[test]
fn a_reactor_runs_on_the_core_that_it_is_given() {
    let mut rig = Rig::new();
    let allowed = proc_field("/proc/self/status", "Cpus_allowed_list");
    let core = allowed.rsplit([',', '-']).next().unwrap();
    start_target(&mut rig, &["--memory", "32M", "--cores", core]);
    let threads = fs::read_dir(format!("/proc/{}/task", rig.dev_pid())).unwrap();
    let files = threads.map(|thread| format!("{}/status", thread.unwrap().path().display()));
    let reactors = files.filter(|file| proc_field(file, "Name").starts_with("reactor"));
    assert_eq!(Vec::from_iter(reactors.map(|file| proc_field(&file, "Cpus_allowed_list"))), [core]);
}
