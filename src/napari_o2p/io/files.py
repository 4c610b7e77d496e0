"""The public functions that read images and labels."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from napari_o2p.images.image import Image, as_images, pair_with_images
from napari_o2p.io.formats import read_image_file
from napari_o2p.io.masks import Annotations, read_mask, renumber_classes


def read_image(
    path: str | Path,
    axes: str | None = None,
    *,
    scene: int | str | None = None,
    alpha: bool = False,
) -> Image:
    """Read an image with its axes, pixel size and channel names.

    Parameters
    ----------
    path : str or Path
        A PNG, JPEG, BMP, TIFF, SVS or NumPy file, or an OME-Zarr or a group in one. With the
        ``formats`` extra, also a CZI, ND2, LIF, MRC, DM3, DM4, NIfTI, NRRD or HDF5 file. OME-Zarr
        and large images stay lazy.
    axes : str, optional
        Letters from "TZCYX" for the axes, if the file names none or the wrong ones.
    scene : int or str, optional
        The index or the name of one image of a file that holds several: a series, a position, a
        dataset or a field of a well. Without it, the error for such a file lists them.
    alpha : bool
        Whether a colour picture keeps its alpha as a fourth channel.
    """
    return read_image_file(path, axes, scene, alpha=alpha).to_image()


def read_labels(
    path: str | Path, like: Image | None = None, *, scene: int | str | None = None
) -> Any:
    """Read a label image, a colour mask, QuPath's GeoJSON or Fiji's ROIs as an array.

    A palette picture gives its indices. Outlines give their classes if they have any, and else one
    value each. A colour or a class name gets a large value that is the same in every file;
    `read_annotations` numbers them from 1, and gives the names.

    Parameters
    ----------
    path : str or Path
    like : Image, optional
        The image that they belong to, whose axes they get. Outlines need it.
    scene : int or str, optional
        As in `read_image`.
    """
    mask = read_mask(Path(path), None if like is None else as_images(like)[0], scene)
    return mask.instances if mask.lists_objects else mask.labels


def read_annotations(
    paths: Any, images: Any, class_names: Mapping[int, str] | None = None
) -> Annotations:
    """Read classes, objects and class names from the files that `read_labels` takes.

    Parameters
    ----------
    paths : str or Path, or a list of them
        Read all files of one training together, so that a class has one value in all.
    images : Image, or a list of them
    class_names : mapping from value to str, optional
        Values for names or colours, such as a model's ``names``. Others get the next unused ones.
    """
    image_list = as_images(images)
    pairs = zip(pair_with_images(image_list, paths, "files"), image_list, strict=True)
    masks = [read_mask(Path(path), image) for path, image in pairs]
    masks = renumber_classes(masks, class_names or {})
    if not isinstance(paths, list | tuple):
        return masks[0]
    names = {value: name for mask in masks for value, name in mask.class_names.items()}
    return Annotations(
        [mask.labels for mask in masks],
        [mask.instances for mask in masks],
        dict(sorted(names.items())),
    )
