import os
import shutil

import datasets
import fsspec
import nodes
import pandas as pd
import pyarrow.dataset
import pytest
from fsspec.tests import abstract

FRAME = pd.DataFrame({"n": range(50_000), "part": ["a", "b"] * 25_000})


class Fixtures(abstract.AbstractFixtures):
    @pytest.fixture
    def fs(self):
        return fsspec.filesystem("sluicefs")

    @pytest.fixture
    def fs_path(self, folder):
        return f"default/{folder}"


class TestCopy(abstract.AbstractCopyTests, Fixtures):
    pass


class TestGet(abstract.AbstractGetTests, Fixtures):
    pass


class TestPut(abstract.AbstractPutTests, Fixtures):
    pass


class TestOpen(abstract.AbstractOpenTests, Fixtures):
    pass


class TestPipe(abstract.AbstractPipeTests, Fixtures):
    pass


def test_pandas_and_pyarrow_read_and_write_urls(folder, mounted):
    url = f"sluicefs://default/{folder}"
    FRAME.to_csv(f"{url}/t.csv.gz", index=False)
    assert pd.read_csv(f"{url}/t.csv.gz").equals(FRAME)
    assert pd.read_csv(mounted / "t.csv.gz").equals(FRAME)
    FRAME.to_parquet(f"{url}/t.parquet")
    assert pd.read_parquet(f"{url}/t.parquet").equals(FRAME)

    where = {"filesystem": fsspec.filesystem("sluicefs"), "format": "parquet"}
    table = pyarrow.table(FRAME)
    pyarrow.dataset.write_dataset(table, f"default/{folder}/set", partitioning=["part"], **where)
    found = pyarrow.dataset.dataset(f"default/{folder}/set", **where).to_table()
    assert sorted(found["n"].to_pylist()) == list(FRAME["n"])


def test_hugging_face_datasets_stream_load_and_save(folder, tmp_path):
    url = f"sluicefs://default/{folder}"
    for n in range(2):
        FRAME[n * 25_000 :][:25_000].to_parquet(f"{url}/{n}.parquet", index=False)
    options = {"data_files": f"{url}/*.parquet", "split": "train", "cache_dir": tmp_path}
    streamed = datasets.load_dataset("parquet", streaming=True, **options)
    assert [row["n"] for row in streamed] == list(FRAME["n"])
    datasets.load_dataset("parquet", **options).save_to_disk(f"{url}/saved")
    assert list(datasets.load_from_disk(f"{url}/saved")["n"]) == list(FRAME["n"])


def test_moves_are_renames_and_transactions_publish_only_on_success(folder, mounted):
    fs, top = fsspec.filesystem("sluicefs"), f"default/{folder}"
    with fs.transaction:
        fs.pipe_file(f"{top}/d/f", b"0123456789")
        assert not fs.exists(f"{top}/d/f")
    with pytest.raises(KeyError), fs.transaction:
        fs.pipe_file(f"{top}/d/f", b"other")
        raise KeyError
    inode = fs.info(f"{top}/d/f")["ino"]
    fs.mv(f"{top}/d", f"{top}/e", recursive=True)
    assert fs.ls(f"{top}/e", detail=False) == [f"{top}/e/f"]
    assert os.stat(mounted / "e/f").st_ino == inode
    with pytest.raises(shutil.SameFileError):
        fs.cp_file(f"{top}/e/f", f"{top}/e/../e/f")
    ranges = [(2, 5), (-3, None), (None, -8), (8, 99), (7, 2)]
    assert [fs.cat_file(f"{top}/e/f", *each) for each in ranges] == [
        b"234",
        b"789",
        b"01",
        b"89",
        b"",
    ]
    with pytest.raises(IsADirectoryError):
        fs.rm(f"{top}/e")


@pytest.mark.parametrize("question", ["exists", "isfile", "isdir"])
def test_an_outage_does_not_pass_for_a_missing_file(stored, question):
    fs = fsspec.filesystem("sluicefs", timeout=0.5)
    assert nodes.answer(lambda: fs.exists(f"default/{stored}"))
    with nodes.stopped(), pytest.raises(TimeoutError):
        getattr(fs, question)(f"default/{stored}")


def test_no_move_loses_a_file_or_a_link(folder, mounted):
    fs, top = fsspec.filesystem("sluicefs"), f"default/{folder}"
    fs.pipe_file(f"{top}/p/sub/f", b"kept")
    (mounted / "p/latest").symlink_to("sub")
    (mounted / "p/dangling").symlink_to("nowhere")
    (mounted / "alias").symlink_to("p/sub")
    for source, into in [("p", "p/q"), ("p", "p/sub"), ("p/", "alias"), ("p/*", "p/sub/new/")]:
        with pytest.raises(OSError, match="Errno 22"):
            fs.mv(f"{top}/{source}", f"{top}/{into}", recursive=True)
    fs.mv(f"{top}/p", f"{top}/renamed/", recursive=True)
    fs.mv(f"{top}/renamed/*", f"{top}/copied/", recursive=True)
    assert (mounted / "copied/latest/f").read_bytes() == b"kept"
    assert os.readlink(mounted / "copied/dangling") == "nowhere"
    assert os.listdir(mounted / "renamed") == []


def test_a_link_to_itself_is_listed_and_copied_as_one_that_dangles(folder, mounted):
    fs, top = fsspec.filesystem("sluicefs"), f"default/{folder}"
    fs.pipe_file(f"{top}/d/f", b"kept")
    (mounted / "d/loop").symlink_to("loop")
    assert [entry["type"] for entry in fs.ls(f"{top}/d")] == ["file", "other"]
    assert not fs.exists(f"{top}/d/loop") and fs.lexists(f"{top}/d/loop")
    fs.cp_file(f"{top}/d/loop", f"{top}/copy")
    assert os.readlink(mounted / "copy") == "loop"
