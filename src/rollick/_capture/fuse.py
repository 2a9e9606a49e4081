"""Fewer passes over memory: dropping dead steps, and joining pointwise steps to a loop before them."""

from collections import defaultdict

from rollick._capture.steps import SHARED, Builder, Loop, Statement, Step, reads_of, writes_of
from rollick._capture.views import Kind

_LOOK_BACK = 40
_MOST_STATEMENTS = 40


def fuse(tape: Builder) -> list[Step]:
    """Return steps with the same effect as the builder's. Joining never changes a result's rounding."""
    steps: list[Step] = []
    users: defaultdict[int, set[int]] = defaultdict(set)  # for each buffer, the steps that touch it
    for step in _alive(tape):
        place = None
        if isinstance(step, Loop) and step.kind == "pointwise":
            place = _join(tape, step.statements[0], steps, users)
        if place is None:
            place = len(steps)
            steps.append(step)
        for view in reads_of(step) + writes_of(step):
            users[view.buffer].add(place)
    read_later: set[int] = set()
    for step in reversed(steps):
        if isinstance(step, Loop) and step.kind in ("pointwise", "product"):
            temporaries = [
                view for view in writes_of(step) if tape.buffers[view.buffer].kind is Kind.TEMPORARY
            ]
            step.unstored = {view for view in temporaries if view.buffer not in read_later}
        read_later.update(view.buffer for view in reads_of(step))
    return steps


def _alive(tape: Builder) -> list[Step]:
    alive: list[Step] = []
    needed = {index for index, buffer in enumerate(tape.buffers) if buffer.kind is not Kind.TEMPORARY}
    for step in reversed(tape.steps):
        if not isinstance(step, Loop) or step.error or any(view.buffer in needed for view in writes_of(step)):
            alive.append(step)
            needed.update(view.buffer for view in reads_of(step))
    return alive[::-1]


def _join(tape: Builder, statement: Statement, steps: list[Step], users: dict[int, set[int]]) -> int | None:
    """Move ``statement`` up into a loop of its shape that touches one of its sources, and return that one's place."""
    is_visible = tape.buffers[statement.target.buffer].kind in SHARED
    sources = [view for view in statement.sources if any(view.strides) or view.shape == (1,)]
    wanted = {place for view in sources for place in users[view.buffer] if place >= len(steps) - _LOOK_BACK}
    for place in reversed(range(min(wanted, default=len(steps)), len(steps))):
        step = steps[place]
        # If a check fails, what came after it must not have been written.
        if not isinstance(step, Loop) or (step.error and is_visible):
            return None
        has_room = step.kind in ("pointwise", "product") and len(step.statements) < _MOST_STATEMENTS
        fitted = _fitted(statement, step) if has_room and place in wanted else None
        is_safe = fitted and not any(tape.overlap(fitted.target, view) for view in step.reads)
        if fitted and is_safe and not _clash(tape, fitted, step, in_step=True):
            step.statements.append(fitted)
            return place
        if _clash(tape, statement, step, in_step=False):
            return None
    return None


def _fitted(statement: Statement, step: Loop) -> Statement | None:
    """Return the statement in the step's shape, which may have dimensions of size 1 if it is a product's."""
    if statement.target.shape == step.shape:
        return statement
    units = [dim for dim, size in enumerate(step.shape) if size == 1]
    if statement.target.shape != tuple(size for size in step.shape if size != 1):
        return None
    sources = tuple(view.unsqueeze(*units) for view in statement.sources)
    return statement._replace(target=statement.target.unsqueeze(*units), sources=sources)


def _clash(tape: Builder, statement: Statement, step: Loop, in_step: bool) -> bool:
    """Tell whether the order matters. Within one step it is kept for each element, so equal views are safe."""
    reads, writes = reads_of(step), writes_of(step)
    for one, others in (
        (statement.target, reads + writes),
        *((source, writes) for source in statement.sources),
    ):
        is_shared = tape.buffers[one.buffer].kind in SHARED
        for other in others:
            if (
                (is_shared or one.buffer == other.buffer)
                and not (in_step and one == other)
                and tape.overlap(one, other)
            ):
                return True
    return False
