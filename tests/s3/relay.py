"""Stands before the S3 server, records the requests, and spoils those it is told to."""

import http.client
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from rig import PORT

DROP = "the request arrives, and half of its answer"


def error(status, code, **headers):
    return status, headers, f"<Error><Code>{code}</Code><Message>no</Message></Error>".encode()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        relay, body = self.server, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with relay.lock:
            relay.requests.append((self.command, self.path))
            fault = relay.fault(self.command, self.path)
        if fault in (None, DROP):
            upstream = http.client.HTTPConnection("127.0.0.1", PORT, timeout=60)
            body = relay.spoil_request(self.command, self.path, body)
            upstream.request(self.command, self.path, body, dict(self.headers))
            answer = upstream.getresponse()
            status, headers = answer.status, dict(answer.headers)
            body = relay.spoil_answer(self.command, self.path, answer.read())
            upstream.close()
        else:
            status, headers, body = fault
        if fault == DROP and not body:
            return self.connection.shutdown(socket.SHUT_RDWR)
        if self.command != "HEAD":
            headers = headers | {"Content-Length": len(body)}
        self.send_response_only(status)
        for name, value in headers.items():
            if name != "Transfer-Encoding":
                self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: len(body) // 2] if fault == DROP else body)
        self.close_connection = fault == DROP

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay


class Relay(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.lock, self.requests = threading.Lock(), []
        self.flags = ["--endpoint-url", f"http://127.0.0.1:{self.server_port}"]
        self.fault = lambda method, path: None
        self.spoil_request = self.spoil_answer = lambda method, path, body: body

    def handle_error(self, request, client_address):
        """Clients are killed here."""

    def puts(self):
        return [path for method, path in self.requests if method == "PUT"]
