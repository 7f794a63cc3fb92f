"""The README's commands and its example, as they stand there, but for those that install."""

import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import openai
import pytest

from tests.support import ROOT
from tests.support.servers import ENVIRONMENT, free_port, serving

README = (ROOT / "README.md").read_text(encoding="utf-8")
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CAPITALS = {"France": "Paris", "Italy": "Rome", "Japan": "Tokyo", "Germany": "Berlin"}


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", README, re.MULTILINE | re.DOTALL)


def bash(script, folder):
    command = ["bash", "-ec", script]
    return subprocess.check_output(command, cwd=folder, env=ENVIRONMENT, text=True, timeout=1200)


@pytest.fixture(scope="class")
def quick_start(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("readme"), free_port()
    own = (block.replace("8000", str(port)) for block in blocks("sh") if "pip install" not in block)
    commands, request = own
    checking, serve = commands.split("\n\n")
    # The other workloads take two minutes on this model, and the suite runs them on small ones.
    printed = bash(checking.replace("verify smol", "verify smol --workload short,prefix"), folder)
    with serving(["bash", "-ec", serve], port, folder):
        yield printed, bash(request, folder), port


@pytest.mark.full
class TestQuickStart:
    """The server ends with this class, which frees its memory for the example's three ranks."""

    def test_its_commands(self, quick_start):
        printed, answer, _ = quick_start
        assert "TP sizes that fit: 1, 3\n" in printed
        assert "PASSED: all" in printed
        assert "portable" not in re.search("^Kernels: .*", printed, re.MULTILINE)[0]
        assert "Paris" in json.loads(answer)["choices"][0]["message"]["content"]

    def test_the_openai_client_streams_sixteen_chats_at_once(self, quick_start):
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{quick_start[2]}/v1", api_key="none")
        all_begun = Barrier(16, timeout=300)

        def chat(country):
            question = {"role": "user", "content": f"What is the capital of {country}?"}
            stream = client.chat.completions.create(
                model="smol", messages=[question], temperature=0, max_tokens=10, stream=True
            )
            all_begun.wait()
            return [chunk.choices[0].delta.content or "" for chunk in stream]

        countries = [*CAPITALS] * 4
        with ThreadPoolExecutor(16) as pool:
            for country, pieces in zip(countries, pool.map(chat, countries), strict=True):
                assert CAPITALS[country] in "".join(pieces)
                assert len(list(filter(None, pieces))) > 1


@pytest.mark.full
def test_the_example(source, tmp_path):
    """On a tiny model, since the quick start has had the real one."""
    (example,) = blocks("python")
    code = example.replace(MODEL, str(source))
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True, timeout=600)
    assert (tmp_path / "out/tokenizer.json").exists()
