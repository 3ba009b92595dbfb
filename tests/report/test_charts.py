import itertools

import pytest

from confedge.report.charts import render_tradeoff_chart

TEXT_BOXES_SCRIPT = """[...document.querySelectorAll("text")].map((text) => {
    const { left, right, top, bottom } = text.getBoundingClientRect();
    return { text: text.textContent, left, right, top, bottom };
})"""


def test_tradeoff_chart_with_coinciding_models_has_no_overlapping_text(page):
    single_models = [(1, 0.8)] * 8 + [(30 + index / 10, 0.96) for index in range(16)]
    svg = render_tradeoff_chart([(20, 0.96), (5, 0.94)], single_models, (20, 0.96), 0.95, "ms", "accuracy", (5, 0.94))
    page.set_content(svg)

    boxes = page.evaluate(TEXT_BOXES_SCRIPT)

    assert {"certification stopped", *map(str, range(1, 25))} <= {box["text"] for box in boxes}
    overlapping_pairs = [
        (first["text"], second["text"])
        for first, second in itertools.combinations(boxes, 2)
        if max(first["left"], second["left"]) < min(first["right"], second["right"])
        and max(first["top"], second["top"]) < min(first["bottom"], second["bottom"])
    ]
    assert overlapping_pairs == []


def test_tradeoff_chart_without_failed_test_marks_no_stop():
    assert "certification stopped" not in render_tradeoff_chart([], [(1, 0.9)], (1, 0.9), 0.89, "ms", "accuracy")


@pytest.mark.filterwarnings("error")
def test_tradeoff_chart_with_one_latency_gives_no_warning():
    point = (3.7, 0.9)

    chart = render_tradeoff_chart([point], [point], point, 0.89, "ms", "accuracy", first_failure=point)

    assert "certification stopped" in chart
