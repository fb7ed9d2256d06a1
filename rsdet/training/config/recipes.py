"""The papers' schedules, as settings."""

from typing import Any

from rsdet.classes import class_key
from rsdet.errors import SettingsError

DATASETS = ("dota", "dota1.5", "fair1m", "hrsc2016", "dior-r")
MULTI_SCALE = "-ms"
DEFAULT_ARCHITECTURE = "strip-rcnn-s"
RECIPES = tuple(dataset + ending for dataset in DATASETS for ending in ("", MULTI_SCALE))


def recipe_named(name: str) -> str:
    known = {class_key(recipe): recipe for recipe in RECIPES}
    key = class_key(name).replace("dotav", "dota").replace(class_key("dota1.0"), "dota")
    if key not in known:
        raise SettingsError(f"--recipe cannot be {name!r}; choose from {', '.join(RECIPES)}.")
    return known[key]


def recipe_settings(recipe: str, family: str) -> dict[str, Any]:
    dataset = recipe.removesuffix(MULTI_SCALE)
    settings: dict[str, Any] = {"sampling": "tiles", "crop": 1024, "val": 0, "background_share": 0, "recolour": False}
    settings |= {
        "gradient_limit": 35,
        "average_decay": 0,
        "mining_rounds": 0,
        "epochs": 12,
        "rate_drops": (8 / 12, 11 / 12),
    }
    if dataset in ("hrsc2016", "dior-r"):
        settings |= {"crop": 800, "fit": True}
    if recipe != dataset:
        settings |= {"scales": (0.5, 1, 1.5), "overlap": 500}

    if family != "strip-rcnn":
        settings |= {"optimiser": "sgd", "learning_rate": 5e-3, "weight_decay": 1e-4, "batch": 2, "turn_share": 0}
        if family == "ha-rdet" and dataset != "hrsc2016":
            settings |= {"epochs": 24, "rate_drops": (8 / 24, 11 / 24)}
    else:
        settings |= {"optimiser": "adamw", "learning_rate": 1e-4, "batch": 8, "pass_size": 1, "turn_share": 0.5}
        if not dataset.startswith("dota"):
            settings |= {"drop_path": 0.1}
        if dataset == "hrsc2016":
            settings |= {"learning_rate": 4e-4, "batch": 16, "pass_size": 2}
    return settings | ({"epochs": 36} if dataset == "hrsc2016" else {})
