"""One module for each area, with a list ``ROWS``. ``benchmarks/harness.py`` says how to write one."""

import importlib
import pkgutil


def load_areas():
    """Return each area's rows."""
    names = [module.name for module in pkgutil.iter_modules(__path__)]
    return {name: importlib.import_module(f"{__name__}.{name}").ROWS for name in names}
