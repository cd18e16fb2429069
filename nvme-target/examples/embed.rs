//! Embeds a target in this program, and uses a volume and an object on it over loopback.
//!
//!     cargo run -p sluicefs-target --example embed

use std::error::Error;

use sluicefs_fabric::{BlockHost, DeviceAddress, HostOptions, Objects};
use sluicefs_proto::message::{Access, Volume};
use sluicefs_proto::ticket::TicketKey;
use sluicefs_target::{Drive, Target, TargetConfig};

fn main() -> Result<(), Box<dyn Error>> {
    let secret = b"in a real program, 32 random bytes";
    // `Drive::format` and `Drive::open` take a block device or a file instead.
    let drive = Drive::memory(64 << 20)?;
    let device = drive.id();
    let config = TargetConfig::new("127.0.0.1:0".parse()?, TicketKey::derive(secret));
    let target = Target::start(config, vec![drive])?;

    let access = Some(Access { any_host: true, ..Access::default() });
    let volume =
        Volume { id: 1, name: "scratch".into(), size_bytes: 16 << 20, access, ..Volume::default() };
    target.put_volume(device, &volume)?;
    let options = HostOptions::default();
    let mut disk = BlockHost::connect(target.local_addr(), &volume.nqn(), 1, options.clone())?;
    disk.write(7, &[42; 4096])?;
    disk.flush()?;
    let mut blocks = [1; 8192];
    disk.read(6, &mut blocks)?;
    assert_eq!((blocks[4095], blocks[4096]), (0, 42));
    println!("{} has {} blocks", volume.nqn(), disk.blocks());

    let address = DeviceAddress { target: target.local_addr(), device };
    let mut objects = Objects::new(address, secret, options)?;
    objects.put(5, b"hello, fabric")?;
    assert_eq!(objects.get(5, 7..13)?, b"fabric");
    println!("objects and their lengths: {:?}", objects.list(0)?);
    objects.delete(5)?;
    assert_eq!(objects.list(0)?, []);
    Ok(())
}

#[test]
fn the_example_runs() {
    main().unwrap();
}
