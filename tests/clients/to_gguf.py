"""Converts a SmolLM2 or SmolLM3 checkpoint for llama.cpp, whose own converter needs PyTorch.

Usage: to_gguf.py CHECKPOINT_FOLDER OUTPUT_FILE F16|Q8_0|Q4_0
"""

import json
import sys
from itertools import chain
from pathlib import Path

import gguf
import numpy as np

PRE_TOKENIZERS = {"llama": "smollm", "smollm3": "smaug-bpe"}  # llama.cpp's names, by the model's type


def tensors(path):
    """Each bfloat16 tensor of a safetensors file, as float32."""
    data = memoryview(path.read_bytes())
    start = 8 + int.from_bytes(data[:8], "little")
    for name, entry in json.loads(bytes(data[8:start])).items():
        if name != "__metadata__":
            first, last = entry["data_offsets"]
            halves = np.frombuffer(data[start + first : start + last], np.uint16)
            yield name, (halves.astype(np.uint32) << 16).view(np.float32).reshape(entry["shape"])


def interleaved(weights, heads):
    """llama.cpp rotates neighbouring rows of a head, where transformers rotates its two halves."""
    return weights.reshape(heads, 2, -1, weights.shape[1]).swapaxes(1, 2).reshape(weights.shape)


def stored_as(name, weights, precision):
    if weights.ndim == 1:
        return gguf.GGMLQuantizationType.F32
    # The embeddings are also the output layer, which loses most at four bits.
    return gguf.GGMLQuantizationType["Q8_0" if precision == "Q4_0" and "embed_tokens" in name else precision]


def convert(folder, output, precision):
    config = json.loads((folder / "config.json").read_bytes())
    writer = gguf.GGUFWriter(output, config["model_type"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])

    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    special = {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    ids = tokenizer["model"]["vocab"] | special
    tokens = sorted(ids, key=ids.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(PRE_TOKENIZERS[config["model_type"]])
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens])
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    rotated = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    for name, weights in chain.from_iterable(map(tensors, sorted(folder.glob("*.safetensors")))):
        if heads := rotated.get(name.split(".")[-2]):
            weights = interleaved(weights, heads)
        kind = stored_as(name, weights, precision)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), gguf.quantize(weights, kind), raw_dtype=kind)

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    convert(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3])
