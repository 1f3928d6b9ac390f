"""The built-in operators, one folder each."""

import importlib
import pkgutil


def register_all() -> None:
    """Operators register when they are imported, which otherwise waits for their first use."""
    for module in pkgutil.iter_modules(__path__):
        if module.ispkg:
            importlib.import_module(f"{__name__}.{module.name}.api")
