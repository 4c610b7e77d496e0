"""Pretrain the generalist network on generated scenes and CC0 nuclei.

The output holds an exponential moving average of the weights, in the format that the package ships.
It is rewritten twenty times during a run, and a later run can resume from it.
"""

import argparse
import copy
import os
import time
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import torch
from fields import SceneBatch
from layouts import GEOMETRY, sample_geometry
from network import UNet, compute_losses, encode_targets, normalize_contrast
from real_images import load_nuclei, sample_nuclei_crop
from rendering import apply_camera, render_scenes, sort_by_renderer
from targets import TARGETS

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BATCH_SIZE, POOL_SIZE = (24, 24_000) if DEVICE == "cuda" else (4, 1_000)
STEPS_PER_RENDER = 16
SCENES_PER_CHUNK, NUCLEI_PER_CHUNK = 20, 2
WEIGHT_DECAY, MOMENTUM = 0.05, 0.95
AVERAGE_RATE = 0.02  # of the moving average, which is updated after each render


class GeometryChunks(torch.utils.data.Dataset):
    """Chunks of scene geometry and of crops of nuclei, each a function of `seed` and its index."""

    def __init__(self, seed, nuclei):
        self.seed, self.nuclei = seed, nuclei

    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        samplers = sample_geometry, partial(sample_nuclei_crop, nuclei=self.nuclei)
        return [
            torch.from_numpy(np.stack([sample((self.seed, index, n)) for n in range(count)]))
            for sample, count in zip(samplers, (SCENES_PER_CHUNK, NUCLEI_PER_CHUNK), strict=True)
        ]


class RingBuffer:
    """The latest `capacity` samples, on the device."""

    def __init__(self, capacity):
        self.capacity, self.count, self.samples = capacity, 0, None

    def extend(self, chunk):
        if self.samples is None:
            self.samples = chunk.new_empty((self.capacity, *chunk.shape[1:]), device=DEVICE)
        indices = torch.arange(self.count, self.count + len(chunk), device=DEVICE) % self.capacity
        self.samples[indices] = chunk.to(DEVICE, non_blocking=True)
        self.count += len(chunk)

    def sample(self, count):
        return self.samples[torch.randint(min(self.count, self.capacity), (count,), device=DEVICE)]


def render_batch(scene_buffer, nuclei_buffer, photos, count):
    """Return `count` normalized images with their target values and weights, shuffled."""
    nuclei = nuclei_buffer.sample(count * NUCLEI_PER_CHUNK // (NUCLEI_PER_CHUNK + SCENES_PER_CHUNK))
    geometry = sort_by_renderer(scene_buffer.sample(count - len(nuclei)))
    camera = SceneBatch(geometry[: len(nuclei)], photos)
    real = nuclei[:, len(TARGETS) :].float() * camera.sample_tint()
    images = torch.cat([render_scenes(geometry, photos), apply_camera(camera, real, 0.2)])
    floors = 0.003 * 25 ** torch.rand(count, 1, 1, 1, device=DEVICE)
    targets = torch.cat([geometry[:, : len(TARGETS)], nuclei[:, : len(TARGETS)]])
    lines = torch.zeros_like(images[:, :1])
    lines[: len(geometry), 0] = geometry[:, GEOMETRY.index("lines")]
    order = torch.randperm(count, device=DEVICE)
    return [a[order] for a in (normalize_contrast(images, floors), *encode_targets(targets, lines))]


def orthogonalize(matrices):
    """Approximate the polar factors of (batch, rows, columns) by Newton-Schulz iterations."""
    matrices = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    matrices = matrices.to(torch.bfloat16 if DEVICE == "cuda" else torch.float32)
    for _ in range(5):
        gram = matrices @ matrices.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        matrices = torch.baddbmm(matrices, polynomial, matrices, beta=3.4445)
    return matrices


class Trainer:
    """Muon (Jordan et al. 2024) for the hidden 3 x 3 kernels, and AdamW for the rest.

    torch's own Muon takes only 2D parameters. `batch` is the static input of `run_step`.
    """

    def __init__(self, model, batch):
        self.model, self.batch = model, batch
        self.learning_rate = torch.tensor(1e-6, device=DEVICE)
        self.kernels, others = [], []
        for parameter in model.parameters():
            is_hidden = parameter.ndim == 4 and parameter.shape[1] > 3 and parameter.shape[2] == 3
            (self.kernels if is_hidden else others).append(parameter)
        # Zero padding does not change a polar factor, so all kernels share one batch.
        shapes = [(len(kernel), kernel[0].numel()) for kernel in self.kernels]
        self.gradients = torch.zeros(len(shapes), *np.max(shapes, axis=0), device=DEVICE)
        self.momentum = torch.zeros_like(self.gradients)
        self.indices = [np.s_[n, :rows, :columns] for n, (rows, columns) in enumerate(shapes)]
        self.adam = torch.optim.AdamW(
            others, self.learning_rate, (0.9, 0.98), fused=True, capturable=DEVICE == "cuda"
        )

    def run_step(self):
        images, values, weights = self.batch
        with torch.autocast(DEVICE, torch.bfloat16, DEVICE == "cuda", cache_enabled=False):
            outputs = self.model(images.contiguous(memory_format=torch.channels_last))
        losses = compute_losses(outputs, values, weights)
        self.model.zero_grad()
        losses.sum().backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 2.0)
        self.adam.step()
        with torch.no_grad():
            for kernel, index in zip(self.kernels, self.indices, strict=True):
                self.gradients[index] = kernel.grad.flatten(1)
            self.momentum.lerp_(self.gradients, 1 - MOMENTUM)
            updates = orthogonalize(self.gradients.lerp(self.momentum, MOMENTUM)).float()
            updates *= self.learning_rate
            decay = 1 - self.learning_rate * WEIGHT_DECAY
            for kernel, index in zip(self.kernels, self.indices, strict=True):
                kernel.mul_(decay)
                kernel.sub_(
                    updates[index].reshape(kernel.shape), alpha=0.2 * kernel[0].numel() ** 0.5
                )
        return losses.detach()

    def capture_step(self):
        """Return `run_step` as one CUDA graph, which saves a thousand kernel launches."""
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(3):
                self.run_step()
        torch.cuda.synchronize()
        self.model.zero_grad()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
            losses = self.run_step()

        def replay_step():
            graph.replay()
            return losses

        return replay_step


def train_network(arguments):
    deadline = time.time() + arguments.seconds
    torch.manual_seed(arguments.seed)
    torch.backends.cudnn.benchmark = True
    torch.set_float32_matmul_precision("high")
    cv2.setNumThreads(1)
    sample_geometry(0)  # compiles before the workers fork
    arrays = dict(np.load(arguments.images))
    loader = torch.utils.data.DataLoader(
        GeometryChunks(arguments.seed, load_nuclei(arrays)),
        batch_size=None,
        num_workers=max(1, os.cpu_count() - 2),
        multiprocessing_context="fork",
        pin_memory=DEVICE == "cuda",
    )
    chunks = iter(loader)
    photos = torch.from_numpy(arrays["photos"]).to(DEVICE).permute(2, 0, 1)[None] / 255
    buffers = RingBuffer(POOL_SIZE), RingBuffer(POOL_SIZE // 10)

    def load_batches(chunk_count):
        for _ in range(chunk_count):
            for buffer, chunk in zip(buffers, next(chunks), strict=True):
                buffer.extend(chunk)
        tensors = render_batch(*buffers, photos, BATCH_SIZE * STEPS_PER_RENDER)
        return list(zip(*(tensor.split(BATCH_SIZE) for tensor in tensors), strict=True))

    model = UNet().to(DEVICE, memory_format=torch.channels_last)
    if arguments.resume:
        model.import_arrays(np.load(arguments.resume))
    average = copy.deepcopy(model)
    trainer = Trainer(model, [tensor.clone() for tensor in load_batches(BATCH_SIZE)[0]])
    run_step = trainer.capture_step() if DEVICE == "cuda" else trainer.run_step
    start, step, report_time, losses = time.time(), 0, 0.0, []
    while (progress := (time.time() - start) / (deadline - start)) < 1:
        rate = np.interp(progress, (0, 1), arguments.learning_rates) * min((step + 16) / 200, 1)
        trainer.learning_rate.fill_(rate)
        for batch in load_batches(1):
            for static, tensor in zip(trainer.batch, batch, strict=True):
                static.copy_(tensor)
            losses.append(run_step().clone())
            step += 1
        with torch.no_grad():
            for mean, parameter in zip(average.parameters(), model.parameters(), strict=True):
                mean.lerp_(parameter, max(AVERAGE_RATE, min(1, 8 * STEPS_PER_RENDER / step)))
        if time.time() > min(report_time, deadline):
            means, losses = torch.stack(losses).mean(0).cpu().numpy(), []
            print(f"{time.time() - start:.0f} s, step {step}: {means.sum():.4f}", means.round(3))
            if not np.isfinite(means).all():
                raise RuntimeError(f"The loss is not finite at step {step}.")
            np.savez_compressed(arguments.output, **average.export_arrays())
            report_time = time.time() + arguments.seconds / 20


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, help="the output of real_images.py")
    parser.add_argument("output", type=Path, help="an .npz file")
    parser.add_argument("--seconds", type=float, required=True)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--resume", type=Path, help="the output of an earlier run")
    parser.add_argument("--learning-rates", type=float, nargs=2, default=(2e-3, 0), metavar="RATE")
    train_network(parser.parse_args())
