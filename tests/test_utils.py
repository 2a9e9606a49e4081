import itertools
import time

import torch

from rollick._utils import compile_with_warmup, get_available_device, timeit


def test_timeit_adds_up_blocks_and_calls(monkeypatch):
    monkeypatch.setattr(time, "perf_counter", itertools.count().__next__)
    timeit.erase()
    with timeit("outer"):
        for _ in range(2):
            timeit("inner")(int)()
    assert timeit.todict(prefix="time").items() >= {("time/inner", 1), ("time/outer", 5)}
    assert timeit.todict(percall=False)["inner"] == 2
    assert "outer: 5000.0000 ms a call" in timeit.print()
    erased = []
    for _ in range(6):
        timeit.mark_start("loop")
        timeit.mark_end("loop")
        timeit.printevery(2, 6, erase=True)
        erased.append(timeit.todict()["loop"] == 0)
    assert erased == [True, False, False, True, False, False]


def test_compilation_starts_after_the_warm_up():
    @compile_with_warmup(warmup=2, backend="eager")
    def tell(value):
        return value + torch.compiler.is_compiling()

    assert [tell(torch.zeros(())).item() for _ in range(4)] == [0, 0, 1, 1]


def test_the_device_is_one_that_works():
    assert torch.ones(1, device=get_available_device()).item() == 1
    assert str(get_available_device()) == get_available_device(return_str=True)
