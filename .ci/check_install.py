"""Check that napari finds an installed napari-o2p, and can open each sample."""

from napari.components import ViewerModel
from npe2 import PluginManager

plugins = PluginManager.instance()
plugins.discover()
contributions = plugins.get_manifest("napari-o2p").contributions
assert len(contributions.widgets) == 5
for sample in contributions.sample_data:
    layers = ViewerModel().open_sample("napari-o2p", sample.key)
    assert len(layers) >= 2
    print(f"{sample.display_name}: {[layer.name for layer in layers]}")
