"""What our quantization methods share: loading, compiling and tracing.

vLLM calls `create_weights` as it builds a layer, then loads tensors into the parameters that this
registered, then calls `process_weights_after_loading`, and at last `apply` in each forward pass.

As in vLLM, an argument `layer: Any` is vLLM's module. A `Layer` is the manifest's description of
one of the checkpoint's layers, and a `LogicalLayer` is that together with this rank's tensors.
"""

import logging
import weakref
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.forward_context import get_forward_context
from vllm.logger import init_logger
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.models.utils import AutoWeightsLoader
from vllm.utils.torch_utils import LayerNameType

from ..checkpoint.dtypes import DTYPES, dtype_name, dtype_of
from ..checkpoint.schema import Layer
from ..errors import RefusedError
from ..numerics.cublas import sum_in_float32
from ..numerics.sharding import Shard
from ..numerics.specs import Scheme
from ..refusals import REFUSALS
from ..vllm_compat.layer_names import encode_layer_name, resolve_layer_name
from ..vllm_utils.row_order_probe import PROBE_DTYPE
from ..vllm_utils.tracing import OnCall
from .forward.logical_layer import LogicalLayer
from .forward.tracing import trace_layer
from .in_place import copy_in_place, stand_in
from .served_checkpoint import ServedCheckpoint
from .shard_loader import ShardLoader

_logger = init_logger("vllm.brevitas")


# Opaque to torch.compile, which would otherwise drop the roundings that decide the codes. So a
# compiled graph is the same for all kernels, and they are no part of the compile cache's key.
@torch.library.custom_op("brevitas_vllm::run", mutates_args=())
def _opaque(
    x: Tensor,
    rest: list[Tensor | None],
    key: LayerNameType,
    module: str,
    outputs: int,
    dtype: torch.dtype,
) -> Tensor:
    layer = get_forward_context().no_compile_layers[resolve_layer_name(key)]
    output: Tensor = getattr(layer, module)(x, *rest)
    return output


@_opaque.register_fake
def _(
    x: Tensor, rest: list[Tensor | None], key: Any, module: str, outputs: int, dtype: torch.dtype
) -> Tensor:
    return x.new_empty(x.shape[0], outputs, dtype=dtype)


def other_shape(layer: Layer, out_features: int, in_features: int) -> RefusedError:
    found = f"{layer.out_features} outputs and {layer.in_features} inputs"
    needed = f"{out_features} and {in_features}"
    return REFUSALS["other-shape"].error(layer.name, found=found, needed=needed)


def check_bias(layer: Layer, vllm_has_bias: bool) -> None:
    if layer.bias and vllm_has_bias != (layer.bias == "model"):
        word = "with" if vllm_has_bias else "without"
        raise REFUSALS["other-bias"].error(layer.name, with_or_without=word)


def weakly_bound(method: Any) -> MethodType:
    """The same method, but it does not keep its object alive. Two of one method are equal."""
    return MethodType(method.__func__, weakref.proxy(method.__self__))


def empty_parameter(
    suffix: str, weight_loader: Callable[..., Any], dtype: torch.dtype
) -> nn.Parameter:
    """A parameter that holds nothing. It is there so that vLLM calls its `weight_loader`.

    For reloading, vLLM keeps a copy of its attributes in a global table until the layer is freed.
    The loader is a method of an object that refers to all layers, so it is bound weakly, or no
    layer would ever be freed.
    """
    parameter = nn.Parameter(torch.empty(0, dtype=dtype), requires_grad=False)
    vars(parameter).update(output_dim=0, weight_loader=weakly_bound(weight_loader), suffix=suffix)
    return parameter


class BrevitasMethod(QuantizeMethodBase):
    """Serves the checkpoint's layers `names` as one vLLM layer. Some of them may be in float.

    Once loaded, the layer has a module `brevitas` that holds the weights and does the work.
    """

    runs_a_collective = False  # besides any of vLLM's own
    has_dummy_weights = False

    def __init__(self, checkpoint: ServedCheckpoint, names: list[str]) -> None:
        self._checkpoint, self.names = checkpoint, names
        # By a layer's name, what is offered its tensors before the model's `load_weights` is. It
        # gets the suffix and the tensor, and says whether it took them.
        self.direct_loaders: dict[str, Callable[[str, Tensor], bool]] = {}
        self._shard_loaders: list[ShardLoader] = []

    @abstractmethod
    def make_parameters(self, suffixes: Collection[str]) -> dict[str, nn.Parameter]:
        """Empty parameters, through which vLLM's loader brings us tensors with these suffixes."""

    def before_loading(self, layer: Any) -> None:
        """Called once vLLM has built the whole model."""

    def restart_loading(self) -> None:
        """Makes a loaded layer take the tensors of another checkpoint, for `reload`."""
        self.has_dummy_weights = False
        for loader in self._shard_loaders:
            loader.restart()

    def reload(self, layer: Any) -> None:
        """Implements `Reloadable`. Kernels are chosen and probed again, as for the first load."""
        self.process_weights_after_loading(fresh := stand_in(layer))
        for name, module in fresh.named_children():
            copy_in_place(getattr(layer, name), module, self.names[0])

    def trace(self, layer: Any, on_call: OnCall) -> Mapping[str, str]:
        """Implements `Traceable`, for lockstep."""
        return trace_layer(layer, on_call)

    def _set_up(self, layer: nn.Module, prefix: str, params_dtype: torch.dtype) -> None:
        """The first part of each `create_weights`."""
        exported = self._checkpoint.manifest.dtype
        if params_dtype != DTYPES[exported]:
            _logger.warning_once(
                "Serving in %s what Brevitas evaluated in %s, so the outputs will differ. "
                "To get Brevitas' outputs, pass --dtype %s.",
                dtype_name(params_dtype),
                exported,
                exported,
            )
        self._dtype = params_dtype
        self._vllm_config: Any = get_current_vllm_config()
        # The custom operator finds the layer under this key, as vLLM's own attention does.
        self._key = f"{prefix}.brevitas"
        layers = self._vllm_config.compilation_config.static_forward_context
        while self._key in layers:  # A draft's layer may have the prefix of one of the target's.
            self._key += "_draft"
        layers[self._key] = layer
        sum_in_float32()

    def _checkpoint_layer(self, name: str, out_features: int, in_features: int) -> Layer:
        """The manifest's entry, if it has the shape that vLLM expects. Float layers have none."""
        if name not in self._checkpoint.manifest.layers:
            return Layer(name, Scheme(), out_features, in_features)
        layer = self._checkpoint.manifest.layer(name)
        if (layer.out_features, layer.in_features) != (out_features, in_features):
            raise other_shape(layer, out_features, in_features)
        return layer

    def _shard_loader(
        self,
        layers: Sequence[Layer],
        output_sizes: Sequence[int],
        shard: Shard,
        weight_loader: Callable[..., None],
        padding: int = 0,
    ) -> ShardLoader:
        loader = ShardLoader(
            layers,
            output_sizes,
            shard,
            weight_loader,
            stored_dtype=DTYPES[self._checkpoint.manifest.dtype],
            params_dtype=self._dtype,
            padding=padding,
            layer_of_probe=self._checkpoint.layer_of_probe,
        )
        self._shard_loaders.append(loader)
        return loader

    def _register_parameters(self, layer: nn.Module, layers: Iterable[Layer]) -> None:
        suffixes = {suffix for each in layers for suffix in each.row_widths()}
        for name, parameter in self.make_parameters(sorted(suffixes)).items():
            layer.register_parameter(name, parameter)

    def _finish_loading(self, loader: ShardLoader) -> list[LogicalLayer]:
        logical_layers = loader.finish(must_be_full=not self.has_dummy_weights)
        device = next(iter(logical_layers[0].tensors.values())).device
        for logical in logical_layers:
            for suffix, tensor in self._checkpoint.read_extras(logical.layer).items():
                dtype = dtype_of(logical.layer, suffix, self._dtype)
                logical.extras[suffix] = tensor.to(device, dtype)
        return logical_layers

    def _log_kernels(self, label: str, scheme: Scheme, kernels: Sequence[str]) -> None:
        _logger.info_once("%s (%s): %s", label, str(scheme), " + ".join(kernels))

    def _run(
        self, layer: Any, module: str, output_size: int, x: Tensor, *rest: Tensor | None
    ) -> Tensor:
        """Call the layer's attribute `module`, with the leading dimensions of `x` flattened."""
        is_flat = x.ndim == 2
        tokens = x if is_flat else x.reshape(-1, x.shape[-1])
        output: Tensor
        if torch.compiler.is_compiling():
            key = encode_layer_name(self._key)
            output = _opaque(tokens, list(rest), key, module, output_size, self._dtype)
        else:
            output = layer._modules[module](tokens, *rest)
        return output if is_flat else output.view(*x.shape[:-1], output_size)


def served_layers(model: nn.Module) -> Iterator[Any]:
    """The layers of a vLLM model that have one of our methods."""
    for layer in model.modules():
        if isinstance(getattr(layer, "quant_method", None), BrevitasMethod):
            yield layer


@contextmanager
def _without_dtype_warnings(model: nn.Module) -> Iterator[None]:
    """vLLM warns of a cast whenever a tensor has another dtype than its parameter.

    Nothing is cast into our empty parameters, and the shard loader checks each tensor's dtype.
    """
    suffixes = {vars(each).get("suffix") for each in model.parameters()} - {"weight"}

    def is_shown(record: logging.LogRecord) -> bool:
        if not str(record.msg).startswith("Attempted to load weight %s with dtype %s"):
            return True
        name, dtype, *_ = record.args or ()
        return dtype != PROBE_DTYPE and str(name).rpartition(".")[2] not in suffixes

    logger = logging.getLogger(AutoWeightsLoader.__module__)
    logger.addFilter(is_shown)
    try:
        yield
    finally:
        logger.removeFilter(is_shown)


@contextmanager
def with_weight_parameters(model: nn.Module) -> Iterator[None]:
    """Gives each quantized layer an empty `weight`, for the length of a `with` block.

    Afterwards it must go, because vLLM takes any `weight` that a layer has for the real one.
    """
    with ExitStack() as undo, _without_dtype_warnings(model):
        for layer in served_layers(model):
            for name, parameter in layer.quant_method.make_parameters(["weight"]).items():
                if not hasattr(layer, name):
                    layer.register_parameter(name, parameter)
                    undo.callback(delattr, layer, name)
        yield
