"""Whatever happens to a log, a search through its index finds what reading all of it finds."""

import json
import random

import pytest

from gateway.audit.reading.filters import Filters
from gateway.audit.reading.requests import request_page
from gateway.audit.search import building, finding
from gateway.audit.search.folding import fold
from gateway.audit.upkeep.erasure import Subject, erase
from gateway.audit.upkeep.retention import prune
from gateway.config.schema import Audit
from tests.support.audit_log import record
from tests.support.stores import AnyLog

SYLLABLES = ["ka", "Ro", "ß", "İ", "Σ", "e\u0301", "\ufb01", "合同", "한", "\u2019", "7", "%", "_", '"', "🙂", "\u00ad"]
SPACES = [" ", " ", "\n", "\u00a0", "  \t"]
USERS = ["ann", "bob", "cat", "dan"]


class History:
    """Makes things happen to a log, and remembers what each request says."""

    def __init__(self, log, chance):
        self.log, self.chance = log, chance
        self.words = ["".join(chance.choices(SYLLABLES, k=4)) for _ in range(150)]
        self.chats = {user: [self.sentence()] for user in USERS}
        self.records, self.running, self.content, self.errors = [], [], {}, {}

    def sentence(self):
        words = self.chance.choices(self.words, k=self.chance.choice([1, 3, 30]))
        return "".join(word + self.chance.choice(SPACES) for word in words)

    async def talk(self):
        started = []
        for user in self.chance.choices(USERS, k=self.chance.randint(3, 20)):
            kept = self.chats[self.chance.choice([user] * 9 + USERS)][: self.chance.choice([1, 6, 6])]
            texts = self.chats[user] = [*kept, self.sentence()]
            age = self.chance.choice([0, 0, 0, 6, 20]) if len(self.records) < 40 else 0
            started.append(record(*texts, reply=self.sentence(), end_user=user, outcome="running", days_ago=age))
            self.content[started[-1].id] = list(texts)
        await self.log.write(*started)
        self.records += started
        self.running += started
        await self.end([each for each in started if self.chance.random() < 0.8 or len(self.records) < 60])

    async def end(self, ending=None):
        ending = self.running[::2] if ending is None else ending
        for each in ending:
            each.outcome = "ok"
            self.running.remove(each)
            if each.id in self.content:
                self.content[each.id].append(json.loads(each.reply_json)["choices"][0]["message"]["content"])
        await self.log.write(*ending)

    async def correct(self):
        each = self.chance.choice([each for each in self.records if each not in self.running])
        each.outcome, each.error = "cancelled", self.chance.choice(self.words)
        self.errors[each.id] = each.error
        await self.log.write(each)

    async def index(self):
        await self.log.index()

    async def erase(self):
        subjects = [Subject("user", self.chance.choice(USERS)), Subject("request", self.chance.choice(self.records).id)]
        await self.log.maintain(erase, self.chance.choice(subjects), "test", 5)
        self._forget_deleted()

    async def prune(self):
        await self.log.maintain(prune, Audit(keep_days=10, keep_bodies_days=self.chance.choice([5, 10])), "test")
        self._forget_deleted()

    def _forget_deleted(self):
        has_content = dict(self.log.query("SELECT id, request_json IS NOT NULL FROM requests"))
        self.records = [each for each in self.records if each.id in has_content]
        self.content = {id: texts for id, texts in self.content.items() if has_content.get(id)}

    async def check(self):
        text = self.chance.choice(self.chance.choice(list(self.content.values()) or [self.words]))
        start = self.chance.randrange(len(text))
        for wanted in (self.chance.choice(self.words).upper(), text[start : start + 80], *[*self.errors.values()][-1:]):
            needle = fold(wanted)
            if needle:
                page = await self.log.read(request_page, Filters(text=wanted), 1000)
                expected = [each.id for each in self.records if any(needle in fold(said) for said in self._said(each))]
                assert [row["id"] for row in reversed(page.rows)] == expected, wanted

    def _said(self, each):
        return [each.id, *self.content.get(each.id, ()), self.errors.get(each.id, "")]


@pytest.fixture(params=["sqlite", "postgres"])
async def log(request, tmp_path, postgres, monkeypatch):
    monkeypatch.setattr(finding, "_FEW_REQUESTS", 0)
    monkeypatch.setattr(building, "_MOST_REQUESTS", 15)
    monkeypatch.setattr(building, "SLOT_BYTES", 400)
    opened = await AnyLog(tmp_path / "gateway.db" if request.param == "sqlite" else postgres.create_database()).open()
    yield opened
    await opened.close()


async def test_late_ends_corrections_erasure_and_retention_in_any_order(log):
    history = History(log, random.Random(2))
    steps = [history.talk, history.index] * 6 + [history.end, history.correct, history.erase, history.prune] * 2
    history.chance.shuffle(steps)
    for step in [history.talk] * 3 + steps:
        await step()
        await history.check()
