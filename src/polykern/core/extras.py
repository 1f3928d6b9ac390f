"""Optional dependencies."""

import importlib.util


def require(package: str, extra: str, needed_by: str) -> None:
    """Names the extra to install, where an import would name only the package."""
    if importlib.util.find_spec(package) is None:
        message = f"{needed_by} needs {package}: pip install 'polykern[{extra}]'"
        raise ModuleNotFoundError(message, name=package)
