"""The Settings tab of the Train widget."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from magicgui import widgets

import napari_o2p as o2p
from napari_o2p.io.masks import MASK_SUFFIXES
from napari_o2p.jobs.job import JOBS
from napari_o2p.widgets.image_rows import NO_SELECTION
from napari_o2p.widgets.logic.schemes import BACKGROUND
from napari_o2p.widgets.model_rows import MODEL_FILE_FILTER, ModelRows
from napari_o2p.widgets.named_model_rows import NamedModelRows
from napari_o2p.widgets.panel import create_optional_number_box
from napari_o2p.widgets.pixel_size_rows import PixelSizeRows
from napari_o2p.workflows.project.project import JobSettings

OBJECT_JOBS = ["objects"]
COLOURING_CHOICES = [("One for each object", True), ("One for each class", False)]
BACKGROUND_CHOICES = [
    ("Choose…", NO_SELECTION),
    ("Unknown (1 is background)", BACKGROUND),
    ("Background", 0),
]
SCALING_CHOICES = [
    ("Correct acquisition changes", "auto"),
    ("As in training", "frozen"),
    ("Match specimen brightness", "matched"),
    ("Each image's own range", "per-image"),
]
MASK_FILE_FILTER = f"Masks and annotations ({' '.join(f'*{suffix}' for suffix in MASK_SUFFIXES)})"
TOOLTIPS = {
    "pretrained": "Adds a pretrained network. Better on photos and hard textures; about a second "
    "more for each new 512 x 512 image.",
    "left_out": "Select channels, such as a marker, that must not count. Ctrl-click deselects.",
    "colouring": "With one colour for each class, objects that touch count as one.",
    "unpainted": "Choose Background only if every object is annotated. "
    "Otherwise the value 1 marks background.",
    "object_classes": "Optional: a second layer with a dot of each object's class.",
    "particles": "Select the classes to separate into particles, which are counted and measured.",
    "min_size": "The minimum area or volume, in the image's units.",
    "sorter_button": "Choose a regions model, which then gives each object its class.",
    "advanced": "These are seldom needed.",
    "photo": "Whether a few objects fill much of each frame, as in a photo.",
    "scaling": "How other images are scaled. The first corrects only the gain, offset, white "
    "balance and shading that the background shows. The last two also rescale by the specimen, "
    "which can hide a negative control or a dim class.",
    "mask_button": "Use a mask, Fiji ROIs or QuPath annotations as the annotations.",
    "void": "A label value to ignore, such as 255 in some masks.",
    "zero_is_class": "For full masks in which 0 is a class like any other.",
    "paper": "eSIFT, masked eSIFT and eLBP with support-vector regression. Several times slower.",
}


class SettingsRows(ModelRows, NamedModelRows, PixelSizeRows):
    def add_settings_rows(self) -> None:
        session, make_predicate = self.session, self.make_control_predicate
        self.add_pixel_size_rows()
        self.add_named_model_rows()
        self.pretrained = self._create_checkbox(
            "Pretrained features (DINOv2)", "pretrained", "dinov2"
        )
        self.add_row("", self.pretrained)
        self.left_out = self.bind_control(
            widgets.Select(),
            self._get_excluded_channels,
            self._exclude_channels,
            self._list_channel_choices,
        )
        self.left_out.native.setFixedHeight(62)
        self.add_row("Exclude", self.left_out, when=lambda: len(self._list_channel_choices()) > 1)
        self._add_scaling_row()
        self.colouring = self._create_combo_box(COLOURING_CHOICES, "by_object")
        self.add_row("Colours", self.colouring, when=make_predicate("colouring"))
        self.unpainted = self._create_combo_box(BACKGROUND_CHOICES, "background")
        self.add_row("Label 0 means", self.unpainted, when=make_predicate("colouring"))
        self._add_filter_rows()
        self.sorter_button = self.create_button("Choose…", self._choose_classifier)
        classifier_label = self.create_bound_label(
            lambda: ", ".join(
                session.settings.sorter.class_names if session.settings.sorter else ["–"]
            )
        )
        clear_button = self.create_button(
            "Clear",
            lambda: session.model_controller.update_settings(sorter=None),
            lambda: session.settings.sorter,
        )
        self.add_row(
            "Classify with",
            classifier_label,
            self.sorter_button,
            clear_button,
            when=lambda: self._has_instances() or session.settings.sorter,
        )
        self.mask_button = self.add_row("", self.create_button("Open a mask file…", self.open_mask))

        self.advanced = self.add_row("", widgets.CheckBox(text="Advanced settings"))
        self.advanced.changed.connect(lambda: self.refresh_controls())

        def make_advanced_predicate(control: str | None = None) -> Any:
            return lambda: self.advanced.value and (control is None or make_predicate(control)())

        self.object_classes = self.create_layer_selector(
            "regions", "All alike", lambda: session.job_view.has_tools
        )
        self.add_row(
            "Object classes", self.object_classes, when=make_advanced_predicate("colouring")
        )
        self.photo = self.bind_control(
            widgets.ComboBox(),
            lambda: NO_SELECTION if session.settings.photo is None else session.settings.photo,
            lambda photo: session.update_training_settings(
                photo=None if photo == NO_SELECTION else bool(photo)
            ),
            self._list_photo_choices,
        )
        self.add_row("Photo mode", self.photo, when=make_advanced_predicate("photo"))
        self.void = self.bind_control(
            create_optional_number_box("None", 2**31 - 1),
            lambda: session.settings.void or 0,
            lambda value: session.update_training_settings(JOBS, void=int(value) or None),
        )
        self.add_row("Ignore value", self.void, when=make_advanced_predicate())
        self.zero_is_class = self._create_checkbox("Label 0 is a class", "background", 0, ["areas"])
        self.add_row("", self.zero_is_class, when=make_advanced_predicate("zero_is_class"))
        self.paper = self._create_checkbox("Use the paper's recipe", "preset", "paper", OBJECT_JOBS)
        self.add_row("", self.paper, when=make_advanced_predicate("paper"))
        self.set_tooltips(TOOLTIPS)

    def _add_scaling_row(self) -> None:
        session = self.session

        def set_scaling(scaling: str) -> None:
            is_default = scaling == session.job_view.scalings[0]
            session.update_training_settings(scaling=None if is_default else scaling)

        def list_choices() -> list[tuple[str, Any]]:
            available = {*session.job_view.scalings, session.settings.scaling}
            return [choice for choice in SCALING_CHOICES if choice[1] in available]

        self.scaling = self.bind_control(
            widgets.ComboBox(),
            lambda: session.settings.scaling or session.job_view.scalings[0],
            set_scaling,
            list_choices,
        )
        self.add_row("Intensity", self.scaling)

    def _add_filter_rows(self) -> None:
        session = self.session

        def bind_filter(control: Any, name: str) -> Any:
            def get_value() -> Any:
                return getattr(session.settings.filters, name)

            return self.bind_control(
                control, get_value, lambda value: self._update_filters(**{name: value})
            )

        def list_class_choices() -> list[tuple[str, int]]:
            names = (
                session.model.names
                if session.model and self.make_control_predicate("particles")()
                else {}
            )
            return [(name, value) for value, name in names.items()]

        self.particles = self.bind_control(
            widgets.Select(),
            lambda: [
                value
                for _, value in list_class_choices()
                if value in session.settings.filters.classes
            ],
            lambda values: self._update_filters(classes=tuple(values)),
            list_class_choices,
        )
        self.particles.native.setFixedHeight(62)
        self.add_row("Particles of", self.particles, when=list_class_choices)
        self.split = bind_filter(widgets.CheckBox(text="Split touching"), "split")
        self.fill_holes = bind_filter(widgets.CheckBox(text="Fill holes"), "fill_holes")
        self.add_row("", self.split, self.fill_holes, when=lambda: session.settings.filters.classes)
        self.min_size = self.bind_control(
            widgets.FloatSpinBox(min=0, max=1e12, step=1),
            lambda: session.settings.filters.min_size or 0,
            lambda size: self._update_filters(min_size=size or None, unit=self._get_size_unit()),
        )
        self.min_size.native.setSpecialValueText("Auto")
        self.min_size.native.setKeyboardTracking(False)
        self.add_updater(lambda: self.min_size.native.setSuffix(self._format_size_suffix()))
        self.exclude_edges = bind_filter(widgets.CheckBox(text="Exclude at edges"), "exclude_edges")
        self.add_row("Minimum size", self.min_size, self.exclude_edges, when=self._has_instances)

    def _has_instances(self) -> bool:
        """Return whether results have separate objects."""
        return self.session.job_view.has_instances or bool(self.session.settings.filters.classes)

    def _update_filters(self, **changes: Any) -> None:
        self.session.model_controller.update_settings(
            filters=replace(self.session.settings.filters, **changes)
        )

    def _get_size_unit(self) -> str:
        filters, image = self.session.settings.filters, self.session.images.current_image
        return filters.unit if filters.min_size or not image else image.source.length_unit or "px"

    def _format_size_suffix(self) -> str:
        image = self.session.images.current_image
        return f" {self._get_size_unit()}{'³' if image and image.source.spatial_ndim == 3 else '²'}"

    def _create_checkbox(self, title: str, name: str, value: Any, jobs: Any = ()) -> Any:
        """Create a box that sets the setting `name` to `value` or None, for `jobs` or this job."""
        session = self.session
        return self.bind_control(
            widgets.CheckBox(text=title),
            lambda: getattr(self._get_settings(jobs), name) == value,
            lambda is_checked: session.update_training_settings(
                jobs, **{name: value if is_checked else None}
            ),
        )

    def _get_settings(self, jobs: Any) -> JobSettings:
        project = self.session.project
        return project.settings[project.job if not jobs or project.job in jobs else jobs[0]]

    def _create_combo_box(self, choices: list[tuple[str, Any]], name: str) -> Any:
        session, values = self.session, [value for _, value in choices]
        return self.bind_control(
            widgets.ComboBox(choices=choices),
            lambda: (
                value
                if (value := getattr(self._get_settings(OBJECT_JOBS), name)) in values
                else NO_SELECTION
            ),
            lambda value: session.update_training_settings(
                OBJECT_JOBS, **{name: None if value == NO_SELECTION else value}
            ),
        )

    def _list_photo_choices(self) -> list[tuple[str, Any]]:
        model = self.session.model
        fitted_mode = (
            model.settings.get("photo") if model and self.session.settings.photo is None else None
        )
        suffix = "" if fitted_mode is None else f" (now {'on' if fitted_mode else 'off'})"
        return [(f"Chosen in training{suffix}", NO_SELECTION), ("On", True), ("Off", False)]

    def _list_channel_choices(self) -> list[tuple[str, int]]:
        names = self.layer_source.channel_names if self.session.images.current_image else []
        return [(name, index) for index, name in enumerate(names)]

    def _get_excluded_channels(self) -> list[int]:
        used_channels = self.session.settings.channels
        return (
            []
            if used_channels is None
            else [n for _, n in self._list_channel_choices() if n not in used_channels]
        )

    def _exclude_channels(self, excluded_channels: list[int]) -> None:
        used_channels = tuple(
            n for _, n in self._list_channel_choices() if n not in excluded_channels
        )
        self.session.update_training_settings(
            JOBS, channels=used_channels if excluded_channels else None
        )

    def _choose_classifier(self) -> None:
        """Offer the project's own regions model before asking for a file."""
        project = self.session.project
        model = project.models.get("regions")
        if model and self.ask_confirmation("Use the model of this project's Regions job?"):
            classifier = project.settings["regions"].apply_to_model(model)
            self.session.model_controller.set_object_classifier(classifier)
        else:
            self.choose_sorter()

    def choose_sorter(self, path: str | Path | None = None) -> None:
        """Have a regions model from a file give each object its class."""
        if target := path or self.ask_path("A model that classifies regions", MODEL_FILE_FILTER):
            self.session.model_controller.set_object_classifier(o2p.load_model(target))

    def open_mask(self, path: str | Path | None = None) -> None:
        """Use a file as the current image's annotations. napari would read a palette PNG as RGB."""
        image = self.session.image
        if target := path or self.ask_path("Open a mask", MASK_FILE_FILTER):
            self.session.input_layers.open_mask(image, Path(target))
