"""Ends a log's seal, and may begin a new one: to change the key, to accept what `verify` found, or to switch off."""

from gateway.audit.seal.chain import Chain, Head
from gateway.audit.seal.format import SealKey
from gateway.audit.seal.sealing import Sealer
from gateway.audit.seal.store import SealStore
from gateway.core.errors import UserError


def require_no_gateway(store: SealStore) -> None:
    if store.living_runs():
        raise UserError("Nothing was changed: a gateway is using the log. Stop it first.")


def reseal(store: SealStore, key: SealKey, new_key: SealKey | None, node: str, problems: int) -> Head | None:
    """Returns the new head. If it is cut short, a gateway with the new key does the rest."""
    with store.writing():
        require_no_gateway(store)
        detail = {"old_head": str(Chain.require(store, key).head), "problems": problems, "sealed": bool(new_key)}
        store.remove_seal()
        store.add_event(node, "reseal", detail)
        if new_key is None:
            return None
        Chain.begin(store, new_key)
    Sealer(store, new_key).catch_up()
    return Chain.require(store, new_key).head
