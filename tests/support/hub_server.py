"""A stand-in for the Hugging Face Hub on loopback, with as much of its API as an upload and a download use."""

import base64
import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKEN = "hf_standInToken"
_DATE = "2026-01-01T00:00:00.000Z"


def conversion(number, status, author="SFconvertbot"):
    title = "Adding `safetensors` variant of this model"
    metadata = {"repo": {"name": "owner/model", "type": "model"}, "createdAt": _DATE, "isPullRequest": True}
    return metadata | {"num": number, "title": title, "status": status, "author": {"name": author}}


def _listing(files):
    return [
        {"type": "file", "path": name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
        for name, content in files.items()
    ]


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.private, self.files, self.blobs = {}, {}, {}
        self.drops_commits = False
        self.scope = None
        """The one repository that the token may use."""
        self.commits, self.refs, self.discussions = {}, {}, []
        """To download: each commit's parent and files, and the commit that each branch is at."""

    def add_commit(self, ref, folder, parent=None):
        commit = self.refs[ref] = f"{len(self.commits) + 1:040x}"
        self.commits[commit] = parent, {path.name: path.read_bytes() for path in folder.iterdir()}
        return commit


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, body, status=200, headers=()):
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in headers:
            self.send_header(name, value)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)

    def answer(self):
        hub, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.command == "PUT":
            hub.blobs[self.path[1:]] = body
            return self.reply({})
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return self.reply({"error": "Invalid credentials"}, 401)
        if self.path == "/api/repos/create":
            return self.create(json.loads(body))
        if "/preupload/" in self.path:
            modes = {
                file["path"]: "lfs" if file["path"].endswith((".safetensors", ".gguf")) else "regular"
                for file in json.loads(body)["files"]
            }
            return self.reply(
                {"files": [{"path": path, "uploadMode": mode, "shouldIgnore": False} for path, mode in modes.items()]}
            )
        if self.path.endswith("/objects/batch"):
            objects = [
                item | {"actions": {"upload": {"href": f"{hub.url}/{item['oid']}"}}}
                for item in json.loads(body)["objects"]
            ]
            return self.reply({"transfer": "basic", "objects": objects})
        if "/commit/" in self.path:
            return None if hub.drops_commits else self.commit(body)
        if hub.commits:
            return self.download(unquote(urlsplit(self.path).path))
        if "/tree/" in self.path:
            return self.reply(_listing(hub.files))
        if self.path in ("/api/whoami-v2", "/api/validate-yaml"):
            return self.reply({"name": "someone"})
        repo = urlsplit(self.path).path.removeprefix("/api/models/")
        return self.reply({"id": repo, "private": hub.private[repo]}) if repo in hub.private else self.reply({}, 404)

    do_GET = do_HEAD = do_POST = do_PUT = answer

    def download(self, path):
        hub = self.server
        if path.endswith("/discussions"):
            return self.reply({"count": len(hub.discussions), "start": 0, "discussions": hub.discussions})
        if file := re.fullmatch(r".*/resolve/(\w+)/(.+)", path):
            if (content := hub.commits[file[1]][1].get(file[2])) is None:
                return self.reply({}, 404, [("X-Error-Code", "EntryNotFound")])
            if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
                return self.reply(content[int(span[1]) : int(span[2]) + 1], 206)
            return self.reply(content, 200, [("ETag", hashlib.sha1(content).hexdigest()), ("X-Repo-Commit", file[1])])
        asked = re.fullmatch(r"/api/models/(\w+/\w+)(?:/(revision|tree|commits)/(.+))?", path)
        commit = hub.refs.get(asked[3] or "main", asked[3])
        if commit not in hub.commits:
            return self.reply({}, 404, [("X-Error-Code", "RevisionNotFound")])
        parent, files = hub.commits[commit]
        if asked[2] == "commits":
            entry = {"authors": [], "date": _DATE, "title": "", "message": ""}
            return self.reply([entry | {"id": known} for known in (commit, parent) if known])
        metadata = {"id": asked[1], "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        return self.reply(_listing(files) if asked[2] == "tree" else metadata)

    def create(self, request):
        hub, repo = self.server, f"{request['organization']}/{request['name']}"
        status = 403 if request["organization"] != "someone" or hub.scope else 409 if repo in hub.private else 200
        if status == 200:
            hub.private[repo] = request.get("private") or request.get("visibility") == "private"
        self.reply({"url": f"{hub.url}/{repo}"}, status)

    def commit(self, body):
        for entry in map(json.loads, body.splitlines()):
            if entry["key"] == "deletedFile":
                del self.server.files[entry["value"]["path"]]
            if entry["key"] in ("file", "lfsFile"):
                value = entry["value"]
                self.server.files[value["path"]] = (
                    base64.b64decode(value["content"]) if "content" in value else self.server.blobs[value["oid"]]
                )
        self.reply({"commitUrl": f"{self.server.url}/someone/repo/commit/{'0' * 40}", "commitOid": "0" * 40})
