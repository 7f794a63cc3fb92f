"""One of vLLM's real layers on every rank, under one of its own quantization methods."""

import random
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.format import infer_module_format
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from torch import Tensor, nn

from brevitas_vllm.methods import METHODS
from brevitas_vllm.methods.activations import LIBRARY, quantizer_of, rules_for
from brevitas_vllm.methods.departures import followed, neighbours_of
from brevitas_vllm.methods.layer import MethodLayer
from brevitas_vllm.utils.patching import replaced_attributes

from .fuzzing import Ranks, Values
from .layer_harness import Shape, as_group, platform

_NAMES = {"qkv": ("q_proj", "k_proj", "v_proj"), "merged": ("gate_proj", "up_proj")}
_DEPARTURES = "fp8-requantized", "nvfp4-shared-scale", "mxfp4-activations"
_GROUP, _CPU = 32, torch.device("cpu")
Tensors = dict[str, Tensor]
# From a weight, and a size for the groups of integers, to a config and the stored tensors.
Store = Callable[[Tensor, int], tuple[dict[str, Any], Tensors]]


def _compressed(weight: Tensor, scheme: Any) -> Tensors:
    """As llm-compressor would store the weight, with scales from its extremes."""
    args, (rows, columns) = scheme.weights, weight.shape
    sizes = {"tensor": (rows, columns), "channel": (1, columns), "block": args.block_structure}
    height, width = sizes.get(args.strategy, (1, args.group_size))
    padded = nn.functional.pad(weight, (0, -columns % width, 0, -rows % height))
    blocks = padded.unflatten(1, (-1, width)).unflatten(0, (-1, height))
    state = {"weight": weight}
    if args.strategy == "tensor_group":
        state["weight_global_scale"] = generate_gparam(*weight.aminmax())
    extremes = blocks.amin((1, 3)), blocks.amax((1, 3))
    scale, zero_point = calculate_qparams(*extremes, args, state.get("weight_global_scale"))
    state["weight_scale"] = scale.reshape(1) if args.strategy == "tensor" else scale
    state |= {} if args.symmetric else {"weight_zero_point": zero_point}
    if (inputs := scheme.input_activations) and inputs.dynamic is not True:
        key, value = ("input_global_scale", 500.0) if inputs.dynamic else ("input_scale", 0.01)
        state[key] = torch.tensor([value])
    return BaseCompressor.get_value_from_registry(scheme.format).compress(state, scheme)


def _compressed_tensors(preset: str) -> Store:
    def store(weight: Tensor, group: int) -> tuple[dict[str, Any], Tensors]:
        scheme = preset_name_to_scheme(preset, ["Linear"])
        if scheme.weights.group_size == 128:
            scheme.weights.group_size = group
        scheme.format = infer_module_format(nn.Linear, scheme).value
        config = {"config_groups": {"all": scheme.model_dump()}, "format": scheme.format}
        return config, _compressed(weight, scheme)

    return store


def _renamed(preset: str, config: dict[str, Any], names: dict[str, str]) -> Store:
    def store(weight: Tensor, group: int) -> tuple[dict[str, Any], Tensors]:
        _, tensors = _compressed_tensors(preset)(weight, group)
        inverted = {key: 1 / x if "global" in key else x for key, x in tensors.items()}
        return config, {names.get(key, key): x for key, x in inverted.items()}

    return store


def _words(config: dict[str, Any]) -> Store:
    """In GPTQ and AWQ, any 32 bits are eight codes."""

    def store(weight: Tensor, group: int) -> tuple[dict[str, Any], Tensors]:
        (rows, columns), is_gptq = weight.shape, "sym" in config
        words = weight.float().mul(1e9).view(torch.int32).bitwise_xor(0x5BD1E995).mul(69069)
        words = words.T[: columns // 8] if is_gptq else words.T[:, : rows // 8]
        zeros = words.new_full((columns // group, rows // 8), 0x77777777)
        zeros = zeros if is_gptq else words[: len(zeros)].flip(1)
        scales = weight.T[::group].abs() / 4 + 0.01
        tensors = {"qweight": words, "qzeros": zeros, "scales": scales}
        return config | {"group_size": group}, {key: x.contiguous() for key, x in tensors.items()}

    return store


@dataclass(frozen=True)
class StoredScheme:
    method: str
    store: Store
    unit: int = _GROUP  # No group or block is longer.


_CT, _INT4 = "compressed-tensors", {"bits": 4}
_BLOCKS = {"activation_scheme": "dynamic", "weight_block_size": [128, 128]}
_MODELOPT = {"weight_packed": "weight", "weight_global_scale": "weight_scale_2"}
_MODELOPT |= {"input_global_scale": "input_scale"}
_PRESETS = (
    *("W4A16", "W4A16_ASYM", "W8A16", "W8A8", "FP8", "FP8_DYNAMIC"),
    *("NVFP4", "NVFP4A16", "MXFP4", "MXFP4A16"),
)
SCHEMES = {
    **{f"ct_{name.lower()}": StoredScheme(_CT, _compressed_tensors(name)) for name in _PRESETS},
    "ct_fp8_block": StoredScheme(_CT, _compressed_tensors("FP8_BLOCK"), 128),
    "fp8_static": StoredScheme("fp8", _renamed("FP8", {"activation_scheme": "static"}, {})),
    "fp8_block": StoredScheme(
        "fp8", _renamed("FP8_BLOCK", _BLOCKS, {"weight_scale": "weight_scale_inv"}), 128
    ),
    "modelopt_fp8": StoredScheme("modelopt", _renamed("FP8", {"quant_algo": "FP8"}, {})),
    "modelopt_nvfp4": StoredScheme(
        "modelopt", _renamed("NVFP4", {"quant_algo": "NVFP4", "group_size": 16}, _MODELOPT)
    ),
    "gptq": StoredScheme("gptq", _words(_INT4 | {"sym": True, "desc_act": False})),
    "awq": StoredScheme("awq", _words(_INT4 | {"zero_point": True})),
}


class _InMemory(Tensors):
    def names(self) -> Any:
        return self.keys()

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self[name].shape)

    def read(self, name: str) -> Tensor:
        return self[name]


class MethodHarness(ExitStack):
    def __init__(self, scheme: str, shape: Shape, seed: int, group: int = _GROUP) -> None:
        super().__init__()
        self._row, self._shape, self._ranks = SCHEMES[scheme], shape, Ranks(shape.ranks)
        self._names = ["fused"] if len(shape.rows) == 1 else _NAMES[shape.kind]
        self.tensors = _InMemory()
        for at, (name, rows) in enumerate(zip(self._names, shape.rows, strict=True)):
            by_row = Values(seed + at).tensor(rows, 1, torch.bfloat16).exp2()
            weight = Values(seed + at, 0.1).tensor(rows, shape.columns, torch.bfloat16) * by_row
            config, own = self._row.store(weight, group)
            own |= {"bias": by_row[:, 0]} if shape.bias else {}
            self.tensors |= {f"block.{name}.{key}": x for key, x in own.items()}
        self._config = {"quant_method": self._row.method, **config}

    @property
    def cuts_a_group(self) -> bool:
        shape = self._shape
        rows = [max(1, part // shape.ranks) * shape.head_size for part in shape.parts]
        sizes = {"row": [shape.columns // shape.ranks], "replicated": []}.get(shape.kind, rows)
        return any(size % self._row.unit for size in sizes)

    def load(self, order: random.Random) -> None:
        """The tensors arrive in a random order."""
        from vllm.config import get_current_vllm_config
        from vllm.model_executor.layers.quantization import get_quantization_config
        from vllm.model_executor.models.utils import AutoWeightsLoader, WeightsMapper
        from vllm.utils.torch_utils import set_default_torch_dtype

        self.enter_context(as_group(self._ranks))
        self.enter_context(set_default_torch_dtype(torch.bfloat16))
        self.enter_context(torch.compiler.set_stance("force_eager"))
        model = SimpleNamespace(dtype=torch.bfloat16, hf_config=None, quantization_config=None)
        model.hf_text_config = SimpleNamespace(model_type="llama")  # DeepGEMM asks for it.
        self.enter_context(replaced_attributes(get_current_vllm_config(), model_config=model))
        if platform().name == "ReferencePlatform":
            import_module("brevitas_vllm.reference_platform.methods.linear").install()
        is_nvfp4 = self._config.get("quant_algo") == "NVFP4"
        kind = get_quantization_config(self._row.method + "_fp4" * is_nvfp4)
        ids = "qkv" if self._shape.kind == "qkv" else range(3)
        stacked = {f"{x}.": ("fused.", at) for x, at in zip(self._names, ids, strict=False)}
        mapper = WeightsMapper(orig_to_new_stacked=stacked if len(stacked) > 1 else {})
        self.layers = []
        for _ in self._ranks.each():
            config = kind.from_config(dict(self._config))
            self.layers.append(layer := self._shape.build(quant_config=config, prefix="fused"))
            own = [(k.removeprefix("block."), x.clone()) for k, x in self.tensors.items()]
            order.shuffle(own)
            AutoWeightsLoader(nn.ModuleDict({"fused": layer})).load_weights(own, mapper=mapper)
            layer.quant_method.process_weights_after_loading(layer)

    @torch.no_grad()
    def forward(self, x: Tensor) -> list[Tensor]:
        parts = x.chunk(self._shape.ranks, 1) if self._shape.kind == "row" else None
        return self._ranks.run(
            lambda at: self.layers[at](parts[at].contiguous() if parts else x)[0]
        )

    def stored_layers(self) -> Sequence[MethodLayer]:
        return METHODS[self._row.method].reader().read(self._config, self.tensors).layers

    def reference(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """The quantized input, its flips, and the weight and bias of all parts end to end."""
        layers = self.stored_layers()
        neighbours = neighbours_of(layers)
        layers = [followed(each, neighbours[each.name], _DEPARTURES) for each in layers]
        rule = next((r for r in rules_for(layers[0].inputs) if r.name.endswith("127")), LIBRARY)
        ranks = self._shape.ranks if self._shape.kind == "row" else 1
        quantize = quantizer_of(layers[0], torch.zeros(len(x), dtype=torch.int64), rule, ranks)
        biases = [x for name, x in self.tensors.items() if name.endswith(".bias")]
        weight = torch.cat([each.dequantize(_CPU) for each in layers])
        return *quantize(x.float()), weight, torch.cat(biases).float() if biases else None
