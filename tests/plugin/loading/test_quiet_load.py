"""A sound checkpoint loads without a warning about its tensors."""

import pytest

from tests.support.scripts import reload, run_steps

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def test_a_load_and_a_reload_do_not_warn_of_dtypes(engines, exported):
    run_steps(engines, exported, reload())
    assert "Loading weights took" in engines.log
    assert "Attempted to load" not in engines.log
