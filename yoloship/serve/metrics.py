"""Prometheus metrics. Labels hold only the server's own words, never a client's."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from yoloship.serve.limits import Admission, PixelBudget

SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
SIZES = (1, 2, 4, 8, 16, 32, 64)


class Metrics:
    def __init__(self, admission: Admission, pixels: PixelBudget) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.requests = Counter(
            "yoloship_requests", "Replies.", ["model", "status"], registry=self.registry
        )
        self.request_seconds = self._histogram("request_seconds", "Headers to boxes.", SECONDS)
        self.batch_seconds = self._histogram("batch_seconds", "One batch in the model.", SECONDS)
        self.batch_size = self._histogram("batch_size", "Images in a batch.", SIZES)
        for name, meaning, read in (
            ("queued_requests", "Accepted and not yet answered.", lambda: admission.requests),
            ("queued_bytes", "In those requests' bodies.", lambda: admission.bytes),
            ("decoded_pixels", "Being decoded, waiting or running.", lambda: pixels.held),
        ):
            Gauge(f"yoloship_{name}", meaning, registry=self.registry).set_function(read)

    def _histogram(self, name: str, meaning: str, buckets: tuple[float, ...]) -> Histogram:
        return Histogram(
            f"yoloship_{name}", meaning, ["model"], buckets=buckets, registry=self.registry
        )
