from gateway.core.call import Call
from gateway.core.fields import STRING, expect
from gateway.dialects.base import Dialect


class Ask(Dialect):
    def parse(self, body, callable_models):
        messages = [{"role": "user", "content": expect(body.get("question"), STRING, "question")}]
        inner = {"model": expect(body.get("model"), STRING, "model"), "messages": messages}
        return Call("chat", inner, dropped=sorted(body.keys() - {"model", "question"}))

    def reply(self, reply):
        return {"answer": reply["choices"][0]["message"]["content"]}
