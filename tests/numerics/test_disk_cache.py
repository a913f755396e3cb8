"""The folder of compiled programs: private, bounded, and harmless when it is damaged or cannot be written."""

import hashlib
import os
import stat
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from bayesdsl.numerics import disk_cache


def key(number):
    return hashlib.sha256(bytes(number)).digest()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("BAYESDSL_CACHE", str(tmp_path / "new" / "cache"))
    return tmp_path / "new" / "cache"


@pytest.fixture
def entry(folder):
    disk_cache.write(key(0), b"contents")
    (path,) = folder.iterdir()
    assert disk_cache.read(key(0)) == b"contents"
    return path


@pytest.mark.skipif(sys.platform != "linux", reason="each system has its own place")
def test_it_is_in_the_users_cache_folder_unless_it_is_turned_off(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("BAYESDSL_CACHE", "")
    disk_cache.write(key(0), b"contents")
    assert disk_cache.read(key(0)) is None and not list(tmp_path.iterdir())
    monkeypatch.delenv("BAYESDSL_CACHE")
    disk_cache.write(key(0), b"contents")
    assert len(list((tmp_path / "bayesdsl").iterdir())) == 1


@pytest.mark.skipif(sys.platform == "win32", reason="it has no such permissions")
def test_only_what_nobody_else_could_have_written_is_read(entry, monkeypatch):
    assert [stat.S_IMODE(each.stat().st_mode) for each in (entry.parent, entry)] == [0o700, 0o600]
    entry.chmod(0o620)
    assert disk_cache.read(key(0)) is None
    entry.chmod(0o600)
    monkeypatch.setattr(os, "getuid", lambda: entry.stat().st_uid + 1)
    assert disk_cache.read(key(0)) is None


@pytest.mark.parametrize("damage", [lambda old: b"", lambda old: old[:-1], lambda old: old[:-1] + b"?"])
def test_a_damaged_entry_is_a_miss_until_it_is_written_again(entry, damage):
    entry.write_bytes(damage(entry.read_bytes()))
    assert disk_cache.read(key(0)) is None
    disk_cache.write(key(0), b"contents")
    assert disk_cache.read(key(0)) == b"contents"


def test_no_entry_passes_for_another(entry):
    entry.rename(entry.with_stem(key(1).hex()))
    assert disk_cache.read(key(1)) is None


def test_a_folder_that_cannot_be_made_is_a_miss(folder):
    folder.parent.write_text("a file")
    disk_cache.write(key(0), b"contents")
    assert disk_cache.read(key(0)) is None and folder.parent.read_text() == "a file"


def test_what_was_used_least_recently_goes_and_the_users_own_files_stay(folder, monkeypatch):
    monkeypatch.setattr(disk_cache, "MOST_BYTES", 3 * 2**20 + 1000)
    folder.mkdir(parents=True)
    for name in ("notes.entry", f"{key(9).hex()}.csv", f"{key(9).hex()}.a1b2c3d4.entry"):  # the last was cut short
        (folder / name).write_bytes(bytes(2**20))
        os.utime(folder / name, (0, 0))
    for number in range(3):
        disk_cache.write(key(number), bytes(2**20))
        os.utime(folder / f"{key(number).hex()}.entry", (1 + number, 1 + number))
    assert disk_cache.read(key(0))
    disk_cache.write(key(3), bytes(2**20))
    kept = {f"{key(number).hex()}.entry" for number in (0, 2, 3)}
    assert {each.name for each in folder.iterdir()} == {"notes.entry", f"{key(9).hex()}.csv", *kept}


def test_a_reader_sees_whole_entries_while_others_write(entry):
    def rewritten(number):
        disk_cache.write(key(0), bytes([number]) * 100_000)
        return disk_cache.read(key(0))

    with ThreadPoolExecutor(4) as pool:
        assert all(len(found) == 100_000 and len(set(found)) == 1 for found in pool.map(rewritten, range(60)))
    assert list(entry.parent.iterdir()) == [entry]
