"""Convert two BERT models from their publishers' weights (90 MB) to GGUF files (45 MB): to embed, and to rerank."""

import json
import struct
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np
from huggingface_hub import hf_hub_download

REPOSITORY = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"

# A cross-encoder's score comes from these two layers.
_HEAD = {"pooler.dense": "cls", "classifier": "cls.output"}


def make_embedding_model(target: Path) -> None:
    _convert(REPOSITORY, gguf.PoolingType.MEAN, target)


def make_reranking_model(target: Path) -> None:
    _convert(RERANKER, gguf.PoolingType.RANK, target)


def download(repository: str, filename: str) -> bytes:
    return Path(hf_hub_download(repository, filename)).read_bytes()


def weights_of(repository: str) -> Iterator[tuple[str, np.ndarray]]:
    data = download(repository, "model.safetensors")
    (index_size,) = struct.unpack_from("<Q", data)
    for name, entry in json.loads(data[8 : 8 + index_size]).items():
        if name.endswith((".weight", ".bias")):
            first, last = (8 + index_size + offset for offset in entry["data_offsets"])
            yield name, np.frombuffer(data[first:last], "<f4").reshape(entry["shape"])


def _convert(repository: str, pooling: gguf.PoolingType, target: Path) -> None:
    config = json.loads(download(repository, "config.json"))
    writer = gguf.GGUFWriter(target, "bert")
    try:
        writer.add_name(repository.partition("/")[2])
        writer.add_context_length(config["max_position_embeddings"])
        writer.add_block_count(config["num_hidden_layers"])
        writer.add_embedding_length(config["hidden_size"])
        writer.add_feed_forward_length(config["intermediate_size"])
        writer.add_head_count(config["num_attention_heads"])
        writer.add_layer_norm_eps(config["layer_norm_eps"])
        writer.add_causal_attention(False)
        writer.add_pooling_type(pooling)
        writer.add_token_type_count(config["type_vocab_size"])
        _add_tokenizer(writer, repository)
        _add_weights(writer, repository, config["num_hidden_layers"], has_head=pooling is gguf.PoolingType.RANK)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()


def _add_tokenizer(writer: gguf.GGUFWriter, repository: str) -> None:
    vocabulary = json.loads(download(repository, "tokenizer.json"))["model"]["vocab"]
    tokens = sorted(vocabulary, key=vocabulary.get)
    special = {token for token in tokens if len(token) > 2 and token[0] + token[-1] == "[]"}
    writer.add_tokenizer_model("bert")
    # WordPiece marks the pieces that continue a word; llama.cpp marks those that start one.
    writer.add_token_list([t if t in special else t[2:] if t.startswith("##") else f"\u2581{t}" for t in tokens])
    writer.add_token_types([gguf.TokenType.CONTROL if t in special else gguf.TokenType.NORMAL for t in tokens])


def _add_weights(writer: gguf.GGUFWriter, repository: str, layers: int, has_head: bool) -> None:
    gguf_names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.BERT, layers)
    for name, tensor in weights_of(repository):
        layer, _, suffix = name.removeprefix("bert.").rpartition(".")
        if layer not in _HEAD:
            keeps_precision = tensor.ndim == 1 or "position" in name or "token_type" in name
            stored = tensor if keeps_precision else tensor.astype(np.float16)
            writer.add_tensor(f"{gguf_names.get_name(layer)}.{suffix}", stored)
        elif has_head:
            writer.add_tensor(f"{_HEAD[layer]}.{suffix}", tensor)
