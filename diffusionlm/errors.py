"""The error for anything that the user can put right."""


class InputError(ValueError):
    """A bad option, file or checkpoint. The command line prints the message without a traceback."""
