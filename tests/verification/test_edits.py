"""What is served must be what Brevitas evaluated: its config, its tokenizer and its dtype."""

import json
import shutil
from functools import partial

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoTokenizer, PreTrainedTokenizerFast

from brevitas_vllm import RefusedError, export, verify
from brevitas_vllm.checkpoint.opening import open_checkpoint
from brevitas_vllm.cli import main
from brevitas_vllm.engines.front_end import check_front_end
from brevitas_vllm.engines.job import Job
from brevitas_vllm.reports.schema import load
from brevitas_vllm.utils.patching import replaced_attributes
from brevitas_vllm.verification.flags import resolve_flags
from brevitas_vllm_fixtures.adapters import save_adapter
from brevitas_vllm_fixtures.brevitas_export import brevitas_export
from brevitas_vllm_fixtures.building import quantized_model
from brevitas_vllm_fixtures.models import tiny_model, tiny_processor
from brevitas_vllm_fixtures.schemes import SCHEMES
from tests.support.damage import config_of, in_json
from tests.support.scripts import exported_model, run_steps

pytestmark = pytest.mark.usefixtures("verify_on_shared_engines")
SHORT = {"workloads": ["short"]}


@pytest.fixture(scope="module")
def sound(source, tmp_path_factory):
    """In float32, with a tokenizer."""
    folder = tmp_path_factory.mktemp("sound")
    model = quantized_model("llama", torch.float32, [SCHEMES["w8a16"]] * 2)
    export(model, folder, AutoTokenizer.from_pretrained(source))
    return folder


@pytest.fixture
def copy(sound, tmp_path):
    return shutil.copytree(sound, tmp_path / "copy")


def other_theta(config):
    config["rope_parameters"]["rope_theta"] = 50.0


def other_tokenizer(folder, words=370):
    vocabulary = {f"w{words - 1 - at}": at for at in range(words)}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(
    ("edit", "key"),
    [
        (other_theta, "rope_parameters.rope_theta"),
        (lambda c: c.update(rope_theta=50.0), "rope_theta (not set, now 50.0)"),
        (lambda c: c.update(sliding_window=8), "sliding_window"),
        (lambda c: c.update(max_position_embeddings=9999), "max_position_embeddings"),
        (lambda c: c.pop("rope_parameters"), "rope_parameters.rope_theta"),
        (lambda c: c.update(a_key_of_a_future_model=2), "a_key_of_a_future_model"),
    ],
)
def test_an_edited_config_fails_and_is_named(copy, edit, key):
    with config_of(copy) as config:
        edit(config)
    report = verify(copy)
    assert not report
    assert key in report.failures[0]
    assert "--accept config" in str(report)


def test_a_config_that_is_only_saved_again_is_no_edit(copy):
    AutoConfig.from_pretrained(copy).save_pretrained(copy)
    with config_of(copy) as config:
        config.update(transformers_version="9.9", eos_token_id=[1, 2], use_cache=False)
        config["rope_parameters"]["rope_theta"] = int(config["rope_parameters"]["rope_theta"])
    assert open_checkpoint(copy).edits() == []


def test_an_accepted_edit_is_verified_and_logged(engines, copy, tmp_path, capsys):
    with config_of(copy) as config:
        other_theta(config)
    command = ["verify", str(copy), "--workload=short", f"--report={tmp_path}/report"]
    assert main(command) == 1
    assert load(tmp_path / "report").problem
    assert main([*command, "--accept=config"]) == 0
    assert "These edits were accepted: rope_parameters.rope_theta" in capsys.readouterr().out
    assert "did not evaluate: rope_parameters.rope_theta" in engines.log
    assert main([*command, "--accept=all"]) == 2


def test_a_running_server_is_not_asked_about_an_edited_checkpoint(copy, capsys):
    with config_of(copy) as config:
        other_theta(config)
    assert main(["verify", str(copy), "--url=http://127.0.0.1:1"]) == 1
    assert "FAILED: The model was evaluated without these edits: rope" in capsys.readouterr().out


def test_hf_config_path_is_an_edit_too(engines, sound, copy, source):
    with config_of(copy) as config:
        other_theta(config)
    arguments = {"engine_args": {"hf_config_path": str(copy)}, **SHORT}
    assert "rope_theta" in verify(sound, **arguments).failures[0]
    report = verify(sound, accept="config", **arguments)
    assert report, str(report)
    assert "did not evaluate: rope_parameters.rope_theta" in engines.log
    with pytest.raises(RefusedError, match=r"hf_config_path changes .*rope_theta"):
        verify(source, **arguments)
    with config_of(copy) as config:
        config["rms_norm_eps"] = 0.1
    with pytest.raises(RefusedError, match=r"rms_norm_eps = 0\.1, but the weights were written"):
        run_steps(engines, sound, hf_config_path=str(copy))


def _longer(config):
    config.max_position_embeddings = 300
    return config


@pytest.mark.parametrize("overrides", [{"max_position_embeddings": 300}, _longer])
def test_the_engine_logs_overrides(engines, sound, overrides):
    run_steps(engines, sound, hf_overrides=overrides)
    assert "did not evaluate: max_position_embeddings (256, now 300)." in engines.log


def test_another_tokenizer_fails(sound, copy, tmp_path):
    name = other_tokenizer(tmp_path / "other")
    assert "gives other token ids" in verify(sound, engine_args={"tokenizer": name}).failures[0]
    shutil.copy(tmp_path / "other/tokenizer.json", copy)
    assert "tokenizer.json (now other bytes)" in verify(copy).failures[0]


def test_the_tokenizers_settings_count_but_not_its_template(copy):
    file = "tokenizer_config.json"
    in_json(file, lambda settings: settings.update(chat_template="{{ 1 }}"))(copy)
    assert open_checkpoint(copy).edits() == []
    in_json(file, lambda settings: settings.update(split_special_tokens=True))(copy)
    assert open_checkpoint(copy).edits() == [f"{file} (now other bytes)"]


def test_an_added_file_is_an_edit_unless_it_is_the_first_tokenizer(copy, exported, tmp_path):
    other_tokenizer(folder := shutil.copytree(exported, tmp_path / "without"))
    for each in copy, folder:
        for name in "modules.json", "tekken.json", "notes.model":
            (each / name).write_text("[]")
    assert open_checkpoint(copy).edits() == ["modules.json (added)", "tekken.json (added)"]
    assert open_checkpoint(folder).edits() == ["modules.json (added)"]


def test_inspect_lists_an_edit_and_convert_refuses_it(copy, tmp_path, capsys, monkeypatch):
    with config_of(copy) as config:
        other_theta(config)
    assert main(["inspect", str(copy)]) == 0
    assert "Edited since Brevitas evaluated it: rope_parameters" in capsys.readouterr().out
    assert main(["inspect", str(copy), "--json"]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert "rope_theta" in summary["edits"][0]
    monkeypatch.setenv("DB_PASSWORD", str(summary["parameters"]))
    assert main(["inspect", str(copy), "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == summary
    command = ["convert", str(copy), "--to=compressed-tensors", f"-o{tmp_path}/out"]
    assert main(command) == 2
    assert "evaluated without these edits: rope_parameters" in capsys.readouterr().err
    assert main([*command, "--accept=config"]) == 0


def test_a_tokenizer_that_does_not_load_is_refused(source, tmp_path):
    folder = shutil.copytree(source, tmp_path / "float")
    (folder / "tokenizer.json").write_text("{}")
    with pytest.raises(RefusedError, match="cannot load the tokenizer"):
        verify(folder)
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "Qwen2Tokenizer"}')
    with pytest.raises(RefusedError, match="its vocabulary is missing"):
        verify(folder)


def test_a_named_tokenizer_must_fit_a_checkpoint_that_has_none(exported, tmp_path):
    name = other_tokenizer(tmp_path, words=1000)
    with pytest.raises(RefusedError, match="has 1,000 tokens, and the model only 370"):
        verify(exported, engine_args={"tokenizer": name})


def test_a_model_that_takes_images_needs_its_processor(engines, tmp_path):
    model = tiny_model("qwen3_vl", torch.bfloat16)
    model.save_pretrained(tmp_path)
    tiny_processor(model).tokenizer.save_pretrained(tmp_path)
    with pytest.raises(RefusedError, match="cannot load the processor"):
        verify(tmp_path)
    job = Job(str(tmp_path), "bfloat16", 1, {}, {"language_model_only": True})
    assert engines.call(partial(check_front_end, job)).note is None


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("model: another-folder", "serves the model another-folder, and not"),
        ("tokenizer: ./no-such-tokenizer", "cannot load the tokenizer of ./no-such-tokenizer"),
        ("lora-modules: [sql=no-such-adapter]", "no-such-adapter/adapter_config.json"),
    ],
)
def test_what_a_config_file_names_is_checked(sound, tmp_path, line, cause):
    (tmp_path / "serve.yaml").write_text(f"enable-lora: true\n{line}\n")
    with pytest.raises(RefusedError, match=cause):
        verify(sound, config=tmp_path / "serve.yaml")


def test_the_adapters_of_a_config_file_are_compared(model, exported, tmp_path):
    adapter = save_adapter(model, tmp_path / "sql", {"target_modules": ["o_proj"], "r": 4})
    settings = {"model": str(exported), "enable-lora": True, "lora-modules": [f"sql={adapter}"]}
    (tmp_path / "serve.yaml").write_text(json.dumps(settings))
    report = verify(exported, config=tmp_path / "serve.yaml", **SHORT)
    assert report, str(report)
    assert "adapter" in next(x for x in str(report).splitlines() if x.startswith("Ops compared"))
    assert "were not used" not in str(report)


@pytest.mark.parametrize(
    "line", ["api-key: sk-secret: x", "api-kye: sk-secret", "port: [1, sk-secret]"]
)
def test_a_bad_line_of_a_config_file_is_not_printed(engines, tmp_path, line):
    (tmp_path / "serve.yaml").write_text(f"block-size: 32\n{line}\n")
    with pytest.raises(RefusedError, match=r"line 2 is not|no option api-kye|too many") as caught:
        resolve_flags(engines, None, None, {}, tmp_path / "serve.yaml")
    assert "sk-secret" not in str(caught.value) + engines.log


def _assert_dtype(dtype, llm):
    assert llm.llm_engine.model_config.dtype == dtype


def test_auto_is_the_same_dtype_in_the_engine_and_in_verify(engines, sound, source, tmp_path):
    """For the float checkpoint, that is vLLM's own choice."""
    (tmp_path / "serve.yaml").write_text("dtype: auto\n")
    for folder, dtype in (sound, "float32"), (source, "bfloat16"):
        run_steps(engines, folder, partial(_assert_dtype, getattr(torch, dtype)))
        report = verify(folder, config=tmp_path / "serve.yaml", **SHORT)
        assert report, str(report)
        assert f"TP 1, {dtype}" in str(report)


def _auto_dtype_like_a_t4(folder):
    from vllm import EngineArgs
    from vllm.platforms import current_platform

    with replaced_attributes(type(current_platform), supported_dtypes=[torch.float16]):
        return EngineArgs(model=folder).create_model_config().dtype


def test_auto_is_refused_on_a_device_without_the_dtype(engines, exported):
    with pytest.raises(RefusedError, match=r"which this device lacks.* --dtype float16"):
        engines.call(partial(_auto_dtype_like_a_t4, str(exported)))


def test_brevitas_own_export_is_not_served_as_a_float_model(engines, tmp_path):
    folder = brevitas_export(quantized_model("llama", torch.float32, [SCHEMES["w8a16"]]), tmp_path)
    with pytest.raises(RefusedError, match="is Brevitas' own vLLM export"):
        run_steps(engines, folder)


def test_a_bracket_in_the_path_is_named_and_a_link_gets_round_it(source, tmp_path):
    folder = shutil.copytree(source, tmp_path / "run[1]")
    with pytest.raises(RefusedError, match=r"it takes \[, \* and \? in a path for a pattern"):
        verify(folder)
    (tmp_path / "link").symlink_to(folder)
    assert verify(tmp_path / "link", **SHORT)


def _triton_precision(worker):
    import triton

    return triton.knobs.language.fp32_default


def _assert_ieee(llm):
    assert llm.collective_rpc(_triton_precision) == ["ieee"]


def test_a_float32_model_is_served_without_tf32_as_it_is_verified(engines, sound):
    """The job's own setting is taken away, so that this engine starts as `vllm serve` does."""
    arguments = {"worker_extension_cls": "tests.support.engine_features.WithTritonsDefault"}
    engines.run(Job(str(sound), "auto", 1, {}, arguments, script=_assert_ieee))


def test_expert_parallelism_allows_a_size_that_does_not_divide_the_experts(tmp_path):
    shape = {"intermediate_size": 56, "num_key_value_heads": 3}
    folder = exported_model(tmp_path / "out", "mixtral", [SCHEMES["w8a16"]], **shape)
    with pytest.raises(RefusedError, match=r"TP 3 does not fit .*: the 56 inputs"):
        verify(folder.folder, tp=3)
    report = verify(folder.folder, tp=3, engine_args={"enable_expert_parallel": True}, **SHORT)
    assert report, str(report)
