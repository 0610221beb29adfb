from html.parser import HTMLParser

import pytest

from quantfleet_runtime.report.document import BuildReport
from quantfleet_runtime.report.page import render_page
from quantfleet_runtime.report.plots import round_ticks

MARKUP = '"><img src=x>{{ 7 * 7 }}</title></svg>'


def report(text="name", **changes):
    gate = {
        "passed": True,
        "reason": text,
        "metric": text,
        "float": 91.06,
        "quantized": 90.48,
        "samples": 872,
    }
    gate |= {"dropPoints": 0.57, "maxDropPoints": 1, "conclusive": False, "agreement": 97.8}
    gate |= {
        "scoredOn": "Artifact",
        "overlappingSamples": 0,
        "otherMetrics": {text: {"float": 9, "quantized": 8}},
    }
    part = {"name": text, "samples": 40, "float": 80, "quantized": 0, "result": "failed", "reason": text}
    group = {"axis": 1, "channels": text, "low": 0, "high": 1, "similarity": 3, "result": "failed"}
    gate |= {
        "classes": [part | {"f1": {"float": 64, "quantized": 0}}],
        "slices": [part | {"column": text, "value": text}],
        "outputs": [part | {"channels": [group]}],
        "neighbors": part | {"nearest": 10},
        "baseline": {"digest": text, "compared": False, "passed": True, "reason": text},
    }
    gate["interval"] = {"low": -0.46, "high": 1.61, "confidencePercent": 95, "method": "Tango score"}
    candidates = [
        {"name": text, "agreement": 97.0, "score": 90.0, "relativeLatency": 0.48, "chosen": True},
        {"name": text, "agreement": 76.0, "score": 77.0, "relativeLatency": 1.2, "harms": text},
    ]
    latency = [
        {
            "model": model,
            "batchSize": size,
            "inputLength": length,
            "milliseconds": ms,
            "rowsPerSecond": 1e3 * size / ms,
        }
        for model, cost in {"PyTorch": 1.4, "Float ONNX": 1, "Quantized": 0.5}.items()
        for size in (1, 8)
        for length in (16, 128)
        for ms in [cost * (10 + size * length)]
    ]
    document = {
        "target": "CPU",
        "task": text,
        "recipe": {"name": text, "quantization": {"excludeNodes": [text]}},
        "speedup": 2.08,
        "speedupNote": text,
        "gate": gate,
        "advice": [{"text": text, "yaml": text}],
        "changedRows": [
            dict.fromkeys(("origin", "label", "float", "quantized"), text)
            | {"inputs": {text: text, "textPair": text}, "distance": 1}
        ],
        "size": {"floatBytes": 269e6, "quantizedBytes": 68e6},
        "execution": {"sessionConfig": {text: text}},
        "search": {"candidates": candidates, "sensitivity": [{"name": text, "distance": 0.2}]},
        "operators": [{"opType": text, "count": 3, "arithmetic": "integer", "timePercent": 80}],
        "latency": latency,
        "warnings": [text],
        "sources": {"model": {"uri": text, "content": text}},
        "samples": {"gate": 872},
        "export": {text: [text]},
        "versions": {text: text},
        "machine": text,
    }
    return BuildReport.model_validate(document | changes)


class Page(HTMLParser):
    def __init__(self, report):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(render_page(report))

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, [name for name, _ in attrs]))

    def handle_data(self, data):
        self.text += data

    def count(self, wanted):
        return sum(tag == wanted for tag, _ in self.elements)


def test_the_page_gives_the_verdict_and_plots_recipes_latency_and_throughput():
    page = Page(report())
    for expected in ("Passed the gate", "90.48%", "91.06%", "2.08", "68.0 MB", "-0.46 and 1.61", "PyTorch"):
        assert expected in page.text
    assert page.count("figure") == 5
    assert page.count("polyline") == 9


def test_recipes_that_were_dropped_early_show_their_rows_and_stay_out_of_the_plots():
    candidates = [
        {"name": "kept", "agreement": 97.0, "relativeLatency": 0.5, "samples": 512, "chosen": True},
        {"name": "dropped", "agreement": 100.0, "relativeLatency": 0.6, "samples": 16},
    ]
    page = Page(report(search={"candidates": candidates}, latency=[]))
    assert page.count("circle") == 2  # The chosen recipe, and the mark on the strip of the drop.
    assert "512" in page.text
    assert page.text.count("dropped") == 2  # Its row, and the sentence above the table.


def test_the_page_loads_nothing():
    page = Page(report())
    assert not any({"src", "href"} & set(attributes) for _, attributes in page.elements)
    assert page.count("script") == 0
    assert "url(" not in page.text


def test_a_users_text_never_becomes_markup():
    page = Page(report(MARKUP))
    assert page.elements == Page(report()).elements
    assert page.text.count(MARKUP) > 10


def test_a_report_with_nothing_to_plot_still_renders():
    page = Page(report(search={}, latency=[], operators=[], speedup=None))
    assert "not measured" in page.text
    assert page.count("figure") == 0


@pytest.mark.parametrize(("low", "high"), [(0, 0), (100, 100), (-0.46, 1.61), (0, 3e-5), (46.4, 98.6)])
def test_an_axis_encloses_its_values_with_a_few_ticks(low, high):
    ticks = round_ticks(low, high, ceiling=100)
    assert ticks[0] <= low <= high <= ticks[-1] <= 100
    assert 2 <= len(ticks) <= 8
