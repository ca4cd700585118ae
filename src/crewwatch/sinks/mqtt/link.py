"""A connection to the broker, with aiomqtt's traps covered."""

import contextlib
import socket
import ssl
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import aiomqtt
from aiomqtt.exceptions import MqttConnectError
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from paho.mqtt.reasoncodes import ReasonCode

from crewwatch.config.model import Mqtt as Settings
from crewwatch.core.errors import UsageError
from crewwatch.core.text import saved_text
from crewwatch.sinks.base import SinkError

_UNSUPPORTED_VERSION = 132
_SESSION_LASTS = 7 * 86400


class RefusedError(Exception):
    """The broker answered a publish with a failure."""

    def __init__(self, reason: ReasonCode) -> None:
        super().__init__(str(reason).lower())
        # Packet too large, topic name invalid, payload format invalid: no retry can help.
        self.final = reason.value in {149, 144, 153}


class Link(aiomqtt.Client):
    """One connection. A client that is used again resends what had already failed."""

    _refusal: ReasonCode | None = None

    def _on_publish(self, client: Any, userdata: Any, mid: int, reason_code: ReasonCode, properties: Any) -> None:
        # aiomqtt drops the code, which makes a publish denied by ACL look like a success.
        self._refusal = reason_code if reason_code.is_failure else None
        super()._on_publish(client, userdata, mid, reason_code, properties)

    async def send(self, topic: str, payload: bytes, *, retain: bool = False) -> None:
        """Publish at QoS 1 and wait for the broker's verdict. One at a time."""
        await self.publish(topic, payload, qos=1, retain=retain)
        if self._refusal is not None:
            raise RefusedError(self._refusal)

    async def listen(self, *topics: str, qos: int = 1) -> None:
        for code in await self.subscribe([(topic, qos) for topic in topics]):
            if (code if isinstance(code, int) else code.value) >= 128:
                raise SinkError("the broker refuses the subscription: check its ACL")

    def abort(self) -> None:
        """Close the socket without a goodbye. A connect that timed out would otherwise leak it."""
        self._client._sock_close()
        if self._disconnected.done() and not self._disconnected.cancelled():
            self._disconnected.exception()


class Connector:
    """Makes links. Bad files are found at once, and the password is read again at each connect."""

    def __init__(self, settings: Settings) -> None:
        if settings.url is None:
            raise UsageError("No broker is set. Give --mqtt URL, or set url under [mqtt] in the settings.")
        self.settings, self.broker = settings, settings.url
        self._tls = _tls_context(settings, self.broker.tls)
        self._username = self.broker.username or settings.username
        if self._password() and not self._username:
            raise UsageError("mqtt.username is missing: a password needs one.")

    @contextlib.asynccontextmanager
    async def connect(
        self, identifier: str, will: aiomqtt.Will | None = None, *, lasting: bool = False
    ) -> AsyncIterator[Link]:
        """Raises SinkError. In a `lasting` session the broker keeps messages while we are away."""
        try:
            try:
                link = await self._open(identifier, will, aiomqtt.ProtocolVersion.V5, lasting)
            except MqttConnectError as error:
                if error.rc != _UNSUPPORTED_VERSION:
                    raise
                link = await self._open(identifier, will, aiomqtt.ProtocolVersion.V311, lasting)
        except MqttConnectError as error:
            raise SinkError(f"{self.broker} refused the login: {str(error.rc).lower()}") from None
        except (aiomqtt.MqttError, UsageError) as error:
            raise SinkError(f"cannot connect to {self.broker}: {error}") from None
        try:
            yield link
        except aiomqtt.MqttError as error:
            raise SinkError(f"lost the connection to {self.broker}: {str(error).lower()}") from None
        finally:
            link.abort()

    async def _open(
        self, identifier: str, will: aiomqtt.Will | None, version: aiomqtt.ProtocolVersion, lasting: bool
    ) -> Link:
        session: dict[str, Any] = {"clean_session": not lasting}
        if version is aiomqtt.ProtocolVersion.V5:
            properties = Properties(PacketTypes.CONNECT)  # type: ignore[no-untyped-call]
            properties.SessionExpiryInterval = _SESSION_LASTS if lasting else 0
            session = {"clean_start": not lasting, "properties": properties}
        link = Link(
            self.broker.host,
            self.broker.port,
            username=self._username,
            password=self._password(),
            identifier=identifier,
            protocol=version,
            will=will,
            timeout=self.settings.timeout,
            keepalive=int(3 * self.settings.timeout),
            tls_context=self._tls,
            socket_options=[(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)],
            **session,
        )
        try:
            return await link.__aenter__()
        except BaseException:
            link.abort()
            raise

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


def _tls_context(settings: Settings, wanted: bool) -> ssl.SSLContext | None:
    if not wanted:
        if settings.ca_file or settings.cert_file:
            raise UsageError("mqtt.ca_file and mqtt.cert_file need a URL that begins with mqtts://.")
        return None
    key, path = "ca_file", settings.ca_file
    try:
        context = ssl.create_default_context(cafile=settings.ca_file)
        if settings.cert_file:
            key, path = "cert_file and mqtt.key_file", settings.cert_file
            # Without a password OpenSSL would ask the terminal for one.
            context.load_cert_chain(settings.cert_file, settings.key_file, password="")
    except OSError as error:
        raise UsageError(f"mqtt.{key}: cannot use {path}: {error.strerror}. Give unencrypted PEM files.") from None
    return context
