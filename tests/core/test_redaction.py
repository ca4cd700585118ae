"""Secrets in an error are masked, and the rest stays readable. Every secret here is made up."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from crewwatch.core.redaction import EXCERPT_CHARS, excerpt

# Here even a secret that reads as a word or a number is known by its place.
PLACES = [
    "401: invalid token {}",
    "the token is {}",
    "token '{}' has expired",
    "bad secret {}.",
    "Incorrect API key provided: {}",
    "invalid api key {} for this project",
    "password => '{}'",
    "password := {}",
    'login(user="bob", password="my {}")',
    'setPassword("{}") failed',
    '{{"clientSecret":"{}","user":"bob"}}',
    '{{\\"access_token\\": \\"{}\\"}}',
    "config['password'] = {}",
    "<password>{}</password>",
    '<db:apiKey type="plain">{}</db:apiKey>',
    "password for bob: {}",
    "Password for 'https://git.example': {}",
    "the password for bob is {}",
    "password changed to {}",
    "passphrase: {}",
    "wrong PIN {}",
    "DB_PASSWORD_PROD: {}",
    "PGPASSWORD={} psql",
    "DBPASS={}",
    "Server=db;Uid=sa;Pwd={};",
    "auth: token {}",
    "Authorization: ApiKey {}",
    "Proxy-Authorization: {}",
    "curl -H 'X-Api-Key: {}' failed",
    "sent Bearer {}",
    "Cookie: theme=dark; sid={}",
    "tool --auth-token {} exited",
    "tool --client-secret={}",
    "tool -password {}",
    "curl -u admin:{} https://x.example",
    "sshpass -p {} ssh build",
    "mysql -uroot -p{} shop",
    "docker login -u bob -p {} registry.example",
    "redis-cli -h db -a {} ping",
    "CREATE USER bob IDENTIFIED BY '{}'",
    "postgres://app:p@ss/{}@db/shop refused",
    "redis://:{}@db",
    "https://{}@git.example/shop",
    "cannot connect to app:{}@tcp(db:3306)/shop",
    "GET https://x.example/a?sig={}",
    "неверный пароль: {}",
    "密码\uff1a{}不正确",
]
# Here a marker stands somewhere in the line, and the secret gives itself away by its looks.
NEARBY = ["{} is not a valid token", "the key that you sent ({}) was revoked", "token rejected: {}", "令牌{}已过期"]


@pytest.mark.parametrize("shape", PLACES)
def test_a_secret_is_known_by_its_place(shape):
    for secret in ("Xk9mP2q", "zebrag", "482913", "x9K!q2.Zp7"):
        shown = excerpt(shape.format(secret))
        assert "***" in shown
        assert (secret[:3] in shown, secret[-3:] in shown) == (False, False), shown


@settings(max_examples=60)
@given(st.sampled_from(PLACES + NEARBY), st.permutations("kqzXWP2947"), st.integers(0, 10))
def test_a_random_secret_near_a_marker_is_masked(shape, characters, length):
    secret = "".join(characters[:length]) + "j8Vb"
    assert secret not in excerpt(shape.format(secret))


@pytest.mark.parametrize("shape", NEARBY)
def test_only_the_secret_is_masked_near_a_marker(shape):
    assert excerpt(shape.format("Xk9mP2q")) == shape.format("***")


@pytest.mark.parametrize(
    "secret",
    ["sk-made-up-AbC123xyz", "key_16C7e42F292c", "MADEUPKEY7EXAMPLE", "canary-must-not-leak", "aGVhZGVyMQ.Ym9keTEyMw"],
)
def test_a_bare_key_in_an_error_is_masked(secret):
    assert set(excerpt(f"Rejected {secret} today").removeprefix("Rejected ").removesuffix(" today")) <= set("*.")


@pytest.mark.parametrize("shape", ["请求{}被拒绝", "Запрос {} отклонён", "リクエスト{}は拒否されました"])
@pytest.mark.parametrize("secret", ["sk-made-up-AbC123xyz", "Tr0ub4!dor"])
def test_a_bare_key_is_masked_in_any_script(shape, secret):
    assert excerpt(shape.format(secret)) == shape.format("***")


@pytest.mark.parametrize(
    ("error", "secret"),
    [
        ("passphrase: Tr0ub4!dor&3", "Tr0ub4!dor"),
        ("DB_PASSWORD=a&Tr0ub4!dor", "Tr0ub4!dor"),
        ("cannot connect to postgres://app:Tr0/ub4!dor@db/shop", "Tr0/ub4!dor"),
        ("Command failed: mysql -uroot -pTr0u!b4dor shop", "Tr0u!b4dor"),
    ],
)
def test_a_password_with_punctuation_is_masked(error, secret):
    assert secret not in excerpt(error)


@pytest.mark.parametrize(
    "error",
    [
        "429 rate_limit_error: usage limit exceeded",
        "spawn pi ENOENT",
        "Child Pi produced no new output for 300000ms",
        "401 OAuth token has expired. Please run /login",
        "Invalid API key · Please run /login",
        "prompt is too long: 213000 tokens > 200000 maximum",
        "token limit of 200000 exceeded",
        "Unexpected token < in JSON at position 0",
        'password authentication failed for user "app"',
        "duplicate key value violates unique constraint",
        "Failed to refresh token: 400 Bad Request",
        "SyntaxError: Unexpected token '}'",
        "exceeded the 32000 output token maximum",
        "the ed25519 key is not valid base64",
        "KeyError: 'name'",
        "mkdir -p build failed",
        "账户余额不足请及时充值",
        "请求失败\uff0c状态码429请稍后重试",
        "无效的令牌\uff1a请重新登录",
        "ファイルが見つかりませんでした",
        "Превышено ограничение, токен недействителен",
        "Größenbeschränkung überschritten",
        "Αποτυχία σύνδεσης",
        "요청한모델을찾을수없습니다",
        "ไม่พบไฟล์ที่ต้องการ",
        "अनुरोध असफल रहा",
        "الاستخدامات غير متوفرة",
    ],
)
def test_a_plain_error_stays_readable(error):
    assert excerpt(error) == error


@settings(max_examples=60)
@given(st.lists(st.sampled_from(["token", " ", "\n", "\r", "\u2028", "\x1b", "'", "=", "@", "密", "a1" * 40])))
def test_any_text_gives_one_short_line(pieces):
    shown = excerpt("".join(pieces))
    assert len(shown.splitlines()) <= 1
    assert len(shown) <= EXCERPT_CHARS + 1
