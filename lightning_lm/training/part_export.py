"""The export of a trained part, such as a probe or an editor, which is used beside a frozen pretrained model."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_model

from lightning_lm.data.tokenizers import load_tokenizer
from lightning_lm.errors import UserError, require_known_format
from lightning_lm.files import folder_written_aside, write_json
from lightning_lm.models.finite import require_sound_weights
from lightning_lm.runs.checkpoints.record import shape_differences
from lightning_lm.runs.registry import class_path

if TYPE_CHECKING:
    from lightning_lm.runs.pretrained import Pretrained
    from lightning_lm.training.module import BaseModule


@dataclass(frozen=True)
class PartExport:
    """A folder with `<name>.safetensors`, its description `<name>.json`, and the run's tokenizer.

    Release 0.1.0 wrote format 1, which has no tokenizer, and no "module" or "arguments" in its description.

    Args:
        name: The stem of both files.
        attribute: The module's attribute that holds the part.
        workflow: The name of the class that wrote format 1.
        format_version: The version that is written, and the newest that is read.
    """

    name: str
    attribute: str
    workflow: str
    format_version: int

    def write(
        self,
        module: BaseModule,
        folder: str | Path,
        description: dict[str, Any],
        beside: Callable[[Path], None] | None = None,
    ) -> None:
        """`beside` writes further files, before the folder gets its name."""
        module.require_exportable()
        arguments = {**module.hparams, "init_from": None}  # The export has the weights, and needs no other run.
        common = {"format_version": self.format_version, "module": class_path(type(module)), "arguments": arguments}
        with folder_written_aside(Path(folder)) as target:
            save_model(module.get_submodule(self.attribute), str(self._weights_file(target)))
            module.tokenizer.save_pretrained(target)
            write_json(self._description_file(target), {**common, **description})
            if beside:
                beside(target)

    def is_in(self, folder: str | Path) -> bool:
        return self._description_file(folder).is_file()

    def description(self, folder: str | Path) -> dict[str, Any]:
        file = self._description_file(folder)
        if not file.is_file():
            raise UserError(f"{folder} has no {file.name}. Name a folder that `export` wrote for the {self.name}.")
        try:
            description = json.loads(file.read_bytes())
        except ValueError as error:
            raise _unreadable(file, error) from error
        require_known_format(file, description["format_version"], self.format_version)
        return {"module": self.workflow, **description}

    def restore(self, module: BaseModule, folder: str | Path, reader: Pretrained) -> None:
        """Build the module with the export's tokenizer and weights. Format 1 takes the tokenizer of `reader`."""
        if self.description(folder)["format_version"] == 1:
            module.tokenizer = reader.tokenizer()
        else:
            module.tokenizer = load_tokenizer(folder, trust_remote_code=module.trust_remote_code)
        module._build()
        self._load_weights(module, folder)

    def _load_weights(self, module: BaseModule, folder: str | Path) -> None:
        file = self._weights_file(folder)
        try:
            weights = load_file(file)
        except (OSError, SafetensorError) as error:
            raise _unreadable(file, error) from error
        if changed := shape_differences(weights, module.get_submodule(self.attribute).state_dict()):
            raise UserError(f"{file} holds another {self.name}: {changed[0]}. Undo the change of its arguments.")
        named_in_module = {f"{self.attribute}.{name}": value for name, value in weights.items()}
        module.load_state_dict(named_in_module, strict=False)
        require_sound_weights(module.trained_parameters(), str(file))

    def _description_file(self, folder: str | Path) -> Path:
        return Path(folder) / f"{self.name}.json"

    def _weights_file(self, folder: str | Path) -> Path:
        return Path(folder) / f"{self.name}.safetensors"


def _unreadable(file: Path, error: Exception) -> UserError:
    return UserError(f"{file} cannot be read ({error}). Copy it again, or export the run again.")
