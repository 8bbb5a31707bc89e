"""Convert all-MiniLM-L6-v2 from its publisher's weights (90 MB) to a GGUF file (45 MB), for the embedding tests."""

import json
import struct
from pathlib import Path

import gguf
import numpy as np
from huggingface_hub import hf_hub_download

REPOSITORY = "sentence-transformers/all-MiniLM-L6-v2"


def make_embedding_model(target: Path) -> None:
    config = json.loads(_download("config.json"))
    writer = gguf.GGUFWriter(target, "bert")
    try:
        writer.add_name(REPOSITORY.partition("/")[2])
        writer.add_context_length(config["max_position_embeddings"])
        writer.add_block_count(config["num_hidden_layers"])
        writer.add_embedding_length(config["hidden_size"])
        writer.add_feed_forward_length(config["intermediate_size"])
        writer.add_head_count(config["num_attention_heads"])
        writer.add_layer_norm_eps(config["layer_norm_eps"])
        writer.add_causal_attention(False)
        writer.add_pooling_type(gguf.PoolingType.MEAN)
        writer.add_token_type_count(config["type_vocab_size"])
        _add_tokenizer(writer)
        _add_weights(writer, config["num_hidden_layers"])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()


def _download(filename: str) -> bytes:
    return Path(hf_hub_download(REPOSITORY, filename)).read_bytes()


def _add_tokenizer(writer: gguf.GGUFWriter) -> None:
    vocabulary = json.loads(_download("tokenizer.json"))["model"]["vocab"]
    tokens = sorted(vocabulary, key=vocabulary.get)
    special = {token for token in tokens if len(token) > 2 and token[0] + token[-1] == "[]"}
    writer.add_tokenizer_model("bert")
    # WordPiece marks the pieces that continue a word; llama.cpp marks those that start one.
    writer.add_token_list([t if t in special else t[2:] if t.startswith("##") else f"\u2581{t}" for t in tokens])
    writer.add_token_types([gguf.TokenType.CONTROL if t in special else gguf.TokenType.NORMAL for t in tokens])


def _add_weights(writer: gguf.GGUFWriter, layers: int) -> None:
    gguf_names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, layers)
    data = _download("model.safetensors")
    (index_size,) = struct.unpack_from("<Q", data)
    for name, entry in json.loads(data[8 : 8 + index_size]).items():
        if name.endswith((".weight", ".bias")) and not name.startswith("pooler."):
            first, last = (8 + index_size + offset for offset in entry["data_offsets"])
            tensor = np.frombuffer(data[first:last], "<f4").reshape(entry["shape"])
            keeps_precision = tensor.ndim == 1 or "position" in name or "token_type" in name
            gguf_name = gguf_names.get_name(name, try_suffixes=[".weight", ".bias"])
            writer.add_tensor(gguf_name, tensor if keeps_precision else tensor.astype(np.float16))
