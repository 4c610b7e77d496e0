"""Small networks that are pretrained by the scripts ``benchmarks/fit_*.py``."""

import json
from functools import cache
from importlib import resources

import numpy as np

from napari_o2p.learning.network import Network


@cache
def load_pretrained_network(file: str, name: str) -> Network:
    text = (resources.files("napari_o2p.proposals") / "networks" / f"{file}.json").read_text()
    return Network(*(np.array(layer, np.float32) for layer in json.loads(text)[name]))
