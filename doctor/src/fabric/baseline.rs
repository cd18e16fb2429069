//! The limit that a target is held to: the same bytes, over a loopback socket with no protocol.
//!
//! Two threads spin on one connection. A request is as long as a command's PDU. Its answer is as
//! long as a read's PDUs, and its data is sent straight from a random place in RAM. Each side
//! batches all that it has into one system call.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::time::Instant;

use sluicefs_proto::message::{Load, Measurement};

use super::load::Stopwatch;

const REQUEST_BYTES: usize = 72;
/// The heads of a data PDU and of a response.
const HEAD_BYTES: usize = 48;
/// Linux takes no more in one call.
const MAX_SLICES: usize = 1024;

/// Runs a `load` of reads of `memory`, which holds at least one of its blocks.
pub fn run(load: &Load, memory: &[u8]) -> io::Result<Measurement> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let host = TcpStream::connect(listener.local_addr()?)?;
    let (target, _) = listener.accept()?;
    for socket in [&host, &target] {
        socket.set_nodelay(true)?;
        socket.set_nonblocking(true)?;
    }
    std::thread::scope(|scope| {
        // It ends, with an error, when the host's socket is dropped.
        scope.spawn(move || serve(target, load, memory));
        ask(host, load)
    })
}

/// Zero if the call would have had to wait.
fn moved(result: io::Result<usize>) -> io::Result<usize> {
    match result {
        Ok(0) => Err(ErrorKind::UnexpectedEof.into()),
        Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
            Ok(0)
        }
        result => result,
    }
}

fn serve(mut socket: TcpStream, load: &Load, memory: &[u8]) -> io::Result<()> {
    let (bytes, mut random) = (load.block_bytes as usize, fastrand::Rng::new());
    let (mut requests, mut unanswered_bytes) = (vec![0; load.depth as usize * REQUEST_BYTES], 0);
    let mut answers = Vec::with_capacity(2 * load.depth as usize);
    loop {
        unanswered_bytes += moved(socket.read(&mut requests))?;
        answers.clear();
        for _ in 0..unanswered_bytes / REQUEST_BYTES {
            let data = &memory[random.usize(..memory.len() / bytes) * bytes..][..bytes];
            answers.extend([&[0; HEAD_BYTES], data].map(IoSlice::new));
        }
        unanswered_bytes %= REQUEST_BYTES;
        let mut unsent = &mut answers[..];
        while !unsent.is_empty() {
            let sent = moved(socket.write_vectored(&unsent[..unsent.len().min(MAX_SLICES)]))?;
            IoSlice::advance_slices(&mut unsent, sent);
        }
    }
}

fn ask(mut socket: TcpStream, load: &Load) -> io::Result<Measurement> {
    let (depth, answer_bytes) = (load.depth as usize, HEAD_BYTES + load.block_bytes as usize);
    // Each outstanding command has a place of its own in this ring, as it has a buffer in a host.
    let (mut ring, requests) = (vec![0; depth * answer_bytes], vec![0; depth * REQUEST_BYTES]);
    let (mut received_bytes, mut unsent_bytes) = (0, requests.len());
    let mut sent = VecDeque::from(vec![Instant::now(); depth]);
    let mut stopwatch = Stopwatch::start(load);
    while !sent.is_empty() {
        if unsent_bytes > 0 {
            unsent_bytes -= moved(socket.write(&requests[..unsent_bytes]))?;
        }
        let (behind, ahead) = ring.split_at_mut(received_bytes % (depth * answer_bytes));
        let before = received_bytes / answer_bytes;
        received_bytes += moved(socket.read_vectored(&mut [ahead, behind].map(IoSliceMut::new)))?;
        for _ in before..received_bytes / answer_bytes {
            let now = Instant::now();
            if stopwatch.note(sent.pop_front().expect("each answer was asked for"), now) {
                sent.push_back(now);
                unsent_bytes += REQUEST_BYTES;
            }
        }
    }
    Ok(stopwatch.finish())
}
