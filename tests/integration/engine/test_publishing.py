"""A prediction sends nothing to a mock server that the same workload's measurement reaches."""

import hashlib
import json
import shutil
import socket
import socketserver
import subprocess
import threading
from contextlib import ExitStack, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support import (
    BIN,
    IMAGE,
    UNDER_DEBUGGER,
    WORKLOADS,
    collect_records,
    find_line,
    format_sweep,
    run_cli,
    write_file,
)

CONTENT = bytes(5000)
PUBLISHERS = WORKLOADS / "publishers.py"


class MockHandler(BaseHTTPRequestHandler):
    """Serves `CONTENT` as the hub would, and logs each request."""

    def send_headers(self):
        self.server.requests.append(f"{self.command} {self.path}")
        is_missing = "README" in self.path or "/info/refs" in self.path
        self.send_response(401 if "README" in self.path else 404 if is_missing else 200)
        self.send_header("X-Repo-Commit", hashlib.sha1(CONTENT).hexdigest())
        self.send_header("ETag", f'"{hashlib.sha256(CONTENT).hexdigest()}"')
        self.send_header("Content-Length", str(len(CONTENT)))
        self.end_headers()

    def send_content(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with suppress(OSError):
            self.send_headers()
            self.wfile.write(CONTENT)

    do_HEAD = send_headers
    do_GET = do_POST = do_PUT = do_DELETE = send_content

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path):
    with ExitStack() as stack:
        tcp = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), MockHandler))
        unix = stack.enter_context(socketserver.UnixStreamServer(str(tmp_path / "s"), MockHandler))
        tcp.udp = stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))
        tcp.udp.bind(tcp.server_address)
        tcp.udp.setblocking(False)
        tcp.requests = unix.requests = []
        tcp.url = f"http://127.0.0.1:{tcp.server_port}"
        tcp.env = {
            "HF_ENDPOINT": tcp.url,
            "HF_HOME": str(tmp_path / "hub"),
            "HF_HUB_ETAG_TIMEOUT": "10",
            "no_proxy": "127.0.0.1",
        }
        for listener in (tcp, unix):
            threading.Thread(target=listener.serve_forever, args=[0.01], daemon=True).start()
            stack.callback(listener.shutdown)
        yield tcp


def list_reached_channels(server):
    """The channels of `publishers.py` whose data has arrived."""
    paths = [line.split()[1] for line in server.requests if not line.startswith(("GET", "HEAD"))]
    channels = {path.split("/")[1] for path in paths}
    with suppress(BlockingIOError):
        channels |= {"datagram"} if server.udp.recv(10) else set()
    return channels | {"git" for line in server.requests if "git-receive-pack" in line}


def run_channels(command, channels, image, server, tmp_path):
    shutil.copy(PUBLISHERS, tmp_path)
    parameters = [format_sweep("channel", channels), f"port={server.server_port}", "socket_path=s"]
    options = ["--steps=1", "--json", "--image", image, "--cores=1"]
    options += ["--device=cpu", "--repeats=0"] * (command == "measure")
    result = run_cli(command, PUBLISHERS.name, *parameters, *options, cwd=tmp_path, env=server.env)
    assert result.returncode == 0, result.stderr
    return dict(zip(channels, map(json.loads, result.stdout.splitlines()), strict=True))


@pytest.mark.parametrize(
    ("image", "uploads", "downloads"),
    [
        (
            IMAGE,
            "urllib httpx socket unix datagram native fork child",
            "urllib httpx own_server own_unix",
        ),
        # The image lacks these libraries and programs.
        ("none", "requests aiohttp httpx_async", "requests aiohttp httpx_async"),
    ],
)
def test_only_a_measurement_publishes(server, tmp_path, image, uploads, downloads):
    programs = [name for name in ("curl", "wget", "git") if image == "none" and shutil.which(name)]
    uploads = uploads.split() + programs
    downloads = [f"get_{name}" for name in downloads.split() + programs]
    predicted = run_channels("predict", uploads + downloads, image, server, tmp_path)
    assert list_reached_channels(server) == set()
    for channel in uploads:
        [notice] = predicted[channel]["notices"]
        prefix = "A prediction publishes nothing, so it withheld: "
        assert f"refused: `{channel}`" in notice if channel in programs else prefix in notice
        assert not any(secret in notice for secret in ("127.0.0.1", "T0KEN9", "hunter2"))
    for channel in downloads:
        assert predicted[channel]["notices"] == [], channel
        assert predicted[channel]["peak_bytes"] == pytest.approx(100 * len(CONTENT), abs=1024)
    assert any("git-upload-pack" in line for line in server.requests) == ("git" in programs)
    if "urllib" in uploads:
        assert f"POST /urllib/… at {find_line(PUBLISHERS, 'T0KEN9')}." in str(predicted["urllib"])

    run_channels("measure", uploads, image, server, tmp_path)
    assert list_reached_channels(server) == set(uploads)


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_without_ptrace_python_publishes_nothing(server, tmp_path):
    parameters = ["channel=urllib,socket,get_urllib", f"port={server.server_port}"]
    command = [
        *UNDER_DEBUGGER,
        BIN / "memrepro",
        "predict",
        PUBLISHERS,
        *parameters,
        "--image=none",
    ]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert server.requests == ["GET /get_urllib"]
    assert "child processes were not blocked" in result.stdout + result.stderr


TRAINING_SCRIPT = """
    import subprocess, sys, urllib.request
    import huggingface_hub as hub, torch

    url, ending = sys.argv[1:]
    hub.hf_hub_download("lab/tiny", "weights.bin")
    if ending == "early":
        urllib.request.urlopen(f"{url}/started", b"x")
    repo = hub.create_repo("lab/trained", exist_ok=True)
    weight = torch.nn.Parameter(torch.zeros(2**20, device="cuda"))
    optimizer = torch.optim.SGD([weight], lr=0.1)
    for _ in range(3):
        weight.sum().backward()
        optimizer.step()
    if ending == "hub":
        torch.save(weight, "out/weight.pt")
        try:
            hub.ModelCard.load(repo.repo_id)
        except hub.errors.EntryNotFoundError:  # as in transformers' push_to_hub
            hub.ModelCard("---\\nlicense: mit\\n---").push_to_hub(repo.repo_id)
        hub.upload_folder(repo_id=repo.repo_id, folder_path="out", run_as_future=True).result()
    elif ending == "post":
        hub.get_session().post(f"{url}/finished").raise_for_status()
    elif ending == "child":
        code = f"import urllib.request as r; r.urlopen('{url}', b'x')"
        subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)
    elif ending == "oom":
        try:
            urllib.request.urlopen(f"{url}/finished", b"x")
        except OSError:
            torch.empty(2**40, device="cuda")
    elif ending == "bug":
        hub.get_session().post(f"{url}/finished")
        raise KeyError("loss")
"""


def test_the_memory_result_survives_a_refusal(server, tmp_path):
    script = write_file(tmp_path / "train.py", TRAINING_SCRIPT)
    (tmp_path / "out").mkdir()
    result = run_cli(
        *(
            "predict",
            "train.py",
            "ending=hub,post,child,oom,early,bug",
            "--gpu=t4",
            "--whole-script",
        ),
        *("--json", "--image", IMAGE, "--cores=1", "--", server.url, "{ending}"),
        cwd=tmp_path,
        env=server.env,
    )
    assert list_reached_channels(server) == set()
    assert sum(line.startswith("GET") and "weights" in line for line in server.requests) == 1
    pushed, posted, spawned, too_large = map(json.loads, result.stdout.splitlines())
    assert too_large["cuda"]["fit"] == "does not fit"
    assert (pushed["cuda"]["fit"], pushed["coverage"]) == ("fits", "whole run")
    assert f"Hugging Face Hub at {find_line(script, 'create_repo')}" in pushed["notices"][-1]
    for record, call in (posted, "POST /finished"), (spawned, f"port {server.server_port} by py"):
        assert (record["cuda"]["fit"], record["steps"]) == ("may fit", 3)
        assert record["peak_bytes"] >= 2 * 4 * 2**20  # the weight and its gradient
        [caveat] = record["caveats"]
        assert caveat["kind"] == "incomplete"
        assert call in caveat["text"]
    assert f"so it refused POST /started at {find_line(script, '/started')}," in result.stderr
    assert result.stderr.count("Traceback") == 1
    assert "KeyError: 'loss'" in result.stderr


def test_trackers_are_switched_to_local_modes(tmp_path):
    """The libraries are mocks with the entry points of the real ones."""
    libraries = tmp_path / "site-packages"
    write_file(libraries / "wandb.py", "def init(mode=None): return mode")
    write_file(
        libraries / "mlflow/tracking/_tracking_service/utils.py",
        "def _get_store(store_uri=None): return store_uri",
    )
    write_file(
        tmp_path / "tracked.py",
        """
        import numpy as np
        import wandb
        from mlflow.tracking._tracking_service.utils import _get_store

        def setup():
            assert wandb.init(mode="online") == "disabled"
            assert _get_store("http://127.0.0.1:1").startswith("/")
            assert _get_store("sqlite:///runs.db") == "sqlite:///runs.db"
            return lambda: np.empty(1)
        """,
    )
    [record] = collect_records(
        "predict", "tracked.py", f"--env=PYTHONPATH={libraries}", cwd=tmp_path
    )
    assert "a W&B run at tracked.py:6; an MLflow run at tracked.py:7." in record["notices"][0]
