"""Refuses a load of damaged tensors, or one that leaves a parameter or a layer unserved.

vLLM turns its own check off for quantized models, and shows a quantization method only single
layers. So its default loader is wrapped; other models pass straight through.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from vllm.config import LoadConfig, ModelConfig, get_current_vllm_config
from vllm.model_executor.model_loader import DefaultModelLoader, DummyModelLoader, get_model_loader

from ..checkpoint.headers import CheckpointHeaders
from ..checkpoint.reader import check_finite
from ..checkpoint.schema import DAMAGED, METHOD
from ..checkpoint.tp_sizes import check_tp
from ..errors import RefusedError
from ..vllm_utils.row_order_probe import with_marks


def check_loader(load_config: LoadConfig) -> bool:
    """Refuse a loader that the guard cannot see. Returns whether the weights are mere dummies."""
    loader = get_model_loader(load_config)
    if not isinstance(loader, DefaultModelLoader | DummyModelLoader):
        raise RefusedError(
            f"The load format {load_config.load_format!r} would not notice a missing tensor in a "
            "Brevitas checkpoint. Use the default one."
        )
    return isinstance(loader, DummyModelLoader)


def _checked(tensors: Iterable[tuple[str, Tensor]], config: Any) -> Iterator[tuple[str, Tensor]]:
    for number, (name, tensor) in enumerate(with_marks(tensors, config.manifest)):
        if not number:
            config.listing(get_current_vllm_config().load_config.download_dir)
        yield name, check_finite(name, tensor)


@contextmanager
def _guarded(loader: Any, model: nn.Module) -> Iterator[None]:
    from .coverage import adopt_unoffered, refuse_inexact_mla, refuse_unclaimed
    from .method import served_layers

    config: Any = get_current_vllm_config().quant_config
    adopt_unoffered(model, config)
    refuse_unclaimed(model, config)
    refuse_inexact_mla(model, config)
    with ExitStack() as undo:
        # Only for the marks: wherever a layer has a `weight`, vLLM takes it for the real one.
        for layer in served_layers(model):
            for name, parameter in layer.quant_method.parameters(["weight"]).items():
                if not hasattr(layer, name):
                    layer.register_parameter(name, parameter)
                    undo.callback(delattr, layer, name)
        read = loader.get_all_weights
        loader.get_all_weights = lambda *args: _checked(read(*args), config)
        undo.callback(delattr, loader, "get_all_weights")
        loader.enable_weights_track = True
        try:
            yield
        except RefusedError:
            raise
        except ValueError as error:
            # vLLM's word for a tensor that is missing, or that has no place.
            raise RefusedError(f"{error}. {DAMAGED}") from error


def _check_tp(parallel: Any, folder: Path) -> None:
    """Before vLLM builds the model, where it would fail with two bare numbers."""
    if folder.is_dir():
        split_experts = not parallel.enable_expert_parallel
        check_tp(
            CheckpointHeaders(folder), parallel.tensor_parallel_size, split_experts=split_experts
        )


def guard_default_loader() -> None:
    load_model, load_weights = DefaultModelLoader.load_model, DefaultModelLoader.load_weights

    @wraps(load_model)
    def fitted(self: Any, vllm_config: Any, model_config: ModelConfig, prefix: str = "") -> Any:
        if model_config.quantization == METHOD:
            _check_tp(vllm_config.parallel_config, Path(model_config.model))
        return load_model(self, vllm_config, model_config, prefix)

    @wraps(load_weights)
    def guarded(self: DefaultModelLoader, model: nn.Module, model_config: ModelConfig) -> None:
        with _guarded(self, model) if model_config.quantization == METHOD else ExitStack():
            load_weights(self, model, model_config)

    DefaultModelLoader.load_model = fitted  # type: ignore[method-assign]
    DefaultModelLoader.load_weights = guarded  # type: ignore[method-assign]
