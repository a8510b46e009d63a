"""A damaged or unwritable cache of kernels costs a compilation, and nothing more."""

import numpy as np
import pytest

numba = pytest.importorskip("numba")
from tokenmill.kernels.cpu.caching import Native, announce  # noqa: E402


def count(numbers):
    for i in numba.prange(len(numbers)):
        numbers[i] = i


def was_cached():
    function = Native(count, numba.void(numba.float64[::1]), parallel=True).load()
    function(numbers := np.zeros(3))
    assert numbers.tolist() == [0, 1, 2]
    return bool(function.stats.cache_hits)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))


@pytest.mark.parametrize(
    ("suffix", "damage"),
    [
        ("nbi", lambda data: b""),
        ("nbc", lambda data: data[: len(data) // 2]),
        ("nbc", lambda data: data[:2000] + bytes(500) + data[2500:]),
    ],
)
def test_a_damaged_file_is_replaced(tmp_path, suffix, damage):
    assert not was_cached()
    (path,) = tmp_path.rglob(f"*.{suffix}")
    path.write_bytes(damage(path.read_bytes()))
    assert [was_cached(), was_cached()] == [False, True]


def test_code_that_another_version_left_under_our_key_is_not_run(monkeypatch):
    assert not was_cached()
    monkeypatch.setattr("tokenmill.kernels.cpu.caching._version", lambda: 7)
    assert [was_cached(), was_cached()] == [False, True]


def test_only_the_first_start_says_that_it_compiles(caplog):
    caplog.set_level("INFO", "tokenmill")
    for cached in (False, True):
        announce.cache_clear()
        assert was_cached() == cached
    assert caplog.text.count("Compiling the CPU kernels") == 1


def test_a_full_disk_only_goes_uncached(monkeypatch, caplog):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("numba.core.caching.IndexDataCacheFile.save", full)
    assert not was_cached()
    assert "were not saved" in caplog.text
