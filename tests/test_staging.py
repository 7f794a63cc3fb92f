"""Nothing is lost when an export is killed, runs out of room, or meets an existing folder."""

import errno
import os
import resource
import signal
from types import SimpleNamespace

import pytest

from brevitas_vllm import RefusedError, export
from brevitas_vllm.checkpoint.reader import Checkpoint
from brevitas_vllm.checkpoint.staging import staged
from brevitas_vllm.cli import main


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def quantize(source, folder, *options):
    return main(["quantize", str(source), "--scheme=w8a16", "-o", str(folder), *options])


def test_a_checkpoint_is_replaced_only_when_asked(source, folder, capsys):
    before = contents(folder)
    assert quantize(source, folder) == 2
    assert "--overwrite" in capsys.readouterr().err
    assert contents(folder) == before
    assert quantize(source, folder, "--overwrite") == 0
    assert len(Checkpoint(folder).layers) == 14
    assert list(folder.parent.iterdir()) == [folder]


def test_nothing_but_a_checkpoint_is_replaced(model, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(RefusedError, match="not an empty folder"):
        export(model, tmp_path)
    with pytest.raises(RefusedError, match="nothing else is ever replaced"):
        export(model, tmp_path, overwrite=True)
    assert contents(tmp_path) == {tmp_path / "notes.txt": b"mine"}


def test_an_input_is_never_replaced(source, folder, capsys):
    (folder / "text.txt").write_text("w1 w2 w3")
    assert quantize(source, folder, "--overwrite", f"--perplexity={folder}/text.txt") == 2
    assert "would delete" in capsys.readouterr().err


def test_the_working_directory_is_never_replaced(source, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert quantize(source, ".") == 2
    assert "is the working directory" in capsys.readouterr().err


def test_a_place_that_cannot_be_written_is_refused_before_any_work(folder, capsys):
    assert quantize("no model", folder / "config.json/out") == 2
    assert "is no folder that you can write to" in capsys.readouterr().err


def test_running_out_of_room_leaves_the_earlier_checkpoint(model, folder):
    before, limits = contents(folder.parent), resource.getrlimit(resource.RLIMIT_FSIZE)
    # The system then fails each write past this size, as it would on a full disk.
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        with pytest.raises(OSError, match="Nothing there has changed") as raised:
            export(model, folder, overwrite=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert raised.value.errno == errno.EFBIG
    assert contents(folder.parent) == before


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_killed_export_leaves_nothing_that_opens_and_the_next_tidies_up(model, folder, capsys):
    before = contents(folder)
    # By then, the weights and config.json are all written.
    dying = SimpleNamespace(save_pretrained=lambda _: os.kill(os.getpid(), signal.SIGKILL))
    if not (child := os.fork()):
        try:
            export(model, folder, dying, overwrite=True)
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    assert contents(folder) == before
    (left,) = folder.parent.glob(".*/*/config.json")
    assert main(["inspect", str(left.parent)]) == 2
    assert "was never finished" in capsys.readouterr().err
    export(model, folder, overwrite=True)
    assert list(folder.parent.iterdir()) == [folder]


def test_of_two_writers_the_slower_replaces_nothing(tmp_path):
    slower = staged(tmp_path / "out")
    own = slower.__enter__()
    with staged(tmp_path / "out") as faster:
        (faster / "file").write_text("first")
    assert own.exists()
    with pytest.raises(RefusedError, match="not an empty folder"):
        slower.__exit__(None, None, None)
    assert contents(tmp_path) == {tmp_path / "out/file": b"first"}
