"""How `verify --url` treats bad options, and a simulated server that is busy, slow or wrong."""

import socket
import sys
import time
from contextlib import closing
from types import SimpleNamespace

import pytest
import torch

from brevitas_vllm import export
from brevitas_vllm.cli import main
from brevitas_vllm.errors import EngineError, RefusedError
from brevitas_vllm.lockstep.recordings.requests import Request
from brevitas_vllm.verification.server import client
from brevitas_vllm.verification.server.answers import Answer
from brevitas_vllm.verification.server.client import ServerClient, base_url
from brevitas_vllm.verification.server.spread import Spread
from brevitas_vllm_fixtures.building import quantized_model
from brevitas_vllm_fixtures.schemes import FEATURES
from mutants import url as mutants_url
from mutants.table import MUTANTS
from tests.support.simulated.server import completion, simulated_server

KEY = "a-key-of-this-test"
SOON = {"Retry-After": 0.01}


def sound(request):
    return 200, completion(request)


@pytest.fixture(autouse=True)
def _without_a_key(monkeypatch):
    monkeypatch.delenv("VLLM_API_KEY", raising=False)


@pytest.fixture
def verify(source, capsys):
    def verify(*arguments, folder=source):
        status = main(["verify", str(folder), *arguments])
        return status, "".join(capsys.readouterr())

    return verify


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--tp=0"], "--tp cannot go with --url"),
        (["--config=serve.yaml"], "--config cannot go with --url"),
        (["--engine-arg=block_size=32"], "--engine-arg cannot go with --url"),
        (["--lora=adapter"], "--lora cannot go with --url"),
        (["--report=report"], "--report cannot go with --url"),
        (["--workload=long,preempted"], "--url has no workload 'preempted'"),
        (["--dtype=int8"], "The dtype 'int8' is none of"),
        (["--timeout=0"], "--timeout is 0"),
        (["--timeout=nan"], "--timeout is nan"),
    ],
)
def test_a_bad_option_is_refused_before_any_request(verify, arguments, cause):
    with simulated_server(sound) as (url, seen):
        status, printed = verify("--url", url, *arguments)
    assert (status, seen) == (2, [])
    assert cause in printed


@pytest.mark.parametrize("option", ["--model", "--timeout"])
def test_the_options_of_a_server_need_its_url(verify, option):
    assert verify(option, "1") == (
        2,
        f"brevitas-vllm: {option} is about a running server, so it needs --url.\n",
    )


@pytest.mark.parametrize("ending", ["", "/", "/v1", "/v1/"])
def test_the_url_may_end_in_v1(ending):
    assert base_url(f"https://localhost:8000/team{ending}") == "https://localhost:8000/team/v1"


@pytest.mark.parametrize(
    "url",
    [
        *("", "localhost:8000", "ftp://localhost", "http://", "http://localhost:x", "http://[::1"),
        *("http://local host", f"http://me:{KEY}@localhost", f"http://localhost?key={KEY}"),
    ],
)
def test_a_bad_url_is_refused_and_not_quoted(url):
    with pytest.raises(RefusedError, match=r"^--url ") as error:
        base_url(url)
    assert KEY not in str(error.value)


def test_a_scale_that_depends_on_the_batch_is_refused_by_name(verify, tmp_path):
    export(quantized_model("llama", torch.float32, [FEATURES["dynamic-tensor"]]), tmp_path)
    with simulated_server(sound) as (url, seen):
        status, printed = verify("--url", url, folder=tmp_path)
    assert (status, seen) == (2, [])
    assert "_proj: its input has a dynamic per-tensor scale" in printed


def test_the_missing_extra_is_named(verify, monkeypatch):
    with simulated_server(sound) as (url, _):
        monkeypatch.setitem(sys.modules, "openai", None)
        status, printed = verify("--url", url)
    assert status == 2
    assert "Install brevitas-vllm[url]" in printed


def test_a_port_where_nothing_listens(verify, monkeypatch):
    monkeypatch.setattr(client, "RETRIES", 0)
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        status, printed = verify("--url", f"http://127.0.0.1:{ours.getsockname()[1]}")
    assert status == 2
    assert "Cannot reach http://127.0.0.1:" in printed


def test_credentials_for_openai_are_not_sent(monkeypatch):
    for name in "OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID":
        monkeypatch.setenv(name, KEY)
    with simulated_server(sound) as (url, seen):
        ServerClient(url, None, 5).close()
    assert [KEY in str(headers) for headers in seen] == [False, False]


def test_the_key_is_never_printed_and_the_servers_text_stays_text(verify, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    body = {"error": {"message": f"bad {KEY}\x1b[2J\nCONSISTENT"}}
    with simulated_server(lambda _: (400, body)) as (url, seen):
        status, printed = verify("--url", url)
        assert seen[-1]["Authorization"] == f"Bearer {KEY}"
        assert (status, printed.partition("400: ")[2]) == (2, "bad [hidden]\\x1b[2J CONSISTENT\n")
        monkeypatch.setenv("VLLM_API_KEY", f"{KEY}\n{KEY}")
        assert verify("--url", url) == (
            2,
            "brevitas-vllm: VLLM_API_KEY has a character that no HTTP header can hold.\n",
        )


@pytest.mark.parametrize("status", [429, 503])
def test_a_busy_server_is_asked_again_when_it_says(status):
    times = []

    def busy_once(request):
        times.append(time.monotonic())
        # This is longer than the client's own first wait.
        return (status, {}, {"Retry-After": 0.7}) if len(times) == 1 else sound(request)

    with simulated_server(busy_once) as (url, _):
        ServerClient(url, None, 5).close()
    assert times[1] - times[0] >= 0.7


def test_a_batch_that_is_never_admitted_goes_one_request_at_a_time():
    def one_at_a_time(request):
        return (503, {}, SOON) if len(request["prompt"]) > 1 else sound(request)

    requests = [Request([token, 9], max_tokens=1) for token in range(3)]
    with simulated_server(one_at_a_time) as (url, _), closing(ServerClient(url, None, 5)) as server:
        answers = server.answers(requests, echo=True)
    assert [answer.tokens for answer in answers] == [[0, 9, 5], [1, 9, 5], [2, 9, 5]]
    assert server.was_throttled


def test_a_slow_server_times_out(verify, monkeypatch):
    monkeypatch.setattr(client, "RETRIES", 1)
    with simulated_server(lambda request: time.sleep(2) or sound(request)) as (url, _):
        status, printed = verify("--url", url, "--timeout=0.5")
    assert status == 1
    assert "timed out 2 times, with a --timeout of 0.5 s" in printed


@pytest.mark.parametrize(
    "start", [b"HTTP/1.1 200 OK\r\nContent-Length: 999\r\n\r\n", b"HTTP/1.1 200 OK\r\nServer: "]
)
def test_a_dripping_answer_does_not_outlast_the_timeout(monkeypatch, start):
    def dripping():
        yield start
        for _ in range(100):
            time.sleep(0.1)
            yield b" "

    monkeypatch.setattr(client, "RETRIES", 1)
    with simulated_server(lambda _: (200, dripping())) as (url, seen):
        with pytest.raises(EngineError, match="timed out 2 times"):
            ServerClient(url, None, 0.5)
        assert len(seen) == 3


@pytest.mark.parametrize("names", [[f"tiny-{KEY}"], [KEY, "other"]])
def test_a_key_in_the_name_of_a_model_is_not_printed(verify, monkeypatch, names):
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    models = {"data": [{"id": name, "max_model_len": 8} for name in names]}
    with simulated_server(sound, models) as (url, _):
        printed = verify("--url", url)[1]
    assert "[hidden]" in printed
    assert KEY not in printed


def _edited(**fields):
    def complete(request):
        body = completion(request)
        body["choices"][0]["logprobs"] |= fields
        return 200, body

    return complete


WRONG_ANSWERS = {
    "always limited": (lambda _: (429, {"message": "slow"}, SOON), 2, "our rate (429): slow"),
    "crash": (lambda _: (500, b"EngineDeadError", SOON), 1, "answered 500: EngineDeadError"),
    "web page": (lambda _: (200, b"<html>"), 2, "the top level: Invalid JSON"),
    "no choice": (lambda _: (200, {"choices": []}), 2, "0 choices for 1 prompts"),
    "text for tokens": (_edited(tokens=["the"]), 2, "choices[0].logprobs.tokens[0]: String should"),
    "no token": (_edited(tokens=[]), 2, "it has no decoded token"),
    "uneven": (_edited(token_logprobs=[]), 2, "differ in number"),
    "no likeliest": (_edited(top_logprobs=[None]), 2, "lacks log-probabilities"),
    "no echo": (lambda r: sound(r | {"echo": False}), 2, "it echoes another prompt"),
    "logits": (lambda r: (200, completion(r, logprob=3.0)), 2, "--logprobs-mode raw_logprobs"),
    "other vocabulary": (lambda r: (200, completion(r, token=370)), 1, "it names token 370"),
    "not a number": (lambda r: (200, completion(r, logprob=torch.nan)), 1, "maximum: error inf"),
}


@pytest.mark.parametrize("name", WRONG_ANSWERS)
def test_a_wrong_answer_is_named(verify, name):
    complete, expected, cause = WRONG_ANSWERS[name]
    with simulated_server(complete) as (url, _):
        status, printed = verify("--url", url, "--workload=long")
    assert status == expected
    assert cause in printed


def test_an_adapter_is_not_taken_for_the_model():
    models = {"data": [{"id": "adapter", "parent": "base"}, {"id": "base"}]}
    with simulated_server(sound, models) as (url, _):
        with closing(ServerClient(url, None, 5)) as server:
            assert server.card.id == "base"
        with pytest.raises(RefusedError, match="has no base model 'adapter'"):
            ServerClient(url, "adapter", 5)


def test_a_server_too_short_for_any_workload_proves_nothing(verify):
    with simulated_server(sound, {"data": [{"id": "tiny", "max_model_len": 8}]}) as (url, _):
        status, printed = verify("--url", url)
    assert status == 1
    lines = (line for line in printed.splitlines() if "(the server's max_model_len is 8)" in line)
    assert len({name for line in lines for name in line.partition(":")[0].strip().split(", ")}) == 9
    assert "INCONCLUSIVE: no workload reached its regime" in printed


def test_the_mutants_that_do_not_apply_exist():
    assert mutants_url._BY_NAME.keys() <= MUTANTS.keys()
    assert mutants_url._BY_KIND.keys() <= {mutant.kind for mutant in MUTANTS.values()}


@pytest.mark.parametrize(("flipping_seed", "passes"), [(9, True), (None, False)])
def test_one_large_error_passes_only_if_some_rounding_gives_it_too(flipping_seed, passes):
    def simulated_scores(_, noise=None):
        errors = torch.full((120, 1), 0.0 if noise is None else 0.01)
        errors[7] += noise is not None and noise == flipping_seed
        return errors

    served = torch.full((120, 1), 0.01).index_fill(0, torch.tensor(7), 1.0)
    scorer = SimpleNamespace(scores=simulated_scores)
    spread = Spread("long", [Answer([5] * 121, 121, served.long(), served)], scorer)
    assert not all(finding.distance.ok for finding in spread.compare(served))
    spread.look_for_rare_flips(served, scorer)
    assert all(finding.distance.ok for finding in spread.compare(served)) == passes
