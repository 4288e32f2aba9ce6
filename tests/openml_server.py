"""A stand-in for OpenML on the loopback interface. Every address that it hands out is its own."""

import hashlib
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

_NAMESPACE = 'xmlns:oml="http://openml.org/openml"'
_ADDRESS = re.compile(r"<oml:(url|parquet_url|minio_url)>.*?</oml:\1>", re.DOTALL)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, path = self.server, unquote(urlparse(self.path).path)
        server.requests.append(path)
        fault = server.fault if server.fault_at in path else None
        if fault == "stall":
            server.closing.wait(30)
            return
        status, body = (502, b"<html><body>Bad gateway</body></html>") if fault == "html" else server.answer(path)
        if fault == "cut":
            body = body[: len(body) // 2]
        self.send_response(status)
        self.send_header("Content-Type", "text/plain; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class OpenMLServer(ThreadingHTTPServer):
    """Set `fault` to "stall", "html" or "cut" to spoil the answers to paths that hold `fault_at`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root = f"http://127.0.0.1:{self.server_port}"
        self.url = f"{self.root}/api/v1/xml"
        self.sets, self.requests = {}, []
        self.fault, self.fault_at, self.closing = None, "", threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def add(self, number, name, arff, *, target="class", version=1, extra=""):
        checksum = hashlib.md5(arff.encode()).hexdigest()
        description = (
            f"<oml:data_set_description {_NAMESPACE}><oml:id>{number}</oml:id><oml:name>{name}</oml:name>"
            f"<oml:version>{version}</oml:version><oml:format>ARFF</oml:format><oml:url></oml:url>"
            f"<oml:default_target_attribute>{target}</oml:default_target_attribute>{extra}"
            f"<oml:md5_checksum>{checksum}</oml:md5_checksum></oml:data_set_description>"
        )
        self._add(number, description, arff.encode())

    def add_folder(self, folder):
        """A folder named after its id, with OpenML's own description.xml and dataset.arff."""
        description = (folder / "description.xml").read_text(encoding="utf-8")
        self._add(int(folder.name), description, (folder / "dataset.arff").read_bytes())

    def _add(self, number, description, data):
        local = _ADDRESS.sub(rf"<oml:\1>{self.root}/\1/{number}</oml:\1>", description)
        self.sets[number] = (re.search("<oml:name>(.*?)<", description)[1], local.encode(), data)

    def answer(self, path):
        if match := re.search(r"/data/list/data_name/([^/]+)", path):
            numbers = [number for number, (name, *_) in self.sets.items() if name == match[1]]
            listed = "".join(f"<oml:dataset><oml:did>{number}</oml:did></oml:dataset>" for number in numbers)
            return (
                (200, f"<oml:data {_NAMESPACE}>{listed}</oml:data>".encode()) if numbers else _error(372, "No results")
            )
        match = re.search(r"/(data|url)/(\d+)$", path)
        if match and int(match[2]) in self.sets:
            return 200, self.sets[int(match[2])][1 if match[1] == "data" else 2]
        return _error(111, "Unknown dataset")

    def stop(self):
        if not self.closing.is_set():
            self.closing.set()
            self.shutdown()
            self.server_close()


def _error(code, message):
    body = f"<oml:error {_NAMESPACE}><oml:code>{code}</oml:code><oml:message>{message}</oml:message></oml:error>"
    return 412, body.encode()


@contextmanager
def serving(folder, monkeypatch):
    """A running server, with openml pointed at it and keeping its cache and settings in `folder`."""
    monkeypatch.setenv("OPENML_CACHE_DIR", str(folder / "cache"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(folder / "config"))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    import openml

    server = OpenMLServer()
    monkeypatch.setattr(openml.config, "_root_cache_directory", folder / "cache")
    monkeypatch.setattr(openml.config, "server", server.url)
    monkeypatch.setattr(openml.config, "apikey", "")
    try:
        yield server
    finally:
        server.stop()
