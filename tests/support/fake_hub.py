"""This module serves model folders on loopback, with the Hub's API for downloads."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_API = re.compile(r"/api/models/([^/]+/[^/]+)(?:/(revision|tree)/([^/]+))?")
_FILE = re.compile(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)")
TOKEN = "hf_TheSecretOfThisTest"


class FakeHub:
    """This is a Hub on which `publish` makes commits. A gated model needs TOKEN."""

    def __init__(self):
        self.downloads, self._commits, self._gated = [], {}, set()
        hub = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                is_known = self.headers.get("Authorization") == f"Bearer {TOKEN}"
                status, headers, body = hub._answer(self.command, self.path.split("?")[0], is_known)
                self.send_response(status)
                for name, value in (headers | {"Content-Length": len(body)}).items():
                    self.send_header(name, str(value))
                self.end_headers()
                self.wfile.write(body if self.command == "GET" else b"")

            do_HEAD = do_GET

            def log_message(self, *arguments):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def publish(self, name, folder, gated=False):
        """Make the folder's files the newest commit of a model, and return that commit."""
        files = {path.name: path.read_bytes() for path in sorted(folder.iterdir())}
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self._commits.setdefault(name, {}).update(
            {commit: (commit, files), "main": (commit, files)}
        )
        self._gated |= {name} if gated else set()
        return commit

    def _answer(self, method, path, is_known):
        api, file = _API.fullmatch(path), _FILE.fullmatch(path)
        name, revision = (
            (api[1], api[3] or "main") if api else file.group(1, 2) if file else ("", "")
        )
        if name not in self._commits:
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        if revision not in self._commits[name]:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        commit, files = self._commits[name][revision]
        digests = {each: hashlib.sha1(data).hexdigest() for each, data in files.items()}
        if api and api[2] == "tree":
            tree = [
                {"type": "file", "path": each, "size": len(data), "oid": digests[each]}
                for each, data in files.items()
            ]
            return 200, {}, json.dumps(tree).encode()
        if api:
            siblings = [{"rfilename": each} for each in files]
            return 200, {}, json.dumps({"id": name, "sha": commit, "siblings": siblings}).encode()
        if name in self._gated and not is_known:
            return 401, {"X-Error-Code": "GatedRepo"}, b""
        if file[3] not in files:
            return 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
        self.downloads += [file[3]] if method == "GET" else []
        return 200, {"X-Repo-Commit": commit, "ETag": f'"{digests[file[3]]}"'}, files[file[3]]

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *exception):
        self._server.shutdown()
        self._server.server_close()
