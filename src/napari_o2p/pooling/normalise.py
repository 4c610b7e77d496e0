"""The last step of every descriptor: block normalisation and the signed power."""

import numpy as np

from napari_o2p.kernels import parallel
from napari_o2p.kernels.compiling import kernel


def combine_blocks(blocks: list[np.ndarray], power: float) -> np.ndarray:
    """Concatenate `blocks` and apply ``sign(v) |v|^power``.

    If there are several, they are first scaled to equal norms, with a total norm of 1.
    """
    out = np.empty((len(blocks[0]), sum(block.shape[1] for block in blocks)), np.float32)
    norm = 0.0 if len(blocks) == 1 else len(blocks) ** -0.5
    offset = 0
    for block in blocks:
        parallel.run_in_chunks(
            _apply_power, len(out), block, norm, float(power), out, offset, grain=8
        )
        offset += block.shape[1]
    return out


@kernel
def _apply_power(
    block: np.ndarray,
    norm: float,
    power: float,
    out: np.ndarray,
    offset: int,
    start: int,
    stop: int,
) -> None:
    """Scale rows to `norm` unless it is 0, and write their signed power to `out` at `offset`."""
    for n in range(start, stop):
        source, target = block[n], out[n, offset:]
        gain = np.float32(1)
        if norm:
            squared_norm = np.float32(1e-30)
            for k in range(len(source)):
                squared_norm += source[k] * source[k]
            gain = np.float32(norm) / np.sqrt(squared_norm)
        if power == 1:
            for k in range(len(source)):
                target[k] = source[k] * gain
        elif power == 0.75:  # two square roots are ten times faster than a power
            for k in range(len(source)):
                root = np.sqrt(abs(source[k]) * gain)
                target[k] = np.copysign(root * np.sqrt(root), source[k])
        else:
            for k in range(len(source)):
                target[k] = np.copysign((abs(source[k]) * gain) ** np.float32(power), source[k])
