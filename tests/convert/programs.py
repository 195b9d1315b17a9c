"""llama.cpp's programs and a private Ollama server, as the tests call them."""

import base64
import json
import os
import re
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pytest

needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-tokenize"), reason="llama.cpp is not on the PATH")
_OLLAMA = shutil.which("ollama")
# conda-forge's Ollama would load that libggml-base in place of its own, and abort on any model.
_SHARES_A_PREFIX = _OLLAMA and (Path(_OLLAMA).resolve().parent.parent / "lib" / "libggml-base.so.0").exists()
needs_ollama = pytest.mark.skipif(
    not _OLLAMA or bool(_SHARES_A_PREFIX), reason="ollama is not on the PATH, in an environment apart from llama.cpp's"
)
MEDIA_MARKER = "<__media__>"


def llama_cpp_tokens(file, text):
    command = ["llama-tokenize", "-m", file, "--stdin", "--ids", "--log-disable", "--no-escape"]
    return json.loads(subprocess.run(command, input=text, capture_output=True, text=True, check=True).stdout)


def llama_cpp_answer(file, prompt):
    """Returns llama.cpp's completion, which must end by itself before the limit of tokens."""
    # llama-completion would do too, but its logger can lose the last words.
    process = subprocess.run(
        ["llama-simple", "-m", file, "-n", "80", prompt], capture_output=True, text=True, check=True
    )
    assert int(re.search(r"decoded (\d+) tokens", process.stderr)[1]) < 79
    return process.stdout.partition(prompt)[2].strip()


def _free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class LlamaServer:
    """A client of the private llama-server."""

    def __init__(self, client):
        self._client = client

    def embeddings(self, texts):
        reply = self._client.post("/v1/embeddings", json={"input": texts}).json()
        return [item["embedding"] for item in reply["data"]]

    def top_tokens(self, prompt, image):
        """Returns the ten likeliest next tokens and their log-probabilities. `MEDIA_MARKER` stands for the image."""
        content = {"prompt_string": prompt, "multimodal_data": [base64.b64encode(image.read_bytes()).decode()]}
        # The server holds back a part of a character, so the token that it samples is made to be a letter.
        request = {"prompt": content, "n_predict": 1, "n_probs": 10, "grammar": 'root ::= "a"'}
        reply = self._client.post("/completion", json=request).json()
        top = reply["completion_probabilities"][0]["top_logprobs"]
        return [token["id"] for token in top], [token["logprob"] for token in top]


@contextmanager
def llama_server(file, *flags):
    """Runs llama-server on a free port of loopback, with its attention in float32."""
    port = _free_port()
    command = ["llama-server", "-m", file, "--port", str(port), "-c", "512", "-t", "1", "-np", "1", "--no-warmup"]
    command += ["-fa", "off", "-ctk", "f32", "-ctv", "f32", "--no-jinja", "--chat-template", "chatml", *flags]
    environment = os.environ | {"LLAMA_MEDIA_MARKER": MEDIA_MARKER}
    log_path = Path("llama-server.log")
    with (
        log_path.open("w") as log,
        subprocess.Popen(command, env=environment, stdout=log, stderr=log) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False) as client,
    ):
        try:
            while True:
                assert server.poll() is None, log_path.read_text(errors="replace")[-1500:]
                with suppress(httpx.ConnectError):
                    if client.get("/health").is_success:
                        break
                time.sleep(0.05)
            yield LlamaServer(client)
        finally:
            server.terminate()


class Ollama:
    """A client of the private server."""

    def __init__(self, client, environment):
        self._client = client
        self._environment = environment

    def create(self, name, modelfile):
        subprocess.run(
            ["ollama", "create", name, "-f", modelfile], env=self._environment, capture_output=True, check=True
        )

    def ask(self, route, name, tokens=60, **request):
        options = {"temperature": 0, "repeat_penalty": 1, "num_predict": tokens, "num_thread": 1}
        request |= {"model": name, "stream": False, "keep_alive": 0, "options": options}
        return self._client.post(f"/api/{route}", json=request).json()


@contextmanager
def ollama_server(home):
    """Runs Ollama on a free port of loopback, with its models under `home`."""
    address = f"127.0.0.1:{_free_port()}"
    environment = {"PATH": os.environ["PATH"], "HOME": str(home), "OLLAMA_MODELS": str(home / "models")}
    environment |= {"OLLAMA_HOST": address, "OLLAMA_NO_CLOUD": "1"}
    with (
        (home / "log").open("w") as log,
        subprocess.Popen(["ollama", "serve"], env=environment, stdout=log, stderr=log) as server,
        httpx.Client(base_url=f"http://{address}", timeout=120, trust_env=False) as client,
    ):
        try:
            while server.poll() is None:
                with suppress(httpx.ConnectError):
                    client.get("/")
                    break
                time.sleep(0.05)
            yield Ollama(client, environment)
        finally:
            server.terminate()
