"""The errors that users are meant to see."""


class RefusedError(ValueError):
    """Something cannot be served exactly. The message has the place, cause and way out."""

    def __init__(self, message: str, key: str | None = None) -> None:
        """`key` names its row in the table of refusals, if it has one."""
        super().__init__(message)
        self.key = key


class WeightReadError(RefusedError, AttributeError):
    """This is an AttributeError too, so that a model can still ask with `hasattr`."""

    def __init__(self, message: str, layer: str = "") -> None:
        super().__init__(message)
        self.layer = layer


class FormatError(ValueError):
    """A quantizer or a layer that the checkpoint format cannot describe."""


class EngineError(RuntimeError):
    """The engine crashed or hung."""


class WorkerError(EngineError):
    """A worker raised an exception, and vLLM then ended all of its workers."""


class NoBackendError(EngineError):
    """vLLM has no attention or experts back end for this model on this device."""
