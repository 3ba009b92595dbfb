"""Every command's arguments. Each argument is named after the parameter of the command's Python function."""

from argparse import Action, ArgumentParser, Namespace
from typing import Any

from confedge.options import (
    BACKENDS,
    DEFAULT_LABEL_COUNT,
    DEFAULT_MAX_DROP,
    DEFAULT_RISK,
    DEFAULT_TRAIN_MINUTES,
    HEADS,
    PRECISIONS,
)

_DATASET_FORMATS = (
    "a directory with one subdirectory per class, a directory of unlabelled images, a .csv of paths and labels, "
    "an .npz or a video"
)
_LABELLED_DATASET_FORMATS = (
    "a directory with one subdirectory per class, a .csv of paths and labels, or an .npz with labels"
)
_BUNDLE_HELP = "the directory that `confedge export` wrote"
_TORCH_MODEL_HELP = (
    "timm:NAME, torchvision:NAME, hf:NAME, package.module:factory, or a .toml file that describes a checkpoint"
)


class _ProtectAction(Action):
    """Collects each `--protect CLASS[=POINTS]` in a dictionary from class name to points, or to None."""

    def __call__(
        self, parser: ArgumentParser, namespace: Namespace, values: Any, option_string: str | None = None
    ) -> None:
        class_name, points = values, None
        if "=" in values:
            class_name, _, points_text = values.rpartition("=")
            try:
                points = float(points_text)
            except ValueError:
                parser.error(f"--protect takes CLASS or CLASS=POINTS, where POINTS is a number, not {values!r}")
        namespace.protect = {**getattr(namespace, "protect", {}), class_name: points}


def add_demo_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("-o", "--output", metavar="DIR", help="the output directory (default: a new temporary one)")
    _add_force_option(parser)


def add_export_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "models",
        nargs="+",
        metavar="MODEL",
        help="from small to large: timm:NAME, torchvision:NAME, hf:NAME, package.module:factory, or a .toml file that "
        "describes an .onnx file or a checkpoint. Given one model, export searches for first stages.",
    )
    parser.add_argument(
        "--data",
        action="append",
        help=f"images like those in production, which the models did not train on: {_DATASET_FORMATS}; repeatable",
    )
    parser.add_argument(
        "--train-data",
        action="append",
        metavar="DATA",
        help="images that only train students, such as the reference's training set; repeatable",
    )
    parser.add_argument(
        "--train-minutes",
        type=float,
        metavar="M",
        help=f"the time for distilling students from one model; 0 turns it off (default {DEFAULT_TRAIN_MINUTES:g})",
    )
    parser.add_argument("-o", "--output", required=True, metavar="BUNDLE", help="the bundle directory to write")
    _add_planning_options(parser, default_prefix="default")
    _add_force_option(parser)


def add_calibrate_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("bundle", metavar="BUNDLE", help=_BUNDLE_HELP)
    parser.add_argument("--data", action="append", required=True, help=f"{_DATASET_FORMATS}; repeatable")
    _add_planning_options(parser, default_prefix="default: the bundle's value, or else")
    _add_force_option(parser)


def add_label_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("bundle", metavar="BUNDLE", help=_BUNDLE_HELP)
    parser.add_argument(
        "--data", action="append", required=True, help="the images that the bundle was planned on; repeatable"
    )
    parser.add_argument(
        "-o",
        "--output",
        required=True,
        metavar="FILE.csv",
        help="the file to write; the labelling page is written beside it",
    )
    parser.add_argument(
        "--count",
        type=int,
        metavar="N",
        help=f"the largest number of labels to request (default {DEFAULT_LABEL_COUNT})",
    )
    parser.add_argument(
        "--labels", metavar="FILE.csv", help="labels from an earlier round that `calibrate` has not seen"
    )
    _add_ignore_labels_option(parser)
    _add_force_option(parser)


def add_pack_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("bundle", metavar="BUNDLE", help=_BUNDLE_HELP)
    parser.add_argument(
        "--format",
        required=True,
        type=str.lower,
        choices=("runtime", "onnx", "triton", "deepstream"),
        help="runtime: the bundle without source graphs; onnx: the whole cascade as model.onnx; "
        "triton: that graph in a model repository; deepstream: that graph with an nvinfer configuration",
    )
    parser.add_argument("-o", "--output", required=True, metavar="DIR", help="the directory to write")
    parser.add_argument(
        "--data",
        action="append",
        help=f"images on which to test model.onnx, which otherwise has no guarantee: {_DATASET_FORMATS}; repeatable",
    )
    parser.add_argument(
        "--backend",
        type=str.lower,
        choices=("auto", "openvino", "onnxruntime"),
        help="the runtime in which to test model.onnx (default: each installed one)",
    )
    _add_ignore_labels_option(parser)
    _add_force_option(parser)


def add_run_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("bundle", metavar="BUNDLE", help=_BUNDLE_HELP)
    parser.add_argument(
        "sources",
        nargs="+",
        metavar="SOURCE",
        help="an image, video, directory, glob or .npz; a camera index; an rtsp:// or http:// URL; "
        "a GStreamer pipeline that ends in appsink; or - for paths on standard input",
    )
    parser.add_argument(
        "-o", "--output", metavar="OUT", help="a .csv or .jsonl file (default: JSON Lines on standard output)"
    )
    parser.add_argument("--resume", action="store_true", help="append to OUT, skipping the inputs that it already has")
    parser.add_argument("--annotate", metavar="OUT.mp4", help="also write the video with each prediction drawn on it")
    _add_monitoring_options(parser)
    parser.add_argument(
        "--reuse-unchanged", action="store_true", help="repeat a video's last prediction while its scene is unchanged"
    )
    parser.add_argument("--limit", type=int, metavar="N", help="stop after this many rows")
    parser.add_argument(
        "--timeout", type=float, metavar="SECONDS", help="reconnect a stream after this long with no frame (default 10)"
    )
    parser.add_argument(
        "--give-up", type=float, metavar="SECONDS", help="stop reconnecting a stream after this long (default: never)"
    )
    _add_threads_option(parser)
    _add_backend_option(parser)
    _add_force_option(parser)


def add_serve_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("bundle", metavar="BUNDLE", help=_BUNDLE_HELP)
    parser.add_argument("--host", help="the address (default 127.0.0.1); any but loopback requires $CONFEDGE_TOKEN")
    parser.add_argument("--port", type=int, help="the TCP port (default 8000); 0 selects a free one")
    parser.add_argument("--cameras", metavar="FILE", help="a .toml file of [[camera]] tables: name, url, roi and fps")
    parser.add_argument("--mqtt", metavar="URL", help="publish to mqtt://[USER[:PASSWORD]@]HOST[:PORT][/PREFIX]")
    parser.add_argument(
        "--timeout", type=float, metavar="SECONDS", help="reconnect a camera after this long with no frame (default 10)"
    )
    _add_monitoring_options(parser)
    parser.add_argument("--max-queue", type=int, metavar="N", help="reply 503 above N pending requests (default 512)")
    parser.add_argument("--max-batch-size", type=int, metavar="N", help="the most images per engine call (default 16)")
    parser.add_argument("--device", type=int, metavar="INDEX", help="the GPU, for a bundle that runs on one")
    _add_threads_option(parser)
    _add_backend_option(parser)


def add_eval_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("bundle", metavar="BUNDLE", help=_BUNDLE_HELP)
    parser.add_argument("data", metavar="DATA", help=_DATASET_FORMATS)
    _add_backend_option(parser)
    _add_ignore_labels_option(parser)
    _add_report_option(parser)
    parser.add_argument("--predictions", metavar="FILE.csv", help="also write one row per image")
    _add_force_option(parser)


def add_bench_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("bundle", metavar="BUNDLE", help=_BUNDLE_HELP)
    parser.add_argument(
        "--data",
        help=f"the images to time: {_DATASET_FORMATS} (default: synthetic frames, with the plan's stage shares)",
    )
    parser.add_argument(
        "--fps", type=float, help="start calls at this frame rate, as a camera does (default: without pauses)"
    )
    parser.add_argument("--seconds", type=float, help="the approximate measurement time (default 20)")
    _add_threads_option(parser)
    _add_backend_option(parser)
    _add_report_option(parser)
    _add_force_option(parser)


def add_selftest_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("bundle", nargs="?", metavar="BUNDLE", help=f"{_BUNDLE_HELP} (default: generated models)")
    parser.add_argument("--data", help=f"the images to test with: {_DATASET_FORMATS} (default: generated images)")
    _add_backend_option(parser)


def add_train_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=_TORCH_MODEL_HELP)
    parser.add_argument(
        "--data",
        required=True,
        help=f"{_LABELLED_DATASET_FORMATS}; if the classes differ from the model's, its last layer is replaced",
    )
    parser.add_argument(
        "-o", "--output", required=True, metavar="DIR", help="the directory for model.toml, which `export` takes"
    )
    parser.add_argument("--epochs", type=int, metavar="N", help="the number of epochs (default 5, or 30 with --freeze)")
    parser.add_argument(
        "--freeze", action="store_true", help="train only the last layer and the head, on features computed once"
    )
    parser.add_argument(
        "--learning-rate", type=float, metavar="RATE", help="the classifier's peak learning rate (default 0.00002)"
    )
    parser.add_argument("--batch-size", type=int, metavar="N", help="images per step (default 32)")
    parser.add_argument("--alpha", type=float, help="the weight of Confidence Loss's confidence term (default 0.5)")
    parser.add_argument(
        "--augment",
        choices=("flip-shift", "shift", "none"),
        help="the data augmentation; use shift for text or digits (default flip-shift)",
    )
    parser.add_argument(
        "--validation",
        type=float,
        metavar="SHARE",
        help="the fraction of the images held out to select the best epoch (default 0.1)",
    )
    parser.add_argument(
        "--seed", type=int, metavar="N", help="the random seed of the split, shuffling and augmentation (default 0)"
    )
    parser.add_argument("--resume", action="store_true", help="continue from the last completed epoch")
    parser.add_argument("--force", action="store_true", help="replace an existing model in DIR")


def add_probe_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=_TORCH_MODEL_HELP)
    parser.add_argument(
        "--data", required=True, help=f"images that the model did not train on: {_LABELLED_DATASET_FORMATS}"
    )
    parser.add_argument(
        "--layer",
        dest="layers",
        nargs="+",
        action="extend",
        metavar="NAME",
        help="the layers to probe (default: the model's main blocks)",
    )
    parser.add_argument("--test", metavar="DATA", help="the images to evaluate on (default: 30%% of --data)")
    parser.add_argument(
        "--architecture", choices=("vision", "language"), help="the meta networks' architecture (default vision)"
    )
    parser.add_argument(
        "--seed", type=int, metavar="N", help="the random seed of the split and the meta networks (default 0)"
    )


def add_info_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("bundle", nargs="?", metavar="BUNDLE", help=f"{_BUNDLE_HELP} (default: describe this machine)")


def _add_planning_options(parser: ArgumentParser, default_prefix: str) -> None:
    """Add the options of `export` and `calibrate`. `default_prefix` precedes a default value in the help."""
    parser.add_argument(
        "--labels", metavar="FILE.csv", help="labels for the images of --data that `confedge label` requested"
    )
    parser.add_argument(
        "--max-drop",
        type=float,
        metavar="POINTS",
        help=f"the largest loss of accuracy, in percentage points ({default_prefix} {DEFAULT_MAX_DROP:g})",
    )
    parser.add_argument(
        "--risk",
        type=float,
        help="the probability of a larger loss: at most 0.1, or 0.5 for an uncertified estimate "
        f"({default_prefix} {DEFAULT_RISK:g})",
    )
    _add_backend_option(parser)
    parser.add_argument(
        "--precision",
        type=str.lower,
        choices=("auto", *PRECISIONS),
        help="the precision of every stage (default: the fastest)",
    )
    parser.add_argument(
        "--head",
        help=f"the confidence head of every stage: {', '.join(HEADS)}, meta or meta:LAYER "
        "(default: the best at routing)",
    )
    parser.add_argument(
        "--threshold",
        type=float,
        metavar="T",
        help="skip planning: run the models in order with this confidence threshold, uncertified",
    )
    parser.add_argument(
        "--protect",
        action=_ProtectAction,
        metavar="CLASS[=POINTS]",
        help="also certify this class's recall; repeatable",
    )
    parser.add_argument(
        "--max-latency", type=float, metavar="MS", help="the largest latency of a frame that runs every stage"
    )
    parser.add_argument(
        "--max-memory", type=float, metavar="MIB", help="the limit on the runtime's peak memory, in MiB"
    )
    parser.add_argument(
        "--batch-size", type=int, metavar="N", help=f"plan for the throughput of N images per call ({default_prefix} 1)"
    )
    parser.add_argument("--save-engines", metavar="DIR", help="also write the TensorRT engines to this directory")
    _add_ignore_labels_option(parser)


def _add_monitoring_options(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--min-confidence", type=float, metavar="C", help="below this confidence, omit the label and set `unsure`"
    )
    parser.add_argument(
        "--audit",
        type=float,
        metavar="SHARE",
        help="check this fraction of the early exits against the last stage, or of a lone stage against the reference",
    )
    parser.add_argument("--collect", metavar="DIR", help="save unsure, disagreeing and randomly sampled images")
    parser.add_argument("--collect-mib", type=float, metavar="MIB", help="the size limit of --collect (default 1024)")
    parser.add_argument(
        "--collect-rate", type=float, metavar="SHARE", help="the fraction that --collect samples (default 0.05)"
    )


def _add_backend_option(parser: ArgumentParser) -> None:
    parser.add_argument("--backend", type=str.lower, choices=("auto", *BACKENDS), help="the inference backend")


def _add_threads_option(parser: ArgumentParser) -> None:
    parser.add_argument("--threads", type=int, metavar="N", help="the number of threads (default: one per usable core)")


def _add_report_option(parser: ArgumentParser) -> None:
    parser.add_argument("--report", metavar="OUT.html", help="also write the results as an HTML page with charts")


def _add_force_option(parser: ArgumentParser) -> None:
    parser.add_argument("--force", action="store_true", help="replace existing output")


def _add_ignore_labels_option(parser: ArgumentParser) -> None:
    parser.add_argument("--ignore-labels", action="store_true", help="treat the images as unlabelled")
