"""The targets for batches: a damaged file, or damaged calls about a valid one. The batch then runs to its end."""

import asyncio
import codecs
import functools
from random import Random
from urllib.parse import quote_from_bytes

from msgspec import Struct

from gateway.batches.upload import ENDPOINTS
from gateway.core.jsonio import dumps, loads
from testbed.fuzz.mutation import Mutator, damage, words_in
from testbed.fuzz.relayed import form
from testbed.fuzz.replies import FAMILIES
from testbed.fuzz.requests import REQUESTS
from testbed.fuzz.rig import visit
from testbed.fuzz.traffic import reply_of, seeds_for

FILE = "file-to-be"  # stands for the id that the upload gets
_FIELDS = {"purpose": "batch", "expires_after[anchor]": "created_at", "expires_after[seconds]": "3600"}
_ORDER = {
    "input_file_id": FILE,
    "completion_window": "24h",
    "metadata": {"name": "nightly"},
    "output_expires_after": {"anchor": "created_at", "seconds": 3600},
}
_QUERY = b"limit=2&order=asc&purpose=batch&after=file-0"
_LINE_TOKENS = (b"\n", b"\r\n", b"\r", b" ", b"\x0c", codecs.BOM_UTF8, codecs.BOM_UTF16_LE, "\u2028".encode(), b"}{")
_GUARDS = {"guards": [{"name": "greetings", "pattern": "Hello", "action": "record", "mask": True}]}


class BatchJob(Struct):
    # As Latin-1.
    form: str
    content_type: str
    order: str
    query: str = ""
    settings: dict = {}

    def run(self):
        """Returns the last reply."""
        family = FAMILIES["openai"]

        def answer(path, sent):
            return reply_of(seeds_for(family, path, sent)[0])

        return visit([family.settings[0]], self.settings, answer, self._converse)

    async def _converse(self, ask):
        file = await ask("POST", "/v1/files", self.form.encode("latin-1"), {"Content-Type": self.content_type})
        for listing in ("files", "batches") if self.query else ():
            await ask("GET", f"/v1/{listing}?{self.query}")
            await ask("GET", f"/v1/{listing}/{self.query}")
        if file.status != 200:
            return file
        id = loads(file.body)["id"]
        served = await ask("POST", "/v1/batches", self.order.replace(FILE, id).encode("latin-1"))
        while served.status == 200 and (batch := loads(served.body))["status"] == "in_progress":
            await asyncio.sleep(0.1)
            served = await ask("GET", f"/v1/batches/{batch['id']}")
        if served.status == 200 and batch["status"] == "completed":
            results = []
            for output in filter(None, (batch["output_file_id"], batch["error_file_id"])):
                results += (await ask("GET", f"/v1/files/{output}/content")).body.decode().splitlines()
            names = {loads(result)["custom_id"] for result in results}
            assert len(names) == len(results) == batch["request_counts"]["total"], "not one result for each line"
        await ask("GET", f"/v1/files/{id}/content")
        return served


def damaged_file(random: Random):
    endpoint = random.choice(ENDPOINTS)
    lines = _lines(endpoint, random)
    at, roll = random.randrange(len(lines)), random.random()
    if roll < 0.4:
        lines[at]["body"] = _mutator().mutate(lines[at]["body"], random)
    elif roll < 0.7:
        lines[at] = _mutator().mutate(lines[at], random)
    data = random.choice((b"\n", b"\r\n")).join(map(dumps, lines))
    body, content_type = form(_FIELDS, damage(data, random, _LINE_TOKENS) if roll > 0.7 else data, random, False)
    order = dumps(_ORDER | {"endpoint": endpoint}).decode()
    case = BatchJob(body.decode("latin-1"), content_type, order, settings=random.choice(({}, _GUARDS)))
    return case, case.run


def damaged_calls(random: Random):
    data, order = b"\n".join(map(dumps, _lines(ENDPOINTS[0], random))), _ORDER | {"endpoint": ENDPOINTS[0]}
    damages_form = random.random() < 0.4
    body, content_type = form(_FIELDS, data, random, damages_form)
    sent = dumps(order if damages_form else _mutator().mutate(order, random))
    query = quote_from_bytes(damage(_QUERY, random, ("²".encode(), b"9" * 20, b"&", b"="))[:2000], "&=")
    case = BatchJob(body.decode("latin-1"), content_type, sent.decode("latin-1"), query)
    return case, case.run


def _lines(endpoint, random):
    bodies = random.choices(REQUESTS[endpoint], k=random.randint(1, 3))
    return [{"custom_id": f"c{at}", "method": "POST", "url": endpoint, "body": body} for at, body in enumerate(bodies)]


@functools.cache
def _mutator():
    seeds = [_ORDER, *(_lines(endpoint, Random(0)) for endpoint in ENDPOINTS), *REQUESTS[ENDPOINTS[0]]]
    return Mutator(seeds, words_in("batches/upload.py", "server/batch_api.py", "audit/end_users.py"))
