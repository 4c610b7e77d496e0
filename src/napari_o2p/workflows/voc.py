"""PASCAL VOC's directory layout and protocol."""

from pathlib import Path
from typing import Any

import numpy as np

from napari_o2p.images.image import Image
from napari_o2p.io.files import read_image, read_labels
from napari_o2p.jobs.objects.training.plan import Preset
from napari_o2p.jobs.objects.training.trainer import train_objects
from napari_o2p.kernels import parallel
from napari_o2p.workflows.evaluation import Evaluation

VOC_VOID = 255
VOC_CLASSES = (
    "aeroplane bicycle bird boat bottle bus car cat chair cow "
    "diningtable dog horse motorbike person pottedplant sheep sofa train tvmonitor"
)


def evaluate_voc(root: Path, train: str, test: str, preset: Preset) -> Evaluation:
    """Train on one image set, and score all pixels of another that are not void."""

    def load_image_set(image_set: str) -> list[tuple[Image, Any, Any]]:
        list_path = root / "ImageSets" / "Segmentation" / f"{image_set}.txt"
        return [
            (
                read_image(root / "JPEGImages" / f"{name}.jpg"),
                read_labels(root / "SegmentationClass" / f"{name}.png"),
                read_labels(root / "SegmentationObject" / f"{name}.png"),
            )
            for name in list_path.read_text("utf-8-sig").split()
        ]

    images, labels, instances = map(list, zip(*load_image_set(train), strict=True))
    present_classes = set(np.concatenate([np.unique(mask) for mask in labels]).tolist())
    names = {
        value: name for value, name in enumerate(VOC_CLASSES.split(), 1) if value in present_classes
    }
    with parallel.progress_range(0, 0.7):
        model = train_objects(
            images,
            labels,
            instances=instances,
            background=0,
            void=VOC_VOID,
            preset=preset,
            class_names=names,
        )
    evaluation = Evaluation(model, VOC_VOID)
    with parallel.progress_range(0.7, 1):
        parallel.map_sequentially(
            lambda example: evaluation.add_image(*example), load_image_set(test)
        )
    return evaluation
