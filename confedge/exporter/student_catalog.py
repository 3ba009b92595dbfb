"""The architectures and input sizes that students are chosen from."""

import math
from dataclasses import dataclass, replace
from typing import Any

from confedge.data.labels import ClassLabels
from confedge.exporter.pretrained import announce_download
from confedge.images.resize import Preprocess
from confedge.models.loading import LoadedModel, load_model

_SIDE_MULTIPLE = 8


@dataclass(frozen=True)
class StudentArchitecture:
    """A timm model trained on ImageNet-1k, and the square sides in pixels whose areas its inputs are tried at.

    Attributes:
        removed_layers: The last blocks, whose features are specific to ImageNet. Other classes do as well without.
        frozen_layers: The first layers, which keep their weights. Short training would damage them, and their large
            activations make their gradients the slowest.
        feature_count: The input size of the last layer, if `removed_layers` changes it.
    """

    name: str
    timm_name: str
    download_megabytes: int
    input_sides: tuple[int, ...]
    removed_layers: tuple[str, ...] = ()
    frozen_layers: tuple[str, ...] = ()
    feature_count: int | None = None


_MOBILENET_V3_SMALL = StudentArchitecture(
    "mobilenetv3_small",
    "mobilenetv3_small_100.lamb_in1k",
    download_megabytes=10,
    input_sides=(64, 96, 128),
    removed_layers=("blocks.4.1", "blocks.4.2"),
    frozen_layers=("conv_stem", "bn1", "blocks.0", "blocks.1"),
)
_MOBILENET_V3_LARGE = StudentArchitecture(
    "mobilenetv3_large",
    "mobilenetv3_large_100.ra_in1k",
    download_megabytes=22,
    input_sides=(96,),
    removed_layers=("blocks.5.1", "blocks.5.2"),
    frozen_layers=("conv_stem", "bn1", "blocks.0", "blocks.1", "blocks.2"),
)
_RESNET_14 = StudentArchitecture(
    "resnet14",
    "resnet18.a1_in1k",
    download_megabytes=47,
    input_sides=(64, 96),
    removed_layers=("layer4",),
    feature_count=256,
)
_CPU_ARCHITECTURES = (_MOBILENET_V3_SMALL, _MOBILENET_V3_LARGE)
# Depthwise convolutions leave most of a GPU idle, so a network of few dense convolutions can be faster there.
_GPU_ARCHITECTURES = (replace(_MOBILENET_V3_SMALL, input_sides=(96, 128)), _RESNET_14)


def list_architectures(is_gpu: bool) -> tuple[StudentArchitecture, ...]:
    return _GPU_ARCHITECTURES if is_gpu else _CPU_ARCHITECTURES


def scale_preprocess(reference: Preprocess, side: int) -> Preprocess:
    """Return the image region and aspect ratio of `reference` at about `side` squared pixels, resized bilinearly."""
    scale = side / math.sqrt(reference.height * reference.width)
    height, width = (
        max(round(length * scale / _SIDE_MULTIPLE), 1) * _SIDE_MULTIPLE
        for length in (reference.height, reference.width)
    )
    return replace(reference, height=height, width=width, interpolation="bilinear")


def load_student(architecture: StudentArchitecture, classes: ClassLabels) -> LoadedModel:
    """Load the pretrained network, with a zero-initialized last layer for `classes`.

    Raises:
        ConfedgeError: The `torch` extra is missing, or the download fails.
    """
    announce_download(architecture.timm_name, architecture.download_megabytes)
    import torch

    from confedge.models.torch_model import TorchModel

    model = load_model(f"timm:{architecture.timm_name}")
    assert isinstance(model.network, TorchModel)
    module: Any = model.network.module
    for layer_name in architecture.removed_layers:
        module.set_submodule(layer_name, torch.nn.Identity())
    for layer_name in architecture.frozen_layers:
        module.get_submodule(layer_name).requires_grad_(False)
    module.num_features = architecture.feature_count or module.num_features
    module.reset_classifier(len(classes))
    for parameter in module.get_classifier().parameters():
        torch.nn.init.zeros_(parameter)
    spec = replace(model.spec, labels=classes.names)
    return LoadedModel(architecture.name, spec, classes, TorchModel(module, spec))
