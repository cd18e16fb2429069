//! A reliable connected queue pair with its memory windows, and a shared receive queue.

use std::ptr::{self, NonNull};
use std::{io, mem};

use rdma_sys::{
    bind_mw_t, ibv_access_flags, ibv_alloc_mw, ibv_dealloc_mw, ibv_mw, ibv_mw_bind_info,
    ibv_mw_type, ibv_post_recv, ibv_post_send, ibv_post_srq_recv, ibv_qp, ibv_qp_attr,
    ibv_qp_attr_mask, ibv_qp_init_attr, ibv_qp_state, ibv_qp_type, ibv_recv_wr, ibv_send_flags,
    ibv_send_wr, ibv_sge, ibv_srq, ibv_srq_init_attr, ibv_wr_opcode as opcode, rdma_t,
};

use super::library::loaded;
use super::{CompletionQueue, Device, Endpoint, Segment, Slots, done, made};

/// How long a peer waits when no receive was posted: 0.64 ms. `rdma_cm` leaves it at 655 ms.
const RECEIVE_RETRY_CODE: u8 = 12;

/// Dropping it ends all access to memory, by the device and by the peer, before it returns.
pub(in crate::rdma) struct QueuePair {
    raw: NonNull<ibv_qp>,
    pub(in crate::rdma) endpoint: Endpoint,
    pub(in crate::rdma) device: &'static Device,
    windows: Vec<NonNull<ibv_mw>>,
    /// Posted together, so that the device's doorbell rings once.
    unposted: Vec<(ibv_send_wr, [ibv_sge; 2])>,
    is_stopped: bool,
}

// SAFETY: verbs objects are tied to no thread.
unsafe impl Send for QueuePair {}

pub(in crate::rdma) enum Receives<'a> {
    Own(usize),
    Shared(&'a SharedReceives),
}

/// What a window lets the peer do.
#[derive(Clone, Copy)]
pub(in crate::rdma) enum Access {
    Read,
    Write,
}

/// A bind and a write have a completion only if they fail, so follow each with a send.
pub(in crate::rdma) enum Work {
    Send {
        head: Segment,
        data: Option<Segment>,
        invalidate: Option<u32>,
    },
    Read {
        into: Segment,
        address: u64,
        key: u32,
    },
    Write {
        from: Segment,
        address: u64,
        key: u32,
    },
    /// Gives the window its [next key](QueuePair::next_key).
    Bind {
        window: usize,
        onto: Segment,
        access: Access,
    },
    Invalidate {
        key: u32,
    },
}

impl QueuePair {
    /// `completions` and a shared receive queue must outlive it. On failure the endpoint is dropped.
    pub(in crate::rdma) fn new(
        endpoint: Endpoint,
        completions: &CompletionQueue,
        sends: usize,
        receives: Receives<'_>,
    ) -> io::Result<Self> {
        let device = endpoint.device()?;
        let count = |count: usize| u32::try_from(count).expect("queues are short");
        // SAFETY: it is numbers and optional pointers.
        let mut wanted: ibv_qp_init_attr = unsafe { mem::zeroed() };
        (wanted.send_cq, wanted.recv_cq) = (completions.raw.as_ptr(), completions.raw.as_ptr());
        wanted.qp_type = ibv_qp_type::IBV_QPT_RC;
        (wanted.cap.max_send_wr, wanted.cap.max_send_sge) = (count(sends), 2);
        match receives {
            Receives::Own(entries) => {
                (wanted.cap.max_recv_wr, wanted.cap.max_recv_sge) = (count(entries), 1)
            }
            Receives::Shared(shared) => wanted.srq = shared.raw.as_ptr(),
        }
        let id = endpoint.id.as_ptr();
        // SAFETY: all the objects are alive, and of one device.
        let raw = unsafe {
            done(
                "make a queue pair",
                (loaded().rdma_create_qp)(id, device.domain.as_ptr(), &raw mut wanted),
            )?;
            NonNull::new((*id).qp).expect("it succeeded")
        };
        let unposted = Vec::with_capacity(sends);
        Ok(Self { raw, endpoint, device, windows: Vec::new(), unposted, is_stopped: false })
    }

    pub(in crate::rdma) fn number(&self) -> u32 {
        // SAFETY: the queue pair is ours.
        unsafe { self.raw.as_ref().qp_num }
    }

    /// Makes windows of type 2, which only this pair's peer can use.
    pub(in crate::rdma) fn add_windows(&mut self, count: usize) -> io::Result<()> {
        if !self.device.has_windows {
            return Err(io::Error::other("the RDMA device has no type 2 memory windows; use TCP"));
        }
        for _ in 0..count {
            // SAFETY: the domain lives for ever.
            let window =
                unsafe { ibv_alloc_mw(self.device.domain.as_ptr(), ibv_mw_type::IBV_MW_TYPE_2) };
            self.windows.push(made("make a memory window", window.unwrap_or(ptr::null_mut()))?);
        }
        Ok(())
    }

    /// A key's low byte is ours to choose, and the rest names the window.
    pub(in crate::rdma) fn next_key(&self, window: usize) -> u32 {
        // SAFETY: the window is ours.
        let key = unsafe { self.windows[window].as_ref().rkey };
        key & !0xff | key.wrapping_add(1) & 0xff
    }

    pub(in crate::rdma) fn connect(&self, private_data: &[u8]) -> io::Result<()> {
        self.endpoint.connect(private_data, self.device.reads_served)
    }

    /// `reads` is how many RDMA reads the peer serves at once.
    pub(in crate::rdma) fn accept(&self, private_data: &[u8], reads: u8) -> io::Result<()> {
        self.endpoint.accept(private_data, reads.min(self.device.reads_asked))?;
        // A device that refuses is merely slower after a burst.
        self.modify(ibv_qp_attr_mask::IBV_QP_MIN_RNR_TIMER, |it| {
            it.min_rnr_timer = RECEIVE_RETRY_CODE
        });
        Ok(())
    }

    fn modify(&self, mask: ibv_qp_attr_mask, set: impl FnOnce(&mut ibv_qp_attr)) {
        // SAFETY: the attributes are plain numbers, and the queue pair is ours.
        unsafe {
            let mut attributes = mem::zeroed();
            set(&mut attributes);
            (loaded().ibv_modify_qp)(self.raw.as_ptr(), &raw mut attributes, mask.0);
        }
    }

    /// # Safety
    /// `slots` outlives the queue pair, and the slot is not read until this has completed.
    pub(in crate::rdma) unsafe fn receive(
        &self,
        id: u64,
        slots: &Slots,
        slot: usize,
    ) -> io::Result<()> {
        // SAFETY: the caller's promise.
        post_receive(id, slots, slot, |request, bad| unsafe {
            ibv_post_recv(self.raw.as_ptr(), request, bad)
        })
    }

    /// Queues work for [`post`](Self::post).
    ///
    /// # Safety
    /// Its segments stay allocated, and those that are written stay unread, until it has completed
    /// or the queue pair is dropped. For a bind, that is until the key has been invalidated.
    pub(in crate::rdma) unsafe fn push(&mut self, id: u64, work: Work) {
        // SAFETY: both are numbers and optional pointers.
        let (mut request, mut pieces): (ibv_send_wr, [ibv_sge; 2]) = unsafe { mem::zeroed() };
        request.wr_id = id;
        if !matches!(work, Work::Bind { .. } | Work::Write { .. }) {
            request.send_flags = ibv_send_flags::IBV_SEND_SIGNALED.0;
        }
        let (code, segments) = match work {
            Work::Send { head, data, invalidate } => {
                request.imm_data_invalidated_rkey_union.invalidated_rkey = invalidate.unwrap_or(0);
                let code = invalidate.map_or(opcode::IBV_WR_SEND, |_| opcode::IBV_WR_SEND_WITH_INV);
                (code, [Some(head), data])
            }
            Work::Read { into, address, key } => {
                request.wr.rdma = rdma_t { remote_addr: address, rkey: key };
                (opcode::IBV_WR_RDMA_READ, [Some(into), None])
            }
            Work::Write { from, address, key } => {
                request.wr.rdma = rdma_t { remote_addr: address, rkey: key };
                (opcode::IBV_WR_RDMA_WRITE, [Some(from), None])
            }
            Work::Bind { window, onto, access } => {
                let bind_info = ibv_mw_bind_info {
                    mr: onto.region.as_ptr(),
                    addr: onto.address,
                    length: onto.bytes.into(),
                    mw_access_flags: match access {
                        Access::Read => ibv_access_flags::IBV_ACCESS_REMOTE_READ.0,
                        Access::Write => ibv_access_flags::IBV_ACCESS_REMOTE_WRITE.0,
                    },
                };
                let (mw, rkey) = (self.windows[window].as_ptr(), self.next_key(window));
                request.bind_mw_tso_union.bind_mw = bind_mw_t { mw, rkey, bind_info };
                (opcode::IBV_WR_BIND_MW, [None, None])
            }
            Work::Invalidate { key } => {
                request.imm_data_invalidated_rkey_union.invalidated_rkey = key;
                (opcode::IBV_WR_LOCAL_INV, [None, None])
            }
        };
        request.opcode = code;
        for (place, segment) in pieces.iter_mut().zip(segments.into_iter().flatten()) {
            // SAFETY: the caller keeps the segment's memory, and so its region.
            *place = unsafe { piece(segment) };
            request.num_sge += 1;
        }
        self.unposted.push((request, pieces));
    }

    pub(in crate::rdma) fn has_unposted(&self) -> bool {
        !self.unposted.is_empty()
    }

    /// After a failure some of the work may be under way, so its memory must still be kept.
    pub(in crate::rdma) fn post(&mut self) -> io::Result<()> {
        let mut first = ptr::null_mut();
        for (request, pieces) in self.unposted.iter_mut().rev() {
            (request.next, request.sg_list) = (first, pieces.as_mut_ptr());
            first = request;
        }
        if first.is_null() {
            return Ok(());
        }
        // SAFETY: the list is copied, and `push` was promised its memory.
        let code = unsafe { ibv_post_send(self.raw.as_ptr(), first, &mut ptr::null_mut()) };
        for (request, _) in self.unposted.drain(..) {
            if request.opcode == opcode::IBV_WR_BIND_MW {
                // SAFETY: it is a bind of our window, whose record of its key is ours to keep.
                unsafe {
                    let bind = request.bind_mw_tso_union.bind_mw;
                    (*bind.mw).rkey = bind.rkey;
                }
            }
        }
        done("post to a queue pair", code)
    }

    /// Tells the peer, and has all posted work end soon, with a failed completion.
    pub(in crate::rdma) fn stop(&mut self) {
        self.unposted.clear();
        if !mem::replace(&mut self.is_stopped, true) {
            // SAFETY: the id is ours. It fails if it never connected, which is why the pair follows.
            unsafe { (loaded().rdma_disconnect)(self.endpoint.id.as_ptr()) };
            self.modify(ibv_qp_attr_mask::IBV_QP_STATE, |it| {
                it.qp_state = ibv_qp_state::IBV_QPS_ERR
            });
        }
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        self.stop();
        // SAFETY: all are ours. Windows go first, since a bound one holds on to its queue pair. The
        // kernel refuses neither unless the device has gone, and then that moves no more data.
        unsafe {
            for window in &self.windows {
                ibv_dealloc_mw(window.as_ptr());
            }
            (loaded().rdma_destroy_qp)(self.endpoint.id.as_ptr());
        }
    }
}

/// Receive buffers for any number of queue pairs, which it must outlive.
pub(in crate::rdma) struct SharedReceives {
    raw: NonNull<ibv_srq>,
    pub(in crate::rdma) slots: Slots,
}

impl SharedReceives {
    /// With no receive posted yet.
    pub(in crate::rdma) fn new(
        device: &'static Device,
        count: usize,
        bytes: usize,
    ) -> io::Result<Self> {
        let slots = Slots::new(device, count, bytes)?;
        // SAFETY: the attributes are numbers and an optional pointer. The domain lives for ever.
        let raw = unsafe {
            let mut wanted: ibv_srq_init_attr = mem::zeroed();
            (wanted.attr.max_wr, wanted.attr.max_sge) = (count.try_into().unwrap_or(u32::MAX), 1);
            (loaded().ibv_create_srq)(device.domain.as_ptr(), &raw mut wanted)
        };
        Ok(Self { raw: made("make a shared receive queue", raw)?, slots })
    }

    /// Gives the slot to the device, until a completion with `id`.
    pub(in crate::rdma) fn post(&self, id: u64, slot: usize) -> io::Result<()> {
        // SAFETY: the slots outlive the queue, and whoever reads one promises that it is not posted.
        post_receive(id, &self.slots, slot, |request, bad| unsafe {
            ibv_post_srq_recv(self.raw.as_ptr(), request, bad)
        })
    }
}

impl Drop for SharedReceives {
    fn drop(&mut self) {
        // SAFETY: it is ours, and its queue pairs have gone.
        unsafe { (loaded().ibv_destroy_srq)(self.raw.as_ptr()) };
    }
}

/// # Safety
/// The segment's region is alive.
unsafe fn piece(segment: Segment) -> ibv_sge {
    // SAFETY: the caller's promise.
    let lkey = unsafe { segment.region.as_ref().lkey };
    ibv_sge { addr: segment.address, length: segment.bytes, lkey }
}

fn post_receive(
    id: u64,
    slots: &Slots,
    slot: usize,
    post: impl FnOnce(*mut ibv_recv_wr, *mut *mut ibv_recv_wr) -> i32,
) -> io::Result<()> {
    // SAFETY: the slots are borrowed, and own their region.
    let mut piece = unsafe { piece(slots.segment(slot)) };
    let mut request =
        ibv_recv_wr { wr_id: id, next: ptr::null_mut(), sg_list: &raw mut piece, num_sge: 1 };
    done("post a receive", post(&raw mut request, &mut ptr::null_mut()))
}
