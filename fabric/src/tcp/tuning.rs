//! The options of every TCP connection that SluiceFS makes or accepts.

use std::io;
use std::os::fd::{AsFd, AsRawFd};

use libc::c_int;

/// From `linux/tcp.h`, since Linux 6.15.
const TCP_RTO_MAX_MS: c_int = 44;
/// The least that Linux allows. With it, TCP gives up on a silent peer after about 15 s, or
/// after 2 s if the peer has shrunk its window to nothing.
const LONGEST_BACK_OFF_MS: c_int = 1000;
const OPTION_BYTES: libc::socklen_t = c_int::BITS / 8;

/// Has small messages sent at once, and lost ones again at least every second. Otherwise a
/// connection stays silent, once the network is back, for up to as long again as it was cut.
pub fn tune(socket: &impl AsFd) -> io::Result<()> {
    let (descriptor, value) = (socket.as_fd().as_raw_fd(), LONGEST_BACK_OFF_MS);
    let value = (&raw const value).cast();
    // An older kernel refuses it, and there each kind of connection has its own timeout.
    // SAFETY: the descriptor is open, and the value is an int that outlives the call.
    _ = unsafe {
        libc::setsockopt(descriptor, libc::IPPROTO_TCP, TCP_RTO_MAX_MS, value, OPTION_BYTES)
    };
    socket2::SockRef::from(socket).set_tcp_nodelay(true)
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};
    use std::path::Path;

    use super::*;

    #[test]
    fn the_back_off_is_capped_where_the_kernel_can() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let stream = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        tune(&stream).unwrap();
        let (mut found, mut length): (c_int, _) = (0, OPTION_BYTES);
        let (descriptor, value) = (stream.as_raw_fd(), (&raw mut found).cast());
        // SAFETY: both point to integers of the right size.
        unsafe {
            libc::getsockopt(descriptor, libc::IPPROTO_TCP, TCP_RTO_MAX_MS, value, &raw mut length)
        };
        let can = Path::new("/proc/sys/net/ipv4/tcp_rto_max_ms").exists();
        assert_eq!((found, stream.nodelay().unwrap()), (if can { 1000 } else { 0 }, true));
    }
}
