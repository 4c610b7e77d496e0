"""Migrations of model and project documents from each released version to the next.

A field that a version adds needs no migration: its record has a default that reproduces the
earlier behaviour.
"""

from typing import Any

Document = dict[str, Any]


def migrate_model_format_1(job: str, old: Document) -> Document:
    """Add the features' versions and settings, which were all 1 and the defaults."""
    model = dict(old)
    inputs = model["inputs"] = dict(old["inputs"])
    inputs["intensity"] = {name: inputs.pop(name) for name in ("scaling", "dtype", "low", "high")}
    if job == "regions":
        return model | {"descriptors": list(map(_migrate_descriptor, old["descriptors"]))}

    classifier = model["classifier"] = dict(model.pop("pixels"))
    bank = {"name": "filters", "version": 1, "settings": {"stride": 1}}
    classifier["extractor"] = {"bank": bank, "projection": classifier.pop("projection")}
    if job == "objects":
        recipe = model.pop("recipe")
        step, sizes = recipe["search"]["step"], recipe["search"]["sizes"]
        search = {"step": step, "photo": sizes is None, "sizes": sizes or []}
        model["maker"] = {"method": "cuts", "search": search, **model.pop("proposer")}
        descriptors = list(map(_migrate_descriptor, recipe["descriptors"]))
        blocks = {"descriptors": descriptors, "zones": recipe["zones"]}
        model["scorer"] = {"method": "regression", "blocks": blocks, "linear": old["scorer"]}
        model["aspect"] = [1.0, 1.0]
    return model


def _migrate_descriptor(old: Document) -> Document:
    return old | {"features": [{"name": name, "version": 1} for name in old["features"]]}


def migrate_model_format_2(job: str, old: Document) -> Document:
    """Return the document unchanged, since format 3 only adds fields."""
    return old


def migrate_project_format_1(old: Document) -> Document:
    """Leave content hashes to be computed at first use, and keep annotated JPEGs unrotated."""
    images = [
        image | {"content_hash": None, "upright": not (image["paint"] or image["regions"])}
        for image in old["images"]
    ]
    return old | {"images": images}


MODEL_MIGRATIONS = {1: migrate_model_format_1, 2: migrate_model_format_2}
PROJECT_MIGRATIONS = {1: migrate_project_format_1}
