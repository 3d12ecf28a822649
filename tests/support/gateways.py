"""Real gateways in front of a server. Each yields a URL that has a path prefix."""

import json
import shutil
import socket
import subprocess
from contextlib import contextmanager

import httpx
import pytest

from servers import eventually


def program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def _listening(command, port):
    def is_up():
        assert process.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(command) as process:
        try:
            eventually(is_up)
            yield
        finally:
            process.kill()


@contextmanager
def nginx(folder, upstream, directives="", has_tls=False):
    """With TLS, the certificate to trust is cert.pem in the folder."""
    command = [program("nginx"), "-p", folder, "-c", "nginx.conf", "-e", "stderr"]
    port, tls = _free_port(), ""
    if has_tls:
        subject = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
        make_key = [
            "openssl",
            "req",
            "-x509",
            "-newkey",
            "rsa:2048",
            "-nodes",
            "-keyout",
            "key.pem",
        ]
        subprocess.run([*make_key, "-out", "cert.pem", *subject], cwd=folder, check=True)
        tls = " ssl; ssl_certificate cert.pem; ssl_certificate_key key.pem"
    kinds = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
    (folder / "nginx.conf").write_text(f"""
        daemon off; master_process off; pid nginx.pid; events {{}}
        http {{
          access_log off; client_max_body_size 20m; {" ".join(f"{k}_temp_path {k};" for k in kinds)}
          limit_req_zone $server_port zone=calls:1m rate=5r/s; limit_req_status 429;
          server {{
            listen 127.0.0.1:{port}{tls};
            location /behind/ {{ proxy_pass {upstream}/; {directives} }}
          }}
        }}""")
    with _listening(command, port):
        yield f"http{'s' * has_tls}://127.0.0.1:{port}/behind"


@contextmanager
def traefik(folder, upstream, **middlewares):
    port, middlewares = _free_port(), middlewares | {"stripPrefix": {"prefixes": ["/behind"]}}
    route = {"rule": "PathPrefix(`/behind`)", "service": "ours", "middlewares": [*middlewares]}
    routing = {
        "routers": {"ours": route},
        "middlewares": {name: {name: options} for name, options in middlewares.items()},
        "services": {"ours": {"loadBalancer": {"servers": [{"url": upstream}]}}},
    }
    # JSON is YAML too.
    (folder / "routes.yml").write_text(json.dumps({"http": routing}))
    command = [
        program("traefik"),
        f"--entrypoints.web.address=127.0.0.1:{port}",
        f"--providers.file.filename={folder}/routes.yml",
        "--global.checknewversion=false",
        "--global.sendanonymoususage=false",
    ]
    with _listening(command, port):
        url = f"http://127.0.0.1:{port}/behind"
        eventually(lambda: httpx.get(f"{url}/health/live").is_success)
        yield url
