"""Hub names, through the real client, against a local server that plays the hub."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from model_folders import write_folder, write_json, write_packed

COMMIT = "1" * 40
# The client reads its settings once, when it is imported.
LOAD = """
import sys, parigrad as pg
for name in sys.argv[1:]:
    try:
        model, tokenizer = pg.models.load(name, "cpu")
        print(sum(abs(x.numpy()).sum(dtype="float64") for x in model.state_dict().values()), *tokenizer.stop_tokens)
    except pg.FileError as error:
        print(error)
"""


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        parts = self.path.partition("?")[0].removeprefix("/api/models").split("/")
        folder, status, body = self.server.root / parts[min(2, len(parts) - 1)], 200, b""
        if folder.name == "broken" or not folder.is_dir():
            status = 503 if folder.name == "broken" else 404
        elif len(parts) == 3:
            files = [{"rfilename": path.name} for path in folder.iterdir()]
            body = json.dumps({"id": "/".join(parts[1:]), "sha": COMMIT, "siblings": files}).encode()
        else:
            body = (folder / parts[-1]).read_bytes()
            self.server.asked.add(f"{folder.name}/{parts[-1]}")
        self.send_response(status)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.root, server.asked = tmp_path, set()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def load(hub, *names, **settings):
    """Gives a line for each name, and standard error."""
    environment = {
        k: v for k, v in os.environ.items() if not k.startswith(("HF_", "HUGGING")) and "PROXY" not in k.upper()
    }
    environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(hub.root / "home")}
    environment |= {"HF_HUB_DISABLE_TELEMETRY": "1", "TQDM_POSITION": "-1", **settings}
    command = [sys.executable, "-c", LOAD, *(f"owner/{name}" for name in names)]
    done = subprocess.run(
        command, env=environment, capture_output=True, encoding="utf-8", errors="replace", timeout=120
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines(), done.stderr


def test_only_what_is_needed_is_downloaded_and_it_then_loads_without_the_hub(hub, tmp_path):
    weights = write_folder(tmp_path / "good", shards=2)
    needed = {f"good/{path.name}" for path in (tmp_path / "good").iterdir()}
    for name in ("pytorch_model.bin", "modeling.py", "consolidated.safetensors"):
        (tmp_path / "good" / name).write_text("unwanted")
    write_packed(tmp_path / "good/q8.gguf")
    write_folder(tmp_path / "bert")
    write_json(tmp_path / "bert/config.json", {"model_type": "bert"})

    (good, packed, bert, absent, broken), progress = load(hub, "good", "good/q8.gguf", "bert", "absent", "broken")
    total, stop = map(float, good.split())
    assert (total, stop) == (pytest.approx(sum(abs(x).sum(dtype="float64") for x in weights.values())), 257)
    assert hub.asked == needed | {"good/q8.gguf", "bert/config.json"}
    assert packed.endswith(" 258")
    assert "model-00001-of-00002.safetensors" in progress and "100%" in progress
    assert "'bert' is unknown" in bert
    assert "owner/absent" in absent and "no such model" in absent
    assert "owner/broken" in broken and "cannot be reached (status 503)" in broken

    (offline, absent), _ = load(hub, "good", "absent", HF_HUB_OFFLINE="1")
    assert offline == good
    assert "not in the cache, and HF_HUB_OFFLINE is set" in absent

    hub.shutdown()
    hub.server_close()
    (*cached, absent), errors = load(hub, "good", "good/q8.gguf", "absent")
    assert (cached, errors) == ([good, packed], "")
    assert "config.json of owner/absent" in absent and f"127.0.0.1:{hub.server_port} cannot be reached" in absent
