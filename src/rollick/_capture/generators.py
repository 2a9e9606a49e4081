"""Noticing that a function seeds a generator or sets its state, which the dispatcher never sees."""

from torch import Generator

from rollick._capture.undo import UndoLog
from rollick._core.compat.dispatch import unseen


class GeneratorLog:
    """Knows the states that the CPU's generators have been in during a call."""

    def __init__(self, generators: list[Generator], log: UndoLog) -> None:
        self._log = log
        on_cpu = [each for each in generators if each.device.type == "cpu"]
        self._first = [(each, each.get_state()) for each in on_cpu]
        self._states = [(each, [_state_of(each)]) for each in on_cpu]

    def note_draw(self) -> None:
        for generator, states in self._states:
            states.append(_state_of(generator))

    def were_set(self) -> bool:
        """Tell whether one has been seeded or wound back since the last draw. Another thread's draws do neither."""
        for generator, states in self._states:
            now = _state_of(generator)
            if now != states[-1] and now in (*states, _as_seeded(generator)):
                for each, state in self._first:
                    self._log.restore_last(each, state)
                return True
        return False


def _as_seeded(generator: Generator) -> int:
    return _state_of(Generator().manual_seed(generator.initial_seed()))


def _state_of(generator: Generator) -> int:
    with unseen():
        return hash(generator.get_state().numpy().tobytes())
