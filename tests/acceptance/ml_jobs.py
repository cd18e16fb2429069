#!/usr/bin/env python3
"""Run real ML libraries and tools against two mounts of one file system.

Each job writes through DIR_A and checks through DIR_B, in its own process and
its own fresh directory. Jobs often look through B first, so that B has
something stale to remember. Needs requirements.txt, git, tar, rsync and, for
hf_hub_cache only, access to the Hugging Face Hub (a 350 MB download).
"""

import contextlib
import importlib
import json
import multiprocessing
import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import runner

JOBS: dict[str, runner.Check] = {}
FORK = multiprocessing.get_context("fork")
ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_CONFIG_NOSYSTEM": "1",
}


def job(function: runner.Check) -> runner.Check:
    JOBS[function.__name__] = function
    return function


def together(*tasks: Callable[[], object]) -> None:
    """Run the tasks at once, one process each; all must succeed."""
    processes = [FORK.Process(target=task) for task in tasks]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    codes = [process.exitcode for process in processes]
    assert not any(codes), f"worker exit codes {codes}"


def sh(*command: str | Path) -> str:
    return subprocess.check_output(command, text=True).strip()


def make_tree(root: Path) -> None:
    """A source tree with modes, old times, both kinds of link and a hole."""
    for i in range(60):
        path = root / f"pkg{i % 4}" / f"módulo {i}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"VALUE = {i}\n" * (i + 1))
        path.chmod((0o644, 0o755, 0o444)[i % 3])
        os.utime(path, (1_600_000_000 + i, 1_600_000_000 + i))
    with (root / "sparse").open("wb") as file:
        file.seek(4 << 20)
        file.write(b"end")
    os.link(root / "sparse", root / "hard")
    (root / "soft").symlink_to("pkg0/módulo 0.py")


def describe(root: Path) -> dict[str, object]:
    """Everything that an archiving copy of `root` must preserve."""
    found: dict[str, object] = {}
    for path in root.rglob("*"):
        info, name = path.lstat(), str(path.relative_to(root))
        if path.is_symlink():
            found[name] = os.readlink(path)
        elif path.is_dir():
            found[name] = info.st_mode
        else:
            found[name] = (info.st_mode, info.st_nlink, int(info.st_mtime))
            found[name + " (data)"] = path.read_bytes()
    return found


@job
def imagefolder_train(a: Path, b: Path) -> None:
    import numpy as np
    import torch
    from PIL import Image
    from torchvision import datasets, transforms

    rng = np.random.default_rng(0)
    assert not (b / "train").exists()
    for label in range(3):
        (a / f"train/{label}").mkdir(parents=True)
        for i in range(32):
            pixels = rng.integers(0, 128, (375, 500, 3), dtype=np.uint8)
            pixels[..., label] += 127
            Image.fromarray(pixels).save(a / f"train/{label}/{i}.jpg", quality=85)
    shrink = transforms.Compose([transforms.Resize((8, 8)), transforms.ToTensor()])
    data = datasets.ImageFolder(b / "train", shrink)
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, 3))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    loader = torch.utils.data.DataLoader(data, 16, shuffle=True, num_workers=2)
    losses = []
    for _ in range(2):
        seen = []
        for images, labels in loader:
            assert torch.equal(images.mean((2, 3)).argmax(1), labels)
            loss = torch.nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
            seen += labels.tolist()
        assert sorted(seen) == [0] * 32 + [1] * 32 + [2] * 32
    assert losses[-1] < losses[0] / 2, losses


@job
def torch_checkpoint(a: Path, b: Path) -> None:
    import torch

    weights = torch.arange(4 << 20, dtype=torch.int32)
    loaded = []
    for step in range(3):
        torch.save({"step": step, "w": weights + step}, a / "last.pt.tmp")
        os.replace(a / "last.pt.tmp", a / "last.pt")
        loaded.append(torch.load(b / "last.pt", mmap=True))
        assert loaded[-1]["step"] == step
    for step, state in enumerate(loaded):  # Pages of replaced files fault in here.
        assert torch.equal(state["w"], weights + step)
    assert os.listdir(b) == ["last.pt"]


@job
def torch_filestore(a: Path, b: Path) -> None:
    import torch.distributed as dist

    def rank(number: int, root: Path) -> None:
        store = dist.FileStore(str(root / "store"), 2)
        store.set_timeout(timedelta(seconds=20))
        for _ in range(100):
            store.add("count", 1)
        store.set(f"done{number}", "yes")
        assert store.get(f"done{1 - number}") == b"yes"
        assert store.add("count", 0) == 200

    together(partial(rank, 0, a), partial(rank, 1, b))


@job
def distributed_checkpoint(a: Path, b: Path) -> None:
    import torch
    import torch.distributed as dist
    import torch.distributed.checkpoint as dcp
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    start = torch.arange(1 << 20, dtype=torch.float32).reshape(1024, 1024)

    def rank(number: int, root: Path, store: str, step: int) -> None:
        dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=40), 2, number)
        mesh = init_device_mesh("cpu", (2,))
        initial = torch.zeros_like(start) if step else start
        state: dict[str, Any] = {
            "w": distribute_tensor(initial, mesh, [Shard(step % 2)]),
            "step": 0,
        }
        if step:
            dcp.load(state, checkpoint_id=root / f"step{step}")
            assert state["step"] == step
            assert torch.equal(state["w"].full_tensor(), start + step)
        state = {"w": state["w"] + 1, "step": step + 1}
        dcp.save(state, checkpoint_id=root / f"step{step + 1}")
        dist.destroy_process_group()

    # Each restart swaps the ranks' mounts and reshards.
    with tempfile.TemporaryDirectory() as local:
        for step, roots in enumerate([(a, b), (b, a), (a, b)]):
            store = f"{local}/{step}"
            together(*(partial(rank, n, r, store, step) for n, r in enumerate(roots)))
    assert sorted(os.listdir(b / "step3")) == [
        ".metadata",
        "__0_0.distcp",
        "__1_0.distcp",
    ]


@job
def safetensors_file(a: Path, b: Path) -> None:
    import torch
    from safetensors import safe_open
    from safetensors.torch import load_file, save_file

    for version in ("1", "2"):  # The same name and size twice.
        tensors = {f"layer{i}": torch.randn(512, 512) for i in range(16)}
        save_file(tensors, a / "model.safetensors", {"version": version})
        torch.testing.assert_close(load_file(b / "model.safetensors"), tensors, rtol=0, atol=0)
        with safe_open(b / "model.safetensors", "pt") as file:
            assert file.metadata() == {"version": version}
            column = file.get_slice("layer9")[:, 100:200]
            assert torch.equal(column, tensors["layer9"][:, 100:200])


@job
def hf_hub_cache(a: Path, b: Path) -> None:
    import hashlib

    import torch
    from huggingface_hub import scan_cache_dir, snapshot_download
    from transformers import AutoTokenizer, GPT2LMHeadModel

    name = "distilbert/distilgpt2"
    files = ["config.json", "model.safetensors", "tokenizer*.json"]
    fetch = partial(snapshot_download, name, allow_patterns=files)
    together(partial(fetch, cache_dir=a / "hub"), partial(fetch, cache_dir=b / "hub"))
    assert not scan_cache_dir(b / "hub").warnings
    assert not list(b.rglob("*.incomplete"))
    (link,) = b.glob("hub/*/snapshots/*/model.safetensors")
    assert link.is_symlink()
    with link.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    assert digest == Path(os.readlink(link)).name

    cached: dict[str, Any] = {"cache_dir": b / "hub", "local_files_only": True}
    tokenizer = AutoTokenizer.from_pretrained(name, **cached)
    model = GPT2LMHeadModel.from_pretrained(name, **cached)
    prompt = tokenizer("The United States of", return_tensors="pt")
    logits = model(**prompt).logits
    assert tokenizer.decode(logits[0, -1].argmax()) == " America"
    model.save_pretrained(a / "saved", max_shard_size="200MB")
    copy = GPT2LMHeadModel.from_pretrained(b / "saved")
    torch.testing.assert_close(copy(**prompt).logits, logits)


@job
def hf_trainer_resume(a: Path, b: Path) -> None:
    import torch
    import transformers as hf

    rows = [{"input_ids": [i, i + 1], "labels": [i, i + 1]} for i in range(16)]

    def train(root: Path, steps: int, resume: bool) -> Any:
        hf.set_seed(0)
        config = hf.GPT2Config(vocab_size=32, n_embd=16, n_layer=1, n_head=2)
        arguments = hf.TrainingArguments(
            str(root),
            max_steps=steps,
            per_device_train_batch_size=2,
            lr_scheduler_type="constant",
            save_steps=2,
            save_total_limit=2,
            report_to=[],
            use_cpu=True,
        )
        trainer = hf.Trainer(hf.GPT2LMHeadModel(config), arguments, train_dataset=rows)
        trainer.train(resume_from_checkpoint=resume)
        return trainer.model.state_dict()

    train(a / "run", 4, resume=False)
    resumed = train(b / "run", 8, resume=True)
    assert sorted(os.listdir(a / "run")) == ["checkpoint-6", "checkpoint-8"]
    with tempfile.TemporaryDirectory() as local:
        torch.testing.assert_close(resumed, train(Path(local), 8, resume=False))


@job
def hf_datasets(a: Path, b: Path) -> None:
    os.environ["HF_HUB_OFFLINE"] = "1"
    import datasets

    def build(root: Path) -> Any:
        data = datasets.load_dataset(
            "json",
            data_files=str(a / "raw*.jsonl"),  # The path is part of the cache key.
            cache_dir=str(root / "cache"),
            split="train",
        )
        return data.map(lambda row: {"square": row["n"] ** 2}, num_proc=2)

    for part in range(2):
        rows = ({"n": n, "text": "x" * 200} for n in range(part, 4000, 2))
        (a / f"raw{part}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    build(a).save_to_disk(a / "saved", num_shards=2)
    written = {p.name: p.stat().st_mtime_ns for p in a.glob("cache/**/*.arrow")}
    for data in (build(b), datasets.load_from_disk(str(b / "saved"))):
        assert data.cache_files, "not memory-mapped"
        pairs = zip(data["n"], data["square"], strict=True)
        assert sorted(pairs) == [(n, n * n) for n in range(4000)]
    reused = {p.name: p.stat().st_mtime_ns for p in b.glob("cache/**/*.arrow")}
    assert reused == written, "the cache was rebuilt"


@job
def webdataset_shards(a: Path, b: Path) -> None:
    import torch
    import webdataset as wds

    blobs = [os.urandom(20_000 + i) for i in range(400)]
    with wds.ShardWriter(str(a / "%03d.tar"), maxcount=100, verbose=0) as writer:
        for i, blob in enumerate(blobs):
            writer.write({"__key__": str(i), "bin": blob})
    data = wds.WebDataset(str(b / "{000..003}.tar"), shardshuffle=False)
    loader = torch.utils.data.DataLoader(data, batch_size=None, num_workers=2)
    found = sorted((int(sample["__key__"]), sample["bin"]) for sample in loader)
    assert found == list(enumerate(blobs))


@job
def hdf5(a: Path, b: Path) -> None:
    import h5py
    import numpy as np

    values = np.random.default_rng(0).random((2000, 256))
    with h5py.File(a / "data.h5", "w") as file:
        file.create_dataset("x", data=values[:1000], maxshape=(None, 256))
    with h5py.File(b / "data.h5") as file:
        assert np.array_equal(file["x"][:], values[:1000])
    with h5py.File(a / "data.h5", "a") as file:
        file["x"].resize(2000, axis=0)
        file["x"][1000:] = values[1000:]
        code = "import h5py, sys; h5py.File(sys.argv[1])"
        reader = [sys.executable, "-c", code, str(b / "data.h5")]
        result = subprocess.run(reader, capture_output=True, text=True, check=False)
        assert "unable to lock" in result.stderr, "B ignored the writer's lock"
    with h5py.File(b / "data.h5") as file:
        assert np.array_equal(file["x"][:], values)


@job
def zarr_array(a: Path, b: Path) -> None:
    import numpy as np
    import zarr

    values = np.arange(1, 512 * 512 + 1).reshape(512, 512)
    zarr.create_array(a / "z", shape=values.shape, chunks=(64, 64), dtype="i8")
    reader = zarr.open_array(b / "z", mode="r")
    assert not np.any(reader[:])  # A missing chunk silently reads as zeros.
    zarr.open_array(a / "z", mode="r+")[:64] = 7
    assert np.all(reader[:64] == np.int64(7)), "B still takes the chunks for missing"

    def fill(root: Path, columns: slice) -> None:
        zarr.open_array(root / "z", mode="r+")[:, columns] = values[:, columns]

    together(partial(fill, a, slice(0, 256)), partial(fill, b, slice(256, 512)))
    assert np.array_equal(reader[:], values)


@job
def lmdb_store(a: Path, b: Path) -> None:
    """One mount at a time: LMDB itself does not support concurrent hosts."""
    import lmdb

    for writemap in (False, True):
        name = f"writemap{writemap}"
        records = {b"%05d" % i: os.urandom(5000) for i in range(1000)}
        with (
            lmdb.open(str(a / name), map_size=1 << 30, writemap=writemap) as env,
            env.begin(write=True) as txn,
        ):
            for key, value in records.items():
                txn.put(key, value)
        for lock in (False, True):
            with (
                lmdb.open(str(b / name), readonly=True, lock=lock) as env,
                env.begin() as txn,
            ):
                assert dict(txn.cursor()) == records


@job
def parquet(a: Path, b: Path) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    for scale in (1, 3):
        numbers = range(0, 100_000 * scale, scale)
        table = pa.table({"n": numbers, "part": [n % 4 for n in numbers]})
        pq.write_to_dataset(table, a / "t", ["part"], existing_data_behavior="delete_matching")
        for mapped in (False, True):
            read = pq.read_table(b / "t", filters=[("part", "=", 1)], memory_map=mapped)
            assert sorted(read["n"].to_pylist()) == [n for n in numbers if n % 4 == 1]


@job
def numpy_memmap(a: Path, b: Path) -> None:
    import numpy as np

    values = np.arange(1, 4_000_001, dtype=np.uint32)
    out = np.lib.format.open_memmap(a / "tokens.npy", "w+", np.uint32, values.shape)
    out[:] = values
    out.flush()
    assert np.array_equal(np.load(b / "tokens.npy", mmap_mode="r"), values)
    out[::1000] = values[::1000] = 0
    del out  # Unmapped without a flush, as many scripts do.
    assert np.array_equal(np.load(b / "tokens.npy", mmap_mode="r"), values)


@job
def sqlite(a: Path, b: Path) -> None:
    def count(path: Path) -> None:
        with contextlib.closing(sqlite3.connect(path, 30, isolation_level=None)) as db:
            for _ in range(25):
                db.execute("UPDATE t SET n = n + 1")

    # WAL relies on shared memory, so both of its writers use one mount.
    for mode, second in (("delete", b), ("wal", a)):
        with contextlib.closing(sqlite3.connect(a / mode)) as db:
            assert db.execute(f"PRAGMA journal_mode={mode}").fetchone() == (mode,)
            db.execute("CREATE TABLE t AS SELECT 0 AS n")
        together(partial(count, a / mode), partial(count, second / mode))
        with contextlib.closing(sqlite3.connect(b / mode)) as db:
            assert db.execute("PRAGMA integrity_check").fetchone() == ("ok",)
            assert db.execute("SELECT n FROM t").fetchone() == (50,)


@job
def log_tail(a: Path, b: Path) -> None:
    """Lines that are neither fsynced nor closed must show within five seconds."""
    with (
        (a / "train.log").open("ab", buffering=0) as log,
        (b / "train.log").open("rb", buffering=0) as tail,
    ):
        for step in range(5):
            line, seen = b"step %d\n" % step, b""
            log.write(line)
            deadline = time.monotonic() + 5
            while len(seen) < len(line) and time.monotonic() < deadline:
                seen += tail.read(4096)
                time.sleep(0.01)
            assert seen == line, seen


@job
def git_clone_gc(a: Path, b: Path) -> None:
    git = partial(sh, "git", "-c", "user.name=T", "-c", "user.email=t@example.com")
    make_tree(a / "origin")
    git("init", "-q", "-b", "main", a / "origin")
    git("-C", a / "origin", "add", ".")
    git("-C", a / "origin", "commit", "-qm", "first")
    git("clone", "-q", a / "origin", a / "clone")
    assert git("-C", b / "clone", "status", "--porcelain") == ""
    git("-C", a / "clone", "mv", "pkg0", "moved")
    git("-C", a / "clone", "commit", "-qm", "second")
    git("-C", a / "clone", "gc", "-q", "--prune=now")
    git("-C", b / "clone", "fsck", "--strict")
    assert git("-C", b / "clone", "status", "--porcelain") == ""
    assert git("-C", b / "clone", "log", "--format=%s").split() == ["second", "first"]


@job
def tar_extract(a: Path, b: Path) -> None:
    with tempfile.TemporaryDirectory() as local:
        make_tree(Path(local, "tree"))
        sh("tar", "cSf", a / "tree.tar", "-C", local, "tree")
        sh("tar", "xpf", b / "tree.tar", "-C", a)
        assert describe(b / "tree") == describe(Path(local, "tree"))


@job
def rsync_and_cp(a: Path, b: Path) -> None:
    with tempfile.TemporaryDirectory() as local:
        source = Path(local, "tree")
        make_tree(source)
        for version in ("1", "22"):
            (source / "version").write_text(version)
            sh("rsync", "-aH", source, a)
            assert describe(b / "tree") == describe(source)
        assert sh("rsync", "-aHni", source, b) == "", "rsync would copy again"
        sh("cp", "-a", a / "tree", a / "copy")
        assert describe(b / "copy") == describe(source)


@job
def venv_and_binary(a: Path, b: Path) -> None:
    sh(sys.executable, "-m", "venv", "--copies", a / "env")
    output = sh(b / "env/bin/python", "-m", "pip", "--version")
    assert str(b / "env") in output, output
    for name, expected in (("echo", "x/y"), ("basename", "y")):
        shutil.copy(shutil.which(name) or name, a / "tool.new")
        os.replace(a / "tool.new", a / "tool")
        command = [name, "x/y"]
        ran = subprocess.check_output(command, executable=b / "tool", text=True)
        assert ran.strip() == expected


def main() -> int:
    args = runner.options(__doc__, JOBS, timeout=120)
    os.environ.update(ENVIRONMENT)
    if not args.only:  # Slow imports that the forked jobs can then share.
        for module in ("torchvision", "torch.distributed.checkpoint"):
            importlib.import_module(module)
    return runner.run_all(JOBS, args)


if __name__ == "__main__":
    sys.exit(main())
