"""The error that users can mend themselves."""


class InputError(ValueError):
    """A file, setting or tensor cannot be used. The message names it and says what to do."""
