"""Every command's terminal output. `--help` imports this module, so the result types are imported only for typing."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from typing import TYPE_CHECKING

from confedge.cli.terminal import is_verbose, print_stderr, print_stdout, print_table
from confedge.report import tables
from confedge.report.formatting import format_count, format_shares, format_significant, format_value

if TYPE_CHECKING:
    from pathlib import Path

    from confedge.analysis.benchmark import BenchmarkResult
    from confedge.analysis.environment import MachineInfo
    from confedge.analysis.evaluation import EvaluationResult
    from confedge.bundle.manifest import Manifest
    from confedge.commands.demo import DemoResult
    from confedge.commands.export import ExportResult
    from confedge.commands.label import LabelResult
    from confedge.commands.pack import PackResult
    from confedge.commands.run import RunResult
    from confedge.commands.serve import ServeResult
    from confedge.diagnostics.runner import SelfTestResult
    from confedge.exporter.planning import LabelForecast
    from confedge.training.fine_tuning import TrainingResult
    from confedge.training.layer_comparison import LayerComparison

_MAX_LABELS_LISTED = 5
_MAX_CLASS_TABLE_ROWS = 20


def print_export_result(result: ExportResult) -> None:
    for path in (result.directory, *result.engines):
        print_stderr(f"Wrote {path}")
    _print_plan(result.manifest, report_location=str(result.directory / "report.html"))
    if result.label_forecast:
        arguments = _format_data_arguments(result.directory, result.data, result.ignore_labels)
        print_stdout(f"\n{_format_label_forecast(result.label_forecast)}")
        print_stdout(f"Next: confedge label {arguments} -o labels.csv")


def print_label_result(result: LabelResult) -> None:
    if result.csv is None:
        print_stdout("No label of these images can certify a faster plan, so nothing was written.")
        return
    print_stderr(f"Wrote {result.csv}")
    print_stderr(f"Wrote {result.page}")
    print_stdout(_format_label_forecast(result.forecast))
    print_stdout(f"Open {result.page} in a browser, label the images, and save the file as {result.csv}.")
    arguments = _format_data_arguments(result.bundle, result.data, result.ignore_labels)
    print_stdout(f"Next: confedge calibrate {arguments} --labels {shlex.quote(str(result.csv))}")


def _format_label_forecast(forecast: LabelForecast) -> str:
    labels = format_count(forecast.count, "label")
    if round(forecast.speedup_over_plan, 1) <= 1:
        return f"Only {labels} would probably not certify a faster plan."
    speed = f"about {forecast.speedup_over_plan:.1f}x faster than the current one"
    if forecast.speedup is not None:
        speed += f", and {forecast.speedup:.1f}x faster than the reference model"
    return f"With {labels}, `confedge calibrate` should certify a plan {speed}."


def _format_data_arguments(bundle: Path, data: Sequence[str], ignore_labels: bool) -> str:
    arguments = [str(bundle), *(argument for source in data for argument in ("--data", source))]
    return shlex.join([*arguments, "--ignore-labels"] if ignore_labels else arguments)


def print_pack_result(result: PackResult) -> None:
    print_stderr(f"Wrote {result.directory} ({format_significant(result.size_bytes / 2**20)} MiB)")
    _print_list("Notes:", result.notes)
    if result.tests:
        rows = [
            (test.backend, test.images, test.lost, test.gained, f"{test.agreement:.1%}", test.failure or "passed")
            for test in result.tests
        ]
        print_table(("runtime", "images", "lost", "gained", "agreement with reference", "result"), rows)
        print_stdout()
    print_stdout(result.verdict)


def print_info_result(result: Manifest | MachineInfo) -> None:
    from confedge.bundle.manifest import Manifest

    if isinstance(result, Manifest):
        _print_manifest(result)
    else:
        _print_machine_info(result)


def print_benchmark_result(result: BenchmarkResult) -> None:
    print_stdout(tables.LATENCY_TABLE_CAPTION)
    print_table(*tables.build_latency_table(result))
    print_stdout()
    for line in tables.describe_benchmark_conditions(result):
        print_stdout(line)
    print_stdout()
    print_stdout(tables.format_benchmark_summary(result))


def print_evaluation_result(result: EvaluationResult) -> None:
    print_table(*tables.build_evaluation_table(result))
    if 0 < len(result.classes) <= _MAX_CLASS_TABLE_ROWS:
        print_stdout()
        print_table(*tables.build_class_table(result.classes))
    if result.stages:
        print_stdout("\nConfidence scores of each stage, run alone on every image. Precision is at 95% recall.")
        print_table(*tables.build_confidence_table(result.stages))


def print_serve_result(result: ServeResult) -> None:
    print_stderr(f"Stopped. Bundle {result.bundle_id} classified {format_count(result.stats.images, 'image')}.")


def print_run_result(result: RunResult) -> None:
    """Print the summary to standard error, since standard output may hold the rows."""
    stats = result.stats
    counts = {
        "resumed": result.resumed,
        "unreadable": result.errors,
        "unsure": stats.unsure,
        "reused": stats.reused,
        "dropped from live sources": stats.dropped,
    }
    totals = [format_count(result.images, "row")]
    totals += [f"{count:,} {description}" for description, count in counts.items() if count]
    rows_per_second = (result.images - result.resumed) / result.seconds
    summary = f"{', '.join(totals)}; {format_significant(rows_per_second)} rows/s"
    if stats.images:
        summary += f"; exit share by stage {format_shares(stats.stage_share, '.0%')}"
        expected_shares = [share for share in stats.expected_share if share is not None]
        if len(expected_shares) == len(stats.stage_share):
            summary += f" (expected {format_shares(expected_shares, '.0%')})"
    print_stderr(summary)

    if stats.audit:
        lower_bound, upper_bound = stats.audit.interval
        has_early_exits = len(stats.stage_share) > 1
        auditor, audited = ("the last stage", "early exit") if has_early_exits else ("the reference", "prediction")
        print_stderr(
            f"Audit: {auditor} disagreed with {stats.audit.disagreed:,} of "
            f"{format_count(stats.audit.checked, audited)} (95% interval: {lower_bound:.1%} to {upper_bound:.1%})."
        )


def print_selftest_result(result: SelfTestResult) -> None:
    print_table(["check", "status", "detail"], [(check.name, check.status, check.detail) for check in result.checks])
    passed_count = sum(check.status == "passed" for check in result.checks)
    print_stdout()
    print_stdout(f"On {result.backend}, {passed_count} passed and {result.failed} failed in {result.seconds:.0f} s.")


def print_demo_result(result: DemoResult) -> None:
    print_export_result(result.exported)
    print_stdout("\nEvaluation on held-out images:")
    print_evaluation_result(result.evaluation)
    print_stdout(f"\nWrote the predictions for {format_count(result.run.images, 'sample image')} to {result.answers}")
    print_stdout(f"Next: confedge run {shlex.quote(str(result.exported.directory))} YOUR_IMAGES")


def print_training_result(result: TrainingResult) -> None:
    best_epoch = result.best
    print_stdout(
        f"{format_count(len(result.labels), 'class', 'classes')}, {format_count(result.images, 'training image')}, "
        f"{format_count(result.validation, 'validation image')}."
    )
    print_stdout(
        f"Saved epoch {best_epoch.number} of {len(result.epochs)}: validation accuracy {best_epoch.accuracy:.1%}, "
        f"AUROC {format_value(best_epoch.auroc, '.3f') or 'undefined'}, loss {best_epoch.validation_loss:.4f}."
    )
    print_stderr(f"Next: confedge export {shlex.quote(str(result.model))} --data OTHER_IMAGES -o bundle")


def print_probe_result(result: LayerComparison) -> None:
    print_stdout(
        f"The base model is correct on {result.base_accuracy:.1%} of "
        f"{format_count(result.examples, 'held-out example')}."
    )
    print_stdout("Accuracy of each layer's meta network where the base model is correct, and where it is incorrect:\n")
    named_scores = [(score.layer, score) for score in result.layers]
    named_scores += [(f"{score.layer} threshold", score) for score in result.controls]
    rows = [
        (
            name,
            score.width,
            f"{score.base_correct:.1%}",
            f"{score.base_incorrect:.1%}",
            format_value(score.selection, ".3f"),
            format_value(score.auroc, ".3f"),
        )
        for name, score in named_scores
    ]
    print_table(("layer", "width", "base correct", "base incorrect", "selection", "AUROC"), rows)
    if result.overlaps:
        _print_layer_agreement(result)


def _print_layer_agreement(result: LayerComparison) -> None:
    agreement = {}
    for pair in result.overlaps:
        agreement[pair.first, pair.second] = pair.base_correct
        agreement[pair.second, pair.first] = pair.base_incorrect
    layers = [score.layer for score in result.layers]
    rows = []
    for row_layer in layers:
        cells = [format_value(agreement.get((row_layer, column_layer)), ".1%") for column_layer in layers]
        rows.append((row_layer, *cells))
    print_stdout(
        "\nSame verdict from two meta networks, where the base model is correct (above the diagonal) "
        "and incorrect (below):"
    )
    print_table(("", *layers), rows)


def _print_manifest(manifest: Manifest) -> None:
    listed_labels = list(manifest.labels[:_MAX_LABELS_LISTED])
    if len(manifest.labels) > _MAX_LABELS_LISTED:
        listed_labels.append("...")
    print_stdout(f"{format_count(len(manifest.labels), 'class', 'classes')}: {'; '.join(listed_labels)}")
    reference = manifest.reference
    print_stdout(f"Reference: {reference.model} ({reference.preprocess}). Planned on {manifest.device}.\n")
    _print_plan(manifest, report_location="the bundle's report.html")


def _print_machine_info(machine: MachineInfo) -> None:
    core_count = format_count(machine.cores, "core")
    print_stdout(f"confedge {machine.confedge}, Python {machine.python}, {machine.processor}, {core_count}\n")
    rows = [
        (backend.name, backend.version, ", ".join(backend.precisions) or backend.reason) for backend in machine.backends
    ]
    print_table(("backend", "version", "precisions, or why it is unavailable"), rows)


def _print_plan(manifest: Manifest, report_location: str) -> None:
    """Print the notes, the stage table and the verdict. Only `--verbose` lists the rejected candidates."""
    if is_verbose():
        _print_list("Rejected candidates:", manifest.rejected)
    elif manifest.rejected:
        candidate_count = format_count(len(manifest.rejected), "candidate")
        print_stdout(f"Rejected {candidate_count}; for the reasons, see {report_location} or pass --verbose.\n")
    _print_list("Pretrained models added to the bundle:", tables.describe_added_models(manifest))
    _print_list("Notes:", manifest.notes)
    print_table(*tables.build_stage_table(manifest))
    print_stdout(f"\n{manifest.verdict}")


def _print_list(title: str, items: Sequence[str]) -> None:
    """Print `title`, the indented items and a blank line, unless `items` is empty."""
    if not items:
        return
    print_stdout(title)
    for item in items:
        print_stdout(f"  {item}")
    print_stdout()
