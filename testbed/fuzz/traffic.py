"""The targets that go through the whole gateway: a damaged request, or a valid one with damaged replies."""

import functools
import gzip
import zlib
from collections import Counter
from random import Random

from msgspec import Struct

from gateway.core.jsonio import dumps
from gateway.server.body import zstd
from testbed.fuzz.mutation import Mutator, cut_up, damage, words_in
from testbed.fuzz.replies import FAMILIES, Family, Seed
from testbed.fuzz.requests import REQUESTS
from testbed.fuzz.rig import Reply, Served, serve

SSE_TOKENS = (b"data:", b"data: ", b"event: error\n", b"id:", b":", b"\n", b"\r\n", b"[DONE]", b'"', b"\\", b"{", b"}")
# A frame's start, an empty frame, and one that is to be skipped.
_ZSTD_TOKENS = (b"\x28\xb5\x2f\xfd", zstd.compress(b""), b"\x50\x2a\x4d\x18\1\0\0\0a", b"\xff" * 4)
_NOT_FOUND = Seed({"error": "Not found"}, status=404)
_STATUSES = (100, 201, 204, 301, 400, 401, 403, 404, 413, 422, 429, 498, 500, 501, 503, 529, 999)
_HEADERS = {
    "Content-Type": ("application/json", "text/event-stream", "text/html", ""),
    "Retry-After": ("1", "1e999", "²", "-1", "Wed, 21 Oct 2015 07:28:00 GMT", "1 Jan 99999 00:00 +9999", "\udcff"),
    "x-prompt-tokens": ("3", "٣", "²", "9" * 5000),
}
# A chat reaches most of the code.
_ROUTE_WEIGHTS = dict.fromkeys(REQUESTS, 1) | {"/v1/chat/completions": 5, "/v1/responses": 4, "/v1/messages": 5}


class Traffic(Struct):
    """One request, and what the upstreams send for it."""

    upstreams: list[dict]
    route: str
    body: str  # as Latin-1
    replies: dict[str, list[Reply]] = {}  # by path, in order
    headers: dict[str, str] = {}
    settings: dict = {}

    def run(self, invent=None) -> Served:
        answer = answers_from(self.replies, invent)
        return serve(self.upstreams, self.route, self.body.encode("latin-1"), answer, self.headers, self.settings)


def answers_from(replies: dict[str, list[Reply]], invent=None):
    """`invent(path, body)` gives the replies that are not there yet, and they are kept."""
    asked = Counter()

    def answer(path, body):
        waiting = replies.setdefault(path, [])
        if asked[path] == len(waiting):
            waiting.append(invent(path, body) if invent else reply_of(_NOT_FOUND))
        asked[path] += 1
        return waiting[asked[path] - 1]

    return answer


def reply_of(seed: Seed) -> Reply:
    headers = {"Content-Type": "text/event-stream" if seed.is_stream else "application/json"}
    return Reply([read.decode("latin-1") for read in seed.encode(seed.value)], seed.status, headers)


def seeds_for(family: Family, path: str, body: bytes) -> list[Seed]:
    """The valid replies to a call: streams if it asks for one, where the route has both kinds."""
    seeds = next((seeds for end, seeds in family.routes.items() if path.endswith(end)), [_NOT_FOUND])
    return [seed for seed in seeds if seed.is_stream == (b'"stream":true' in body)] or seeds


def damaged_request(route: str, random: Random):
    """The upstream may refuse it, so that the repairs get to see it too."""
    family = random.choice(list(FAMILIES.values()))
    body = dumps(request_mutator().mutate(_request(route, random), random))
    if random.random() < 0.05:
        body = damage(body, random)

    def invent(path, sent):
        is_refused = sent and random.random() < 0.3
        reply = reply_of(random.choice(family.refusals if is_refused else seeds_for(family, path, sent)))
        return _broken_off(reply, random) if sent and random.random() < 0.2 else reply

    case = Traffic([random.choice(family.settings)], route, body.decode("latin-1"))
    return case, functools.partial(case.run, invent)


def damaged_replies(name: str, random: Random):
    family = FAMILIES[name]
    route = random.choice(family.usual_routes) if family.usual_routes and random.random() < 0.5 else any_route(random)
    case = Traffic([random.choice(family.settings)], route, dumps(_request(route, random)).decode("latin-1"))
    # Most runs leave the lookups alone, since a failed one ends the run early.
    spares_lookups = random.random() < 0.7

    def invent(path, sent):
        is_lookup = path.endswith("/show") or not (sent or path.endswith(("/p1", "/stream")))
        seed = random.choice(seeds_for(family, path, sent))
        if random.random() < (0.3 if not is_lookup else 1 if spares_lookups else 0.6):
            return reply_of(seed)
        return _damaged(name, random.choice(family.refusals) if random.random() < 0.15 else seed, random)

    return case, functools.partial(case.run, invent)


def resumed_stream(random: Random):
    """Streams break off, and an upstream of any type goes on from there. Either part may be damaged."""
    names, route = random.choices(list(FAMILIES), k=2), any_route(random)
    upstreams = [
        random.choice(FAMILIES[name].settings) | {"url": f"http://127.0.0.1:9/{name}"} for name in dict.fromkeys(names)
    ]
    body = _request(route, random) | {"stream": True, "temperature": 0}
    breaks_left = random.choice((1, 1, 2))

    def invent(path, sent):
        nonlocal breaks_left
        name = next((name for name in names if path.startswith(f"/{name}/")), "replicate")
        seed = random.choice(seeds_for(FAMILIES[name], path, sent))
        if not seed.is_stream:
            return reply_of(seed)
        reply = _damaged(name, seed, random) if random.random() < 0.6 else reply_of(seed)
        breaks_left -= 1
        return _broken_off(reply, random) if breaks_left >= 0 else reply

    case = Traffic(upstreams, route, dumps(body).decode("latin-1"))
    return case, functools.partial(case.run, invent)


def compressed_request(random: Random):
    """In one frame or several. Some expand past the limit."""
    encoding = random.choice(("zstd", "zstd", "zstd", "gzip", "deflate"))
    compress = {"zstd": zstd.compress, "gzip": functools.partial(gzip.compress, mtime=0), "deflate": zlib.compress}
    route, family = any_route(random), FAMILIES["openai"]
    plain = dumps(_request(route, random)) + b" " * random.choice((0, 0, 0, 5000, 2**20, 2**23))
    body = b"".join(map(compress[encoding], cut_up(plain, random) if encoding == "zstd" else [plain]))
    body = damage(body, random, _ZSTD_TOKENS) if random.random() < 0.8 else body
    headers, settings = {"Content-Encoding": encoding}, {"limits": {"max_body_mb": 2}}
    case = Traffic([family.settings[0]], route, body.decode("latin-1"), headers=headers, settings=settings)
    return case, functools.partial(case.run, lambda path, sent: reply_of(seeds_for(family, path, sent)[0]))


def any_route(random):
    return random.choices(list(_ROUTE_WEIGHTS), list(_ROUTE_WEIGHTS.values()))[0]


def _request(route, random):
    return random.choice(REQUESTS[route]) | {"stream": random.random() < 0.6}


def _broken_off(reply, random):
    return Reply(reply.reads[: random.randint(0, len(reply.reads))], reply.status, reply.headers, is_cut=True)


def _damaged(name, seed, random):
    return damaged_reply(seed, _reply_mutator(name), random)


def damaged_reply(seed: Seed, mutator: Mutator, random: Random) -> Reply:
    value = mutator.mutate(seed.value, random) if random.random() < 0.9 else seed.value
    reply = reply_of(seed._replace(value=[value] if seed.is_stream and type(value) is not list else value))
    if random.random() < 0.3:
        data = "".join(reply.reads).encode("latin-1")
        data = damage(data, random, SSE_TOKENS) if random.random() < 0.4 else data
        reply.reads = [read.decode("latin-1") for read in cut_up(data, random)]
    if random.random() < 0.05:
        reply.status = random.choice(_STATUSES)
    if random.random() < 0.1:
        header = random.choice(list(_HEADERS))
        reply.headers[header] = random.choice(_HEADERS[header])
    return reply


@functools.cache
def request_mutator(max_repeats=2000):
    seeds = [body for bodies in REQUESTS.values() for body in bodies]
    words = words_in("dialects/**/*.py", "core/validate.py", "upstreams/**/*.py", "prompts/*.py")
    return Mutator(seeds, words, max_repeats)


@functools.cache
def _reply_mutator(name):
    family = FAMILIES[name]
    seeds = [seed.value for seeds in (*family.routes.values(), family.refusals) for seed in seeds]
    return Mutator(seeds, words_in("core/*.py", *family.sources))
