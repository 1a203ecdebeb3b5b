import os
import shutil

import pytest
from processes import finish, run, start
from systems import only_posix, only_unprivileged

from sparsa.backends.cpu.runtime import disk_cache as kernels

SCRIPT = """
    (tensor, a), x = sparse(9, 7), array(7, 5)
    assert_matches(tensor @ x, a @ x)
    print(sa.stats()["compiles"], sa.stats()["cache_hits"])
"""
COMPILED, LOADED = "1 0", "0 1"


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cache")
    assert run(SCRIPT, SPARSA_CACHE_DIR=folder) == COMPILED
    return folder


@pytest.fixture
def cache(filled, tmp_path):
    return shutil.copytree(filled, tmp_path / "cache")


def test_three_processes_share_an_empty_cache(tmp_path):
    racers = [start(SCRIPT, SPARSA_CACHE_DIR=tmp_path) for _ in range(3)]
    assert {finish(racer) for racer in racers} <= {COMPILED, LOADED}
    assert {path.suffix for path in (tmp_path / "kernels").iterdir()} == {".bin"}
    assert run(SCRIPT, SPARSA_CACHE_DIR=tmp_path) == LOADED


DAMAGE = {
    "cut in half": lambda own, other: own[: len(own) // 2],
    "one bit": lambda own, other: own[:200] + bytes([own[200] ^ 1]) + own[201:],
    "another entry": lambda own, other: other,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_compiled_again_and_replaced(cache, damage):
    paths = list((cache / "kernels").iterdir())
    contents = [path.read_bytes() for path in paths]
    for number, path in enumerate(paths):
        path.write_bytes(DAMAGE[damage](contents[number], contents[number - 1]))
    assert [run(SCRIPT, SPARSA_CACHE_DIR=cache) for _ in range(2)] == [COMPILED, LOADED]


@only_unprivileged
def test_a_read_only_folder_is_read_and_left_alone(cache):
    folder = cache / "kernels"
    before = set(folder.iterdir())
    folder.chmod(0o555)
    try:
        assert run(SCRIPT + "    assert_matches(-tensor, -a)", SPARSA_CACHE_DIR=cache) == LOADED
        assert set(folder.iterdir()) == before
    finally:
        folder.chmod(0o755)


def test_a_folder_that_cannot_exist_only_costs_time(tmp_path):
    (tmp_path / "file").touch()
    assert run(SCRIPT, SPARSA_CACHE_DIR=tmp_path / "file" / "cache") == COMPILED


@only_posix
def test_a_user_with_no_home_only_loses_time():
    homeless = """
    import pwd
    os.environ.pop("HOME", None)
    pwd.getpwuid = {}.__getitem__"""
    assert run(homeless + SCRIPT, SPARSA_CACHE_DIR="", XDG_CACHE_HOME="") == COMPILED


def test_the_cache_keeps_to_its_bound_and_keeps_what_is_used(tmp_path, monkeypatch):
    monkeypatch.setenv("SPARSA_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("SPARSA_CACHE_MIB", "1")
    kernels.store("used", code := bytes(20_000))
    others = [tmp_path / "kernels" / name for name in ("mine.bin", "tmpfresh.partial", "tmpstale.partial")]
    for path in others:
        path.touch()
    for path in others[::2]:
        os.utime(path, (0, 0))
    for number in range(200):
        kernels.store(str(number), code)
        os.utime(kernels._path(str(number)), (number, number))  # a file system's clock may be coarse
        assert kernels.load("used") == code
        assert sum(file.st_size for file in kernels.entries().values()) <= 2**20
    assert kernels.load("0") is None and kernels.load("199") == code
    assert [path.exists() for path in others] == [True, True, False]


def test_a_change_anywhere_in_the_source_misses(tmp_path, monkeypatch):
    """Lowering, far from the cache's own folder, decides the code too."""
    package = shutil.copytree(os.path.dirname(kernels.errors.__file__), tmp_path / "sparsa")
    monkeypatch.setattr(kernels.errors, "__file__", str(package / "errors.py"))
    before = kernels.release_digest.__wrapped__()
    (package / "compiler" / "lower" / "reduce.py").write_text("changed = True")
    assert kernels.release_digest.__wrapped__() != before
