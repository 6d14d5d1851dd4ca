"""As much of a W&B server, on loopback, as the real client needs to make, fill and resume a run."""

import gzip
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class WandbServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.connections, self.runs = 0, {}
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def verify_request(self, *_):
        self.connections += 1
        return True

    def answer(self, path, body):
        if path.endswith("/file_stream"):
            for name in ("history.jsonl", "summary.json"):
                if chunk := body.get("files", {}).get(f"wandb-{name}"):
                    self.runs[path.split("/")[-2]][name.partition(".")[0]][chunk["offset"] :] = chunk["content"]
            return {}
        query, given = body.get("query", ""), body.get("variables") or {}
        if "upsertBucket" in query:
            new = {"history": [], "summary": ["{}"], "entity": given["entity"] or "me", "tags": []}
            run = self.runs.setdefault(given["name"], new)
            run["tags"] = given.get("tags") or run["tags"]
            project = {"name": given["project"], "entity": {"name": run["entity"]}}
            return {"data": {"upsertBucket": {"bucket": {"id": "x", "name": given["name"], "project": project}}}}
        if "createRunFiles" in query:
            files = [{"name": name, "uploadUrl": f"{self.url}/file"} for name in given["files"]]
            return {"data": {"createRunFiles": {"runID": "x", "uploadHeaders": [], "files": files}}}
        if "RunResumeStatus" in query and (run := self.runs.get(given["name"])):
            history = {"historyLineCount": len(run["history"]), "historyTail": json.dumps(run["history"][-1:])}
            rest = {"logLineCount": 0, "eventsLineCount": 0, "eventsTail": "[]", "config": "{}"}
            history["summaryMetrics"] = run["summary"][-1]
            return {"data": {"model": {"bucket": {"name": given["name"], "wandbConfig": '{"t": 1}'} | history | rest}}}
        return {"data": {"viewer": {"id": "x", "entity": "me", "username": "me", "teams": {"edges": []}}}}

    def losses(self, name):
        return [(line["_step"], line["loss"]) for line in map(json.loads, self.runs[name]["history"])]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        body = gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body
        self._reply(json.dumps(self.server.answer(self.path, json.loads(body))).encode())

    def do_PUT(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self._reply(b"")

    def _reply(self, answer):
        self.send_response(200)
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)

    def log_message(self, *_):
        pass
