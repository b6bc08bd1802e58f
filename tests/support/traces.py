"""Small Kineto traces of our own. Times are in microseconds."""

import gzip
import json

HOST = {"pid": 10, "tid": 10}


def span(category, name, ts, dur, args=None, **place):
    return {"ph": "X", "cat": category, "name": name, **HOST, **place, "ts": ts, "dur": dur, "args": args or {}}


class Recording:
    """A host that launches kernels, and a device that runs far behind it."""

    def __init__(self):
        self.events, self.host, self.device, self.ids = [], 7e12, 7e12 + 50_000, 0

    def launch(self, kernels, launcher="hipLaunchKernel", stream=7, **place):
        self.ids += 1
        self.events.append(span("cuda_runtime", launcher, self.host + 1, 2, {"correlation": self.ids}, **place))
        self.host += 5
        for name, dur in kernels:
            self.events.append(span("kernel", name, self.device, dur, {"correlation": self.ids}, pid=0, tid=stream))
            self.device += dur + 1

    def annotate(self, name, since):
        self.events.append(span("user_annotation", name, since, self.host - since))
        self.host += 1

    def step(self, name, kernels, graph=False):
        since = self.host
        for launched in [kernels] if graph else [[kernel] for kernel in kernels]:
            self.launch(launched, "hipGraphLaunch" if graph else "hipLaunchKernel")
        self.annotate(name, since)
        return self


def write_trace(path, events):
    data = json.dumps({"schemaVersion": 1, "traceEvents": events, "traceName": "test"}, indent=1).encode()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(gzip.compress(data) if path.suffix == ".gz" else data)
    return path
