"""A Hub on loopback, which answers as huggingface_hub's source says that huggingface.co does."""

import hashlib
import json
import re
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread
from urllib.parse import unquote

import huggingface_hub
import pytest
from huggingface_hub import constants

TOKEN = "hf_made_up_for_the_tests"
_LARGE = (".safetensors", ".gguf")  # These are in LFS, behind a redirect.
_RESOLVE = re.compile(r"/(?P<name>[^/]+/[^/]+)/resolve/(?P<revision>[^/]+)/(?P<path>.+)")
_API = re.compile(r"/api/models/(?P<name>[^/]+/[^/]+)(/(?P<call>revision|tree)/(?P<revision>[^/]+)/?(?P<path>.*))?")


def _sha256(data):
    return hashlib.sha256(data).hexdigest()


class Hub:
    """`faults` maps a file's name to "drop", "cut", "cut once" or a status. A mirror's 404 is a bare one."""

    def __init__(self):
        self.commits, self.gated, self.faults, self.is_mirror, self.requests = {}, set(), {}, False, []

    def push(self, name, folder):
        """Makes the folder's files the repository's newest commit, and returns that."""
        paths = sorted(path for path in Path(folder).rglob("*") if path.is_file())
        files = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
        commit = hashlib.sha1(b"".join([name.encode(), *files.values()])).hexdigest()
        self.commits.setdefault(name, {})[commit] = files
        return commit

    def answer(self, path, token):
        """The status, the headers and the body."""
        if path.startswith("/lfs/"):
            every = (data for commits in self.commits.values() for files in commits.values() for data in files.values())
            return 200, {}, next(data for data in every if _sha256(data) == path.split("/")[2])
        if not (asked := _API.fullmatch(path) or _RESOLVE.fullmatch(path)):
            return 404, {}, b""
        if (commits := self.commits.get(asked["name"])) is None:
            return (404, {"X-Error-Code": "RepoNotFound"}, b"") if token else (401, {"X-Error-Message": "Invalid"}, b"")
        if asked["name"] in self.gated and asked.re is _RESOLVE and token != f"Bearer {TOKEN}":
            return 401, {"X-Error-Code": "GatedRepo"}, b""
        commit = [*commits][-1] if asked["revision"] in (None, "main") else asked["revision"]
        if (files := commits.get(commit)) is None:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        absent = 404, {} if self.is_mirror else {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}, b""
        if asked.re is _API and asked["call"] == "tree":
            inside = {name: data for name, data in files.items() if name.startswith(asked["path"])}
            tree = [{"type": "file", "path": n, "size": len(d), "oid": _sha256(d)[:40]} for n, d in inside.items()]
            return (200, {}, json.dumps(tree).encode()) if tree else absent
        if asked.re is _API:
            facts = {"id": asked["name"], "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            return 200, {}, json.dumps(facts).encode()
        if (data := files.get(asked["path"])) is None:
            return absent
        if not path.endswith(_LARGE):
            return 200, {"X-Repo-Commit": commit, "ETag": f'"{_sha256(data)[:40]}"'}, data
        linked = {"X-Linked-Etag": f'"{_sha256(data)}"', "X-Linked-Size": len(data)}
        return (
            302,
            {"X-Repo-Commit": commit, "Location": f"{self.cdn}/lfs/{_sha256(data)}/{asked['path']}", **linked},
            b"",
        )


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server.hub, unquote(self.path.partition("?")[0])
        hub.requests.append(path)
        fault = hub.faults.get(name := path.rpartition("/")[2])
        if fault == "drop":
            return
        status, headers, body = hub.answer(path, self.headers["Authorization"])
        if isinstance(fault, int):
            status, headers, body = fault, {}, b""
        elif status == 200 and (start := re.fullmatch(r"bytes=(\d+)-", self.headers["Range"] or "")):
            headers["Content-Range"] = f"bytes {start[1]}-{len(body) - 1}/{len(body)}"
            status, body = 206, body[int(start[1]) :]
        self.send_response(status)
        for header, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(header, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if fault in ("cut", "cut once") else body)
            if fault == "cut once":
                del hub.faults[name]

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@contextmanager
def _serving(hub):
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.hub = hub
        Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextmanager
def hub_for_this_process(home):
    """The client reads its settings once, on import, so they are set where it keeps them. Its retries do not wait."""
    hub = Hub()
    with _serving(hub) as hub.url, _serving(hub) as cdn, pytest.MonkeyPatch.context() as patch:
        hub.cdn = cdn.replace("127.0.0.1", "localhost")

        def point_at(url):
            patch.setattr(constants, "ENDPOINT", url)
            patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
            patch.setattr(huggingface_hub.hf_api.api, "endpoint", url)
            patch.setattr("transformers.utils.hub._hf_api", None)

        def unplug():
            with _serving(hub) as closed:
                point_at(closed)

        point_at(hub.url)
        hub.unplug, hub.go_offline = unplug, lambda: patch.setattr(constants, "HF_HUB_OFFLINE", True)
        hub.cache = Path(home, "hub")
        hub.environment = {"HF_ENDPOINT": hub.url, "HF_HOME": str(home), "no_proxy": "127.0.0.1,localhost"}
        patch.setattr(constants, "HF_HUB_CACHE", str(hub.cache))
        patch.setattr(constants, "HF_TOKEN_PATH", str(Path(home, "token")))
        patch.setenv("no_proxy", hub.environment["no_proxy"])
        patch.delenv("HF_TOKEN", raising=False)
        patch.setattr("time.sleep", lambda seconds: None)
        yield hub
