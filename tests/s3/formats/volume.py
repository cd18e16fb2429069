"""Just enough of an NVMe/TCP host to write and read a volume, a block at a time."""

import contextlib
import socket
import struct

HOST = "nqn.2026-01.org.example:a"
BLOCK = 4096
FLUSH, WRITE, READ, FABRICS = 0, 1, 2, 0x7F
CAPSULE, RESPONSE, DATA = 4, 5, 7


class Queue:
    def __init__(self, stream, nqn, number, controller):
        self.stream = stream
        self.send(struct.pack("<4BI120x", 0, 0, 128, 0, 128))
        self.receive()
        names = struct.pack("<16sH238x256s256s256x", b"a", controller, nqn.encode(), HOST.encode())
        self.controller = self.call(FABRICS, 1, (number << 16, 31, 0), names)[0] & 0xFFFF

    def send(self, pdu):
        self.stream.write(pdu)
        self.stream.flush()

    def receive(self):
        kind, _, _, data_at, length = struct.unpack("<4BI", self.stream.read(8))
        return kind, self.stream.read(length - 8)[max(data_at - 8, 0) :]

    def call(self, opcode, namespace, words, data=b"", reads=0):
        """Gives the result and the data. A fabrics command has its type for a namespace."""
        descriptor = struct.pack("<8xI3xB", len(data) or reads, 0x01 if data else 0x5A)
        command = struct.pack("<BBHI16x16s3I12x", opcode, 0x40, 0, namespace, descriptor, *words)
        header = struct.pack("<4BI", CAPSULE, 0, 72, 72 if data else 0, 72 + len(data))
        self.send(header + command + data)
        read = b""
        while (answer := self.receive())[0] == DATA:
            read += answer[1]
        result, status = struct.unpack("<I10xH", answer[1])
        assert (answer[0], status >> 1) == (RESPONSE, 0)
        return result, read

    def write(self, content):
        for at in range(0, len(content), BLOCK):
            self.call(WRITE, 1, (at // BLOCK, 0, 0), content[at : at + BLOCK])
        self.call(FLUSH, 1, (0, 0, 0))

    def read(self, size):
        blocks = range(size // BLOCK)
        return b"".join(self.call(READ, 1, (it, 0, 0), reads=BLOCK)[1] for it in blocks)


@contextlib.contextmanager
def connected(volume):
    """An I/O queue to a row of `sluicefs volume list --json`."""
    with contextlib.ExitStack() as stack:

        def queue(number, controller):
            link = socket.create_connection((volume["address"], volume["port"]), timeout=60)
            stream = stack.enter_context(stack.enter_context(link).makefile("rwb"))
            return Queue(stream, volume["nqn"], number, controller)

        admin = queue(0, 0xFFFF)
        set_property, configuration, enabled = 0, 0x14, 0x460001
        admin.call(FABRICS, set_property, (0, configuration, enabled))
        yield queue(1, admin.controller)
