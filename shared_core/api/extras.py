"""Checks for optional dependencies, with an error that says how to install them."""

import importlib.util


class MissingExtraError(ImportError):
    """An optional dependency is not installed. The message has the command that installs it."""


def require(extra: str, *modules: str) -> None:
    """Raise `MissingExtraError` unless all of `modules`, which `extra` provides, are installed."""
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise MissingExtraError(
                f"this needs {module}, which comes with the `{extra}` extra of laya-plugins; "
                f'in its checkout, run: pip install ".[{extra}]"',
                name=module,
            )
