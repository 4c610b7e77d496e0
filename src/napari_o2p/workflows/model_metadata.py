"""A model's metadata as text, for ``o2p info`` and for reports."""

from collections.abc import Sequence

from napari_o2p.jobs.model import Model


def get_model_metadata(model: Model) -> dict[str, object]:
    inputs, intensity = model.inputs, model.inputs.intensity

    def format_values(values: Sequence[float]) -> str:
        return ", ".join(f"{value:.4g}" for value in values)

    channels = [
        inputs.channel_names[index] if inputs.channel_names else index for index in inputs.channels
    ]
    layout = f"{inputs.ndim}D {intensity.dtype} with {inputs.channel_count} channel(s)"
    pixel_size = inputs.spacing and f"{format_values(inputs.spacing)} {inputs.units or ''}"
    metadata: dict[str, object] = {
        "job": model.job,
        "classes": model.names,
        "images": f"{layout}, of which it uses {channels}",
        "pixel size": pixel_size or "not known",
        "intensity": f"{format_values(intensity.low)} to {format_values(intensity.high)}, "
        f"{intensity.scaling}",
    }
    metadata |= model.settings | {"filters": model.filters}
    if quality := model.quality:
        ious = dict(zip(quality.classes, quality.iou.round(3).tolist(), strict=True))
        metadata[f"IoU, held out by {quality.held_out}"] = ious
        if quality.matches:
            scores = (quality.precision, quality.recall, quality.f1)
            metadata["precision, recall and F1 of objects"] = ", ".join(
                f"{score:.3f}" for score in scores
            )
    return metadata
