"""Which sites may use a server that has no key. Every host name here ends up on this test's own loopback ports."""

import os
import shutil
import socket
import subprocess
from contextlib import closing, contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from ktray.api.access import ApiKey
from ktray.cli.spawn import free_port
from ktray.settings import Settings
from tests.api.server import PATIENCE, serve
from tests.api.test_page import QUIET
from tests.support.server import wait_until

SITE, OTHER = "llm.example", "other.example"
BODY = {"prompt": "a"}
PROXIED = {"X-Forwarded-For": "192.0.2.1"}
# What people put beside `proxy_pass`.
NGINX_SETUPS = {
    "bare": "",
    "host": "proxy_set_header Host $host;",
    "usual": "proxy_http_version 1.1; proxy_set_header Host $http_host; proxy_set_header X-Real-IP $remote_addr;",
}


def status(server, headers, path="/v1/completions"):
    headers = {name: value.format(port=server.port) for name, value in headers.items()}
    return server.call("POST", path, BODY, headers)[0]


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": f"https://{OTHER}"},
        {"Origin": f"http://{OTHER}:{{port}}", "Sec-Fetch-Site": "cross-site"},
        {"Origin": "null"},
        {"Origin": "http://192.0.2.1"},
        {"Origin": f"http://localhost.{OTHER}"},
        {"Origin": f"http://127.0.0.1.{OTHER}"},
        {"Origin": "http://[bad"},
        {"Origin": f"https://{OTHER}", "Host": SITE} | PROXIED,
        {"Host": OTHER},
        {"Host": f"localhost.{OTHER}:{{port}}"},
        {"Host": f"{OTHER}:port"},
        {"Host": f"{OTHER}:{{port}}", "Origin": f"http://{OTHER}:{{port}}", "x-ktray-page": "1"},
        {"Host": f"{OTHER}.:{{port}}", "X-Forwarded-Host": "localhost"} | PROXIED,
    ],
)
def test_another_site_is_refused_before_the_model_hears_of_it(server, headers):
    assert (status(server, headers), server.engine.requests) == (403, [])


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "http://127.0.0.1:{port}"},
        {"Origin": "http://localhost:3000", "Host": "LOCALHOST:{port}"},
        {"Origin": "http://[::1]:5173", "Host": "[::1]:{port}"},
        {"Origin": "http://tauri.localhost"},
        {"Origin": "app://obsidian.md"},
        {"Origin": "file://"},
        {"Origin": "vscode-webview://1a2b"},
        {"Origin": "chrome-extension://abcdef"},
        {"Host": "10.1.2.3:8000"},
        {"Host": "ktray:8000"},
        {"Host": "host.docker.internal:{port}"},
        {"Host": "ktray.models.svc.cluster.local:{port}"},
        {"Host": f"{socket.gethostname()}:{{port}}"},
        {"Host": SITE, "Origin": f"https://{SITE}"} | PROXIED,
        {"Host": f"{SITE}:{{port}}", "Via": "1.1 Caddy"},
        {"Origin": f"https://{SITE}", "X-Forwarded-Host": SITE},
        {"Origin": f"https://{SITE}", "Sec-Fetch-Site": "same-origin"},
    ],
)
def test_local_pages_apps_services_and_proxies_are_served(server, headers):
    assert status(server, headers) == 200


def test_a_refusal_names_the_site_and_the_remedy_and_covers_every_route(server):
    code, answer = server.call("POST", "/api/chat", BODY, {"Origin": f"https://{OTHER}"})
    assert (code, f"'https://{OTHER}'" in answer["error"], "--cors-origins" in answer["error"]) == (403, True, True)
    for path in ("/", "/health", "/stats", "/v1/models"):
        assert server.call("GET", path, headers={"Host": OTHER})[1]["error"]["code"] == "forbidden_site"


def test_only_desktop_apps_get_cors_headers_unasked(server):
    def allowed(origin):
        asking = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        with closing(server.send("OPTIONS", "/v1/completions", None, asking)) as connection:
            return connection.getresponse().getheader("access-control-allow-origin") == origin

    assert all(map(allowed, ["tauri://localhost", "https://tauri.localhost", "app://.", "vscode-file://vscode-app"]))
    assert not any(map(allowed, ["http://localhost:3000", "null", f"https://tauri.localhost.{OTHER}"]))


@pytest.mark.parametrize(
    ("origins", "key", "statuses"),
    [(f"https://{SITE}", None, [200, 200, 403]), ("*", None, [200, 200, 200]), (None, "k", [200, 200, 200])],
)
def test_cors_origins_or_a_key_let_other_sites_in(agent_codec, origins, key, statuses):
    cases = [{"Origin": f"https://{SITE}"}, {"Host": SITE}, {"Origin": f"https://{OTHER}", "Host": OTHER}]
    with serve(agent_codec, Settings(model="m", cors_origins=origins), key and ApiKey.find(key, None)) as server:
        assert [status(server, case | {"x-api-key": "k"}) for case in cases] == statuses


def test_on_a_network_any_host_name_is_served_but_no_other_sites_page(agent_codec):
    def in_pod(app):
        async def wrapped(scope, receive, send):
            await app(scope | {"server": ("10.1.2.3", 8000)}, receive, send)

        return wrapped

    with serve(agent_codec, wrap=in_pod) as server:
        assert status(server, {"Host": "ktray.models:8000"}) == 200
        assert status(server, {"Host": SITE, "Origin": f"http://{SITE}"}) == 200
        assert status(server, {"Host": SITE, "Origin": f"http://{OTHER}"}) == 403


@contextmanager
def nginx(folder, upstream):
    """Yields a port for each of NGINX_SETUPS."""
    program = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin") or pytest.skip("needs nginx on PATH")
    ports = {name: free_port() for name in NGINX_SETUPS}
    servers = "".join(
        f"server {{ listen 127.0.0.1:{ports[name]}; location / {{ proxy_pass {upstream}; {setup} }} }}"
        for name, setup in NGINX_SETUPS.items()
    )
    paths = "".join(f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    (config := folder / "nginx.conf").write_text(
        f"daemon off; master_process off; pid pid; events {{}} http {{ access_log off; {paths} {servers} }}"
    )
    with subprocess.Popen([program, "-p", folder, "-c", config, "-e", "stderr"]) as process:
        try:
            wait_until((folder / "pid").exists, PATIENCE)
            yield ports.values()
        finally:
            process.kill()


@pytest.fixture(scope="module")
def tab():
    chromium = shutil.which("chromium") or pytest.skip("needs chromium on PATH")
    flags = [flag.replace("=MAP", "=MAP *.example 127.0.0.1, MAP") for flag in QUIET]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=flags).new_page()


POST = "url => fetch(url, {method: 'POST', mode: 'no-cors', body: '{\"prompt\": \"a\"}'}).then(answer => answer.status)"
FORGED_POST = """() => fetch('/v1/completions', {
    method: 'POST', body: '{"prompt": "a"}', headers: {'x-forwarded-for': '1', via: '1', 'x-ktray-page': '1'}
}).then(answer => answer.status)"""


@pytest.mark.slow
def test_in_a_browser_another_site_reaches_the_model_neither_directly_nor_by_rebinding(server, tab):
    assert tab.goto(f"http://{OTHER}:{server.port}/").status == 403
    assert tab.evaluate(FORGED_POST) == 403
    with tab.expect_response("**/v1/completions") as answer:
        tab.evaluate(POST, f"{server.url}/v1/completions")
    assert (answer.value.status, server.engine.requests) == (403, [])


@pytest.mark.slow
def test_behind_nginx_the_page_chats_and_another_site_still_cannot(server, tab, tmp_path):
    with nginx(tmp_path, server.url) as ports:
        for port in ports:
            server.engine.reset()
            tab.goto(f"http://{OTHER}:{server.port}/")
            tab.evaluate(POST, f"http://{SITE}:{port}/v1/completions")
            assert server.engine.requests == []
            tab.goto(f"http://{SITE}:{port}/")
            tab.locator("#message").fill("hi")
            tab.keyboard.press("Enter")
            expect(tab.locator(".text").last).to_have_text("ok", timeout=1000 * PATIENCE)
