"""Nothing is lost when an export is killed, runs out of room, or meets an existing folder."""

import errno
import json
import os
import resource
import shutil
import signal
import sys
from itertools import count
from types import SimpleNamespace

import pytest

from brevitas_vllm import RefusedError, export
from brevitas_vllm.checkpoint.files import INDEX
from brevitas_vllm.checkpoint.reader import Checkpoint
from brevitas_vllm.checkpoint.schema import EXTRAS
from brevitas_vllm.checkpoint.staging import CONVERTED_BY, staged
from brevitas_vllm.checkpoint.written_files import WRITTEN
from brevitas_vllm.cli import main
from tests.support import ROOT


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
    for command in (
        ["quantize", str(source), "--scheme=w8a16", f"--perplexity={folder}/config.json"],
        ["convert", str(folder), "--to=compressed-tensors"],
    ):
        assert main([*command, "-o", str(folder), "--overwrite"]) == 2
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
    assert texts(tmp_path) == {"out/file": "first"}


USERS = {".git/HEAD": "main", "adapters/a/adapter_model.safetensors": "a", "notes.model": "b"}
USERS |= {"brevitas/notes.txt": "c", "additional_chat_templates/notes.md": "d"}
OLD = {f"model-0000{number}-of-00002.safetensors": "old" for number in (1, 2)}
OLD |= dict.fromkeys([INDEX, "tokenizer.model", "additional_chat_templates/tools.jinja"], "old")
NEW = dict.fromkeys(["config.json", "model.safetensors", "tokenizer.json", EXTRAS], "new")
OWN_FORMAT = {"config.json": "{}", EXTRAS: "old", "brevitas/inventory.json": "old"}
COMPRESSED = {"config.json": json.dumps({"quantization_config": {}} | CONVERTED_BY)}


def put(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def write(folder, files):
    with staged(folder, overwrite=True) as new:
        put(new, files)


def texts(folder):
    found = {str(file.relative_to(folder)): data for file, data in contents(folder).items()}
    return {name: data.decode() for name, data in found.items() if not name.endswith(WRITTEN)}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", [OWN_FORMAT, COMPRESSED])
def test_the_users_files_survive_and_none_of_the_earlier_checkpoint_does(tmp_path, kind):
    write(out := tmp_path / "out", OLD | kind)
    put(out, USERS)
    (out / ".git/empty").mkdir()
    put(tmp_path, {"data/text.txt": "mine"})
    (out / "data").symlink_to("../data")
    out.chmod(0o700)
    write(out, NEW)
    assert texts(out) == NEW | USERS
    assert (out / ".git/empty").is_dir()
    assert (out / "data/text.txt").read_text() == "mine"
    assert out.stat().st_mode & 0o777 == 0o700
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data", "out"]


@pytest.mark.parametrize("kind", [OWN_FORMAT, COMPRESSED])
def test_without_a_record_whatever_may_be_the_users_is_kept(tmp_path, kind):
    unknown = {"chat_template.jinja": "mine", "tokenizer.json": "new"}
    put(out := tmp_path / "out", OLD | kind | USERS | unknown)
    with pytest.warns(UserWarning, match="It is now"):
        write(out, NEW)
    kept = {"tokenizer.model.kept": "old", "additional_chat_templates/tools.jinja.kept": "old"}
    assert texts(out) == NEW | USERS | kept | {"chat_template.jinja.kept": "mine"}


def test_no_file_of_the_users_becomes_part_of_the_new_model(tmp_path):
    write(out := tmp_path / "out", NEW)
    put(out, mine := {"modules.json": "mean", "my_lora.safetensors": "a"})
    with pytest.warns(UserWarning, match="It is now"):
        write(out, NEW)
    assert texts(out) == NEW | {f"{name}.kept": text for name, text in mine.items()}


@pytest.mark.filterwarnings("ignore:.*It is now")
def test_a_real_checkpoint_of_an_earlier_release_leaves_only_what_may_have_been_edited(tmp_path):
    frozen = ROOT / "fixtures/frozen/1-dense/checkpoint"
    write(out := shutil.copytree(frozen, tmp_path / "out"), COMPRESSED)
    assert texts(out).keys() == {"config.json", "generation_config.json.kept"}


def test_copied_files_go_with_their_checkpoint(tmp_path):
    write(tmp_path / "out", NEW | {"1_Pooling/config.json": "mean", "README.md": "theirs"})
    write(tmp_path / "out", NEW)
    assert texts(tmp_path / "out") == NEW
    assert not (tmp_path / "out/1_Pooling").exists()


def test_a_file_that_is_in_the_way_or_was_edited_is_kept_and_named(tmp_path):
    write(out := tmp_path / "out", NEW | {"chat_template.jinja": "old"})
    put(out, {"README.md": "mine", "README.md.kept": "older", "chat_template.jinja": "edited"})
    put(out, {"1_Pooling": "a file", "LICENSE": "same"})
    more = {"README.md": "theirs", "1_Pooling/config.json": "mean", "LICENSE": "same"}
    with pytest.warns(UserWarning, match="It is now") as warned:
        write(out, NEW | more)
    after = texts(out)
    assert after.items() >= (NEW | more).items()
    kept = {name: text for name, text in after.items() if name not in NEW | more}
    assert sorted(kept.values()) == ["a file", "edited", "mine", "older"]
    assert kept["README.md.kept"] == "older"
    assert kept["chat_template.jinja.kept"] == "edited"
    assert len(warned) == 3


def _write_until_killed(folder, changes):
    def audit(event, _):
        if event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir") and next(calls) == changes:
            os.kill(os.getpid(), signal.SIGKILL)

    calls = count()
    try:
        sys.addaudithook(audit)
        write(folder, NEW)
    finally:
        os._exit(0)


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
@pytest.mark.parametrize("writer", [write, pytest.param(put, marks=pytest.mark.full)])
def test_a_kill_before_any_change_loses_nothing_and_the_next_run_finishes(tmp_path, writer):
    for changes in count():
        writer(out := tmp_path / str(changes) / "out", OLD | OWN_FORMAT)
        put(out, USERS)
        if not (child := os.fork()):
            _write_until_killed(out, changes)
        if not os.waitpid(child, 0)[1]:
            break
        found = [texts(folder).items() for folder in out.parent.glob("out*")]
        assert any(own >= whole.items() for own in found for whole in (NEW, OLD | OWN_FORMAT))
        assert all(any(file in own for own in found) for file in USERS.items())
        write(out, NEW)
        left = {name: text for name, text in texts(out).items() if ".kept" not in name}
        assert (texts(out) if writer is write else left) == NEW | USERS, changes
    assert changes > 15
