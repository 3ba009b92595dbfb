"""`confedge run` on file sources: rows, output files and annotation."""

import io
import json
import os
import resource
import select
import shutil
import signal
import subprocess

import pytest

import confedge
from tests.commands.run_outputs import (
    EXPECTED_PHOTO_LABELS,
    EXPECTED_VIDEO_LABELS,
    build_command,
    get_frames_and_labels,
    get_labels,
    read_rows,
    wait_for_row_count,
)
from tests.support.synthetic_images import COLORS
from tests.support.synthetic_models import build_color_model, save_model


def test_run_with_unreadable_files_writes_error_rows_and_continues(cli, fixed_threshold_bundle, photo_directory):
    result = cli("run", fixed_threshold_bundle, photo_directory)

    assert result.status == 3
    assert get_labels(result.rows) == EXPECTED_PHOTO_LABELS
    assert [bool(row["error"]) for row in result.rows] == [label is None for label in EXPECTED_PHOTO_LABELS]
    expected_fields = {"source": str(photo_directory / "01.jpg"), "frame": None, "index": 1, "stage": 0}
    assert result.rows[1].items() >= expected_fields.items()
    assert "2 unreadable" in result.err


def test_run_with_json_flag_prints_one_object(cli, fixed_threshold_bundle, photo_directory):
    result = cli("run", fixed_threshold_bundle, photo_directory / "00.jpg", "--json")

    assert result.status == 0
    assert result.json["images"] == 1
    assert get_labels(result.json["rows"]) == ["red"]


def test_run_with_recursive_glob_classifies_matches_in_order(cli, fixed_threshold_bundle, photo_directory):
    result = cli("run", fixed_threshold_bundle, photo_directory.parent / "**" / "0[0-2].jpg")

    assert get_labels(result.rows) == COLORS


def test_run_with_stdin_paths_ignores_bom_and_blank_lines(cli, fixed_threshold_bundle, photo_directory, monkeypatch):
    text = f"\ufeff{photo_directory}/02.jpg\r\n\r\n{photo_directory}/missing.jpg\n{photo_directory}/00.jpg"
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(text.encode())))

    result = cli("run", fixed_threshold_bundle, "-")

    assert get_labels(result.rows) == ["blue", None, "red"]


@pytest.mark.parametrize("content", ["my,own\ndata,here\n", "no newline"])
@pytest.mark.parametrize("arguments", ["photos", "photos --resume", "empty --force", "missing --force"])
def test_run_that_fails_to_start_leaves_existing_output_unchanged(
    cli, fixed_threshold_bundle, photo_directory, tmp_path, monkeypatch, content, arguments
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    output_path = tmp_path / "existing.csv"
    output_path.write_text(content)

    result = cli("run", fixed_threshold_bundle, *arguments.split(), "-o", output_path)

    assert result.status == 1
    assert output_path.read_text() == content


def test_run_with_force_overwrites_existing_output(cli, fixed_threshold_bundle, photo_directory, tmp_path):
    output_path = tmp_path / "existing.csv"
    output_path.write_text("no newline")

    result = cli("run", fixed_threshold_bundle, photo_directory, "-o", output_path, "--force")

    assert result.status == 3
    assert get_labels(read_rows(output_path)) == EXPECTED_PHOTO_LABELS


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda value: value.name)
def test_run_stopped_by_signal_keeps_completed_rows(
    cli, fixed_threshold_bundle, photo_directory, tmp_path, stop_signal
):
    output_path = tmp_path / "output.csv"
    image_paths = sorted(photo_directory.iterdir())
    command = build_command("run", fixed_threshold_bundle, "-", "-o", output_path)
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        print(*image_paths[:7], sep="\n", file=process.stdin, flush=True)
        wait_for_row_count(output_path, 7)  # Each path gets its row while standard input is still open.
        process.send_signal(stop_signal)
        process.wait(60)
        assert "Traceback" not in process.stderr.read()
    assert get_labels(read_rows(output_path)) == EXPECTED_PHOTO_LABELS[:7]

    cli("run", fixed_threshold_bundle, photo_directory, "-o", output_path, "--resume")

    assert get_labels(read_rows(output_path)) == EXPECTED_PHOTO_LABELS


def test_run_on_full_disk_keeps_complete_rows_and_suggests_resume(
    cli, fixed_threshold_bundle, photo_directory, tmp_path
):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    output_path = tmp_path / "output.jsonl"
    arguments = ("run", fixed_threshold_bundle, photo_directory, "-o", output_path)

    process = subprocess.run(build_command(*arguments), capture_output=True, preexec_fn=limit_file_size)

    assert process.returncode == 1
    assert process.stderr.count(b"\n") == 1
    assert b"--resume" in process.stderr
    assert 0 < len(read_rows(output_path)) < 20
    cli(*arguments, "--resume")
    assert get_labels(read_rows(output_path)) == EXPECTED_PHOTO_LABELS


def test_run_with_formulas_and_control_codes_in_names_escapes_them(cli, photo_directory, tmp_path, monkeypatch):
    model_path = save_model(tmp_path / "model", build_color_model(), labels=["=SUM(A1)", "\x1b[31mgreen", "@blue"])
    bundle_directory = tmp_path / "bundle"
    confedge.export(model_path, threshold=0, output=bundle_directory)
    monkeypatch.chdir(photo_directory)
    (photo_directory / "00.jpg").rename("+cmd.jpg")

    for _ in range(2):  # The second run must recognize the escaped source and add no row.
        cli("run", bundle_directory, "+cmd.jpg", "02.jpg", "-o", "output.csv", "--resume")

    rows = read_rows(photo_directory / "output.csv")
    assert [(row["source"], row["label"]) for row in rows] == [("'+cmd.jpg", "'=SUM(A1)"), ("02.jpg", "'@blue")]
    assert "\x1b" not in cli("info", bundle_directory).out
    assert "\x1b" not in cli("run", bundle_directory, "01.jpg").out


@pytest.mark.parametrize("flag", ["--resume", "--force"])
def test_run_on_output_of_running_run_is_refused(cli, fixed_threshold_bundle, photo_directory, tmp_path, flag):
    output_path = tmp_path / "output.csv"
    results = []

    def start_second_run(row):
        if not results:
            results.append(cli("run", fixed_threshold_bundle, photo_directory, "-o", output_path, flag))

    confedge.run(fixed_threshold_bundle, photo_directory, output=output_path, resume=True, on_row=start_second_run)

    assert results[0].status == 1
    assert "Another run is writing" in results[0].err
    assert get_labels(read_rows(output_path)) == EXPECTED_PHOTO_LABELS


def test_run_with_json_streams_rows_and_prints_audit_after_sigterm(fixed_threshold_bundle, photo_directory):
    command = build_command("run", fixed_threshold_bundle, "-", "--json", "--audit", 1)
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
        process.stdin.write(f"{photo_directory}/00.jpg\n".encode())
        assert select.select([process.stdout], [], [], 120)[0]  # The row arrives while standard input is still open.
        process.terminate()
        output = json.loads(process.stdout.read())

    assert process.returncode == 130
    assert get_labels(output["rows"]) == ["red"]
    assert (output["images"], output["stats"]["audit"]["checked"]) == (1, 1)


def test_run_with_annotate_on_full_disk_fails_and_keeps_the_old_video(fixed_threshold_bundle, video_path, tmp_path):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))

    annotated_path = tmp_path / "annotated.mp4"
    annotated_path.write_bytes(b"the old video")
    command = build_command("run", fixed_threshold_bundle, video_path, "--annotate", annotated_path, "--force")

    process = subprocess.run(command, capture_output=True, preexec_fn=limit_file_size)

    assert (process.returncode, process.stderr.count(b"\n")) == (1, 1)
    assert b"Cannot write" in process.stderr
    assert annotated_path.read_bytes() == b"the old video"
    assert set(tmp_path.iterdir()) == {video_path, annotated_path}


@pytest.mark.parametrize(("failure", "is_replaced"), [(KeyboardInterrupt, True), (OSError, False)])
def test_run_with_annotate_replaces_the_old_video_after_an_interrupt_but_not_an_error(
    fixed_threshold_bundle, video_path, tmp_path, failure, is_replaced
):
    def fail_at_sixth_frame(row):
        if row["frame"] == 5:
            raise failure

    annotated_path = shutil.copy(video_path, tmp_path / "annotated.mp4")

    with pytest.raises(failure):
        confedge.run(
            fixed_threshold_bundle, video_path, annotate=annotated_path, force=True, on_row=fail_at_sixth_frame
        )

    assert len(list(confedge.frames(annotated_path))) == (5 if is_replaced else 60)


def test_run_on_truncated_video_ends_with_error_row(cli, fixed_threshold_bundle, video_path):
    os.truncate(video_path, video_path.stat().st_size // 2)

    result = cli("run", fixed_threshold_bundle, video_path)

    assert result.status == 3
    assert result.rows[0]["label"] == "red"
    assert "ends after" in result.rows[-1]["error"]


def test_run_with_annotate_captions_every_frame_and_refuses_overwrite(
    cli, fixed_threshold_bundle, video_path, tmp_path
):
    annotated_path = tmp_path / "annotated.mp4"

    result = cli("run", fixed_threshold_bundle, video_path, "--annotate", annotated_path, "--reuse-unchanged")

    assert get_frames_and_labels(result.rows) == EXPECTED_VIDEO_LABELS
    assert "57 reused" in result.err
    annotated_frames = [capture.bgr for capture in confedge.frames(annotated_path)]
    assert len(annotated_frames) == 60
    for frame in annotated_frames:
        is_white = frame.min(axis=2) > 150
        assert is_white[:17].any()
        assert not is_white[30:].any()
    assert cli("run", fixed_threshold_bundle, video_path, "--annotate", annotated_path).status == 1
