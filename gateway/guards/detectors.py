"""The built-in detectors. `python -m bench.false_alarms` shows what a change here does on real text."""

import re
from collections.abc import Callable, Iterator

from gateway.guards.patterns import compiled
from gateway.guards.texts import BETWEEN_NAME_AND_VALUE, LONGEST_MATCH, WINDOW


class Format:
    """RE2 rules most text out quickly. Python's engine, which can look around a match, goes on from RE2's first.

    So that it stays linear, every repetition in `shape` has a bound. So `shape` may match only the start of a
    secret: `whole` matches from the same place, and its last group is then what is masked. Where a match can start
    with only a few `initials`, Python's engine skips to them, which is many times faster than trying every place.
    """

    def __init__(
        self,
        shape: str,
        *,
        initials: str = "",
        before: str = "",
        after: str = "",
        whole: str | None = None,
        is_real: Callable[[bytes], object] = bool,
    ) -> None:
        self._sieve = compiled(shape)
        # As a lookahead, a candidate that fails its check does not hide one that overlaps it.
        candidate = f"{before}(?=({shape}){after})"
        self._candidates = re.compile((f"[{initials}](?<={candidate}.)" if initials else candidate).encode())
        self._whole = re.compile(whole.encode()) if whole else None
        self._is_real = is_real

    def spans_in(self, text: bytes, start: int = 0, end: int | None = None) -> Iterator[tuple[int, int]]:
        end = len(text) if end is None else end
        if first := self._sieve.search(text, start, end):
            for candidate in self._candidates.finditer(text, first.start(), end):
                if self._is_real(candidate[1]):
                    yield candidate.span(1)

    def secrets_in(self, text: bytes) -> Iterator[tuple[int, int]]:
        """What is to be masked, in a text of any size."""
        done = 0
        for window in range(0, len(text), WINDOW):
            for start, end in self.spans_in(text, window, min(window + WINDOW + LONGEST_MATCH, len(text))):
                if start < window + WINDOW and (start >= done or not self._whole):
                    whole = self._whole.match(text, start) if self._whole else None
                    start, done = whole.span(whole.lastindex or 0) if whole else (start, end)
                    yield start, done


# A word also starts after a URL's %3D or a terminal's colour code.
_WORD_START = r"(?:(?<![A-Za-z0-9])|(?<=%[0-9A-F]{2})|(?<=[\[;]\dm)|(?<=[\[;]\d\dm))"
_WORD_END = r"(?![A-Za-z0-9])"

# Each gives the shortest length, and matches the start of a longer token too.
_TOKENS = {
    "AWS": r"(?:AKIA|ASIA)[A-Z0-9]{16}(?:[^A-Za-z0-9]|$)|ABSK[A-Za-z0-9+/]{100}",
    "Bedrock": r"bedrock-api-key-[A-Za-z0-9+/]{28}",
    "OpenAI, Anthropic, OpenRouter": r"sk-(?:(?:proj|svcacct|admin|ant|or-v1)-[\w-]{20}|[A-Za-z0-9]{20})",
    "This gateway": r"sk-gw-[\w-]{40}",
    "Google": r"AIza[\w-]{35}|GOCSPX-[\w-]{28}|ya29\.[\w-]{30}|AQ\.Ab8RN6[\w-]{40}",
    "Azure": r"AccountKey=[A-Za-z0-9+/]{86}==|[A-Za-z0-9]{52}JQQJ9[A-Za-z0-9]{27}",
    "Entra": r"[\w.~-]{3}\dQ~[\w.~-]{31}",
    "GitHub": r"gh[pousr]_[A-Za-z0-9]{36}|github_pat_\w{40}",
    "GitLab": r"gl(?:pat|dt|rt|ptt|cbt|agent|oas)-[\w-]{20}",
    "Slack": r"xox[abeprs]-\d[A-Za-z0-9-]{10}|xapp-\d-[A-Za-z0-9-]{10}",
    "Slack's webhooks": r"hooks\.slack\.com/(?:services/T\w{8}|(?:services|triggers|workflows)/[A-Za-z0-9+/]{43})",
    "Stripe": r"[sr]k_(?:live|test)_[A-Za-z0-9]{16}|[sr]k_prod_[A-Za-z0-9]{10}|whsec_[A-Za-z0-9]{24}",
    "Hugging Face, Replicate": r"hf_[A-Za-z0-9]{30}|r8_[A-Za-z0-9]{30}",
    "Groq, xAI": r"gsk_[A-Za-z0-9]{40}|xai-[A-Za-z0-9]{40}",
    "npm, PyPI, Docker": r"npm_[A-Za-z0-9]{36}|pypi-AgE[\w-]{40}|dckr_[po]at_[\w-]{24}",
    "SendGrid, Shopify": r"SG\.[\w-]{22}\.[\w-]{43}|shp(?:at|ca|pa|ss)_[0-9a-f]{32}",
    "DigitalOcean, Vault, age": r"do[opr]_v1_[0-9a-f]{64}|hv[sb]\.[\w-]{24}|AGE-SECRET-KEY-1[A-Z0-9]{58}",
    "JSON Web Token": r"eyJ[\w-]{8,400}\.eyJ[\w-]{8}",
}
# The key that follows an AWS id, as in the file that the console hands out, has no form of its own.
_WHOLE_TOKEN = r"""(?:AKIA|ASIA)[A-Z0-9]{16}[\s,:;"']{1,9}[A-Za-z0-9+/]{40,}|[\w.+/=~-]*[\w+/=~-]"""
# Code that handles keys has the first line in quotes, with nothing after it.
_PRIVATE_KEY = r"""-----BEGIN [A-Z0-9 ]{0,20}PRIVATE KEY(?: BLOCK)?-----(?:[^"'`.]|$)|PuTTY-User-Key-File-\d: \w"""
# Up to its last line. One that was cut off, or is PuTTY's, goes on for as long as lines of base64 do.
_WHOLE_PRIVATE_KEY = (
    r"-----BEGIN [A-Z0-9 ]*-----(?:[^-]++|-(?!----))*+-----END [A-Z0-9 ]*-----"
    r"|[^\n]{0,60}(?:(?s:.{0,200}?)[A-Za-z0-9+/=]{40,}+)*+(?:\s[A-Za-z0-9+/=]+$)?"
)

# A secret without a form shows by its name.
_PASSWORD_NAME = r"(?i:pass(?:word|wd|phrase))"
_KEY_NAME = (
    r"(?i:(?:api|secret|access|openai|azure|auth|private|master|subscription|encryption|signing)[_-]?key|secret|token)"
)
_NO_CURSOR = r"(?i:(?<!next)(?<!next_)(?<!page)(?<!page_)(?<!continuation)(?<!continuation_))"
_IS_SET_TO = rf"""(?:["']?[ \t]{{0,9}}(?::=|=>|[=:])[ \t]{{0,9}}|{BETWEEN_NAME_AND_VALUE})"""
_KEY = rf"""(?:{_KEY_NAME}|_KEY){_IS_SET_TO}["']?[\w+/-]{{16,64}}\(?"""
_PASSWORD = (
    rf"""{_PASSWORD_NAME}{_IS_SET_TO}(?:"[^"\n]{{8,64}}"?|'[^'\n]{{8,64}}'?|[^\s"']{{8,64}}(?:[ \t]{{1,9}}[\w|=])?)"""
)
# `password=password` is so common that it is ruled out here, and not one at a time by `_is_secret`.
_NOT_HANDED_ON = rf"""(?!{_PASSWORD_NAME}{_IS_SET_TO}["']?[^\s"']{{0,59}}?(?i:passw))"""
_AWS_SECRET = rf"""(?i:secret_?access_?key){_IS_SET_TO}["']?[A-Za-z0-9+/]{{40}}"""
_WHOLE_ASSIGNMENT = (
    rf"""[\w-]+(?:{BETWEEN_NAME_AND_VALUE}(\S+)"""
    rf"""|{_IS_SET_TO}(?:"((?:\\"|[^"\n])++)|'([^'\n]+)|([^\s"'`]*[^\s"'`,;])))"""
)
_PARTS_OF_ASSIGNMENT = re.compile(rf"""([\w-]+)({_IS_SET_TO})(["']?)(.*)""".encode())
_NOT_A_PASSWORD = re.compile(
    rb"[$%{<(\[/~+,;)*`&\\-]|.*(?:\{\{|\$\{)"  # a variable, a path or a template
    rb"|.*(?:\w[(\[]|::|[,;:)\]}]$)|[A-Za-z_]\w*(?:\.[A-Za-z_]+)+$|[a-z_]+=$"  # code
    rb"|.*(?:[^\x00-\x7f]|(?i:pass|pwd))"  # a label
    rb"|(?i:required|optional|undefined|incorrect|disabled|changeme|postgres)$"  # a state or a default
)
_URL_PASSWORD = r"://[\w.%+-]{0,64}:[\w.%+!*~=-]{6,128}@\w"
_PLACEHOLDER = re.compile(rb"passw|secret|redacted|example|your|xxx|\*\*\*|\.\.\.", re.IGNORECASE)

_SHORTEST_PASSWORD = 8
_CAMEL_CASE = re.compile(rb"[a-z]*(?:[A-Z][a-z]{2,}|Id|Of|To|In|Is)+")

_NOT_DOMAINS = frozenset(
    b"png jpg jpeg gif svg webp js ts css json html txt py service socket target timer mount slice".split()
)

# The starts of the large networks' numbers, with their lengths.
_CARD_NETWORKS = re.compile(
    rb"4\d{15}(?:\d{3})?"  # Visa
    rb"|(?:5[1-5]\d\d|222[1-9]|22[3-9]\d|2[3-6]\d\d|27[01]\d|2720|220[0-4])\d{12}"  # Mastercard, Mir
    rb"|3[47]\d{13}"  # American Express
    rb"|3(?:0[0-5]|[689]\d)\d{11}"  # Diners Club
    rb"|(?:6011|64[4-9]\d|6[25]\d\d|352[89]|35[3-8]\d)\d{12}(?:\d{3})?"  # Discover, UnionPay, JCB
)
_DOUBLED = bytes.maketrans(b"0123456789", b"0246813579")

_IBAN_COUNTRIES = {
    15: "NO", 16: "BE", 18: "DK FI FK FO GL NL SD", 19: "MK SI", 20: "AT BA EE KZ LT LU MN XK", 21: "CH HR LI LV",
    22: "BG BH CR DE GB GE IE ME RS VA", 23: "AE GI IL IQ OM SO TL", 24: "AD CZ ES MD PK RO SA SE SK TN VG",
    25: "LY PT ST", 26: "IS TR", 27: "BI DJ FR GR IT MC MR SM", 28: "AL AZ BY CY DO GT HN HU LB NI PL SV",
    29: "BR EG PS QA UA", 30: "JO KW MU YE", 31: "MT SC", 32: "LC", 33: "RU",
}  # fmt: skip
_LETTERS_AS_NUMBERS = {ord("A") + number: str(10 + number) for number in range(26)}


def _iban_shapes() -> Iterator[str]:
    """In one word, or in groups of four."""
    for length, countries in _IBAN_COUNTRIES.items():
        groups, left = divmod(length - 4, 4)
        last_group = f" ?[A-Z0-9]{{{left}}}" if left else ""
        yield rf"(?:{countries.replace(' ', '|')})\d\d(?: ?[A-Z0-9]{{4}}){{{groups}}}{last_group}"


def _is_secret(assignment: bytes) -> bool:
    parts = _PARTS_OF_ASSIGNMENT.match(assignment)
    assert parts
    name, sign, quote, value = parts.groups()
    is_variable = name.isupper() and b" " not in sign  # of the environment, whose values need no quotes
    is_literal = bool(quote) or is_variable or b"\0" in sign
    if not name.lower().startswith(b"pass"):
        is_generated = _is_generated(value, name.isupper() and name != b"_KEY", is_literal)
        is_code = not is_literal and re.search(rb"(?i)key|token|\($", value)
        return is_generated and not is_code and not _PLACEHOLDER.search(value)
    value, *more_words = value.removesuffix(quote).split() or [b""]
    if len(value) < _SHORTEST_PASSWORD and not (quote and is_variable):
        return False
    is_random = is_literal and _is_generated(value, is_likely=False, is_literal=False)  # whatever symbols it has
    if _PLACEHOLDER.search(value) or (_NOT_A_PASSWORD.match(value) and not is_random):
        return False
    if more_words and not is_variable:  # prose, unless the first word is none
        return not quote and _is_generated(value, is_likely=True, is_literal=False)
    is_identifier = re.fullmatch(rb"[A-Za-z_]+\d*", value) and (b"=" in sign or b"_" in value)
    return is_literal or not is_identifier


def _is_generated(value: bytes, is_likely: bool, is_literal: bool) -> bool:
    """As opposed to words or a name in code, such as `sha256sum_of_file`."""
    if len(re.findall(rb"\d[A-Za-z]", value)) >= (1 if is_likely else 2):
        return True
    has_random_case = len(re.findall(rb"[a-z][A-Z]", value)) > len(value) / 6 and not _CAMEL_CASE.fullmatch(value)
    return is_literal and has_random_case


def _is_real_password(url: bytes) -> bool:
    return not _PLACEHOLDER.search(url.rpartition(b":")[2])


def _is_address(address: bytes) -> bool:
    name, _, domain = address.lower().partition(b"@")
    return name != b"git" and domain.rpartition(b".")[2] not in _NOT_DOMAINS


def _is_card(written: bytes) -> bool:
    digits = written.translate(None, b" -")
    luhn_sum = sum(digits[::-2]) + sum(digits[-2::-2].translate(_DOUBLED)) - ord("0") * len(digits)
    return luhn_sum % 10 == 0 and bool(_CARD_NETWORKS.fullmatch(digits))


def _is_iban(written: bytes) -> bool:
    iban = written.decode().replace(" ", "").upper()
    return int((iban[4:] + iban[:4]).translate(_LETTERS_AS_NUMBERS)) % 97 == 1


BUILT_IN: dict[str, tuple[Format, ...]] = {
    "secrets": (
        Format("|".join(_TOKENS.values()), before=_WORD_START, whole=_WHOLE_TOKEN),
        Format(_AWS_SECRET, whole=_WHOLE_ASSIGNMENT),
        Format(_PRIVATE_KEY, whole=_WHOLE_PRIVATE_KEY),
        Format(_KEY, initials="AEMOPSTaemopst_", before=_NO_CURSOR, whole=_WHOLE_ASSIGNMENT, is_real=_is_secret),
        Format(_PASSWORD, initials="Pp", before=_NOT_HANDED_ON, whole=_WHOLE_ASSIGNMENT, is_real=_is_secret),
        Format(_URL_PASSWORD, whole=r"://[^:]*:([^\s/\"'`]+)@", is_real=_is_real_password),
    ),
    "email": (
        Format(
            r"[\w.%+-]{0,63}(?:\w|[^\x00-\x7f])@(?:(?:[A-Za-z0-9-]|[^\x00-\x7f]){1,63}\.){1,6}[A-Za-z]{2,24}",
            before=r"(?<![\w.%+-])(?<!://)",
            after=r"(?![\w(]|\.\w)",
            is_real=_is_address,
        ),
    ),
    "card": (
        Format(
            r"[2-6]\d{3}(?:\d{10,15}|(?:[ -]\d{4}){3}|[ -]\d{6}[ -]\d{4,5})",
            # Not within a word, a decimal number or a row of four-digit numbers.
            before=r"(?<![A-Za-z0-9])(?<!\d\.)(?!(?<=\d{4} )(?:\d{4} ){4}\d{4})",
            after=rf"{_WORD_END}(?!\.\d)",
            is_real=_is_card,
        ),
    ),
    "iban": (Format(f"(?i:{'|'.join(_iban_shapes())})", before=_WORD_START, after=_WORD_END, is_real=_is_iban),),
}
