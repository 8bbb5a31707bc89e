"""A sealed log in either store."""

import asyncio
import re

from click.testing import CliRunner

from gateway.audit.opening import open_committer, open_seal_store, open_upkeep
from gateway.audit.seal.format import SealKey
from gateway.audit.seal.sealing import Sealer
from gateway.cli import main
from gateway.config.schema import Audit
from tests.support.stores import AnyLog

KEY = "0123456789abcdef" * 4


class SealedLog(AnyLog):
    async def open(self, node="test", key=KEY):
        self.committer = await open_committer(Audit(database=self.database, seal_key=key), node)
        return self

    async def seal(self):
        def work():
            with open_seal_store(self.database) as store:
                Sealer(store, SealKey(KEY)).catch_up()

        await asyncio.to_thread(work)

    async def maintain(self, method, *arguments):
        return await asyncio.to_thread(getattr(open_upkeep(self.database, seal_key=KEY), method), *arguments)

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
