"""Serves the working directory with range requests, and logs each request to requests.log.

It runs as a process of its own, because rasterio holds the GIL through some requests.
"""

import http.server
import re
from pathlib import Path


class Files(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        with open("requests.log", "a") as log:
            print(self.path, file=log)
        path = Path(self.path[1:].partition("?")[0])
        if not path.is_file():
            return self.send_error(404)
        body = whole = path.read_bytes()
        asked = "no-ranges" not in path.name and re.match(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        self.send_response(206 if asked else 200)
        if asked:
            body = whole[int(asked[1]) : int(asked[2]) + 1]
            self.send_header("Content-Range", f"bytes {asked[1]}-{int(asked[1]) + len(body) - 1}/{len(whole)}")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET


if __name__ == "__main__":
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Files) as server:
        print(server.server_port, flush=True)
        server.serve_forever()
