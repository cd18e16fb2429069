"""PyTorch, CuPy, JAX and programs written for cuFile, on a real GPU. `run` starts this."""

import importlib.util
import os
import random
import re
import subprocess
import sys
import textwrap
import unittest
from pathlib import Path

import nodes
import sluicefs
import torch
import torch.distributed.checkpoint as dcp
from sluicefs import checkpoint, safetensors

MOUNT = Path(os.environ["MOUNT"])
DROP_IN = f"{os.environ['BUILT']}/lib/sluicefs/libsluicefs_cufile.so"
DATA = random.Random(2).randbytes((48 << 20) + 123)
# About a quarter of a second, which is far longer than a read of DATA takes.
BUSY_CYCLES = 500_000_000

fs = sluicefs.connect("default")
fs.write_from("sample", DATA)
expected = torch.frombuffer(bytearray(DATA), dtype=torch.uint8).cuda()


def needs(package):
    return unittest.skipUnless(importlib.util.find_spec(package), f"{package} is not installed")


def gpu_bytes_read(counts):
    return counts.get("gpu_direct_bytes", 0) + counts.get("gpu_bounced_bytes", 0)


def python(program, **variables):
    """Runs it with the path of DATA as `sample`, and DATA itself on the GPU as `expected`."""
    start = f"""
        import torch
        sample = {str(MOUNT / "sample")!r}
        expected = torch.frombuffer(bytearray(open(sample, "rb").read()), dtype=torch.uint8).cuda()
    """
    command = [sys.executable, "-c", textwrap.dedent(start) + textwrap.dedent(program)]
    done = subprocess.run(
        command, env=os.environ | variables, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    return done.stderr


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        sample = torch.empty(1000, dtype=torch.uint8)
        fs.read_into("sample", sample, index * 1000)
        return sample


class Tensors(unittest.TestCase):
    def test_a_read_waits_for_earlier_kernels_and_is_seen_by_later_ones_on_any_stream(self):
        for stream in (torch.cuda.default_stream(), torch.cuda.Stream()):
            with torch.cuda.stream(stream):
                tensor = torch.empty_like(expected)
                torch.cuda._sleep(BUSY_CYCLES)
                tensor.fill_(1)
                fs.read_into("sample", tensor)
                self.assertTrue(tensor.equal(expected))

    def test_a_write_waits_for_the_kernels_that_make_its_bytes(self):
        with torch.cuda.stream(torch.cuda.Stream()):
            tensor = torch.zeros_like(expected)
            torch.cuda._sleep(BUSY_CYCLES)
            fs.write_from("made", tensor.copy_(expected))
        self.assertTrue(fs.read_many(["made"]) == [DATA])

    def test_a_pinned_tensor_is_host_memory(self):
        tensor = torch.empty(len(DATA), dtype=torch.uint8, pin_memory=True)
        with nodes.counting() as counts:
            fs.read_into("sample", tensor)
        self.assertEqual(counts, {"host_direct_bytes": len(DATA)})
        self.assertTrue(tensor.cuda().equal(expected))

    def test_every_allocator_of_pytorchs_works_across_frees(self):
        program = """
            import sluicefs
            for _ in range(3):
                tensor = torch.zeros_like(expected)
                assert sluicefs.read_into(sample, tensor) == len(expected)
                assert tensor.equal(expected)
                del tensor
                torch.cuda.empty_cache()
        """
        for setting in ("expandable_segments:True", "backend:cudaMallocAsync"):
            with self.subTest(setting):
                python(program, PYTORCH_CUDA_ALLOC_CONF=setting)

    def test_forked_workers_read_while_their_parent_reads_into_the_gpu(self):
        tensor = torch.empty_like(expected)
        fs.read_into("sample", tensor)
        loader = torch.utils.data.DataLoader(
            Samples(), num_workers=2, pin_memory=True, multiprocessing_context="fork", timeout=60
        )
        batches = []
        for batch in loader:
            batches.append(batch.cuda())
            fs.read_into("sample", tensor.zero_())
            self.assertTrue(tensor.equal(expected))
        self.assertTrue(torch.cat(batches).flatten().equal(expected[:8000]))

    def test_a_rank_loads_its_slices_of_safetensors(self):
        tensors = {"w": torch.randn(512, 32768, device="cuda"), "b": torch.randn(7, device="cuda")}
        safetensors.save_file(tensors, "tensors", fs=fs)
        with nodes.counting() as counts:
            found = safetensors.load_file(
                "tensors", "cuda", split={"w": 1}, rank=1, world_size=2, fs=fs
            )
        self.assertTrue(found["w"].equal(tensors["w"][:, 16384:]))
        self.assertTrue(found["b"].equal(tensors["b"]))
        self.assertEqual(gpu_bytes_read(counts), found["w"].nbytes + found["b"].nbytes)

    def test_a_distributed_checkpoint_comes_back_straight_into_the_model(self):
        saved, loaded = (torch.nn.Linear(2048, 2048).cuda().bfloat16() for _ in range(2))
        dcp.save(saved.state_dict(), storage_writer=checkpoint.Writer("step", fs=fs))
        with nodes.counting() as counts:
            dcp.load(loaded.state_dict(), storage_reader=checkpoint.Reader("step", fs=fs))
        self.assertTrue(loaded.weight.equal(saved.weight) and loaded.bias.equal(saved.bias))
        self.assertEqual(gpu_bytes_read(counts), saved.weight.nbytes)

    @needs("cupy")
    def test_cupy_arrays_plain_and_managed(self):
        import cupy

        for allocate in (cupy.cuda.alloc, cupy.cuda.malloc_managed):
            array = cupy.ndarray(len(DATA), cupy.uint8, allocate(len(DATA)))
            with nodes.counting() as counts:
                fs.read_into("sample", array)
            self.assertEqual(gpu_bytes_read(counts), len(DATA))
            self.assertTrue(array.get().tobytes() == DATA)

    @needs("jax")
    def test_a_jax_array_is_written(self):
        program = """
            import jax, numpy, sluicefs
            array = jax.numpy.arange(1 << 22, dtype="int32") * 3
            sluicefs.connect("default").write_from("jax", array)
            assert sluicefs.counters()["gpu_written_bytes"] == array.nbytes
            assert sluicefs.read_many(["sluicefs://default/jax"]) == [numpy.array(array).tobytes()]
        """
        python(program, XLA_PYTHON_CLIENT_PREALLOCATE="false")


class DropIn(unittest.TestCase):
    """None of these programs imports our package."""

    def moved(self, program, **variables):
        """The bytes that the drop-in read into the GPU for it, and wrote from there."""
        said = python(
            program, LD_PRELOAD=DROP_IN, SLUICEFS_CUFILE_REPORT="1", SLUICEFS_CONFIG="", **variables
        )
        counts = {name: int(count) for name, count in re.findall(r"(\w+_bytes)=(\d+)", said)}
        self.assertTrue(counts, said)
        return gpu_bytes_read(counts), counts["gpu_written_bytes"]

    def test_torch_cuda_gds(self):
        program = """
            import os
            from torch.cuda import gds
            torch.cuda.synchronize()
            file, found = gds.GdsFile(sample + ".gds", os.O_CREAT | os.O_RDWR), expected * 0
            file.save_storage(expected.untyped_storage())
            gds.gds_register_buffer(found.untyped_storage())
            file.load_storage(found.untyped_storage())
            gds.gds_deregister_buffer(found.untyped_storage())
            assert found.equal(expected)
        """
        self.assertEqual(self.moved(program), (len(DATA), len(DATA)))
        self.assertTrue((MOUNT / "sample.gds").read_bytes() == DATA)

    @needs("kvikio")
    def test_kvikio(self):
        program = """
            import kvikio
            found = expected * 0
            torch.cuda.synchronize()
            with kvikio.CuFile(sample + ".kvikio", "w") as file:
                file.write(expected)
            with kvikio.CuFile(sample + ".kvikio", "r") as file:
                file.read(found)
            assert found.equal(expected)
        """
        self.assertEqual(self.moved(program, KVIKIO_COMPAT_MODE="OFF"), (len(DATA), len(DATA)))
        self.assertTrue((MOUNT / "sample.kvikio").read_bytes() == DATA)

    @needs("fastsafetensors")
    def test_fastsafetensors(self):
        safetensors.save_file({"w": expected}, "sample.safetensors", fs=fs)
        program = """
            import os, fastsafetensors
            # It calls cuFile only where it sees this device, which our files don't need.
            exists = os.path.exists
            os.path.exists = lambda path: path == "/dev/nvidia-fs0" or exists(path)
            with fastsafetensors.fastsafe_open([sample + ".safetensors"], device="cuda:0") as file:
                assert file.get_tensor("w").equal(expected)
        """
        self.assertGreaterEqual(self.moved(program)[0], len(DATA))


unittest.main(verbosity=2)
