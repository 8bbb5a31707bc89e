"""Validation against OpenAI's published schemas, where a copy of them is at hand."""

import functools

import jsonschema

from tests.support import recordings


@functools.cache
def _validator(name):
    return jsonschema.Draft202012Validator({"$ref": f"#/$defs/{name}", **recordings.load("openai/schemas.json")})


def validate(name, value):
    """Call it after a test's other assertions: without the schemas it skips the rest of the test."""
    _validator(name).validate(value)
