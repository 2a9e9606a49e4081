"""One set of running statistics for all of a collector's workers.

The `VecNorm` of the env that the collector was given holds them. A worker starts each batch from those, and
reports the moments of what it has seen since.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from rollick.envs import EnvBase, VecNorm


def learning_normalizers(source: Any) -> list[VecNorm]:
    """Return each `VecNorm` that is not frozen, if ``source`` is an env or a list that repeats one."""
    if isinstance(source, Sequence) and all(each is source[0] for each in source):
        source = source[0]
    if not isinstance(source, EnvBase):
        return []
    return [module for module in source.modules() if isinstance(module, VecNorm) and not module.frozen]


@contextlib.contextmanager
def frozen_statistics(collector: Any) -> Iterator[None]:
    """Within this block, what a collector sees counts in no `VecNorm`."""
    has_workers = hasattr(collector, "_normalizers")
    normalizers = collector._normalizers if has_workers else learning_normalizers(collector.env)
    learning = [normalizer.freeze() for normalizer in normalizers if not normalizer.frozen]
    try:
        yield
    finally:
        for normalizer in learning:
            normalizer.unfreeze()
