"""All of a model travels: its tokenizer, its processor, its pooling and its licence."""

import base64
import json
import os
import shutil
import warnings
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, MistralCommonBackend

from brevitas_vllm import RefusedError, export
from brevitas_vllm.checkpoint.companions import companions
from brevitas_vllm.checkpoint.provenance import Provenance
from brevitas_vllm.checkpoint.reader import Checkpoint
from brevitas_vllm.cli import main
from brevitas_vllm.models.names import in_tower
from brevitas_vllm_fixtures.brevitas_export import brevitas_export
from brevitas_vllm_fixtures.building import apply_format
from brevitas_vllm_fixtures.models import tiny_model, tiny_processor
from tests.support.scripts import PROMPT, run_steps

ST = "sentence_transformers.models"
POOLING = {
    "modules.json": [
        {"path": "", "type": f"{ST}.Transformer"},
        {"path": "1_Pooling", "type": f"{ST}.Pooling"},
        {"path": "2_Dense", "type": f"{ST}.Dense"},
        {"path": "3_Normalize", "type": f"{ST}.Normalize"},
    ],
    "1_Pooling/config.json": {"pooling_mode_mean_tokens": True, "pooling_mode_lasttoken": False},
    "2_Dense/config.json": {"in_features": 192, "out_features": 48, "bias": False},
    "config_sentence_transformers.json": {"prompts": {"query": "w7 "}},
}
DENSE = "2_Dense/model.safetensors"
OTHERS = "LICENSE", "README.md", "additional_chat_templates/tools.jinja", "tokenizer.model.v3"
LEFT_BEHIND = [
    *(".git/config", ".env", "1_Pooling/._config.json", "modeling_own.py"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json", "tf_model.h5", "Model-F16.GGUF"),
    *("consolidated.00.pth", "optimizer.pt", "onnx/model.onnx", "original/tokenizer.model"),
    *("params.json", "hf_quant_config.json", "quantize_config.json", "checkpoint-5/config.json"),
    *("hf_token.txt", "serve.yaml", "train.sh", "train.jsonl", "nohup.out"),
]
CHAT = [
    {"role": "system", "content": "Be there."},
    {"role": "user", "content": "Is the\n12th 'Über'?"},
]


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps(content))


def contents(folder):
    files = filter(lambda file: file.is_file(), folder.rglob("*"))
    return {str(file.relative_to(folder)): file.read_bytes() for file in files}


def quantize(source, folder, *options):
    return main(["quantize", str(source), "-o", str(folder), *(options or ["--scheme=w8a16"])])


@pytest.fixture(scope="module")
def embedder(source, tmp_path_factory):
    """A Qwen3 with mean pooling and a projection, among files that must stay behind."""
    folder = shutil.copytree(source, tmp_path_factory.mktemp("embedder") / "float")
    tiny_model("qwen3", torch.bfloat16).save_pretrained(folder)
    write(folder, POOLING | {name: name for name in OTHERS} | {name: {} for name in LEFT_BEHIND})
    weight = torch.randn(48, 192, generator=torch.Generator().manual_seed(0))
    save_file({"linear.weight": weight}, folder / DENSE)
    return folder


def assert_travelled(source, folder):
    before, after = contents(source), contents(folder)
    tokenizer = "tokenizer.json", "tokenizer_config.json"
    copied = {*POOLING, DENSE, *OTHERS, *tokenizer, "generation_config.json"}
    ours = {name for name in after if name.startswith(("brevitas/", "."))} - set(LEFT_BEHIND)
    assert after.keys() - ours == copied | {"config.json", "model.safetensors"}
    assert [name for name in copied - {"README.md"} if after[name] != before[name]] == []
    # `quantize` puts its own card before the source's.
    assert after["README.md"].rstrip().endswith(before["README.md"])


def test_quantize_and_convert_copy_the_other_files_as_they_are(embedder, tmp_path):
    assert quantize(embedder, tmp_path / "ours") == 0
    assert_travelled(embedder, tmp_path / "ours")
    to = "--to=compressed-tensors"
    assert main(["convert", str(tmp_path / "ours"), to, "-o", str(tmp_path / "theirs")]) == 0
    assert_travelled(embedder, tmp_path / "theirs")


def test_they_are_copied_from_brevitas_own_export(embedder, tmp_path):
    folder = shutil.copytree(embedder, tmp_path / "export")
    model = apply_format(AutoModelForCausalLM.from_pretrained(embedder), "w8a16")
    brevitas_export(model, folder)
    assert main(["convert", str(folder), "-o", str(tmp_path / "out")]) == 0
    assert_travelled(folder, tmp_path / "out")


def test_they_are_fetched_at_the_revision_and_no_others_are(hub, embedder, tmp_path):
    hub.folders["embedder"] = embedder
    assert quantize("acme/embedder", tmp_path / "out", "--scheme=w8a16", "--revision=v2") == 0
    assert_travelled(embedder, tmp_path / "out")
    assert not [*(tmp_path / "cache").rglob("*.onnx"), *(tmp_path / "cache").rglob("*.bin")]


def test_mistrals_weights_an_adapters_config_and_a_huge_file_stay_behind(tmp_path):
    write(tmp_path, dict.fromkeys(("consolidated.safetensors", "adapter_config.json", "NOTICE")))
    with (tmp_path / "weights.unheard-of").open("wb") as file:
        file.truncate(1 << 28)
    assert list(companions(tmp_path)) == ["NOTICE"]


def test_code_travels_with_a_tokenizer_that_names_it(tmp_path):
    write(tmp_path, {"own.py": "", "tokenizer_config.json": {"auto_map": ["own.Own", None]}})
    assert "own.py" in companions(tmp_path)


def test_a_link_is_followed_only_to_where_the_weights_are(source, tmp_path):
    linked = shutil.copytree(source, tmp_path / "linked", copy_function=os.symlink)
    assert "tokenizer.json" in companions(linked)
    (linked / "LICENSE").symlink_to(__file__)
    with pytest.warns(UserWarning, match="LICENSE leads outside"):
        assert "LICENSE" not in companions(linked)
    (linked / "LICENSE").rename(linked / "vocab.txt")
    with pytest.raises(RefusedError, match=r"vocab\.txt leads outside"):
        companions(linked)


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"modules.json": POOLING["modules.json"]}, "has no 1_Pooling/config.json"),
        ({"modules.json": [{"path": "../up", "type": "Pooling"}]}, "names ../up"),
        ({"modules.json": ["Pooling"]}, "is no list of modules"),
    ],
)
def test_pooling_that_cannot_be_read_is_refused(source, tmp_path, capsys, files, cause):
    write(shutil.copytree(source, tmp_path / "float"), files)
    assert quantize(tmp_path / "float", tmp_path / "out") == 2
    assert cause in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_a_rotation_of_what_is_pooled_is_refused(embedder, tmp_path, capsys):
    (tmp_path / "recipe.yml").write_text("rotation: fused_no_fx")
    assert quantize(embedder, tmp_path / "out", f"--config={tmp_path / 'recipe.yml'}") == 2
    assert "changes the last hidden states" in capsys.readouterr().err


def test_export_keeps_the_pooling_of_the_model_that_was_loaded(embedder, tmp_path):
    model = apply_format(AutoModelForCausalLM.from_pretrained(embedder), "w8a16")
    export(model, tmp_path / "out")
    before, after = contents(embedder), contents(tmp_path / "out")
    assert [name for name in (*POOLING, DENSE) if after.get(name) != before[name]] == []
    model.name_or_path = str(tmp_path / "gone")
    with pytest.warns(UserWarning, match=r"gone, which cannot be read now.* modules\.json"):
        export(model, tmp_path / "other")


def _save_embedding(file, llm):
    torch.save(torch.tensor(llm.embed(PROMPT, use_tqdm=False)[0].outputs.embedding), file)


@pytest.mark.full
def test_an_engine_gives_the_embedding_of_the_source(engines, embedder, tmp_path):
    assert quantize(embedder, tmp_path / "out") == 0
    save = partial(_save_embedding, tmp_path / "embedding")
    run_steps(engines, tmp_path / "out", save, skip_tokenizer_init=False)
    model = AutoModelForCausalLM.from_pretrained(embedder, dtype=torch.float32)
    with torch.no_grad():
        states = model.model(torch.tensor([PROMPT["prompt_token_ids"]])).last_hidden_state[0]
    pooled = torch.stack([states.mean(0), states[-1]])
    expected = torch.nn.functional.normalize(
        pooled @ load_file(embedder / DENSE)["linear.weight"].T
    )
    from_mean, from_last = (expected - torch.load(tmp_path / "embedding")).norm(dim=1)
    # These are vectors of length 1, and int8 and bf16 each round a value by up to 0.4%.
    assert from_mean < 0.05 < 0.5 < from_last


@pytest.fixture
def mistral(tmp_path):
    """Its only tokenizer file is tekken.json."""
    tiny_model("mistral", torch.bfloat16).save_pretrained(tmp_path / "float")
    pieces = [bytes([byte]) for byte in range(256)] + [b"th", b"the", b" the", b"re", b"12"]
    vocab = [
        {"rank": rank, "token_bytes": base64.b64encode(piece).decode(), "token_str": None}
        for rank, piece in enumerate(pieces)
    ]
    config = {"pattern": r" ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+", "version": "v3"}
    config |= {"num_vocab_tokens": len(vocab), "default_vocab_size": 370}
    config["default_num_special_tokens"] = 370 - len(vocab)
    write(tmp_path / "float", {"tekken.json": {"config": config, "vocab": vocab}})
    return tmp_path / "float"


def _has_these_ids(text, chat, llm):
    greedy = llm.get_default_sampling_params()
    greedy.max_tokens = 1
    assert llm.generate(CHAT[1]["content"], greedy, use_tqdm=False)[0].prompt_token_ids == text
    assert llm.chat(CHAT, greedy, use_tqdm=False)[0].prompt_token_ids == chat


def mistrals_ids(folder):
    own = MistralCommonBackend.from_pretrained(folder)
    return own.encode(CHAT[1]["content"]), own.apply_chat_template(CHAT)["input_ids"]


def test_an_engine_tokenizes_as_mistrals_own_library_does(engines, mistral, tmp_path):
    (tmp_path / "text").write_text("Is the sea there? " * 40)
    options = "--scheme=fp8", f"--perplexity={tmp_path / 'text'}"
    assert quantize(mistral, tmp_path / "out", *options) == 0
    assert contents(tmp_path / "out")["tekken.json"] == contents(mistral)["tekken.json"]
    check = partial(_has_these_ids, *mistrals_ids(mistral))
    run_steps(engines, tmp_path / "out", check, skip_tokenizer_init=False)


@pytest.mark.parametrize("has_params", [True, False])
def test_of_two_tokenizers_the_one_that_vllm_used_is_served(mistral, source, tmp_path, has_params):
    other = AutoTokenizer.from_pretrained(source)
    other.save_pretrained(mistral)
    write(mistral, {"params.json": {}} if has_params else {})
    assert quantize(mistral, tmp_path / "out") == 0
    served, text = AutoTokenizer.from_pretrained(tmp_path / "out", mistral_format=False), CHAT[1]
    expected = mistrals_ids(mistral)[0] if has_params else other.encode(text["content"])
    assert served.encode(text["content"]) == expected


def test_convert_gives_tekken_its_chat_format(mistral, tmp_path):
    model = apply_format(AutoModelForCausalLM.from_pretrained(mistral), "w8a16")
    brevitas_export(model, tmp_path / "export", MistralCommonBackend.from_pretrained(mistral))
    assert main(["convert", str(tmp_path / "export"), "-o", str(tmp_path / "out")]) == 0
    served = AutoTokenizer.from_pretrained(tmp_path / "out", mistral_format=False)
    assert served.apply_chat_template(CHAT)["input_ids"] == mistrals_ids(mistral)[1]


def test_a_tokenizer_that_is_another_once_saved_is_refused(model, source, tmp_path):
    class Prefixing(type(AutoTokenizer.from_pretrained(source))):
        def encode(self, text, **options):
            return super().encode(f"w5 {text}", **options)

    with pytest.raises(RefusedError, match="has other token ids for a text"):
        export(model, tmp_path / "out", Prefixing.from_pretrained(source))
    assert list(tmp_path.iterdir()) == []


def test_provenance_is_written_before_the_folder_appears(source, tmp_path, monkeypatch):
    existed, write = [], Provenance.write

    def watched(self, folder):
        existed.append((tmp_path / "out").exists())
        write(self, folder)

    monkeypatch.setattr(Provenance, "write", watched)
    assert quantize(source, tmp_path / "out") == 0
    assert existed == [False]


def test_a_model_that_takes_images_is_refused_without_its_processor(tmp_path, capsys):
    model = tiny_model("qwen3_vl", torch.float32, 1)
    tokenizer = tiny_processor(model).tokenizer
    for each in (model, tokenizer):
        each.save_pretrained(tmp_path / "float")
    assert quantize(tmp_path / "float", tmp_path / "out") == 2
    assert "tokenizer but no processor" in capsys.readouterr().err
    with pytest.raises(RefusedError, match="tokenizer but no processor"):
        export(apply_format(model, "w8a16"), tmp_path / "out", tokenizer)
    assert not (tmp_path / "out").exists()


def test_smolvlm_is_quantized_with_its_connector_in_float_and_no_warning(tmp_path):
    model = tiny_model("idefics3", torch.bfloat16, 1)
    for each in (model, tiny_processor(model)):
        each.save_pretrained(tmp_path / "float")
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert quantize(tmp_path / "float", tmp_path / "out", "--scheme=w8a8") == 0
    assert {name.split(".")[1] for name in Checkpoint(tmp_path / "out").layers} == {"text_model"}


@pytest.mark.parametrize(
    "name",
    ["model.multi_modal_projector", "model.merger.mlp.0", "model.vision_embed_tokens", "qformer.q"],
)
def test_what_projects_an_image_belongs_to_the_tower(name):
    assert in_tower(name)


def test_layers_that_the_user_keeps_in_float_are_not_blamed_on_prepare(source, tmp_path):
    with pytest.warns(UserWarning, match=r"are in float, such as [\w.]+_proj\.weight\.$"):
        assert quantize(source, tmp_path, "--scheme=w8a16", "--keep-float=*.mlp.*") == 0


@pytest.mark.parametrize(("mtp_blocks", "status"), [(1, 0), (0, 2)])
def test_a_further_block_is_dropped_only_if_it_is_for_mtp(tmp_path, capsys, mtp_blocks, status):
    tiny_model("glm4_moe", torch.bfloat16, 3).save_pretrained(folder := tmp_path / "float")
    tensors = load_file(folder / "model.safetensors")
    tensors["model.layers.2.eh_proj.weight"] = torch.ones(192, 384, dtype=torch.bfloat16)
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_bytes())
    config.pop("num_mtp_layers", None)
    config |= {"num_hidden_layers": 2, "num_nextn_predict_layers": mtp_blocks}
    write(folder, {"config.json": config})
    assert quantize(folder, tmp_path / "out") == status
    if status:
        assert "has no place in the model" in capsys.readouterr().err
    else:
        assert not [name for name in Checkpoint(tmp_path / "out").headers if "layers.2" in name]
