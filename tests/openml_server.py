"""A stand-in for OpenML on the loopback interface. Every address that it hands out is its own."""

import hashlib
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

_NAMESPACE = 'xmlns:oml="http://openml.org/openml"'
_FEATURES = (
    f"<oml:data_features {_NAMESPACE}><oml:feature><oml:index>0</oml:index><oml:name>any</oml:name>"
    "<oml:data_type>numeric</oml:data_type></oml:feature></oml:data_features>"
)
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
    """Set `fault` to "stall", "html" or "cut" to spoil the answers to paths that hold `fault_at`.

    The next `busy` requests get error 107. Changing `data_folder` moves every data file.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.root = f"http://127.0.0.1:{self.server_port}"
        self.url = f"{self.root}/api/v1/xml"
        self.sets, self.tasks, self.suites, self.requests = {}, {}, {}, []
        self.busy, self.data_folder = 0, "url"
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

    def add_task(self, number, dataset, *, target="class", kind=(1, "Supervised Classification")):
        self.tasks[number] = (
            f"<oml:task {_NAMESPACE}><oml:task_id>{number}</oml:task_id><oml:task_type_id>{kind[0]}</oml:task_type_id>"
            f'<oml:task_type>{kind[1]}</oml:task_type><oml:input name="source_data"><oml:data_set>'
            f"<oml:data_set_id>{dataset}</oml:data_set_id><oml:target_feature>{target}</oml:target_feature>"
            '</oml:data_set></oml:input><oml:input name="estimation_procedure"><oml:estimation_procedure>'
            f"<oml:id>1</oml:id><oml:type>holdout</oml:type><oml:data_splits_url>{self.root}/splits</oml:data_splits_url>"
            '<oml:parameter name="number_repeats">1</oml:parameter><oml:parameter name="percentage">33</oml:parameter>'
            "</oml:estimation_procedure></oml:input></oml:task>"
        )

    def add_suite(self, number, tasks, *, alias="suite"):
        fields = {"id": number, "alias": alias, "main_entity_type": "task", "name": alias, "description": alias}
        fields |= {"status": "active", "creation_date": "2020-01-01T00:00:00", "creator": 1}
        fields["tasks"] = "".join(f"<oml:task_id>{task}</oml:task_id>" for task in tasks)
        body = "".join(f"<oml:{tag}>{text}</oml:{tag}>" for tag, text in fields.items())
        self.suites[str(number)] = self.suites[alias] = f"<oml:study {_NAMESPACE}>{body}</oml:study>"

    def _add(self, number, description, data):
        local = _ADDRESS.sub(rf"<oml:\1>{self.root}/\1/{number}</oml:\1>", description)
        self.sets[number] = (re.search("<oml:name>(.*?)<", description)[1], local.encode(), data)

    def answer(self, path):
        if self.busy:
            self.busy -= 1
            return _error(107, "Database connection error")
        if match := re.search(r"/task/(\d+)$", path):
            return (
                (200, self.tasks[int(match[1])].encode())
                if int(match[1]) in self.tasks
                else _error(151, "Unknown task")
            )
        if match := re.search(r"/study/([^/]+)$", path):
            return (200, self.suites[match[1]].encode()) if match[1] in self.suites else _error(601, "Unknown study")
        if "/data/features/" in path:
            return 200, _FEATURES.encode()
        if match := re.search(r"/data/list/data_name/([^/]+)", path):
            numbers = [number for number, (name, *_) in self.sets.items() if name == match[1]]
            listed = "".join(f"<oml:dataset><oml:did>{number}</oml:did></oml:dataset>" for number in numbers)
            return (
                (200, f"<oml:data {_NAMESPACE}>{listed}</oml:data>".encode()) if numbers else _error(372, "No results")
            )
        match = re.search(rf"/(data|{self.data_folder})/(\d+)$", path)
        if match and int(match[2]) in self.sets:
            _, description, data = self.sets[int(match[2])]
            return 200, description.replace(b"/url/", f"/{self.data_folder}/".encode()) if match[1] == "data" else data
        return _error(111, "Unknown dataset") if "/api/" in path else (404, b"Not found")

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
