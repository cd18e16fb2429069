//! A training job's loads, timed on any folder or through the library.
//!
//! Each host makes a folder of its own in the `place`, and takes the `steps` there together with the
//! other hosts. It reads what the next host wrote, so that its own caches have none of it, and
//! checks that against the `pattern`.

mod pattern;
mod place;
mod report;
mod steps;

use std::path::Path;
use std::sync::atomic::AtomicBool;

use bytesize::ByteSize;

pub use self::place::{Mounted, Place};
pub use self::report::{Load, Plan, Report, Row, Step};
use self::steps::Steps;
use crate::error::{Error, on};
use crate::fleet::{Fleet, Meeting};

/// Runs the plan beneath `folder`, and removes what it made, even if it fails or is interrupted.
/// `begins` is told of each step.
pub fn measure(
    (place, folder): (&dyn Place, &Path),
    plan: Plan,
    meeting: Option<&Meeting>,
    interrupt: &AtomicBool,
    begins: &dyn Fn(&str),
) -> Result<Report, Error> {
    let mut fleet = Fleet::join(meeting)?;
    fleet.interrupt = Some(interrupt);
    let name = format!("sluicefs-bench-{:016x}", fastrand::u64(..));
    let hosts = fleet.exchange(&(name.clone(), plan.clone()))?;
    if hosts.iter().any(|(_, theirs)| *theirs != plan) {
        return Err(Error::Refused(
            "the hosts were given different flags; give all the same".into(),
        ));
    }
    let (next, _) = &hosts[(fleet.rank() as usize + 1) % hosts.len()];
    let (own, next) = (folder.join(name), folder.join(next));
    let needed_bytes = plan.written_bytes().saturating_mul(hosts.len() as u64);
    share(&mut fleet, check_room(place, folder, needed_bytes))?;
    let made = place.make_folder(&own).map_err(on(folder));
    if made.is_err() {
        share(&mut fleet, made)?;
    }
    let steps = Steps::new(place, &plan, (&own, &next), interrupt);
    let take = |step: Step| {
        begins(&step.to_string());
        // A host that fails says so, and the others need not wait for it.
        share(&mut fleet, steps.prepare(step))?;
        Ok(Row::new(step, &share(&mut fleet, steps.take(step))?))
    };
    let rows: Result<_, Error> =
        plan.loads.iter().flat_map(|load| load.steps()).copied().map(take).collect();
    let removed = place::remove_tree(place, &own).map_err(on(&own));
    let rows = rows?;
    removed.map(|()| Report { version: report::VERSION, hosts: fleet.hosts(), plan, rows })
}

/// A run that filled the file system would fail its other users' writes too.
fn check_room(place: &dyn Place, folder: &Path, needed_bytes: u64) -> Result<(), Error> {
    match place.free_bytes(folder).map_err(on(folder))? {
        Some(free_bytes) if free_bytes < needed_bytes => Err(Error::Refused(format!(
            "{} has {} free, and this run would write {}; lower --size or --files",
            folder.display(),
            ByteSize(free_bytes),
            ByteSize(needed_bytes),
        ))),
        _ => Ok(()),
    }
}

/// Every host's result, or a failure if any has one.
fn share<T>(fleet: &mut Fleet, own: Result<T, Error>) -> Result<Vec<T>, Error>
where
    T: Clone + serde::Serialize + serde::de::DeserializeOwned,
{
    let all = fleet.exchange(&own.as_ref().cloned().map_err(Error::to_string));
    own?;
    let failed = |why| Error::Refused(format!("another host has failed: {why}"));
    all?.into_iter().map(|theirs| theirs.map_err(failed)).collect()
}
