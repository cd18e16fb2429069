//! A drive's controller: starting and stopping it, and its admin queue. Every call here blocks.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use sluicefs_fabric::PAGE_BYTES;
use sluicefs_proto::nvme::{
    AdminCommand, Capabilities, Configuration, ControllerStatus, HealthLog, IDENTIFY_BYTES,
    Identify, IdentifyController, IdentifyNamespace, LbaFormat, NamespaceList, QueueCommand,
    QueueCounts, Sqe, feature, register,
};
use zerocopy::FromBytes;

use super::arena::Arena;
use super::function::Function;
use super::ring::{MAX_COMMAND_PAGES, MAX_ENTRIES, Ring};
use super::sys;

const ADMIN_ENTRIES: u16 = 64;
const WANTED_QUEUES: u16 = 512;
const HAS_WRITE_ZEROES: u16 = 1 << 3;

/// A drive may claim to change state in no time at all.
const MIN_TRANSITION: Duration = Duration::from_secs(2);
const LONGEST_NAP: Duration = Duration::from_millis(10);

pub(super) struct Controller {
    function: Arc<Function>,
    capabilities: Capabilities,
    admin: Ring,
    last_command_id: u16,
    arena: Arena,
    timeout: Duration,
    /// False from an unanswered command until the next start, since that may yet be answered.
    responsive: bool,
}

/// What I/O needs to know about a drive. A reset must not change it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Shape {
    pub nsid: u32,
    /// In our blocks of 4,096 bytes.
    pub blocks: u64,
    /// The drive's blocks in one of ours, as a power of two.
    pub sector_shift: u8,
    pub command_blocks: usize,
    pub queue_pairs: u16,
    pub has_write_cache: bool,
    pub has_write_zeroes: bool,
}

/// Counts its naps and not the clock, so a process that was paused does not blame the drive.
fn wait_for<T>(limit: Duration, mut look: impl FnMut() -> Option<T>) -> Option<T> {
    let (mut waited, mut nap) = (Duration::ZERO, Duration::from_micros(20));
    loop {
        let found = look();
        if found.is_some() || waited >= limit {
            return found;
        }
        std::thread::sleep(nap);
        (waited, nap) = (waited + nap, LONGEST_NAP.min(2 * nap));
    }
}

fn timed_out(cause: &'static str) -> io::Error {
    io::Error::new(io::ErrorKind::TimedOut, cause)
}

impl Controller {
    /// Resets the controller and starts it with only its admin queue.
    pub fn open(function: Function, timeout: Duration) -> io::Result<Self> {
        let capabilities = Capabilities(function.read_wide(register::CAPABILITIES));
        let stride = capabilities.doorbell_stride_bytes();
        if capabilities.0 == u64::MAX {
            return Err(io::Error::other("it doesn't answer on the bus"));
        } else if capabilities.min_page_bytes() != PAGE_BYTES as u64 {
            return Err(io::Error::other("it has no memory pages of 4 KiB"));
        } else if capabilities.max_sq_size() == 0
            || register::DOORBELLS + 4 * stride > function.register_bytes()
        {
            return Err(io::Error::other("it has no room for a queue"));
        }
        let (function, mut arena) = (Arc::new(function), Arena::default());
        let area = arena.take(function.container())?;
        let admin = Ring::new(Arc::clone(&function), area, 0, ADMIN_ENTRIES, stride);
        let (last_command_id, responsive) = (0, false);
        let mut controller =
            Self { function, capabilities, admin, last_command_id, arena, timeout, responsive };
        controller.stop()?;
        controller.start()?;
        Ok(controller)
    }

    pub fn function(&self) -> &Arc<Function> {
        &self.function
    }

    fn status(&self) -> ControllerStatus {
        ControllerStatus(self.function.read(register::STATUS))
    }

    /// Why it needs a reset, if it does.
    pub fn fault(&self) -> Option<&'static str> {
        match self.status() {
            status if status.is_absent() => Some("doesn't answer on the bus"),
            status if status.is_fatal() => Some("reports a fatal fault"),
            status if !status.is_ready() => Some("has stopped by itself"),
            _ if !self.responsive => Some("left an admin command unanswered"),
            _ => None,
        }
    }

    fn wait_for_status(&self, is_awaited: impl Fn(ControllerStatus) -> bool) -> bool {
        let limit = self.capabilities.longest_transition().max(MIN_TRANSITION);
        let settled = |status: &ControllerStatus| status.is_absent() || is_awaited(*status);
        wait_for(limit, || Some(self.status()).filter(settled)).is_some_and(|it| !it.is_absent())
    }

    /// Ends every command and queue. Only if it succeeds is the drive known to touch no memory.
    pub fn stop(&mut self) -> io::Result<()> {
        self.responsive = false;
        // Disabling a controller that is still starting has no defined result.
        if Configuration(self.function.read(register::CONFIGURATION)).is_enabled() {
            self.wait_for_status(|status| status.is_ready() || status.is_fatal());
        }
        let disable = || {
            self.function.write(register::CONFIGURATION, 0);
            self.wait_for_status(|status| !status.is_ready() && !status.is_fatal())
        };
        let disabled = disable();
        self.function.allow_dma(false)?;
        if disabled || (self.function.reset().is_ok() && disable()) {
            return Ok(());
        }
        Err(timed_out("it doesn't stop when it is reset"))
    }

    /// It must be stopped.
    pub fn start(&mut self) -> io::Result<()> {
        self.admin.clear();
        let (function, last) = (&self.function, u32::from(ADMIN_ENTRIES - 1));
        function.allow_dma(true)?;
        function.write(register::ADMIN_QUEUE_SIZES, last << 16 | last);
        function.write_wide(register::ADMIN_SUBMISSIONS, self.admin.submissions_iova());
        function.write_wide(register::ADMIN_COMPLETIONS, self.admin.completions_iova());
        function.write(register::CONFIGURATION, Configuration::ENABLED.0);
        let settled = self.wait_for_status(|status| status.is_ready() || status.is_fatal());
        if !settled || self.status().is_fatal() {
            return Err(timed_out("it doesn't become ready"));
        }
        // The admin queue can't be made without an interrupt.
        function.write(register::INTERRUPT_MASK_SET, u32::MAX);
        self.responsive = true;
        Ok(())
    }

    fn execute(&mut self, sqe: Sqe) -> io::Result<u64> {
        if !self.responsive {
            return Err(timed_out("it is waiting to be reset"));
        }
        self.last_command_id = self.last_command_id % ADMIN_ENTRIES + 1;
        self.admin.push_entry(sqe, self.last_command_id);
        self.admin.announce();
        let answer = wait_for(self.timeout, || match self.admin.pop() {
            None => self.fault().map(|_| None),
            answer => Some(answer),
        });
        let answer = answer.flatten().filter(|cqe| cqe.command_id.get() == self.last_command_id);
        let Some(completion) = answer.map(|cqe| cqe.completion()) else {
            self.responsive = false;
            return Err(timed_out("it left an admin command unanswered"));
        };
        self.admin.announce();
        if !completion.status.is_success() {
            let (opcode, status) = (sqe.opcode, completion.status);
            let cause = format!("it answered admin command {opcode:#04x} with {status}");
            return Err(io::Error::other(cause));
        }
        Ok(completion.result)
    }

    fn fetch<T: FromBytes>(&mut self, command: AdminCommand) -> io::Result<T> {
        self.execute(command.encode().with_pages(self.admin.data_iova(), 0))?;
        let page: [u64; PAGE_BYTES / 8] = self.admin.data();
        let value = T::read_from_prefix(zerocopy::IntoBytes::as_bytes(&page));
        Ok(value.map(|(value, _)| value).unwrap_or_else(|_| panic!("admin data fits in a page")))
    }

    pub fn identify(&mut self) -> io::Result<IdentifyController> {
        self.fetch(AdminCommand::Identify(Identify::Controller))
    }

    pub fn health(&mut self) -> io::Result<HealthLog> {
        self.fetch(sys::health_command())
    }

    /// Finds the namespace and asks for I/O queues. It is done once after each start.
    pub fn prepare(&mut self) -> io::Result<Shape> {
        let identity = self.identify()?;
        let nsid = if identity.nn.get() == 1 { 1 } else { self.only_namespace()? };
        let namespace = self.fetch(AdminCommand::Identify(Identify::Namespace { nsid }))?;
        let (blocks, sector_shift) = layout(&namespace).map_err(io::Error::other)?;

        let wanted = QueueCounts { submission: WANTED_QUEUES - 1, completion: WANTED_QUEUES - 1 };
        let (feature, value) = (feature::NUMBER_OF_QUEUES, wanted.into());
        let ask = AdminCommand::SetFeatures { feature, value, save: false };
        let granted = self.execute(ask.encode().with_pages(0, 0))?;
        let granted = QueueCounts::from((granted & 0xffff_ffff) as u32);
        let doorbell_bytes = self.function.register_bytes() - register::DOORBELLS;
        let with_doorbells = doorbell_bytes / (2 * self.capabilities.doorbell_stride_bytes()) - 1;
        let queue_pairs = (granted.submission.min(granted.completion).min(WANTED_QUEUES - 1) + 1)
            .min(u16::try_from(with_doorbells).unwrap_or(u16::MAX));

        let pages = identity.max_transfer_bytes(PAGE_BYTES as u64) / PAGE_BYTES as u64;
        Ok(Shape {
            nsid,
            blocks,
            sector_shift,
            command_blocks: usize::try_from(pages).unwrap_or(usize::MAX).min(MAX_COMMAND_PAGES),
            queue_pairs,
            has_write_cache: identity.vwc & 1 != 0,
            has_write_zeroes: identity.oncs.get() & HAS_WRITE_ZEROES != 0,
        })
    }

    fn only_namespace(&mut self) -> io::Result<u32> {
        let active: NamespaceList =
            self.fetch(AdminCommand::Identify(Identify::ActiveNamespaces { after: 0 }))?;
        match active.ids().collect::<Vec<_>>()[..] {
            [nsid] => Ok(nsid),
            ref ids => Err(io::Error::other(format!("it has {} namespaces, not one", ids.len()))),
        }
    }

    /// Memory for the queue pair `id`, of which the drive knows nothing yet.
    pub fn new_ring(&mut self, id: u16) -> io::Result<Ring> {
        let area = self.arena.take(self.function.container())?;
        let entries = self.capabilities.max_sq_size().min(MAX_ENTRIES - 1) + 1;
        let stride = self.capabilities.doorbell_stride_bytes();
        Ok(Ring::new(Arc::clone(&self.function), area, id, entries, stride))
    }

    pub fn create_queues(&mut self, ring: &mut Ring) -> io::Result<()> {
        ring.clear();
        let (id, entries) = (ring.id, ring.entries);
        self.execute_all([
            QueueCommand::CreateCompletions { id, entries, address: ring.completions_iova() },
            QueueCommand::CreateSubmissions { id, entries, address: ring.submissions_iova() },
        ])
    }

    pub fn delete_queues(&mut self, id: u16) -> io::Result<()> {
        use QueueCommand::{DeleteCompletions, DeleteSubmissions};
        self.execute_all([DeleteSubmissions { id }, DeleteCompletions { id }])
    }

    fn execute_all(&mut self, commands: [QueueCommand; 2]) -> io::Result<()> {
        commands.iter().try_for_each(|command| self.execute(command.encode()).map(drop))
    }

    /// The drive must have deleted its queues, or been stopped since it had them.
    pub fn recycle(&mut self, ring: Ring) {
        self.arena.give_back(ring.into_area());
    }
}

/// A namespace's size in our blocks, and its own blocks in one of ours as a power of two.
fn layout(page: &[u8; IDENTIFY_BYTES]) -> Result<(u64, u8), String> {
    let namespace: &IdentifyNamespace = zerocopy::transmute_ref!(page);
    // Two more bits of the index lie apart, and choose among the formats that follow the first 16.
    let index = usize::from(namespace.flbas & 0xf | namespace.flbas >> 1 & 0x30);
    let formats = &page[std::mem::offset_of!(IdentifyNamespace, lbaf)..];
    let (formats, _) = <[LbaFormat; 64]>::ref_from_prefix(formats).expect("they fit in the page");
    match formats[index] {
        _ if namespace.nsze.get() == 0 => Err("it has no namespace".into()),
        LbaFormat { ms, .. } if ms.get() != 0 => {
            Err(format!("it is formatted with {ms} bytes of metadata in each block"))
        }
        LbaFormat { lbads: bits @ 9..=12, .. } => {
            let blocks = namespace.nsze.get() >> (12 - bits);
            Ok((blocks.min(u64::MAX / PAGE_BYTES as u64), 12 - bits))
        }
        _ => Err("its blocks are not of 512 to 4,096 bytes".into()),
    }
}

impl Drop for Controller {
    /// A shutdown has the drive save its cache, and expect the loss of power.
    fn drop(&mut self) {
        if self.fault().is_none() {
            let configuration = Configuration::ENABLED.with_normal_shutdown();
            self.function.write(register::CONFIGURATION, configuration.0);
            let ended = |status: &ControllerStatus| status.has_shut_down() || status.is_absent();
            if wait_for(self.timeout, || Some(self.status()).filter(ended)).is_none() {
                tracing::warn!("a drive did not finish shutting down; check its health");
            }
        }
        // Closing the function takes this away too, but only after our memory is unmapped.
        let _ = self.function.allow_dma(false);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn layout_of(sectors: u64, flbas: u8, at: usize, format: [u8; 4]) -> Result<(u64, u8), String> {
        let mut page = [0; IDENTIFY_BYTES];
        page[..8].copy_from_slice(&sectors.to_le_bytes());
        page[26] = flbas;
        page[128 + 4 * at..][..4].copy_from_slice(&format);
        layout(&page)
    }

    #[test]
    fn only_formats_that_divide_our_blocks_and_have_no_metadata_are_driven() {
        assert_eq!(layout_of(87, 0, 0, [0, 0, 9, 0]), Ok((10, 3)));
        assert_eq!(layout_of(87, 0x62, 50, [0, 0, 12, 0]), Ok((87, 0)));
        assert!(layout_of(87, 1, 1, [8, 0, 12, 0]).unwrap_err().contains("metadata"));
        assert!(layout_of(0, 0, 0, [0, 0, 9, 0]).is_err());
        for bits in [0, 8, 13, 255] {
            assert!(layout_of(87, 0, 0, [0, 0, bits, 0]).is_err());
        }
    }
}
