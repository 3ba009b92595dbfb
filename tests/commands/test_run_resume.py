"""`confedge run --resume`."""

import json
import os
import shutil

import pytest

from tests.commands.run_outputs import EXPECTED_VIDEO_LABELS, get_frames_and_labels, get_labels, read_rows
from tests.support.synthetic_images import COLORS


@pytest.mark.parametrize("file_name", ["output.csv", "output.jsonl"])
@pytest.mark.parametrize("retained_fraction", [0, 0.01, 0.33, 0.5, 0.9, 1])
def test_resume_after_truncation_reproduces_complete_output(
    cli, fixed_threshold_bundle, photo_directory, tmp_path, file_name, retained_fraction
):
    for unusual_name in ('07 a,"b"\nc.jpg', os.fsdecode(b"08 \xff.jpg")):
        (photo_directory / unusual_name).write_bytes((photo_directory / "00.jpg").read_bytes())
    output_path = tmp_path / file_name
    cli("run", fixed_threshold_bundle, photo_directory, "-o", output_path)
    expected_content = output_path.read_bytes()
    os.truncate(output_path, int(len(expected_content) * retained_fraction))

    result = cli("run", fixed_threshold_bundle, photo_directory, "-o", output_path, "--resume")

    assert result.status == 3
    assert output_path.read_bytes() == expected_content
    assert len(read_rows(output_path)) == 22


def test_resume_on_video_continues_at_next_frame(cli, fixed_threshold_bundle, video_path, tmp_path):
    output_path = tmp_path / "output.jsonl"
    cli("run", fixed_threshold_bundle, video_path, "-o", output_path, "--limit", 25)
    assert len(read_rows(output_path)) == 25

    result = cli("run", fixed_threshold_bundle, video_path, "-o", output_path, "--resume")

    assert result.status == 0
    assert get_frames_and_labels(read_rows(output_path)) == EXPECTED_VIDEO_LABELS


def test_resume_after_video_is_completed_adds_its_frames_and_removes_the_error(
    cli, fixed_threshold_bundle, video_path, tmp_path
):
    content = video_path.read_bytes()
    os.truncate(video_path, len(content) // 2)
    output_path = tmp_path / "output.jsonl"
    arguments = ("run", fixed_threshold_bundle, video_path, "-o", output_path, "--resume")
    assert cli(*arguments).status == 3
    video_path.write_bytes(content)

    assert cli(*arguments).status == 0

    assert sorted(get_frames_and_labels(read_rows(output_path))) == EXPECTED_VIDEO_LABELS


@pytest.mark.parametrize("file_name", ["output.csv", "output.jsonl"])
def test_resume_retries_failed_files_and_keeps_one_row_for_each(
    cli, fixed_threshold_bundle, photo_directory, tmp_path, file_name
):
    output_path = tmp_path / file_name
    cli("run", fixed_threshold_bundle, photo_directory, "-o", output_path)
    output_path.chmod(0o600)
    for name in ("05.jpg", "11.jpg"):
        shutil.copy(photo_directory / "02.jpg", photo_directory / name)

    # 11.jpg is not a source of this run, so its error row stays.
    result = cli("run", fixed_threshold_bundle, photo_directory / "05.jpg", "-o", output_path, "--resume", "--json")
    assert (result.status, result.json["images"], result.json["errors"], result.json["resumed"]) == (3, 20, 1, 19)
    assert cli("run", fixed_threshold_bundle, photo_directory, "-o", output_path, "--resume").status == 0

    rows = sorted(read_rows(output_path), key=lambda row: row["source"])
    assert get_labels(rows) == [COLORS[index % 3] for index in range(20)]
    assert output_path.stat().st_mode & 0o777 == 0o600


def test_resume_after_kill_during_retry_removes_the_superseded_error(
    cli, fixed_threshold_bundle, photo_directory, tmp_path
):
    image_path, output_path = photo_directory / "11.jpg", tmp_path / "output.jsonl"
    error_line = cli("run", fixed_threshold_bundle, image_path).out
    shutil.copy(photo_directory / "02.jpg", image_path)
    expected_line = cli("run", fixed_threshold_bundle, image_path).out
    output_path.write_text(error_line + expected_line)

    assert cli("run", fixed_threshold_bundle, image_path, "-o", output_path, "--resume").status == 0

    assert output_path.read_text() == expected_line


def test_resume_with_another_bundle_or_min_confidence_is_refused(
    cli, fixed_threshold_bundle, photo_directory, tmp_path
):
    other_bundle = shutil.copytree(fixed_threshold_bundle, tmp_path / "other")
    manifest = json.loads((other_bundle / "manifest.json").read_text())
    manifest["stages"][0]["threshold"] = 0.5
    (other_bundle / "manifest.json").write_text(json.dumps(manifest))
    output_path = tmp_path / "output.csv"
    arguments = (photo_directory, "-o", output_path)
    cli("run", fixed_threshold_bundle, *arguments, "--limit", 3)
    expected_content = output_path.read_bytes()

    bundle_result = cli("run", other_bundle, *arguments, "--resume")
    confidence_result = cli("run", fixed_threshold_bundle, *arguments, "--resume", "--min-confidence", 0.5)

    assert (bundle_result.status, confidence_result.status) == (1, 1)
    assert "another bundle" in bundle_result.err
    assert "--min-confidence 0.5" in confidence_result.err
    assert output_path.read_bytes() == expected_content
    cli("run", other_bundle, *arguments, "--force", "--limit", 3)
    assert cli("run", other_bundle, *arguments, "--resume", "--limit", 1).status == 0


@pytest.mark.parametrize(("label", "expected_status", "expected_row_count"), [("red", 3, 20), ("tench", 1, 1)])
def test_resume_of_released_output_requires_the_bundles_labels(
    cli, fixed_threshold_bundle, photo_directory, tmp_path, label, expected_status, expected_row_count
):
    output_path = tmp_path / "output.csv"
    output_path.write_text(
        "source,frame,label,index,confidence,stage,error,unsure,time\r\n"
        f"{photo_directory}/00.jpg,,{label},0,0.99,0,,False,\r\n"
    )

    result = cli("run", fixed_threshold_bundle, photo_directory, "-o", output_path, "--resume")

    assert (result.status, len(read_rows(output_path))) == (expected_status, expected_row_count)


def test_resume_of_file_with_oversized_row_states_the_limit(cli, fixed_threshold_bundle, photo_directory, tmp_path):
    output_path = tmp_path / "output.csv"
    output_path.touch()
    os.truncate(output_path, 3 * 2**30)  # A sparse file.

    result = cli("run", fixed_threshold_bundle, photo_directory, "-o", output_path, "--resume")

    assert result.status == 1
    assert "limit of 1 MiB" in result.err
