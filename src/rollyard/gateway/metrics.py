"""Counting model calls."""

from prometheus_client import Counter, Gauge, Histogram

# Names come from the registry alone, but a trainer might register a new one for each run.
_MOST_MODELS = 100
_BUCKETS = (0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300, 600)

_seconds = Histogram("rollyard_model_call_seconds", "How long model calls took.", ["model"], buckets=_BUCKETS)
_failures = Counter("rollyard_model_failures", "Model calls that the model server failed.", ["model"])
_untrainable = Counter("rollyard_untrainable_calls", "Model calls that cannot be trained on.", ["model"])
_tokens = Counter("rollyard_model_tokens", "Tokens, as the model server counted them.", ["model", "kind"])
_ejections = Counter("rollyard_endpoint_ejections", "Times that an endpoint was left out for failing calls.", ["model"])
_ejected = Gauge("rollyard_endpoints_ejected", "Endpoints that are left out until they generate again.", ["model"])


class _Meters:
    """One model's, since looking up a label costs more than counting."""

    def __init__(self, model: str) -> None:
        self.seconds = _seconds.labels(model)
        self.failures = _failures.labels(model)
        self.untrainable = _untrainable.labels(model)
        self.ejections = _ejections.labels(model)
        self.ejected = _ejected.labels(model)
        self.tokens = {f"{kind}_tokens": _tokens.labels(model, kind) for kind in ("prompt", "completion")}


_meters: dict[str, _Meters] = {}


def _meters_of(model: str) -> _Meters:
    if model not in _meters and len(_meters) >= _MOST_MODELS:
        model = ""
    return _meters.get(model) or _meters.setdefault(model, _Meters(model))


def count_ejection(model: str) -> None:
    _meters_of(model).ejections.inc()
    _meters_of(model).ejected.inc()


def count_ejection_ended(model: str) -> None:
    _meters_of(model).ejected.dec()


def count_call(model: str, seconds: float, usage: dict[str, int], *, failed: bool, trainable: bool) -> None:
    """`model` is a full name, or empty if it is not registered."""
    meters = _meters_of(model)
    meters.seconds.observe(seconds)
    for name, tokens in usage.items():
        meters.tokens[name].inc(tokens)
    if failed:
        meters.failures.inc()
    if not trainable:
        meters.untrainable.inc()
