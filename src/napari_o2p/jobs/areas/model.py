"""The areas model, and applying it to the tiles of an image."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from napari_o2p.features.backbone import Backbone
from napari_o2p.features.filters import FilterBank
from napari_o2p.images.image import Image
from napari_o2p.images.inputs import InputSpec
from napari_o2p.images.tile_grid import Tile, TileGrid
from napari_o2p.images.tiles import TILE_BYTES, Tiling
from napari_o2p.jobs.areas.result import AreaSegmentation
from napari_o2p.jobs.blending import blend_tile_grid
from napari_o2p.jobs.feature_cache import FeatureCache
from napari_o2p.jobs.model import Model
from napari_o2p.learning.feature_stack import FeatureStack
from napari_o2p.learning.pixels import PixelClassifier
from napari_o2p.learning.tokens import TokenClassifier
from napari_o2p.pooling.windows import get_cell_shape, get_window_count


def make_pixel_tiling(inputs: InputSpec, bank: FilterBank, classes: int = 2) -> Tiling:
    alignment = np.multiply(
        get_cell_shape(inputs.pixel_aspect), 2 ** (get_window_count(inputs.ndim) - 1)
    )
    channel_count = len(inputs.channels)
    map_count = (
        len(bank.get_output_names(channel_count, inputs.ndim)) + channel_count + max(classes, 8)
    )
    # A volume gets twice the memory, since halos take more of it.
    max_pixels = (inputs.ndim - 1) * TILE_BYTES // (4 * map_count)
    return Tiling(tuple((4 * alignment).tolist()), tuple(alignment.tolist()), max_pixels)


@dataclass(frozen=True, eq=False, repr=False)
class AreaModel(Model):
    """The result of `train_areas`."""

    job = "areas"
    usage = "segment(image, model)"

    classifier: PixelClassifier
    pretrained: TokenClassifier | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.classifier.validate_shapes(self.channel_count, self.inputs.ndim, len(self.classes))
        if self.pretrained:
            self.pretrained.validate_shapes(len(self.classes))

    @property
    def backbone(self) -> Backbone | None:
        return self.pretrained.feature.backbone if self.pretrained else None

    @property
    def tiling(self) -> Tiling:
        return make_pixel_tiling(self.inputs, self.classifier.extractor.bank, len(self.classes))

    def apply_to_image(self, image: Image, reuse: Any = None, **options: Any) -> AreaSegmentation:
        self.reject_options(options)
        image = self.inputs.interpret_image(image)
        tile_grid = TileGrid.from_frames(image, self.inputs.get_frames(image), self.tiling)
        feature_cache = None if reuse is None else reuse.get_cache(self.inputs, image)
        if feature_cache and not feature_cache.extractor.is_equal_to(self.classifier.extractor):
            feature_cache = None
        if image.is_lazy:
            tasks = tile_grid.create_tasks(AreaModel.apply_to_tile, self)
            probabilities = tile_grid.assemble_array(tasks, np.float32, (len(self.classes),))
        else:
            probabilities = self._predict_probabilities(tile_grid, feature_cache)
        if self.pretrained:
            probabilities = blend_tile_grid(
                self.pretrained, self.inputs.pixel_aspect, tile_grid, probabilities
            )
        return AreaSegmentation(np.array(self.classes, self.label_dtype), tile_grid, probabilities)

    def apply_to_tile(self, tile: Tile, pixels: np.ndarray) -> np.ndarray:
        """Return the (classes, ...) probabilities of a tile's inner part."""
        return self._predict_tile(tile, self.classifier.extractor(pixels, self.inputs.pixel_aspect))

    def _predict_tile(self, tile: Tile, stack: FeatureStack) -> np.ndarray:
        return tile.transform.resample_to_native(
            self.classifier.predict_probabilities(stack), tile.model_slices, tile.inner_slices
        )

    def _predict_probabilities(
        self, tile_grid: TileGrid, feature_cache: FeatureCache | None
    ) -> np.ndarray:
        def predict_tile(tile_index: int) -> np.ndarray:
            tile, frame = tile_grid.tiles[tile_index], tile_grid.get_frame(tile_index)
            if feature_cache is None:
                return self.apply_to_tile(tile, frame.read_pixels(tile.model_slices))
            return self._predict_tile(tile, feature_cache(frame, tile.model_slices))

        image = tile_grid.image
        if len(tile_grid.tiles) == 1 and not image.stack_axes:
            return predict_tile(0)
        out = np.empty((len(self.classes), *image.label_shape), np.float32)

        def fill_tile(tile_index: int) -> None:
            tile = tile_grid.tiles[tile_index]
            out[:, *image.get_label_index(tile.frame_index, tile.inner_slices)] = predict_tile(
                tile_index
            )

        tile_grid.map_tiles(fill_tile)
        return out
