"""Notes the precision of each call that an integration makes."""

from skiptile import adaptive, attention, video


def record_engine_calls(monkeypatch):
    """A list that gets an entry such as "dense" or "video int8" for each call, which still runs."""
    calls = []

    def record(label, module, name):
        real = getattr(module, name)

        def spy(*arguments, **options):
            precision = options.get("precision")
            calls.append(label if precision is None else f"{label} {precision}")
            return real(*arguments, **options)

        monkeypatch.setattr(module, name, spy)

    record("dense", attention, "dense")
    record("varlen", attention, "varlen")
    record("video", video, "attention")
    record("adaptive", adaptive, "attention")
    return calls
