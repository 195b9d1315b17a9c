"""A stand-in for the Hugging Face Hub on loopback, with as much of its API as an upload and a download use."""

import base64
import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKEN = "hf_standInToken"
_DATE = "2026-01-01T00:00:00.000Z"
_USER = "someone"


def conversion(number, status, author="SFconvertbot"):
    """Returns the Hub's record of a pull request that adds safetensors weights."""
    return {
        "repo": {"name": "owner/model", "type": "model"},
        "createdAt": _DATE,
        "isPullRequest": True,
        "num": number,
        "title": "Adding `safetensors` variant of this model",
        "status": status,
        "author": {"name": author},
    }


def _listing(files):
    return [
        {"type": "file", "path": name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
        for name, content in files.items()
    ]


class Hub(ThreadingHTTPServer):
    """The server's state, which a test sets up and reads."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        # For uploads.
        self.private = {}
        """By repository, whether it is private."""
        self.files = {}
        self.blobs = {}
        """Large files, by their hash."""
        self.drops_commits = False
        self.scope = None
        """The one repository that the token may use."""
        # For downloads.
        self.commits = {}
        """Each commit's parent and files."""
        self.refs = {}
        """The commit that each branch is at."""
        self.discussions = []

    def add_commit(self, ref, folder, parent=None):
        commit = f"{len(self.commits) + 1:040x}"
        files = {path.name: path.read_bytes() for path in folder.iterdir()}
        self.refs[ref] = commit
        self.commits[commit] = (parent, files)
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
        if self.command != "HEAD":
            self.wfile.write(content)

    def route(self):
        hub = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.command == "PUT":
            hub.blobs[self.path[1:]] = body
            self.reply({})
        elif self.headers.get("Authorization") != f"Bearer {TOKEN}":
            self.reply({"error": "Invalid credentials"}, 401)
        elif self.path == "/api/repos/create":
            self.create(json.loads(body))
        elif "/preupload/" in self.path:
            self.choose_upload_modes(json.loads(body)["files"])
        elif self.path.endswith("/objects/batch"):
            self.offer_upload_addresses(json.loads(body)["objects"])
        elif "/commit/" in self.path:
            if not hub.drops_commits:
                self.commit(body)
        elif hub.commits:
            self.download(unquote(urlsplit(self.path).path))
        elif "/tree/" in self.path:
            self.reply(_listing(hub.files))
        elif self.path in ("/api/whoami-v2", "/api/validate-yaml"):
            self.reply({"name": _USER})
        else:
            self.describe_repo(urlsplit(self.path).path.removeprefix("/api/models/"))

    do_GET = do_HEAD = do_POST = do_PUT = route

    # Uploads.

    def create(self, request):
        hub = self.server
        repo = f"{request['organization']}/{request['name']}"
        if request["organization"] != _USER or hub.scope:
            status = 403
        elif repo in hub.private:
            status = 409
        else:
            status = 200
            hub.private[repo] = request.get("private") or request.get("visibility") == "private"
        self.reply({"url": f"{hub.url}/{repo}"}, status)

    def describe_repo(self, repo):
        if repo in self.server.private:
            self.reply({"id": repo, "private": self.server.private[repo]})
        else:
            self.reply({}, 404)

    def choose_upload_modes(self, files):
        entries = []
        for file in files:
            mode = "lfs" if file["path"].endswith((".safetensors", ".gguf")) else "regular"
            entries.append({"path": file["path"], "uploadMode": mode, "shouldIgnore": False})
        self.reply({"files": entries})

    def offer_upload_addresses(self, objects):
        for item in objects:
            item["actions"] = {"upload": {"href": f"{self.server.url}/{item['oid']}"}}
        self.reply({"transfer": "basic", "objects": objects})

    def commit(self, body):
        hub = self.server
        for entry in map(json.loads, body.splitlines()):
            value = entry["value"]
            if entry["key"] == "deletedFile":
                del hub.files[value["path"]]
            elif entry["key"] == "file":
                hub.files[value["path"]] = base64.b64decode(value["content"])
            elif entry["key"] == "lfsFile":
                hub.files[value["path"]] = hub.blobs[value["oid"]]
        commit = "0" * 40
        self.reply({"commitUrl": f"{hub.url}/{_USER}/repo/commit/{commit}", "commitOid": commit})

    # Downloads.

    def download(self, path):
        hub = self.server
        file_request = re.fullmatch(r".*/resolve/(\w+)/(.+)", path)
        if path.endswith("/discussions"):
            self.reply({"count": len(hub.discussions), "start": 0, "discussions": hub.discussions})
        elif file_request:
            self.send_file(*file_request.groups())
        else:
            api_request = re.fullmatch(r"/api/models/(\w+/\w+)(?:/(revision|tree|commits)/(.+))?", path)
            self.describe_revision(*api_request.groups())

    def send_file(self, commit, name):
        _, files = self.server.commits[commit]
        content = files.get(name)
        byte_range = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if content is None:
            self.reply({}, 404, [("X-Error-Code", "EntryNotFound")])
        elif byte_range:
            first, last = map(int, byte_range.groups())
            self.reply(content[first : last + 1], 206)
        else:
            self.reply(content, 200, [("ETag", hashlib.sha1(content).hexdigest()), ("X-Repo-Commit", commit)])

    def describe_revision(self, repo, endpoint, revision):
        hub = self.server
        commit = hub.refs.get(revision or "main", revision)
        if commit not in hub.commits:
            self.reply({}, 404, [("X-Error-Code", "RevisionNotFound")])
            return
        parent, files = hub.commits[commit]
        if endpoint == "commits":
            entry = {"authors": [], "date": _DATE, "title": "", "message": ""}
            self.reply([entry | {"id": commit_id} for commit_id in (commit, parent) if commit_id])
        elif endpoint == "tree":
            self.reply(_listing(files))
        else:
            self.reply({"id": repo, "sha": commit, "siblings": [{"rfilename": name} for name in files]})
