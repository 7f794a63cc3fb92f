"""A stand-in for an OpenAI-compatible server, to give answers that a sound vLLM does not."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

MODELS = {"data": [{"id": "tiny", "max_model_len": 128}]}


def completion(request, token=5, logprob=-1.0):
    """A well-formed body for the request, with made-up numbers."""

    def choice(index, prompt):
        tokens = prompt * request["echo"] + [token] * request["max_tokens"]
        top = {f"token_id:{at}": logprob for at in range(request["logprobs"])}
        logprobs = {
            "tokens": [f"token_id:{each}" for each in tokens],
            "token_logprobs": [logprob] * len(tokens),
            "top_logprobs": [top] * len(tokens),
        }
        return {"index": index, "logprobs": logprobs}

    return {"choices": [choice(*each) for each in enumerate(request["prompt"])]}


@contextmanager
def simulated_server(complete, models=MODELS):
    """Yields the URL, and a list that gets the headers of each request.

    Given a request's body, `complete` returns a status, a body and any headers.
    """
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def _send(self, status, body, headers=None):
            seen.append(self.headers)
            if isinstance(body, Iterator):  # These are the pieces of a raw HTTP response.
                with suppress(ConnectionError):
                    for piece in body:
                        self.wfile.write(piece)
                return
            data = body if isinstance(body, bytes) else json.dumps(body).encode()
            with suppress(ConnectionError):  # The client may have timed out.
                self.send_response(status)
                for name, value in {"Content-Length": len(data), **(headers or {})}.items():
                    self.send_header(name, str(value))
                self.end_headers()
                self.wfile.write(data)

        def do_GET(self):
            self._send(200, models)

        def do_POST(self):
            self._send(*complete(json.loads(self.rfile.read(int(self.headers["Content-Length"])))))

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", seen
        finally:
            server.shutdown()
