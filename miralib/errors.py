"""The one exception for faults that the user can mend."""


class MiraError(ValueError):
    """Bad input or a missing resource. The command line prints the message with no traceback."""
