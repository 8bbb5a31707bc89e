"""The file's guards, as a rule of the pipeline."""

from gateway.audit.masks import Masker
from gateway.audit.record import Record
from gateway.config.schema import Config
from gateway.core.call import Call
from gateway.guards.inspector import Inspector
from gateway.pipeline.features import Feature
from gateway.pipeline.request import Request


class Guarding(Feature):
    _inspector = Inspector(())

    def configure(self, config: Config) -> None:
        if config.guards != self._inspector.guards:  # unchanged ones keep their memory of what they have searched
            self._inspector = Inspector(config.guards)

    def masker_for(self, record: Record) -> Masker | None:
        key = record.replayed_key
        return self._inspector.masker_for(*((key.name, key.team) if key else (record.key_name, record.team)))

    async def apply(self, request: Request, call: Call) -> None:
        await request.meter.apply_in_turn()
        await self._inspector.apply(call, request.record.replayed_key or request.principal.key, request.recorder)
