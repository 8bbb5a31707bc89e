"""What the tests of the audio and image routes share."""

import hashlib
import io
import json
import wave
from pathlib import Path

from aiohttp import FormData

# "Good morning. How are you today?", spoken by espeak-ng.
HELLO_WAV = Path(__file__).with_name("hello.wav").read_bytes()


def silence(seconds):
    file = io.BytesIO()
    with wave.open(file, "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(16_000 * seconds))
    return file.getvalue()


def described(data, media_type):
    return {"media_type": media_type, "size": len(data), "sha256": hashlib.sha256(data).hexdigest()}


def form(audio=HELLO_WAV, **fields):
    data = FormData(fields)
    data.add_field("file", io.BytesIO(audio), filename="a.wav", content_type="audio/wav")
    return data


def logged_parts(row):
    """The content of each choice in a row's reply."""
    return [choice["message"]["content"] for choice in json.loads(row["response_json"])["choices"]]


def logged_prompt(gateway, row):
    return gateway.sql("SELECT text FROM messages WHERE request_id = ?", row["id"])[0]["text"]


def all_stored(gateway):
    return b"".join(path.read_bytes() for path in gateway.folder.glob("gateway.db*"))
