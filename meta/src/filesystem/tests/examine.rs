//! What `fsck` is told of a file's records.

use super::*;
use crate::table::Writer;

fn fault(rig: &Rig) -> String {
    let page: Examination =
        rig.ask(Question::Examine(Examine { directory: ROOT, after: 0 })).unwrap();
    page.entries[0].fault.clone()
}

#[test]
fn each_lost_record_and_each_wrong_count_of_a_file_is_named() {
    let mut rig = Rig::new();
    let file = rig.file(ROOT, "f");
    let stripe = rig.write(file, 0, 100).unwrap();
    assert_eq!(fault(rig.by(&SUPERUSER)), "");
    let (sound, inode) = (rig.rows.clone(), rig.stat(file).unwrap());
    let mut check = |words: &str, damage: &dyn Fn(&mut Writer) -> sluicefs_raft::Result<()>| {
        rig.rows = sound.clone();
        damage(&mut Writer::new(&mut rig.rows, 1, 0)).unwrap();
        assert!(fault(&rig).contains(words), "{words}: {}", fault(&rig));
    };
    check("inode is gone", &|rows| rows.delete(&keys::inode(file)));
    check("a lookup finds", &|rows| rows.delete(&keys::entry(ROOT, b"f")));
    check("outside every live stripe", &|rows| rows.delete(&keys::stripes().number(stripe)));
    check("a stripe does not know", &|rows| rows.delete_all(&keys::references(stripe).all()));
    for (words, wrong) in [
        ("due to be freed", Inode { orphaned_at: 1, ..inode.clone() }),
        ("does not know of this name", Inode { parent: 77, ..inode.clone() }),
        ("pass its end", Inode { size: 99, ..inode.clone() }),
        ("that its inode counts", Inode { stored_bytes: 99, ..inode.clone() }),
    ] {
        check(words, &|rows| rows.put(&keys::inode(file), &wrong));
    }
}
