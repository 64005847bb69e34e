"""A stand-in for the Hugging Face Hub on loopback, with the endpoints that a push and a download use."""

import base64
import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKEN = "hf_" + "standInToken" * 3


@dataclass
class Repository:
    private: bool
    commits: dict = field(default_factory=lambda: {"0" * 40: {".gitattributes": b""}})
    """The files of each commit, by its hash, oldest first."""

    @property
    def head(self):
        return next(reversed(self.commits))

    @property
    def files(self):
        return self.commits[self.head]

    def commit(self, files):
        self.commits[hashlib.sha1(repr((self.head, files)).encode()).hexdigest()] = files


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.downloaded = {}, []
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _route(self):
        path = unquote(urlsplit(self.path).path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        logged_in = self.headers.get("Authorization") == f"Bearer {TOKEN}"
        if path == "/api/validate-yaml":
            return self._reply({})
        if self.command == "POST" and not logged_in:
            return self._reply({"error": "Invalid credentials in Authorization header"}, 401)
        if path == "/api/repos/create":
            return self._create(json.loads(body))
        found = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)(?:/(\w+)/([^/]+)/?(.*))?", path)
        name, action, revision, file = found.groups() if found else [None] * 4
        repo = self.server.repos.get(name)
        if not repo or (repo.private and not logged_in):
            return self._reply({"error": "Not found"}, 404 if logged_in else 401, {"X-Error-Code": "RepoNotFound"})
        sha = repo.head if revision in (None, "main") else revision
        if sha not in repo.commits:
            return self._reply({"error": "Invalid rev id"}, 404, {"X-Error-Code": "RevisionNotFound"})
        files = repo.commits[sha]
        if action == "resolve":
            self.server.downloaded += [file] if self.command == "GET" else []
            return self._reply(files[file], headers={"X-Repo-Commit": sha, "ETag": f'"{_hash(files[file])}"'})
        if action == "tree":
            return self._reply([{"type": "file", "path": x, "size": len(y), "oid": _hash(y)} for x, y in files.items()])
        if action == "preupload":
            regular = {"uploadMode": "regular", "shouldIgnore": False}
            return self._reply({"files": [{"path": x["path"], **regular} for x in json.loads(body)["files"]]})
        if action == "commit":
            return self._commit(name, repo, map(json.loads, body.splitlines()))
        siblings = [{"rfilename": x} for x in files]
        return self._reply({"id": name, "sha": sha, "private": repo.private, "siblings": siblings})

    do_GET = do_HEAD = do_POST = _route

    def _create(self, request):
        name = f"{request['organization']}/{request['name']}"
        self.server.repos[name] = Repository(request.get("private", request.get("visibility") == "private"))
        self._reply({"url": f"{self.server.url}/{name}"})

    def _commit(self, name, repo, lines):
        files = dict(repo.files)
        for line in lines:
            if line["key"] == "file":
                files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del files[line["value"]["path"]]
        repo.commit(files)
        self._reply({"commitOid": repo.head, "commitUrl": f"{self.server.url}/{name}/commit/{repo.head}"})

    def _reply(self, content, status=200, headers=None):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Type": "application/json", "Content-Length": len(data), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)


def _hash(data):
    return hashlib.sha1(data).hexdigest()
