"""Kernels are right for any width of register, and their cache is only ever a saving of time."""

import os
import subprocess
import sys
import threading
import time

import pytest
import torch
from torch.testing import assert_close

from rollick import capture
from rollick._capture.native import library
from rollick._capture.native.library import Library
from rollick._capture.native.loops import Machine


def layer(x, weight, bias):
    hidden = torch.addmm(bias, x, weight.t()).tanh()
    return (
        hidden.log_softmax(-1).t() @ x,
        hidden.sum(0),
        hidden.argmax(-1),
        (x[:1] @ weight.t()).exp().floor(),
    )


def check(function=layer):
    inputs = torch.randn(29, 22), torch.randn(70, 22) / 5, torch.randn(70)
    assert_close(capture(function, strict=True)(*inputs), function(*inputs), rtol=1e-4, atol=1e-4)


@pytest.fixture
def restart(tmp_path, monkeypatch):
    """Return a function that does to the library what starting a new process does."""
    monkeypatch.setenv("ROLLICK_CACHE_DIR", str(tmp_path / "cache"))
    return lambda **options: monkeypatch.setattr(library, "_library", Library(**options))


@pytest.mark.parametrize(
    "machine", [Machine(16, 16), Machine(16, 32), Machine(32, 16), Machine(64, 32)], ids=str
)
def test_the_loops_suit_any_registers(restart, machine):
    restart(cpu="generic", machine=machine)  # LLVM splits the vectors that this CPU cannot hold
    check()


def small(x, weight, bias):
    return (x + 1).sum()


def test_a_later_process_compiles_nothing_but_what_is_damaged(restart, tmp_path, monkeypatch):
    restart()
    check(small)
    files = sorted((tmp_path / "cache" / "kernels").iterdir())
    contents = [file.read_bytes() for file in files]
    files[0].write_bytes(contents[0][:100])
    files[1].write_bytes(contents[2])
    compiled, compile_one = [], Library._compile
    monkeypatch.setattr(Library, "_compile", lambda *args: compiled.append(args[2]) or compile_one(*args))
    restart()
    check(small)
    assert sorted(compiled) == [file.name for file in files[:2]]
    assert [file.read_bytes() for file in files] == contents


def test_another_cpu_shares_no_file(restart, tmp_path):
    restart()
    restart(cpu="generic")
    assert len(list((tmp_path / "cache" / "kernels").iterdir())) == 2


def test_a_cache_that_cannot_be_written_is_no_error(restart, tmp_path):
    (tmp_path / "cache").write_text("a file, where the folder should be")
    restart()
    check(small)


def test_the_oldest_kernels_make_room_and_other_files_stay(restart, tmp_path, monkeypatch):
    monkeypatch.setattr(library, "_MOST_FILES", 4)
    folder = tmp_path / "cache" / "kernels"
    folder.mkdir(parents=True)
    for age, name in enumerate([*(f"reduce_{index:032}" for index in range(5)), "reduce_notes.txt"]):
        (folder / name).touch()
        os.utime(folder / name, (100 - age, 100 - age))
    restart()
    assert {path.name[-1] for path in folder.glob("reduce_*")} == {"0", "1", "t"}


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_that_is_forked_while_a_thread_compiles_can_compile():
    is_compiling = threading.Event()

    def compile_slowly():
        with library._lock:
            is_compiling.set()
            time.sleep(0.1)

    thread = threading.Thread(target=compile_slowly)
    thread.start()
    is_compiling.wait()
    if not (child := os.fork()):
        os._exit(0 if library._lock.acquire(blocking=False) else 1)
    thread.join()
    assert os.waitpid(child, 0)[1] == 0


def test_a_captured_update_imports_no_numba():
    program = """
import sys, torch, rollick
from rollick.objectives import FlatAdam
weight = torch.ones(3, requires_grad=True)
optimizer = FlatAdam([weight], lr=0.5)
rollick.capture(lambda: (weight.sum().backward(), optimizer.step()), strict=True)()
assert abs(weight[0] - 0.5) < 1e-6 and "numba" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)
