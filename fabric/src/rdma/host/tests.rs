//! Both ends on one thread, over the Soft-RoCE link of `tests/guest/suites/rdma_hosts.sh`. They are
//! here because only this module can send a capsule that no correct host would.

use std::time::{Duration, Instant};

use mio::{Events, Poll};
use sluicefs_proto::nvme::{Connect, Port, Transport, nvm_opcode};

use super::*;
use crate::target::{Event, RequestId, TargetOptions, TargetQueue};
use crate::transport::{Acceptor, Listener, Queue};
use crate::{Buffer, BufferPool};

const BYTES: usize = 4096;

struct Rig {
    poller: Poll,
    listener: Listener,
    acceptor: Acceptor,
}

fn wait_for<T>(what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(120);
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(Instant::now() < deadline, "timed out waiting for {what}");
        std::thread::sleep(Duration::from_millis(1));
    }
}

fn filled(byte: u8, bytes: usize) -> Buffer {
    let mut buffer = BufferPool::new(0).take(bytes);
    buffer.fill(byte);
    buffer
}

fn read() -> Sqe {
    Sqe::new(nvm_opcode::READ, 1)
}

impl Rig {
    fn new() -> Self {
        let poller = Poll::new().unwrap();
        let port = Port { transport: Transport::Rdma, address: ([10, 77, 0, 1], 0).into() };
        let (pool, options) = (BufferPool::new(0), TargetOptions::default());
        let acceptor = Acceptor::new(poller.registry(), Token(0), pool, options).unwrap();
        Self { poller, listener: Listener::bind(port, None).unwrap(), acceptor }
    }

    fn connect(&mut self, queue_id: u16, depth: u16) -> (RdmaHostQueue<()>, Queue) {
        let (registry, address) = (self.poller.registry(), self.listener.port().address);
        let request = Request::new(queue_id, depth, 0);
        let mut host = RdmaHostQueue::connect(registry, Token(2), address, request, None).unwrap();
        let (mut target, mut events) = (None::<Queue>, Events::with_capacity(64));
        wait_for("a connection", || {
            host.assume_ready();
            host.poll().unwrap();
            if let Ok(incoming) = self.listener.accept(TargetOptions::default()) {
                target = Some(self.acceptor.accept(incoming, Token(1)).unwrap());
            }
            self.poller.poll(&mut events, Some(Duration::ZERO)).unwrap();
            let queue = target.as_mut()?;
            events.iter().for_each(|event| queue.handle_event(event));
            assert!(queue.poll().is_none());
            (host.has_room() && !queue.waits_for_host()).then_some(())
        });
        (host, target.unwrap())
    }

    /// The queue is given no news of its connection, so it learns only from its completions.
    fn next_event(&mut self, target: &mut Queue) -> Event {
        wait_for("the target's next event", || {
            target.flush();
            self.acceptor.poll(drop);
            target.poll()
        })
    }

    fn next_command(&mut self, target: &mut Queue) -> RequestId {
        match self.next_event(target) {
            Event::Command { request, .. } => request,
            _ => panic!("it was no command"),
        }
    }

    fn why_it_closes(&mut self, target: &mut Queue) -> String {
        loop {
            if let Event::Closed(reason) = self.next_event(target) {
                return reason.to_string();
            }
        }
    }

    /// Returns the buffer, and the descriptor that named it.
    fn read_ones(&mut self, host: &mut RdmaHostQueue<()>, target: &mut Queue) -> (Buffer, Sgl) {
        let buffer = filled(0, BYTES);
        let address = buffer.address() as u64;
        host.submit(read(), Transfer::Read(buffer), ());
        let key = host.commands.iter().flatten().next().unwrap().key.unwrap();
        host.flush().unwrap();
        let request = self.next_command(target);
        send(target, request, 1);
        let finished = wait_for("the answer", || host.poll().unwrap());
        let Transfer::Read(buffer) = finished.transfer else { panic!("it was a read") };
        assert!(*buffer == [1; BYTES]);
        (buffer, KeyedSgl::new(address, 4096, key).into())
    }
}

fn send(target: &mut Queue, request: RequestId, byte: u8) {
    target.send(request, filled(byte, BYTES), 0..BYTES, Completion::SUCCESS);
    target.flush();
}

/// Sends the first `bytes` of `sqe` and then `data`, which the caller keeps. The host is of no use after.
fn forge(host: &mut RdmaHostQueue<()>, sqe: Sqe, bytes: u32, data: Option<&Buffer>) {
    let Stage::Linked(link) = &mut host.stage else { panic!("it is not connected") };
    let mut head = link.capsules.fill(0, sqe.as_bytes());
    head.bytes = bytes;
    let data = data.map(|data| link.pair.device.segment(data, 0..data.len()).unwrap());
    // SAFETY: the caller keeps the data until the host is dropped.
    unsafe { link.pair.push(0, Work::Send { head, data, invalidate: None }) };
    link.pair.post().unwrap();
}

#[test]
#[ignore = "needs the guest's Soft-RoCE"]
fn a_target_that_answers_late_cannot_reach_a_buffer_that_was_given_back() {
    let mut rig = Rig::new();
    let (mut host, mut target) = rig.connect(1, 4);
    host.submit(read(), Transfer::Read(filled(0, BYTES)), ());
    host.flush().unwrap();
    let request = rig.next_command(&mut target);
    let Some(((), Transfer::Read(buffer))) = host.abandon().next() else { panic!("it was lost") };
    send(&mut target, request, 9);
    assert!(target.waits_for_host(), "the write was not posted");
    // Soft-RoCE retries that write for ever. A whole later exchange shows that it has had its turn.
    let (mut later, mut its_target) = rig.connect(1, 4);
    rig.read_ones(&mut later, &mut its_target);
    assert!(*buffer == [0; BYTES]);
}

#[test]
#[ignore = "needs the guest's Soft-RoCE"]
fn a_key_opens_nothing_once_its_command_has_ended() {
    let mut rig = Rig::new();
    let (mut host, mut target) = rig.connect(1, 4);
    let (buffer, sgl) = rig.read_ones(&mut host, &mut target);
    forge(&mut host, Sqe { sgl, ..read() }, 64, None);
    let request = rig.next_command(&mut target);
    send(&mut target, request, 9);
    assert!(rig.why_it_closes(&mut target).contains("remote access error"));
    assert!(*buffer == [1; BYTES]);
}

#[test]
#[ignore = "needs the guest's Soft-RoCE"]
fn a_bad_capsule_ends_its_own_connection_and_no_other() {
    let (mut rig, long) = (Rig::new(), filled(0, 40_000));
    let (mut bystander, mut its_target) = rig.connect(1, 4);
    for (count, bytes, data, why) in [
        (1, 63, None, "shorter than a command"),
        (1, 64, Some(&long), "RDMA: "),
        (6, 64, None, "more commands than the queue has entries"),
    ] {
        let (mut host, mut target) = rig.connect(1, 4);
        (0..count).for_each(|_| forge(&mut host, read(), bytes, data));
        let reason = rig.why_it_closes(&mut target);
        assert!(reason.contains(why), "{reason}");
        rig.read_ones(&mut bystander, &mut its_target);
    }
    let (_host, mut target) = rig.connect(0, 4);
    target.bind(&Connect {
        queue_id: 1,
        sq_size: 4,
        disable_flow_control: false,
        keep_alive_ms: 0,
    });
    assert!(rig.why_it_closes(&mut target).contains("another queue"));
}

#[test]
#[ignore = "needs the guest's Soft-RoCE"]
fn an_admin_queue_is_served_while_unread_io_queues_hold_every_shared_receive() {
    let mut rig = Rig::new();
    let (mut admin, mut its_target) = rig.connect(0, 4);
    let mut unread: Vec<_> = (0..5).map(|_| rig.connect(1, 127)).collect();
    for (host, _) in &mut unread {
        (0..127).for_each(|_| host.submit(read(), Transfer::None, ()));
        host.flush().unwrap();
    }
    wait_for("every receive to be taken", || {
        rig.acceptor.poll(drop);
        let bytes: u64 = unread.iter().map(|(_, target)| target.transferred_bytes()).sum();
        (bytes == 512 * 64).then_some(())
    });
    rig.read_ones(&mut admin, &mut its_target);
}
