"""Uploaded audio, and what is said in it in English."""

from gateway.operations.transcription import Transcription


class Translation(Transcription):
    path = "/audio/translations"
    plural = "translation"


OPERATION = Translation()
