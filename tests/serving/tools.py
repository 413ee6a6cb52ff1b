"""A real server to test against, and requests for it."""

import http.client
import json
import re
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import psutil
import torch
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.utils import np_to_triton_dtype

import fusion_backend as fb
from examples import census
from tests.helpers import randomise

TABLE_ROWS = [9, 17, 7, 15]


def census_model(seed=0):
    return randomise(census.WideDeep(TABLE_ROWS), seed)


def census_rows(count, seed=0):
    rng = np.random.default_rng(seed)
    ids = rng.integers(TABLE_ROWS, size=(count, len(TABLE_ROWS)))
    return np.hstack([ids, rng.normal(size=(count, len(census.NUMBERS)))], dtype=np.float32)


def save_census(path, seed=0):
    fb.optimize(census_model(seed), torch.from_numpy(census_rows(3))).save(path)


@torch.no_grad()
def eager(model, *arrays):
    return model(*map(torch.from_numpy, arrays)).numpy()


def entry(name, array):
    datatype, data = np_to_triton_dtype(array.dtype), array.ravel().tolist()
    return {"name": name, "datatype": datatype, "shape": list(array.shape), "data": data}


def request(**arrays):
    return {"inputs": [entry(name, array) for name, array in arrays.items()]}


def first_output(answer):
    return np.reshape(answer["outputs"][0]["data"], answer["outputs"][0]["shape"])


def sample(page, name, **labels):
    """The one sample of a page of metrics that has this name and these labels."""
    samples = (x for family in text_string_to_metric_families(page) for x in family.samples)
    (found,) = (x for x in samples if x.name == name and labels.items() <= x.labels.items())
    return found


def wait_until(condition, seconds=120):
    end = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < end, "waited in vain"
        time.sleep(0.02)
    return result


class Client:
    def __init__(self, port):
        self.port, self.url = port, f"127.0.0.1:{port}"

    def connect(self):
        return http.client.HTTPConnection(self.url, timeout=60)

    def fetch(self, path, document=None, connection=None):
        own = connection or self.connect()
        try:
            own.request("POST" if document else "GET", path, document and json.dumps(document))
            reply = own.getresponse()
            return reply.status, reply.read().decode()
        finally:
            if connection is None:
                own.close()

    def infer(self, model, connection=None, **arrays):
        status, text = self.fetch(f"/v2/models/{model}/infer", request(**arrays), connection)
        assert status == 200, text
        return first_output(json.loads(text))

    def metric(self, name, **labels):
        return sample(self.fetch("/metrics")[1], f"fusion_{name}", **labels)

    @contextmanager
    def under_load(self, ask, connections=4, pause=0.005):
        """Calls `ask(connection, number)` from several threads, and raises what any call raises."""
        stop = threading.Event()

        def keep_asking(number):
            connection = self.connect()
            while not stop.wait(pause):
                ask(connection, number := number + connections)
            connection.close()

        with ThreadPoolExecutor(connections) as pool:
            running = [pool.submit(keep_asking, number) for number in range(connections)]
            try:
                yield
            finally:
                stop.set()
                for each in running:
                    each.result()


class Server(Client):
    """`fusion-backend serve`, on free ports of loopback."""

    def __init__(self, path, *flags, python=(sys.executable, "-m", "fusion_backend"), env=None):
        command = [*python, "serve", path, "--port", 0, *flags]
        self.process = subprocess.Popen(
            list(map(str, command)), stderr=subprocess.PIPE, text=True, env=env
        )
        self.log = []
        self._reader = threading.Thread(target=self.log.extend, args=[self.process.stderr])
        self._reader.start()

    def __enter__(self):
        try:
            port, *grpc_port = re.findall(r"127\.0\.0\.1:(\d+)", self.wait_for("ready: "))
        except BaseException:
            self.__exit__()
            raise
        super().__init__(int(port))
        self.grpc_url = grpc_port and f"127.0.0.1:{grpc_port[0]}"
        return self

    def __exit__(self, *_):
        self.process.terminate()
        self.wait_for_exit()

    def wait_for_exit(self):
        self._reader.join()
        self.process.stderr.close()
        return self.process.wait()

    def wait_for(self, text, times=1):
        def found():
            is_alive = self._reader.is_alive()
            lines = [line for line in self.log if text in line]
            assert is_alive or len(lines) >= times, "".join(self.log)
            return len(lines) >= times and lines[times - 1]

        return wait_until(found)

    @property
    def workers(self):
        return psutil.Process(self.process.pid).children()
