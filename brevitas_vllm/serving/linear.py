"""vLLM's linear method for Brevitas layers, for every class of linear layer."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.distributed import tensor_model_parallel_all_gather
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.linear import LinearBase, LinearMethodBase

from ..errors import RefusedError
from ..format.schema import DAMAGED, DTYPES, Layer, dtype_name
from ..sharding import Shard
from .config import BrevitasConfig, logger
from .fused import FusedLinear
from .loading import Receiver


# Opaque to torch.compile, which would otherwise drop the roundings that decide the codes.
@torch.library.custom_op("brevitas_vllm::linear", mutates_args=())
def _opaque_linear(x: Tensor, bias: Tensor | None, key: str, outputs: int) -> Tensor:
    output: Tensor = get_forward_context().no_compile_layers[key].brevitas(x, bias)
    return output


@_opaque_linear.register_fake
def _(x: Tensor, bias: Tensor | None, key: str, outputs: int) -> Tensor:
    return x.new_empty(x.shape[0], outputs)


def _whole_rows(layer: Any, partitions: list[int]) -> list[int]:
    """The rows of each partition over all ranks, counting a replicated KV head once."""
    ranks = layer.output_size // sum(partitions)
    copies = getattr(layer, "num_kv_head_replicas", 1)
    return [size * ranks // (copies if at else 1) for at, size in enumerate(partitions)]


def _check_fit(layer: Any, members: list[Layer], partitions: list[int]) -> None:
    rows = _whole_rows(layer, partitions)
    for member, needed in zip(members, rows if len(members) > 1 else [sum(rows)], strict=True):
        if (member.rows, member.columns) != (needed, layer.input_size):
            raise RefusedError(
                f"{member.name}: the checkpoint has {member.rows} outputs and {member.columns} "
                f"inputs, but vLLM's layer has {needed} and {layer.input_size}. {DAMAGED}"
            )
        if member.bias and not layer.has_bias:
            raise RefusedError(
                f"{member.name} has a bias, but vLLM builds this layer without one and would drop "
                "it. Turn the bias on in the model's config, and export again."
            )


class BrevitasLinearMethod(LinearMethodBase):
    def __init__(self, config: BrevitasConfig, members: list[Layer]) -> None:
        self._config = config
        self.members = members

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        exported = self._config.manifest.dtype
        if params_dtype != DTYPES[exported]:
            logger.warning_once(
                "Serving in %s what Brevitas evaluated in %s, so values will differ from its. "
                "To get its values, pass --dtype %s.",
                dtype_name(params_dtype),
                exported,
                exported,
            )
        ranks = input_size // input_size_per_partition
        self._shard = Shard(input_size, layer.tp_rank if ranks > 1 else 0, ranks)
        self._outputs = sum(output_partition_sizes)
        self._dtype = params_dtype
        self._receiver = Receiver(
            layer.prefix,
            self.members,
            output_partition_sizes,
            self._shard,
            (DTYPES[exported], params_dtype),
            extra_weight_attrs["weight_loader"],
        )
        _check_fit(layer, self.members, output_partition_sizes)
        for suffix, parameter in self._receiver.parameters().items():
            layer.register_parameter(suffix, parameter)

        engine = get_current_vllm_config()
        self._dummy = engine.load_config.load_format == "dummy"
        self._key = f"{layer.prefix}.brevitas"
        engine.compilation_config.static_forward_context[self._key] = layer

    def process_weights_after_loading(self, layer: Any) -> None:
        members = self._receiver.finish(must_be_full=not self._dummy)
        device = next(iter(members[0].tensors.values())).device
        for member in members:
            for suffix, tensor in self._config.read_extras(member.layer).items():
                member.extras[suffix] = tensor.to(
                    device, member.layer.dtype_of(suffix, self._dtype)
                )
        layer.brevitas = FusedLinear(members, self._shard, tensor_model_parallel_all_gather)
        for part in layer.brevitas.parts:
            kind = layer.prefix.rpartition(".")[2]
            logger.info_once("%s (%s): %s kernel", kind, str(part.scheme), part.kernel.name)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        tokens = x.reshape(-1, x.shape[-1])
        output: Tensor
        if torch.compiler.is_compiling():
            output = _opaque_linear(tokens, bias, self._key, self._outputs)
        else:
            output = layer.brevitas(tokens, bias)
        return output.view(*x.shape[:-1], self._outputs)


def served_layers(model: nn.Module) -> Iterator[tuple[Any, BrevitasLinearMethod]]:
    for layer in model.modules():
        method = getattr(layer, "quant_method", None)
        if isinstance(layer, LinearBase) and isinstance(method, BrevitasLinearMethod):
            yield layer, method
