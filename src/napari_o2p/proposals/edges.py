"""An edge table with adjacency lists, which kernels fill while they scan an image."""

import numpy as np

from napari_o2p.kernels.compiling import kernel


@kernel
def find_or_add_edge(
    node: int, neighbour: int, edges: np.ndarray, list_heads: np.ndarray, edge_count: int
) -> int:
    """Return the row of `edges` from `node` to `neighbour`; a new edge gets row `edge_count`.

    Each node has a linked list of its edges: `list_heads` has the first row plus 1, and the third
    column of `edges` the next row.
    """
    row = list_heads[node] - 1
    while row >= 0 and edges[row, 1] != neighbour:
        row = edges[row, 2]
    if row >= 0:
        return row
    if edge_count + 1 < len(edges):  # on overflow, the last row is a dummy
        edges[edge_count, 0], edges[edge_count, 1] = node, neighbour
        edges[edge_count, 2] = list_heads[node] - 1
        list_heads[node] = edge_count + 1
    return edge_count
