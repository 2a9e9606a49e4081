"""What ``import torchrl`` finds under ``rollick run``. It makes ``torchrl`` and each module below it rollick's."""

import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import sys
from types import ModuleType

import rollick


class _Alias(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        if not name.startswith("torchrl."):
            return None
        from rollick._core.compat.torchrl_names import advice_on

        ours = "rollick" + name.removeprefix("torchrl")
        try:
            module = importlib.import_module(ours)
        except ModuleNotFoundError as error:
            if error.name != ours:
                raise
            if sys._getframe(2).f_code is importlib.util.find_spec.__code__:
                return None  # the program only asks whether it is there
            message = f"{name} is not in rollick. {advice_on(ours)}"
            raise ModuleNotFoundError(message, name=name) from None
        return importlib.machinery.ModuleSpec(name, self, loader_state=module)

    def exec_module(self, module: ModuleType) -> None:
        # An import returns whatever is left here, so both names give one module and one set of classes.
        sys.modules[module.__name__] = module.__spec__.loader_state  # type: ignore[union-attr]


sys.meta_path.insert(0, _Alias())
sys.modules[__name__] = rollick
