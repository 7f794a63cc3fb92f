import json
import re

from brevitas_vllm.models.architectures import ARCHITECTURES as KNOWN
from brevitas_vllm_fixtures.model_types import MODEL_TYPES
from brevitas_vllm_fixtures.pages import pages
from tests.support import ROOT


def test_the_generated_pages_are_those_of_the_tables():
    for file, text in pages().items():
        assert (ROOT / "docs" / file).read_text(encoding="utf-8") == text


def test_the_suite_or_the_sweep_runs_every_type_that_the_plugin_treats_specially():
    swept = json.loads((ROOT / "sweep/results.json").read_bytes())["types"]
    run = [KNOWN.get(row.model_type or name) for name, row in MODEL_TYPES.items()]
    run += [KNOWN.get(name) for name, result in swept.items() if result["runs"]]
    assert [name for name, row in KNOWN.items() if row not in run] == []


def test_every_link_leads_somewhere():
    root = ROOT
    for page in (root / "README.md", *root.glob("docs/*.md")):
        for file, anchor in re.findall(
            r"\]\(([^):#]*)#?([^):]*)\)", page.read_text(encoding="utf-8")
        ):
            target = page.parent / file if file else page
            assert target.exists(), (page, file)
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
                # GitHub leaves a title's punctuation out of its anchor.
                plain = (re.sub(r"[^\w -]", "", title.lower()) for title in titles)
                assert anchor in [title.replace(" ", "-") for title in plain], (page, anchor)
