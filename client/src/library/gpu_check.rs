//! Which path reads into each GPU take, and proof that they give the right bytes.

use super::wait::call;
use super::{Connection, Counters, Handle, Memory, Use};
use crate::error::{Error, Result};
use crate::gpu::{self, Allocation, Gpu};

/// The read starts and ends off any alignment, in the file and on the GPU.
const FILE_OFFSET: u64 = 13;
const MARGIN_BYTES: usize = 4099;
const MAX_READ_BYTES: usize = 8 << 20;

/// What a real read into one GPU showed.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct GpuReport {
    /// Its model.
    pub name: String,
    /// As in `lspci -D`.
    pub pci_address: String,
    /// The NIC nearest to it and how that registered its memory, or why no NIC writes to it.
    pub direct: std::result::Result<String, String>,
    /// The verified bytes that a NIC wrote.
    pub direct_bytes: u64,
    /// The verified bytes that passed through the host.
    pub bounced_bytes: u64,
}

impl Connection {
    /// Why no data comes over RDMA, if none does.
    pub fn why_no_rdma(&self) -> Result<Option<String>> {
        Ok(call(self.live())?.check_rdma().clone().err())
    }
}

impl GpuReport {
    /// How many GPUs this process can see. It initialises CUDA, and fails where there is no driver.
    pub fn count_gpus() -> Result<u32> {
        Gpu::count()
    }

    /// Reads up to 8 MiB of `file` into a GPU and into the host, and fails if they differ. The
    /// counts are right only if no other thread reads into a GPU meanwhile.
    pub fn verify(ordinal: u32, file: &Handle) -> Result<Self> {
        let mut expected = vec![0; MAX_READ_BYTES];
        let length = file.read_at(FILE_OFFSET, &mut expected)?;
        if length == 0 {
            return Err(Error::local(libc::EINVAL, "the file is too short to check; name another"));
        }
        Gpu::count()?;
        let gpu = Gpu::get(ordinal)?;
        let allocation = Allocation::new(gpu, MARGIN_BYTES + length)?;
        let start = usize::try_from(allocation.address).expect("it lies in this address space");
        let start = std::ptr::without_provenance_mut(start + MARGIN_BYTES);
        // SAFETY: the allocation is ours, and outlives it.
        let mut memory = unsafe { Memory::at(start, length, Use::Destination) }?;

        let before = Counters::read();
        let count = file.read_into(FILE_OFFSET, &mut memory)?;
        let (after, mut found) = (Counters::read(), vec![0; MARGIN_BYTES + length]);
        allocation.copy_to(&mut found)?;
        if count != length || found[MARGIN_BYTES..] != expected[..length] {
            let why = "the GPU got wrong bytes; unless the file has just changed, set \
                       `transport = \"tcp\"`, and check the IOMMU and the switches' ACS";
            return Err(Error::local(libc::EIO, why));
        }

        let direct_bytes = after.gpu_direct_bytes - before.gpu_direct_bytes;
        let direct = call(file.opened())?.live.check_rdma().clone().and_then(|()| {
            let export = memory.find_on_gpu().and_then(|(_, segments)| gpu::export(&segments[0]));
            let export = export.map_err(|why| why.to_string())?;
            let nearest = export.nics.iter().min_by_key(|nic| gpu.place.distance_to(&nic.place));
            let nic = nearest.filter(|_| direct_bytes > 0).ok_or(
                "no RDMA path to the nodes works; see `sluicefs bench fabric --transport rdma`",
            )?;
            let how = if nic.by_dma_buf { "dma-buf" } else { "address (nvidia-peermem)" };
            Ok(format!("the nearest NIC is {}, which registers it by {how}", nic.name))
        });
        Ok(Self {
            name: gpu.name.clone(),
            pci_address: gpu.pci_address.clone(),
            direct,
            direct_bytes,
            bounced_bytes: after.gpu_bounced_bytes - before.gpu_bounced_bytes,
        })
    }
}
