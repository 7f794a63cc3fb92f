"""Rules for the source as a whole, which import-linter and ruff cannot express."""

import ast
import re
import subprocess
import sys
from collections import Counter

from brevitas_vllm.engines import LOCAL_ONLY
from brevitas_vllm.refusals import REFUSALS
from tests.support import ROOT

PACKAGE = ROOT / "brevitas_vllm"
SOURCES = {file: file.read_text(encoding="utf-8") for file in PACKAGE.rglob("*.py")}


def test_no_two_classes_have_one_name():
    nodes = (node for source in SOURCES.values() for node in ast.parse(source).body)
    names = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_each_refusal_that_the_code_names_is_in_the_table_and_each_row_is_used():
    pattern = r'(?:REFUSALS\[|LayerRefusedError\()"([^"]+)"'
    named = {key for source in SOURCES.values() for key in re.findall(pattern, source)}
    assert named <= REFUSALS.keys()
    assert [key for key, row in REFUSALS.items() if not row.applies and key not in named] == []


LOADS_THE_PLUGIN = """
import sys
from vllm.model_executor import model_loader
from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS
from vllm.plugins import load_general_plugins


def functions():
    modules = [m for name, m in sys.modules.items() if name.startswith("vllm.")]
    classes = [v for m in modules for v in vars(m).values() if type(v) in (type, type(Loader))]
    owners = [*modules, *classes]
    return {(id(o), k): v for o in owners for k, v in vars(o).items() if callable(v)}


Loader = model_loader.DefaultModelLoader
before = functions()
load_general_plugins()
after = functions()
assert "brevitas" in QUANTIZATION_METHODS
changed = {name for (owner, name), value in before.items() if after.get((owner, name)) is not value}
assert changed == {"_get_and_verify_dtype", "_verify_quantization"}, changed
"""


def test_loading_the_plugin_patches_only_what_runs_before_any_quantization_method(monkeypatch):
    for name, value in {**LOCAL_ONLY, "BREVITAS_VLLM_PLATFORM": "reference"}.items():
        monkeypatch.setenv(name, value)
    subprocess.run([sys.executable, "-c", LOADS_THE_PLUGIN], check=True)
