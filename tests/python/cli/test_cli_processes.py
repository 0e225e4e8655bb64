"""Whole processes: killed, started together, and measured."""

import json
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import time
from hashlib import sha1
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

import pyarrow as pa
import pytest
from cli_support import (
    COMMAND,
    DATED,
    EAST,
    PAIRS,
    SUMS,
    WEST,
    assert_same_adapter,
    chats,
    loss_table,
    peak_of,
    start,
    write_lines,
)
from pyarrow import csv, parquet

pytestmark = pytest.mark.slow

SPLITS = {"train": 30, "test": 7}
# Kills itself at its Nth change to the run's folder. Without N, it counts them.
DYING = """
import os, signal, sys
from kt_kernel.cli import main

left = int(sys.argv.pop(1))

def watch(event, arguments):
    global left
    changes = event in ("os.mkdir", "os.rename", "os.remove", "os.rmdir", "shutil.rmtree")
    if (changes or event == "open" and "w" in str(arguments[1])) and str(arguments[0]).startswith("killed"):
        left -= 1
        if not left:
            os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(watch)
main(["train", *sys.argv[1:]])
print(-left)
"""


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, cli_checkpoint):
    """The options of a run, its folder, its seconds, and how often it changed that folder."""
    folder = tmp_path_factory.mktemp("unbroken")
    (folder / "dated.jinja").write_text(DATED)
    options = ["--model", cli_checkpoint, "--data", write_lines(folder / "chats.jsonl", chats(SUMS)), "--rank", 3]
    options += ["--chat-template", folder / "dated.jinja", "--dropout", 0.1, "--threads", 1, "--batch-size", 8]
    options += ["--epochs", 2, "--save-steps", 3, "--output", "killed"]
    began, command = time.monotonic(), [sys.executable, "-c", DYING, "0", *map(str, options)]
    output = subprocess.check_output(command, cwd=folder, env=os.environ | {"TZ": WEST}, text=True)
    return options, folder / "killed", time.monotonic() - began, int(output.split()[-1])


@pytest.mark.parametrize("point", range(20))
def test_a_killed_run_resumes_on_another_date_or_restarts(kt_moe, unbroken, zone, point):
    """Four points are spread over the time, most of which goes on imports, and sixteen over the writes."""
    options, expected, seconds, changes = unbroken
    zone(WEST)
    day = time.strftime("%Y-%m-%d")
    if point < 4:
        process = start(*options)
        time.sleep(seconds * (0.02 + 0.2 * point))
        process.kill()
        process.communicate()
    else:
        count = 1 + round((changes - 1) * (point - 4) / 15)
        process = subprocess.run([sys.executable, "-c", DYING, str(count), *map(str, options)], capture_output=True)
        assert process.returncode == -signal.SIGKILL
    zone(EAST)
    outcome = kt_moe("train", "--resume", "killed")
    if outcome.status:
        assert "give its command again" in outcome.cause
        outcome = kt_moe("train", *options, "--date", day)
    assert (outcome.status, "warning" in outcome.out) == (0, False)
    assert_same_adapter("killed", expected)
    assert loss_table("killed") == loss_table(expected)
    assert not list(Path("killed").rglob(".*"))


@pytest.mark.parametrize("output", [("--output", "run"), ()])
def test_of_two_runs_started_together_none_is_lost(kt_moe, cli_checkpoint, sums, output):
    runs = [start("--model", cli_checkpoint, "--data", sums, "--steps", 2, "--rank", rank, *output) for rank in (2, 3)]
    outputs = [run.communicate()[0] for run in runs]
    ranks = [json.loads(path.read_text())["r"] for path in Path().glob("**/adapter/adapter_config.json")]
    assert sorted(ranks) == [rank for rank, run in zip((2, 3), runs, strict=True) if run.returncode == 0]
    assert len(ranks) == (1 if output else 2)
    assert any("run is in use" in text for text in outputs) == bool(output)


def test_two_ranks_share_a_folder_and_fall_back_together_from_a_damaged_checkpoint(kt_moe, cli_checkpoint):
    def on_two_ranks(*options):
        launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--local-addr", "127.0.0.1"]
        launcher += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
        return subprocess.check_output([*launcher, *COMMAND[1:], *map(str, options)], text=True)

    options = ("--model", cli_checkpoint, "--data", write_lines("pairs.jsonl", PAIRS), "--dpo", "--dropout", 0.1)
    on_two_ranks(*options, "--steps", 3, "--save-steps", 1, "--packed-cache", "cache")
    assert os.listdir("output") == ["run-1"]
    shutil.copytree("output/run-1", "copy", ignore=shutil.ignore_patterns("adapter"))
    os.remove("copy/checkpoints/checkpoint-3/rng_state_1.pth")
    assert re.search(r"rng_state_1.pth is missing.*\nresuming +after step 2", on_two_ranks("--resume", "copy"))
    assert_same_adapter("copy", "output/run-1")


@pytest.fixture
def hub(tmp_path):
    """A server on this machine that has the data set someone/sums, and answers as the Hub does."""
    files = {f"{split}.jsonl": write_lines(tmp_path / split, SUMS[:n]).read_bytes() for split, n in SPLITS.items()}
    listing = [{"type": "file", "path": name, "size": len(data), "oid": name} for name, data in files.items()]
    facts = {"id": "someone/sums", "sha": "a" * 40, "siblings": [{"rfilename": name} for name in files]}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path = self.path.partition("?")[0]
            name = path.rpartition("/")[2]
            if "/resolve/" in path:
                body = files.get(name)
            elif "/paths-info/" in path:
                asked = self.rfile.read(int(self.headers["Content-Length"])).decode()
                body = json.dumps([entry for entry in listing if entry["path"] in asked]).encode()
            elif "/tree/" in path:
                body = json.dumps(listing).encode() if name == facts["sha"] else None
            else:
                body = json.dumps(facts).encode()
            self.send_response(200 if body else 404)
            headers = {
                "X-Repo-Commit": facts["sha"],
                "ETag": sha1(body or b"").hexdigest(),
                "Content-Length": len(body or b""),
            }
            for header, value in (headers | ({} if body else {"X-Error-Code": "EntryNotFound"})).items():
                self.send_header(header, value)
            self.end_headers()
            self.wfile.write(body if body and self.command != "HEAD" else b"")

        do_HEAD = do_POST = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_data_set_is_fetched_by_name_and_split(kt_moe, cli_checkpoint, hub):
    options = ("--model", cli_checkpoint, "--dataset", "someone/sums", "--eval-split", "test", "--steps", 1)
    # As the proxy too, since `datasets` derives a second host's name from the Hub's.
    places = dict.fromkeys(("HF_ENDPOINT", "http_proxy", "https_proxy"), hub) | {"HF_HOME": os.path.abspath("home")}
    process = start(*options, env=os.environ | places | {"no_proxy": "", "NO_PROXY": ""})
    output = process.communicate()[0]
    assert process.returncode == 0, output
    assert re.search(r"examples +30 to train on .* 7 held out", output)


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.txt", "a.csv", "a.parquet"])
def test_ten_times_the_data_takes_little_more_memory(kt_moe, cli_checkpoint, name):
    def peak(count):
        draw = random.Random(0)
        # The notes are not learned. They make the files large without costing time.
        records = [
            {"text": draw.randbytes(500).hex(" ", 4), "note": draw.randbytes(15_000).hex()} for _ in range(count)
        ]
        {
            "a.jsonl": lambda: write_lines(name, records),
            "a.json": lambda: Path(name).write_text(json.dumps({"data": records})),
            "a.txt": lambda: Path(name).write_text("\n".join(record["text"] for record in records)),
            "a.csv": lambda: csv.write_csv(pa.Table.from_pylist(records), name),
            "a.parquet": lambda: parquet.write_table(pa.Table.from_pylist(records), name),
        }[name]()
        options = "--steps", 1, "--threads", 1, "--eval-fraction", 0.0001
        return peak_of("train", "--model", cli_checkpoint, "--data", name, *options)

    assert peak(5000) < 1.2 * peak(500)
