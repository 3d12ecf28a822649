"""The clients through real gateways, and the server with other languages' HTTP clients."""

import json
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from urllib.parse import urljoin

import httpx
import numpy as np
import pytest

import gradserve
import runaways
from gateways import nginx, program, traefik
from gradserve import Client
from servers import (
    MIB,
    Server,
    answer_on,
    assert_both_clients_work,
    assert_own_answer,
    eventually,
    gradients,
    running_server,
    tagged,
    tagged_body,
)

STREAMING = "proxy_http_version 1.1; proxy_buffering off; proxy_request_buffering off;"
OWN_ID = {"X-Request-ID": "the gateway's own"}
GATEWAYS = {
    "nginx": nginx,
    "nginx, streaming": partial(nginx, directives=STREAMING),
    "nginx, setting an id": partial(nginx, directives="proxy_set_header X-Request-ID $request_id;"),
    "nginx, adding an id": partial(nginx, directives="add_header X-Request-ID $request_id always;"),
    "Traefik": traefik,
    "Traefik, setting an id": partial(
        traefik, headers={"customRequestHeaders": OWN_ID, "customResponseHeaders": OWN_ID}
    ),
    "Traefik, compressing": partial(traefik, compress={"minResponseBodyBytes": 1}),
}


@pytest.fixture(scope="module")
def upstream():
    with running_server("--device=cpu", runaways.NO_DEADLINE) as server:
        yield server


@pytest.mark.parametrize("gateway", GATEWAYS.values(), ids=GATEWAYS)
def test_both_clients_work(upstream, tmp_path, gateway):
    with gateway(tmp_path, upstream.url) as url, Client(url) as client:
        assert_both_clients_work(url)
        with client.put(np.arange(3.0)) as handle:
            assert handle.numpy().tolist() == [0, 1, 2]
        with pytest.raises(gradserve.UnknownRefError):
            handle.numpy()


@pytest.mark.parametrize("directives", ["proxy_http_version 1.1;", STREAMING])
def test_tls(upstream, tmp_path, monkeypatch, directives):
    with nginx(tmp_path, upstream.url, directives, has_tls=True) as url:
        with Client(url) as client, pytest.raises(gradserve.TransportError, match="CERTIFICATE"):
            client.info()
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert.pem"))
        assert_both_clients_work(url)
        with Client(url) as client, pytest.raises(gradserve.TransportError, match="status 413"):
            assert_own_answer(client, 1, MIB)
        assert httpx.get(f"{url}/health/ready").status_code == 200


LIMITERS = {
    "nginx": partial(nginx, directives="limit_req zone=calls; add_header X-Request-ID 7 always;"),
    "Traefik": partial(traefik, rateLimit={"average": 5, "burst": 1}),
}


@pytest.mark.parametrize("gateway", LIMITERS.values(), ids=LIMITERS)
def test_a_rate_limit_is_waited_out(upstream, tmp_path, gateway):
    with gateway(tmp_path, upstream.url) as url, ThreadPoolExecutor(3) as threads:
        with Client(url, retries=0) as client, pytest.raises(gradserve.TransportError, match="429"):
            [client.info() for _ in range(100)]
        with Client(url, retries=20) as client:
            list(threads.map(lambda tag: assert_own_answer(client, tag, 3), range(3)))


@pytest.mark.parametrize("gateway", [nginx, traefik])
def test_a_hang_up_reaches_the_job(upstream, tmp_path, gateway):
    with gateway(tmp_path, upstream.url) as url:
        with Server(url, None, None).begin(None, runaways.hours_of_work()):
            eventually(lambda: upstream.metrics()["device_bytes claimed"])
        upstream.await_idle()


def test_the_docs_page_finds_its_parts_under_a_prefix(upstream, tmp_path):
    with nginx(tmp_path, upstream.url) as url:
        links = re.findall(r"""(?:src=|href=|url: )["']([^"']+)""", httpx.get(f"{url}/docs").text)
        assert len(links) == 4
        assert [httpx.get(urljoin(f"{url}/docs", link)).status_code for link in links] == [200] * 4
        (base,) = httpx.get(f"{url}/openapi.json").json()["servers"]
        assert urljoin(f"{url}/openapi.json", base["url"]) == f"{url}/"


JAVA = """
import java.net.URI;
import java.net.http.*;

class Ask {
  public static void main(String[] words) throws Exception {
    var client = HttpClient.newHttpClient();
    var body = HttpRequest.BodyPublishers.ofFile(java.nio.file.Path.of(words[1]));
    var request = HttpRequest.newBuilder(URI.create(words[0])).POST(body);
    request.header("Content-Type", "application/json");
    for (int i = 0; i < 2; i++) {
      System.out.println(client.send(request.build(), HttpResponse.BodyHandlers.ofString()).body());
    }
  }
}
"""


@pytest.mark.parametrize("length", [3, 300_000])
@pytest.mark.parametrize("name", ["java", "curl"])
def test_clients_that_offer_http2(upstream, tmp_path, name, length):
    """Each asks twice, so that the second request shows the state of the connection."""
    request = {"out_grad": list(range(length)), "x_shape": [length, 1], "axis": 1}
    (tmp_path / "body.json").write_text(json.dumps(request))
    (tmp_path / "Ask.java").write_text(JAVA)
    url = f"{upstream.url}/grad/sum"
    words = {
        "java": ["Ask.java", url, "body.json"],
        "curl": ["-sS", "--http2", "--json", "@body.json", "-w", r"\n", url, url],
    }
    printed = subprocess.check_output([program(name), *words[name]], cwd=tmp_path, timeout=120)
    found = [json.loads(line)["x_grad"]["data"] for line in printed.splitlines()]
    assert found == [request["out_grad"]] * 2


@pytest.mark.parametrize("offer", ["h2c", "websocket"])
@pytest.mark.parametrize("sent", [0, 50, None])
def test_an_offer_to_upgrade_is_ignored_wherever_the_body_starts(upstream, offer, sent):
    body, headers = tagged_body(2), f"Connection: Upgrade\r\nUpgrade: {offer}\r\n"
    with upstream.begin("cumprod", body, sent, headers=headers) as connection:
        if sent is not None:
            upstream.await_metrics({"in_flight": 1})
            connection.sendall(body[sent:])
        assert (gradients(answer_on(connection))["x_grad"] == tagged(2)[2]).all()


def test_close_among_other_connection_options_closes(upstream):
    with upstream.begin("cumprod", tagged_body(1), headers="Connection: TE, close\r\n") as sent:
        assert answer_on(sent).status_code == 200
        assert sent.recv(1) == b""


@pytest.mark.parametrize(
    ("path", "allowed"),
    [("tensors/a", "DELETE, GET"), ("health/live", "GET, HEAD"), ("grad/sum", "POST")],
)
def test_allow_lists_every_method_of_a_path(upstream, path, allowed):
    response = httpx.patch(f"{upstream.url}/{path}")
    assert (response.status_code, response.headers["Allow"]) == (405, allowed)
