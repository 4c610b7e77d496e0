import json
import shutil
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import get_args

import numpy as np
import pytest
import scenes
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import napari_o2p as o2p
from napari_o2p.features.backbone import KNOWN_BACKBONES
from napari_o2p.images.normalization.intensity import Scaling
from napari_o2p.io.image_file import ImageFile
from napari_o2p.io.ome_zarr import write_zarrs
from napari_o2p.store.model_file import serialize_model
from napari_o2p.store.project_file import compute_checksum, create_sparse_zeros
from napari_o2p.workflows.project.image import ProjectImage
from napari_o2p.workflows.project.project import Project

IMAGE, _, ANNOTATIONS = scenes.make_textures()


@pytest.fixture
def project_path(tmp_path):
    """A project beside a directory of three images, of which the second is annotated."""
    directory = tmp_path / "study/images"
    directory.mkdir(parents=True)
    for index in range(3):
        tifffile.imwrite(
            directory / f"{index}.tif", scenes.make_textures(index - 1 if index else 5)[0]
        )
    project = Project()
    project.add([directory])
    project.images[1].paint["areas"] = ANNOTATIONS
    project.settings["areas"].classes = {2: "smooth", 300: ""}
    project.save(tmp_path / "study/a.o2proj")
    return tmp_path / "study/a.o2proj"


def rewrite_document(path, change):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    document = json.loads(members["project.json"])
    change(document)
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in (members | {"project.json": json.dumps(document)}).items():
            archive.writestr(name, content)


def test_training_gives_the_model_of_the_plain_function(project_path):
    project = Project.load(project_path)
    expected = o2p.train_areas(IMAGE, ANNOTATIONS, class_names={2: "smooth"})
    assert serialize_model(project.train()) == serialize_model(expected)
    project.save(project_path)
    assert serialize_model(Project.load(project_path).model) == serialize_model(expected)
    assert project.add([project_path.parent / "images"]) == []


def test_the_threshold_setting_survives_training_and_saving(tmp_path):
    image, instances, _ = scenes.make_cells()
    annotations = (instances + 1) * (instances < 12) * (instances > 0)
    project = Project(
        "objects", [ProjectImage("a", pixels=(image,), paint={"objects": annotations})]
    )
    with pytest.raises(ValueError, match="unannotated"):
        project.train()
    vars(project.settings["objects"]).update(background=1, threshold=0.123)
    assert project.train().threshold == 0.123
    project.save(tmp_path / "a.o2proj")
    loaded = Project.load(tmp_path / "a.o2proj")
    assert loaded.model.threshold == 0.123 != loaded.models["objects"].threshold
    assert np.array_equal(loaded.images[0].read().data, image)


def test_a_project_may_move_with_its_images_or_alone(project_path, tmp_path):
    shutil.copy(project_path, tmp_path / "alone.o2proj")
    assert (
        Project.load(tmp_path / "alone.o2proj").images[1].path
        == project_path.parent / "images/1.tif"
    )
    shutil.copytree(project_path.parent, tmp_path / "copy")
    assert Project.load(tmp_path / "copy/a.o2proj").images[1].path == tmp_path / "copy/images/1.tif"


def test_a_missing_image_keeps_its_annotations_until_it_is_located(project_path, tmp_path):
    (project_path.parent / "images").rename(tmp_path / "elsewhere")
    Project.load(project_path).save(project_path)
    project = Project.load(project_path)
    assert len(project.missing) == 3 and np.array_equal(
        project.images[1].paint["areas"], ANNOTATIONS
    )
    with pytest.raises(FileNotFoundError, match="1.tif is missing; its annotations are kept"):
        project.train()
    tifffile.imwrite(tmp_path / "small.tif", IMAGE[:50])
    with pytest.raises(ValueError, match="Choose the file that was annotated"):
        project.locate(project.images[1], tmp_path / "small.tif")
    project.locate(project.images[1], tmp_path / "elsewhere/1.tif")
    assert not project.missing and project.train().classes == (2, 300)


@given(
    hnp.arrays(
        st.sampled_from(["u1", ">u2", "i8", "f4", "?"]),
        hnp.array_shapes(min_dims=2, max_dims=4, max_side=4),
    )
)
def test_any_array_round_trips(tmp_path_factory, array):
    path = tmp_path_factory.getbasetemp() / "any.o2proj"
    Project(images=[ProjectImage("a", pixels=(array,))]).save(path)
    assert np.array_equal(Project.load(path).images[0].pixels[0], array, equal_nan=True)


def test_annotations_of_a_huge_image_give_a_small_file(tmp_path):
    annotations = create_sparse_zeros((200_000, 150_000))
    annotations[199_990:, 1020:1030] = 7
    Project(images=[ProjectImage("a", paint={"areas": annotations})]).save(tmp_path / "a.o2proj")
    loaded = Project.load(tmp_path / "a.o2proj").images[0].paint["areas"]
    assert (tmp_path / "a.o2proj").stat().st_size < 50_000
    assert loaded.shape == annotations.shape and loaded[199_000:, :2000].sum() == 700


def test_a_failed_save_leaves_the_old_file(project_path):
    before, project = project_path.read_bytes(), Project.load(project_path)
    project.settings["areas"].threshold = np.nan
    with pytest.raises(ValueError):
        project.save(project_path)
    assert project_path.read_bytes() == before


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda document: document.update(version=3), "newer release"),
        (lambda document: document.update(format="other"), "not written by"),
        (lambda document: document["project"].update(job="faces"), "job"),
        (
            lambda document: document["project"]["images"][1]["paint"]["areas"].update(dtype="O"),
            "type object",
        ),
        (
            lambda document: document["project"]["images"][1]["paint"]["areas"].update(
                shape=[2**40] * 2
            ),
            "shape",
        ),
    ],
)
def test_other_files_are_refused_with_the_reason(project_path, change, reason):
    rewrite_document(project_path, change)
    with pytest.raises(ValueError, match=reason):
        Project.load(project_path)


def test_a_truncated_file(project_path):
    project_path.write_bytes(project_path.read_bytes()[:300])
    with pytest.raises(ValueError, match="truncated"):
        Project.load(project_path)


def test_only_one_of_several_writers_can_save(project_path):
    def try_saving(index):
        projects[index].images[0].paint["areas"] = np.full(IMAGE.shape, index + 1)
        try:
            projects[index].save(project_path)
        except FileExistsError:
            return False
        return True

    projects = [Project.load(project_path) for _ in range(4)]
    with ThreadPoolExecutor(4) as executor:
        outcomes = list(executor.map(try_saving, range(4)))
    assert sum(outcomes) == 1
    assert Project.load(project_path).images[0].paint["areas"].max() == outcomes.index(True) + 1
    projects[outcomes.index(False)].save(project_path.with_name("b.o2proj"))
    assert list(map(try_saving, range(4))) == outcomes
    assert {path.name for path in project_path.parent.iterdir()} == {
        "a.o2proj",
        "b.o2proj",
        "images",
    }


def test_moved_project_ignores_other_images_with_the_same_paths(project_path, tmp_path):
    (tmp_path / "other/images").mkdir(parents=True)
    for index in range(3):
        tifffile.imwrite(tmp_path / f"other/images/{index}.tif", IMAGE[::-1])
    project = Project.load(shutil.move(project_path, tmp_path / "other"))
    assert {image.path.parent for image in project.images} == {project_path.parent / "images"}


def test_replaced_image_is_refused_until_it_is_located(project_path):
    path = project_path.parent / "images/1.tif"
    tifffile.imwrite(path, IMAGE[::-1])
    Project.load(project_path).save(project_path)
    project = Project.load(project_path)
    assert project.missing == [project.images[1]]
    with pytest.raises(ValueError, match="1.tif has changed since it was annotated"):
        project.train()
    with pytest.warns(UserWarning, match="1.tif differs"):
        project.locate(project.images[1], path)
    assert not project.missing and project.train().classes == (2, 300)


def test_replaced_zarr_is_recognized(tmp_path):
    def write_zarr(image):
        write_zarrs({tmp_path / "a.ome.zarr": (image, "YX")}, ImageFile("a", image, "YX"))

    write_zarr(IMAGE)
    project = Project()
    project.add([tmp_path])[0].paint["areas"] = ANNOTATIONS
    project.save(tmp_path / "a.o2proj")
    write_zarr(IMAGE)
    assert not Project.load(tmp_path / "a.o2proj").missing
    write_zarr(IMAGE[::-1])
    assert Project.load(tmp_path / "a.o2proj").missing


@pytest.mark.parametrize("moves_with_images", [False, True])
def test_paths_survive_a_save_while_images_are_offline(project_path, tmp_path, moves_with_images):
    images = (project_path.parent / "images").rename(tmp_path / "offline")
    moved_path = shutil.copytree(project_path.parent, tmp_path / "moved") / "a.o2proj"
    for _ in range(2):
        Project.load(moved_path).save(moved_path)
    images = images.rename((moved_path if moves_with_images else project_path).parent / "images")
    project = Project.load(moved_path)
    assert not project.missing and {image.path.parent for image in project.images} == {images}


def test_symlinks_are_stored_unresolved(tmp_path):
    (tmp_path / "study").mkdir()
    (tmp_path / "store").mkdir()
    tifffile.imwrite(tmp_path / "store/3f9a1c", IMAGE)
    (tmp_path / "store/a.tif").symlink_to("3f9a1c")
    (tmp_path / "study/images").symlink_to("../store")
    (tmp_path / "shortcut").symlink_to("study")
    project = Project()
    project.add([tmp_path / "shortcut/images"])[0].paint["areas"] = ANNOTATIONS
    project.save(tmp_path / "shortcut/a.o2proj")
    (tmp_path / "store").rename(tmp_path / "remounted")
    (tmp_path / "study").rename(tmp_path / "moved")
    (tmp_path / "moved/images").unlink()
    (tmp_path / "moved/images").symlink_to("../remounted")
    (image,) = Project.load(tmp_path / "moved/a.o2proj").images
    assert np.array_equal(image.read().data, IMAGE)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("scaling", value) for value in get_args(Scaling)],
        *[("preset", value) for value in ("default", "paper")],
        *[("pretrained", value) for value in ("dinov2", "resnet18.a1_in1k", "owner/name@v1")],
        ("pretrained", KNOWN_BACKBONES["dinov2"].backbone),
        ("channels", ("DAPI", "1", np.int64(2))),
        ("classes", {np.uint16(3): "α"}),
        ("void", np.int64(-1)),
        ("threshold", np.float32(0.25)),
        ("properties", ("default", "skeleton_length")),
    ],
)
def test_every_documented_setting_round_trips(tmp_path, name, value):
    project = Project()
    setattr(project.settings["objects"], name, value)
    project.save(tmp_path / "a.o2proj")
    assert Project.load(tmp_path / "a.o2proj").settings == project.settings


@pytest.mark.parametrize("layout", [{"stack_axis": 0, "spacing": 0.5}, {"time_axis": 0}])
def test_layout_round_trips(tmp_path, layout):
    Project(images=[ProjectImage("a", Path("a.tif"), layout=layout)]).save(tmp_path / "a.o2proj")
    assert Project.load(tmp_path / "a.o2proj").images[0].layout == layout


def test_project_file_cannot_cause_a_download(project_path):
    pytest.importorskip("timm", reason="resolving a name needs the deep extra")
    project = Project.load(project_path)
    project.settings["areas"].pretrained = "owner/name"
    project.save(project_path)
    with pytest.raises(ValueError, match="If you trust it"):
        Project.load(project_path).make_training_call()


def test_review_data_and_named_models_round_trip(project_path, area_model):
    project = Project.load(project_path)
    vars(project).update(locked=True, named_models={"α": area_model}, relations={"α": "b"})
    rejections = (ANNOTATIONS == 2, ANNOTATIONS)
    vars(project.images[0]).update(rejections=rejections, review_edits=ANNOTATIONS, reviewed=True)
    project.save(project_path)
    loaded = Project.load(project_path)
    assert (loaded.locked, loaded.relations) == (True, {"α": "b"})
    assert serialize_model(loaded.named_models["α"]) == serialize_model(area_model)
    assert [image.reviewed for image in loaded.images] == [True, False, False]
    assert np.array_equal(loaded.images[0].label_images, [*rejections, ANNOTATIONS])


def test_training_clears_the_reviewed_flags_only_if_the_model_changes(project_path):
    project = Project.load(project_path)
    project.train()
    project.images[0].reviewed = True
    project.train()
    assert project.images[0].reviewed
    project.images[2].paint["areas"] = ANNOTATIONS
    project.train()
    assert not project.images[0].reviewed


def test_training_uses_rejections_on_an_image_without_outlines():
    (first, instances, _), (second, rejected, _) = map(scenes.make_cells, range(2))
    annotations, rejections = (instances + 1) * (instances > 0), [rejected * (rejected < 3)]
    images = [
        ProjectImage("a", pixels=(first,), paint={"objects": annotations}),
        ProjectImage("b", pixels=(second,), rejections=tuple(rejections)),
    ]
    project = Project("objects", images)
    project.settings["objects"].background = 1
    expected = o2p.train_objects(
        [first, second],
        instances=[annotations, np.zeros_like(annotations)],
        rejections=[[], rejections],
        background=1,
    )
    assert serialize_model(project.train()) == serialize_model(expected)


@pytest.mark.parametrize("shape", [(3001, 3001), (100_000, 100_000)])
def test_checksum_sees_any_pixel(shape):
    array, checksums = create_sparse_zeros(shape), set()
    for point in [(0, 0), (17, 1), (1031, 2999), (-1, -1)]:
        array[point] = 1
        checksums.add(compute_checksum(array))
    assert len(checksums) == 4
