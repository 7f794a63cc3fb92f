"""The errors that users are meant to see."""


class RefusedError(ValueError):
    """Something cannot be served exactly. The message has the place, cause and way out."""


class EngineError(RuntimeError):
    """The engine crashed or hung."""
