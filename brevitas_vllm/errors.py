"""The one error that users are meant to see."""


class RefusedError(ValueError):
    """Something cannot be served exactly. The message gives the place, the cause and the way out."""
