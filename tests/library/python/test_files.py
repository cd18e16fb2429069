import io
import os
import pickle
import random
import subprocess
import tarfile

import pytest
import sluicefs
import torch
from PIL import Image
from waiting import wait_for


def outcome(call, *arguments):
    try:
        return call(*arguments)
    except (OSError, ValueError) as error:
        return type(error)


@pytest.mark.parametrize("buffering", [-1, 0])
@pytest.mark.parametrize("mode", ["rb", "r+b", "wb", "w+b", "ab", "a+b"])
def test_random_calls_give_what_a_local_file_gives(fs, folder, tmp_path, mode, buffering):
    chance, path = random.Random(f"{mode}{buffering}"), f"{folder}/f"
    (tmp_path / "f").write_bytes(b"line\n" * 9999)
    fs.write_from(path, b"line\n" * 9999)
    size = 8192 if buffering else 0
    with fs.open(path, mode, size) as ours, open(tmp_path / "f", mode, size) as local:
        for step in range(150):
            count = chance.choice([0, 1, 700, 300_000])
            name, *arguments = chance.choice(
                [
                    ("read", count),
                    ("read",),
                    ("readline", 50),
                    ("write", chance.randbytes(count)),
                    ("seek", count),
                    ("seek", -chance.randrange(9), os.SEEK_END),
                    ("truncate", count),
                    ("tell",),
                    ("flush",),
                ]
            )
            found, wanted = (outcome(getattr(it, name), *arguments) for it in (ours, local))
            assert found == wanted, (step, name)
    assert fs.read_many([path]) == [(tmp_path / "f").read_bytes()]


def test_torch_pil_and_tarfile_take_its_files(fs, folder):
    state = {"weights": torch.randn(1500, 1000), "step": 3}
    with fs.open(f"{folder}/state.pt", "wb") as file:
        torch.save(state, file)
    with fs.open(f"{folder}/state.pt", "rb") as file:
        loaded = torch.load(file)
    assert loaded["step"] == 3 and loaded["weights"].equal(state["weights"])

    image = Image.effect_noise((200, 100), 50)
    for kind in ("PNG", "BMP", "TIFF"):
        with fs.open(f"{folder}/image", "w+b") as file:
            image.save(file, kind)
        with fs.open(f"{folder}/image", "rb") as file:
            assert Image.open(file).tobytes() == image.tobytes()

    members = {f"{n}.bin": random.Random(n).randbytes(n * 3001) for n in range(50)}
    with fs.open(f"{folder}/shard.tar", "wb") as file, tarfile.open(None, "w", file) as tar:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    for mode in ("r", "r|"):
        with fs.open(f"{folder}/shard.tar", "rb") as file, tarfile.open(None, mode, file) as tar:
            assert {member.name: tar.extractfile(member).read() for member in tar} == members


def test_text_is_utf8_and_a_bad_argument_cuts_no_file(fs, folder):
    with fs.open(f"{folder}/t", "w") as file:
        file.write("é\n二\n")
    for bad in [
        {"mode": "rw"},
        {"mode": "wbt"},
        {"mode": "w", "buffering": 0},
        {"mode": "w", "encoding": "no"},
    ]:
        with pytest.raises((ValueError, LookupError)):
            fs.open(f"{folder}/t", **bad)
    with fs.open(f"{folder}/t") as file:
        assert list(file) == ["é\n", "二\n"]
    with pytest.raises(ValueError, match="closed"):
        file.buffer.raw.readinto(bytearray(1))


CALLS = [
    ("open", "missing"), ("open", "d"), ("open", "f/x"), ("open", "f/"), ("open", "loop"),
    ("open", "x" * 256), ("open", "a\0b"), ("create", "f"), ("create", "missing/x"),
    ("create", "link"), ("mkdir", "f"), ("mkdir", "d/"), ("mkdir", "d/."),
    ("mkdir", "missing/x"), ("rmdir", "d"),
    ("rmdir", "f"), ("remove", "d"), ("remove", "f/"), ("remove", "missing"), ("listdir", "f"),
    ("listdir", "d/../d"), ("readlink", "f"), ("readlink", "link"), ("makedirs", "f/x/y"),
    ("makedirs", "d/x/y/"), ("rename", "f", "d"), ("rename", "d", "f"), ("rename", "d", "d/e/x"),
    ("rename", "f", "new/"), ("rename", "f/", "new"), ("rename", "d/", "new/"),
]  # fmt: skip


@pytest.mark.parametrize("call", CALLS, ids=lambda call: repr(call)[:40])
def test_errors_are_those_of_os(fs, folder, tmp_path, call):
    def run(api, open_file, top):
        api.makedirs(f"{top}/d/e")
        open_file(f"{top}/f", "wb").close()
        api.symlink("loop", f"{top}/loop")
        api.symlink("f", f"{top}/link")
        special = {
            "open": lambda it: open_file(it).close(),
            "create": lambda it: open_file(it, "x"),
        }
        function = special.get(call[0]) or getattr(api, call[0])
        return outcome(function, *(f"{top}/{name}" for name in call[1:]))

    assert run(fs, fs.open, folder) == run(os, open, tmp_path)


def test_an_error_names_its_path_and_names_are_bytes(fs, folder, mounted):
    name = os.fsdecode(b"a\xff\n b")
    with pytest.raises(FileNotFoundError) as raised:
        fs.read_many([f"{folder}/{name}"])
    assert raised.value.filename == f"{folder}/{name}"
    fs.write_from(os.fsencode(f"{folder}/{name}"), b"1")
    assert fs.listdir(folder) == os.listdir(mounted) == [name]


def test_a_mount_and_the_library_see_each_others_closes_syncs_and_renames(fs, folder, mounted):
    for turn in range(40):
        content = random.Random(turn).randbytes(turn * 50_021 % 700_000)
        with fs.open(f"{folder}/f", "wb") as file:
            file.write(content)
            fs.fsync(file)
            assert (mounted / "f").read_bytes() == content
            file.write(b"end")
        assert (mounted / "f").read_bytes() == content + b"end"
        assert not fs.exists(f"{folder}/g")
        (mounted / "f").write_bytes(content[::-1])
        (mounted / "f").rename(mounted / "g")
        assert fs.read_many([f"{folder}/g"]) == [content[::-1]]
        fs.remove(f"{folder}/g")
        assert os.listdir(mounted) == []


def test_a_mount_and_the_library_share_a_file_and_keep_it_past_its_name(fs, folder, mounted):
    with fs.open(f"{folder}/f", "w+b", 0) as ours, open(mounted / "f", "r+b", 0) as theirs:
        for at in range(0, 2000, 2):
            ours.seek(at)
            ours.write(b"a")
            os.pwrite(theirs.fileno(), b"b", at + 1)
        os.fsync(theirs.fileno())
        ours.sync()
        assert (mounted / "f").read_bytes() == b"ab" * 1000
        with fs.open(f"{folder}/f", "ab") as appending, open(mounted / "f", "ab") as also:
            appending.write(b"1")
            also.write(b"2")
        os.remove(mounted / "f")
        ours.seek(0)
        assert ours.read() == b"ab" * 1000 + b"21"


def test_a_rename_commits_what_is_beneath_it_and_an_open_reader_sees_appends(fs, folder, mounted):
    fs.mkdir(f"{folder}/draft")
    with fs.open(f"{folder}/draft/f", "wb", 0) as writer:
        writer.write(b"whole")
        fs.rename(f"{folder}/draft", f"{folder}/final")
        assert (mounted / "final/f").read_bytes() == b"whole"
    with fs.open(f"{folder}/final/f", "rb") as reader, open(mounted / "final/f", "ab", 0) as writer:
        reader.read()
        writer.write(b"more")
        wait_for("the append", lambda: reader.read(4) == b"more")


def test_urls_and_the_paths_of_a_mount_work_with_no_config(
    fs, folder, mounted, tmp_path, monkeypatch
):
    (mounted / "sub").mkdir()
    (mounted / "latest").symlink_to(mounted / "sub")
    (tmp_path / "link").symlink_to(mounted)
    fs.write_from(mounted / "sub/f", b"bytes")
    fs.makedirs(mounted / "x/y")
    assert (
        fs.read_many([mounted / "latest/f", f"sluicefs://default/{folder}/sub/f"]) == [b"bytes"] * 2
    )
    assert sluicefs.read_many([f"sluicefs://default/{folder}/sub/f"]) == [b"bytes"]
    assert (mounted / "x/y").is_dir() and not fs.exists(mounted.parts[1])

    monkeypatch.delenv("SLUICEFS_CONFIG")
    monkeypatch.chdir(mounted)
    with sluicefs.open(tmp_path / "link/sub/g", "w") as file:
        file.write("new")
    assert sluicefs.read_many(["sub/g", mounted / "latest/f"]) == [b"new", b"bytes"]
    (mounted / "absolute").symlink_to(mounted / "sub/g")
    assert sluicefs.read_many(["absolute"]) == [b"new"]
    assert sluicefs.read_into("latest/f", bytearray(9)) == 5
    with pytest.raises(OSError, match="not in a SluiceFS mount"):
        sluicefs.open(tmp_path / "local", "w")
    with pytest.raises(ValueError, match="SLUICEFS_CONFIG"):
        sluicefs.connect()


def test_nothing_changes_by_a_path_in_a_read_only_mount(fs, mounted, tmp_path):
    (mounted / "f").write_bytes(b"kept")
    subprocess.run(["mount", "--bind", "-o", "ro", mounted, tmp_path], check=True, timeout=60)
    try:
        for change in (
            lambda: sluicefs.open(tmp_path / "f", "w"),
            lambda: fs.open(tmp_path / "f", "r+"),
            lambda: fs.write_from(tmp_path / "f", b""),
            lambda: fs.remove(tmp_path / "f"),
            lambda: fs.chmod(tmp_path / "f", 0),
            lambda: fs.mkdir(tmp_path / "d"),
        ):
            with pytest.raises(OSError, match="read-only mount"):
                change()
        assert sluicefs.read_many([tmp_path / "f"]) == fs.read_many([tmp_path / "f"]) == [b"kept"]
    finally:
        subprocess.run(["umount", tmp_path], check=True, timeout=60)


def test_trees_are_walked_and_removed_without_following_links(fs, folder, stored):
    fs.makedirs(f"{folder}/t/a/b")
    fs.symlink("../..", f"{folder}/t/a/up")
    assert [(top[len(folder) :], *rest) for top, *rest in fs.walk(f"{folder}/t")] == [
        ("/t", ["a"], []),
        ("/t/a", ["b"], ["up"]),
        ("/t/a/b", [], []),
    ]
    for refused in ("/", f"{folder}/..", f"{folder}/t/a/up/"):
        with pytest.raises(OSError):
            fs.rmtree(refused)
    fs.rmtree(f"{folder}/t")
    assert fs.listdir(folder) == ["data"]


def test_the_umask_applies_and_a_pickle_holds_no_secret(fs, folder):
    old = os.umask(0o077)
    fs.write_from(f"{folder}/private", b"")
    os.umask(old)
    assert fs.stat(f"{folder}/private").st_mode == 0o100600
    assert b"token" not in pickle.dumps(fs) and pickle.loads(pickle.dumps(fs)) is fs
