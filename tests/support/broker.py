"""A real mosquitto on a free loopback port, and a client that keeps what it receives."""

import getpass
import json
import subprocess
import time
from typing import NamedTuple

import paho.mqtt.client as mqtt

from tests.support.gate import Gate
from tests.support.programs import free_port, listening, program, until


class Broker:
    def __init__(self, folder):
        self.folder = folder
        self.port = free_port()
        self.process = None
        self._clients = []
        self.url = f"mqtt://127.0.0.1:{self.port}"
        self.setting = f"[mqtt]\nurl = '{self.url}'\ntimeout = '2s'\n"
        folder.mkdir(exist_ok=True)

    def start(self, settings="allow_anonymous true"):
        path = self.folder / "mosquitto.conf"
        path.write_text(f"user {getpass.getuser()}\nset_tcp_nodelay true\nlistener {self.port} 127.0.0.1\n{settings}\n")
        with open(self.folder / "log", "a") as log:
            self.process = subprocess.Popen([program("mosquitto"), "-c", path], stderr=log)
        until(lambda: listening(self.port), (self.folder / "log").read_text)
        return self

    def logins(self, **passwords):
        """The setting that admits these users alone."""
        path = self.folder / "passwords"
        path.write_text("".join(f"{user}:{password}\n" for user, password in passwords.items()))
        path.chmod(0o600)
        subprocess.run([program("mosquitto_passwd"), "-U", path], check=True)
        return f"password_file {path}\n"

    def acl(self, text):
        (self.folder / "acl").write_text(text)
        return f"acl_file {self.folder / 'acl'}\n"

    def stop(self):
        if self.process:
            self.process.kill()
            self.process.wait()
        while self._clients:
            self._clients.pop().close()

    def listen(self, topic="#", **options):
        self._clients.append(Client(self.port, topic, **options))
        return self._clients[-1]

    def gate(self):
        """A relay in front of this broker, which behaves as other brokers do."""
        self._clients.append(Gate(self.port))
        return self._clients[-1]

    def retained(self, topic="#"):
        """What a new subscriber is sent."""
        # At QoS 1 the round trip could overtake a long replay.
        client = self.listen(topic, qos=0)
        client.synchronise()
        client.close()
        return {message.topic: message.payload for message in client.received if message.retained}


def certificate(folder, name, signer=None, *, key_usage=True):
    """The paths of a new certificate and its key: for 127.0.0.1 if it has a signer, and otherwise a CA."""
    cert = folder / f"{name}.pem"
    key = folder / f"{name}.key"
    argv = [program("openssl"), "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
    argv += ["-subj", f"/CN={name}", "-keyout", key, "-out", cert]
    if signer:
        argv += ["-CA", signer[0], "-CAkey", signer[1], "-addext", "subjectAltName=IP:127.0.0.1"]
        argv += ["-addext", "basicConstraints=critical,CA:FALSE"]
    elif key_usage:
        argv += ["-addext", "keyUsage=critical,keyCertSign"]
    subprocess.run(argv, check=True, capture_output=True)
    return cert, key


class Received(NamedTuple):
    topic: str
    payload: bytes
    retained: bool
    qos: int
    at: float


class Client:
    def __init__(self, port, topic, login=None, tls=None, qos=1):
        self.received = []
        self._acks = []
        self.paho = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2, reconnect_on_failure=False)
        self.paho.on_message = lambda _, __, m: self.received.append(
            Received(m.topic, m.payload, m.retain, m.qos, time.monotonic())
        )
        self.paho.on_subscribe = self.paho.on_unsubscribe = lambda _, __, mid, *___: self._acks.append(mid)
        if login:
            self.paho.username_pw_set(*login)
        if tls:
            self.paho.tls_set(*map(str, tls))
        self.paho.connect("127.0.0.1", port)
        self.paho.loop_start()
        _, mid = self.paho.subscribe(topic, qos)
        until(lambda: mid in self._acks, "a subscription")

    def synchronise(self):
        """A round trip, behind all that the broker has sent."""
        _, mid = self.paho.unsubscribe("nothing")
        until(lambda: mid in self._acks, "a round trip")

    def publish(self, topic, payload, *, retain=False):
        self.paho.publish(topic, payload, 1, retain).wait_for_publish()

    def on(self, topic):
        return [message for message in list(self.received) if mqtt.topic_matches_sub(topic, message.topic)]

    def alerts(self, count=0):
        """Waits for this many."""
        until(lambda: len(self.on("+/+/alerts/#")) >= count, lambda: f"{count} alerts in {self.received}")
        return [json.loads(message.payload) for message in self.on("+/+/alerts/#")]

    def close(self):
        self.paho.disconnect()
        self.paho.loop_stop()
