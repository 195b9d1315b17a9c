"""A stand-in for the Hugging Face Hub on loopback, with as much of its API as an upload uses."""

import base64
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOKEN = "hf_standInToken"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.private, self.files, self.blobs = {}, {}, {}
        self.drops_commits = False


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, body, status=200):
        content = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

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
        repo = self.path.removeprefix("/api/models/")
        return self.reply({"id": repo, "private": hub.private[repo]} if repo in hub.private else {"name": "someone"})

    do_GET = do_POST = do_PUT = answer

    def create(self, request):
        hub, repo = self.server, f"{request['organization']}/{request['name']}"
        status = 403 if request["organization"] != "someone" else 409 if repo in hub.private else 200
        hub.private.setdefault(repo, request.get("private") or request.get("visibility") == "private")
        self.reply({"url": f"{hub.url}/{repo}"}, status)

    def commit(self, body):
        for entry in map(json.loads, body.splitlines()):
            if entry["key"] in ("file", "lfsFile"):
                value = entry["value"]
                self.server.files[value["path"]] = (
                    base64.b64decode(value["content"]) if "content" in value else self.server.blobs[value["oid"]]
                )
        self.reply({"commitUrl": f"{self.server.url}/someone/repo/commit/{'0' * 40}", "commitOid": "0" * 40})
