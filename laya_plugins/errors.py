"""The errors of the offline tools and the command line."""

from shared_core.api.errors import LayaError, printable


class UsageError(LayaError):
    """A tool cannot run with the arguments or files that it got. The message says what to fix."""

    def __str__(self) -> str:
        return printable(self.message)


class LaunchError(UsageError):
    """A serving platform failed to start, or stopped unexpectedly."""
