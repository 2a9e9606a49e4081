"""What ran where."""

from collections import Counter
from dataclasses import dataclass


@dataclass(frozen=True)
class Report:
    """How a captured function runs for one kind of call.

    Attributes:
        on_tape: How many of torch's operations run as native code, or in a CUDA graph.
        kernels: How many kernels, or CUDA graphs, those operations were joined into.
        in_torch: The operations and methods that are called from Python instead, in order.
        plain: Why the whole function runs as plain torch, or None if it is replayed.
    """

    on_tape: int = 0
    kernels: int = 0
    in_torch: tuple[str, ...] = ()
    plain: str | None = None

    def __str__(self) -> str:
        if self.plain is not None:
            return f"runs plainly, since {self.plain}"
        calls = [name if count == 1 else f"{name} ×{count}" for name, count in Counter(self.in_torch).items()]
        return (
            f"{self.on_tape} operations in {self.kernels} kernels; in torch: {', '.join(calls) or 'nothing'}"
        )
