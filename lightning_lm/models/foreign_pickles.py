"""The tensors in another project's pickles and `torch.save` files, with none of its classes imported or run."""

import io
import lzma
import pickle
import zipfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from lightning_lm.errors import UserError

_ADMITTED = {
    ("collections", "OrderedDict"),
    ("torch._utils", "_rebuild_tensor_v2"),
    ("torch._utils", "_rebuild_parameter"),
}


class _Inert:
    """Stands in for any other class or function, and swallows what the pickle gives it."""

    dtype = torch.uint8  # torch asks this of a storage's class, which is skipped for rare types such as float8.

    def __init__(self, *arguments: Any, **options: Any) -> None:
        del arguments, options

    __setstate__ = __setitem__ = append = extend = add = __init__

    def __call__(self, *arguments: Any, **options: Any) -> "_Inert":
        return self

    def __repr__(self) -> str:
        """Return a text with no address in it, so that two readings of the same settings look the same."""
        return "<skipped>"


def _inert_class(*arguments: Any) -> type:
    """Return a new class each time, since a pickle can set a class's attributes."""
    return type("Inert", (_Inert,), {})


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name == "getattr":  # This is how a pickle names a nested class.
            return _inert_class
        if name == "_rebuild_parameter":  # Its tensor may itself have been skipped.
            return lambda tensor, *_: tensor
        if (module, name) in _ADMITTED:
            return super().find_class(module, name)
        return _inert_class()


def load_tensors_only(file: Path) -> dict[str, Any]:
    """Like `torch.load(weights_only=True)`, but a config object beside the weights is skipped, and is no error."""
    try:
        with zipfile.ZipFile(file) as archive:
            # torch would hand a TorchScript archive to a loader that runs its code.
            if any(name.lower().endswith("constants.pkl") for name in archive.namelist()):
                raise ValueError("it is a TorchScript program")
        restricted = SimpleNamespace(__name__=__name__, Unpickler=_Unpickler)
        content = torch.load(file, map_location="cpu", pickle_module=restricted, weights_only=False, mmap=True)
    except (ValueError, RuntimeError, TypeError, AttributeError, pickle.UnpicklingError, zipfile.BadZipFile) as error:
        raise UserError(f"{file} cannot be read ({error}): expected a dictionary written by torch.save.") from error
    if not isinstance(content, dict):
        raise UserError(f"{file} holds no dictionary: expected a checkpoint.")
    return content


def _storage_from_bytes(content: bytes) -> Any:
    """torch's own function of this name would unpickle `content` freely."""
    return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)


class _RefusingUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("torch.storage", "_load_from_bytes"):
            return _storage_from_bytes
        if (module, name) not in _ADMITTED:
            raise pickle.UnpicklingError(f"it holds a {module}.{name}")
        return super().find_class(module, name)


def load_plain_pickle(file: Path) -> Any:
    """A file from `pickle.dump`, which may be compressed as .xz. Anything but tensors and containers is refused."""
    try:
        with (lzma.open if file.suffix.lower() == ".xz" else open)(file, "rb") as stream:
            return _RefusingUnpickler(stream).load()
    except (
        pickle.UnpicklingError,
        lzma.LZMAError,
        EOFError,
        ValueError,
        RuntimeError,
        TypeError,
        LookupError,
    ) as error:
        raise UserError(
            f"{file} is refused ({str(error).partition(chr(10))[0]}): expected a pickle of tensors and containers only."
        ) from error
