"""Serves a SmolLM model with llama.cpp on a free loopback port."""

import contextlib
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx
from huggingface_hub import snapshot_download

from tests.clients.installs import installed, locked


@contextlib.contextmanager
def llama_server(model, *, precision="F16", threads=1):
    """Yields its origin. `model` is a name on Hugging Face."""
    install = installed("llama-cpp")
    with locked("weights"):
        command = [install / "bin/llama-server", "--model", _weights(install, model, precision)]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = f"--host 127.0.0.1 --port {port} --offline --threads {threads} --poll 0 --temp 0 --log-verbosity 1"
    sizes = "--parallel 1 --ctx-size 4096 --cache-ram 2048"
    with subprocess.Popen([*command, *options.split(), *sizes.split()]) as server:
        try:
            origin = f"http://127.0.0.1:{port}"
            while not _is_up(origin):
                assert server.poll() is None, "llama-server did not start"
                time.sleep(0.2)
            yield origin
        finally:
            server.kill()


def _weights(install, model, precision):
    weights = install / f"{Path(model).name}-{precision}.gguf"
    if not weights.exists():
        draft = weights.with_suffix(".part")
        checkpoint = snapshot_download(model, allow_patterns=["config.json", "tokenizer*.json", "model*.safetensors"])
        command = [sys.executable, Path(__file__).with_name("to_gguf.py"), checkpoint, draft, precision]
        subprocess.run(command, check=True, env=os.environ | {"PYTHONPATH": str(install / "vendor/llama.cpp/gguf-py")})
        draft.rename(weights)
    return weights


def _is_up(origin):
    try:
        return httpx.get(f"{origin}/health").is_success
    except httpx.TransportError:
        return False
