"""`evaluate`, against whole distributions from transformers and the live Brevitas model."""

import contextlib
import io
import json
import math
import re
import shlex
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM

from brevitas_vllm import export, prepare
from brevitas_vllm.checkpoint.provenance import PROVENANCE, Losses, read_provenance, stored_name
from brevitas_vllm.checkpoint.reader import Checkpoint
from brevitas_vllm.cli import main
from brevitas_vllm.engines import pool
from brevitas_vllm.engines.arguments import engine_arguments
from brevitas_vllm.errors import EngineError, RefusedError
from brevitas_vllm.evaluation import page, statistics, table
from brevitas_vllm.evaluation.ranking import estimate_kl, why_not_ranked
from brevitas_vllm.evaluation.schema import EvaluationReport
from brevitas_vllm.evaluation.scoring import SAMPLED, TOP, Scores
from brevitas_vllm.lockstep.references.reference import rebuilt_reference
from brevitas_vllm.quantization.linears import linear_names
from brevitas_vllm.utils.patching import replaced_attributes, temporary_environment
from brevitas_vllm_fixtures.building import apply_format, apply_plan
from brevitas_vllm_fixtures.models import tiny_model
from brevitas_vllm_fixtures.schemes import SCHEMES
from tests.support import FROZEN
from tests.support.solving import solved

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
# The tokenizer would find its last token, w2, at the start of some others. Each row is a window,
# and takes all of the model's positions.
TOKENS = torch.randint(30, 200, (4, 256), generator=torch.Generator().manual_seed(0))
PRESETS = "w4a16", "w8a8"


def words(tokens):
    return " ".join(f"w{token}" for token in tokens.flatten().tolist())


@pytest.fixture(scope="module")
def work(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("work")
    shutil.copytree(source, folder / "float")
    (folder / "text.txt").write_text(words(TOKENS))
    for preset in PRESETS:
        options = [f"--scheme={preset}", f"--perplexity={folder}/text.txt", f"-o{folder / preset}"]
        assert main(["quantize", str(folder / "float"), *options]) == 0
    # What was recorded must hold after a move.
    return folder.rename(folder.with_name("moved"))


@pytest.fixture(scope="module")
def evaluate(engines, work):
    def evaluate(*arguments):
        shared = replaced_attributes(pool, Engines=lambda *_, **__: contextlib.nullcontext(engines))
        with contextlib.chdir(work), shared, contextlib.redirect_stdout(io.StringIO()) as printed:
            status = main(["evaluate", *map(str, arguments), "--report=report"])
        file = work / "report/evaluation.json"
        report = EvaluationReport.model_validate_json(file.read_bytes()) if status < 2 else None
        return SimpleNamespace(status=status, printed=printed.getvalue(), report=report)

    return evaluate


@pytest.fixture(scope="module")
def outcome(evaluate):
    return evaluate(*PRESETS, "--layers=3")


@torch.no_grad()
def logprobs_of(model, tokens=TOKENS):
    return model.eval()(tokens).logits[:, :-1].flatten(0, 1).double().log_softmax(1)


def whole_kl(p, q):
    return float((p.exp() * (p - q)).sum(1).mean())


def test_the_figures_are_those_of_whole_distributions(outcome, source, tmp_path):
    p = logprobs_of(model := AutoModelForCausalLM.from_pretrained(source))
    q = logprobs_of(solved(model, tmp_path, "w4a16", None))
    before, after = (math.exp(-x.gather(1, TOKENS[:, 1:].reshape(-1, 1)).mean()) for x in (p, q))
    original, served = outcome.report.original, outcome.report.checkpoints[0]
    assert outcome.report.tokens == len(p)
    assert original.perplexity.value == pytest.approx(before, rel=1e-5)
    assert served.perplexity.value == pytest.approx(after, rel=1e-5)
    assert served.quality.perplexity_ratio.value == pytest.approx(after / before, rel=1e-5)
    assert served.quality.kl.value == pytest.approx(whole_kl(p, q), rel=0.02)
    same = (p.argmax(1) == q.argmax(1)).double().mean()
    assert 0 < served.quality.same_top_token.value == pytest.approx(float(same), abs=1 / len(p))
    assert served.bytes < original.bytes / 2


def test_the_served_perplexity_agrees_with_the_recorded_one(outcome):
    assert outcome.status == 0
    assert "agrees with Brevitas' for every model that has a record (3 of 3)" in outcome.printed
    assert re.search(
        r"\nw8a8 .* agrees +[\d,]+ \(\d+\.\dx\) +[\d,.]+ \(\d+\.\dx\)", outcome.printed
    )


@pytest.mark.full
def test_another_method_s_checkpoint_is_in_the_same_table(evaluate, work):
    assert main(["convert", str(work / "w4a16"), "--to=compressed-tensors", f"-o{work}/ct"]) == 0
    found = evaluate("w4a16", "ct", "--original=float", "--text=text.txt", "--layers=1")
    ours, converted = found.report.checkpoints
    assert found.status == 0
    assert converted.perplexity.value == pytest.approx(ours.perplexity.value, rel=1e-5)
    assert converted.quality.kl.value == pytest.approx(ours.quality.kl.value, rel=1e-3)
    assert "The layers of ct are not ranked" in found.printed


def test_other_weights_than_brevitas_evaluated_fail(evaluate, work, tmp_path):
    """The fault is a head that is 5% too large."""
    model = AutoModelForCausalLM.from_pretrained(work / "float")
    model.lm_head.weight.data *= 1.05
    export(solved(model, tmp_path, "w4a16", None), tmp_path / "changed")
    shutil.copy(work / "w4a16" / PROVENANCE, tmp_path / "changed" / PROVENANCE)
    found = evaluate(tmp_path / "changed", "--original=float", "--text=text.txt", "--layers=1")
    assert found.status == 1
    assert [model.name for model in found.report.disagreeing] == [str(tmp_path / "changed")]
    assert re.search(r"(?s)not ranked: its lm_head.weight .*FAILED: .*changed by \+", found.printed)


@pytest.mark.parametrize("faulty", [0, 1, 8, 16, 32])
def test_a_fault_in_some_batches_does_not_widen_its_own_tolerance(faulty):
    rounding = np.random.default_rng(0).normal(0, 0.02, 32)
    served = 2.3 + rounding + 1.0 * (np.arange(32) < faulty)
    both = (Losses(perplexity=10, batches=list(x)) for x in ([2.3] * 32, served))
    assert statistics.agreement(*both).agrees == (faulty == 0)


@pytest.mark.full
def test_a_checkpoint_that_is_not_served_costs_no_other_its_figures(evaluate, engines, monkeypatch):
    """One engine's crash is simulated, and the user's max_model_len has no room for a window."""
    run = engines.run

    def crashing(job):
        if job.folder.endswith("w8a8"):
            raise EngineError("It crashed.")
        return run(job)

    monkeypatch.setattr(engines, "run", crashing)
    found = evaluate("w8a8", "w4a16", "--engine-arg=max_model_len=100")
    assert (found.status, found.report.not_served) == (1, {"w8a8": "It crashed."})
    assert found.report.checkpoints[0].recorded.agrees
    assert re.search(
        "(?s)raised, since a window needs 257.*FAILED: w8a8 was not served", found.printed
    )


def test_a_linked_text_is_recorded_with_its_suffix(tmp_path):
    (tmp_path / "blob").write_text("text")
    (tmp_path / "data.csv").symlink_to("blob")
    assert stored_name(str(tmp_path / "data.csv"), tmp_path / "out") == "../data.csv"


@pytest.mark.full(but=["mllama"])
@pytest.mark.parametrize("name", ["mllama", "qwen"])
def test_a_type_whose_float_model_cannot_run_is_named(name, tmp_path, capsys):
    export(apply_format(prepare(tiny_model(name, torch.float32)), "w8a16"), tmp_path)
    assert main(["evaluate", str(tmp_path)]) == 2
    assert f"has no model for a float {name}" in capsys.readouterr().err


@pytest.mark.full
def test_quantize_takes_the_printed_list_and_the_divergence_falls(outcome, evaluate, work):
    option = shlex.split(re.search("--keep-float .*", outcome.printed)[0])
    with contextlib.chdir(work):
        assert main(["quantize", "float", "--scheme=w4a16", *option, "-o", "kept"]) == 0
    first, found = outcome.report.checkpoints[0], evaluate("kept", "--text=text.txt", "--layers=0")
    kept, second = first.layers[:3], found.report.checkpoints[0]
    left = Checkpoint(work / "w4a16").layers.keys() - Checkpoint(work / "kept").layers.keys()
    assert left == {layer.name for layer in kept}
    saved = first.quality.kl.value - second.quality.kl.value
    assert saved == pytest.approx(sum(layer.kl for layer in kept), rel=0.3)
    assert second.bytes - first.bytes == pytest.approx(sum(x.extra_bytes for x in kept), rel=0.02)
    assert "is not recorded in kept" in found.printed


@pytest.mark.full(but=["mixtral"])
@pytest.mark.parametrize(
    ("name", "worst", "listed"),
    [
        ("mixtral", ".1.mlp.experts.", "model.layers.1.mlp.experts.*"),
        ("gpt2", "h.1.mlp.c_fc", "transformer.h.1.mlp.c_fc"),
        ("qwen3_5", ".1.mlp.up_proj", ".layers.1.mlp.up_proj"),
        ("phi3", ".1.self_attn.qkv_proj", "model.layers.1.self_attn.qkv_proj"),
    ],
    ids=["mixtral", "gpt2", "qwen3_5", "phi3"],
)
def test_the_one_coarse_layer_is_ranked_first(tmp_path, name, worst, listed):
    original, model, alone = (prepare(tiny_model(name, torch.float32)) for _ in range(3))
    plan = {x: SCHEMES["w4a16" if worst in x else "w8a16"] for x in linear_names(model)}
    export(apply_plan(model, plan), tmp_path)
    reference = rebuilt_reference(Checkpoint(tmp_path))
    assert why_not_ranked(original, reference) is None
    kl = estimate_kl(original, {"": reference}, TOKENS.tolist())[""]
    assert max(kl, key=kl.get).endswith(listed)
    apply_plan(alone, {x: row for x, row in plan.items() if worst in x})
    measured = whole_kl(logprobs_of(original), logprobs_of(alone))
    assert max(kl.values()) == pytest.approx(measured, rel=0.35)


def test_the_divergence_counts_the_tail_of_a_large_vocabulary():
    """Half of the probability lies outside the likeliest tokens."""
    generator, size = torch.Generator().manual_seed(0), 20_000
    logits = 2.5 * torch.randn(1000, size, generator=generator)
    noise = 0.2 * torch.randn(logits.shape, generator=generator)
    p, q = logits.log_softmax(1), (logits + noise).log_softmax(1)
    sampled = torch.randint(size, (len(p), SAMPLED), generator=generator)
    ids = torch.cat([p.topk(TOP).indices, sampled], 1)
    scores = (Scores(None, None, ids.numpy(), x.gather(1, ids).numpy(), size) for x in (p, q))
    found = statistics.mean_of(statistics.kl_divergence(*scores))
    assert found.low < whole_kl(p.double(), q.double()) < found.high < 1.2 * found.low


def test_an_interval_covers_the_mean_although_neighbours_are_correlated():
    noise = np.random.default_rng(0).normal(size=(400, 4096 + 15))
    series = torch.from_numpy(noise).unfold(1, 16, 1).mean(2) + 3
    covered = [found.low < 3 < found.high for found in map(statistics.mean_of, series)]
    assert 0.91 < np.mean(covered) < 0.98


def test_the_page_has_every_model_and_keeps_names_as_text(outcome, tmp_path):
    first, second = outcome.report.checkpoints
    named = [first.model_copy(update={"name": "<b>\x1b[2J"}), second]
    report = outcome.report.model_copy(update={"checkpoints": named})
    page.write_evaluation(report, tmp_path, 3)
    text = (tmp_path / "evaluation.html").read_text()
    assert "<b>" not in text
    assert "\x1b" not in "".join(table.table_lines(report))
    coarse, fine = re.findall(r'<circle cx="(.*?)" cy="(.*?)"', text)
    assert all(float(a) < float(b) for a, b in zip(coarse, fine, strict=True))


def _write_task(folder, model):
    """The model prefers the right answer in three of the four questions."""
    prompts = TOKENS[:, :9]
    with torch.no_grad():
        order = model(prompts).logits[:, -1, 30:200].argsort(1) + 30
    records = [
        {"prompt": words(prompt), "choices": [f"w{own[0]}", f"w{own[-1]}"], "label": int(i > 0)}
        for i, (prompt, own) in enumerate(zip(prompts, order, strict=True))
    ]
    (folder / "questions.jsonl").write_text("\n".join(map(json.dumps, records)))
    task = {
        "task": "mine",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "questions.jsonl")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "prompt",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    }
    (folder / "mine.yaml").write_text(yaml.safe_dump(task))
    return folder / "mine.yaml"


@pytest.mark.full
def test_a_task_from_a_local_file_runs_on_both_models(evaluate, source, tmp_path):
    task = _write_task(tmp_path, AutoModelForCausalLM.from_pretrained(source))
    found = evaluate("w8a8", f"--tasks={task}", "--layers=0")
    assert [model.tasks["mine acc"].value for model in found.report.models] == [0.75, 0.75]
    assert re.search(r"mine acc\n.* 0\.750 ±", found.printed)


@pytest.mark.full
def test_on_a_simulated_gpu_vllm_sizes_the_cache_for_tasks(evaluate, engines, monkeypatch):
    from vllm.platforms import current_platform

    sizes = []

    def only_sizing(job):
        as_a_gpu = replaced_attributes(current_platform, device_type="cuda")
        with as_a_gpu, temporary_environment(job.environment):
            arguments = engine_arguments(job)
        sizes.append(("kv_cache_memory_bytes" in arguments, arguments["gpu_memory_utilization"]))
        raise RefusedError("No engine is started.")

    monkeypatch.setattr(engines, "run", only_sizing)
    evaluate("w8a8", "--tasks=any")
    assert sizes == [(False, 0.8)]


@pytest.mark.full
def test_a_task_that_does_not_exist_is_refused(evaluate, capsys):
    assert evaluate("w8a8", "--tasks=no_such_task").status == 2
    assert "cannot load --tasks no_such_task" in capsys.readouterr().err


@pytest.mark.full
def test_tensor_parallelism_and_a_table_give_the_same_figures(outcome, evaluate, tmp_path):
    (tmp_path / "text.csv").write_text(f"id,text\r\n1,{words(TOKENS)}\r\n", "utf-8-sig")
    found = evaluate("w4a16", f"--text={tmp_path}/text.csv", "--tp=2", "--layers=0")
    first, second = outcome.report.checkpoints[0], found.report.checkpoints[0]
    assert second.recorded.agrees
    assert second.quality.kl.value == pytest.approx(first.quality.kl.value, rel=1e-3)


def test_bad_input_is_refused_before_an_engine_starts(evaluate, work, exported, tmp_path, capsys):
    (tmp_path / "short.txt").write_text("w5 w6 w7")
    alone = shutil.copytree(work / "w8a8", tmp_path / "alone")
    damaged = shutil.copytree(work / "w8a8", tmp_path / "damaged")
    (damaged / PROVENANCE).write_text('{"format_version": 1}')
    cases = {
        ("float",): "float is a float model",
        ("w8a8", "--original=w4a16"): "--original w4a16 is quantized",
        (exported,): "do not record their float model. Name it with --original",
        (exported, "--original=float"): "do not record their text. Name it with --text",
        (exported, "w8a8"): "has num_hidden_layers 4, but the original has 2",
        ("w8a8", "--engine-arg=revision=main"): "One revision cannot stand for several models",
        (alone,): "recorded float model is no longer at",
        (alone, "w8a8"): "record more than one float model",
        (damaged,): "provenance.json: original: Field required",
        ("w8a8", f"--text={tmp_path}/short.txt"): "has 3 tokens; perplexity needs 128",
    }
    for arguments, cause in cases.items():
        assert evaluate(*arguments).status == 2
        assert cause in capsys.readouterr().err


def test_a_layer_that_does_not_exist_is_not_kept_silently(source, tmp_path, capsys):
    options = "--scheme=w8a8", "--keep-float=*.q_proj,layers.1.mlp.down_proj", f"-o{tmp_path}"
    assert main(["quantize", str(source), *options]) == 2
    assert "such as model.layers.1.mlp.down_proj," in capsys.readouterr().err


def test_the_files_of_format_1_still_open():
    text = (FROZEN / "1-evaluation/evaluation.json").read_bytes()
    report = EvaluationReport.model_validate_json(text)
    assert report.model_dump(exclude_unset=True) == json.loads(text)
    assert "agrees with Brevitas'" in table.verdict(report)
    assert read_provenance(FROZEN / "1-evaluation").perplexity.quantized.perplexity > 1
