//! Wireshark's own dissector reads what goes over the wire.

use std::collections::BTreeSet;
use std::fs::File;

use rustix::process::Signal;

use crate::rig::{MIB, Rig, Running, assert_same, pattern, signal, wait_for};
use crate::{machine, volumes};

#[test]
fn tshark_decodes_file_and_volume_traffic_with_nothing_malformed() {
    if !(machine::is_root() && machine::can_run(&["tshark", "--version"])) {
        return;
    }
    let mut rig = Rig::started(&["--nodes", "1", "--size", "64M"]);
    rig.configure("d/client.toml", "traffic_class = 40");
    rig.reconfigure(&[1], |_| "traffic_class = 104".into());
    let (address, nqn) = volumes::create(&rig, "disk", &[]);
    let (filter, log) = (format!("tcp port {}", address.port()), File::create(rig.path("log")));
    let mut dumpcap =
        rig.program("dumpcap", &["-i", "lo", "-B", "64", "-f", &filter, "-w", "capture"]);
    let mut dumpcap = Running(dumpcap.stderr(log.unwrap()).spawn().unwrap());
    wait_for("the capture to start", || rig.text("log").contains("File: ").then_some(()));

    for (name, bytes) in [("small", 5000), ("large", MIB / 4 + 3)] {
        rig.put(name, &pattern(1, bytes));
        assert_same(&rig.get(name), &pattern(1, bytes));
    }
    let mut host = volumes::connect(address, &nqn).unwrap();
    for bytes in [4096, MIB / 4] {
        host.write(0, &pattern(2, bytes)).and_then(|()| host.read(0, &mut vec![0; bytes])).unwrap();
    }
    host.flush().unwrap();

    let ports = format!("nvme-tcp.subsystem_ports:{}", address.port());
    let protocol = format!("tcp.port=={},nvme-tcp", address.port());
    let shown = |filter: &str, field: &str| -> BTreeSet<String> {
        let mut tshark =
            rig.program("tshark", &["-r", "capture", "-Y", filter, "-T", "fields", "-e", field]);
        for option in [
            &ports,
            "nvme-tcp.check_hdgst:TRUE",
            "nvme-tcp.check_ddgst:TRUE",
            "tcp.reassemble_out_of_order:TRUE",
        ] {
            tshark.args(["-o", option]);
        }
        tshark.args(["-d", &protocol]);
        let output = rig.output(tshark);
        // A capture that is still being written may end in the middle of a packet.
        let said = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.success() || said.contains("cut short"), "{said}");
        let text = String::from_utf8(output.stdout).unwrap();
        text.split([',', '\n']).filter(|value| !value.is_empty()).map(String::from).collect()
    };
    // Flush is the last command, and put, get, write and read are the others.
    let opcodes = ["0x00", "0x81", "0x82", "0x01", "0x02"];
    wait_for("the capture to hold them all", || {
        let seen = shown("nvme-tcp.cmd.qid == 1", "nvme.cmd.opc");
        opcodes.iter().all(|opcode| seen.contains(*opcode)).then_some(())
    });
    signal(dumpcap.0.id(), Signal::INT);
    dumpcap.wait();

    // The keeper's connection may be older than the capture, and so be seen from the middle of a PDU.
    let streams = Vec::from_iter(shown("nvme-tcp.type == 0", "tcp.stream")).join(",");
    let whole = |filter, field| {
        Vec::from_iter(shown(&format!("tcp.stream in {{{streams}}} && ({filter})"), field))
    };
    // ICReq, ICResp, both capsules, data in both directions, and R2T.
    assert_eq!(whole("nvme-tcp", "nvme-tcp.type"), ["0", "1", "4", "5", "6", "7", "9"]);
    assert_eq!(whole("_ws.malformed || _ws.expert.severity == error", "frame.number"), [""; 0]);
    assert_eq!(whole("nvme-tcp", "nvme-tcp.ddgst.status"), ["1"]);
    // A put, and data from the node, each with its sender's class.
    assert_eq!(whole("nvme.cmd.opc == 0x81", "ip.dsfield.dscp"), ["10"]);
    assert_eq!(whole("nvme-tcp.type == 7", "ip.dsfield.dscp"), ["26"]);
}
