"""A pytest plugin that skips each test that needs a library with no build for this Python version.

A test is skipped at the point where it imports such a library, so tests need no marker. On a version that has
every library, a missing one is a failure.
"""

import importlib
import sys
from collections import Counter

import pytest

UNAVAILABLE_LIBRARIES = (
    {
        "ale_py": "ale-py",
        "h5py": "h5py",
        "minari": "h5py (for Minari)",
        "mpe2": "PettingZoo",
        "onnxruntime": "onnxruntime",
        "pettingzoo": "PettingZoo",
        "ray": "Ray",
    }
    if sys.version_info >= (3, 15)
    else {}
)
"""The library to report, by the name of the module that fails to import."""
SKIP_REASON = " has no build for Python {}.{}".format(*sys.version_info)


def require_library(module_name):
    """Skip the test if the library is unavailable. Call it where another process or a command does the import."""
    if module_name in UNAVAILABLE_LIBRARIES:
        pytest.skip(UNAVAILABLE_LIBRARIES[module_name] + SKIP_REASON, allow_module_level=True)


def import_base_class(module_name, class_name):
    """Return a library's class, or a placeholder that skips the test that instantiates it."""
    if module_name not in UNAVAILABLE_LIBRARIES:
        return getattr(importlib.import_module(module_name), class_name)

    class Placeholder:
        def __new__(cls, *args, **kwargs):
            require_library(module_name)

    return Placeholder


def skip_if_library_is_unavailable():
    """Wrap a pytest hook, and convert the failure to import an unavailable library into a skip."""
    try:
        return (yield)
    except (Exception, pytest.fail.Exception) as error:
        cause = error
        while cause is not None:
            if isinstance(cause, ModuleNotFoundError):
                require_library(cause.name)
            cause = cause.__context__
        raise


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup():
    return (yield from skip_if_library_is_unavailable())


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    return (yield from skip_if_library_is_unavailable())


def pytest_terminal_summary(terminalreporter):
    reasons = Counter(report.longrepr[2] for report in terminalreporter.stats.get("skipped", ()))
    for reason, count in sorted(reasons.items()):
        terminalreporter.write_line(f"Skipped {count}: {reason.removeprefix('Skipped: ')}")
