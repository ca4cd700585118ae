"""A relay in front of mosquitto, for the habits of other brokers that mosquitto cannot be told to have."""

import contextlib
import socket
import threading
from typing import NamedTuple

_CONNECT = 1
_PUBLISH = 3
_SUBSCRIBE = 8
_NOT_AUTHORIZED = b"\x87"


class Packet(NamedTuple):
    header: bytes
    body: bytes

    @property
    def kind(self):
        return self.header[0] >> 4

    @property
    def topic_end(self):
        return 2 + int.from_bytes(self.body[:2])

    @property
    def topic(self):
        return self.body[2 : self.topic_end].decode()


class Gate:
    """Set its attributes at any time."""

    def __init__(self, broker_port):
        # Given a topic and a size, whether to hang up on that publish.
        self.denies = lambda _topic, _size: False
        # Whether to say "not authorized" before hanging up, as HiveMQ does on MQTT 5.
        self.explains = False
        # Given a topic and the client's latest SUBSCRIBE packet, whether to leave it out of a replay.
        self.withholds = lambda _topic, _subscribe: False
        self.hangs_up_on_subscribe = False
        self.refuses_version_5 = False
        self.refuses_wills = False
        self.hangs_up_on_login = lambda _retains_will: False
        self.connects = []
        self.hang_ups = 0
        self._broker_port = broker_port
        self._server = socket.create_server(("127.0.0.1", 0))
        self.url = f"mqtt://127.0.0.1:{self._server.getsockname()[1]}"
        self.setting = f"[mqtt]\nurl = '{self.url}'\ntimeout = '2s'\n"
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._server.shutdown(socket.SHUT_RDWR)
        self._server.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._to_broker, args=(self._server.accept()[0],), daemon=True).start()

    def _to_broker(self, client):
        subscribes = [b""]
        with contextlib.suppress(OSError), client, socket.create_connection(("127.0.0.1", self._broker_port)) as broker:
            for end in (client, broker):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=self._to_client, args=(broker, client, subscribes), daemon=True).start()
            for packet in _packets(client):
                last_words = self._refusal(packet)
                if last_words is not None:
                    self.hang_ups += 1
                    client.sendall(last_words)
                    break
                if packet.kind == _SUBSCRIBE:
                    subscribes.append(packet.body)
                broker.sendall(packet.header + packet.body)
            broker.shutdown(socket.SHUT_RDWR)

    def _to_client(self, broker, client, subscribes):
        with contextlib.suppress(OSError):
            for packet in _packets(broker):
                is_replay = packet.kind == _PUBLISH and packet.header[0] & 1
                if not (is_replay and self.withholds(packet.topic, subscribes[-1])):
                    client.sendall(packet.header + packet.body)
            client.shutdown(socket.SHUT_RDWR)

    def _refusal(self, packet):
        """What to send before hanging up, or None to let the packet through."""
        if packet.kind == _CONNECT:
            self.connects.append(packet.body)
            version, flags = packet.body[6:8]
            if self.refuses_version_5 and version == 5:
                return b"\x20\x02\x00\x01"
            if self.hangs_up_on_login(flags & 32):
                return b""
            if self.refuses_wills and flags & 4:
                return b"\x20\x03\x00" + _NOT_AUTHORIZED + b"\x00"
        if packet.kind == _SUBSCRIBE and self.hangs_up_on_subscribe:
            return b""
        if packet.kind == _PUBLISH and self.denies(packet.topic, len(packet.body)):
            if not self.explains:
                return b""
            packet_id = packet.body[packet.topic_end : packet.topic_end + 2]
            return b"\x40\x04" + packet_id + _NOT_AUTHORIZED + b"\x00" + b"\xe0\x02" + _NOT_AUTHORIZED + b"\x00"
        return None


def _packets(link):
    with link.makefile("rb") as stream:
        while header := stream.read(1):
            size = 0
            for shift in range(0, 28, 7):
                byte = stream.read(1)
                if not byte:
                    return
                header += byte
                size |= (byte[0] & 127) << shift
                if byte[0] < 128:
                    break
            yield Packet(header, stream.read(size))
