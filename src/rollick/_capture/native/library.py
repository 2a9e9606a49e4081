"""Compiling kernels, keeping them on disk, and loading them into this process."""

import contextlib
import ctypes
import hashlib
import os
import re
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm
import platformdirs

from rollick._capture.native import loops
from rollick._capture.native.loops import Kernel, Loops, Machine
from rollick._capture.native.product import product

_WRITERS = {
    "pointwise": loops.pointwise,
    "reduce": loops.reduce,
    "indexed": loops.indexed,
    "check": loops.check,
    "product": product,
}
_MOST_FILES = 10_000
_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))

# Calls the kernel of each row from %start to %end, and returns the row that failed, or null. It does so
# %times times, and after each adds %steps to the %size addresses in %table.
_PLAYER = """
define ptr @NAME(ptr %start, ptr %end, ptr %table, ptr %steps, i64 %size, i64 %times) nounwind {
entry:
  br label %round
round:
  %left = phi i64 [%times, %entry], [%fewer, %advance]
  br label %play
play:
  %row = phi ptr [%start, %round], [%next, %played]
  %kernel = load ptr, ptr %row
  %operands = getelementptr i64, ptr %row, i64 1
  %next = call ptr %kernel(ptr %operands, ptr %table)
  %has_failed = icmp eq ptr %next, null
  br i1 %has_failed, label %failed, label %played
played:
  %is_end = icmp eq ptr %next, %end
  br i1 %is_end, label %ended, label %play
ended:
  %fewer = sub i64 %left, 1
  %is_last = icmp eq i64 %fewer, 0
  br i1 %is_last, label %done, label %advance
advance:
  %at = phi i64 [0, %ended], [%after, %advance]
  %place = getelementptr i64, ptr %table, i64 %at
  %step_place = getelementptr i64, ptr %steps, i64 %at
  %address = load i64, ptr %place
  %step = load i64, ptr %step_place
  %moved = add i64 %address, %step
  store i64 %moved, ptr %place
  %after = add i64 %at, 1
  %is_through = icmp eq i64 %after, %size
  br i1 %is_through, label %round, label %advance
failed:
  ret ptr %row
done:
  ret ptr null
}
"""


class Library:
    """The kernels of one CPU. Each is compiled once, and later processes find it in the cache folder."""

    def __init__(self, cpu: str | None = None, features: str = "", machine: Machine | None = None) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        if cpu is None:
            cpu, features = llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
        triple = llvm.get_process_triple()
        self.machine = machine or _machine(triple, features.split(","))
        target = llvm.Target.from_triple(triple)
        self._compiler, loader = (target.create_target_machine(cpu, features, jit=True) for _ in range(2))
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), loader)
        self._version = hashlib.sha256(
            repr((triple, cpu, features, self.machine, llvmlite.__version__)).encode()
        )
        self._version.update(_SOURCES)
        self._folder = Path(
            os.environ.get("ROLLICK_CACHE_DIR") or platformdirs.user_cache_dir("rollick"), "kernels"
        )
        self._loaded: dict[Kernel | None, int] = {}
        self._has_pruned = False
        signature = ctypes.CFUNCTYPE(ctypes.c_void_p, *[ctypes.c_void_p] * 6)
        self.play: Callable[..., int | None] = signature(self.addresses([None])[0])

    def addresses(self, kernels: Sequence[Kernel | None]) -> list[int]:
        """Return where each kernel's code is. None stands for the player."""
        with _lock:
            names = {kernel: self._name(kernel) for kernel in kernels if kernel not in self._loaded}
            codes = [self._read(name) or self._compile(kernel, name) for kernel, name in names.items()]
            for code in codes:
                self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            self._engine.finalize_object()
            self._loaded.update(
                {kernel: self._engine.get_function_address(name) for kernel, name in names.items()}
            )
            return [self._loaded[kernel] for kernel in kernels]

    def _name(self, kernel: Kernel | None) -> str:
        digest = self._version.copy()
        digest.update(repr(kernel).encode())
        return f"{kernel.kind if kernel else 'player'}_{digest.hexdigest()[:32]}"

    def _compile(self, kernel: Kernel | None, name: str) -> bytes:
        if kernel is None:
            text = _PLAYER.replace("NAME", name)
        else:
            writer = Loops(kernel, self.machine)
            _WRITERS[kernel.kind](writer)
            text = writer.code.text(name)
        with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
            module.triple, module.data_layout = self._compiler.triple, str(self._compiler.target_data)
            module.verify()
            code = self._compiler.emit_object(module)
        with contextlib.suppress(OSError):  # a full or read-only disk only costs time
            self._write(name, code)
        return code

    def _read(self, name: str) -> bytes | None:
        """Return the cached code, unless it is missing or damaged."""
        try:
            content = (self._folder / name).read_bytes()
        except OSError:
            return None
        return content[32:] if content[:32] == _checksum(name, content[32:]) else None

    def _write(self, name: str, code: bytes) -> None:
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not self._has_pruned:
            self._has_pruned = True
            files = [
                path for path in self._folder.iterdir() if re.fullmatch("[a-z]+_[0-9a-f]{32}", path.name)
            ]
            if len(files) > _MOST_FILES:
                for path in sorted(files, key=os.path.getmtime)[: -_MOST_FILES // 2]:
                    path.unlink(missing_ok=True)
        # A reader that finds this half written sees a wrong checksum, and compiles the kernel itself.
        (self._folder / name).write_bytes(_checksum(name, code) + code)


def _checksum(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest()


def _machine(triple: str, features: list[str]) -> Machine:
    if "+avx512f" in features:
        return Machine(register_bytes=64, registers=32)
    if "+avx" in features:
        return Machine(register_bytes=32, registers=16)
    return Machine(register_bytes=16, registers=16 if triple.startswith("x86") else 32)


_lock = threading.RLock()
_library: Library | None = None
if hasattr(
    os, "register_at_fork"
):  # a child that is forked while another thread compiles would wait for ever
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def library() -> Library:
    """Return this process's library."""
    global _library
    with _lock:
        _library = _library or Library()
        return _library
