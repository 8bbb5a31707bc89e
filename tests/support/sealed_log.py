"""A sealed log in either store."""

import asyncio
import re

from click.testing import CliRunner

from gateway.audit.commit import open_committer
from gateway.audit.seal.format import SealKey
from gateway.audit.seal.sealing import Sealer
from gateway.audit.seal.tables import SealTables
from gateway.audit.upkeep.erasure import erase
from gateway.audit.upkeep.retention import prune
from gateway.cli import main
from gateway.config.schema import Audit
from tests.support.stores import AnyLog

KEY = "0123456789abcdef" * 4


class SealedLog(AnyLog):
    async def open(self, node="test", key=KEY):
        self.committer = await open_committer(Audit(database=self.database, seal_key=key), node)
        return self

    async def seal(self):
        await super().maintain(lambda db: Sealer(SealTables(db), SealKey(KEY)).catch_up())

    async def maintain(self, work, *arguments):
        return await super().maintain(work, *arguments, **({"seal_key": KEY} if work in (erase, prune) else {}))

    async def command(self, *arguments, key=KEY, new_key=None):
        """In this process. Returns the exit code and all output."""
        variables = {"GATEWAY_SEAL_KEY": key, "GATEWAY_NEW_SEAL_KEY": new_key}
        arguments = [*map(str, arguments), "--database", str(self.location)]
        done = await asyncio.to_thread(CliRunner().invoke, main, arguments, env=variables, catch_exceptions=False)
        assert KEY not in done.output
        return done.exit_code, done.output

    async def intact(self, *arguments, unsealed=0, **options):
        code, output = await self.command("verify", *arguments, **options)
        assert code == 0 and f"Not yet sealed: {unsealed} recent" in output, output
        return output

    async def head(self):
        return (await self.intact()).splitlines()[-1]

    async def problems(self, *arguments):
        code, output = await self.command("verify", *arguments)
        assert code == 1, output
        return re.split("The seal began", output)[0]
