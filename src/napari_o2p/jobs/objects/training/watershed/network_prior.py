"""How far the pixel classifier relies on the generalist network, as judged on the annotations."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from napari_o2p.features import unet
from napari_o2p.features.generalist import make_channel_weights
from napari_o2p.jobs.objects.ground_truth import BACKGROUND, GroundTruth
from napari_o2p.kernels.separable import gaussian_blur
from napari_o2p.proposals.flow import compute_flow_basins
from napari_o2p.proposals.training import compute_object_ious

PRIOR_IOU, PRIOR_OBJECT_COUNT = 0.7, 2  # pseudo-observations that stabilize the mean IoU
# The weights are linear in the network's mean IoU with the annotated objects, within these limits.
IOU_RANGE = (0.45, 0.8)
LOGIT_WEIGHTS = (0.2, 0.8)
PSEUDO_LABEL_WEIGHTS = (0.0, 0.3)
RELEVANCE_STEP = 0.25  # rounding keeps the network's input fixed as annotations are added


@dataclass(frozen=True)
class NetworkPrior:
    """Two ways in which the classifier is pulled towards the network.

    Attributes
    ----------
    logit_weight : float
        The classifier learns a residual that is added to this multiple of the network's logits.
    pseudo_label_weight : float
        Of unannotated pixels, labelled by the network, relative to all annotated pixels.
    """

    logit_weight: float
    pseudo_label_weight: float

    @classmethod
    def from_ious(cls, ious: np.ndarray) -> NetworkPrior:
        mean_iou = (ious.sum() + PRIOR_IOU * PRIOR_OBJECT_COUNT) / (len(ious) + PRIOR_OBJECT_COUNT)
        weights = LOGIT_WEIGHTS, PSEUDO_LABEL_WEIGHTS
        return cls(*(float(np.interp(mean_iou, IOU_RANGE, limits)) for limits in weights))


def compute_network_ious(outputs: np.ndarray, ground_truth: GroundTruth) -> np.ndarray:
    """Return each annotated object's best IoU with a basin of the network's flow."""
    is_foreground = ~unet.is_background(outputs)
    flow = outputs[[unet.OUTPUTS.index(name) for name in unet.FLOW_OUTPUTS]]
    intersections = ground_truth.count_atom_pixels(compute_flow_basins(flow, is_foreground))
    ious = compute_object_ious(intersections[1:], ground_truth.pixel_counts)[0]
    best = np.zeros(len(ground_truth.pixel_counts))
    np.maximum.at(best, ious.col, ious.data)
    return best[BACKGROUND + 1 :]


def fit_channel_weights(
    crops: Iterable[tuple[np.ndarray, GroundTruth]],
) -> tuple[tuple[float, ...], ...]:
    """Weight channels by how much stronger their gradient is on outlines than elsewhere."""
    outline_sums, sums, outline_count, count = 0.0, 0.0, 0, 0
    for pixels, ground_truth in crops:
        smooth = gaussian_blur(pixels, (1.5, 1.5))
        slopes = np.hypot(*np.gradient(smooth, axis=(1, 2)))
        is_outline = ground_truth.find_boundaries()[0]
        outline_sums += slopes[:, is_outline].sum(axis=1)
        sums += slopes.sum(axis=(1, 2))
        outline_count, count = outline_count + is_outline.sum(), count + is_outline.size
    excess = np.maximum(outline_sums / max(outline_count, 1) - sums / count, 0) + 1e-9
    relevances = np.round(excess / excess.max() / RELEVANCE_STEP) * RELEVANCE_STEP
    return make_channel_weights(relevances)
