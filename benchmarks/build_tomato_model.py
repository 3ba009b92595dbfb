"""Build custom models for compare_baselines.py: classifiers fine-tuned on tomato/train, as bare ONNX files.

python benchmarks/build_tomato_model.py tomato/reference
python benchmarks/build_tomato_model.py tomato/small --recipe small
"""

import argparse
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from baselines import import_library
from build_trashnet_model import write_model_file
from compare_baselines import DATA_DIRECTORY
from PIL import Image
from torchvision.datasets import ImageFolder
from torchvision.transforms import RandomCrop

BATCH_SIZE = 20
PEAK_LEARNING_RATE = 0.002
CROP_SIZE = 128


@dataclass(frozen=True)
class Recipe:
    architecture: str
    frozen_layers: tuple[str, ...]
    epoch_count: int
    image_size: int = 176
    cropped_epoch_count: int = 0  # The first epochs train on random crops of `CROP_SIZE`, in half the time.


RECIPES = {
    "reference": Recipe("resnet50.a1_in1k", ("conv1", "bn1", "layer1"), epoch_count=4),
    "small": Recipe("mobilenetv3_large_100.ra_in1k", (), epoch_count=4),  # The hand-written cascade's first stage.
    "resnet18": Recipe("resnet18.a1_in1k", (), epoch_count=4, image_size=128),
    "accurate": Recipe("resnet50.a1_in1k", ("conv1", "bn1", "layer1"), epoch_count=13, cropped_epoch_count=10),
}


def load_images(dataset, image_size):
    """Return the images of an `ImageFolder` as an (N, 3, H, W) uint8 tensor."""
    arrays = [np.asarray(image.resize((image_size, image_size), Image.Resampling.BILINEAR)) for image, _ in dataset]
    return torch.from_numpy(np.stack(arrays)).permute(0, 3, 1, 2)


def augment_image(image):
    """Apply a random quarter turn and a random flip to a (3, H, W) tensor."""
    image = image.rot90(int(torch.randint(4, ())), (1, 2))
    return image.flip(2) if torch.rand(()) < 0.5 else image


def fine_tune_model(model, recipe, images, labels, data_config):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    images, labels = images.to(device), labels.to(device)
    mean, std = (255 * torch.tensor(data_config[key], device=device).view(3, 1, 1) for key in ("mean", "std"))
    model.train().to(device, memory_format=torch.channels_last)
    for layer_name in recipe.frozen_layers:
        model.get_submodule(layer_name).eval().requires_grad_(False)
    optimizer = torch.optim.AdamW(
        [parameter for parameter in model.parameters() if parameter.requires_grad], fused=True
    )
    batch_count = len(images) // BATCH_SIZE
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, PEAK_LEARNING_RATE, recipe.epoch_count * batch_count)
    for epoch_number in range(1, recipe.epoch_count + 1):
        total_loss = 0.0
        for indices in torch.randperm(len(images)).tensor_split(batch_count):
            batch = [augment_image(image) for image in images[indices]]
            if epoch_number <= recipe.cropped_epoch_count:
                batch = [RandomCrop(CROP_SIZE)(image) for image in batch]
            inputs = (torch.stack(batch) - mean) / std
            logits = model(inputs.contiguous(memory_format=torch.channels_last))
            loss = torch.nn.functional.cross_entropy(logits, labels[indices])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scheduler.step()
            total_loss += loss.item()
        print(f"Epoch {epoch_number}: loss {total_loss / batch_count:.4f}", flush=True)
    model.eval().to("cpu", memory_format=torch.contiguous_format)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output_directory", type=Path, help="a new directory for model.onnx and model.toml")
    parser.add_argument("--recipe", choices=RECIPES, default="reference", help="default: reference")
    options = parser.parse_args()
    options.output_directory.mkdir(parents=True)
    recipe = RECIPES[options.recipe]

    timm = import_library("timm")
    torch.manual_seed(0)
    dataset = ImageFolder(DATA_DIRECTORY / "tomato" / "train")
    model = timm.create_model(recipe.architecture, pretrained=True, num_classes=len(dataset.classes))
    data_config = timm.data.resolve_model_data_config(model) | {"crop_pct": 1.0, "interpolation": "bilinear"}
    fine_tune_model(model, recipe, load_images(dataset, recipe.image_size), torch.tensor(dataset.targets), data_config)

    example_input = torch.zeros(1, 3, recipe.image_size, recipe.image_size)
    torch.onnx.export(model, (example_input,), options.output_directory / "model.onnx", dynamo=False)
    write_model_file(options.output_directory / "model.toml", data_config, dataset.classes)


if __name__ == "__main__":
    main()
