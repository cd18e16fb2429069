"""Reads into GPU memory and writes from it. `run` starts this, under `dev`.

GPU_PATH says which path reads must take. Without it they must take the one that `gpu-check` names.
"""

import ctypes
import multiprocessing
import os
import random
import re
import signal
import subprocess
import sys
import unittest
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cuda
import nodes
import sluicefs
from cuda import MIB, Array
from waiting import wait_for

BUILT, MOUNT = Path(os.environ["BUILT"]), Path(os.environ["MOUNT"])
DATA = random.Random(1).randbytes(6 * MIB + 123)
DROP_IN = str(BUILT / "lib/sluicefs/libsluicefs_cufile.so")
FILLER = b"\xee"


def run(*command, **variables):
    done = subprocess.run(
        command, env=os.environ | variables, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done
    return done


REPORT = run(os.environ["SLUICEFS"], "gpu-check").stdout
PATH = os.environ.get("GPU_PATH") or re.search(r"path: (\w+)", REPORT)[1]
READ = f"gpu_{PATH}_bytes"

fs = sluicefs.connect("default")
fs.write_from("data", DATA)


def filled(size):
    return Array(size).set(FILLER * size)


def exports():
    """How many descriptors of the double's memory are open."""
    return sum("memfd:gpu" in os.path.realpath(fd) for fd in Path("/proc/self/fd").iterdir())


class Checks(unittest.TestCase):
    def read(self, buffer, offset=0, path="data"):
        with nodes.counting() as counts:
            count = fs.read_into(path, buffer, offset)
        self.registrations = counts.pop("gpu_registrations", 0)
        return count, counts

    def assert_same(self, found, expected):
        self.assertTrue(found == expected, "the bytes differ")

    def test_gpu_check_names_the_path_and_verifies_a_read(self):
        print(REPORT, file=sys.stderr)
        self.assertIn(f"path: {PATH}: ", REPORT)
        self.assertIn(f"4.0 MiB {PATH}", REPORT)
        if cuda.IS_DOUBLE and PATH == "direct":
            said = run(os.environ["SLUICEFS"], "gpu-check", "default:/data", DOUBLE_LACKS_RDMA="1")
            self.assertIn("path: bounced: this GPU lacks GPUDirect RDMA", said.stdout)

    def test_any_offset_and_length_lands_exactly_and_registers_once(self):
        array, registrations = Array(len(DATA) + 9), 0
        cases = [(0, 0, len(DATA)), (1, 3, 1), (4095, 511, 2 * MIB + 2), (5 * MIB + 1, 9, 2 * MIB)]
        for offset, at, size in cases:
            array.set(FILLER * array.size)
            wanted = DATA[offset : offset + size]
            self.assertEqual(
                self.read(array.part(at, size), offset), (len(wanted), {READ: len(wanted)})
            )
            self.assert_same(array.get(), (FILLER * at + wanted).ljust(array.size, FILLER))
            registrations += self.registrations
        self.assertEqual(registrations, 1 if PATH == "direct" else 0)

    @unittest.skipUnless(cuda.IS_DOUBLE, "only the double can tell")
    def test_the_cpu_cannot_touch_the_memory_and_a_nics_writes_are_flushed(self):
        array, flushes = filled(MIB), cuda.driver.double_flushes()
        self.read(array)
        self.assertEqual(cuda.driver.double_flushes() - flushes, 1 if PATH == "direct" else 0)
        with self.assertRaises(OSError):
            os.write(os.pipe()[1], (ctypes.c_char * 1).from_address(array.address))

    def test_holes_are_zeroed(self):
        with fs.open("holes", "wb") as file:
            file.seek(MIB + 1)
            file.write(b"abc")
            file.truncate(2 * MIB)
        array = filled(2 * MIB)
        self.assertEqual(
            self.read(array, path="holes"), (2 * MIB, {READ: 3, "hole_bytes": 2 * MIB - 3})
        )
        self.assert_same(array.get(), (bytes(MIB + 1) + b"abc").ljust(2 * MIB, b"\0"))

    def test_dlpack_pinned_memory_and_many_files(self):
        array = filled(MIB)
        self.assertEqual(self.read(cuda.Exported(array), 7), (MIB, {READ: MIB}))
        self.assert_same(array.get(), DATA[7 : 7 + MIB])
        pinned = cuda.result_of("cuMemHostAlloc", 5000, 0)
        self.assertEqual(self.read(Array(5000, pinned)), (5000, {"host_direct_bytes": 5000}))
        self.assert_same(ctypes.string_at(pinned, 5000), DATA[:5000])
        names = [f"sample{n}" for n in range(4)]
        for n, name in enumerate(names):
            fs.write_from(name, bytes([n]) * 1001)
        self.assertEqual(
            fs.read_many(names, [array.part(n * 1001, 1001) for n in range(4)]), [1001] * 4
        )
        self.assert_same(array.get()[:4004], b"".join(bytes([n]) * 1001 for n in range(4)))

    def test_threads_with_no_context_share_the_staging_memory_and_are_left_with_none(self):
        arrays = [filled(len(DATA)) for _ in range(8 if PATH == "bounced" else 2)]

        def read(array):
            fs.read_into("data", array)
            fs.write_from(f"copy{array.address}", array)
            return cuda.result_of("cuCtxGetCurrent")

        with ThreadPoolExecutor(len(arrays)) as threads:
            self.assertEqual(set(threads.map(read, arrays)), {0})
        for array in arrays:
            self.assert_same(fs.read_many([f"copy{array.address}"])[0], DATA)

    def test_host_memory_is_filled_too_and_by_a_forked_child_whose_parent_goes_on(self):
        def reads_well():
            buffer = bytearray(len(DATA))
            return self.read(buffer)[1] == {"host_direct_bytes": len(DATA)} and buffer == DATA

        self.assertTrue(reads_well())
        worker = multiprocessing.get_context("fork").Process(
            target=lambda: self.assertTrue(reads_well())
        )
        worker.start()
        worker.join(120)
        self.assertEqual(worker.exitcode, 0)
        array = filled(MIB)
        self.assertEqual(self.read(array), (MIB, {READ: MIB}))
        self.assertTrue(reads_well())

    def test_a_checkpoint_is_written_from_the_gpu(self):
        array = Array(len(DATA)).set(DATA)
        with nodes.counting() as counts:
            fs.write_from("checkpoint", array.part(5, len(DATA) - 5))
        self.assertEqual(counts, {"gpu_written_bytes": len(DATA) - 5})
        self.assert_same((MOUNT / "checkpoint").read_bytes(), DATA[5:])

    def test_new_memory_at_a_freed_address_gets_the_bytes_and_the_old_is_let_go(self):
        before, old = exports(), filled(MIB)
        self.read(old)
        old.free()
        new = filled(MIB)
        self.assertTrue(new.address == old.address or not cuda.IS_DOUBLE)
        self.assertEqual(self.read(new, 1), (MIB, {READ: MIB}))
        self.assert_same(new.get(), DATA[1 : 1 + MIB])
        new.free()
        wait_for("the freed memory's registration to go", lambda: exports() <= before)

    def test_an_expandable_segment_may_be_remapped_between_reads(self):
        array = cuda.Expandable(3)
        self.assertEqual(self.read(array), (6 * MIB, {READ: 6 * MIB}))
        array.unmap(1)
        with self.assertRaisesRegex(ValueError, f"has {2 * MIB} bytes"):
            self.read(array)
        array.map(1)
        count, counts = self.read(array, 9)
        self.assert_same(array.get(), DATA[9 : 9 + 6 * MIB])
        # A piece that lies across two mappings bounces.
        self.assertEqual((count, sum(counts.values())), (6 * MIB, 6 * MIB))
        self.assertGreaterEqual(counts[READ], 4 * MIB)

    def test_bad_arrays_are_refused(self):
        array = filled(8 * MIB)
        refusals = [
            (TypeError, "read-only", array.part(0, 9, data=(array.address, True))),
            (ValueError, "contiguous", array.part(0, 9, strides=(2,))),
            (ValueError, f"has {8 * MIB - 1} bytes", array.part(1, 8 * MIB)),
            (ValueError, "no memory", array.part(0, 9, data=(0, False))),
        ]
        for kind, words, bad in refusals:
            with self.assertRaisesRegex(kind, words):
                fs.read_into("data", bad)
        self.assert_same(array.get(), FILLER * array.size)
        array.free()
        for use in (fs.read_into, fs.write_from):
            with self.assertRaisesRegex(ValueError, "freed"):
                use("data", array)
        self.assertEqual(fs.stat("data").st_size, len(DATA))

    def test_nothing_is_written_after_a_timeout(self):
        array, other = filled(len(DATA)), Array(len(DATA))
        self.read(array)
        array.set(FILLER * array.size)
        # Opened last, so that its read goes to the targets with no question to the leader.
        handle = fs._native.open("data", os.O_RDONLY)
        with nodes.counting() as counts, nodes.stopped(), self.assertRaises(TimeoutError):
            handle.read_into(array, 0, timeout=0.3)
        self.assertEqual(counts, {})
        wait_for("reads to take their path", lambda: READ in self.read(other)[1])
        self.assert_same(other.get(), DATA)
        self.assert_same(array.get(), FILLER * array.size)

    def test_a_slice_that_has_to_be_rebuilt_bounces(self):
        run(os.environ["SLUICEFS"], "fs", "create", "coded", "--protection", "2+1")
        with sluicefs.connect("coded") as coded:
            coded.write_from("data", DATA)
            # Once a chunk is coded, one of any two nodes has a data slice of it.
            run(os.environ["SLUICEFS"], "status", "--wait", "100s")
            with nodes.counting() as counts:
                for pid in nodes.PIDS[1:]:
                    array = filled(len(DATA))
                    with nodes.stopped([pid]):
                        self.assertEqual(coded.read_into("data", array), len(DATA))
                    self.assert_same(array.get(), DATA)
                    run(os.environ["SLUICEFS"], "status", "--wait", "100s")
        self.assertGreater(counts["gpu_bounced_bytes"], 0)

    def test_a_signal_handler_can_checkpoint_while_a_read_has_all_the_staging_memory(self):
        long, small = DATA * (8 if PATH == "bounced" else 1), Array(9).set(b"123456789")
        fs.write_from("long", long)
        array, handle = Array(len(long)), fs._native.open("long", os.O_RDONLY)
        with nodes.stopped():

            def checkpoint(*_):
                for pid in nodes.PIDS:
                    os.kill(pid, signal.SIGCONT)
                fs.write_from("small", small)

            signal.signal(signal.SIGALRM, checkpoint)
            signal.setitimer(signal.ITIMER_REAL, 0.3)
            handle.read_into(array, 0)
        self.assert_same(array.get(), long)
        self.assertEqual(fs.read_many(["small"]), [b"123456789"])

    def run_cufile_program(self, **variables):
        done = run(
            BUILT / "cufile_program",
            MOUNT / "cufile",
            __file__,
            *map(str, nodes.PIDS),
            LD_PRELOAD=DROP_IN,
            SLUICEFS_CUFILE_REPORT="1",
            SLUICEFS_CONFIG="",
            **variables,
        )
        version, read, written = map(int, done.stdout.split())
        counts = {name: int(n) for name, n in re.findall(r"(\w+_bytes)=([1-9]\d*)", done.stderr)}
        self.assertEqual(counts, {READ: read, "gpu_written_bytes": written})
        return version

    def test_the_drop_in_finds_nvidias_library_and_passes_every_call_on(self):
        program = BUILT / "cufile_program"
        self.assertEqual(run(program, LD_PRELOAD=DROP_IN).stdout, run(program).stdout)
        declared = (BUILT / "cufile-functions").read_text().split()
        drop_in = ctypes.CDLL(DROP_IN)
        self.assertEqual([name for name in declared if not hasattr(drop_in, name)], [])
        self.assertIn("cuFileRead", declared)

    @unittest.skipUnless(os.path.exists("/proc/modules"), "NVIDIA's cuFile spins without it")
    def test_a_cufile_program_runs_on_a_mount_with_nvidias_library_behind(self):
        self.assertIn(self.run_cufile_program(), range(1000, 5000))

    def test_a_cufile_programs_other_files_are_passed_on_even_within_a_batch(self):
        version = self.run_cufile_program(SLUICEFS_NVIDIA_CUFILE=str(BUILT / "cufile_double.so"))
        self.assertEqual(version, 5033)


unittest.main(verbosity=2)
