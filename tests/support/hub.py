"""A stand-in for the Hugging Face hub on this machine, so that the real client's code runs."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from huggingface_hub import constants, file_download, hf_api, hf_hub_url

COMMIT = "0" * 40
OTHER_COMMIT = "1" * 40  # of the revision "other", whose files are in the folder name@other
_URL = re.compile(r"(?:/api/models)?/([^/]+/[^/?]+)(?:/(resolve|tree|revision)/([^/?]+)/?([^?]*))?")


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {**headers, "Content_Length": len(body)}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def do_GET(self):
        match = _URL.match(self.path)
        if not match or not (folder := self.server.root / match[1]).is_dir():
            return self.reply(401, X_Error_Code="RepoNotFound")
        repository, kind, revision, name = match.groups()
        commit = COMMIT
        if revision not in (None, "main", COMMIT):
            commit = OTHER_COMMIT
            folder = folder.with_name(f"{folder.name}@other")
            if revision not in ("other", commit) or not folder.is_dir():
                return self.reply(404, X_Error_Code="RevisionNotFound")
        files = {str(f.relative_to(folder)): f for f in folder.rglob("*") if f.is_file()}
        if kind == "tree":
            tree = [
                {"type": "file", "path": path, "size": file.stat().st_size, "oid": _etag(file)}
                for path, file in files.items()
            ]
            return self.reply(200, json.dumps(tree).encode())
        if kind != "resolve":
            siblings = [{"rfilename": path} for path in files]
            info = {"id": repository, "sha": commit, "siblings": siblings}
            return self.reply(200, json.dumps(info).encode())
        if "gated" in repository:
            return self.reply(401, X_Error_Code="GatedRepo", X_Error_Message="Accept the licence.")
        if name not in files:
            return self.reply(404, X_Error_Code="EntryNotFound")
        if self.command == "GET":
            self.server.served.add(name)
        self.reply(200, files[name].read_bytes(), ETag=_etag(files[name]), X_Repo_Commit=commit)

    do_HEAD = do_GET


def _etag(file):
    return hashlib.sha1(file.read_bytes()).hexdigest()


@contextmanager
def serve(root, monkeypatch):
    """Serves the folders root/owner/name. The server's `served` holds the files downloaded."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.root, server.served = root, set()
        url = f"http://127.0.0.1:{server.server_port}"
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        # Older releases copy the template into this module.
        monkeypatch.setattr(file_download, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(root / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        for address in (hf_hub_url("a/b", "c"), hf_api.HfApi().endpoint):
            assert address.startswith(url), "this release of the client would ask the real hub"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
