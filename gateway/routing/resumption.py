"""Whether a broken stream can go on, at which upstreams, and in which of two ways. See docs/guides/resuming.md."""

from collections.abc import Callable
from dataclasses import dataclass

from gateway.config.schema import Routing
from gateway.core.call import Call
from gateway.core.errors import Fault
from gateway.core.jsonio import Json
from gateway.prices.price_list import price_in_file
from gateway.routing.backend import Member
from gateway.routing.failures import Failure
from gateway.routing.model_settings import apply_settings
from gateway.routing.policy import Candidate
from gateway.routing.splice import Delivered, Splice, needs_prefill, token_limits

# Each of these shapes the answer from its first token on, or makes it something other than one text.
_BEYOND_CONTINUING = (
    "best_of", "echo", "grammar", "guided_choice", "guided_grammar", "guided_json", "guided_regex", "json_schema",
    "models", "structured_outputs", "suffix",
)  # fmt: skip
_NOT_PLAIN_TEXT = ("audio", "function_call", "images", "refusal", "tool_calls")
_COMPARABLE = frozenset(("role", "content", "reasoning", "reasoning_content", "refusal", "tool_calls"))


@dataclass(frozen=True, slots=True)
class Resumption:
    call: Call
    delivered: Delivered
    broken: Candidate
    routing: Routing

    def ranks(self, breaks: list[Failure]) -> list[Callable[[Member], bool]]:
        """Tests for the upstreams to try, in order: those that continue, those that start again, those that broke.

        One that stalled is not asked again, since the client would wait as long once more.
        """
        broken = {failure.target.upstream for failure in breaks}
        stalled = {failure.target.upstream for failure in breaks if failure.error.fault is Fault.TIMEOUT}

        def is_untried(member: Member) -> bool:
            return member.candidate.upstream.name not in broken

        def is_usable(member: Member) -> bool:
            return self._is_allowed(member.candidate) and (self._continues_at(member) or self._may_repeat_at(member))

        return [
            lambda member: is_untried(member) and is_usable(member) and self._continues_at(member),
            lambda member: is_untried(member) and is_usable(member),
            lambda member: member.candidate.upstream.name not in stalled and is_usable(member),
        ]

    def splice_at(self, member: Member, max_bytes: int) -> Splice:
        return Splice(self.call, self.delivered, self._continues_at(member), max_bytes)

    def _is_allowed(self, candidate: Candidate) -> bool:
        if self.routing.resume == "any":
            return True
        model, upstream, settings = self.broken
        is_sibling = candidate.upstream.name == upstream.name or bool(
            upstream.pool and candidate.upstream.pool == upstream.pool
        )
        is_same_model = (is_sibling and candidate.model == model) or candidate.settings.name == settings.name
        leaves_the_building = upstream.private and not candidate.upstream.private
        starts_to_cost = _is_priced_in_file(candidate) and not _is_priced_in_file(self.broken)
        return is_same_model and not leaves_the_building and not starts_to_cost

    def _continues_at(self, member: Member) -> bool:
        if not all(self._is_continuable(self._body_at(each)) for each in (self.broken, member.candidate)):
            return False
        return not needs_prefill(self.call) or bool(member.backend.capability("prefill", member.candidate.settings))

    def _is_continuable(self, sent: Json) -> bool:
        call, delivered = self.call, self.delivered
        return (
            bool(delivered.text)
            and _can_be_continued(call)
            and not any(map(delivered.said.get, _NOT_PLAIN_TEXT))
            and not any(map(sent.get, _BEYOND_CONTINUING))
            and "response_format" not in call.operation.features(sent)
            and sent.get("tool_choice") in (None, "auto", "none")
            and all(limit > delivered.tokens for limit in token_limits(sent).values())
        )

    def _may_repeat_at(self, member: Member) -> bool:
        """Whether asking again is likely to give the same start, and the gateway can tell whether it does."""
        said, sent = self.delivered.said, self._body_at(member.candidate)
        calls = said.get("tool_calls", ())
        is_comparable = all(name in _COMPARABLE for name, value in said.items() if value) and all(
            "function" in call for call in calls
        )
        seed = sent.get("seed")
        is_deterministic = sent.get("temperature") == 0 or (seed is not None and seed != -1)  # -1 is "any"
        return is_comparable and (is_deterministic or not self.delivered.has_shown_text)

    def _body_at(self, candidate: Candidate) -> Json:
        return apply_settings(self.call, candidate)[0]


def _can_be_continued(call: Call) -> bool:
    if not needs_prefill(call):
        return type(call.body["prompt"]) is str
    # Upstreams differ in what they make of a final assistant message that the client did not ask to have continued.
    return call.wants_prefill or call.body["messages"][-1]["role"] != "assistant"


def _is_priced_in_file(candidate: Candidate) -> bool:
    price = price_in_file(candidate.upstream, candidate.model)
    return price is not None and not price.is_free
