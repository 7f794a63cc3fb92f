"""`verify --blocks`, and the page that `verify` writes."""

import re
import shutil

import pytest
import torch

from brevitas_vllm import RefusedError, verify
from brevitas_vllm.checkpoint.opening import open_checkpoint
from brevitas_vllm.cli import main
from brevitas_vllm.reports.schema import load
from brevitas_vllm.verification.blocks import block_count, parse_blocks, with_blocks
from brevitas_vllm_conformance.engine_cache import save_float_model
from brevitas_vllm_fixtures.models import tiny_model

pytestmark = pytest.mark.usefixtures("verify_on_shared_engines")


def blocks_in(report):
    sites = (finding.site.split(".") for finding in report.findings)
    return {int(parts[2]) for parts in sites if parts[:2] == ["model", "layers"]}


@pytest.mark.parametrize(
    ("given", "blocks"), [("3,0", [0, 3]), ("1-2, 2", [1, 2]), ([2, "0-1"], [0, 1, 2]), (3, [3])]
)
def test_blocks_are_numbers_and_ranges(given, blocks):
    assert parse_blocks(given, 4) == blocks


@pytest.mark.parametrize("given", ["", "4", "-1", "2-1", "0,,1", "first", "0-999999999999", []])
def test_a_block_that_does_not_exist_is_refused(given):
    with pytest.raises(RefusedError, match="The model has blocks 0 to 3"):
        parse_blocks(given, 4)


def test_the_chosen_blocks_have_their_own_weights_and_schemes(exported, tmp_path):
    whole = open_checkpoint(exported)
    part = with_blocks(whole, [1, 3], tmp_path)
    assert len(part.layers) == 14
    for new, old in enumerate([1, 3]):
        ours, theirs = (
            x.load(f"model.layers.{n}.mlp.up_proj") for x, n in ((part, new), (whole, old))
        )
        assert ours.scheme == theirs.scheme
        assert all(torch.equal(x, theirs.tensors[key]) for key, x in ours.tensors.items())


@pytest.mark.full(but=["gemma3_text-1"])
@pytest.mark.parametrize(
    ("name", "blocks"),
    [
        *(("gemma3_text", "1"), ("deepseek_v2", "1"), ("gpt2", "1")),
        *(("nemotron_h", "0"), ("nemotron_h", "0,2"), ("qwen3_next", "0")),
    ],
)
def test_a_block_keeps_its_kind(tmp_path, name, blocks):
    tiny_model(name, torch.float32).save_pretrained(tmp_path)
    report = verify(tmp_path, workloads=["short"], blocks=blocks, dtype="float32")
    assert report, str(report)
    found = {number for each in report.findings for number in re.findall(r"\.(\d+)\.", each.site)}
    assert found == set(blocks.split(","))


@pytest.mark.parametrize(
    ("name", "shape"),
    [("llama4", {"interleave_moe_layer_step": 2}), ("qwen3_moe", {"decoder_sparse_step": 2})],
)
def test_blocks_that_would_change_their_kind_are_refused(tmp_path, name, shape):
    model, folder = tiny_model(name, torch.float32, 4, **shape), tmp_path / "whole"
    save_float_model(model, folder)
    for each in "ab":
        (tmp_path / each).mkdir()
    with pytest.raises(RefusedError, match="a block's kind follows from its number"):
        with_blocks(open_checkpoint(folder), [1, 3], tmp_path / "a")
    assert block_count(with_blocks(open_checkpoint(folder), [2, 3], tmp_path / "b")) == 2


def test_what_needs_the_whole_model_is_refused(exported, model, tmp_path):
    with pytest.raises(RefusedError, match="with a live reference"):
        verify(exported, model, blocks="0")
    tiny_model("gemma4", torch.float32).save_pretrained(tmp_path)
    with pytest.raises(RefusedError, match="cannot run apart"):
        verify(tmp_path, blocks="0")
    tiny_model("nemotron_h", torch.float32).save_pretrained(tmp_path / "hybrid")
    with pytest.raises(RefusedError, match=r"needs a recurrent block .* such as 0"):
        verify(tmp_path / "hybrid", blocks="1-2")


def test_the_page_names_the_checkpoint_and_maps_the_users_blocks(exported, tmp_path, page):
    folder = shutil.copytree(exported, tmp_path / "<img src=x>")
    options = {"workloads": ["short"], "blocks": "1,3", "report": tmp_path / "report"}
    sound = verify(folder, **options)
    assert sound, str(sound)
    assert blocks_in(sound) == {1, 3}
    assert "checked against Brevitas' witnesses" in str(sound)
    assert sound.sensitivity.gain == max(
        x.smallest_gain or 0 for x in load(options["report"]).verified.ops
    )

    # The engine's second block is the user's block 3.
    fault = {"worker_extension_cls": "tests.support.faults.WrongNormInBlock1"}
    report = verify(folder, engine_args=fault, **options)
    assert report.failures[0].startswith("model.layers.3.post_attention_layernorm, ")
    page.goto((tmp_path / "report/report.html").as_uri())
    assert page.title() == f"Failed: {folder}"
    assert page.inner_text("#digest") == open_checkpoint(folder).identity
    assert page.inner_text("#verdict") == report.verdict
    assert "Only 2 of the 4 blocks were compared: 1, 3." in page.inner_text("#not-covered")
    assert page.locator("img, script").count() == 0
    heads, *rows = page.locator("#map tr").all()
    assert [row.locator("th").inner_text() for row in rows] == ["1", "3"]
    assert page.locator("td.failed").count() == 1
    cells = [cell.get_attribute("class") or "" for cell in rows[1].locator("td").all()]
    column = heads.locator("th").all_inner_texts()[1 + cells.index("op failed")]
    assert column == "post_attention_layernorm"


def test_reports_of_other_blocks_are_not_compared(exported, tmp_path, capsys):
    for block in "01":
        command = (
            "verify",
            exported,
            "--workload=short",
            "--blocks",
            block,
            "--report",
            tmp_path / block,
        )
        assert main(list(map(str, command))) == 0
    assert main(["compare", str(tmp_path / "0"), str(tmp_path / "1")]) == 2
    assert "different blocks" in capsys.readouterr().err
