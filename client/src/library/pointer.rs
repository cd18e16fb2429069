//! Whether the CPU can use the bytes at a foreign caller's pointer. A socket that could not fill
//! them would fail its connection, and a copy would crash.

use std::ops::Range;

use super::Use;
use crate::error::{Error, Result};

/// A quick test: all of it is mapped, and its first and last pages allow the use. It also says no
/// for a driver's mappings, and before Linux 5.14.
pub fn is_plainly_usable(start: *mut u8, len: usize, purpose: Use) -> bool {
    let page = rustix::param::page_size();
    let Some(last) = start.addr().checked_add(len - 1) else { return false };
    let [first, last] = [start.addr(), last].map(|address| start.with_addr(address / page * page));
    let advice = match purpose {
        Use::Destination => libc::MADV_POPULATE_WRITE,
        Use::Source => libc::MADV_POPULATE_READ,
    };
    // SAFETY: neither call changes a byte, and the kernel checks the addresses.
    unsafe {
        libc::msync(first.cast(), last.addr() - first.addr() + 1, libc::MS_ASYNC) == 0
            && [first, last].iter().all(|page| libc::madvise(page.cast(), 1, advice) == 0)
    }
}

pub fn check(start: *mut u8, len: usize, purpose: Use) -> Result<()> {
    if is_plainly_usable(start, len, purpose) {
        return Ok(());
    }
    let maps = std::fs::read("/proc/self/maps");
    let maps = maps.map_err(|cause| Error::of_system("can't check the buffer", &cause))?;
    let wanted = start.addr()..start.addr().saturating_add(len);
    judge(&String::from_utf8_lossy(&maps), wanted, purpose)
        .map_err(|why| Error::local(libc::EFAULT, why))
}

fn judge(maps: &str, wanted: Range<usize>, purpose: Use) -> std::result::Result<(), String> {
    let mappings = maps.lines().filter_map(|line| {
        let (range, rest) = line.split_once(' ')?;
        let (start, end) = range.split_once('-')?;
        Some((usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?, rest))
    });
    let mut at = wanted.start;
    for (mapping, rights) in mappings.filter(|(_, rights)| rights.starts_with('r')) {
        if mapping.contains(&at) && at < wanted.end {
            if purpose == Use::Destination && !rights.starts_with("rw") {
                return Err("the buffer is read-only".into());
            }
            at = mapping.end;
        }
    }
    match at - wanted.start {
        0 => Err("the buffer is neither host nor GPU memory; it may have been freed".into()),
        bytes if at < wanted.end => {
            Err(format!("the buffer has {bytes} bytes, not {}", wanted.len()))
        }
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_buffer_must_lie_in_adjoining_mappings_that_allow_its_use() {
        let maps =
            "10-20 rw-p 0 [heap]\n20-30 rw-s 0 /a b\n30-40 r--p 0\n40-50 ---p 0\n60-70 rw-p 0";
        let judged = |range, purpose| judge(maps, range, purpose).err().unwrap_or_default();
        assert_eq!(judged(0x18..0x30, Use::Destination), "");
        assert_eq!(judged(0x18..0x40, Use::Source), "");
        assert_eq!(judged(0x18..0x31, Use::Destination), "the buffer is read-only");
        assert_eq!(judged(0x30..0x61, Use::Source), "the buffer has 16 bytes, not 49");
        assert!(judged(0x55..0x56, Use::Source).contains("freed"));
    }
}
