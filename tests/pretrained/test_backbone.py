"""Locating, verifying and running real weights."""

import http.server
import os
import shutil
import subprocess
import sys
import threading
import time
from contextlib import nullcontext, suppress
from dataclasses import replace

import numpy as np
import pytest
import scenes

import napari_o2p as o2p
from napari_o2p.features import backbone, pretrained
from napari_o2p.features.backbone import KNOWN_BACKBONES, WEIGHTS_FILE, load_backbone
from napari_o2p.workflows.project.image import ProjectImage

DINOV2 = KNOWN_BACKBONES["dinov2"]


@pytest.fixture
def reset_weights(monkeypatch, tmp_path):
    """A function that clears the loaded networks and the recorded weight directories."""
    pytest.importorskip("timm", reason="real networks need the deep extra")
    from huggingface_hub import constants

    def clear_caches():
        shutil.rmtree(tmp_path / "assets", ignore_errors=True)
        backbone._networks.clear()
        monkeypatch.setattr(pretrained, "_token_cache", pretrained._TokenCache())

    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.setattr(backbone, "_networks", {})
    return clear_caches


@pytest.fixture
def weights_directory(reset_weights, tmp_path):
    """A small convolutional network with random weights, as timm saves it."""
    import timm
    import torch

    torch.manual_seed(0)
    timm.models.save_for_hf(
        timm.create_model("test_resnet"), tmp_path / "mine", safe_serialization=True
    )
    return tmp_path / "mine"


def train_with_backbone(source):
    image, instances, classes = scenes.make_cells()
    return o2p.train_regions(
        image, scenes.make_point_annotations(instances, classes), instances, pretrained=source
    )


def test_missing_extra_raises_a_clear_error(monkeypatch):
    monkeypatch.setattr(backbone, "find_spec", lambda _: None)
    with pytest.raises(ImportError, match=r"pip install .*\[deep\]"):
        train_with_backbone("dinov2")


def test_features_match_timm(dinov2):
    import timm
    import torch

    rgb = np.random.default_rng(0).random((3, 56, 84), np.float32)
    model = timm.create_model(DINOV2.architecture, pretrained=True, dynamic_img_size=True).eval()
    mean, std = (np.float32(model.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
    with torch.no_grad():
        last = model.forward_features(torch.tensor((rgb - mean) / std)[None])[0, 5:].numpy()
    last /= np.linalg.norm(last, axis=1, keepdims=True)
    actual = dinov2.prepare()(rgb, (4, 6))
    np.testing.assert_allclose(actual[..., -384:].reshape(24, -1), last, atol=1e-3)
    assert DINOV2.download_bytes == 0


def test_a_directory_of_known_weights_resolves_to_that_backbone(dinov2, reset_weights, tmp_path):
    from napari_o2p.features import hub

    shutil.copy(hub.download_file(dinov2.name, dinov2.revision, WEIGHTS_FILE), tmp_path)
    assert (tmp_path / WEIGHTS_FILE).stat().st_size == DINOV2.file_size
    assert load_backbone(tmp_path) == dinov2


def test_user_weights_are_used_only_after_load_backbone(weights_directory, reset_weights):
    loaded = load_backbone(str(weights_directory))
    assert (loaded.name, loaded.revision) == ("mine", "")
    image = scenes.make_textures()[0]
    before = o2p.describe(image, features=loaded)
    reset_weights()
    with pytest.raises(FileNotFoundError, match="only loaded when you ask"):
        o2p.describe(image, features=loaded)
    load_backbone(weights_directory)
    backbone._networks.clear()  # as in a new process
    np.testing.assert_array_equal(o2p.describe(image, features=loaded), before)


def test_a_model_file_cannot_trigger_a_download(reset_weights, monkeypatch):
    from napari_o2p.features import hub

    monkeypatch.setattr(hub, "download_file", pytest.fail)
    for name in ("someone/else", DINOV2.backbone.name):
        with pytest.raises(FileNotFoundError, match=f"load_backbone.'{name}@"):
            replace(DINOV2.backbone, name=name, checksum="0" * 64).prepare()


def test_modified_weights_are_rejected(weights_directory):
    loaded = load_backbone(weights_directory)
    backbone._networks.clear()
    with (weights_directory / WEIGHTS_FILE).open("ab") as file:
        file.write(b"!")
    with pytest.raises(ValueError, match=f"checksum .* expected {loaded.checksum}"):
        loaded.prepare()


def test_invalid_sources_raise_clear_errors(weights_directory, tmp_path):
    for source, error, message in (
        ("dino2", ValueError, "expected 'dinov2'"),
        (True, TypeError, "expected 'dinov2'"),
        (tmp_path / "absent", FileNotFoundError, "no directory"),
        (tmp_path, FileNotFoundError, f"no {WEIGHTS_FILE}"),
    ):
        with pytest.raises(error, match=message):
            load_backbone(source)
    with pytest.raises(ValueError, match="device is 'gpu'"):
        load_backbone(weights_directory, device="gpu")
    (weights_directory / "config.json").unlink()
    with pytest.raises(ValueError, match="config.json"):
        load_backbone(weights_directory)


def test_timm_name_resolves_to_its_hf_hub_id(reset_weights, monkeypatch, tmp_path):
    """This model has 32-pixel patches, and shares a repository with one that uses GELU."""
    import timm
    import torch

    from napari_o2p.features import hub

    name = "vit_base_patch32_clip_quickgelu_224.openai"
    repository = timm.get_pretrained_cfg(name).hf_hub_id
    assert repository != f"timm/{name}"
    create_model, created_models, requested_repositories = timm.create_model, [], set()

    def create_small_model(architecture, **options):
        created_models.append(create_model(architecture, depth=1, embed_dim=48, **options))
        return created_models[-1]

    def get_local_file(repository, revision, filename):
        requested_repositories.add(repository)
        return tmp_path / "abc123" / filename

    torch.manual_seed(0)
    gelu_model = create_small_model(repository.removeprefix("timm/"))
    timm.models.save_for_hf(gelu_model, tmp_path / "abc123", safe_serialization=True)
    monkeypatch.setattr(hub, "download_file", get_local_file)
    monkeypatch.setattr(timm, "create_model", create_small_model)
    loaded = load_backbone(name)
    assert requested_repositories == {repository}
    assert (loaded.name, loaded.revision) == (name, "abc123")

    backbone._networks.clear()  # as in a new process
    assert isinstance(loaded.prepare().model.blocks[0].mlp.act, timm.layers.QuickGELU)
    assert load_backbone(f"{name}@abc123") == loaded


def test_timm_name_without_a_repository_raises_a_clear_error(reset_weights):
    import timm

    names = timm.list_pretrained()
    name = next(name for name in names if not timm.get_pretrained_cfg(name).hf_hub_id)
    with pytest.raises(ValueError, match="not on Hugging Face"):
        load_backbone(name)


@pytest.mark.parametrize(
    ("name", "repository", "is_refused"),
    [
        ("dinov2", None, False),
        ("resnet18.a1_in1k", "timm/resnet18.a1_in1k", False),
        ("resnet18.a1_in1k", "owner/name", True),
        ("resnet18.a1_in1k@abc123", "timm/resnet18.a1_in1k", True),
        ("owner/name", None, True),
    ],
)
def test_project_file_does_not_download_from_a_third_party(
    name, repository, is_refused, reset_weights, monkeypatch, tmp_path
):
    import timm

    from napari_o2p.features import hub

    config = replace(timm.get_pretrained_cfg("resnet18.a1_in1k"), hf_hub_id=repository)
    monkeypatch.setattr(timm, "get_pretrained_cfg", lambda _: config)
    image, _, annotations = scenes.make_textures()
    project = o2p.Project(
        "areas", [ProjectImage("a", pixels=(image,), paint={"areas": annotations})]
    )
    project.settings["areas"].pretrained = name
    project.save(tmp_path / "a.o2proj")
    loaded = o2p.Project.load(tmp_path / "a.o2proj")

    monkeypatch.setattr(hub, "is_cached", lambda *_: False)
    project.make_training_call()  # the caller has set the name
    with pytest.raises(ValueError, match="If you trust it") if is_refused else nullcontext():
        loaded.make_training_call()
    monkeypatch.setattr(hub, "is_cached", lambda name, revision, file: file == WEIGHTS_FILE)
    loaded.make_training_call()


def test_offline_download_raises_a_clear_error(reset_weights, tmp_path):
    script = "from napari_o2p.features.backbone import *; load_backbone('dinov2')"
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path)}
    process = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | offline, capture_output=True, text=True
    )
    assert "Check the network" in process.stderr.splitlines()[-1]


def test_a_download_shows_progress_and_can_be_cancelled(
    reset_weights, monkeypatch, tmp_path, capsys
):
    import huggingface_hub

    size, finished = DINOV2.file_size, threading.Event()

    class StallingHandler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(200)
            self.send_header("X-Repo-Commit", DINOV2.backbone.revision)
            self.send_header("ETag", DINOV2.backbone.checksum)
            self.send_header("Content-Length", str(size))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(bytes(size // 4))
            finished.wait(20)
            with suppress(ConnectionError):  # the client disconnects at its next chunk
                self.wfile.write(bytes(size - size // 4))

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), StallingHandler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    local_options = {
        "endpoint": f"http://127.0.0.1:{server.server_port}",
        "cache_dir": tmp_path,
        "token": False,
    }
    # This constant comes from the environment. Above about 24 days, it overflows epoll's timeout.
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT", 10)
    download = huggingface_hub.hf_hub_download
    monkeypatch.setattr(
        huggingface_hub, "hf_hub_download", lambda *a, **k: download(*a, **k, **local_options)
    )

    def cancel_download(done, total):
        if done > total / 10:
            raise KeyboardInterrupt

    start = time.monotonic()
    with pytest.raises(KeyboardInterrupt):
        load_backbone("dinov2", progress=cancel_download)
    assert time.monotonic() - start < 15  # it did not wait for the server
    finished.set()
    server.shutdown()
    assert "88.2M" in capsys.readouterr().err
    assert not list(tmp_path.rglob(WEIGHTS_FILE))
