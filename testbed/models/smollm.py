"""Convert SmolLM2-135M-Instruct from its publisher's weights (270 MB) to a Q8_0 GGUF file (145 MB)."""

import json
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from huggingface_hub import hf_hub_download
from rich.console import Console
from rich.progress import track

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUANTIZATION = gguf.GGMLQuantizationType.Q8_0


def make_model(target: Path, pre_tokenizer: str) -> None:
    config = _download_json("config.json")
    writer = gguf.GGUFWriter(target, "llama")
    try:
        _add_architecture(writer, config)
        _add_tokenizer(writer, config, pre_tokenizer)
        _add_weights(writer, config)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()


def _download(filename: str) -> Path:
    return Path(hf_hub_download(REPOSITORY, filename))


def _download_json(filename: str) -> dict[str, Any]:
    return json.loads(_download(filename).read_bytes())


def _add_architecture(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_name(REPOSITORY.partition("/")[2])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])


def _add_tokenizer(writer: gguf.GGUFWriter, config: dict[str, Any], pre_tokenizer: str) -> None:
    tokenizer = _download_json("tokenizer.json")
    bpe = tokenizer["model"]
    tokens = sorted(bpe["vocab"], key=bpe["vocab"].get)
    token_types = [gguf.TokenType.NORMAL] * len(tokens)
    for added in tokenizer["added_tokens"]:
        if added["special"]:
            token_types[added["id"]] = gguf.TokenType.CONTROL

    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre_tokenizer)
    writer.add_token_list(tokens)
    writer.add_token_types(token_types)
    writer.add_token_merges([" ".join(pair) if isinstance(pair, list) else pair for pair in bpe["merges"]])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(_download_json("tokenizer_config.json")["chat_template"])


def _add_weights(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    gguf_names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in _read_bfloat16_tensors(_download("model.safetensors")):
        if name.endswith("q_proj.weight"):
            tensor = _pair_rotary_rows(tensor, config["num_attention_heads"])
        elif name.endswith("k_proj.weight"):
            tensor = _pair_rotary_rows(tensor, config["num_key_value_heads"])
        gguf_name = gguf_names.get_name(name, try_suffixes=[".weight"])
        if tensor.ndim == 1:  # llama.cpp wants the norms unquantized
            writer.add_tensor(gguf_name, tensor)
        else:
            writer.add_tensor(gguf_name, gguf.quants.quantize(tensor, QUANTIZATION), raw_dtype=QUANTIZATION)


def _read_bfloat16_tensors(safetensors: Path) -> Iterator[tuple[str, np.ndarray]]:
    with safetensors.open("rb") as file:
        (index_size,) = struct.unpack("<Q", file.read(8))
        index = json.loads(file.read(index_size))
        index.pop("__metadata__", None)
        data_start = file.tell()
        for name, entry in track(index.items(), "Quantizing", console=Console(stderr=True)):
            first, last = entry["data_offsets"]
            file.seek(data_start + first)
            # NumPy has no bfloat16, but one is just the upper half of a float32.
            bits = np.frombuffer(file.read(last - first), "<u2").astype(np.uint32) << 16
            yield name, bits.view(np.float32).reshape(entry["shape"])


def _pair_rotary_rows(matrix: np.ndarray, heads: int) -> np.ndarray:
    """Transformers keeps rows that rotate together half a head apart; llama.cpp expects them side by side."""
    return matrix.reshape(heads, 2, -1, matrix.shape[1]).transpose(0, 2, 1, 3).reshape(matrix.shape)
