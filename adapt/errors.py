"""The exception that the CLI reports as a single line, without a traceback."""


class InputError(Exception):
    """A file, config or argument is invalid. The message names it and states the cause."""
