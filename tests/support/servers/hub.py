"""The part of the Hugging Face Hub that `hf://` reads, on loopback. It has one dataset, `u/r`."""

import json
import re
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

from tests.support.servers import serving, web


class _Handler(web.Handler):
    """`server.requests` has the calls of the API, whose rate the Hub limits."""

    def do_GET(self):
        url = urlsplit(self.path)
        path, root = unquote(url.path), Path(self.directory)
        if found := re.fullmatch("/datasets/u/r/resolve/main/(.*)", path):
            if (root / found[1]).is_file():
                self._send_file(root / found[1], None)
            else:
                self._missing("EntryNotFound")
            return
        self.server.requests.append(path)
        if re.fullmatch("/api/datasets/u/r(/revision/main)?", path):
            self._json({"id": "u/r", "sha": "0" * 40})
        elif not (found := re.fullmatch("/api/datasets/u/r/tree/main/?(.*)", path)):
            self._missing("RepoNotFound")
        elif not (root / found[1]).is_dir():
            self._missing("EntryNotFound")
        else:
            is_deep = parse_qs(url.query.lower()).get("recursive") == ["true"]
            self._entries(sorted((root / found[1]).glob("**/*" if is_deep else "*")))

    def do_POST(self):
        self.server.requests.append(self.path)
        asked = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
        self._entries(filter(Path.exists, (Path(self.directory, name) for name in asked)))

    def _entries(self, paths):
        self._json(
            [
                {
                    "type": "directory" if path.is_dir() else "file",
                    "path": path.relative_to(self.directory).as_posix(),
                    "size": path.stat().st_size,
                    "oid": "0" * 40,
                }
                for path in paths
            ]
        )

    def _json(self, value):
        self._send(200, json.dumps(value).encode(), **{"Content-Type": "application/json"})

    def _missing(self, code):
        self._send(404, b"", **{"X-Error-Code": code})


def server(folder):
    return serving(web.Server(folder, _Handler))
