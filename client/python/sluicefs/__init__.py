"""SluiceFS for Python: files, and reads straight into host or GPU memory, with no mount.

    fs = sluicefs.connect("default")
    with fs.open("checkpoint.pt", "wb") as file:
        torch.save(state, file)
    fs.read_into("weights.bin", tensor)

The functions of this module take `sluicefs://FILESYSTEM/path`, or a path in a mount.
"""

from ._filesystem import FileSystem, connect
from ._locations import locate, open, read_into, read_many
from ._native import HAS_RDMA, counters
from ._native import VERSION as __version__

__all__ = [
    "HAS_RDMA",
    "FileSystem",
    "__version__",
    "connect",
    "counters",
    "locate",
    "open",
    "read_into",
    "read_many",
]
