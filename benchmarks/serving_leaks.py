"""What `minite serve` holds after each minute of good, bad and abandoned requests."""

import argparse
import http.client
import json
import random
import re
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path


def request(port: int, seed: int) -> str:
    """Sends one of each kind by turns, and returns its status."""
    draw = random.Random(seed)
    ids = draw.choices(range(200), k=draw.randint(1, 100))
    chat = {"messages": [{"role": "user", "content": str(ids[:9])}], "max_tokens": 8}
    endless = {"prompt": ids, "max_tokens": 2000, "ignore_eos": True}
    kinds = [
        ("/v1/completions", {"prompt": ids, "max_tokens": 8, "n": 2, "stop": "a"}),
        ("/v1/chat/completions", chat | {"stream": True}),
        ("/generate", {"input_ids": ids, "sampling_params": {"max_new_tokens": 8}}),
        ("/v1/completions", {"prompt": [*ids, 10**9]}),
        ("/v1/completions", {"prompt": ids, "max_tokens": 10**9}),
        ("/v1/chat/completions", {"messages": ids}),
        ("/nowhere", {}),
        ("/v1/completions", endless),
        ("/v1/completions", endless | {"stream": True}),
    ]
    path, body = kinds[seed % len(kinds)]
    text = json.dumps(body)
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", path, text[:-1] if draw.random() < 0.05 else text)
        time.sleep(draw.random() / 10)
        if "ignore_eos" in body:
            return "abandoned"
        reply = connection.getresponse()
        reply.read()
        return str(reply.status)


def held(pid: int, port: int) -> str:
    time.sleep(2)  # for the last abandoned requests
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/v1/loads")
        (load,) = json.load(connection.getresponse())["loads"]
    status = dict(re.findall(r"(\w+):\s+(\d+)", Path(f"/proc/{pid}/status").read_text()))
    files = len(list(Path(f"/proc/{pid}/fd").iterdir()))
    return (
        f"{int(status['VmRSS']) / 1024:.1f} MiB, {status['Threads']} threads, {files} files, "
        f"{load['num_reqs']} requests, {load['num_used_tokens']} tokens"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--minutes", type=int, default=10)
    parser.add_argument("--clients", type=int, default=4)
    args = parser.parse_args()
    command = [sys.executable, "-m", "minite", "serve", "--model", args.model, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            line = next(line for line in server.stderr if line.startswith(("serving", "error")))
            if line.startswith("error"):
                sys.exit(line)
            port, seen = int(line.rpartition(":")[2]), Counter()
            with ThreadPoolExecutor(args.clients) as pool:
                for minute in range(1, args.minutes + 1):
                    end = time.monotonic() + 60
                    while time.monotonic() < end:
                        seeds = range(seen.total(), seen.total() + 50)
                        seen.update(pool.map(request, [port] * len(seeds), seeds))
                    print(f"minute {minute}: {held(server.pid, port)}; {dict(seen)}", flush=True)
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
