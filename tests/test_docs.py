from pathlib import Path

from brevitas_vllm.architectures import ARCHITECTURES as KNOWN
from brevitas_vllm_fixtures.architectures import ARCHITECTURES
from brevitas_vllm_fixtures.pages import pages


def test_the_generated_pages_are_those_of_the_tables():
    for file, text in pages().items():
        assert (Path(__file__).parents[1] / "docs" / file).read_text(encoding="utf-8") == text


def test_the_suite_runs_every_type_that_the_plugin_treats_specially():
    run = [KNOWN.get(row.model_type or name) for name, row in ARCHITECTURES.items()]
    assert [name for name, row in KNOWN.items() if row not in run] == []
