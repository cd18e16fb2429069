//! NVMe-oF queue pairs, both ends.
