"""Acting on a module that takes seconds to import, once someone else has imported it."""

import importlib.abc
import importlib.machinery
import importlib.util
import sys
from collections.abc import Callable
from typing import Any


class _Watcher(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, act: Callable[[Any], object]) -> None:
        self.name, self.act, self.is_searching = name, act, False

    def find_spec(self, name: str, *_: object, **__: object) -> importlib.machinery.ModuleSpec | None:
        if name != self.name or self.is_searching:
            return None
        self.is_searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.is_searching = False
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_act(module: Any) -> None:
            execute(module)
            if module.__name__ == name:  # a loader may serve other modules too
                self.act(module)

        spec.loader.exec_module = execute_and_act
        return spec  # type: ignore[no-any-return]


def after_import(name: str, act: Callable[[Any], object]) -> None:
    if name in sys.modules:
        act(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Watcher(name, act))
