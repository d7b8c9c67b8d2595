"""Just enough of an OpenAI-compatible server to answer `explain`, on a local port."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Server(ThreadingHTTPServer):
    """`reply(data)` gives the text for a prompt's line of JSON. `fault(number)` may give a status, a status with
    headers, "length" for a reply that hit its limit, or "drop" to close the connection within it.
    `refusal(request)` may give a status and the server's words."""

    def __init__(self, reply):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.reply, self.fault = reply, lambda number: None
        self.refusal, self.requests = lambda request: None, []
        self.asked, self.answered, self.keys = [], [], set()
        self.lock, self.at_once, self.most_at_once = threading.Lock(), 0, 0

    def handle_error(self, *arguments):
        pass  # a client that was killed


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_POST(self):
        server = self.server
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        (message,) = request["messages"]
        with server.lock:
            server.asked.append(prompt := message["content"])
            server.requests.append(request)
            server.keys.add(self.headers["authorization"])
            number, server.at_once = len(server.asked), server.at_once + 1
            server.most_at_once = max(server.most_at_once, server.at_once)
        fault, lines = server.fault(number), prompt.split("\n")
        text = server.reply(json.loads(lines[1])) if len(lines) > 1 else "yes"
        choice = {"message": {"content": text[:2] if fault else text}, "finish_reason": fault or "stop"}
        status, headers, body = 200, {}, {"choices": [choice]}
        if fault not in (None, "length", "drop"):
            status, headers = fault if isinstance(fault, tuple) else (fault, {"retry-after-ms": "1"})
            body = {"error": {"message": f"refused for {self.headers['authorization']}"}}
        if refusal := server.refusal(request):
            fault = status = refusal[0]
            body = {"error": {"message": refusal[1]}}
        with server.lock:
            server.at_once -= 1
            server.answered += [prompt] if len(lines) > 1 and not fault else []
        content = json.dumps(body).encode()
        self.send_response(status)
        for name, value in (headers | {"content-type": "application/json", "content-length": len(content)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content[:20] if fault == "drop" else content)


@contextmanager
def serving(reply):
    with Server(reply) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
