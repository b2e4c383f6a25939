"""The two ways to run an embedding model. Their libraries are heavy, so each is imported when it is needed."""

import os
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:  # the model's process starts sooner without the rest of Loopstop
    from loopstop.config import EmbedderSettings
    from loopstop.guard.signals.base import Vectors

Encoder: TypeAlias = Callable[[Sequence[str]], "Vectors"]

MAX_INPUT = 128  # tokens; time and memory grow faster than the length
ONNX_FILES = ("onnx/model_quantized.onnx", "tokenizer.json")
# Only safetensors: it holds no code, and the other formats are copies of the same weights.
TRANSFORMER_FILES = ["*.json", "*.txt", "*.model", "*.safetensors"]

# Thresholds and stored fingerprints depend on the weights, so the models that the docs name are pinned.
REVISIONS = {
    "Xenova/all-MiniLM-L6-v2": "751bff37182d3f1213fa05d7196b954e230abad9",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2": "e8f8c211226b894fcb81acc59f3b34ba3efd5f42",
}

# The guard searches the vectors with FAISS, so they are of no use without it.
_LIBRARIES = {"onnx": ("onnxruntime", "tokenizers", "faiss"), "sentence-transformers": ("faiss",), "off": ()}

# Read when the libraries are imported. The first two turn off telemetry.
_QUIET = {
    "ORT_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_VERBOSITY": "error",
    "TOKENIZERS_PARALLELISM": "false",
    "OMP_NUM_THREADS": "1",
}


def missing_library(settings: "EmbedderSettings") -> str:
    """Says which library these settings need and lack, if any. Imports none of them."""
    if settings.backend == "sentence-transformers" and find_spec("sentence_transformers") is None:
        return 'this model needs the "sentence-transformers" extra; install loopstop with it'
    if absent := [name for name in _LIBRARIES[settings.backend] if find_spec(name) is None]:
        return f"{absent[0]} is not installed, probably because it has no build for this system or this Python"
    return ""


def model_folder(model: str, backend: str, *, download: bool) -> Path:
    """The folder that `model` names, or the model's folder in Hugging Face's cache. Raises if it is absent."""
    for name, value in _QUIET.items():
        os.environ.setdefault(name, value)
    if (folder := Path(model)).is_absolute():
        return folder
    revision, offline = REVISIONS.get(model), not download
    if backend == "onnx" and revision and offline:
        return _cached_snapshot(model, revision)
    from huggingface_hub import hf_hub_download, snapshot_download

    if backend == "onnx":
        files = [hf_hub_download(model, name, revision=revision, local_files_only=offline) for name in ONNX_FILES]
        return Path(files[-1]).parent
    return Path(snapshot_download(model, revision=revision, allow_patterns=TRANSFORMER_FILES, local_files_only=offline))


def _cached_snapshot(model: str, revision: str) -> Path:
    """By the cache's documented layout. The hub's own look-up imports its whole client, which would stay in memory."""
    from huggingface_hub.constants import HF_HUB_CACHE

    folder = Path(HF_HUB_CACHE, f"models--{model.replace('/', '--')}", "snapshots", revision)
    for name in ONNX_FILES:
        (folder / name).stat()
    return folder


def encoder_in(folder: Path, backend: str) -> Encoder:
    encoder = _onnx(folder) if backend == "onnx" else _sentence_transformer(folder)
    encoder(["A model that loads may still fail on its first text."])
    return encoder


def _onnx(folder: Path) -> Encoder:
    import numpy as np
    import onnxruntime
    from tokenizers import Tokenizer

    model_file, tokenizer_file = (str(folder / name) for name in ONNX_FILES)
    tokenizer = Tokenizer.from_file(tokenizer_file)
    tokenizer.no_padding()
    tokenizer.enable_truncation(MAX_INPUT)
    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1  # further threads would spin between calls
    options.enable_cpu_mem_arena = False
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(model_file, options, providers=["CPUExecutionProvider"])
    wanted = [each.name for each in session.get_inputs()]

    def encode_one(text: str) -> "Vectors":
        # One at a time: the int8 model scales by the whole batch, so a vector would depend on the other texts.
        ids = np.array([tokenizer.encode(text).ids], dtype=np.int64)
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        mean = session.run(None, {name: inputs[name] for name in wanted})[0][0].mean(axis=0)
        return np.asarray(mean / np.linalg.norm(mean), dtype=np.float32)

    return lambda texts: np.array([encode_one(text) for text in texts], dtype=np.float32)


def _sentence_transformer(folder: Path) -> Encoder:
    import numpy as np
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(str(folder), device="cpu", local_files_only=True)
    model.max_seq_length = min(model.max_seq_length or MAX_INPUT, MAX_INPUT)
    return lambda texts: np.asarray(
        model.encode(list(texts), batch_size=8, normalize_embeddings=True, show_progress_bar=False), dtype=np.float32
    )
