"""Record a function's torch operations once, and replay them as native code. See docs/capture.md.

`record` watches one call and leaves no trace of it. `lower` turns its operations into steps, `fuse` joins
those, `native` compiles a kernel for each, and `replay` runs them. `captured` chooses among recordings.
"""

from rollick._capture.arrays import OnArrays
from rollick._capture.captured import Captured, capture
from rollick._capture.hooks import call_in_python, guard, is_recording, live_numbers, unrecorded
from rollick._capture.report import Report
from rollick._capture.rules.adam import adam_, adam_rates

__all__ = [
    "Captured",
    "OnArrays",
    "Report",
    "adam_",
    "adam_rates",
    "call_in_python",
    "capture",
    "guard",
    "is_recording",
    "live_numbers",
    "unrecorded",
]
