//! Saves a checkpoint so that its name never shows a part of it, and reads it back.
//! Run it with: sluicefs dev -- cargo run -p sluicefs-client --example files

use sluicefs_client::library::Connection;

/// Needs `SLUICEFS_CONFIG`.
pub fn main() -> sluicefs_client::Result<()> {
    let fs = Connection::connect("default")?;
    let weights = vec![7; 10 << 20];

    let draft = fs.create("weights.tmp")?;
    draft.write_at(0, &weights)?;
    draft.close()?;
    fs.rename("weights.tmp", "weights")?;

    let mut found = vec![0; weights.len()];
    assert_eq!(fs.open("weights")?.read_at(0, &mut found)?, weights.len());
    assert!(found == weights);
    fs.remove_file("weights")
}
