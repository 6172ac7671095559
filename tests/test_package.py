import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import lightning_lm
import lightning_lm.callbacks

ROOT = Path(__file__).parents[1]


def test_every_public_name_resolves():
    for package in (lightning_lm, lightning_lm.callbacks):
        assert [getattr(package, name).__name__ for name in package.__all__] == package.__all__
        assert set(package.__all__) <= set(dir(package))


def test_the_wheel_holds_every_source_file():
    for name in ("lightning_lm", "callbacks", "configs"):
        shutil.copytree(ROOT / name, name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, name)
    sources = {file.as_posix() for file in Path("lightning_lm").rglob("*") if file.is_file()}
    sources |= {
        f"lightning_lm/{file}" for name in ("callbacks", "configs") for file in Path(name).rglob("*") if file.is_file()
    }
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], check=True, capture_output=True)
    with zipfile.ZipFile(next(Path("dist").glob("*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == sources
