"""Training one student network on a teacher's recorded outputs, for a given time."""

import itertools
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from confedge.array_types import BoolArray, FloatArray, IntArray, PixelArray
from confedge.calibration.outputs import ModelOutputs
from confedge.errors import ModelError
from confedge.images.resize import Preprocess
from confedge.models.torch_inference import build_input_tensor
from confedge.models.torch_model import TorchModel
from confedge.training.augmentation import SafeAugmentations
from confedge.training.device import use_mixed_precision
from confedge.training.disk_array import DiskBackedArray
from confedge.training.inputs import move_to_device

_TEMPERATURE = 2.0
_PEAK_LEARNING_RATE = 0.001
_WARMUP_FRACTION = 0.15
_BATCH_SIZES = {"cpu": 32, "cuda": 128}
# The weight of a label in the target distribution. It lets a student correct some of the teacher's errors.
_LABEL_WEIGHT = 0.3


@dataclass(frozen=True)
class DistillationData:
    """The N images that train and rank the students.

    Attributes:
        images: The resized images, on disk, for the preprocessing of each student.
        teacher_outputs: The teacher's outputs for the unaugmented images.
        labels: (N,) class indices; -1 for an unlabelled image.
        validation_mask: (N,) True for the images that rank students. They train only after the last ranking.
        augmentations: By the class that the teacher predicts.
    """

    images: Mapping[Preprocess, DiskBackedArray]
    teacher_outputs: ModelOutputs
    labels: IntArray
    validation_mask: BoolArray
    augmentations: Sequence[SafeAugmentations]


class StudentTrainer:
    """Trains `model`'s unfrozen layers in place, with AdamW, on the cross-entropy to the teacher's softened outputs."""

    def __init__(self, model: TorchModel, data: DistillationData, device: torch.device) -> None:
        move_to_device(model, device)
        self._model = model
        self._data = data
        self._device = device
        self._images = data.images[model.spec.preprocess]
        self._batch_size = _BATCH_SIZES[device.type]
        self._optimizer = torch.optim.AdamW(model.module.parameters(), fused=True)

    def get_state(self) -> dict[str, Any]:
        return {"weights": self._model.module.state_dict(), "optimizer": self._optimizer.state_dict()}

    def load_state(self, state: Mapping[str, Any]) -> None:
        self._model.module.load_state_dict(state["weights"])
        self._optimizer.load_state_dict(state["optimizer"])

    def run_cycle(
        self, image_indices: IntArray, seconds: float, max_epoch_count: float, progress: float, rng: np.random.Generator
    ) -> Iterator[float]:
        """Run one cycle of the learning rate, and yield the completed fraction of it after each optimizer step.

        Args:
            image_indices: The training images.
            seconds: The duration of the whole cycle.
            max_epoch_count: Ends the cycle earlier, if the device is fast or the images are few.
            progress: The fraction of the cycle that is already complete.
            rng: Orders and augments the images.

        Raises:
            ModelError: The loss is not finite.
        """
        self._model.module.train()
        for layer in self._model.module.modules():
            if isinstance(layer, torch.nn.BatchNorm2d) and not layer.weight.requires_grad:
                layer.eval()  # A frozen layer keeps its statistics too.
        batch_count = max(len(image_indices) // self._batch_size, 1)
        epochs = (np.array_split(rng.permutation(image_indices), batch_count) for _ in itertools.count())
        batches = itertools.chain.from_iterable(epochs)
        while progress < 1:
            start_time = time.monotonic()
            # Linear warm-up, then linear decay to 0.
            factor = min(progress / _WARMUP_FRACTION, (1 - progress) / (1 - _WARMUP_FRACTION))
            self._optimizer.param_groups[0]["lr"] = _PEAK_LEARNING_RATE * factor
            self._train_batch(next(batches), rng)
            step_fraction = max((time.monotonic() - start_time) / seconds, 1 / (batch_count * max_epoch_count))
            progress = min(progress + step_fraction, 1)
            yield progress

    @torch.no_grad()
    def compute_outputs(self, image_indices: IntArray) -> ModelOutputs:
        """Return the student's outputs for the unaugmented images at `image_indices`."""
        self._model.module.eval()
        batches = np.array_split(image_indices, math.ceil(len(image_indices) / self._batch_size))
        logits = [self._compute_logits(self._images.read_rows(batch)) for batch in batches]
        return ModelOutputs.from_logits(torch.cat(logits).cpu().numpy())

    def _train_batch(self, image_indices: IntArray, rng: np.random.Generator) -> None:
        teacher_outputs = self._data.teacher_outputs[image_indices]
        images = [
            self._data.augmentations[class_index].augment_image(image, rng)
            for image, class_index in zip(
                self._images.read_rows(image_indices), teacher_outputs.predicted_classes.tolist(), strict=True
            )
        ]
        logits = self._compute_logits(images)
        targets = build_soft_targets(teacher_outputs, self._data.labels[image_indices], class_count=logits.shape[1])
        loss = torch.nn.functional.cross_entropy(logits / _TEMPERATURE, torch.from_numpy(targets).to(logits))
        if not math.isfinite(loss.item()):
            raise ModelError(f"its training diverged: the loss became {loss.item()}.")
        self._optimizer.zero_grad()
        loss.backward()  # type: ignore[no-untyped-call]
        self._optimizer.step()

    def _compute_logits(self, images: Sequence[PixelArray] | PixelArray) -> Tensor:
        with use_mixed_precision(self._device):
            logits: Tensor = self._model.module(build_input_tensor(self._model, images))
        return logits.float()


def build_soft_targets(teacher_outputs: ModelOutputs, labels: IntArray, class_count: int) -> FloatArray:
    """Return (N, class_count) probabilities: the teacher's top classes at `_TEMPERATURE`, blended with `labels`."""
    weights = np.exp((teacher_outputs.logits - teacher_outputs.logits[:, :1]) / _TEMPERATURE)
    targets = np.zeros((len(labels), class_count), np.float32)
    np.put_along_axis(targets, teacher_outputs.classes, weights / weights.sum(axis=1, keepdims=True), axis=1)
    labelled_indices = np.flatnonzero(labels >= 0)
    targets[labelled_indices] *= 1 - _LABEL_WEIGHT
    targets[labelled_indices, labels[labelled_indices]] += _LABEL_WEIGHT
    return targets
