//! The host's end of an NVMe/TCP connection. It carries any command, and knows what none means.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::ops::Range;
use std::os::fd::{AsRawFd, RawFd};
use std::time::Duration;

use mio::net::TcpStream;
use sluicefs_proto::nvme::tcp::{
    DataRange, Digests, Fatal, FatalStatus, Framing, IcReq, IcResp, Pdu, Sender, offset,
};
use sluicefs_proto::nvme::{ADMIN_IN_CAPSULE_BYTES, Completion, Sgl, Sqe, Status};
use socket2::SockRef;

use super::inbox::Verdict;
use super::link::{Link, event_source};
use super::outbox::Source;
use super::{TURN_BYTES, wire_length};
use crate::{Buffer, CloseReason, Finished, Transfer};

/// A command id is a slot's index in these low bits, and above them a count of the slot's uses, so
/// that a target's answer to an earlier command is not taken for one to the present.
const INDEX_BITS: u32 = 10;
/// Keeps ids clear of 0xffff, which error logs use for "no command".
const COMMAND_ID_MASK: u16 = 0x7fff;
/// Granted data joins the outbox only while that holds less than this. So new capsules overtake
/// queued data, and their R2Ts are back before it has drained.
const FEED_BYTES: usize = 256 << 10;

/// The host's end of a queue pair. `C` is the caller's context for each command.
///
/// A turn is [`poll`](Self::poll) until `None`, [`submit`](Self::submit) while there is room, and
/// [`flush`](Self::flush). After an error, only [`abandon`](Self::abandon) is of use.
pub struct TcpHostQueue<C> {
    link: Link,
    reading: Reading,
    in_capsule_bytes: usize,
    max_h2c_data_bytes: usize,
    commands: Vec<Option<Command<C>>>,
    /// For each free slot, the id that its next command takes.
    free_ids: Vec<u16>,
    submitted_count: u64,
    /// The slots whose R2T has not yet been served in full, oldest first.
    grants: VecDeque<usize>,
    /// Where in the stream the latest H2CData ends.
    granted_position: u64,
    granted_written_bytes: u64,
}

enum Reading {
    IcResp(Digests),
    Head,
    C2HData { index: usize, end: usize, success: bool },
}

struct Command<C> {
    id: u16,
    serial: u64,
    context: C,
    transfer: Transfer,
    /// The bytes that have come from the target, or been queued for it.
    moved_bytes: usize,
    /// The end of the latest R2T, and its tag.
    granted_bytes: usize,
    transfer_tag: u16,
    /// Where in the stream its latest PDU ends. The target can't answer before it has that.
    queued_position: u64,
    saw_last: bool,
    damaged: bool,
}

event_source!(TcpHostQueue<C>);

impl Transfer {
    fn is_write(&self) -> bool {
        matches!(self, Self::Write(_) | Self::WritePayload(_))
    }

    fn push(&self, link: &mut Link, pdu: &Pdu, range: Range<usize>) {
        let (source, digest) = match self {
            Self::Write(buffer) => (Source::Shared(buffer.clone()), None),
            Self::WritePayload(payload) => {
                let whole = range.len() == self.bytes();
                (Source::Payload(payload.clone()), whole.then(|| payload.wire_digest()))
            }
            Self::None | Self::Read(_) => unreachable!("only writes send data"),
        };
        link.outbox.push_data(link.framing, pdu, source, range, digest);
    }
}

impl<C> TcpHostQueue<C> {
    /// The most commands that a queue can have outstanding.
    pub const MAX_DEPTH: u16 = 1 << INDEX_BITS;

    /// Starts to connect. `depth` bounds the outstanding commands: with a submission queue of one
    /// entry more, that can never overflow.
    ///
    /// # Panics
    /// If `depth` exceeds [`Self::MAX_DEPTH`].
    pub fn connect(target: SocketAddr, digests: Digests, depth: u16) -> io::Result<Self> {
        assert!(depth <= Self::MAX_DEPTH);
        let stream = TcpStream::connect(target)?;
        refuse_self_connection(&stream, target)?;
        let mut link = Link::new(stream, Sender::Controller)?;
        link.push(&Pdu::IcReq(IcReq::new(digests)));
        Ok(Self {
            link,
            reading: Reading::IcResp(digests),
            in_capsule_bytes: ADMIN_IN_CAPSULE_BYTES,
            max_h2c_data_bytes: 0,
            commands: (0..depth).map(|_| None).collect(),
            free_ids: (0..depth).rev().collect(),
            submitted_count: 0,
            grants: VecDeque::with_capacity(depth.into()),
            granted_position: 0,
            granted_written_bytes: 0,
        })
    }

    /// Marks its packets from now on with this IP traffic class.
    pub fn set_traffic_class(&self, target: SocketAddr, class: u8) -> io::Result<()> {
        crate::transport::set_traffic_class(&SockRef::from(&self.link.socket.stream), target, class)
    }

    /// Sets the longest write that goes in its capsule. It starts at what admin and fabrics commands
    /// may always carry, so an I/O queue sets it once Connect has succeeded.
    pub fn set_in_capsule_bytes(&mut self, bytes: usize) {
        self.in_capsule_bytes = bytes;
    }

    /// Whether the target has answered ICReq, and fewer commands are outstanding than the depth.
    pub fn has_room(&self) -> bool {
        !self.free_ids.is_empty() && !matches!(self.reading, Reading::IcResp(_))
    }

    /// Whether any command is outstanding.
    pub fn is_busy(&self) -> bool {
        self.free_ids.len() < self.commands.len()
    }

    /// Whether `poll` or `flush` can get on without new readiness.
    pub fn has_work(&self) -> bool {
        self.link.has_work() || self.link.socket.writable && !self.grants.is_empty()
    }

    /// A count that grows as the target sends bytes or takes data that it asked for. Capsules don't
    /// count: the kernel accepts those for a target that has stopped.
    pub fn progress(&self) -> u64 {
        self.link.socket.read_bytes + self.granted_written_bytes
    }

    /// Whether the socket can fill the buffer.
    pub fn can_reach(&self, buffer: &Buffer) -> bool {
        buffer.device().is_none()
    }

    /// Whether `is_sought` holds for an outstanding command.
    pub fn any(&self, is_sought: impl Fn(&C, &Transfer) -> bool) -> bool {
        self.commands.iter().flatten().any(|command| is_sought(&command.context, &command.transfer))
    }

    /// Those that it owns.
    pub fn descriptors(&self) -> Vec<RawFd> {
        vec![self.link.socket.stream.as_raw_fd()]
    }

    /// Queues a command, and fills in its id and descriptor.
    ///
    /// # Panics
    /// Unless the queue [has room](Self::has_room).
    pub fn submit(&mut self, mut sqe: Sqe, transfer: Transfer, context: C) {
        assert!(self.has_room(), "the queue has no room for a command");
        let id = self.free_ids.pop().expect("there is room");
        let bytes = transfer.bytes();
        let in_capsule = transfer.is_write() && (1..=self.in_capsule_bytes).contains(&bytes);
        let kind = if in_capsule { Sgl::IN_CAPSULE } else { Sgl::TRANSPORT };
        (sqe.command_id, sqe.sgl) = (id.into(), Sgl::new(kind, wire_length(bytes)));
        if in_capsule {
            transfer.push(&mut self.link, &Pdu::CapsuleCmd(sqe), 0..bytes);
        } else {
            self.link.push(&Pdu::CapsuleCmd(sqe));
        }
        let moved_bytes = if in_capsule { bytes } else { 0 };
        self.submitted_count += 1;
        self.commands[index_of(id)] = Some(Command {
            id,
            serial: self.submitted_count,
            context,
            transfer,
            moved_bytes,
            granted_bytes: moved_bytes,
            transfer_tag: 0,
            queued_position: self.link.queued_position(),
            saw_last: false,
            damaged: false,
        });
    }

    /// The next answered command. `None` ends the turn: nothing more has come, or the queue has had
    /// its share.
    pub fn poll(&mut self) -> Result<Option<Finished<C>>, CloseReason> {
        let finished = self.next_finished().inspect_err(|reason| self.link.close(reason))?;
        if finished.is_none() {
            self.link.inbox.end_turn();
        }
        Ok(finished)
    }

    /// Sends up to one turn's share of capsules and granted data.
    pub fn flush(&mut self) -> Result<(), CloseReason> {
        let mut share_bytes = TURN_BYTES;
        while share_bytes > 0 {
            while self.link.outbox.unsent_bytes() < FEED_BYTES && self.feed_granted_data() {}
            let granted = self.link.socket.written_bytes < self.granted_position;
            let bytes = self.link.outbox.write(&mut self.link.socket, TURN_BYTES)?;
            if bytes == 0 {
                break;
            }
            self.granted_written_bytes += if granted { bytes as u64 } else { 0 };
            share_bytes = share_bytes.saturating_sub(bytes);
        }
        Ok(())
    }

    /// Closes the connection, and gives back the outstanding commands in the order they came.
    pub fn abandon(self) -> impl Iterator<Item = (C, Transfer)> {
        let mut commands: Vec<_> = self.commands.into_iter().flatten().collect();
        commands.sort_by_key(|command| command.serial);
        commands.into_iter().map(|command| (command.context, command.transfer))
    }

    fn next_finished(&mut self) -> Result<Option<Finished<C>>, CloseReason> {
        loop {
            if let Reading::C2HData { index, end, success } = self.reading {
                let command = self.commands[index].as_mut().expect("its head was checked");
                let Transfer::Read(buffer) = &mut command.transfer else {
                    unreachable!("its head was checked");
                };
                let data = &mut buffer[command.moved_bytes..end];
                let Some(verdict) = self.link.read_data(data)? else { return Ok(None) };
                command.damaged |= matches!(verdict, Verdict::Damaged);
                command.moved_bytes = end;
                self.reading = Reading::Head;
                if success {
                    return Ok(Some(self.finish(index, Completion::SUCCESS)?));
                }
            }
            let Some(head) = self.link.read_head()? else { return Ok(None) };
            match (&self.reading, head.pdu) {
                (&Reading::IcResp(asked), Pdu::IcResp(response)) => self.open(asked, &response)?,
                (Reading::Head, Pdu::R2T(range)) => self.accept_r2t(&range)?,
                (Reading::Head, Pdu::C2HData { range, last, success }) => {
                    self.accept_data(&range, last, success)?;
                }
                (Reading::Head, Pdu::CapsuleResp(cqe)) => {
                    let (index, _) =
                        self.find(cqe.command_id.get(), offset::RESPONSE_COMMAND_ID)?;
                    return Ok(Some(self.finish(index, cqe.completion())?));
                }
                _ => return Err(FatalStatus::SEQUENCE_ERROR.into()),
            }
        }
    }

    fn open(&mut self, asked: Digests, response: &IcResp) -> Result<(), Fatal> {
        // A target may decline a digest, but data that was meant to be checked must not go unchecked.
        if response.digests() != asked {
            let status = FatalStatus::UNSUPPORTED_PARAMETER;
            return Err(Fatal { status, information: offset::DIGESTS });
        }
        self.link.framing = Framing { digests: asked, peer_alignment: response.alignment };
        self.max_h2c_data_bytes = response.max_h2c_data_bytes.get() as usize;
        self.reading = Reading::Head;
        Ok(())
    }

    /// The command that a PDU names in its field at `field_offset`, and its slot.
    fn find(&mut self, id: u16, field_offset: u32) -> Result<(usize, &mut Command<C>), Fatal> {
        let command = self.commands.get_mut(index_of(id)).and_then(Option::as_mut);
        let command = command.filter(|command| command.id == id);
        Ok((index_of(id), command.ok_or(Fatal::invalid_field(field_offset))?))
    }

    fn accept_r2t(&mut self, range: &DataRange) -> Result<(), Fatal> {
        let (index, command) = self.find(range.command_id.get(), offset::COMMAND_ID)?;
        if !command.transfer.is_write() {
            return Err(FatalStatus::SEQUENCE_ERROR.into());
        } else if command.moved_bytes < command.granted_bytes {
            return Err(FatalStatus::LIMIT_EXCEEDED.into());
        }
        command.granted_bytes = command.end_of_next(range)?;
        command.transfer_tag = range.transfer_tag.get();
        self.grants.push_back(index);
        Ok(())
    }

    fn accept_data(&mut self, range: &DataRange, last: bool, success: bool) -> Result<(), Fatal> {
        let (index, command) = self.find(range.command_id.get(), offset::COMMAND_ID)?;
        if !matches!(command.transfer, Transfer::Read(_)) || command.saw_last {
            return Err(FatalStatus::SEQUENCE_ERROR.into());
        }
        let end = command.end_of_next(range)?;
        command.saw_last = last;
        self.reading = Reading::C2HData { index, end, success };
        Ok(())
    }

    /// Queues the next H2CData, if any is due.
    fn feed_granted_data(&mut self) -> bool {
        let Some(&index) = self.grants.front() else { return false };
        let command = self.commands[index].as_mut().expect("a finished command has no grant");
        let start = command.moved_bytes;
        let bytes = (command.granted_bytes - start).min(self.max_h2c_data_bytes);
        command.moved_bytes += bytes;
        let last = command.moved_bytes == command.granted_bytes;
        let range = DataRange::new(
            command.id,
            command.transfer_tag,
            wire_length(start),
            wire_length(bytes),
        );
        command.transfer.push(&mut self.link, &Pdu::H2CData { range, last }, start..start + bytes);
        command.queued_position = self.link.queued_position();
        self.granted_position = command.queued_position;
        if last {
            self.grants.pop_front();
        }
        true
    }

    fn finish(&mut self, index: usize, mut completion: Completion) -> Result<Finished<C>, Fatal> {
        let written_bytes = self.link.socket.written_bytes;
        let in_order = |command: &mut Command<C>| {
            let is_whole = command.moved_bytes == command.transfer.bytes();
            command.queued_position <= written_bytes
                && (is_whole || !command.transfer.is_write() || !completion.status.is_success())
        };
        let command = self.commands[index].take_if(in_order).ok_or(FatalStatus::SEQUENCE_ERROR)?;
        if command.moved_bytes < command.granted_bytes {
            self.grants.retain(|&granted| granted != index);
        }
        self.free_ids.push((command.id + Self::MAX_DEPTH) & COMMAND_ID_MASK);
        if command.damaged && completion.status.is_success() {
            completion = Status::TRANSIENT_TRANSPORT_ERROR.into();
        }
        let Command { context, transfer, moved_bytes, .. } = command;
        let read_bytes = if transfer.is_write() { 0 } else { moved_bytes };
        Ok(Finished { context, transfer, completion, read_bytes })
    }
}

impl<C> Command<C> {
    /// Where `range` ends, if it carries on from the data so far and stays within the transfer.
    fn end_of_next(&self, range: &DataRange) -> Result<usize, Fatal> {
        let (start, bytes) = (range.offset.get() as usize, range.length.get() as usize);
        if start != self.moved_bytes || bytes > self.transfer.bytes() - start {
            return Err(FatalStatus::DATA_OUT_OF_RANGE.into());
        }
        Ok(start + bytes)
    }
}

fn index_of(command_id: u16) -> usize {
    usize::from(command_id) & ((1 << INDEX_BITS) - 1)
}

/// With nobody listening on a local port, the kernel may pick that same port as the source, and TCP
/// then connects the socket to itself. It would keep the node from binding its port again.
fn refuse_self_connection(stream: &TcpStream, target: SocketAddr) -> io::Result<()> {
    let local = stream.local_addr()?;
    if local.port() == target.port() && (local.ip() == target.ip() || target.ip().is_unspecified())
    {
        // A reset leaves nothing behind in TIME_WAIT.
        SockRef::from(stream).set_linger(Some(Duration::ZERO))?;
        return Err(io::ErrorKind::ConnectionRefused.into());
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use socket2::{Domain, Socket, Type};

    use super::*;

    #[test]
    fn a_socket_that_reached_itself_is_refused_and_frees_the_port() {
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        socket.bind(&SocketAddr::from(([127, 0, 0, 1], 0)).into()).unwrap();
        let own = socket.local_addr().unwrap();
        socket.connect(&own).unwrap();
        let (stream, own) = (TcpStream::from_std(socket.into()), own.as_socket().unwrap());
        let refusal = refuse_self_connection(&stream, own).unwrap_err();
        assert_eq!(refusal.kind(), io::ErrorKind::ConnectionRefused);
        drop(stream);
        std::net::TcpListener::bind(own).unwrap();
    }
}
