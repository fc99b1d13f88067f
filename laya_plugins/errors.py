"""The errors of the offline tools and the command line."""

from shared_core.api.errors import LayaError, printable


class UsageError(LayaError):
    """What was asked cannot be done as it stands. The text says what to change."""

    def __str__(self) -> str:
        return printable(self.message)


class LaunchError(UsageError):
    """A platform could not be started, or did not keep running."""
