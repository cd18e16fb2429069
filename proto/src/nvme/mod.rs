//! NVMe and NVMe-oF structures.
