"""Presets on whole models."""

import re
import subprocess
import sys

import pytest
import torch

from brevitas_vllm import RefusedError, export
from brevitas_vllm.checkpoint.reader import Checkpoint
from brevitas_vllm.cli import main
from brevitas_vllm.models.offloading import compute_on
from brevitas_vllm.quantization.linears import linear_names
from brevitas_vllm.quantization.presets import PRESETS
from brevitas_vllm.quantization.solving.samples import Calibration
from brevitas_vllm.quantization.solving.solve import solve_preset
from brevitas_vllm_fixtures.models import tiny_model
from tests.support.comparing import failures
from tests.support.simulated.device import GPU, SimulatedDevice
from tests.support.solving import CALIBRATION, SAMPLES, in_memory_and_on_disk, solved


@pytest.mark.full(but=["mxfp4"])
@pytest.mark.parametrize("preset", [x for x, own in PRESETS.items() if not own.needs_text_for])
@torch.no_grad()
def test_text_brings_the_model_nearer_to_the_float_one(tmp_path, preset):
    ids, errors = torch.tensor(SAMPLES[:1]), []
    for calibration in None, CALIBRATION:
        folder = tmp_path / str(len(errors))
        original, model = in_memory_and_on_disk(folder, "qwen2", torch.float32)
        difference = solved(model, folder, preset, calibration)(ids).logits - original(ids).logits
        errors.append(difference.norm() / original(ids).logits.norm())
    assert errors[1] < 0.9 * errors[0] < 0.9


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "preset", "bits"),
    [
        *(("qwen2", preset, None) for preset in PRESETS),
        ("qwen2", "w4a16", 4.5),
        ("mixtral", "w4a16", 3.5),
        ("mixtral", "mxfp4", None),
        ("qwen2_moe", "nvfp4", None),
        ("deepseek_v3", "w8a8", None),
        ("gpt2", "mxfp4", None),
        ("granitemoehybrid", "nvfp4", None),
    ],
)
def test_vllm_serves_what_was_solved(engines, tmp_path, name, preset, bits):
    _, model = in_memory_and_on_disk(tmp_path, name)
    export(solved(model, tmp_path, preset, CALIBRATION, bits=bits), tmp_path / "out")
    assert failures(engines, model, tmp_path / "out") == []


@pytest.mark.full
@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_calibrated_nvfp4_weights_convert(tmp_path, name):
    _, model = in_memory_and_on_disk(tmp_path, name)
    export(solved(model, tmp_path, "nvfp4a16", CALIBRATION), tmp_path / "out")
    command = (
        "convert",
        str(tmp_path / "out"),
        "--to=compressed-tensors",
        "-o",
        str(tmp_path / "ct"),
    )
    assert main(command) == 0
    assert "nvfp4-pack-quantized" in (tmp_path / "ct/config.json").read_text()


@pytest.mark.full
def test_a_run_resumes_from_any_layer_and_leaves_no_weight_in_memory(tmp_path):
    def run():
        _, model = in_memory_and_on_disk(tmp_path, "llama")
        solved(model, tmp_path, "nvfp4", CALIBRATION)
        assert all(x.is_meta or x.ndim < 2 for x in model.parameters())
        return {file: (file.read_bytes(), file.stat().st_ino) for file in work.iterdir()}

    work = tmp_path / "work"
    first = run()
    lost = [file for file in first if not re.search(r"\.0\.self_attn\.q_proj", file.name)]
    for file in lost:
        file.rename(tmp_path / file.name)
    for file, (content, inode) in run().items():
        assert (content, inode == first[file][1]) == (first[file][0], file not in lost)


@pytest.mark.full
def test_experts_that_the_text_never_reaches_are_named_and_keep_the_scheme(tmp_path, capsys):
    _, model = in_memory_and_on_disk(tmp_path, "mixtral")
    export(solved(model, tmp_path, "mxfp4", Calibration([[5]])), tmp_path / "out")
    assert re.search(r"never reaches \d+ layers.*experts", capsys.readouterr().err)
    assert len(Checkpoint(tmp_path / "out").manifest.schemes) == 1


def test_a_model_that_overflows_is_refused(tmp_path):
    def overflow(model):
        model.model.layers[0].post_attention_layernorm.weight.data.fill_(6e4)

    _, model = in_memory_and_on_disk(tmp_path, "llama", torch.float16, overflow)
    with pytest.raises(RefusedError, match=r"layers\.0\.mlp\.gate_proj: its input is not finite"):
        solved(model, tmp_path, "w4a16", CALIBRATION)


@pytest.mark.full
@pytest.mark.parametrize(("preset", "bits"), [("mxfp4", None), ("nvfp4", None), ("w4a16", 4.5)])
def test_a_simulated_gpu_gets_no_mix_of_devices(tmp_path, preset, bits):
    original, model = in_memory_and_on_disk(tmp_path, "mixtral", torch.float32)
    (work := tmp_path / "work").mkdir()
    # torch turns the simulation off in a backward pass, which --bits runs only with text.
    calibration = None if bits else CALIBRATION
    with SimulatedDevice() as device:
        compute_on(model, GPU)
        solve_preset(model, preset, calibration, bits=bits, device=GPU, work=work)
    assert device.syncs
    assert len(list(work.glob("*.safetensors"))) == len(linear_names(original))


# Export has two buffers of at most 512 MiB. These models would fit in them, unlike a large one.
_PEAK = """
import sys, brevitas_vllm
from brevitas_vllm.checkpoint import writer
from brevitas_vllm.lockstep.references import reference
reference.KEPT_WEIGHT_BYTES, writer.write_weights.__defaults__ = 0, (1 << 22,)
brevitas_vllm.quantize(*sys.argv[1:3], scheme="w4a16", bits=4.3, calibration=sys.argv[3])
# getrusage's peak would start from that of the parent process.
print(1024 * int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]))
"""


@pytest.mark.full
def test_memory_does_not_grow_with_the_blocks(source, tmp_path):
    (text := tmp_path / "text.txt").write_text(" ".join(f"w{n * n % 367}" for n in range(512)))
    peaks, sizes = [], []
    for blocks in 4, 16:
        model = tiny_model("llama", torch.bfloat16, blocks, hidden_size=768, intermediate_size=1024)
        model.save_pretrained(folder := tmp_path / str(blocks))
        for file in source.glob("tokenizer*"):
            (folder / file.name).write_bytes(file.read_bytes())
        command = sys.executable, "-c", _PEAK, folder, tmp_path / f"out{blocks}", text
        peaks.append(int(subprocess.check_output(command)))
        sizes.append(2 * model.num_parameters())
    # Holding even the packed weights would take more than a quarter of the float ones.
    assert peaks[1] - peaks[0] < (sizes[1] - sizes[0]) / 4
