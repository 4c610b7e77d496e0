"""The Results tab of the Train widget."""

from functools import partial

from napari_o2p.widgets.logic.result_table import ResultTableController
from napari_o2p.widgets.model_rows import ModelRows
from napari_o2p.widgets.table_rows import TableRows

TOOLTIPS = {
    "all_planes_button": "Apply the model to all of this image, so that the table covers it."
}


class ResultRows(ModelRows, TableRows):
    def add_result_rows(self) -> None:
        session = self.session
        self.all_planes_button = self.create_button(
            "All planes", partial(session.model_controller.start_segmentation, True)
        )
        self.add_updater(
            lambda: self.all_planes_button.native.setVisible(session.shows_partial_result)
        )
        controller = ResultTableController(
            session, session.model_controller, session.results, session.highlighter
        )
        self.add_table_rows(controller, self.all_planes_button)
        self.connect_canvas_click(session.highlighter.highlight_at_position, within=self.table)
        self.add_export_rows()
        self.set_tooltips(TOOLTIPS)
