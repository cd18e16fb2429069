//! Batches, which may mix our files with NVIDIA's.

use std::ffi::c_uint;
use std::ptr;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use libc::timespec;
use sluicefs_client::library::foreign::{self, Table, Transfer, duration, invalid, is_handle};
use sluicefs_client::library::{Batch, Completion, Direction, Request};
use sluicefs_client::{Error, Result};

use crate::abi::{self, Event, Opaque, Parameters, Status};
use crate::file::{FILES, File};
use crate::nvidia::nvidia;

/// While both halves are running, how long one is waited for before the other is looked at.
const TURN: Duration = Duration::from_millis(1);

static BATCHES: Table<Mixed> = Table::new();

/// A request's cookie, and its file if it is a write.
type Tag = (usize, Option<Arc<File>>);

struct Mixed {
    ours: Batch<Tag>,
    depth: c_uint,
    /// NVIDIA's handle, from the first request that needs one.
    theirs: Mutex<Option<usize>>,
}

impl Mixed {
    fn theirs(&self) -> Option<Opaque> {
        self.theirs
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .map(ptr::with_exposed_provenance_mut)
    }

    /// # Safety
    /// The requests are as cuFile requires.
    unsafe fn submit_theirs(&self, requests: &mut [Parameters], flags: c_uint) -> Option<Status> {
        let (count, first) = (requests.len().try_into().ok()?, requests.as_mut_ptr());
        let mut theirs = self.theirs.lock().unwrap_or_else(PoisonError::into_inner);
        let mut batch = ptr::with_exposed_provenance_mut(theirs.unwrap_or(0));
        // SAFETY: the types are the header's, and the caller's promise covers the rest.
        unsafe {
            if theirs.is_none() {
                match nvidia!(cuFileBatchIOSetUp(&raw mut batch => *mut Opaque, self.depth => c_uint) -> Status)?
                {
                    Status::SUCCESS => *theirs = Some(batch.expose_provenance()),
                    failure => return Some(failure),
                }
            }
            nvidia!(cuFileBatchIOSubmit(batch => Opaque, count => c_uint, first => *mut Parameters, flags => c_uint) -> Status)
        }
    }
}

/// # Safety
/// Its buffer is the request's until that has ended.
unsafe fn request(given: &Parameters) -> Result<Request<Tag>> {
    let Parameters { mode, base, offset, buffer_offset, size, file, opcode, cookie } = *given;
    let file = FILES.get(file)?;
    let (direction, written) = match (mode, opcode) {
        (abi::MODE_BATCH, abi::OPCODE_READ) => (Direction::Read, None),
        (abi::MODE_BATCH, abi::OPCODE_WRITE) => (Direction::WriteAndSync, Some(Arc::clone(&file))),
        _ => return Err(invalid("an unknown mode or opcode")),
    };
    let transfer = Transfer { base, size, offset, buffer_offset };
    // SAFETY: the caller's promise.
    unsafe { transfer.request(&file.handle, direction, (cookie.expose_provenance(), written)) }
}

fn event(Completion { tag: (cookie, written), result, .. }: Completion<Tag>) -> Event {
    written.inspect(|file| file.publish());
    let (status, result) = match result {
        Ok(count) => (abi::EVENT_COMPLETE, count.cast_signed()),
        Err(Error::Cancelled) => (abi::EVENT_CANCELED, 0),
        Err(error) => (abi::EVENT_FAILED, -(error.library_errno() as isize)),
    };
    Event { cookie: ptr::with_exposed_provenance_mut(cookie), status, result }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuFileBatchIOSetUp(batch: *mut Opaque, depth: c_uint) -> Status {
    Status::of(|| {
        if batch.is_null() {
            return Err(invalid("a null pointer"));
        }
        let mixed = Mixed { ours: Batch::new(depth as usize)?, depth, theirs: Mutex::default() };
        // SAFETY: the caller's promise.
        unsafe { batch.write(BATCHES.add(mixed)) };
        Ok(Status::SUCCESS)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuFileBatchIOSubmit(
    batch: Opaque,
    count: c_uint,
    requests: *const Parameters,
    flags: c_uint,
) -> Status {
    // SAFETY: the requests are as cuFile requires.
    Status::of(|| unsafe {
        let batch = BATCHES.get(batch)?;
        let all = foreign::array(requests, count).ok_or_else(|| invalid("a null pointer"))?;
        let (mut ours, mut theirs): (Vec<_>, Vec<_>) =
            all.iter().partition(|it| is_handle(it.file));
        let mut checked = ours.iter().map(|given| request(given)).collect::<Result<Vec<_>>>()?;
        if checked.len() + batch.ours.outstanding() > batch.depth as usize {
            return Ok(Status::BATCH_FULL);
        }
        ours.dedup_by_key(|given: &mut Parameters| given.file);
        ours.iter().try_for_each(|given| FILES.get(given.file)?.catch_up())?;
        // Theirs go first, so that a refusal leaves none of ours running.
        if !theirs.is_empty() {
            match batch.submit_theirs(&mut theirs, flags).ok_or(Error::Closed)? {
                Status::SUCCESS => {}
                failure => return Ok(failure),
            }
        }
        batch.ours.submit(&mut checked).map(|()| Status::SUCCESS)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuFileBatchIOGetStatus(
    batch: Opaque,
    least: c_uint,
    count: *mut c_uint,
    events: *mut Event,
    timeout: *const timespec,
) -> Status {
    // SAFETY: the types are the header's, the pointers are null or valid, and `count` events fit.
    Status::of(|| unsafe {
        let batch = BATCHES.get(batch)?;
        let count = count
            .as_mut()
            .filter(|_| !events.is_null())
            .ok_or_else(|| invalid("a null pointer"))?;
        let limit = timeout.as_ref().map(duration).transpose()?;
        let deadline = limit.and_then(|limit| Instant::now().checked_add(limit));
        let left = || deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        let (most, theirs) = (std::mem::take(count), batch.theirs());
        loop {
            let patience =
                if theirs.is_some() { Some(left().unwrap_or(TURN).min(TURN)) } else { left() };
            let (wanted, room) = (least.saturating_sub(*count), most - *count);
            for done in batch.ours.wait(wanted as usize, room as usize, patience) {
                events.add(*count as usize).write(event(done));
                *count += 1;
            }
            let Some(theirs) = theirs.filter(|_| *count < most) else { return Ok(Status::SUCCESS) };
            // Once ours have all ended, theirs can have the rest of the wait.
            let is_last = batch.ours.outstanding() == 0;
            let (wanted, patience) = if is_last {
                (least.saturating_sub(*count), left())
            } else {
                (0, Some(Duration::ZERO))
            };
            let time = patience.map(|it| timespec {
                tv_sec: it.as_secs().cast_signed(),
                tv_nsec: it.subsec_nanos().into(),
            });
            let (mut found, rest) = (most - *count, events.add(*count as usize));
            let status = nvidia!(cuFileBatchIOGetStatus(
                theirs => Opaque, wanted => c_uint, &raw mut found => *mut c_uint, rest => *mut Event,
                time.as_ref() => Option<&timespec>
            ) -> Status);
            if status != Some(Status::SUCCESS) {
                return status.ok_or(Error::Closed);
            }
            *count += found;
            if is_last || *count >= least.min(most) || left() == Some(Duration::ZERO) {
                return Ok(Status::SUCCESS);
            }
        }
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuFileBatchIOCancel(batch: Opaque) -> Status {
    Status::of(|| {
        let batch = BATCHES.get(batch)?;
        batch.ours.cancel();
        // SAFETY: the types are the header's.
        let cancel = |theirs| unsafe { nvidia!(cuFileBatchIOCancel(theirs => Opaque) -> Status) };
        Ok(batch.theirs().and_then(cancel).unwrap_or(Status::SUCCESS))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuFileBatchIODestroy(batch: Opaque) {
    Status::of(|| {
        let batch = BATCHES.remove(batch)?;
        batch.ours.cancel();
        // SAFETY: the types are the header's.
        batch
            .theirs()
            .and_then(|theirs| unsafe { nvidia!(cuFileBatchIODestroy(theirs => Opaque) -> ()) });
        Ok(Status::SUCCESS)
    });
}
