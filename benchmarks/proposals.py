"""Proposals without a model on PASCAL VOC photos, and the parametric solver against PyMaxflow."""

from functools import partial

import cases
import maxflow
import numpy as np

import napari_o2p as o2p
from napari_o2p.jobs.objects.propose import compute_untrained_superpixels, make_untrained_search
from napari_o2p.proposals.cpmc.solver import BIASES, build_subgraph
from napari_o2p.proposals.min_cut import solve_parametric_cut
from napari_o2p.proposals.pretrained_weights import load_pretrained_network


def solve_cuts_separately(tails, heads, weights, gains, slopes):
    sizes = []
    for bias in BIASES:
        graph = maxflow.GraphFloat(len(gains), len(tails))
        nodes, excess = graph.add_nodes(len(gains)), gains + bias * slopes
        graph.add_edges(tails, heads, weights, weights)
        graph.add_grid_tedges(nodes, np.maximum(-excess, 0), np.maximum(excess, 0))
        graph.maxflow()
        sizes.append(graph.get_grid_segments(nodes).sum())
    return sizes


def benchmark_solver(images):
    o2p.propose(images[0], channel_axis=-1)  # compiles
    total_seconds = reference_seconds = agreement_count = count = 0
    for image in images:
        superpixels = compute_untrained_superpixels(
            *make_untrained_search(o2p.Image(image, -1), None)
        )
        problems = superpixels.build_problems(
            superpixels.build_hierarchy(load_pretrained_network("cuts", "borders"))
        )
        scratch = np.zeros(len(problems.prior) + len(problems.heads), np.uint32)
        for n in range(0, len(problems.windows), 3):
            _, _, starts, heads, reverse, weights, gains, slopes = build_subgraph(
                problems, n, scratch
            )
            tails = np.repeat(np.arange(len(gains)), np.diff(starts[: len(gains) + 1]))
            forward_arcs = np.flatnonzero(tails < heads[: len(tails)])
            sizes, seconds = cases.time_call(
                solve_cuts_separately,
                tails[forward_arcs],
                heads[forward_arcs],
                weights[forward_arcs],
                gains,
                slopes,
            )
            levels = np.empty(len(gains), np.int64)
            total_seconds += cases.time_call(
                solve_parametric_cut, starts, heads, reverse, weights, gains, slopes, BIASES, levels
            )[1]
            reference_seconds, count = reference_seconds + seconds, count + 1
            agreement_count += sizes == [np.sum(levels <= k) for k in range(len(BIASES))]
    return (
        f"solver: {reference_seconds / total_seconds:.1f}x PyMaxflow on one core; "
        f"{agreement_count} of {count} problems give the same cuts"
    )


if __name__ == "__main__":
    test = cases.load_split(
        cases.create_parser(__doc__).parse_args().data, "proposals/voc2007_subset", "test"
    )
    for max_regions in (150, 650):
        propose = partial(o2p.propose, max_regions=max_regions, channel_axis=-1)
        proposals, seconds = cases.time_each_call(propose, test.images)
        triples = zip(proposals, test.instances, test.classes, strict=True)
        best_ious = np.concatenate([cases.compute_ious(*parts).max(axis=0) for parts in triples])
        print(f"{max_regions} regions: ABO {best_ious.mean():.3f}, {seconds:.2f} s an image")
    benchmark_solver(test.images[:1])  # compiles
    print(benchmark_solver(test.images[:6]))
