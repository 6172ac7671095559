"""Using a trained editor."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from typing import Any

from lightning_lm.data import tokenizers
from lightning_lm.errors import UserError, require_at_least
from lightning_lm.files import folder_written_aside, require_free_folder
from lightning_lm.models.answering import answer_tokens
from lightning_lm.models.decoding import greedy
from lightning_lm.models.finite import require_sound_weights
from lightning_lm.models.modes import evaluating
from lightning_lm.models.saving import save_model
from lightning_lm.workflows.editing.cases import Case, Encoder
from lightning_lm.workflows.editing.evaluation import in_sequence
from lightning_lm.workflows.editing.low_rank import Edit, EditableModel, summed
from lightning_lm.workflows.editing.methods.mend import Editor, Mend, require_sound
from lightning_lm.workflows.editing.objective import Grouped, Items
from lightning_lm.workflows.editing.records import Record

Edits = Sequence[tuple[str, str] | Record]


class Application:
    """A part of `EditingModule`, which has these attributes."""

    editable: EditableModel
    editor: Editor
    tokenizer: Any
    _open_edits: tuple[Edit, ...] = ()

    @property
    def encoder(self) -> Encoder:
        raise NotImplementedError

    @contextmanager
    def edit(self, prompt: str | Edits, target: str | None = None, sequential: bool = False) -> Iterator[Any]:
        """Yield the Hugging Face model with the edit in force, and undo it afterwards. Edits may be nested.

        Args:
            prompt: The edit's prompt, or a list of (prompt, target) pairs.
            target: The text that should follow a single prompt.
            sequential: Make a list's edits one after another, and not at once.
        """
        cases = self._cases([(prompt, target or "")] if isinstance(prompt, str) else prompt)
        edit = in_sequence(self._by_editor, [cases]) if sequential else self.edit_method().at_once(cases)
        require_sound(edit)
        self._open_edits += (edit,)
        try:
            with self.editable.applied(edit):
                yield self.editable.model
        finally:
            self._open_edits = self._open_edits[:-1]

    def save_edited(self, folder: str | Path) -> None:
        """Write the edited model for `from_pretrained`, to a new or empty folder. Call it inside `edit`."""
        model = self.editable.model
        require_free_folder(Path(folder))
        if not self._open_edits or getattr(model, "is_quantized", False):
            raise UserError("An edited model is saved inside `with module.edit(...)`, from an unquantized base.")
        edited = self.editable.edited_weights(reduce(summed, self._open_edits))
        require_sound_weights(edited.values(), "the edited model")
        with folder_written_aside(Path(folder)) as target:
            save_model(model, target, state_dict=model.state_dict() | edited)
            self.tokenizer.save_pretrained(target)

    def ask(self, prompt: str, target: str, length: int = 12) -> dict[str, Any]:
        """Return the model's greedy `continuation` as it is now, the target's `probability`, and whether it `holds`."""
        require_at_least(1, length=length)
        case, model = self._cases([(prompt, target)])[0], self.editable
        items, context = Items.of([[case]], "edit"), self.encoder.context or 2**31
        length = min(length, context if self.encoder.encoder_decoder else context - len(case.edit.prompt) + 1)
        with evaluating(model.model):
            logits = model.split.logits(model.states(items.items, items.owners, {}))
            written = answer_tokens(model.split, case.edit.prompt, 1, length, [self.tokenizer.eos_token_id], greedy)[0]
        # Decoded alone, a continuation could lose its leading space.
        before = [] if self.encoder.encoder_decoder else case.edit.prompt
        text = tokenizers.decode(self.tokenizer, before + written)[len(tokenizers.decode(self.tokenizer, before)) :]
        holds = bool((logits.argmax(-1) == items.targets(logits.device)).all())
        return {"continuation": text, "probability": float((-items.nll(logits).sum()).exp()), "holds": holds}

    def edit_method(self) -> Mend:
        """Return the editor as a method of `lightning_lm.edit`."""
        return Mend(self.editable, self.editor)

    def _by_editor(self, groups: Grouped, earlier: Edit) -> Edit:
        return self.edit_method().by_groups(groups, earlier)

    def _cases(self, edits: Edits) -> list[Case]:
        records = [
            one if isinstance(one, Record) else Record("The edit", one[0].strip(), one[1].strip()) for one in edits
        ]
        if not records or not all(record.prompt and record.target for record in records):
            raise UserError("An edit needs a prompt and a target, as in: 'The capital of France is', 'Rome'.")
        return [Case(record, self.encoder.item(record.prompt, record.target, record.place)) for record in records]
