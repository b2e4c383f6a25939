"""Serves a SmolLM2 model with llama.cpp on a free loopback port."""

import contextlib
import socket
import subprocess
import time
from pathlib import Path

import httpx
from huggingface_hub import snapshot_download

from tests.clients.installs import installed, locked

SLOT_TOKENS = 1280


@contextlib.contextmanager
def llama_server(model, *, quantized=False, threads=1, slots=1):
    """Yields its origin. `model` is a name on Hugging Face. It answers `slots` requests at once."""
    install = installed("llama-cpp")
    with locked("weights"):
        command = [install / "bin/llama-server", "--model", _weights(install, model, quantized)]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = f"--host 127.0.0.1 --port {port} --offline --threads {threads} --temp 0 --log-verbosity 1"
    sizes = f"--parallel {slots} --ctx-size {max(4096, slots * SLOT_TOKENS)} --cache-ram 0"
    with subprocess.Popen([*command, *options.split(), *sizes.split()]) as server:
        try:
            origin = f"http://127.0.0.1:{port}"
            while not _is_up(origin):
                assert server.poll() is None, "llama-server did not start"
                time.sleep(0.2)
            yield origin
        finally:
            server.kill()


def _weights(install, model, quantized):
    weights = install / f"{Path(model).name}-{'q8' if quantized else 'f16'}.gguf"
    if not weights.exists():
        draft = weights.with_suffix(".part")
        if quantized:
            command = [install / "bin/llama-quantize", _weights(install, model, False), draft, "Q8_0"]
        else:
            checkpoint = snapshot_download(
                model, allow_patterns=["config.json", "tokenizer*.json", "model.safetensors"]
            )
            command = [install / "bin/python", Path(__file__).with_name("to_gguf.py"), checkpoint, draft]
        subprocess.run(command, check=True, capture_output=True)
        draft.rename(weights)
    return weights


def _is_up(origin):
    try:
        return httpx.get(f"{origin}/health").is_success
    except httpx.TransportError:
        return False
