import numpy as np
import pytest
import scenes
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from napari_o2p.widgets.logic import corrections

CELLS, INSTANCES, _ = scenes.make_cells()
CENTRES = np.array(ndimage.center_of_mass(INSTANCES > 0, INSTANCES, range(1, INSTANCES.max() + 1)))


def compute_iou(first_instances, second):
    return np.sum(first_instances & second) / np.sum(first_instances | second)


def apply_tool(session, tool, *points, modifier=0):
    """Return the displayed objects afterwards."""
    session.tools.select_tool(tool)
    session.tools.apply_gesture(points, modifier)
    assert session.wait() is None
    return session.viewer.layers["cells objects"].data


def get_label(labels, point):
    return labels[*np.round(point).astype(int)]


@pytest.fixture
def clicked_session(session):
    """Ten clicks, made faster than they are processed."""
    session.viewer.add_image(CELLS, name="cells")
    session.set_job("objects")
    session.tools.select_tool("Add")
    for centre in CENTRES[:10]:
        session.tools.apply_gesture([centre])
    assert session.wait() is None
    return session


def test_ten_clicks_find_the_rest(clicked_session):
    annotations = clicked_session.annotation_layer.data
    assert np.mean([compute_iou(annotations == n + 1, n == INSTANCES) for n in range(1, 11)]) > 0.75
    assert scenes.compute_f1(INSTANCES, clicked_session.viewer.layers["cells objects"].data) > 0.9


def test_every_correction_stays_and_can_be_undone(clicked_session):
    annotations, first_instances = (
        clicked_session.annotation_layer,
        clicked_session.viewer.layers["cells objects"].data.copy(),
    )
    assert get_label(first_instances, CENTRES[12]) and not get_label(
        apply_tool(clicked_session, "Delete", CENTRES[12]), CENTRES[12]
    )

    centre = CENTRES[14]
    instances = apply_tool(clicked_session, "Split", centre - [11, 0], centre + [11, 0])
    assert 0 != get_label(instances, centre - [0, 4]) != get_label(instances, centre + [0, 4]) != 0
    instances = apply_tool(clicked_session, "Merge", centre - [0, 4], centre + [0, 4])
    assert get_label(instances, centre - [0, 4]) == get_label(instances, centre + [0, 4]) != 0

    mask = instances == get_label(instances, CENTRES[16])
    apply_tool(clicked_session, "Accept", CENTRES[16])
    assert np.array_equal(annotations.data == get_label(annotations.data, CENTRES[16]), mask)

    empty = np.unravel_index(
        ndimage.distance_transform_edt(np.pad(INSTANCES == 0, 1)).argmax(), np.add(CELLS.shape, 2)
    )
    instances = apply_tool(
        clicked_session, "Add", *(empty + np.array([[-5, -5], [-5, 3], [3, 3], [3, -5]]))
    )
    assert np.sum(instances == get_label(instances, empty)) == 81 and not get_label(
        instances, CENTRES[12]
    )

    for _ in range(5):
        clicked_session.history.undo_step(annotations)
    clicked_session.wait()
    assert np.array_equal(clicked_session.viewer.layers["cells objects"].data, first_instances)


def test_further_clicks_refine_the_last_object(clicked_session):
    annotations, centre = clicked_session.annotation_layer, CENTRES[20]
    apply_tool(clicked_session, "Add", centre)
    value, before = get_label(annotations.data, centre), annotations.data.copy()
    assert get_label(annotations.data, centre + [0, 5]) == value
    apply_tool(clicked_session, "Add", centre + [0, 5], modifier=-1)
    assert (
        get_label(annotations.data, centre) == value != get_label(annotations.data, centre + [0, 5])
    )
    annotations.undo()
    assert np.array_equal(annotations.data, before)


def test_corrections_show_without_replacing_the_model(clicked_session):
    clicked_session.model_controller.set_live(False)
    model = clicked_session.model
    assert (
        not get_label(apply_tool(clicked_session, "Delete", CENTRES[12]), CENTRES[12])
        and clicked_session.model is model
    )


def test_a_gesture_that_does_nothing_says_why(clicked_session):
    for tool, points, reason in [
        ("Split", [CENTRES[14], CENTRES[14] + 2], "right across"),
        ("Merge", [CENTRES[14]], "into another"),
        ("Add", [CENTRES[0]], "added already"),
    ]:
        clicked_session.tools.select_tool(tool)
        clicked_session.tools.apply_gesture(points)
        assert reason in clicked_session.wait()


def test_choosing_the_brush_ends_the_tool(clicked_session):
    clicked_session.annotation_layer.mode = "erase"
    assert clicked_session.tools.current_tool is None
    clicked_session.annotation_layer.mode = "pan_zoom"
    assert clicked_session.annotation_layer.mouse_pan


def test_the_3d_view_ends_the_tool(clicked_session):
    clicked_session.viewer.dims.ndisplay = 3
    assert clicked_session.tools.current_tool is None and clicked_session.annotation_layer.mouse_pan


def test_the_tool_follows_every_change_of_image(clicked_session):
    clicked_session.tools.select_tool("Delete")
    for change_image in (
        lambda: clicked_session.viewer.add_image(CELLS[::-1], name="flipped"),
        lambda: clicked_session.navigator.step_by(1),
        lambda: setattr(clicked_session.viewer.layers["flipped"], "visible", True),
    ):
        previous_layer = clicked_session.annotation_layer
        change_image()
        clicked_session.wait()
        layer = clicked_session.annotation_layer
        assert clicked_session.tools.current_tool == "Delete" and layer is not previous_layer
        assert layer.mode == "pan_zoom" and not layer.mouse_pan and previous_layer.mouse_pan


def test_an_idle_annotation_layer_does_not_become_a_brush_on_the_next_image(clicked_session):
    clicked_session.viewer.add_image(CELLS[::-1])
    clicked_session.wait()
    clicked_session.tools.deactivate_tool()
    clicked_session.navigator.step_by(1)
    clicked_session.wait()
    assert clicked_session.annotation_layer.mode == "pan_zoom"


def test_delete_rejects_one_candidate_and_marks_no_background(clicked_session):
    clicked_session.model_controller.set_live(False)
    original = clicked_session.viewer.layers["cells objects"].data.copy()
    annotations, mask = (
        clicked_session.annotation_layer.data.copy(),
        original == get_label(original, CENTRES[12]),
    )
    edited = apply_tool(clicked_session, "Delete", CENTRES[12])
    assert np.array_equal(edited > 0, (original > 0) & ~mask)
    assert np.array_equal(clicked_session.annotation_layer.data, annotations)
    assert np.array_equal(clicked_session.image.entry.rejections[0] > 0, mask)
    assert clicked_session.project.outdated == {"objects"}

    assert get_label(apply_tool(clicked_session, "Add", CENTRES[12]), CENTRES[12])
    assert clicked_session.image.entry.rejections == ()
    apply_tool(clicked_session, "Delete", CENTRES[14], modifier=1)
    assert get_label(clicked_session.annotation_layer.data, CENTRES[14]) == 1


def test_undo_interleaves_rejections_and_brush_strokes(clicked_session):
    clicked_session.model_controller.set_live(False)
    layer, entry = clicked_session.annotation_layer, clicked_session.image.entry
    layer.paint((2, 2), 1)
    apply_tool(clicked_session, "Delete", CENTRES[0])
    layer.paint((2, 90), 1)
    states = []
    for move_step in [clicked_session.history.undo_step] * 3 + [
        clicked_session.history.redo_step
    ] * 2:
        move_step(layer)
        states.append((layer.data[2, 2], len(entry.rejections), layer.data[2, 90]))
    assert states == [(1, 1, 0), (1, 0, 0), (0, 0, 0), (1, 0, 0), (1, 1, 0)]
    assert not get_label(layer.data, CENTRES[0])


@pytest.mark.parametrize("is_locked", [False, True])
@pytest.mark.parametrize("index", [0, 14], ids=["annotated", "detected"])
def test_redrawing_an_object_replaces_it(clicked_session, index, is_locked):
    clicked_session.model_controller.set_live(False)
    clicked_session.review.set_locked(is_locked)
    count, angles = len(clicked_session.object_table["index"]), np.linspace(0, 2 * np.pi, 20)
    circle = CENTRES[index] + 6.5 * np.column_stack([np.sin(angles), np.cos(angles)])
    for offset in (1.5, -1.5):
        instances = apply_tool(clicked_session, "Add", *(circle + [0, offset]))
        assert len(clicked_session.object_table["index"]) == count
        assert np.sum(instances == get_label(instances, CENTRES[index])) == pytest.approx(
            140, abs=20
        )


def test_points_are_clicks_on_objects(session):
    session.viewer.add_image(CELLS, name="cells")
    session.set_job("objects")
    session.input_layers.use_layer(session.viewer.add_points(CENTRES[:10]))
    assert session.wait() is None
    assert scenes.compute_f1(INSTANCES, session.viewer.layers["cells objects"].data) > 0.9


@given(st.floats(0, np.pi), st.integers(-3, 3), st.booleans())
def test_a_cut_at_any_angle_shares_out_an_object_and_merging_undoes_it(angle, offset, volume):
    shape = (9, 31, 35) if volume else (31, 35)
    centre = np.array(shape) // 2
    instances = (np.sum((np.indices(shape).T - centre) ** 2, axis=-1).T < 100).astype(int)
    along, across = (
        np.r_[0, x] if volume else np.array(x)
        for x in ([np.sin(angle), np.cos(angle)], [np.cos(angle), -np.sin(angle)])
    )

    def make_stroke(*points):
        return np.round(centre + np.array(points)).astype(int)

    cut = make_stroke(offset * across - 14 * along, offset * across + 14 * along)
    parts = corrections.split_objects(cut, 0 * instances, instances)
    assert len(parts) == 2 and np.array_equal(np.sum(parts, axis=0), instances)
    annotations = 2 * parts[0] + 3 * parts[1]
    assert np.array_equal(
        corrections.merge_objects(make_stroke(-8 * across, 8 * across), annotations, instances)[0],
        instances,
    )
