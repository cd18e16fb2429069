//! What Identify returns. Fields carry the names that the specification abbreviates them to.
//! Start from `zerocopy::FromZeros::new_zeroed`.

use zerocopy::FromZeros;
use zerocopy::little_endian::{U16, U32, U64};

use super::{Nqn, Sqe};

/// The length of every Identify structure.
pub const IDENTIFY_BYTES: usize = 4096;

/// `text` as Identify's ASCII fields hold it: cut to fit, or padded with spaces.
pub fn ascii_field<const N: usize>(text: &str) -> [u8; N] {
    std::array::from_fn(|at| text.as_bytes().get(at).copied().unwrap_or(b' '))
}

wire_struct! {
    /// The Identify Controller structure.
    pub struct IdentifyController[4096] {
        /// PCI vendor id.
        0 => pub vid: U16,
        /// PCI subsystem vendor id.
        2 => pub ssvid: U16,
        /// Serial number.
        4 => pub sn: [u8; 20],
        /// Model number.
        24 => pub mn: [u8; 40],
        /// Firmware revision.
        64 => pub fr: [u8; 8],
        /// Recommended arbitration burst.
        72 => pub rab: u8,
        /// IEEE organisation id.
        73 => pub ieee: [u8; 3],
        /// Multi-path capabilities. Bit 1: the subsystem may have several controllers.
        76 => pub cmic: u8,
        /// The largest transfer, as a power of two of the smallest page. Zero is no limit.
        77 => pub mdts: u8,
        /// Controller id.
        78 => pub cntlid: U16,
        /// The same as the version property.
        80 => pub ver: U32,
        84 => unused_84: [u8; 8],
        /// Optional asynchronous events.
        92 => pub oaes: U32,
        /// Attributes. Bit 0: 128-bit host ids. Bit 6: any command restarts the keep-alive timer.
        96 => pub ctratt: U32,
        100 => unused_100: [u8; 11],
        /// Controller type: 1 for I/O, 2 for discovery.
        111 => pub cntrltype: u8,
        112 => unused_112: [u8; 144],
        /// Optional admin commands.
        256 => pub oacs: U16,
        /// Concurrent aborts, less one.
        258 => pub acl: u8,
        /// Outstanding asynchronous event requests, less one.
        259 => pub aerl: u8,
        /// Firmware slots.
        260 => pub frmw: u8,
        /// Log page attributes.
        261 => pub lpa: u8,
        /// Error log entries, less one.
        262 => pub elpe: u8,
        263 => unused_263: [u8; 57],
        /// The keep-alive timer's granularity, in units of 100 ms. Never zero on a fabric.
        320 => pub kas: U16,
        322 => unused_322: [u8; 190],
        /// Submission entry sizes: [`Self::SQES`].
        512 => pub sqes: u8,
        /// Completion entry sizes: [`Self::CQES`].
        513 => pub cqes: u8,
        /// The most commands outstanding on one queue.
        514 => pub maxcmd: U16,
        /// The highest valid namespace id.
        516 => pub nn: U32,
        /// Optional NVM commands.
        520 => pub oncs: U16,
        /// Fused operations.
        522 => pub fuses: U16,
        /// Format attributes.
        524 => pub fna: u8,
        /// Bit 0: there is a volatile write cache.
        525 => pub vwc: u8,
        526 => unused_526: [u8; 10],
        /// Descriptor support: [`Self::SGLS_TCP`].
        536 => pub sgls: U32,
        /// The most namespaces.
        540 => pub mnan: U32,
        544 => unused_544: [u8; 224],
        /// The subsystem's name.
        768 => pub subnqn: Nqn,
        1024 => unused_1024: [u8; 768],
        /// The largest I/O command capsule, entry included, in units of 16 bytes.
        1792 => pub ioccsz: U32,
        /// The largest I/O response capsule, in units of 16 bytes.
        1796 => pub iorcsz: U32,
        /// The offset of in-capsule data, in units of 16 bytes. Zero on TCP.
        1800 => pub icdoff: U16,
        /// Bit 0: controllers are static.
        1802 => pub fcatt: u8,
        /// The most data block descriptors in a capsule.
        1803 => pub msdbd: u8,
        1804 => unused_1804: [u8; 2292],
    }
}

impl IdentifyController {
    /// Submission entries are 64 bytes.
    pub const SQES: u8 = 0x66;
    /// Completion entries are 16 bytes.
    pub const CQES: u8 = 0x44;
    /// Descriptors of any alignment, with offsets (in-capsule data) and transport data blocks.
    pub const SGLS_TCP: u32 = 1 | 1 << 20 | 1 << 21;
    /// Descriptors of any alignment, with keys and with offsets.
    pub const SGLS_RDMA: u32 = 1 | 1 << 2 | 1 << 20;

    /// The data that an I/O command's capsule may carry.
    pub fn in_capsule_bytes(&self) -> usize {
        (self.ioccsz.get() as usize).saturating_mul(16).saturating_sub(size_of::<Sqe>())
    }

    /// Advertises in-capsule data of `bytes`, rounded down to a multiple of 16.
    pub fn set_in_capsule_bytes(&mut self, bytes: usize) {
        self.ioccsz = u32::try_from((size_of::<Sqe>() + bytes) / 16).unwrap_or(u32::MAX).into();
    }

    /// The most data that one command may move, given the controller's smallest page.
    pub fn max_transfer_bytes(&self, min_page_bytes: u64) -> u64 {
        match self.mdts {
            0 | 32.. => u64::MAX,
            power => min_page_bytes.saturating_mul(1 << power),
        }
    }
}

wire_struct! {
    /// One way to divide a namespace into blocks.
    pub struct LbaFormat[4] {
        /// Metadata bytes for each block.
        0 => pub ms: U16,
        /// The block size, as a power of two.
        2 => pub lbads: u8,
        /// Relative performance.
        3 => pub rp: u8,
    }
}

wire_struct! {
    /// The Identify Namespace structure.
    pub struct IdentifyNamespace[4096] {
        /// Size in blocks.
        0 => pub nsze: U64,
        /// Capacity in blocks.
        8 => pub ncap: U64,
        /// Blocks in use.
        16 => pub nuse: U64,
        /// Features.
        24 => pub nsfeat: u8,
        /// The number of formats, less one.
        25 => pub nlbaf: u8,
        /// The format in use, in the low four bits.
        26 => pub flbas: u8,
        27 => unused_27: [u8; 3],
        /// Bit 0: several controllers may share it.
        30 => pub nmic: u8,
        31 => unused_31: [u8; 68],
        /// Bit 0: write protected.
        99 => pub nsattr: u8,
        100 => unused_100: [u8; 4],
        /// Globally unique id, or zeros.
        104 => pub nguid: [u8; 16],
        /// IEEE extended unique id, or zeros.
        120 => pub eui64: [u8; 8],
        /// The formats.
        128 => pub lbaf: [LbaFormat; 16],
        192 => unused_192: [u8; 3904],
    }
}

wire_struct! {
    /// What the NVM command set adds to Identify Controller. Zero means no limit.
    pub struct BlockLimits[4096] {
        0 => unused_0: [u8; 3],
        /// The most ranges of Dataset Management that are acted on.
        3 => pub dmrl: u8,
        /// The most blocks of one range that are.
        4 => pub dmrsl: U32,
        /// The most blocks of one command that are.
        8 => pub dmsl: U64,
        16 => unused_16: [u8; 4080],
    }
}

wire_struct! {
    /// Active namespace ids in ascending order, padded with zeros.
    pub struct NamespaceList[4096] {
        0 => ids: [U32; 1024],
    }
}

impl NamespaceList {
    /// The most ids in one list.
    pub const CAPACITY: usize = 1024;

    /// A list of as many of `ids` as fit.
    pub fn new(ids: impl IntoIterator<Item = u32>) -> Self {
        let mut list = Self::new_zeroed();
        list.ids.iter_mut().zip(ids).for_each(|(slot, id)| slot.set(id));
        list
    }

    /// The ids.
    pub fn ids(&self) -> impl Iterator<Item = u32> {
        self.ids.iter().map(|id| id.get()).take_while(|&id| id != 0)
    }
}

wire_struct! {
    /// A namespace's identifiers: each a type, a length, two reserved bytes and a value.
    pub struct DescriptorList[4096] {
        0 => bytes: [u8; 4096],
    }
}

impl DescriptorList {
    const UUID: u8 = 3;

    /// A list that holds one UUID.
    pub fn with_uuid(uuid: [u8; 16]) -> Self {
        let mut list = Self::new_zeroed();
        list.bytes[..2].copy_from_slice(&[Self::UUID, 16]);
        list.bytes[4..20].copy_from_slice(&uuid);
        list
    }

    /// The UUID, if the list holds one.
    pub fn uuid(&self) -> Option<[u8; 16]> {
        let mut rest = &self.bytes[..];
        while let [kind, len @ 1..=255, _, _, tail @ ..] = rest {
            let (value, next) = tail.split_at_checked(usize::from(*len))?;
            if *kind == Self::UUID {
                return value.try_into().ok();
            }
            rest = next;
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_uuid_is_found_behind_other_descriptors_and_never_past_the_end() {
        assert_eq!(DescriptorList::with_uuid([7; 16]).uuid(), Some([7; 16]));
        let mut list = DescriptorList::new_zeroed();
        assert_eq!(list.uuid(), None);
        list.bytes[..2].copy_from_slice(&[1, 8]);
        list.bytes[12..14].copy_from_slice(&[3, 16]);
        list.bytes[16..32].fill(9);
        assert_eq!(list.uuid(), Some([9; 16]));
        assert_eq!(DescriptorList { bytes: [0xff; 4096] }.uuid(), None);
    }

    #[test]
    fn absurd_limits_saturate() {
        let mut controller = IdentifyController::new_zeroed();
        assert_eq!(controller.in_capsule_bytes(), 0);
        controller.set_in_capsule_bytes(8192);
        assert_eq!((controller.ioccsz.get(), controller.in_capsule_bytes()), (516, 8192));
        for (mdts, bytes) in [(0, u64::MAX), (11, 8 << 20), (255, u64::MAX)] {
            controller.mdts = mdts;
            assert_eq!(controller.max_transfer_bytes(4096), bytes);
        }
    }
}
