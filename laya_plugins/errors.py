"""The errors of the command line's own work."""


class UsageError(Exception):
    """What was asked cannot be done as it stands. The text says what to change."""


class LaunchError(UsageError):
    """A platform could not be started, or did not keep running."""
