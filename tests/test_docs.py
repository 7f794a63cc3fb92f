from pathlib import Path

from brevitas_vllm_fixtures.support_page import page


def test_the_support_page_is_that_of_the_tables():
    assert (Path(__file__).parents[1] / "docs/support.md").read_text(encoding="utf-8") == page()
