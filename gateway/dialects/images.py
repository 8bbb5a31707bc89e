"""OpenAI's route for making images."""

from gateway.dialects.passthrough import PassthroughDialect


class Generations(PassthroughDialect):
    kind = "image_generation"
    repeated_fields = ("prompt",)
    text_fields = ("prompt", "negative_prompt")
    has_media = True
