"""What our methods share: loading, and compiling."""

import hashlib
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase

from ..checkpoint.dtypes import DTYPES, dtype_name, dtype_of
from ..checkpoint.schema import DAMAGED, METHOD, Layer
from ..errors import RefusedError
from ..numerics.bounds import sum_in_float32
from ..numerics.sharding import Shard
from ..numerics.specs import Scheme
from .config import BrevitasConfig, logger
from .model_loader import check_loader
from .shard_loader import LogicalLayer, ShardLoader


# Opaque to torch.compile, which would otherwise drop the roundings that decide the codes.
@torch.library.custom_op("brevitas_vllm::run", mutates_args=())
def _opaque(
    x: Tensor, rest: list[Tensor | None], key: str, module: str, outputs: int, dtype: torch.dtype
) -> Tensor:
    output: Tensor = getattr(get_forward_context().no_compile_layers[key], module)(x, *rest)
    return output


@_opaque.register_fake
def _(
    x: Tensor, rest: list[Tensor | None], key: str, module: str, outputs: int, dtype: torch.dtype
) -> Tensor:
    return x.new_empty(x.shape[0], outputs, dtype=dtype)


def whole_rows(layer: Any) -> list[int]:
    """The rows of each of a vLLM layer's partitions over all ranks, without copies or padding."""
    if hasattr(layer, "org_vocab_size"):
        return [layer.org_vocab_size]
    partitions = layer.output_partition_sizes
    ranks = layer.output_size // sum(partitions)
    copies = getattr(layer, "num_kv_head_replicas", 1)
    return [size * ranks // (copies if at else 1) for at, size in enumerate(partitions)]


def empty_parameter(suffix: str, loader: Callable[..., Any], dtype: torch.dtype) -> nn.Parameter:
    parameter = nn.Parameter(torch.empty(0, dtype=dtype), requires_grad=False)
    vars(parameter).update(output_dim=0, weight_loader=loader, suffix=suffix)
    return parameter


class BrevitasMethod(QuantizeMethodBase):
    """Serves the checkpoint's layers `names` as one engine layer. Some of them may be in float."""

    def __init__(self, config: BrevitasConfig, names: list[str]) -> None:
        self._config, self.names = config, names

    @abstractmethod
    def parameters(self, suffixes: Collection[str]) -> dict[str, nn.Parameter]:
        """Empty parameters, by which vLLM's loader brings tensors with these suffixes to us."""

    def _begin(self, layer: nn.Module, prefix: str, dtype: torch.dtype) -> None:
        exported = self._config.manifest.dtype
        if dtype != DTYPES[exported]:
            logger.warning_once(
                "Serving in %s what Brevitas evaluated in %s, so values will differ from its. "
                "To get its values, pass --dtype %s.",
                dtype_name(dtype),
                exported,
                exported,
            )
        self._dtype, self._dtypes = dtype, (DTYPES[exported], dtype)
        self._engine: Any = get_current_vllm_config()
        self._dummy = check_loader(self._engine.load_config)
        self._key = f"{prefix}.brevitas"
        self._engine.compilation_config.static_forward_context[self._key] = layer
        sum_in_float32()

    def _announce(self, kind: str, scheme: Scheme, kernels: Sequence[str]) -> None:
        """Log a choice, and make it part of the key of vLLM's compile cache."""
        logger.info_once("%s (%s): %s", kind, str(scheme), " + ".join(kernels))
        key = self._engine.additional_config
        choices = key.get(METHOD), self._key, scheme, kernels
        key[METHOD] = hashlib.sha256(repr(choices).encode()).hexdigest()

    def _run(
        self, layer: Any, module: str, outputs: int, x: Tensor, *rest: Tensor | None
    ) -> Tensor:
        """Call one of our modules on the layer, with the leading dimensions of `x` flattened."""
        tokens = x.reshape(-1, x.shape[-1])
        output: Tensor
        if torch.compiler.is_compiling():
            output = _opaque(tokens, list(rest), self._key, module, outputs, self._dtype)
        else:
            output = getattr(layer, module)(tokens, *rest)
        return output.view(*x.shape[:-1], outputs)

    def _member(self, name: str, rows: int, columns: int) -> Layer:
        if name not in self._config.manifest.layers:
            return Layer(name, Scheme(), rows, columns)
        member = self._config.manifest.layer(name)
        if (member.out_features, member.in_features) != (rows, columns):
            raise RefusedError(
                f"{name}: the checkpoint has {member.out_features} outputs and "
                f"{member.in_features} inputs, but vLLM's layer has {rows} and {columns}. {DAMAGED}"
            )
        return member

    def _register(self, layer: nn.Module, members: Iterable[Layer]) -> None:
        suffixes = {suffix for member in members for suffix in member.row_widths()}
        for name, parameter in self.parameters(sorted(suffixes)).items():
            layer.register_parameter(name, parameter)

    def _take_members(self, receiver: ShardLoader) -> list[LogicalLayer]:
        members = receiver.finish(must_be_full=not self._dummy)
        device = next(iter(members[0].tensors.values())).device
        for member in members:
            for suffix, tensor in self._config.read_extras(member.layer).items():
                dtype = dtype_of(member.layer, suffix, self._dtype)
                member.extras[suffix] = tensor.to(device, dtype)
        return members


class DenseMethod(BrevitasMethod):
    """For a layer that every token goes through: a linear one, the head or an embedding."""

    def parameters(self, suffixes: Collection[str]) -> dict[str, nn.Parameter]:
        def load(parameter: nn.Parameter, whole: Tensor, *shard_id: Any, **named: Any) -> None:
            self._receiver.load(vars(parameter)["suffix"], whole, (*shard_id, *named.values()))

        return {suffix: empty_parameter(suffix, load, self._dtype) for suffix in suffixes}

    def _fit_members(self, layer: Any) -> None:
        """Set the members, and the sizes of each one's partitions on this rank."""
        rows, sizes = whole_rows(layer), list(layer.output_partition_sizes)
        if len(self.names) not in (1, len(sizes)):
            raise RefusedError(
                f"{layer.prefix}: vLLM splits this layer in {len(sizes)}, but the checkpoint in "
                f"{len(self.names)}. Leave {', '.join(self.names)} in float."
            )
        whole = len(self.names) == 1
        self._partitions = [sizes] if whole else [[size] for size in sizes]
        pairs = zip(self.names, [sum(rows)] if whole else rows, strict=True)
        self._layers = [self._member(name, needed, layer.input_size) for name, needed in pairs]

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
        self._begin(layer, layer.prefix, params_dtype)
        ranks = input_size // input_size_per_partition
        self._shard = Shard(input_size, layer.tp_rank if ranks > 1 else 0, ranks)
        self._outputs = sum(output_partition_sizes)
        self._fit_members(layer)
        self._receiver = ShardLoader(
            self._layers,
            list(map(sum, self._partitions)),
            self._outputs - getattr(layer, "num_org_embeddings_per_partition", self._outputs),
            self._shard,
            self._dtypes,
            extra_weight_attrs["weight_loader"],
        )
        self._register(layer, self._layers)


def served_layers(model: nn.Module) -> Iterator[Any]:
    for layer in model.modules():
        if isinstance(getattr(layer, "quant_method", None), BrevitasMethod):
            yield layer
