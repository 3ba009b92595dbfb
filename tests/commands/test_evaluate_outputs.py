"""The per-image and per-class outputs of `eval`."""

import csv
import re

import pytest
from PIL import Image

import confedge
from confedge.errors import ConfedgeError
from tests.support.synthetic_images import make_easy_image, make_hard_image, make_misleading_image


@pytest.fixture
def index_path(tmp_path, monkeypatch):
    """A CSV file of correct, mislabelled, unlabelled and unreadable images, relative to the working directory."""
    misleading_image = make_misleading_image("green", "red")  # Only the first stage predicts red.
    images = {
        "=red.png": (make_easy_image("red"), "red"),
        "hard.png": (make_hard_image("green"), "green"),
        "misleading.png": (misleading_image, "green"),
        "mislabelled.png": (make_easy_image("green"), "blue"),
        "unlabelled.png": (make_easy_image("blue"), ""),
    }
    monkeypatch.chdir(tmp_path)
    for name, (image, _) in images.items():
        Image.fromarray(image).save(name)
    (tmp_path / "empty.png").touch()
    rows = "".join(f"{name},{label}\n" for name, (_, label) in images.items())
    (tmp_path / "index.csv").write_text(f"path,label\nempty.png,red\n{rows}")
    return "index.csv"


def test_evaluate_with_partial_labels_scores_labelled_images_and_writes_every_row(
    fixed_threshold_bundle, index_path, tmp_path
):
    result = confedge.evaluate(fixed_threshold_bundle, index_path, predictions="out/rows.csv", report="page.html")

    assert (result.images, result.labeled_images, result.unreadable, result.agreement) == (5, 4, 1, 0.8)
    assert (result.accuracy, result.reference_accuracy, result.loss) == (0.5, 0.75, 0.25)
    assert result.loss_interval[0] < 0 < result.loss < result.loss_interval[1]
    assert [(entry.label, entry.precision, entry.reference_precision) for entry in result.classes] == [
        ("red", 0.5, 1),
        ("green", 0.5, pytest.approx(2 / 3)),
        ("blue", None, None),
    ]
    assert [tuple(vars(cell).values()) for cell in result.confusion] == [(0, 0, 1), (1, 0, 1), (1, 1, 1), (2, 1, 1)]
    assert result.stages[1].top1 == 0.75

    header, *rows = csv.reader((tmp_path / "out" / "rows.csv").read_text().splitlines())
    assert header == ["path", "expected", "predicted", "confidence", "stage", "reference"]
    with confedge.Cascade.load(fixed_threshold_bundle) as cascade:
        expected_confidences = [cascade.predict(row[0].lstrip("'")).confidence for row in rows[1:]]
    assert [float(row[3]) for row in rows[1:]] == pytest.approx(expected_confidences, abs=1e-5)
    assert [row[:3] + row[4:] for row in rows] == [
        ["empty.png", "red", "", "", ""],
        ["'=red.png", "red", "red", "0", "red"],
        ["hard.png", "green", "green", "1", "green"],
        ["misleading.png", "green", "red", "0", "green"],
        ["mislabelled.png", "blue", "green", "0", "green"],
        ["unlabelled.png", "", "blue", "0", "blue"],
    ]
    shown_paths = re.findall(r'<figure title="(.*?)"><img', (tmp_path / "page.html").read_text())
    assert sorted(shown_paths) == ["mislabelled.png", "misleading.png"]


def test_evaluate_without_labels_takes_disagreement_as_loss(fixed_threshold_bundle, index_path):
    result = confedge.evaluate(fixed_threshold_bundle, index_path, ignore_labels=True)

    assert (result.labeled_images, result.accuracy, result.loss) == (0, None, 0.2)
    assert [(cell.expected, cell.predicted) for cell in result.confusion] == [(0, 0), (1, 0), (1, 1), (2, 2)]


def test_evaluate_counts_a_group_as_one_independent_image(fixed_threshold_bundle, index_path, tmp_path):
    (tmp_path / index_path).write_text("path,label,group\nhard.png,green,a\nmisleading.png,green,a\n=red.png,red,a\n")
    assert confedge.evaluate(fixed_threshold_bundle, index_path).independent_images == 1


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"predictions": "hard.png"}, "already exists.*--force"),
        ({"predictions": ".", "force": True}, "is a directory"),
        ({"predictions": "hard.png/rows.csv"}, "is a file"),
        ({"predictions": "index.csv", "force": True}, "--predictions and the data set are both"),
        ({"predictions": "output", "report": "./output"}, "--predictions and --report are both"),
    ],
)
def test_evaluate_with_unusable_output_fails_before_opening_the_bundle(index_path, options, expected_message):
    with pytest.raises(ConfedgeError, match=expected_message):
        confedge.evaluate("missing-bundle", index_path, **options)


def test_evaluate_with_force_replaces_predictions(fixed_threshold_bundle, index_path, tmp_path):
    (tmp_path / "rows.csv").write_text("previous content")
    confedge.evaluate(fixed_threshold_bundle, index_path, predictions="rows.csv", force=True)
    assert (tmp_path / "rows.csv").read_text().startswith("path,expected,")
