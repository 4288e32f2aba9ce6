"""A real `banditsim serve` process on a loopback port."""

import subprocess
import sys

import httpx


class Service:
    def __init__(self, folder, toml='actions = ["a", "b"]', *arguments):
        self.file, self.state, self.arguments, self.port = folder / "shop.toml", folder / "state", arguments, 0
        self.file.write_text(toml)

    def start(self):
        command = ["serve", self.file, "--state", self.state, "--port", self.port, *self.arguments]
        self.process = subprocess.Popen(
            [sys.executable, "-m", "banditsim", *map(str, command)], stdout=subprocess.PIPE, text=True
        )
        with self.process.stdout:
            self.url = self.process.stdout.readline().removeprefix("Serving at ").strip()
        self.port = int(self.url.rpartition(":")[2])
        return self

    def kill(self):
        self.process.kill()
        self.process.wait()

    def terminate(self):
        self.process.terminate()
        return self.process.wait(30)

    def __enter__(self):
        self.start()
        self.http = httpx.Client(base_url=self.url, trust_env=False, timeout=60)
        return self

    def __exit__(self, *_):
        self.http.close()
        self.kill()
