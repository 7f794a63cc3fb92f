"""Solved layers outlast an interrupted run, and only a run with the same settings gets them."""

from contextlib import suppress

import pytest

from brevitas_vllm import RefusedError
from brevitas_vllm.quantization.work_folder import work_folder


def interrupted(output, settings, *files):
    with suppress(KeyboardInterrupt), work_folder(output, settings) as work:
        for name in files:
            (work / name).touch()
        raise KeyboardInterrupt
    return work


def test_an_interrupted_run_resumes_and_success_leaves_nothing(tmp_path, capsys):
    interrupted(tmp_path / "out", {"bits": 4}, "layer")
    assert "Run the same command to resume" in capsys.readouterr().err
    with work_folder(tmp_path / "out", {"bits": 4}) as work:
        assert [file.name for file in work.iterdir()] == ["layer"]
        assert "Resuming from" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []


def test_an_empty_folder_does_not_stay(tmp_path, capsys):
    interrupted(tmp_path / "out", {})
    assert (list(tmp_path.iterdir()), capsys.readouterr().err) == ([], "")


def test_other_settings_start_afresh_and_remove_only_this_output_s_abandoned_work(tmp_path):
    abandoned = interrupted(tmp_path / "out", {"bits": 4}, "layer")
    of_another = interrupted(tmp_path / "other", {"bits": 4}, "layer")
    with work_folder(tmp_path / "out", {"bits": 3}) as running:
        with work_folder(tmp_path / "out", {"bits": 5}) as work:
            assert list(work.iterdir()) == []
            assert abandoned.exists()
        assert [path.exists() for path in (abandoned, of_another, running)] == [False, True, True]


def test_two_runs_do_not_share_it(tmp_path):
    with work_folder(tmp_path / "out", {}) as work:
        with pytest.raises(RefusedError, match="Another run is writing"):
            interrupted(tmp_path / "out", {})
        assert work.is_dir()


def test_a_link_in_its_place_is_not_followed(tmp_path):
    folder = interrupted(tmp_path / "out", {}, "layer").parent
    folder.symlink_to(folder.rename(tmp_path / "elsewhere"))
    with pytest.raises(RefusedError, match="not a folder of yours"):
        interrupted(tmp_path / "out", {})
