"""The folder of results with a size limit, and the hashes of large files that are kept in one."""

import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import xxhash

from prefloop.core.caching import disk_cache, file_hashes
from prefloop.core.caching.disk_cache import DiskCache
from prefloop.core.context import thread_pool
from prefloop.core.files import file_fingerprint

HASH_AND_COUNT_READS = """
import sys, time
from prefloop.core import files
from prefloop.core.caching import file_hashes

def slowly(file, stock=file_hashes._read_and_hash):
    print("read")
    time.sleep(0.5)
    return stock(file)

file_hashes._read_and_hash, file_hashes.SETTLING_SECONDS = slowly, 0
print(files.file_fingerprint(sys.argv[1]))
"""


def expected(file):
    return f"xxh3:{xxhash.xxh3_128_hexdigest(file.read_bytes())}"


@pytest.fixture
def weights(tmp_path):
    (file := tmp_path / "model.safetensors").write_bytes(bytes(file_hashes.LARGE_BYTES))
    return file


def test_the_least_recently_used_values_make_room():
    cache, folder = DiskCache("values-v1", limit=3500), Path(".cache/values-v1")
    for age, key in enumerate("abc"):
        cache.put(key, key.encode() * 1000)
        os.utime(folder / key, (age + 1, age + 1))
    (folder / "killed.partial").write_bytes(bytes(1000))
    os.utime(folder / "killed.partial", (0, 0))
    assert cache.get("a") == b"a" * 1000
    cache.put("d", b"d" * 1000)
    assert sorted(file.name for file in folder.iterdir()) == ["a", "c", "d"]


def test_a_dry_run_keeps_its_own_threads_from_writing_and_no_other_job():
    cache = DiskCache("values-v1", limit=1000)
    with disk_cache.read_only(), disk_cache.read_only(False), thread_pool(1) as pool:
        cache.put("dry run", b"value")
        pool.submit(cache.put, "its thread", b"value").result()
        other_job = threading.Thread(target=cache.put, args=("other job", b"value"))
        other_job.start()
        other_job.join()
    assert [file.name for file in Path(".cache/values-v1").iterdir()] == ["other job"]


def test_a_nearly_full_disk_is_left_alone_with_one_warning(monkeypatch, caplog):
    monkeypatch.setattr(disk_cache, "LEAST_FREE_BYTES", 2 * shutil.disk_usage(".").total)
    cache = DiskCache("values-v1", limit=1000)
    for key in "ab":
        cache.put(key, b"value")
    assert not any(Path(".cache/values-v1").iterdir())
    assert caplog.text.count("its disk is nearly full") == 1


def test_processes_that_start_together_read_the_weights_once_and_a_later_one_not_at_all(weights):
    def start():
        return subprocess.Popen(
            [sys.executable, "-c", HASH_AND_COUNT_READS, weights], stdout=subprocess.PIPE, text=True
        )

    together = [process.communicate()[0].split() for process in [start(), start(), start()]]
    assert sorted(together) == [["read", expected(weights)], [expected(weights)], [expected(weights)]]
    assert start().communicate()[0].split() == [expected(weights)]


def test_an_edit_that_keeps_the_size_and_the_modification_time_is_seen(weights, monkeypatch):
    monkeypatch.setattr(file_hashes, "SETTLING_SECONDS", 0)
    before, status = file_fingerprint(weights), weights.stat()
    while weights.stat().st_ctime_ns == status.st_ctime_ns:  # Until the clock has ticked.
        weights.write_bytes(b"x" * status.st_size)
    os.utime(weights, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert file_fingerprint(weights) == expected(weights) != before


def test_an_edit_within_one_tick_of_the_clock_is_seen(weights, monkeypatch):
    state = file_hashes._State.of(weights)
    monkeypatch.setattr(file_hashes._State, "of", lambda file: state)
    monkeypatch.setattr(file_hashes.time, "time", lambda: state.changed_ns / 1e9 + 1.9)
    before = file_fingerprint(weights)
    weights.write_bytes(b"x" * state.size)
    assert file_fingerprint(weights) == expected(weights) != before


def test_a_file_is_hashed_where_the_cache_cannot_be_written(weights, monkeypatch):
    monkeypatch.setattr(file_hashes, "SETTLING_SECONDS", 0)
    monkeypatch.setenv("PREFLOOP_CACHE", str(weights))
    assert file_fingerprint(weights) == expected(weights)
