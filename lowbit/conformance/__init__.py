"""The conformance suite: the same seeded cases on every backend, judged against the reference in float64."""

__all__: list[str] = []
