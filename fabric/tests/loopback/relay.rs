//! Sits between the two ends, and splits or alters what passes.

use std::collections::VecDeque;
use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};

pub struct Relay {
    pub address: SocketAddr,
    /// The most bytes passed on in one direction in one turn.
    pub step_bytes: usize,
    /// Lets this many more bytes towards the target pass, and then flips bits in one.
    pub damage_to_target: Option<(usize, u8)>,
    pub damage_to_host: Option<(usize, u8)>,
    listener: TcpListener,
    target: SocketAddr,
    pipes: Vec<Pipe>,
}

struct Pipe {
    from: TcpStream,
    to: TcpStream,
    to_target: bool,
    held: VecDeque<u8>,
}

impl Relay {
    pub fn new(target: SocketAddr, step_bytes: usize) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        let (address, pipes) = (listener.local_addr().unwrap(), Vec::new());
        Self {
            address,
            step_bytes,
            damage_to_target: None,
            damage_to_host: None,
            listener,
            target,
            pipes,
        }
    }

    pub fn turn(&mut self) {
        while let Ok((host, _)) = self.listener.accept() {
            let target = TcpStream::connect(self.target).unwrap();
            for (from, to, to_target) in [(&host, &target, true), (&target, &host, false)] {
                from.set_nonblocking(true).unwrap();
                from.set_nodelay(true).unwrap();
                let (from, to) = (from.try_clone().unwrap(), to.try_clone().unwrap());
                self.pipes.push(Pipe { from, to, to_target, held: VecDeque::new() });
            }
        }
        self.pipes.retain_mut(|pipe| {
            let damage =
                if pipe.to_target { &mut self.damage_to_target } else { &mut self.damage_to_host };
            pipe.pass(self.step_bytes, damage)
        });
    }
}

impl Pipe {
    /// Returns whether the pipe is still open.
    fn pass(&mut self, step_bytes: usize, damage: &mut Option<(usize, u8)>) -> bool {
        if self.held.is_empty() {
            let mut bytes = [0; 8192];
            match self.from.read(&mut bytes) {
                Ok(count @ 1..) => self.held.extend(&bytes[..count]),
                Err(error) if error.kind() == ErrorKind::WouldBlock => return true,
                _ => {
                    let _ = self.to.shutdown(Shutdown::Write);
                    return false;
                }
            }
            *damage = damage.and_then(|(at, flip)| {
                let later = at.checked_sub(self.held.len());
                self.held.get_mut(at).into_iter().for_each(|byte| *byte ^= flip);
                Some((later?, flip))
            });
        }
        let held = self.held.make_contiguous();
        match self.to.write(&held[..step_bytes.min(held.len())]) {
            Ok(count) => drop(self.held.drain(..count)),
            Err(error) => return error.kind() == ErrorKind::WouldBlock,
        }
        true
    }
}
