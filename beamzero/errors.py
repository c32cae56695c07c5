"""The error that commands show as one line, without a traceback."""


class InputError(ValueError):
    """An input or option is invalid. The message names the cause and, if known, the fix."""
