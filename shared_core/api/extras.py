"""Optional dependencies, and what to say when one is not installed."""

import importlib.util


class MissingExtraError(ImportError):
    """An optional dependency is needed. The text has the command that installs it."""


def require(extra: str, *modules: str) -> None:
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise MissingExtraError(
                f"this needs {module}, which comes with the `{extra}` extra of laya-plugins; "
                f'in its checkout, run: pip install ".[{extra}]"',
                name=module,
            )
