import pytest

from tests.processes import run_python

KERNEL_PROGRAM = """
import resource, sys
from oblong.jit import compile_kernel

@compile_kernel
def double(value):
    return 2 * value

resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[1]),) * 2)
print(double(21), sum(double.stats.cache_hits.values()))
"""


@pytest.mark.parametrize("max_file_bytes", [0, 2000], ids=["index_write_fails", "code_write_fails"])
def test_compile_kernel_survives_failed_cache_write(tmp_path, max_file_bytes):
    (script := tmp_path / "kernel.py").write_text(KERNEL_PROGRAM)
    limits, cache_directory = (max_file_bytes, 10**8, 10**8), str(tmp_path / "cache")
    outputs = [run_python(script, limit, NUMBA_CACHE_DIR=cache_directory).stdout for limit in limits]
    assert outputs == ["42 0\n", "42 0\n", "42 1\n"]
