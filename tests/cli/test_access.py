"""The key, TLS and stalled clients, through Serve's own proxy."""

import json
import re
import shutil
import socket
import ssl
import subprocess
import sys
import urllib.error
import urllib.request

import openai
import pytest

from ktray.cli.listener import Listener
from ktray.errors import KtrayError
from tests.support.oracle import greedy_requests
from tests.support.server import KTRAY, Server, answer, wait_until
from tests.support.tiny import tiny_model

KEY = "open-sesame"


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    if not shutil.which("openssl"):
        pytest.skip("needs openssl")
    folder = tmp_path_factory.mktemp("tls")
    certificate, key = folder / "cert.pem", folder / "key.pem"
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-out", certificate, "-keyout", key], check=True, capture_output=True)
    return certificate, key


def test_files_that_cannot_give_tls_are_refused_by_name(pem):
    certificate, key = pem
    for files, cause in [
        ((certificate, None), "both"),
        ((key, certificate), "PEM"),
        ((certificate, key / "x"), "key.pem/x"),
    ]:
        with pytest.raises(KtrayError, match=cause):
            Listener("127.0.0.1", 1, *files).check_tls()


def test_a_server_with_tls_and_a_key_answers_only_with_both_and_logs_neither_key_nor_prompt(pem):
    certificate, key = pem
    trusting = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=certificate))
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), trusting)
    options = ["--api-key", KEY, "--ssl-certfile", certificate, "--ssl-keyfile", key, "--verbose"]
    with Server(tiny_model("qwen3", "safetensors").path, *options) as server:
        plain, server.url = server.url, server.url.replace("http", "https")
        server.wait_until_ready()

        def post(url, offered):
            headers = {"x-api-key": offered, "x-request-id": "caf\xe9"}  # which is sent in Latin-1
            body = json.dumps(
                {"prompt": [1, 2], "max_tokens": 2, "ignore_eos": True, "colour": "private words"}
            ).encode()
            return json.load(opener.open(urllib.request.Request(f"{url}/v1/completions", body, headers)))

        assert post(server.url, KEY)["usage"]["completion_tokens"] == 2
        with pytest.raises(urllib.error.HTTPError, match="401"):
            post(server.url, "wrong")
        with pytest.raises((ConnectionError, urllib.error.URLError)):
            post(plain, KEY)
        wait_until(lambda: "x_request_id=caf_" in server.output)
        wait_until(lambda: "Warning: /v1/completions ignores the field 'colour'" in server.output)
        logs = [file.read_text(errors="replace") for file in server.scratch.rglob("logs/**/*") if file.is_file()]
        assert any("Router" in log for log in logs)
        assert not any(secret in log for log in (*logs, server.output) for secret in (KEY, "private words"))


@pytest.mark.slow
def test_each_named_key_has_its_own_cache_and_the_unnamed_one_finds_what_a_keyless_server_stored(tmp_path):
    model = tiny_model("qwen3", "safetensors")
    (request,), options = greedy_requests(model, [100], 2), ["--device", "cpu", "--cache-dir", tmp_path / "cache"]
    with Server(model.path, *options) as server:
        assert answer(server.wait_until_ready().client, request)[1] == 0
        for headers in ({"Origin": "https://other.example"}, {"Host": "other.example"}):
            with pytest.raises(openai.PermissionDeniedError, match=r"other\.example"):
                answer(server.client.with_options(default_headers=headers), request)
        proxied = {"Host": "llm.example", "X-Forwarded-For": "192.0.2.1"}
        assert answer(server.client.with_options(default_headers=proxied), request)[1] == 96
        server.wait_until_saved()

    first, second, third = (digit * 16 for digit in "123")
    (tmp_path / "keys").write_text(f'"old"\nana: {first}\nben: {second}\nana: {third}\n')
    with Server(model.path, *options, "--api-key-file", tmp_path / "keys") as server:
        server.wait_until_ready()
        keys = [first, second, "old", third, second]
        assert [answer(server.client.with_options(api_key=key), request)[1] for key in keys] == [0, 0, 96, 96, 96]
        wait_until(lambda: server.output.count("route=") == len(keys))
        assert sorted(re.findall(r"(?m)^time=\S+ .* key_name=(\S+)", server.output)) == ["ana", "ana", "ben", "ben"]


@pytest.mark.slow
def test_a_client_that_stops_reading_loses_its_requests():
    body = {"prompt": [[1]] * 2, "n": 128, "max_tokens": 10**6, "ignore_eos": True, "logprobs": 20, "stream": True}
    with Server(tiny_model("qwen3", "safetensors").path, "--max-batch-size", 1) as server, socket.socket() as client:
        server.wait_until_ready()
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        client.connect(("127.0.0.1", int(server.url.rpartition(":")[2])))
        data = json.dumps(body).encode()
        client.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: h\r\nContent-Length: %d\r\n\r\n%s" % (len(data), data))
        wait_until(lambda: server.stats()["served"]["requests"], 400)
        server.wait_until_idle()
        stats = server.stats()
        assert 0 < stats["served"]["completion_tokens"] < 255 * (stats["context_length"] - 1)


@pytest.mark.slow
def test_a_server_beyond_loopback_warns_that_it_has_no_key():
    """In a network namespace of its own, which has nothing but loopback."""
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rn", "true"]).returncode:
        pytest.skip("needs network namespaces")
    bring_up = (
        "import fcntl, os, socket, struct, sys\n"
        "fcntl.ioctl(socket.socket(), 0x8914, struct.pack('16sH22x', b'lo', 1))  # SIOCSIFFLAGS\n"
        "os.execv(sys.argv[1], sys.argv[1:])"
    )
    isolated = ("unshare", "-rn", sys.executable, "-c", bring_up, *KTRAY)
    with Server(tiny_model("qwen3", "safetensors").path, "--host", "0.0.0.0", command=isolated) as server:
        server.url = server.url.replace("127.0.0.1", "0.0.0.0")
        assert "anyone who can reach 0.0.0.0" in server.wait_until_ready().output
