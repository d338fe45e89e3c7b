"""As much of the Hugging Face hub as a download needs, on loopback."""

import contextlib
import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}  # name -> file -> bytes
        self.branches = {}  # name -> branch other than main -> file -> bytes
        self.requests = []
        self.downloads = []


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = urlsplit(self.path).path
        self.server.requests.append(path)
        repository, rest = re.fullmatch(r"(?:/api/models)?/([^/]*/?[^/]*)(.*)", path).groups()
        files = self.server.repositories.get(repository)
        if files is None:
            return self._answer(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        branches = {"main": files} | self.server.branches.get(repository, {})
        revision = unquote(rest.split("/")[2]) if rest else "main"
        files = branches.get(revision) or {_commit(files): files for files in branches.values()}.get(revision)
        if files is None:
            return self._answer(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
        commit = _commit(files)
        if rest.startswith("/resolve/"):
            name = unquote(rest.split("/", 3)[3])
            if self.command == "GET":
                self.server.downloads.append(name)
            return self._answer(200, files[name], {"X-Repo-Commit": commit, "ETag": f'"{_digest(files[name])}"'})
        if rest.startswith("/tree/"):
            listing = [{"type": "file", "path": n, "size": len(b), "oid": _digest(b)} for n, b in files.items()]
        else:
            listing = {"id": repository, "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        return self._answer(200, json.dumps(listing).encode(), {})

    do_HEAD = do_GET

    def _answer(self, status, body, headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            with contextlib.suppress(ConnectionError):  # a client that wants only a header hangs up
                self.wfile.write(body)

    def log_message(self, *_):
        pass


def _commit(files):
    return _digest(b"".join(name.encode() + content for name, content in files.items()))


def _digest(content):
    return hashlib.sha1(content).hexdigest()
