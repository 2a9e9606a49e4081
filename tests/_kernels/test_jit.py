import errno

import numba
import pytest
from numba.core.caching import IndexDataCacheFile

from rollick._kernels.jit import kernel


def double(number):
    return 2 * number


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    return tmp_path


def comes_from_the_cache():
    compiled = kernel(double)
    assert compiled(2) == 4
    return bool(compiled.stats.cache_hits)


@pytest.mark.parametrize("share", [0, 0.5])
@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_a_damaged_cache_is_made_again(cache, suffix, share):
    assert not comes_from_the_cache()
    [path] = cache.rglob(f"*.{suffix}")
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    assert not comes_from_the_cache()
    assert comes_from_the_cache()


def test_a_full_disk_only_leaves_a_kernel_uncached(cache, monkeypatch):
    def refuse(self, path):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(IndexDataCacheFile, "_open_for_write", refuse)
    assert not comes_from_the_cache()
    assert not comes_from_the_cache()
