"""Connecting to the broker: the login, TLS, and settling for what the broker offers."""

import contextlib
import dataclasses
import socket
import ssl
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any, NamedTuple

import aiomqtt
from aiomqtt.exceptions import MqttConnectError
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from paho.mqtt.reasoncodes import ReasonCode

from crewwatch.config.model import Mqtt
from crewwatch.core.errors import UsageError
from crewwatch.core.text import saved_text
from crewwatch.delivery.base import OutputError
from crewwatch.fleet.link import HungUpError, Link, LostError

_UNSUPPORTED_VERSION = 132
_RETAIN_NOT_SUPPORTED = 154
_QOS_NOT_SUPPORTED = 155
_BAD_LOGIN = {134, 135}
_SESSION_LASTS = 7 * 86400
# OpenSSL 3's codes for the checks that VERIFY_X509_STRICT adds, such as 92 for a CA with no key usage.
_STRICT_CODES = range(78, 95)
_STRICT_ADVICE = (
    "Python 3.13 and later check certificates strictly, and home-made ones often fail. Make the CA again with "
    "`openssl req -x509 -addext basicConstraints=critical,CA:TRUE -addext keyUsage=critical,keyCertSign`, "
    "and sign the broker's certificate with a subjectAltName and `authorityKeyIdentifier=keyid`"
)


class Login(NamedTuple):
    """How one kind of client connects."""

    identifier: str
    will: aiomqtt.Will | None = None
    lasting: bool = False  # the broker keeps our messages while we are away, and until we acknowledge them


class Connector:
    """Makes links. Bad files are found at once, and the password is read again at each connect."""

    def __init__(self, settings: Mqtt) -> None:
        if settings.url is None:
            raise UsageError("No broker is set. Give --mqtt URL, or set url under [mqtt] in the settings.")
        self.settings = settings
        self.broker = settings.url
        self.keepalive = int(3 * settings.timeout)
        self._tls = _tls_context(settings)
        self._username = self.broker.username or settings.username
        if self._password() and not self._username:
            raise UsageError("mqtt.username is missing: a password needs one.")

    @contextlib.asynccontextmanager
    async def connect(self, login: Login) -> AsyncIterator[Link]:
        """Raises OutputError if it cannot connect, and LostError if the link fails inside the block."""
        try:
            link = await self._negotiate(login)
        except MqttConnectError as error:
            refused = "login" if _code_of(error) in _BAD_LOGIN else "connection"
            raise OutputError(f"{self.broker} refused the {refused}: {str(error.rc).lower()}") from None
        except (aiomqtt.MqttError, UsageError) as error:
            reason = _strict_rejection(error.__context__, self._tls) or error
            raise OutputError(f"cannot connect to {self.broker}: {reason}") from None
        try:
            yield link
        except aiomqtt.MqttError as error:
            raise LostError(f"lost the connection to {self.broker}: {str(error).lower()}") from None
        finally:
            link.abort()

    async def _negotiate(self, login: Login) -> Link:
        """Ask for MQTT 5 and the login's own will, and for less each time that the broker says what it lacks."""
        version = aiomqtt.ProtocolVersion.V5
        while True:
            try:
                return await self._open(login, version)
            except MqttConnectError as error:
                code = _code_of(error)
                will = login.will
                if code == _UNSUPPORTED_VERSION and version is aiomqtt.ProtocolVersion.V5:
                    version = aiomqtt.ProtocolVersion.V311
                elif code == _RETAIN_NOT_SUPPORTED and will and will.retain:
                    login = login._replace(will=dataclasses.replace(will, retain=False))
                elif code == _QOS_NOT_SUPPORTED and will and will.qos:
                    login = login._replace(will=dataclasses.replace(will, qos=0))
                else:
                    raise
            except HungUpError:
                if version is aiomqtt.ProtocolVersion.V5 or login.will is None:
                    raise
                return await self._open_without_retaining(login, login.will)

    async def _open_without_retaining(self, login: Login, will: aiomqtt.Will) -> Link:
        """MQTT 3.1.1 has no way to say that nothing is retained, so such a broker hangs up on a retained will."""
        version = aiomqtt.ProtocolVersion.V311
        plain = login._replace(will=dataclasses.replace(will, retain=False))
        try:
            trial = await self._open(plain, version)
        except HungUpError:
            raise HungUpError(f"it hung up on the login. Check that it allows a will on {will.topic}") from None
        try:
            await trial.leave()
        finally:
            trial.abort()
        # A broker that was only starting must not lose its retained topics for as long as the link lasts.
        with contextlib.suppress(HungUpError):
            return await self._open(login, version)
        link = await self._open(plain, version)
        link.retains = False
        return link

    async def _open(self, login: Login, version: aiomqtt.ProtocolVersion) -> Link:
        link = Link(
            self.broker.host,
            self.broker.port,
            transport="tcp" if self.broker.websocket_path is None else "websockets",
            websocket_path=self.broker.websocket_path,
            username=self._username,
            password=self._password(),
            identifier=login.identifier,
            protocol=version,
            will=login.will,
            timeout=self.settings.timeout,
            keepalive=self.keepalive,
            tls_context=self._tls,
            socket_options=[(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)],
            **_session_options(login, version),
        )
        if login.lasting:
            link.acknowledge_by_hand()
        try:
            await link.open()
        except BaseException:
            link.abort()
            raise
        return link

    def _password(self) -> str | None:
        path = self.settings.password_file
        if path is None:
            return self.broker.password or self.settings.password
        try:
            return saved_text(Path(path).read_bytes()).strip("\r\n")
        except OSError as error:
            raise UsageError(f"mqtt.password_file: cannot read {path}: {error.strerror}. Check the path.") from None
        except UnicodeDecodeError:
            raise UsageError(f"mqtt.password_file: {path} is not UTF-8. Save it as UTF-8.") from None


def _code_of(error: MqttConnectError) -> int | None:
    return error.rc.value if isinstance(error.rc, ReasonCode) else error.rc


def _session_options(login: Login, version: aiomqtt.ProtocolVersion) -> dict[str, Any]:
    if version is not aiomqtt.ProtocolVersion.V5:
        return {"clean_session": not login.lasting}
    properties = Properties(PacketTypes.CONNECT)  # type: ignore[no-untyped-call]
    properties.SessionExpiryInterval = _SESSION_LASTS if login.lasting else 0
    # Do not set MaximumPacketSize. mosquitto 2.0.11 stops sending to a client after withholding 20 such packets.
    return {"clean_start": not login.lasting, "properties": properties}


def _tls_context(settings: Mqtt) -> ssl.SSLContext | None:
    """None if the URL asks for no TLS. Raises UsageError."""
    if settings.url is None or not settings.url.tls:
        if settings.ca_file or settings.cert_file:
            raise UsageError("mqtt.ca_file and mqtt.cert_file need a URL that begins with mqtts:// or wss://.")
        return None
    try:
        context = ssl.create_default_context(cafile=settings.ca_file)
    except OSError as error:
        raise _unusable("mqtt.ca_file", settings.ca_file, error) from None
    if settings.cert_file:
        try:
            # Without a password OpenSSL would ask the terminal for one.
            context.load_cert_chain(settings.cert_file, settings.key_file, password="")
        except OSError as error:
            raise _unusable("mqtt.cert_file and mqtt.key_file", settings.cert_file, error) from None
    return context


def _strict_rejection(error: BaseException | None, context: ssl.SSLContext | None) -> str | None:
    """What is wrong and how to fix it, if strict checking is what rejected the broker's certificate."""
    if context is None or not context.verify_flags & ssl.VERIFY_X509_STRICT:
        return None
    if not isinstance(error, ssl.SSLCertVerificationError):
        return None
    if error.verify_code not in _STRICT_CODES:
        return None
    return f"certificate verify failed: {error.verify_message}. {_STRICT_ADVICE}"


def _unusable(keys: str, path: str | None, error: OSError) -> UsageError:
    return UsageError(f"{keys}: cannot use {path}: {error.strerror}. Give unencrypted PEM files.")
