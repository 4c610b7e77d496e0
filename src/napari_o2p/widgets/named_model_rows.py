"""The rows that store and select the project's named models."""

from typing import Any

from magicgui import widgets
from qtpy.QtWidgets import QInputDialog

from napari_o2p.widgets.panel import Panel

NO_NAME = ""
TOOLTIPS = {
    "named_model": "The project's named models. A run on a folder applies them all. Selecting one "
    "shows its result, and turns Live off.",
    "name_model_button": "Keep the current model in the project under a name.",
    "remove_model_button": "Remove this named model from the project.",
}


class NamedModelRows(Panel):
    def add_named_model_rows(self) -> None:
        session, library = self.session, self.session.model_library

        def get_name() -> str:
            return library.selected_name or NO_NAME

        def list_model_choices() -> list[tuple[str, Any]]:
            choices = [(name, name) for name in session.project.named_models]
            return choices if get_name() else [("(unnamed)", NO_NAME), *choices]

        self.named_model = self.bind_control(
            widgets.ComboBox(), get_name, library.select_named_model, list_model_choices
        )
        self.name_model_button = self.create_button("Name…", self.name_model, lambda: session.model)
        self.remove_model_button = self.create_button(
            "Remove", lambda: library.remove_named_model(get_name()), get_name
        )
        self.add_row("Model", self.named_model, self.name_model_button, self.remove_model_button)
        self.set_tooltips(TOOLTIPS)

    def name_model(self, name: str | None = None) -> None:
        """Keep the current model in the project under `name`, which is asked for if omitted."""
        is_accepted = True
        if name is None:
            name, is_accepted = QInputDialog.getText(self, "O2P", "The name of this model:")
        if is_accepted:
            self.session.model_library.store_named_model(name)
