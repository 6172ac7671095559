import gc
import os

# Before torch is imported. Tests run side by side and fork ranks, and a forked thread pool hangs.
os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", TOKENIZERS_PARALLELISM="false", WANDB_MODE="offline")
os.environ.update(WANDB_ERROR_REPORTING="false", HF_HUB_OFFLINE="1")

import pytest
import torch

from tests.tiny_models import TinyModels

# Autograd counts devices at its first use. After flex_attention it finds a fake one, and forked ranks then fail.
torch.ones(1, requires_grad=True).backward()


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Imports make many objects and hardly any garbage, so the garbage collector passes over them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    os.environ["LIGHTNING_LM_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _own_folder_and_seed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):
        os.environ.pop(name, None)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory, _own_cache):
    return TinyModels(tmp_path_factory.mktemp("models"))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    from tests.fake_hub import served

    yield from served(tmp_path, monkeypatch)


@pytest.fixture(autouse=True)
def _plots_without_files(request, monkeypatch):
    """Most tests make a page and never look at its plots. Those are drawn, but rendering them is a quarter of a fit."""
    if not request.node.get_closest_marker("real_plots"):
        monkeypatch.setattr("lightning_lm.report.plot_files.render_pdf", lambda plot: b"/Creator (lightning_lm)")
        if request.path.parent.name != "report":
            monkeypatch.setattr("lightning_lm.report.plot_files.svg_of", lambda figure: "<svg/>")
