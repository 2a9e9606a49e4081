"""Writing one LLVM function as text. Every value is a vector, with Python's operators for arithmetic."""

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

TYPES = {
    "float32": "float",
    "float64": "double",
    "int64": "i64",
    "int32": "i32",
    "int16": "i16",
    "int8": "i8",
    "uint8": "i8",
    "bool": "i1",
}
SIZES = {"float32": 4, "float64": 8, "int64": 8, "int32": 4, "int16": 2, "int8": 1, "uint8": 1, "bool": 1}


def _arithmetic(instruction: str, reflected: bool = False) -> Callable[["Vector", Any], "Vector"]:
    def operator(self: "Vector", other: Any) -> "Vector":
        left, right = (self.like(other), self) if reflected else (self, self.like(other))
        return self.new(f"{'f' * self.is_float}{instruction} {left}, {right.name}")

    return operator


def _comparison(for_floats: str, for_integers: str) -> Callable[["Vector", Any], Any]:
    def operator(self: "Vector", other: Any) -> "Vector":
        sign = "" if for_integers in ("eq", "ne") else "u" if self.is_unsigned else "s"
        test = f"fcmp {for_floats}" if self.is_float else f"icmp {sign}{for_integers}"
        return self.new(f"{test} {self}, {self.like(other).name}", "bool")

    return operator


@dataclass(eq=False, slots=True)
class Vector:
    """Some lanes of one dtype, in a register. LLVM splits a wide vector over several."""

    code: "Code"
    name: str
    dtype: str
    lanes: int

    @property
    def type(self) -> str:
        return f"<{self.lanes} x {TYPES[self.dtype]}>"

    @property
    def is_float(self) -> bool:
        return self.dtype.startswith("float")

    @property
    def is_unsigned(self) -> bool:
        return self.dtype in ("uint8", "bool")

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def new(self, instruction: str, dtype: str | None = None, lanes: int | None = None) -> "Vector":
        return Vector(self.code, self.code.let(instruction), dtype or self.dtype, lanes or self.lanes)

    def like(self, other: "Vector | float") -> "Vector":
        """Return ``other``, a vector or a number, in this vector's dtype."""
        if isinstance(other, Vector):
            return other.to(self.dtype)
        return self.code.constant(other, self.dtype, self.lanes)

    def to(self, dtype: str) -> "Vector":
        """Convert as torch does."""
        if dtype == self.dtype:
            return self
        if dtype == "bool":
            return self != 0
        target, wider = f"<{self.lanes} x {TYPES[dtype]}>", SIZES[dtype] > SIZES[self.dtype]
        if dtype.startswith("float"):
            from_integer = "uitofp" if self.is_unsigned else "sitofp"
            instruction = ("fpext" if wider else "fptrunc") if self.is_float else from_integer
        elif self.is_float:
            if SIZES[dtype] < 4:
                return self.to("int64").to(dtype)
            # Out of range the result is arbitrary, and freeze makes it an ordinary number all the same.
            return self.new(f"freeze {self.new(f'fptosi {self} to {target}', dtype)}", dtype)
        elif wider or self.dtype == "bool":
            instruction = "zext" if self.is_unsigned else "sext"
        else:
            instruction = "bitcast" if target == self.type else "trunc"
        return self.new(f"{instruction} {self} to {target}", dtype)

    def bits_as(self, dtype: str) -> "Vector":
        return self.new(f"bitcast {self} to <{self.lanes} x {TYPES[dtype]}>", dtype)

    def intrinsic(self, name: str, *others: "Vector | float") -> "Vector":
        """Call one of LLVM's own functions, such as ``sqrt``."""
        arguments = [self, *map(self.like, others)]
        name = f"llvm.{name}.v{self.lanes}f{8 * SIZES[self.dtype]}"
        self.code.declarations.add(f"declare {self.type} @{name}({', '.join([self.type] * len(arguments))})")
        return self.new(f"call {self.type} @{name}({', '.join(map(str, arguments))})")

    def from_libm(self, name: str, *others: "Vector | float") -> "Vector":
        """Call a function of C's maths library on each lane."""
        arguments, scalar = [self, *map(self.like, others)], TYPES[self.dtype]
        name += "f" * (self.dtype == "float32")
        self.code.declarations.add(f"declare {scalar} @{name}({', '.join([scalar] * len(arguments))})")
        lanes = [", ".join([f"{scalar} {each.lane(at)}" for each in arguments]) for at in range(self.lanes)]
        return self.code.from_lanes([self.code.let(f"call {scalar} @{name}({x})") for x in lanes], self.dtype)

    def lane(self, at: int) -> str:
        return self.code.let(f"extractelement {self}, i32 {at}")

    def shuffle(self, lanes: Sequence[int], other: "Vector | None" = None) -> "Vector":
        """Pick ``lanes`` from this vector followed by ``other``."""
        mask = f"<{len(lanes)} x i32> <{', '.join([f'i32 {lane}' for lane in lanes])}>"
        return self.new(f"shufflevector {self}, {other or self}, {mask}", lanes=len(lanes))

    def __neg__(self) -> "Vector":
        return self.new(f"fneg {self}") if self.is_float else 0 - self

    def __invert__(self) -> "Vector":
        return self ^ -1

    __add__, __radd__ = _arithmetic("add"), _arithmetic("add", reflected=True)
    __sub__, __rsub__ = _arithmetic("sub"), _arithmetic("sub", reflected=True)
    __mul__, __rmul__ = _arithmetic("mul"), _arithmetic("mul", reflected=True)
    __truediv__, __rtruediv__ = _arithmetic("div"), _arithmetic("div", reflected=True)
    __and__, __or__, __xor__ = _arithmetic("and"), _arithmetic("or"), _arithmetic("xor")
    __floordiv__, __mod__ = _arithmetic("sdiv"), _arithmetic("srem")  # these round towards zero, as in C
    __lshift__, __rshift__ = _arithmetic("shl"), _arithmetic("ashr")
    __lt__, __le__ = _comparison("olt", "lt"), _comparison("ole", "le")
    __gt__, __ge__ = _comparison("ogt", "gt"), _comparison("oge", "ge")
    __eq__, __ne__ = _comparison("oeq", "eq"), _comparison("une", "ne")


class Code:
    """The body of a kernel, which is given its row of the tape and the table of buffers' addresses.

    The row holds a buffer's number and an offset in bytes for each operand. A kernel returns the address of
    the next row, or null if a check failed.
    """

    def __init__(self, operands: int) -> None:
        self.lines: list[str] = []
        self.declarations: set[str] = set()
        self._operands, self._block = operands, "entry"
        self.pointers = [self._pointer(operand) for operand in range(operands)]

    def text(self, name: str) -> str:
        following = self.offset("%row", "int64", 2 * self._operands)
        head = f"define ptr @{name}(ptr %row, ptr %table) nounwind {{\nentry:"
        tail = f"ret ptr {following}\nfailed:\nret ptr null\n}}"
        return "\n".join([*sorted(self.declarations), head, *self.lines, tail])

    def let(self, instruction: str) -> str:
        name = f"%v{len(self.lines)}"
        self.lines.append(f"{name} = {instruction}")
        return name

    def constant(self, number: float, dtype: str, lanes: int) -> Vector:
        if dtype == "float32":
            (number,) = struct.unpack("f", struct.pack("f", number))
        literal = f"0x{struct.pack('>d', number).hex()}" if dtype.startswith("float") else int(number)
        return Vector(self, f"splat ({TYPES[dtype]} {literal})", dtype, lanes)

    def from_lanes(self, scalars: Sequence[str], dtype: str) -> Vector:
        vector = Vector(self, "poison", dtype, len(scalars))
        for at, scalar in enumerate(scalars):
            vector = vector.new(f"insertelement {vector}, {TYPES[dtype]} {scalar}, i32 {at}")
        return vector

    def offset(self, pointer: str, dtype: str, index: int | str, stride: int = 1) -> str:
        """Return the address that is ``index * stride`` elements on."""
        if index == 0 or stride == 0:
            return pointer
        return self.let(f"getelementptr [{stride * SIZES[dtype]} x i8], ptr {pointer}, i64 {index}")

    def load(self, pointer: str, dtype: str, lanes: int, stride: int = 1) -> Vector:
        if dtype == "bool":
            return self.load(pointer, "uint8", lanes, stride) != 0
        if stride == 1 or lanes == 1:
            name = self.let(f"load <{lanes} x {TYPES[dtype]}>, ptr {pointer}, align 1")
            return Vector(self, name, dtype, lanes)
        if stride == 0:
            return self.load(pointer, dtype, 1).shuffle([0] * lanes)
        places = [self.offset(pointer, dtype, at, stride) for at in range(lanes)]
        return self.from_lanes([self.let(f"load {TYPES[dtype]}, ptr {at}, align 1") for at in places], dtype)

    def store(self, vector: Vector, pointer: str, stride: int = 1) -> None:
        vector = vector.to("uint8") if vector.dtype == "bool" else vector
        if stride == 1 or vector.lanes == 1:
            self.lines.append(f"store {vector}, ptr {pointer}, align 1")
            return
        for at in range(vector.lanes):
            place = self.offset(pointer, vector.dtype, at, stride)
            self.lines.append(f"store {TYPES[vector.dtype]} {vector.lane(at)}, ptr {place}, align 1")

    def require(self, flag: Vector) -> None:
        """Leave the kernel, as failed, unless ``flag``'s one lane is true."""
        test = flag.lane(0)
        self._block = f"passed{len(self.lines)}"
        self.lines.append(f"br i1 {test}, label %{self._block}, label %failed\n{self._block}:")

    def loop(self, count: int, body: Callable[..., Any], carried: Sequence[Vector] = ()) -> list[Vector]:
        """Write ``carried = body(index, *carried)`` for each index below ``count``, and return the last."""
        if count <= 1:
            return list(body(0, *carried) or () if count else carried)
        before, at = self._block, len(self.lines)
        self._block = start = f"loop{at}"
        self.lines.append(f"br label %{start}\n{start}:")
        index, inner = self.let(""), [each.new("") for each in carried]  # phis, filled in below
        results = list(body(index, *inner) or ())
        following = self.let(f"add nuw nsw i64 {index}, 1")
        self.lines[at + 1] += f"phi i64 [0, %{before}], [{following}, %{self._block}]"
        for line, (first, last) in enumerate(zip(carried, results, strict=True), at + 2):
            self.lines[line] += f"phi {first.type} [{first.name}, %{before}], [{last.name}, %{self._block}]"
        more = self.let(f"icmp ne i64 {following}, {count}")
        self._block = f"after{at}"
        self.lines.append(f"br i1 {more}, label %{start}, label %{self._block}\n{self._block}:")
        return results

    def _pointer(self, operand: int) -> str:
        buffer, offset = [
            self.let(f"load i64, ptr {self.offset('%row', 'int64', 2 * operand + word)}") for word in (0, 1)
        ]
        return self.offset(
            self.let(f"load ptr, ptr {self.offset('%table', 'int64', buffer)}"), "uint8", offset
        )
