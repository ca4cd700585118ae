"""Masking secrets in the errors that runs report.

Secrets have no fixed shape, so three things give one away:

- Its place: the login in a URL, a header, an option of a command, or the value after a word such as `token`.
- A marker such as `token` anywhere in the line. Then even a short word is masked if it does not read as prose.
- Its length. A word of eight or more characters that does not read as prose is always masked.
"""

import re
import unicodedata
from functools import cache, lru_cache
from itertools import groupby

from crewwatch.core.text import flat, printable

EXCERPT_CHARS = 160
MASK = "***"

# The next word is the secret even with nothing in between, as in "invalid token X".
_STRONG_MARKERS = (
    r"token|secret|pass(?:w(?:or)?d|phrase|code|wort)|pwd|credentials?|(?<![a-z])(?:bearer|pin|otp)"
    r"|(?:api|access|private|licen[cs]e)[ _-]?key"
    r"|contraseña|senha|mot\ de\ passe|парол[ьяе]м?|токена?|секрет"
)
# In these scripts a secret may follow with no space.
_UNSPACED_MARKERS = r"密码|密碼|口令|令牌|密钥|密鑰|パスワード|トークン|비밀번호|토큰"
# These are also everyday words, as in "duplicate key value".
_WEAK_MARKERS = r"key|pass|auth(?:orization)?|cookie|ключа?|(?<![a-z])(?:pw|session[_-]?id)"
# A marker may be part of a name, as in DB_PASSWORD_PROD or tokenValue, but not of a word, as in tokens or KeyError.
_REST_OF_NAME = r"(?:(?![a-zа-я])|(?-i:(?<=[a-z])(?=[A-Z])(?!Error|Exception)))[a-z0-9_-]*+"  # noqa: RUF001
_STRONG_NAME = rf"(?:(?:{_STRONG_MARKERS}){_REST_OF_NAME}|{_UNSPACED_MARKERS})"
_NAME = rf"(?:{_STRONG_NAME}|(?:{_WEAK_MARKERS}){_REST_OF_NAME})"
_QUOTED = r"""\\?"(?:\\"(?=\w)|[^"])*"?|'[^']*'?|`[^`]*`?|[“‘«「][^”’»」]*.?"""  # noqa: RUF001
# Chinese and Japanese put no space after a value, so an unquoted one ends where their characters begin.
# Ignoring case in so wide a range would take 10 ms for each pattern that holds it.
_VALUE = rf"(?P<secret>{_QUOTED}|(?-i:[^\s\u2e80-\ud7ff\uff00-\uffef]+))"
_CLOSING = r"""(?:\\?["'`])?\]?"""
_COLON = r"[:\uff1a]"


@cache
def _compiled(patterns: tuple[str, ...], *, is_marked: bool) -> list[re.Pattern[str]]:
    """Those that hold a marker are slow to compile, and each must need it in order to match."""
    usable = (pattern for pattern in patterns if is_marked or _STRONG_NAME not in pattern)
    return [re.compile(pattern, re.IGNORECASE) for pattern in usable]


# The group `secret` is masked whatever it says.
_SURE_PLACES = (
    r"://(?P<secret>[^/\s:]*:\S+|[^/\s]+)(?=@)",  # postgres://app:X@db
    r"(?<![\w:/.-])(?P<secret>[\w.-]+:(?!//)\S+)(?=@)",  # app:X@tcp(db)
    r"""\?(?P<secret>\w+=[^\s"']+)""",  # a URL's query
    rf"cookie{_CLOSING}:\s*(?P<secret>[^\s=]+=\S*(?:(?<=;)\s*\S+)*)",  # Cookie: a=X; b=X
    rf"authorization{_CLOSING}\s*[:=]\s*(?:[a-z][a-z0-9-]*\s+)?{_VALUE}",  # Authorization: Scheme X
    rf"<[\w:-]*?{_NAME}(?:\s[^<>]*)?>(?P<secret>(?:<!\[CDATA\[)?[^<]+)",  # <password>X</password>
    rf"{_NAME}{_CLOSING}\s*(?::?=+>?|->)\s*{_VALUE}",  # password=X, password => X
    rf"(?<!\S)--?[a-z-]*?{_NAME}\s+{_VALUE}",  # --auth-token X
    rf"(?<!\S)(?:--user|-u)\s+{_VALUE}",
    rf"\b(?:sshpass|mysql\w*|mariadb|mongo\w*|sqlcmd|login|(?:un)?zip|7za?)\s(?:.*?\s)??-p\s*{_VALUE}",
    rf"\bredis-cli\s(?:.*?\s)??-a\s*{_VALUE}",
    rf"\bidentified\s+(?:with\s+\w+\s+)?by\s+(?:password\s+)?{_VALUE}",
)
# The group `secret` is masked unless it is one of the words that errors put there, as in "token expired".
# Each is a look-ahead, so that a marker which is itself such a word is still tried as a marker.
_LIKELY_PLACES = (
    rf"(?={_NAME}{_CLOSING}\s*{_COLON}\s*(?:(?:bearer|basic|token)\s+)?{_VALUE})",  # password: X
    rf"(?={_NAME}\s+(?:provided|given|used|supplied|value|(?:for|of)(?:\s+\S+){{1,3}}?)\s*{_COLON}\s*{_VALUE})",
    rf"(?={_STRONG_NAME}(?:\s+for(?:\s+\S+){{1,2}}?)?\s+(?:is|was|(?:set|changed)\s+to)\s+{_VALUE})",  # token is X
    rf"""(?={_STRONG_NAME}(?:\s+|\(|["'],\s*)(?=[!-~“‘«「]){_VALUE})""",  # noqa: RUF001 - token X, token("X")
)
# Any word that is missing here costs one masked word in a message, so the list need not be complete.
_ORDINARY_WORDS = frozenset(
    """
    a access after already an and api are at auth authentication bad bearer because been before being blank bucket
    budget but by can cannot changed check contains could count denied did disabled do does empty endpoint error
    exceeded exceeds exchange expired expires expiry failed failure false field file for forbidden format found from
    given has have header helper id if in incorrect invalid is it key length limit limits malformed manager may
    maximum mismatch missing must name needed needs never no none not null of on or password per permission please
    prompt provided quota rate refresh refused rejected request required requires reset revoked scope secret set should
    store supplied that the this to token too true type unable unauthorized undefined unknown unset usage used valid
    validation value verification was were when while will window with without wrong you your
    """.split()  # noqa: SIM905 - easier to read as words
)
_PUNCTUATION = ".,:;!?()[]{}<>"

_SHORT_WORD = re.compile(r"[A-Za-z0-9]{4,}")
_LONG_WORD = re.compile(r"[\w+=-]{8,}")
_ASCII_RUN = re.compile(r"[!-~]{8,}")
_INNER_SYMBOL = re.compile(r"\w[!#$%^&*~]+\w")
_PLAIN_WORD = re.compile(r"[A-Z]?[a-z]{1,19}|(?:[A-Z][a-z]{2,}){1,4}|[A-Z]{1,12}|\d{1,9}(?:ms|s)?|")
_KNOWN_WORD = re.compile(
    r"[a-z_]+_(?:error|exceeded|found|quota)|ERR_[A-Z_]+|empty-or-stderr-only-result"
    r"|failureCause|errorMessage|exitCode|stopReason|OAuth2?|OpenAI|ChatGPT|apiKey"
    r"|(?i:utf8|sha\d{1,3}|base64|ipv[46]|x509|ed25519)"
)


def excerpt(value: object, limit: int = EXCERPT_CHARS) -> str:
    """The first line of an error, short and with its secrets masked. Empty if the value is not text."""
    if not isinstance(value, str):
        return ""
    return _masked(value[:2000].strip().partition("\n")[0], limit)


@lru_cache(maxsize=64)
def _masked(first_line: str, limit: int) -> str:
    """Errors come in storms of the same text."""
    line = printable(first_line.replace("\r", " "))[: 4 * limit]
    marked = re.search(_NAME, line, re.IGNORECASE) is not None
    line = _mask_places(line, is_marked=marked)
    line = _ASCII_RUN.sub(_mask_if_jumbled, line)
    line = _LONG_WORD.sub(_mask_long_word, line)
    if marked:
        line = _SHORT_WORD.sub(_mask_short_word, line)
    return flat(line, limit)


def _mask_places(line: str, *, is_marked: bool) -> str:
    """Every pattern sees the original line, so that one mask cannot hide the marker of another secret."""
    secrets = [match for pattern in _compiled(_SURE_PLACES, is_marked=is_marked) for match in pattern.finditer(line)]
    for pattern in _compiled(_LIKELY_PLACES, is_marked=is_marked):
        secrets += [match for match in pattern.finditer(line) if not _is_ordinary(match["secret"])]
    hidden = {position for match in secrets for position in range(*match.span("secret"))}
    pieces = []
    for is_hidden, positions in groupby(range(len(line)), key=hidden.__contains__):
        pieces.append(MASK if is_hidden else "".join(line[position] for position in positions))
    return "".join(pieces)


def _is_ordinary(value: str) -> bool:
    word = value.strip(_PUNCTUATION)
    # A stray character, a small count or an HTTP status is no secret.
    if len(word.strip("'\"`")) <= 1 or (word.isdecimal() and len(word) <= 3):
        return True
    return word.lower() in _ORDINARY_WORDS


def _mask_if_jumbled(match: re.Match[str]) -> str:
    """Symbols would split a password such as Tr0ub4!dor into pieces too short to be noticed."""
    run = match[0]
    mixed = any(map(str.isdigit, run)) and any(map(str.isalpha, run))
    return MASK if mixed and _INNER_SYMBOL.search(run) else run


def _mask_short_word(match: re.Match[str]) -> str:
    return match[0] if _reads_as_prose(match[0]) else MASK


def _mask_long_word(match: re.Match[str]) -> str:
    """Chinese, Japanese and Thai put no spaces between words, so only what stands between their letters is judged."""
    pieces = []
    for caseless, characters in groupby(match[0], key=_is_caseless_letter):
        piece = "".join(characters)
        pieces.append(piece if caseless or len(piece) < 8 or _reads_as_prose(piece) else MASK)
    return "".join(pieces)


def _is_caseless_letter(character: str) -> bool:
    return unicodedata.category(character) in {"Lo", "Lm"}


def _reads_as_prose(word: str) -> bool:
    if _KNOWN_WORD.fullmatch(word):
        return True
    parts = re.split(r"[_=-]", word)
    if not word.isascii():
        return all(not part or _is_word_of_any_alphabet(part) or _PLAIN_WORD.fullmatch(part) for part in parts)
    return len(parts) <= 2 and all(map(_PLAIN_WORD.fullmatch, parts))


def _is_word_of_any_alphabet(word: str) -> bool:
    return word.isalpha() and not word.isascii() and (word.islower() or word.istitle() or word.isupper())
