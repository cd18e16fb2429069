//! Locks across mounts.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::os::unix::thread::JoinHandleExt;

use sluicefs_proto::limits::MAX_FILE_LOCKS;

use crate::rig::{Rig, mounted, wait_for};

fn open(rig: &Rig, name: &str) -> File {
    File::options()
        .read(true)
        .write(true)
        .create(true)
        .truncate(false)
        .open(rig.path(name))
        .unwrap()
}

/// Returns the lock as the call left it: its type, start and length.
fn fcntl(
    file: &File,
    command: i32,
    kind: i32,
    start: i64,
    length: i64,
) -> Result<(i32, i64, i64), i32> {
    let l_type = kind.try_into().unwrap();
    let mut lock = libc::flock { l_type, l_whence: 0, l_start: start, l_len: length, l_pid: 0 };
    // SAFETY: each command that is passed takes a `flock`, and the descriptor is open.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) } {
        0 => Ok((lock.l_type.into(), lock.l_start, lock.l_len)),
        _ => Err(io::Error::last_os_error().raw_os_error().unwrap()),
    }
}

#[test]
fn ranges_split_merge_and_go_with_any_close() {
    let Some(rig) = mounted() else { return };
    let (a, b) = (open(&rig, "a/file"), open(&rig, "b/file"));
    let set = |file, kind, start, length| fcntl(file, libc::F_SETLK, kind, start, length).map(drop);
    let rival = |start, length| fcntl(&b, libc::F_GETLK, libc::F_WRLCK, start, length).unwrap();
    set(&a, libc::F_WRLCK, 0, 50).and(set(&a, libc::F_WRLCK, 50, 0)).unwrap();
    assert_eq!(rival(70, 1), (libc::F_WRLCK, 0, 0));
    set(&a, libc::F_UNLCK, 10, 10).and(set(&a, libc::F_RDLCK, 30, 10)).unwrap();
    assert_eq!([rival(15, 1).0, rival(35, 1).0], [libc::F_UNLCK, libc::F_RDLCK]);
    assert_eq!(rival(25, 1), (libc::F_WRLCK, 20, 10));
    assert_eq!(
        [set(&b, libc::F_RDLCK, 30, 10), set(&b, libc::F_RDLCK, 30, 11)],
        [Ok(()), Err(libc::EAGAIN)]
    );
    // flock's locks are another matter.
    b.try_lock().unwrap();

    drop(File::open(rig.path("a/file")).unwrap());
    set(&b, libc::F_WRLCK, 0, 0).unwrap();
}

#[test]
fn a_wait_for_a_lock_ends_at_a_signal_or_when_it_is_freed() {
    extern "C" fn ignore(_: i32) {}
    let Some(rig) = mounted() else { return };
    let (holder, waiter) = (open(&rig, "a/file"), open(&rig, "b/file"));
    holder.lock().unwrap();
    // SAFETY: zeros are a valid action, with no flags, and the handler does nothing.
    unsafe {
        let action =
            libc::sigaction { sa_sigaction: ignore as *const () as usize, ..std::mem::zeroed() };
        libc::sigaction(libc::SIGUSR1, &raw const action, std::ptr::null_mut());
    }
    let waiting = std::thread::spawn(move || (waiter.lock().map_err(|error| error.kind()), waiter));
    wait_for("the wait to end", || {
        // SAFETY: the thread has not been joined.
        unsafe { libc::pthread_kill(waiting.as_pthread_t(), libc::SIGUSR1) };
        waiting.is_finished().then_some(())
    });
    let (result, waiter) = waiting.join().unwrap();
    assert_eq!(result, Err(io::ErrorKind::Interrupted));

    let waiting = std::thread::spawn(move || waiter.lock());
    drop(holder);
    waiting.join().unwrap().unwrap();
}

#[test]
fn handles_that_stay_open_count_to_the_right_sum_under_a_lock() {
    let Some(rig) = mounted() else { return };
    fs::write(rig.path("a/counter"), 0_u64.to_le_bytes()).unwrap();
    std::thread::scope(|scope| {
        for file in ["a", "b", "a", "b"].map(|mount| open(&rig, &format!("{mount}/counter"))) {
            scope.spawn(move || {
                for _ in 0..50 {
                    let mut bytes = [0; 8];
                    file.lock().and_then(|()| file.read_exact_at(&mut bytes, 0)).unwrap();
                    file.write_all_at(&(u64::from_le_bytes(bytes) + 1).to_le_bytes(), 0).unwrap();
                    file.unlock().unwrap();
                }
            });
        }
    });
    assert_eq!(fs::read(rig.path("b/counter")).unwrap(), 200_u64.to_le_bytes());
}

#[test]
fn a_file_takes_only_so_many_locks() {
    let Some(rig) = mounted() else { return };
    let file = open(&rig, "a/file");
    let refused =
        (0..).find_map(|n| Some(n).zip(fcntl(&file, libc::F_SETLK, libc::F_RDLCK, n * 2, 1).err()));
    assert_eq!(refused, Some((MAX_FILE_LOCKS.try_into().unwrap(), libc::ENOLCK)));
}

#[test]
fn a_close_that_is_still_freeing_locks_neither_takes_nor_strands_the_next() {
    let Some(rig) = mounted() else { return };
    let (kept, rival) = (open(&rig, "a/file"), open(&rig, "b/file"));
    let set = |file: &File, kind| fcntl(file, libc::F_SETLK, kind, 0, 10).map(drop);
    for turn in 0..100 {
        (0..1 + turn % 2)
            .for_each(|_| set(&File::open(rig.path("a/file")).unwrap(), libc::F_RDLCK).unwrap());
        if turn % 3 == 0 {
            set(&kept, libc::F_WRLCK).unwrap();
            assert_eq!(set(&rival, libc::F_RDLCK), Err(libc::EAGAIN));
            set(&kept, libc::F_UNLCK).unwrap();
        }
        wait_for("the lock to be free", || set(&rival, libc::F_WRLCK).ok());
        set(&rival, libc::F_UNLCK).unwrap();
    }
}
