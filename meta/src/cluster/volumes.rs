//! The cluster's record of volumes.
//!
//! A change is recorded first and waits for its node, which carries it out and settles it. A node
//! frees a volume only on seeing it marked, never because a record is absent.

use sluicefs_proto::message::change_volume::{Change, Settle, Site};
use sluicefs_proto::message::{
    Backing, ChangeVolume, Code, Failure, ListVolumes, PlacedVolume, Volume, Volumes,
};
use sluicefs_raft::Rows;

use super::invalid;
use crate::refusal::{Checked, require};
use crate::table::{Key, Table, Writer};

/// With the most hosts that each can name, a page still fits in a response.
const PAGE: usize = 64;

fn named(name: &str) -> Key<PlacedVolume> {
    Key::new(b'v').bytes(name.as_bytes())
}

/// Its value is a volume with only its name.
fn waiting(node: u64) -> Key<Volume> {
    Key::new(b'w').number(node)
}

/// Returns the record as it then is, without its secrets. A change that has been made before
/// changes nothing, so it can be sent again.
pub fn change(writer: &mut Writer, index: u64, ask: ChangeVolume) -> Checked<Volumes> {
    let (volume, change) = ask.volume.zip(ask.change).ok_or(Code::Invalid)?;
    let name = volume.name.clone();
    let found = writer.rows().read(&named(&name))?;
    let is_same =
        |placed: &PlacedVolume| placed.volume.as_ref().is_some_and(|it| it.id == volume.id);
    let placed = match (change, found) {
        (Change::Create(Site { node, device }), None) => {
            volume.check().map_err(invalid)?;
            require(volume.backing() == Backing::Stored, Code::Invalid)?;
            PlacedVolume {
                volume: Some(volume),
                node,
                device,
                revision: index,
                ..Default::default()
            }
        }
        (Change::Create(_), Some(placed)) if is_same(&placed) => placed,
        (Change::Create(_), Some(_)) => {
            let detail = format!("a volume named {name} exists; choose another name");
            return Err(Failure::new(Code::Exists, detail).into());
        }
        (Change::Update(_), Some(mut placed)) if is_same(&placed) && !placed.deleting => {
            volume.access.as_ref().ok_or(Code::Invalid)?.check().map_err(invalid)?;
            placed.volume.get_or_insert_default().access = volume.access;
            PlacedVolume { revision: index, ..placed }
        }
        (Change::Update(_), _) => return Err(missing(&name).into()),
        (Change::Delete(_), Some(placed)) if is_same(&placed) => {
            PlacedVolume { deleting: true, revision: index, ..placed }
        }
        (Change::Settle(Settle { revision, failure }), Some(placed))
            if is_same(&placed) && revision == placed.revision =>
        {
            PlacedVolume { settled_revision: revision, failure, ..placed }
        }
        (Change::Delete(_) | Change::Settle(_), _) => return Ok(Volumes::default()),
    };

    let marker = waiting(placed.node).bytes(name.as_bytes());
    if !placed.is_settled() {
        writer.put(&marker, &Volume { name: name.clone(), ..Volume::default() })?;
    } else {
        writer.delete(&marker)?;
        if placed.deleting && placed.failure.is_empty() {
            writer.delete(&named(&name))?;
            return Ok(Volumes::default());
        }
    }
    writer.put(&named(&name), &placed)?;
    Ok(Volumes { volumes: vec![without_secrets(placed)] })
}

/// Drops the volumes of a node that is being removed, or of one of its devices.
pub fn forget_on(writer: &mut Writer, node: u64, device: u64) -> sluicefs_raft::Result<()> {
    for placed in writer.rows().list(&named("").all(), usize::MAX)? {
        if placed.node == node && [0, placed.device].contains(&device) {
            let name = placed.volume.unwrap_or_default().name;
            writer.delete(&waiting(node).bytes(name.as_bytes()))?;
            writer.delete(&named(&name))?;
        }
    }
    Ok(())
}

pub fn list(rows: &dyn Rows, ask: &ListVolumes) -> Checked<Volumes> {
    if ask.waiting_for != 0 {
        let names = rows.list(&waiting(ask.waiting_for).all(), PAGE)?;
        let read = |marker: &Volume| rows.read_linked(&named(&marker.name));
        return Ok(Volumes { volumes: names.iter().map(read).collect::<Result<_, _>>()? });
    }
    let volumes = match ask.name.as_str() {
        "" => rows.list(&named("").after(ask.after.as_bytes()), PAGE)?,
        name => vec![rows.read(&named(name))?.ok_or_else(|| missing(name))?],
    };
    Ok(Volumes { volumes: volumes.into_iter().map(without_secrets).collect() })
}

fn missing(name: &str) -> Failure {
    let shown: String = name.chars().take(64).collect();
    let detail = format!("there is no volume named {shown:?}; see `sluicefs volume list`");
    Failure::new(Code::NotFound, detail)
}

/// A secret that is set stays so, but empty.
fn without_secrets(mut placed: PlacedVolume) -> PlacedVolume {
    if let Some(access) = placed.volume.as_mut().and_then(|volume| volume.access.as_mut()) {
        access.host_secret.iter_mut().chain(&mut access.controller_secret).for_each(String::clear);
    }
    placed
}

#[cfg(test)]
mod tests {
    use sluicefs_proto::message::Access;

    use super::*;
    use crate::refusal::Stop;
    use crate::table::tests::MemoryRows;

    const SECRET: &str = "DHHC-1:00:AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAACtVQoZ:";
    const CREATE: Change = Change::Create(Site { node: 2, device: 9 });

    #[derive(Default)]
    struct Group(MemoryRows, u64);

    impl Group {
        fn run(&mut self, name: &str, id: u64, change: Change) -> Result<(), Code> {
            let access = Some(Access { host_secret: Some(SECRET.into()), ..Access::default() });
            let volume =
                Some(Volume { id, name: name.into(), size_bytes: 1, access, ..Volume::default() });
            self.1 += 1;
            let ask = ChangeVolume { volume, change: Some(change) };
            match super::change(&mut Writer::new(&mut self.0, 1, 0), self.1, ask) {
                Ok(_) => Ok(()),
                Err(Stop::Refused(failure)) => Err(failure.code()),
                Err(_) => panic!("the rows failed"),
            }
        }

        fn list(&self, waiting_for: u64, after: &str) -> Vec<PlacedVolume> {
            let ask = ListVolumes { waiting_for, after: after.into(), name: String::new() };
            list(&self.0, &ask).ok().unwrap().volumes
        }

        fn settle(&mut self, revision: u64) {
            self.run("v", 7, Change::Settle(Settle { revision, failure: String::new() })).unwrap();
        }
    }

    #[test]
    fn a_change_waits_until_its_node_has_settled_that_very_revision() {
        let mut group = Group::default();
        assert_eq!(
            [7, 7, 8].map(|id| group.run("v", id, CREATE)),
            [Ok(()), Ok(()), Err(Code::Exists)]
        );
        assert_eq!([1, 2].map(|node| group.list(node, "").len()), [0, 1]);
        group.run("v", 7, Change::Delete(true)).unwrap();
        assert_eq!(group.run("v", 7, Change::Update(true)), Err(Code::NotFound));
        group.settle(1);
        let [placed] = &group.list(2, "")[..] else { panic!("the deletion was forgotten") };
        group.settle(placed.revision);
        assert_eq!(group.0, MemoryRows::default());
    }

    #[test]
    fn a_late_delete_spares_a_new_volume_of_the_same_name() {
        let mut group = Group::default();
        group.run("v", 8, CREATE).unwrap();
        group.run("v", 7, Change::Delete(true)).unwrap();
        assert!(!group.list(0, "")[0].deleting);
    }

    #[test]
    fn listings_come_in_pages_and_show_secrets_only_to_the_node() {
        let mut group = Group::default();
        (0..70).for_each(|id| group.run(&format!("v{id:02}"), id, CREATE).unwrap());
        assert_eq!(["", "v63", "v69"].map(|after| group.list(0, after).len()), [PAGE, 6, 0]);
        let secret = |node| group.list(node, "").remove(0).volume?.access?.host_secret;
        assert_eq!([secret(0), secret(2)], [Some(String::new()), Some(SECRET.into())]);
    }
}
