import json

import pytest

from gateway.core.call import Call
from gateway.core.encoded_messages import EncodedMessages, snapshots_of
from gateway.core.jsonio import dumps

EDITS = {
    "none": lambda messages: None,
    "a text": lambda messages: messages[0].update(content="changed"),
    "a field's name": lambda messages: messages[0].update(text=messages[0].pop("content")),
    "a part": lambda messages: messages[1]["content"][0].update(text="changed"),
    "one more": lambda messages: messages.append({"role": "user", "content": "more"}),
    "the order": lambda messages: messages.reverse(),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_messages_are_sent_as_they_are_after_an_edit_in_place(edit):
    messages = [
        {"role": "system", "content": "Be brief"},
        {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
    ]
    call = Call("chat", {"model": "m", "messages": messages})
    call.encoded_messages = EncodedMessages(snapshots_of(messages), list(map(dumps, messages)))
    edit(messages)
    assert json.loads(call.encode(call.body)) == call.body
