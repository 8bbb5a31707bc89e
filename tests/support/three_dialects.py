"""One conversation, held through the official SDKs in chat, Messages or Responses."""

from dataclasses import dataclass

import anthropic
import openai

from testbed.harness import TRUSTING_NOBODY, openai_client

DIALECTS = ("chat", "messages", "responses")
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}


@dataclass
class Turn:
    text: str
    reasoning: str
    call_ids: list
    ending: str


class Conversation:
    """Like a plain agent, it sends back only the fields that its API defines, and a chat's reasoning."""

    def __init__(self, url, dialect, stream=False, tools=False):
        self.url, self.dialect, self.stream, self.tools = url, dialect, stream, tools
        self.history = [{"role": "user", "content": "What is the capital of France?"}]

    async def ask(self, model):
        if self.dialect == "messages":
            options = {"max_retries": 0, "http_client": anthropic.DefaultAsyncHttpxClient(verify=TRUSTING_NOBODY)}
            async with anthropic.AsyncAnthropic(base_url=self.url, api_key="unused", **options) as client:
                return await self._messages(client.messages, model)
        async with openai_client(self.url) as client:
            if self.dialect == "chat":
                return await self._chat(client.chat.completions, model)
            return await self._responses(client.responses, model)

    def add_result(self, call_id, remark):
        if self.dialect == "messages":
            result = {"type": "tool_result", "tool_use_id": call_id, "content": "Sunny"}
            self.history.append({"role": "user", "content": [result, {"type": "text", "text": remark}]})
        elif self.dialect == "chat":
            self.history.append({"role": "tool", "tool_call_id": call_id, "content": "Sunny"})
            self.history.append({"role": "user", "content": remark})
        else:
            self.history.append({"type": "function_call_output", "call_id": call_id, "output": "Sunny"})
            self.history.append({"role": "developer", "content": remark})

    async def _chat(self, api, model):
        fields = {"model": model, "messages": self.history, "max_completion_tokens": 99, "store": False}
        if self.tools:
            fields["tools"] = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
        if self.stream:
            state = openai.lib.streaming.chat.ChatCompletionStreamState()
            async for chunk in await api.create(stream=True, **fields):
                chunk.choices[0].delta.model_extra.pop("content_parts", None)
                state.handle_chunk(chunk)
            choice = state.current_completion_snapshot.choices[0]
        else:
            choice = (await api.create(**fields)).choices[0]
        said = choice.message.to_dict()
        reasoning = {name: said[name] for name in ("reasoning", "reasoning_content") if name in said}
        calls = [
            {"id": call.id, "type": "function", "function": {"name": "weather", "arguments": call.function.arguments}}
            for call in choice.message.tool_calls or ()
        ]
        message = {"role": "assistant", "content": said.get("content"), "refusal": None} | reasoning
        self.history.append(message | ({"tool_calls": calls} if calls else {}))
        text = said.get("content") or ""
        return Turn(text, "".join(reasoning.values()), [call["id"] for call in calls], choice.finish_reason)

    async def _messages(self, api, model):
        fields = {"model": model, "messages": self.history, "max_tokens": 99}
        if self.tools:
            fields["tools"] = [{"name": "weather", "input_schema": SCHEMA}]
        if self.stream:
            async with api.stream(**fields) as stream:
                reply = await stream.get_final_message()
        else:
            reply = await api.create(**fields)
        blocks = [block.to_dict() for block in reply.content]
        self.history.append({"role": "assistant", "content": blocks})
        text, reasoning = ("".join(block.get(name, "") for block in blocks) for name in ("text", "thinking"))
        return Turn(text, reasoning, [block["id"] for block in blocks if "id" in block], reply.stop_reason)

    async def _responses(self, api, model):
        fields = {"model": model, "input": self.history, "max_output_tokens": 99}
        if self.tools:
            fields["tools"] = [{"type": "function", "name": "weather", "parameters": SCHEMA, "strict": False}]
        if self.stream:
            reply = [event async for event in await api.create(stream=True, **fields)][-1].response
        else:
            reply = await api.create(**fields)
        self.history += [item.to_dict() for item in reply.output]
        reasoning = "".join(part.text for item in reply.output if item.type == "reasoning" for part in item.content)
        calls = [item.call_id for item in reply.output if item.type == "function_call"]
        ending = reply.incomplete_details.reason if reply.incomplete_details else reply.status
        return Turn(reply.output_text, reasoning, calls, ending)
