"""A damaged cache never changes a number: it is found, rebuilt and announced, in every workflow."""

import shutil
from pathlib import Path

import pytest
import torch

from lightning_lm.data.cache import cached_folder, checksums_file
from tests import running
from tests.contracts.discovery import TRAINED, instance, tiny_config


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[len(content) * 3 // 4] ^= 1
    file.write_bytes(content)


DAMAGES = {
    "cut": lambda file: file.write_bytes(file.read_bytes()[: file.stat().st_size // 2]),
    "emptied": lambda file: file.write_bytes(b""),
    "deleted": Path.unlink,
    "changed": flip_a_bit,
}


@pytest.fixture(autouse=True)
def cache(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("LIGHTNING_LM_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def files_of(cache):
    return sorted(file for file in cache.rglob("*") if file.is_file() and file.suffix != ".lock")


def rows_and_loss(config):
    torch.manual_seed(0)
    module, data = instance(config["model"]), instance(config["data"])
    loss = running.trainer().validate(module, data, verbose=False)[0]["val/loss"]
    return [as_plain(batch) for batch in data.train_dataloader()], loss


def as_plain(batch):
    return {name: value.tolist() if torch.is_tensor(value) else value for name, value in batch.items()}


@pytest.mark.parametrize("workflow", TRAINED)
def test_each_damaged_file_gives_the_same_rows_and_loss(workflow, tiny, cache, capsys):
    config = tiny_config(workflow, tiny)
    expected = rows_and_loss(config)
    assert "Rebuilding" not in capsys.readouterr().err
    kinds = list(DAMAGES.values())
    for turn, file in enumerate(files_of(cache)):
        kinds[turn % len(kinds)](file)
        kind = cache / file.relative_to(cache).parts[0]
        assert rows_and_loss(config) == expected, file
        said = capsys.readouterr().err
        if "Rebuilding" not in said:  # It is read only to make other entries, which were there.
            for other in set(cache.iterdir()) - {kind}:
                shutil.rmtree(other)
            assert rows_and_loss(config) == expected, file
            said = capsys.readouterr().err
        assert said.count("Rebuilding") == said.count(f"Rebuilding the cache entry {kind}") == 1, file


def build(folder):
    with Path("builds.txt").open("a") as log:
        log.write("built\n")
    (folder / "inner").mkdir()
    (folder / "inner" / "data.bin").write_bytes(b"0123456789")


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("of_checksums", [False, True], ids=["data", "checksums"])
def test_every_kind_of_damage_is_found(damage, of_checksums, capsys):
    entry = cached_folder("kind", "key", build)
    DAMAGES[damage](checksums_file(entry) if of_checksums else entry / "inner" / "data.bin")
    for _ in range(2):
        assert (cached_folder("kind", "key", build) / "inner" / "data.bin").read_bytes() == b"0123456789"
    assert Path("builds.txt").read_text() == "built\n" * 2
    assert len(capsys.readouterr().err.splitlines()) == 1
    assert [path.name for path in entry.rglob("*")] == ["inner", "data.bin"]


def test_one_of_several_ranks_rebuilds(capfd):
    flip_a_bit(cached_folder("kind", "key", build) / "inner" / "data.bin")

    def read():
        assert (cached_folder("kind", "key", build) / "inner" / "data.bin").read_bytes() == b"0123456789"

    running.on_ranks(read, 3)
    assert Path("builds.txt").read_text() == "built\n" * 2
    assert capfd.readouterr().err.count("Rebuilding") == 1
