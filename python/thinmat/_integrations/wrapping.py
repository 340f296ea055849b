"""Stepping into another library's function, where that library offers no hook."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from thinmat._backend.imports import after_import


def around(module: str, path: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Once `module` is imported, calls of its `path` go to the decorated function, with the original first.

    A release that lacks the name is left alone, since it must go on working for other models.
    """

    def decorate(wrapper: Callable[..., Any]) -> Callable[..., Any]:
        def install(loaded: Any) -> None:
            kind, _, name = path.rpartition(".")
            owner = getattr(loaded, kind, None) if kind else loaded
            if (found := inspect.getattr_static(owner, name, None)) is None:
                return
            original = found.__func__ if isinstance(found, classmethod) else found

            @functools.wraps(original)
            def wrapped(*args: Any, **kwargs: Any) -> Any:
                return wrapper(original, *args, **kwargs)

            setattr(owner, name, classmethod(wrapped) if isinstance(found, classmethod) else wrapped)

        after_import(module, install)
        return wrapper

    return decorate
