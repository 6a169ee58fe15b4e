"""Public names that are imported when first used, which keeps `import ofwjax` quick."""

import importlib
from collections.abc import Callable
from typing import Any


def on_first_use(
    package: str, public: list[str], homes: dict[str, str]
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """A package's `__getattr__` and `__dir__`.

    A public name is a submodule, unless `homes` says where it is.
    """

    def get(name: str) -> Any:
        if name not in public:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        module = importlib.import_module(f"{package}.{homes.get(name, name)}")
        return getattr(module, name) if name in homes else module

    return get, lambda: public
