import pandas as pd
import scenes
import tifffile
from qtpy.QtTest import QTest

from napari_o2p.widgets.logic.batch_runs import BatchChoices


def test_dialog_groups_lists_failures_and_remembers_directories(
    window, new_session, object_model, tmp_path
):
    (tmp_path / "in/day1").mkdir(parents=True)
    for seed, name in enumerate(["a_2uM", "b_10uM"]):
        tifffile.imwrite(tmp_path / f"in/day1/{name}.tif", scenes.make_cells(seed)[0])
    (tmp_path / "in/c_2uM.tif").write_text("corrupt")
    widget = window.open_widget("Segment")
    widget.session.project.named_models = {"cells": object_model, "nuclei": object_model}
    widget.refresh_controls()
    window.press_button(widget.folder_button)
    dialog = widget.batch_dialog
    window.wait_until_visible(dialog)
    window.click_control(dialog.run_button)
    assert "Choose the folder for the images" in dialog.log.toPlainText()
    window.click_control(dialog.browse_buttons["input_directory"], answers=[tmp_path / "in"])
    window.click_control(dialog.browse_buttons["output_directory"], answers=[tmp_path / "out"])
    dialog.group_by.setCurrentIndex(dialog.group_by.findData("pattern"))
    QTest.keyClicks(dialog.fields["group_pattern"], r"\d+uM")
    QTest.keyClicks(dialog.fields["spacing"], "0.5 um")
    dialog.parent_boxes["nuclei"].setCurrentText("cells")
    window.process_events()
    assert window.click_control(dialog.run_button) is None

    assert "c_2uM.tif cannot be read" in dialog.log.toPlainText()
    assert dialog.report_button.isEnabled() and dialog.run_button.isEnabled()
    objects = pd.read_csv(tmp_path / "out/objects.csv").query("model == 'nuclei'")
    assert set(objects["group"]) == {"2uM", "10uM"}
    assert objects["parent"].all() and "area (µm²)" in objects
    directories = str(tmp_path / "in"), str(tmp_path / "out")
    assert new_session().batch.choices == BatchChoices(*directories, "", "pattern", r"\d+uM")
    dialog.close()
