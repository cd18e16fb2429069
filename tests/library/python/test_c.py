"""Builds C programs against the installed library, as its users do, and runs them."""

import os
import shlex
import subprocess
from pathlib import Path

import nodes
import pytest

LIBRARY = Path(os.environ["BUILT"], "lib")
PROGRAMS = Path(__file__).parents[1] / "c"
EXAMPLE = Path(__file__).parents[3] / "client/c/examples/records.c"
SANITIZE = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]


def run(*command):
    paths = {"PKG_CONFIG_PATH": LIBRARY / "pkgconfig", "LD_LIBRARY_PATH": LIBRARY}
    done = subprocess.run(
        command, env=os.environ | paths, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0 and not done.stderr, done.stderr
    return done.stdout


@pytest.fixture
def build(tmp_path):
    def build(source, *flags, static=False):
        found = run("pkg-config", "--cflags", "--libs", *["--static"] * static, "sluicefs")
        found = shlex.split(found.replace("-lsluicefs", "-l:libsluicefs.a") if static else found)
        run("cc", "-g", "-Wall", "-Wextra", "-Werror", *flags, source, *found, "-o", tmp_path / "a")
        return tmp_path / "a"

    return build


@pytest.mark.parametrize("static", [False, True])
def test_the_example_runs_clean_under_the_sanitizers(build, static):
    program = build(EXAMPLE, *SANITIZE, static=static)
    assert run(program) == "read 16 records\n"
    assert ("libsluicefs" in run("readelf", "-d", program)) != static


@pytest.mark.parametrize("language", [["-xc", "-std=c11"], ["-xc++", "-std=c++11"]])
def test_the_header_stands_alone(language):
    assert not run(
        "cc", *language, "-pedantic", "-fsyntax-only", LIBRARY.parent / "include/sluicefs.h"
    )


def test_misuse_gives_errors_and_cancels_and_forks_work(build, folder):
    assert run(build(PROGRAMS / "misuse.c", *SANITIZE), folder, *map(str, nodes.PIDS)) == ""


def test_the_socket_fills_the_callers_buffer(build, fs, folder):
    size = 64 << 20
    fs.write_from(f"{folder}/f", bytes(size))
    direct = int(run(build(PROGRAMS / "no_copy.c"), f"{folder}/f", str(size)))
    # Up to 512 bytes of each MiB come with the header before them.
    assert size - 64 * 1024 <= direct <= size
