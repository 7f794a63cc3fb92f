"""Checkpoints that a release wrote must serve in every later one. Never write them again."""

import re
import shutil

import pytest
import torch
from safetensors.torch import load_file

from brevitas_vllm import RefusedError
from brevitas_vllm.checkpoint.opening import open_checkpoint
from brevitas_vllm.checkpoint.reader import Checkpoint
from brevitas_vllm.checkpoint.written_files import WrittenFiles
from brevitas_vllm.engines.job import Job, just
from brevitas_vllm.lockstep.recordings.requests import Request
from brevitas_vllm.lockstep.references.reference import rebuilt_reference
from brevitas_vllm.numerics.bounds import compare_relative, layer_bound, transform_bound
from brevitas_vllm.numerics.linear import Overrides
from brevitas_vllm.verification.run import run_lockstep
from brevitas_vllm.verification.setup import Setup
from tests.support import FROZEN, FROZEN_CHECKPOINTS, ROOT
from tests.support.damage import config_of, tensors_of

ARGUMENTS = {"kv_cache_memory_bytes": 1 << 26}


def opened(name):
    return Checkpoint(FROZEN / name / "checkpoint"), load_file(
        FROZEN / name / "expected.safetensors"
    )


@pytest.mark.parametrize("name", FROZEN_CHECKPOINTS)
def test_each_layer_computes_what_brevitas_did(name):
    checkpoint, expected = opened(name)
    assert {key.rpartition(".")[0] for key in expected} == {
        *checkpoint.layers,
        *checkpoint.operands,
        "",
    }
    for ref in rebuilt_reference(checkpoint).attention.values():
        for operand, layer in ref.layer.operands.items():
            x, result = expected[f"{layer.name}.input"], expected[f"{layer.name}.result"]
            ours = ref.quantizer(x.device)(operand, x).dequantize()
            assert torch.equal(ours.view_as(result), result), layer.name
    for path, layer in checkpoint.layers.items():
        theirs = {key.removeprefix(f"{path}."): tensor for key, tensor in expected.items()}
        stages = [theirs[f"stage_{at}"] for at in range(len(layer.scheme.transforms))]
        ours = checkpoint.load(path)(theirs["input"], Overrides(stages, theirs["output"]))
        assert torch.equal(ours.weight, theirs["weight"]), path
        if layer.kind == "embedding" or layer.scheme.output:
            assert torch.equal(ours.result, theirs["result"]), path
        if layer.kind != "embedding":
            assert torch.equal(ours.x, theirs["operand"]), path
            distances = layer_bound(ours, layer.scheme).compare(theirs["output"], ours.output)
            assert all(distance.ok for distance in distances.values()), path
        for spec, own, stage in zip(layer.scheme.transforms, ours.transformed, stages, strict=True):
            assert compare_relative(own, stage, transform_bound(spec, own.dtype)).ok, path


@pytest.mark.parametrize("name", FROZEN_CHECKPOINTS)
def test_the_engine_serves_it(engines, name):
    checkpoint, expected = opened(name)
    outcome = run_lockstep(
        engines, rebuilt_reference(checkpoint), Setup(checkpoint.folder, 2, engine_args=ARGUMENTS)
    )
    assert outcome.findings
    assert [finding for finding in outcome.findings if not finding.ok] == []
    prompts = just(*(Request(tokens, max_tokens=1) for tokens in expected["prompts"].tolist()))
    job = Job(str(checkpoint.folder), checkpoint.manifest.dtype, 1, prompts, ARGUMENTS)
    answers = [request.answer for request in engines.run(job).runs[""].requests.values()]
    assert answers == expected["next_tokens"][:, None].tolist()


def test_the_stored_records_still_show_damage_edits_and_whose_a_file_is(tmp_path):
    folder = shutil.copytree(FROZEN / "1-digests/checkpoint", tmp_path / "copy")
    assert list(open_checkpoint(folder).notes()) == []
    assert WrittenFiles(folder).is_as_written("config.json")
    with config_of(folder) as config:
        config["max_position_embeddings"] = 9
    assert open_checkpoint(folder).edits() == ["max_position_embeddings (256, now 9)"]
    assert not WrittenFiles(folder).is_as_written("config.json")
    with tensors_of(folder / "model.safetensors", with_digests=False) as tensors:
        tensors["model.norm.weight"][0] += 1
    with pytest.raises(RefusedError, match=r"model\.norm\.weight does not have the bytes"):
        open_checkpoint(folder)


def test_they_have_every_tensor_that_the_format_documents():
    page = (
        (ROOT / "docs/format.md")
        .read_text(encoding="utf-8")
        .partition("## Tensors")[2]
        .partition("## Provenance")[0]
    )
    cells = re.findall(r"^\| (`.*?) \|", page, re.MULTILINE)
    documented = {suffix for cell in cells for suffix in re.findall(r"`([a-z_]{3,})[<.`]", cell)}
    stored = [
        n
        for name in FROZEN_CHECKPOINTS
        for c in opened(name)[:1]
        for n in c.headers | c.extra_headers
    ]
    assert len(documented) > 12
    assert [suffix for suffix in documented if not any(f".{suffix}" in n for n in stored)] == []
