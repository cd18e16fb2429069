use sluicefs_proto::limits::{MAX_FILE_EXTENTS, MAX_LINKS};

use super::*;
use crate::table::Writer;

fn link(inode: u64, parent: u64, name: &str) -> Kind {
    Kind::Link(Link { inode, parent, name: name.into() })
}

#[test]
fn a_file_counts_once_and_lives_until_its_last_name_goes() {
    let mut rig = Rig::new();
    let [one, two] = ["one", "two"].map(|name| rig.directory(ROOT, name));
    let file = rig.file(one, "first");
    rig.write(file, 0, 100).unwrap();
    for name in ["second", "third"] {
        rig.run(link(file, two, name)).unwrap();
    }
    assert_eq!(rig.run(link(one, two, "folder")), Err(Code::NotPermitted));
    assert_eq!([one, two].map(|it| rig.tree_usage(it)), [(100, 1), (0, 0)]);

    // Two names of one file: nothing happens.
    rig.rename((two, "second"), (two, "third")).unwrap();
    rig.unlink(one, "first").unwrap();
    assert_eq!([one, two].map(|it| rig.tree_usage(it)), [(0, 0), (100, 1)]);
    rig.rename((two, "second"), (ROOT, "moved")).unwrap();
    rig.unlink(two, "third").and(rig.rmdir(ROOT, "two")).unwrap();
    assert_eq!(rig.stat(file).map(|it| (it.links, it.parent)), Ok((1, ROOT)));
    rig.unlink(ROOT, "moved").unwrap();
    assert_eq!(rig.run(link(file, ROOT, "back")), Err(Code::NotFound));
}

#[test]
fn a_file_takes_only_so_many_links_and_extents() {
    let mut rig = Rig::new();
    let file = rig.file(ROOT, "file");
    let commit = Kind::Commit(rig.commit(file, &[(Some(0), 1)]));
    let batch = rig.batch([link(file, ROOT, "more"), commit]);
    // The counts are forged, which the rig's audit would refuse.
    let full = Inode { links: MAX_LINKS, extents: MAX_FILE_EXTENTS, ..rig.stat(file).unwrap() };
    Writer::new(&mut rig.rows, 1, 0).put(&keys::inode(file), &full).unwrap();
    let command = FilesystemCommand { unix_ns: 0, change: Some(Change::Batch(batch)) };
    let reply = apply(&mut rig.rows, rig.index + 1, &command.encode_to_vec()).unwrap();
    let outcomes = typed::<Outcomes>(decode_answer(&reply)).unwrap().outcomes;
    let codes: Vec<_> = outcomes.iter().flat_map(|it| &it.failure).map(Failure::code).collect();
    assert_eq!(codes, [Code::TooManyLinks, Code::FileTooLarge]);
}
