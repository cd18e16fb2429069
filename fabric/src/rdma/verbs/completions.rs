//! A completion queue. It is polled, and raises an event only when it has been armed.

use std::cell::Cell;
use std::ffi::CStr;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::RawFd;
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use rdma_sys::{ibv_comp_channel, ibv_cq, ibv_poll_cq, ibv_req_notify_cq, ibv_wc, ibv_wc_status};

use super::library::loaded;
use super::{Device, done, made, never_block};

const BATCH: usize = 32;

/// It must outlive its queue pairs.
pub(in crate::rdma) struct CompletionQueue {
    pub(super) raw: NonNull<ibv_cq>,
    channel: Channel,
    is_armed: Cell<bool>,
}

struct Channel(NonNull<ibv_comp_channel>);

// SAFETY: verbs objects are tied to no thread.
unsafe impl Send for CompletionQueue {}

/// A work request that has ended.
#[derive(Clone, Copy)]
pub(in crate::rdma) struct Done {
    pub(in crate::rdma) id: u64,
    pub(in crate::rdma) pair_number: u32,
    /// Of a receive.
    pub(in crate::rdma) bytes: usize,
    status: ibv_wc_status::Type,
}

impl Done {
    pub(in crate::rdma) fn result(&self) -> io::Result<()> {
        if self.status == ibv_wc_status::IBV_WC_SUCCESS {
            return Ok(());
        }
        // SAFETY: it returns a static string for any number.
        let text = unsafe { CStr::from_ptr((loaded().ibv_wc_status_str)(self.status)) };
        Err(io::Error::other(format!("RDMA: {}", text.to_string_lossy())))
    }
}

impl CompletionQueue {
    pub(in crate::rdma) fn new(device: &Device, entries: usize) -> io::Result<Self> {
        /// Spreads the queues' interrupts over the device's vectors.
        static MADE: AtomicU32 = AtomicU32::new(0);
        let (context, entries) = (device.context.as_ptr(), entries.try_into().unwrap_or(i32::MAX));
        // SAFETY: the context is open, and the channel outlives the queue.
        unsafe {
            let channel = (loaded().ibv_create_comp_channel)(context);
            let channel = Channel(made("make a completion channel", channel)?);
            never_block(channel.0.as_ref().fd)?;
            let vectors = (*context).num_comp_vectors.max(1).cast_unsigned();
            let vector = (MADE.fetch_add(1, Relaxed) % vectors).cast_signed();
            let raw = (loaded().ibv_create_cq)(
                context,
                entries,
                ptr::null_mut(),
                channel.0.as_ptr(),
                vector,
            );
            Ok(Self { raw: made("make a completion queue", raw)?, channel, is_armed: false.into() })
        }
    }

    /// Becomes readable when an armed queue gets a completion.
    pub(in crate::rdma) fn fd(&self) -> RawFd {
        // SAFETY: the channel is ours.
        unsafe { self.channel.0.as_ref().fd }
    }

    /// Hands over a batch of completions, with no system call. Returns whether there may be more.
    pub(in crate::rdma) fn poll(&self, mut each: impl FnMut(Done)) -> io::Result<bool> {
        let mut batch = [const { MaybeUninit::<ibv_wc>::zeroed() }; BATCH];
        let room = i32::try_from(BATCH).expect("a batch is short");
        // SAFETY: the queue is ours, and the array has that much room.
        let count = unsafe { ibv_poll_cq(self.raw.as_ptr(), room, batch.as_mut_ptr().cast()) };
        let count = usize::try_from(count)
            .map_err(|_| io::Error::other("the RDMA device's completion queue has failed"))?;
        for entry in &batch[..count] {
            // SAFETY: it is plain numbers, which began as zeros.
            let entry = unsafe { entry.assume_init_ref() };
            let (id, pair_number, status) = (entry.wr_id, entry.qp_num, entry.status);
            each(Done { id, pair_number, bytes: entry.byte_len as usize, status });
        }
        Ok(count == BATCH)
    }

    /// Asks for an event at the next completion. Returns true if that was not yet asked for: then
    /// one may have come just before, so poll again before sleeping.
    pub(in crate::rdma) fn arm(&self) -> io::Result<bool> {
        if self.is_armed.replace(true) {
            return Ok(false);
        }
        // SAFETY: the queue is ours.
        done("arm a completion queue", unsafe { ibv_req_notify_cq(self.raw.as_ptr(), 0) })?;
        Ok(true)
    }

    /// Takes the event, if it has come. One arming raises at most one.
    pub(in crate::rdma) fn take_event(&self) {
        let (mut queue, mut context) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel is ours, and has only our queue.
        unsafe {
            if (loaded().ibv_get_cq_event)(
                self.channel.0.as_ptr(),
                &raw mut queue,
                &raw mut context,
            ) == 0
            {
                (loaded().ibv_ack_cq_events)(queue, 1);
                self.is_armed.set(false);
            }
        }
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        // SAFETY: it is ours, and every event that was taken has been acknowledged.
        unsafe { (loaded().ibv_destroy_cq)(self.raw.as_ptr()) };
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        // SAFETY: it is ours, and its queue has gone.
        unsafe { (loaded().ibv_destroy_comp_channel)(self.0.as_ptr()) };
    }
}
