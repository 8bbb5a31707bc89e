"""Convert whisper-tiny from its publisher's weights (150 MB) to whisper.cpp's format (75 MB), for the audio tests."""

import json
import struct
from pathlib import Path
from typing import BinaryIO

import numpy as np

from testbed.models.bert import download, weights_of

REPOSITORY = "openai/whisper-tiny"

_MAGIC = 0x67676D6C
_HALF_PRECISION = 1
_DIMENSIONS = (
    "vocab_size", "max_source_positions", "d_model", "encoder_attention_heads", "encoder_layers",
    "max_target_positions", "d_model", "decoder_attention_heads", "decoder_layers", "num_mel_bins",
)  # fmt: skip
# From the names of the transformers library to those of OpenAI's checkpoint, applied in this order.
_RENAMES = {
    "model.": "",
    "embed_positions.weight": "positional_embedding",
    "embed_tokens": "token_embedding",
    "encoder.layer_norm": "encoder.ln_post",
    "decoder.layer_norm": "decoder.ln",
    "layers": "blocks",
    "final_layer_norm": "mlp_ln",
    "_layer_norm": "_ln",
    "self_attn": "attn",
    "encoder_attn": "cross_attn",
    "q_proj": "query",
    "k_proj": "key",
    "v_proj": "value",
    "out_proj": "out",
    "fc1": "mlp.0",
    "fc2": "mlp.2",
}


def make_whisper_model(target: Path) -> None:
    config = json.loads(download(REPOSITORY, "config.json"))
    filters = np.array(json.loads(download(REPOSITORY, "preprocessor_config.json"))["mel_filters"], "<f4")
    with target.open("wb") as file:
        _write_integers(file, _MAGIC, *(config[name] for name in _DIMENSIONS), _HALF_PRECISION, *filters.shape)
        file.write(filters.tobytes())
        _write_vocabulary(file)
        for name, tensor in weights_of(REPOSITORY):
            if name.startswith("model."):  # the output layer is the embedding again
                _write_tensor(file, name, tensor)


def _write_integers(file: BinaryIO, *values: int) -> None:
    file.write(struct.pack(f"<{len(values)}i", *values))


def _write_vocabulary(file: BinaryIO) -> None:
    """The publisher's file spells each byte as a printable character, and whisper.cpp wants the bytes."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    byte_of = {chr(byte): byte for byte in printable} | {chr(256 + at): byte for at, byte in enumerate(others)}
    vocabulary = json.loads(download(REPOSITORY, "vocab.json"))
    _write_integers(file, len(vocabulary))
    for token in sorted(vocabulary, key=vocabulary.get):
        _write_integers(file, len(token))
        file.write(bytes(byte_of[character] for character in token))


def _write_tensor(file: BinaryIO, name: str, tensor: np.ndarray) -> None:
    for old, new in _RENAMES.items():
        name = name.replace(old, new)
    is_half = tensor.ndim > 1 and "positional" not in name
    if ".conv" in name and name.endswith(".bias"):
        tensor = tensor.reshape(-1, 1)
    _write_integers(file, tensor.ndim, len(name), is_half, *reversed(tensor.shape))
    file.write(name.encode())
    file.write(tensor.astype("<f2" if is_half else "<f4").tobytes())
