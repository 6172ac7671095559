"""A Hugging Face hub in this process. It answers the real libraries' requests, and no socket is opened."""

import hashlib
import re
from pathlib import Path
from urllib.parse import unquote

import datasets
import httpx2
import huggingface_hub
from huggingface_hub.errors import OfflineModeIsEnabled
from huggingface_hub.utils._http import default_client_factory

_API = re.compile(r"/api/(models|datasets)/([^/]+/[^/]+)(?:/(revision|tree|paths-info)/([^/]+)(?:/(.*))?)?")
_FILE = re.compile(r"/(?:(datasets)/)?([^/]+/[^/]+)/resolve/([^/]+)/(.+)")


def _error(code):
    return httpx2.Response(404, headers={"X-Error-Code": code})


class FakeHub:
    def __init__(self, monkeypatch):
        self.refs, self.files, self.monkeypatch = {}, {}, monkeypatch
        self.set_offline(False)

    def set_offline(self, offline):
        """As HF_HUB_OFFLINE does."""
        self.monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", offline)
        self.monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", offline)

    def push(self, repository, files, ref="main"):
        """Commit a folder, or texts by file name, to `owner/model` or `datasets/owner/corpus`. Return the commit."""
        if isinstance(files, dict):
            files = {name: text.encode() for name, text in files.items()}
        else:
            found = filter(Path.is_file, Path(files).rglob("*"))
            files = {file.relative_to(files).as_posix(): file.read_bytes() for file in found}
        commit = hashlib.sha1(repr((repository, len(self.files), sorted(files.items()))).encode()).hexdigest()
        self.files[commit] = files
        self.refs.setdefault(repository, {}).update({ref: commit, commit: commit})
        return commit

    def answer(self, request):
        if huggingface_hub.constants.HF_HUB_OFFLINE:
            raise OfflineModeIsEnabled("HF_HUB_OFFLINE is set.")
        path = request.url.raw_path.decode().partition("?")[0]
        if api := _API.fullmatch(path):
            kind, name, action, revision, inner = api.groups()
        elif download := _FILE.fullmatch(path):
            (kind, name, revision, inner), action = download.groups(), "resolve"
        else:
            return httpx2.Response(404)
        if (refs := self.refs.get(f"datasets/{name}" if kind == "datasets" else name)) is None:
            return _error("RepoNotFound")
        if (commit := refs.get(unquote(revision or "main"))) is None:
            return _error("RevisionNotFound")
        files, inner = self.files[commit], unquote(inner or "")
        if action == "resolve":
            return self._file(request, commit, files.get(inner))
        if action in ("tree", "paths-info"):
            listed = [{"type": "file", "path": file, "size": len(files[file]), "oid": commit} for file in files]
            listed = [entry for entry in listed if entry["path"].startswith(inner)]
            return httpx2.Response(200, json=listed) if listed else _error("EntryNotFound")
        return httpx2.Response(200, json={"id": name, "sha": commit, "siblings": [{"rfilename": f} for f in files]})

    def _file(self, request, commit, content):
        if content is None:
            return httpx2.Response(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers.get("range", "")):
            return httpx2.Response(206, content=content[int(wanted[1]) : int(wanted[2]) + 1])
        etag = hashlib.sha1(content).hexdigest()
        headers = {"X-Repo-Commit": commit, "ETag": etag, "Content-Length": str(len(content))}
        return httpx2.Response(200, headers=headers, content=b"" if request.method == "HEAD" else content)


def served(tmp_path, monkeypatch):
    """Yield a hub that takes every request of the libraries, which get empty caches."""
    fake = FakeHub(monkeypatch)
    huggingface_hub.set_client_factory(lambda: httpx2.Client(transport=httpx2.MockTransport(fake.answer)))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub-cache"))
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets-cache")
    monkeypatch.setattr(datasets.config, "DOWNLOADED_DATASETS_PATH", tmp_path / "datasets-cache" / "downloads")
    monkeypatch.setenv("LIGHTNING_LM_CACHE", str(tmp_path / "cache"))
    yield fake
    huggingface_hub.set_client_factory(default_client_factory)
    huggingface_hub.HfFileSystem.clear_instance_cache()
