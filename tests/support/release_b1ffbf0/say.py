from gateway.core.call import text_of
from gateway.upstreams.base import Adapter
from gateway.upstreams.http import parse_object, read_body


class Say(Adapter):
    def cannot(self, kind, features, model):
        return kind if kind != "chat" else min(features, default=None)

    async def answer(self, exchange):
        body = exchange.body
        exchange.dropped += body.keys() - {"model", "messages", "stream", "stream_options"}
        text = "\n".join(f"{message['role']}: {text_of(message)}" for message in body["messages"])
        async with await self.http.post("/say", {"text": text}, exchange) as response:
            if response.status != 200:
                raise await self.http.refusal(response)
            said = parse_object(await read_body(response, exchange.max_bytes))
        exchange.set_reply({"choices": [{"message": {"content": said.get("text")}}]})
