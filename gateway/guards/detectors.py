"""The built-in detectors. `python -m bench.false_alarms` shows what a change here does on real text."""

import re
from collections.abc import Callable, Iterator

from gateway.guards.patterns import compiled


class Format:
    """RE2 rules most text out quickly. Python's engine, which can look around a match, goes on from RE2's first.

    So that it stays linear, every repetition in `shape` has a bound.
    """

    def __init__(
        self, shape: str, *, before: str = "", after: str = "", is_real: Callable[[bytes], object] = bool
    ) -> None:
        self._sieve = compiled(shape)
        # As a lookahead, a candidate that fails its check does not hide one that overlaps it.
        self._candidates = re.compile(f"{before}(?=({shape}){after})".encode())
        self._is_real = is_real

    def spans_in(self, text: bytes) -> Iterator[tuple[int, int]]:
        if first := self._sieve.search(text):
            for candidate in self._candidates.finditer(text, first.start()):
                if self._is_real(candidate[1]):
                    yield candidate.span(1)


# A word also starts after a URL's %3D or a terminal's colour code.
_WORD_START = r"(?:(?<![A-Za-z0-9])|(?<=%[0-9A-F]{2})|(?<=[\[;]\dm)|(?<=[\[;]\d\dm))"
_WORD_END = r"(?![A-Za-z0-9])"

# Each gives the shortest length, and matches the start of a longer token too.
_TOKENS = {
    "AWS": r"(?:AKIA|ASIA)[A-Z0-9]{16}(?:[^A-Za-z0-9]|$)|ABSK[A-Za-z0-9+/]{100}",
    "OpenAI, Anthropic, OpenRouter": r"sk-(?:(?:proj|svcacct|admin|ant|or-v1)-[\w-]{20}|[A-Za-z0-9]{20})",
    "This gateway": r"sk-gw-[\w-]{40}",
    "Google": r"AIza[\w-]{35}|GOCSPX-[\w-]{28}|ya29\.[\w-]{30}",
    "Azure": r"AccountKey=[A-Za-z0-9+/]{86}==",
    "GitHub": r"gh[pousr]_[A-Za-z0-9]{36}|github_pat_\w{40}",
    "GitLab": r"gl(?:pat|dt|rt|ptt)-[\w-]{20}",
    "Slack": r"xox[abeprs]-\d[A-Za-z0-9-]{10}|xapp-\d-[A-Za-z0-9-]{10}|hooks\.slack\.com/services/T\w{8}",
    "Stripe": r"[sr]k_(?:live|test)_[A-Za-z0-9]{16}|whsec_[A-Za-z0-9]{24}",
    "Hugging Face, Replicate": r"hf_[A-Za-z0-9]{30}|r8_[A-Za-z0-9]{30}",
    "Groq, xAI": r"gsk_[A-Za-z0-9]{40}|xai-[A-Za-z0-9]{40}",
    "npm, PyPI, Docker": r"npm_[A-Za-z0-9]{36}|pypi-AgE[\w-]{40}|dckr_pat_[\w-]{24}",
    "SendGrid, Shopify": r"SG\.[\w-]{22}\.[\w-]{43}|shp(?:at|ca|pa|ss)_[0-9a-f]{32}",
    "DigitalOcean, Vault, age": r"do[opr]_v1_[0-9a-f]{64}|hv[sb]\.[\w-]{24}|AGE-SECRET-KEY-1[A-Z0-9]{58}",
    "JSON Web Token": r"eyJ[\w-]{8,400}\.eyJ[\w-]{8}",
}
# Code that handles keys has the first line in quotes, with nothing after it.
_PRIVATE_KEY = r"""-----BEGIN [A-Z0-9 ]{0,20}PRIVATE KEY(?: BLOCK)?-----(?:[^"'`]|$)|PuTTY-User-Key-File-\d: \w"""
_IS_SET_TO = r"""(?:["']?[ \t]{0,9}[=:][ \t]{0,9}["']?|\n\x00\n)"""  # the latter parts an object's key from its value
_AWS_SECRET = rf"(?i:secret_?access_?key){_IS_SET_TO}[A-Za-z0-9+/]{{40}}"
_ASSIGNMENT = rf"(?:API_?KEY|SECRET|SECRET_KEY|TOKEN|PASSWORD){_IS_SET_TO}[\w+/-]{{16,64}}"
_URL_PASSWORD = r"://[\w.%+-]{0,64}:[\w.%+!*~=-]{6,128}@\w"
_PLACEHOLDER = re.compile(rb"passw|secret|example|your|xxx|\*\*\*|\.\.\.", re.IGNORECASE)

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


def _is_generated_value(assignment: bytes) -> bool:
    value = re.split(rb"[=:\0]", assignment, maxsplit=1)[1]
    return bool(re.search(rb"\d[A-Za-z]", value)) and not _PLACEHOLDER.search(value)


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
        Format("|".join(_TOKENS.values()), before=_WORD_START),
        Format(f"{_PRIVATE_KEY}|{_AWS_SECRET}"),
        Format(_ASSIGNMENT, is_real=_is_generated_value),
        Format(_URL_PASSWORD, is_real=_is_real_password),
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
