"""The throughput of `Decoder.serve` beside `stream`'s, on the demo model under the defaults."""

import statistics
import time

import pytest

import lantern_decode as ld

ROUNDS = 15


def seconds(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


@pytest.mark.parametrize("batch", [1, 8])
def test_serve_beside_stream(batch, record, device):
    """All requests are submitted at once. The two are interleaved, since a CPU's speed drifts."""
    model = ld.load_model("demo", device=device)
    labels = [number % 10 for number in range(4 * batch)]
    decoder = ld.Decoder(model)  # one for both, so that they run the same size

    def stream():
        return sorted(decoder.stream(labels, batch_size=batch), key=lambda result: result.index)

    def serve():
        with decoder.serve(batch_size=batch) as server:
            futures = [server.submit(label) for label in labels]
        return [future.result() for future in futures]

    same = stream() == serve()  # which also calibrates
    assert same or device.type != "cpu"
    shares = [seconds(stream) / seconds(serve) for _ in range(ROUNDS)]
    error = statistics.stdev(shares) / ROUNDS**0.5
    table = "the demo model: serve's throughput, as a multiple of stream's"
    record(table, "serve", f"batch of {batch}", statistics.geometric_mean(shares), error, "×")
