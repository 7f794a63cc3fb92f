"""Format 1 of `evaluation.json`. The table and the page are made from this record alone."""

from typing import Literal

from pydantic import BaseModel, ConfigDict


class _Figures(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="strings")


class Interval(_Figures):
    """A value with its 95% confidence interval."""

    value: float
    low: float
    high: float


class Speed(_Figures):
    """In tokens a second."""

    prefill: float
    decode: float


class Agreement(_Figures):
    perplexity: float  # as `quantize` recorded it
    difference: float  # of the served one, as a share of that
    tolerance: float
    agrees: bool


class TaskScore(_Figures):
    value: float
    stderr: float | None


class LayerError(_Figures):
    name: str  # as `quantize --keep-float` takes it
    kl: float  # an estimate, for a model in which only this layer is quantized
    extra_bytes: int  # that it would take in float


class AgainstOriginal(_Figures):
    perplexity_ratio: Interval
    kl: Interval
    same_top_token: Interval


class EvaluatedModel(_Figures):
    name: str
    dtype: str
    bytes: int
    perplexity: Interval
    speed: Speed
    recorded: Agreement | None
    tasks: dict[str, TaskScore]
    quality: AgainstOriginal | None = None  # The original has none.
    layers: list[LayerError] = []  # The largest error comes first.


class EvaluationReport(_Figures):
    format_version: Literal[1] = 1
    date: str
    platform: str
    tp: int
    text: str
    tokens: int  # that were predicted
    window: int
    original: EvaluatedModel
    checkpoints: list[EvaluatedModel]
    not_served: dict[str, str]  # why, for each checkpoint that gave no figures
    notes: list[str]
    versions: dict[str, str]

    @property
    def models(self) -> list[EvaluatedModel]:
        return [self.original, *self.checkpoints]

    @property
    def disagreeing(self) -> list[EvaluatedModel]:
        return [each for each in self.models if each.recorded and not each.recorded.agrees]

    @property
    def failed(self) -> bool:
        return bool(self.disagreeing or self.not_served)
