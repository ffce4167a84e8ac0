"""The error that the command line shows as one line, with exit status 2."""


class InputError(Exception):
    """Something that the user gave, or asked for, cannot be used. The message names the cause."""


class UnreadableError(InputError):
    """A stored table is damaged, or may be."""


class AskAgainError(UnreadableError):
    """Damage stopped a question, and has been dealt with since."""
