"""A real agent and a real daemon, with a scripted model between them. Run it only in namespaces of its own.

The model asks for one command, and then never answers again. The agent is killed while it waits.
"""

import fcntl
import json
import os
import socket
import struct
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from tests.support.daemon import Daemon
from tests.support.programs import until

PROMPT = "a-prompt-that-must-stay-on-the-host"
TOKENS = {"input": 120, "output": 45, "cache_read": 2000, "cache_write": 0}


def _anthropic_events(request):
    tool = next(tool["name"] for tool in request["tools"] if tool["name"].lower() == "bash")
    usage = {"input_tokens": 120, "cache_read_input_tokens": 2000, "output_tokens": 1}
    message = {"id": "msg_1", "role": "assistant", "model": request["model"], "content": [], "stop_reason": None}
    call = {"type": "tool_use", "id": "toolu_1", "name": tool, "input": {}}
    arguments = {"type": "input_json_delta", "partial_json": '{"command": "ls"}'}
    return [
        {"type": "message_start", "message": message | {"type": "message", "usage": usage}},
        {"type": "content_block_start", "index": 0, "content_block": call},
        {"type": "content_block_delta", "index": 0, "delta": arguments},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": "tool_use"}, "usage": {"output_tokens": 45}},
        {"type": "message_stop"},
    ]


def _openai_events(_request):
    call = {"type": "function_call", "call_id": "call_1", "name": "exec_command", "arguments": '{"cmd": "ls"}'}
    usage = {"input_tokens": 2120, "input_tokens_details": {"cached_tokens": 2000}, "output_tokens": 45}
    return [
        {"type": "response.output_item.done", "item": call},
        {"type": "response.completed", "response": {"id": "resp_1", "usage": usage | {"total_tokens": 2165}}},
    ]


class _Model(BaseHTTPRequestHandler):
    answered, asked_again = threading.Event(), threading.Event()

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if not request.get("tools"):
            return self.send_error(404)
        if self.answered.is_set():
            self.asked_again.set()
            threading.Event().wait()
        self.answered.set()
        events = _openai_events(request) if "/responses" in self.path else _anthropic_events(request)
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.end_headers()
        return self.wfile.write("".join(f"event: {e['type']}\ndata: {json.dumps(e)}\n\n" for e in events).encode())

    def log_message(self, *_):
        pass


def _command(program, home, url):
    if program == "claude":
        os.environ.update(ANTHROPIC_BASE_URL=url, ANTHROPIC_API_KEY="made-up", CLAUDE_CODE_TMPDIR=str(home))
        return ["claude", "-p", PROMPT, "--permission-mode", "manual", "--allowedTools", "Bash"]
    if program == "codex":
        provider = f'model_providers.local={{name="local", base_url="{url}/v1", wire_api="responses"}}'
        settings = ["-c", provider, "-c", "model_provider=local", "--model", "gpt-5.5"]
        return ["codex", "exec", *settings, "--sandbox", "danger-full-access", "--skip-git-repo-check", PROMPT]
    provider = {"baseUrl": url, "api": "anthropic-messages", "apiKey": "made-up", "models": [{"id": "acme-large"}]}
    (home / ".pi/agent").mkdir(parents=True)
    (home / ".pi/agent/models.json").write_text(json.dumps({"providers": {"local": provider}}))
    os.environ["PI_OFFLINE"] = "1"
    return ["pi", "-p", "--model", "local/acme-large", PROMPT]


def _bring_up_loopback():
    set_flags = 0x8914
    up = 0x1
    with socket.socket() as handle:
        fcntl.ioctl(handle, set_flags, struct.pack("16sH22x", b"lo", up))


def _pids_at_work(daemon):
    return [task.pid for run in daemon.status().runs for task in run.tasks if task.tool_calls and task.rss_bytes]


def main(program, folder):
    assert os.getpid() == 1, "this needs a pid namespace of its own"
    _bring_up_loopback()
    server = ThreadingHTTPServer(("127.0.0.1", 0), _Model)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    daemon = Daemon(folder)
    daemon.configure("", discover=True)
    daemon.start()
    argv = _command(program, Path.home(), f"http://127.0.0.1:{server.server_port}")
    subprocess.Popen(argv, cwd=daemon.root.parent, stdin=subprocess.DEVNULL, stdout=sys.stderr)
    until(_Model.asked_again.is_set, "the second request")
    (pid,) = until(lambda: _pids_at_work(daemon), "its pid")
    os.kill(pid, 9)
    daemon.alert("worker_died")
    print(json.dumps({"pid": pid, "log": daemon.lines, "runs": daemon.json("status", "--all")["runs"]}), flush=True)
    os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
