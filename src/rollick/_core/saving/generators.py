"""Random generators as plain data: the process's global ones, and any single one, such as an env's."""

import contextlib
import random
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from rollick._core.compat.accelerators import has_started, keeping_pending_seeds
from rollick._core.seeds import derive_seed

Generator = torch.Generator | np.random.Generator | np.random.RandomState | random.Random

_BIT_GENERATORS = {
    name: getattr(np.random, name) for name in ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")
}


def generator_states() -> dict[str, Any]:
    """Return the state of torch's, NumPy's and Python's generators, and those of an accelerator that is in use."""
    version, words, gaussian = random.getstate()
    states = {
        "torch": torch.get_rng_state(),
        "numpy": np.random.get_state(legacy=False),
        "python": (version, np.array(words, np.int64), gaussian),
    }
    kind, module = _accelerator()
    if module is not None and has_started(module):
        states[kind] = [module.get_rng_state(index) for index in range(module.device_count())]
    return states


def restore_generators(states: Mapping[str, Any]) -> None:
    """Undo every draw since `generator_states` returned ``states``. A generator that they lack is left as it is."""
    torch.set_rng_state(states["torch"])
    if "numpy" in states:
        np.random.set_state(states["numpy"])
    if "python" in states:
        version, words, gaussian = states["python"]
        random.setstate((version, tuple(words.tolist()), gaussian))
    kind, module = _accelerator()
    if module is not None and states.get(kind) and module.is_available():
        module.get_rng_state(0)  # starts the device, or a seed that waits for that would replace these states
        for index, state in enumerate(states[kind][: module.device_count()]):
            module.set_rng_state(state, index)


def save_generator(generator: Generator) -> tuple[str, Any]:
    """Return the kind of one generator, and a copy of its state."""
    if isinstance(generator, np.random.Generator):
        return "numpy", generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return "numpy.legacy", generator.get_state(legacy=False)
    if isinstance(generator, random.Random):
        return "python", generator.getstate()
    # torch.manual_seed returns the global generator, which `generator_states` saves.
    return (
        ("torch.global", None) if generator is torch.default_generator else ("torch", generator.get_state())
    )


def load_generator(kind: str, state: Any, present: Any = None) -> Any:
    """Return a generator that goes on from what `save_generator` gave: ``present``, if it is of that kind."""
    if kind == "torch.global":
        return torch.default_generator
    if kind == "torch":
        is_own = isinstance(present, torch.Generator) and present is not torch.default_generator
        return (present if is_own else torch.Generator()).set_state(state)
    if kind == "python":
        present = present if isinstance(present, random.Random) else random.Random()
        present.setstate(state)
        return present
    algorithm = _BIT_GENERATORS[state["bit_generator"]]
    if kind == "numpy":
        if not isinstance(present, np.random.Generator) or type(present.bit_generator) is not algorithm:
            present = np.random.Generator(algorithm())
        present.bit_generator.state = state
    else:
        present = (
            present if isinstance(present, np.random.RandomState) else np.random.RandomState(algorithm())
        )
        present.set_state(state)
    return present


def seed_generators(seed: int) -> None:
    """Give each global generator, on every device, a stream of its own from ``seed``."""
    torch.manual_seed(derive_seed(seed, "torch"))
    np.random.seed(derive_seed(seed, "numpy"))
    random.seed(derive_seed(seed, "python"))


@contextlib.contextmanager
def own_generators(seed: int) -> Iterator[None]:
    """Seed the generators for a block, which then neither depends on the caller's draws nor changes them."""
    states = generator_states()
    with keeping_pending_seeds(_accelerator()[1]):
        try:
            seed_generators(seed)
            yield
        finally:
            restore_generators(states)


def _accelerator() -> tuple[str, Any]:
    """Return the kind of accelerator that torch was built for, and its module, such as ``torch.cuda``, or None."""
    device = torch.accelerator.current_accelerator()
    return ("cpu", None) if device is None else (device.type, torch.get_device_module(device))
