"""The catalog's real architectures, with random weights."""

from functools import partial

import numpy as np
import pytest

from confedge.calibration.outputs import ModelOutputs
from confedge.data.labels import UNLABELED, ClassLabels
from confedge.exporter import student_catalog
from tests.support.synthetic_images import COLORS

torch = pytest.importorskip("torch")
timm = pytest.importorskip("timm")
ARCHITECTURES = {
    architecture.name: architecture
    for is_gpu in (False, True)
    for architecture in student_catalog.list_architectures(is_gpu)
}
IMAGE_COUNT = 4


@pytest.fixture
def random_weights(monkeypatch):
    def create_untrained_model(create_model, name, **options):
        return create_model(name, **{**options, "pretrained": False})

    monkeypatch.setattr(timm, "create_model", partial(create_untrained_model, timm.create_model))


@pytest.mark.usefixtures("random_weights")
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_training_changes_every_layer_but_the_frozen_and_removed_ones(name):
    from confedge.training.augmentation import SafeAugmentations
    from confedge.training.disk_array import DiskBackedArray
    from confedge.training.distillation import DistillationData, StudentTrainer

    architecture = ARCHITECTURES[name]
    model = student_catalog.load_student(architecture, ClassLabels.parse(COLORS)).network
    rng = np.random.default_rng(0)
    images = DiskBackedArray()
    images.append_rows(rng.integers(0, 256, (IMAGE_COUNT, 64, 64, 3), np.uint8))
    data = DistillationData(
        images={model.spec.preprocess: images},
        teacher_outputs=ModelOutputs.from_logits(rng.normal(size=(IMAGE_COUNT, len(COLORS))).astype(np.float32)),
        labels=np.full(IMAGE_COUNT, UNLABELED),
        validation_mask=np.zeros(IMAGE_COUNT, bool),
        augmentations=[SafeAugmentations()] * len(COLORS),
    )
    trainer = StudentTrainer(model, data, torch.device("cpu"))
    initial_state = {key: value.clone() for key, value in model.module.state_dict().items()}

    list(trainer.run_cycle(np.arange(IMAGE_COUNT), seconds=3600, max_epoch_count=4, progress=0, rng=rng))

    def find_keys(layer_names):
        return {key for key in initial_state if key.startswith(tuple(f"{name}." for name in layer_names))}

    unchanged_keys = {key for key, value in model.module.state_dict().items() if value.equal(initial_state[key])}
    assert unchanged_keys == find_keys(architecture.frozen_layers)
    assert not find_keys(architecture.removed_layers)
