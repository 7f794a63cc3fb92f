"""A simulated Hugging Face hub on loopback. It has only the revision `v2`."""

import hashlib
import json
import re
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

COMMIT = "c" * 40


class Hub(BaseHTTPRequestHandler):
    def answer(self):
        path = self.path.partition("?")[0]
        found = re.fullmatch(r"(?:/api/models)?/acme/(\w+)/(\w+)/(\w+)/?(.*)", path)
        if not found or found[3] not in ("v2", COMMIT):
            return 404, "RevisionNotFound", b""
        folder, kind, name = self.server.folders[found[1]], found[2], found[4]
        files = {str(f.relative_to(folder)): f for f in folder.rglob("*") if f.is_file()}
        if kind == "resolve":
            return (
                (200, "", files[name].read_bytes())
                if name in files
                else (404, "EntryNotFound", b"")
            )
        listed = [
            {"type": "file", "path": name, "rfilename": name, "size": f.stat().st_size, "oid": "0"}
            for name, f in files.items()
            if name.startswith(found[4])
        ]
        about = {"id": f"acme/{found[1]}", "sha": COMMIT, "siblings": listed}
        return 200, "", json.dumps(listed if kind == "tree" else about).encode()

    def do_HEAD(self):
        status, error, body = self.answer()
        etag = hashlib.sha1(body).hexdigest()
        if part := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or ""):
            body = body[int(part[1]) : int(part[2]) + 1]
        self.send_response(status)
        self.send_header("X-Error-Code", error)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", etag)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(body := self.do_HEAD())
        self.server.sent[self.path.rpartition("/")[2]] += len(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(source, exported, tmp_path, monkeypatch):
    from huggingface_hub import hf_api

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folders = {"float": source, "ours": exported}
        server.sent = Counter()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        # The variables are for other processes, since this one has read them already.
        for name, value in {"HF_ENDPOINT": url, "HF_HUB_CACHE": str(tmp_path / "cache")}.items():
            monkeypatch.setenv(name, value)
            monkeypatch.setattr(constants, name.replace("HF_END", "END"), value)
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        yield server
        server.shutdown()
