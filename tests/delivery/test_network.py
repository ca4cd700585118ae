"""What all outputs that speak HTTP have in common: certificate authorities and proxies."""

import os
import select
import socket
import ssl
import subprocess

import pytest

from tests.support.receiver import Receiver, alert

OUTPUTS = {
    "notify": "[notify]\ngroup_wait = 0\ninterval = 0\nurls = ['json{s}://{address}/hunter2']",
    "alertmanager": "[alertmanager]\nurl = 'http{s}://{address}/hunter2'",
    "heartbeat": "[heartbeat]\nurl = 'http{s}://{address}/hunter2'",
}


@pytest.fixture(autouse=True)
def _plain_environment(monkeypatch):
    for name in list(os.environ):
        if name.upper().endswith(("_PROXY", "_CA_BUNDLE")):
            monkeypatch.delenv(name)


@pytest.fixture(params=OUTPUTS)
def problem_with(request, with_outputs):
    """Tries one output once, and returns its error."""

    def attempt(address, *, tls=False):
        errors = []

        async def story(outputs):
            outputs.announce(alert())
            (queue,) = outputs.queues.values()
            await outputs.until(lambda: queue.has_worked or outputs.view.error)
            errors.append(outputs.view.error)

        with_outputs(OUTPUTS[request.param].format(address=address, s="s" if tls else ""), story)
        assert "hunter2" not in str(errors)
        return errors[0]

    return attempt


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    folder = tmp_path_factory.mktemp("authority")
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out ca.pem -subj /CN=acme"
    extensions = "-addext subjectAltName=IP:127.0.0.1 -addext keyUsage=keyCertSign,digitalSignature"
    subprocess.run([*make.split(), *extensions.split()], cwd=folder, check=True, capture_output=True)
    subprocess.run(["openssl", "rehash", folder], check=True, capture_output=True)
    return folder


@pytest.fixture
def company_server(authority):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(authority / "ca.pem", authority / "key")
    server = Receiver()
    server.socket = context.wrap_socket(server.socket, server_side=True)
    with server:
        yield server


def tunnel(handler):
    handler.server.requests.append(handler)
    with socket.create_connection(("127.0.0.1", int(handler.path.rpartition(":")[2]))) as far:
        handler.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")
        other = {far: handler.connection, handler.connection: far}
        while data := (ready := select.select(list(other), [], [])[0][0]).recv(65536):
            other[ready].sendall(data)


@pytest.fixture
def proxy(monkeypatch):
    """It answers plain requests itself, and tunnels the others."""
    with Receiver() as server:
        monkeypatch.setattr(server.RequestHandlerClass, "do_CONNECT", tunnel, raising=False)
        yield server


def test_an_unknown_authority_is_named(problem_with, company_server):
    assert "its TLS certificate is not trusted (self" in problem_with(company_server.address, tls=True)


@pytest.mark.parametrize(("variable", "name"), [("SSL_CERT_FILE", "ca.pem"), ("SSL_CERT_DIR", "")])
def test_the_systems_authorities_are_trusted(problem_with, company_server, authority, monkeypatch, variable, name):
    monkeypatch.setenv(variable, str(authority / name))
    assert problem_with(company_server.address, tls=True) is None


@pytest.mark.parametrize("variable", ["http_proxy", "ALL_PROXY"])
def test_a_request_goes_through_the_proxy(problem_with, receiver, proxy, monkeypatch, variable):
    monkeypatch.setenv(variable, f"http://me:pw@{proxy.address}")
    assert problem_with(receiver.address) is None
    assert proxy.requests[0].path.startswith(f"http://{receiver.address}/hunter2")
    assert (proxy.requests[0].headers["Proxy-Authorization"], receiver.requests) == ("Basic bWU6cHc=", [])


def test_tls_is_tunnelled(problem_with, company_server, authority, proxy, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(authority / "ca.pem"))
    monkeypatch.setenv("HTTPS_PROXY", proxy.address)
    assert problem_with(company_server.address, tls=True) is None
    assert (proxy.requests[0].command, proxy.requests[0].path) == ("CONNECT", company_server.address)


@pytest.mark.parametrize("no_proxy", ["wiki.example, 127.0.0.1", "127.0.0.0/8", "*"])
def test_no_proxy_is_obeyed(problem_with, receiver, proxy, monkeypatch, no_proxy):
    monkeypatch.setenv("HTTP_PROXY", f"http://{proxy.address}")
    monkeypatch.setenv("NO_PROXY", no_proxy)
    assert problem_with(receiver.address) is None
    assert (bool(receiver.requests), proxy.requests) == (True, [])


@pytest.mark.parametrize("url", ["socks5://me:hunter2@{}", "http://me:hunter2@{}x", "http://me:hunter2"])
def test_a_proxy_that_cannot_be_used_is_an_error_without_its_password(problem_with, receiver, proxy, monkeypatch, url):
    monkeypatch.setenv("HTTP_PROXY", url.format(proxy.address))
    assert problem_with(receiver.address)
    assert receiver.requests == []
