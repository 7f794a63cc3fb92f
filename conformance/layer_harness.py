"""One of vLLM's real layers on every rank, beside the Brevitas layers that it should equal."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate, product
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from brevitas_vllm.checkpoint.dtypes import dtype_name
from brevitas_vllm.checkpoint.schema import EXTRAS, make_manifest
from brevitas_vllm.checkpoint.writer import save_tensors, write_weights
from brevitas_vllm.engines.engine_server import find_platform
from brevitas_vllm.engines.job import Platform
from brevitas_vllm.exporting.live.layers import export_layer
from brevitas_vllm.exporting.live.live_layer import LiveLayer
from brevitas_vllm.exporting.live.quant_model import QuantModule
from brevitas_vllm.lockstep.sites.linear_calls import compare_calls
from brevitas_vllm.numerics.specs import Scheme
from brevitas_vllm.utils.patching import replaced_attributes, temporary_environment
from brevitas_vllm.vllm_utils.observing import OBSERVER
from brevitas_vllm_fixtures.building import LayerQuantization, apply_row, calibrate

from .fuzzing import Ranks, Values

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Shape:
    """`parts` are the rows of what vLLM fuses; for `qkv`, in heads of `head_size`."""

    kind: str
    ranks: int
    columns: int
    parts: tuple[int, ...]
    head_size: int = 1
    fused_on_disk: bool = False
    bias: bool = False

    @property
    def rows(self) -> list[int]:
        rows = [part * self.head_size for part in self.parts]
        return [sum(rows)] if self.fused_on_disk else rows

    def rows_of_rank(self, rank: int) -> list[int]:
        """Megatron's layout, in rows of all parts end to end."""
        if self.kind in ("row", "replicated"):
            return list(range(self.parts[0]))
        if self.kind == "head":
            each = -(-self.parts[0] // 64) * 64 // self.ranks
            return list(range(self.parts[0]))[rank * each : (rank + 1) * each]
        rows, start = [], 0
        for heads in self.parts:
            first = start + rank * heads // self.ranks * self.head_size
            rows += range(first, first + max(1, heads // self.ranks) * self.head_size)
            start += heads * self.head_size
        return rows

    def build(self, **common: Any) -> Any:
        from vllm.model_executor.layers import linear
        from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

        k, parts = self.columns, self.parts
        if self.kind == "qkv":
            return linear.QKVParallelLinear(k, self.head_size, *parts[:2], self.bias, **common)
        if self.kind == "merged":
            return linear.MergedColumnParallelLinear(k, list(parts), self.bias, **common)
        if self.kind == "head":
            return ParallelLMHead(parts[0], k, self.bias, **common)
        plain = {
            "column": linear.ColumnParallelLinear,
            "row": linear.RowParallelLinear,
            "replicated": linear.ReplicatedLinear,
        }
        return plain[self.kind](k, parts[0], self.bias, **common)


@cache
def platform() -> Platform:
    """Readies vLLM in this process. Engines must still find their platform for themselves."""
    with temporary_environment({}):
        return find_platform()


@cache
def _engine_config() -> Any:
    platform()
    from vllm.config import VllmConfig

    return VllmConfig()


@contextmanager
def as_group(ranks: Ranks) -> Iterator[None]:
    """vLLM's layers and loaders are real; only their ranks take turns in one process."""
    config = _engine_config()
    from vllm.config import set_current_vllm_config
    from vllm.distributed import parallel_state

    before, parallel_state._TP = parallel_state._TP, ranks
    try:
        with set_current_vllm_config(config):
            yield
    finally:
        parallel_state._TP = before


class BrevitasOverflowError(Exception):
    """Brevitas' own output is not finite, so there is nothing to be equal to."""


class LayerHarness(ExitStack):
    def __init__(self, shape: Shape, rows: list[LayerQuantization], dtype: torch.dtype) -> None:
        super().__init__()
        self.shape, self.dtype, self.ranks = shape, dtype, Ranks(shape.ranks)
        self.names = ["fused"] if len(shape.rows) == 1 else list("abc"[: len(shape.rows)])
        self.x = Values(1, chosen=((0, 9.0),)).tensor(3, shape.columns, dtype)
        self.live, self.layers, self.tensors = {}, {}, {}
        for name, height, row in zip(self.names, shape.rows, rows, strict=False):
            self._quantize(name, height, row)

    def _quantize(self, name: str, height: int, row: LayerQuantization) -> None:
        shape, seed = self.shape, len(self.live)
        layer = nn.Linear(shape.columns, height, shape.bias, dtype=self.dtype)
        by_row = Values(seed).tensor(height, 1, self.dtype).exp2()
        layer.weight.data = Values(seed, 0.1).tensor(height, shape.columns, self.dtype) * by_row
        if shape.bias:
            layer.bias.data = Values(seed).tensor(1, height, self.dtype)[0]
        module = apply_row(layer, row, seed)
        calibrate(
            module, [module] * row.is_static, Values().tensor(4, shape.columns, self.dtype)[None]
        )
        found = QuantModule(module, shape.columns, "head" if shape.kind == "head" else "linear")
        if found.core.bias is not None:
            found = replace(found, bias="model" if shape.bias else "added")
        self.live[name] = LiveLayer(found, _CPU)
        if not self.live[name](self.x).result.isfinite().all():
            raise BrevitasOverflowError
        self.layers[name], stored = export_layer(name, found, self.dtype)
        self.tensors[name] = stored.tensors

    def _config(self) -> Any:
        from brevitas_vllm.plugin.config import BrevitasConfig

        folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        layers = list(self.layers.values())
        # As in a real checkpoint, a plain float logical layer is not listed.
        listed = [layer for layer in layers if layer.scheme != Scheme()] or layers
        manifest = make_manifest(listed, dtype_name(self.dtype)).to_json()
        (folder / "config.json").write_text(json.dumps({"quantization_config": manifest}))

        def stored(shapes: str) -> dict[str, Tensor]:
            pairs = ((layer.name, key) for layer in layers for key in getattr(layer, shapes)())
            return {f"{name}.{key}": self.tensors[name][key] for name, key in pairs}

        write_weights(stored("row_shapes").items(), folder)
        save_tensors(stored("extra_shapes"), folder / EXTRAS)
        config = BrevitasConfig.from_config(manifest)
        config.maybe_update_config(str(folder))
        config.packed_modules_mapping = {"fused": self.names}
        return config

    def start(self) -> None:
        self.enter_context(as_group(self.ranks))
        common = {"params_dtype": self.dtype, "quant_config": self._config(), "prefix": "fused"}
        self.engine = [self.shape.build(**common) for _ in self.ranks.each()]

    def send(self, rank: int, name: str, suffix: str, tensor: Tensor) -> None:
        """Load with vLLM's own loader. `name` is a logical layer's, or "fused" for all at once."""
        from vllm.model_executor.models.utils import AutoWeightsLoader, WeightsMapper

        ids = "qkv" if self.shape.kind == "qkv" else range(3)
        stacked = {f"{part}.": ("fused.", shard) for part, shard in zip("abc", ids, strict=True)}
        self.ranks.rank_in_group = rank
        loader = AutoWeightsLoader(nn.ModuleDict({"fused": self.engine[rank]}))
        weights = [(f"{name}.{suffix}", tensor.detach().clone())]
        loader.load_weights(weights, mapper=WeightsMapper(orig_to_new_stacked=stacked))

    def send_all(self) -> None:
        for rank, name in product(range(self.shape.ranks), self.names):
            for suffix in self.layers[name].row_shapes():
                self.send(rank, name, suffix, self.tensors[name][suffix])

    def finish(self) -> None:
        for rank in self.ranks.each():
            self.engine[rank].quant_method.process_weights_after_loading(self.engine[rank])

    def _forward(self, rank: int, x: Tensor) -> Tensor:
        layer = self.engine[rank]
        if self.shape.kind == "head":
            return layer.quant_method.apply(layer, x, layer.bias)
        return layer(x.chunk(self.shape.ranks, 1)[rank] if self.shape.kind == "row" else x)[0]

    @torch.no_grad()
    def forward(self) -> list[Tensor]:
        """Each rank's output."""
        return self.ranks.run(lambda rank: self._forward(rank, self.x))

    @torch.no_grad()
    def check(self) -> None:
        calls: list[dict[str, Any]] = [{} for _ in self.engine]
        for layer, by_name in zip(self.engine, calls, strict=True):
            layer.quant_method.trace(layer, by_name.__setitem__)
        with replaced_attributes(OBSERVER, active=True):
            outputs = [output.cpu() for output in self.forward()]
        for name, layer in self.layers.items():
            by_rank = dict(enumerate(by_name[name] for by_name in calls))
            comparisons = compare_calls(layer, by_rank, self.live[name], _CPU)
            assert [(name, *each) for each in comparisons if not each[-1].ok] == []
        starts = dict(zip(self.names, accumulate(self.shape.rows, initial=0), strict=False))
        for rank, (output, by_name) in enumerate(zip(outputs, calls, strict=True)):
            own = [by_name[name] for name in self.names]
            rows = torch.cat([by_name[name].out_indices + starts[name] for name in self.names])
            assert rows.tolist() == self.shape.rows_of_rank(rank)
            # The layer must return what was compared, unless it all-reduces that afterwards.
            compared = [
                q.result if (q := call.output_quantization) else call.output for call in own
            ]
            if self.shape.kind != "row" or own[0].output_quantization:
                assert torch.equal(output[:, : len(rows)], torch.cat(compared, dim=1))
