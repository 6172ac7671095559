"""`lightning_lm.audit`: which of the user's documents a model has memorized."""

import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, get_args

from tqdm.auto import tqdm

from lightning_lm.api.models import Model, ModelSource
from lightning_lm.capabilities import RecitesWindows
from lightning_lm.console import say
from lightning_lm.data.conversations.chat_format import ChatFormat
from lightning_lm.data.reader import DocumentUnit
from lightning_lm.data.tokenizers import tokenizer_fingerprint
from lightning_lm.errors import UserError, require_at_least, require_choice
from lightning_lm.evaluation.audit.auditor import Auditor
from lightning_lm.evaluation.audit.comparison import check_sets
from lightning_lm.evaluation.audit.documents import KIND_NAMES, Data, Document, DocumentSet, Kind, read_set
from lightning_lm.evaluation.audit.extraction import Auditee
from lightning_lm.evaluation.audit.progress import Progress
from lightning_lm.evaluation.audit.reader import CausalReader, Reader
from lightning_lm.evaluation.audit.results import Audited, write_results
from lightning_lm.evaluation.audit.token_ids import require_own_ids
from lightning_lm.evaluation.audit.windows import Shape, Windowing
from lightning_lm.models.decoding import Sampling
from lightning_lm.models.identity import hash_in_memory
from lightning_lm.models.loading import DType, Quantization
from lightning_lm.models.modes import evaluating, in_float32
from lightning_lm.models.scoring import rows_per_pass
from lightning_lm.ranks import launched_ranks, on_first_rank, rank_and_size
from lightning_lm.report import write_report
from lightning_lm.report.audit import console_lines
from lightning_lm.runs.audit_folder import AuditFolder
from lightning_lm.runs.folder import RunFolder
from lightning_lm.training.environment import package_versions

# A batch of documents is what a kill can lose. For each rank, it has as many characters as so many passes have tokens.
_PASSES_IN_BATCH = 64
_MOST_DOCUMENTS_IN_BATCH = 512


def audit(
    model: Model,
    data: Data,
    to: str | Path,
    *,
    control: Data | None = None,
    reference: Model | None = None,
    column: str | None = None,
    documents: DocumentUnit = "lines",
    prefix_length: int = 50,
    suffix_length: int = 50,
    stride: int | None = None,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    membership_length: int | None = None,
    verbatim_only: bool = False,
    tokenizer: Any = None,
    dtype: DType | None = None,
    revision: str | None = None,
    quantization: Quantization | None = None,
    ema: bool = True,
    trust_remote_code: bool = False,
    **changes: Any,
) -> RunFolder:
    """Measure which documents a model has memorized, and return the run folder.

    It prints the finding. The folder's table `documents` has a row for every document.

    Args:
        model: A hub name; the path of a model, export, run or checkpoint; or a module or model that is in memory.
        data: A source of texts, of prefixes and secrets, or of conversations; or a list of texts or of such rows.
        to: A new or empty folder, or that of the same audit if it was killed.
        control: Documents of the same kind and origin that the model cannot have seen, to test membership against.
        reference: A model that has not seen the documents, such as the one that `model` was tuned from.
        column: The column that holds the texts. By default `text`, else `input_ids`.
        documents: What one document of a plain text file is.
        prefix_length: The tokens of a window that the model is given.
        suffix_length: The tokens that it must go on with.
        stride: The tokens from one window to the next. By default half of `suffix_length`.
        temperature: The temperature of the sampler whose extraction probability is scored.
        top_k: The top-k of that sampler.
        top_p: The top-p of that sampler.
        membership_length: Score membership on only so many first tokens, for sets that differ in length.
        verbatim_only: Find only the spans that are recited, which is several times as fast.
        tokenizer: A tokenizer or its name, for a model in memory that has none as `tokenizer`.
        dtype: The type in which a Hugging Face `model` computes. By default float32.
        revision: The branch, tag or commit of `model`.
        quantization: Load `model` in "8bit" or "4bit".
        ema: Take a checkpoint's averaged weights if it has them.
        trust_remote_code: Let a hub model run its own code.
        changes: Arguments that replace those of a run, such as `pretrained=FOLDER` for a model that has moved.
    """
    require_choice("documents", documents, get_args(DocumentUnit))
    require_at_least(2, membership_length=membership_length)
    shape = Shape(prefix_length, suffix_length, max(1, suffix_length // 2) if stride is None else stride)
    sampling = Sampling(temperature, top_k, top_p)
    if verbatim_only and (sampling.changes_logits or membership_length):
        raise UserError(
            "verbatim_only scores no likelihood. Leave out temperature, top_k, top_p and membership_length."
        )
    source = ModelSource(model, tokenizer, None, dtype, revision, quantization, ema, trust_remote_code, changes)
    sources = {"model": source} | ({} if reference is None else {"reference": source.beside(reference)})
    settings = {**asdict(shape), **asdict(sampling), "membership_length": membership_length}
    settings |= {"verbatim_only": verbatim_only, "dtype": dtype, "quantization": quantization}

    folder = AuditFolder(Path(to))
    with launched_ranks(), ExitStack() as stack:
        on_first_rank(folder.require_usable)
        given = {"data": data} if control is None else {"data": data, "control": control}
        sets = {name: read_set(own, name, column, documents, control is None) for name, own in given.items()}
        notes = [note for own in sets.values() for note in own.notes]
        notes += check_sets(sets["data"], sets["control"]) if control is not None else []
        say(*notes)

        identities: dict[str, Any] = {}
        models = {name: _opened(own, sets["data"].kind, shape, identities, stack) for name, own in sources.items()}
        if reference is not None:
            own, theirs = (one.reader.tokenizer for one in models.values())
            models["reference"] = models["reference"]._replace(
                has_other_ids=_plain_tokens(own) != _plain_tokens(theirs)
            )
        auditor = Auditor(models["model"], models.get("reference"), sampling, membership_length, verbatim_only)
        _check_fit(auditor, source.name, sets)

        config: dict[str, Any] = {name: own.name for name, own in sources.items()}
        config |= {name: _name(own) for name, own in given.items()}
        config |= {"column": column, "documents": documents, **settings, "ema": ema}

        def begin() -> None:
            inputs = {f"the {name}": _hash(models[name]) if name in models else None for name in ("model", "reference")}
            inputs |= {f"the {name}": _content_hash(sets.get(name)) for name in ("data", "control")}
            folder.begin(config, inputs | settings, models=identities, packages=package_versions())

        stack.callback(folder.release)
        on_first_rank(begin)
        audited = {name: _audited(auditor, own, Progress(folder.progress_file(name))) for name, own in sets.items()}
        say(*on_first_rank(partial(_finish, folder, auditor, audited, notes)))
    return folder.run


def _opened(source: ModelSource, kind: Kind, shape: Shape, identities: dict[str, Any], stack: ExitStack) -> Auditee:
    holder, identity = source.load()
    identities |= identity
    source.require_no_editor(holder)
    reader: Reader
    if isinstance(holder, RecitesWindows):
        reader = holder.audit_reader()
    else:
        reader = CausalReader(*source.language_model(holder))
    stack.enter_context(evaluating(reader.model))
    if source.dtype is None and source.quantization is None:  # In 16 bits, a few greedy choices in a hundred flip.
        stack.enter_context(in_float32(reader.model))
    chat = getattr(holder, "chat", None)
    windowing = Windowing(
        reader.tokenizer, reader.room, kind, shape, chat.writer.template.date if isinstance(chat, ChatFormat) else None
    )
    return Auditee(reader, windowing)


def _check_fit(auditor: Auditor, name: str, sets: dict[str, DocumentSet]) -> None:
    """Whatever keeps these documents from this model shows now, before anything is written."""
    reader, windowing, _ = auditor.model
    shape = windowing.shape
    asked = {"text": shape.prefix_length + shape.suffix_length, "secret": 2, "conversation": shape.suffix_length + 1}
    if asked[windowing.kind] > windowing.text_room:
        raise UserError(
            f"prefix_length={shape.prefix_length} and suffix_length={shape.suffix_length} are beyond the "
            f"{windowing.text_room} tokens that {name} takes. Lower them."
        )
    if reader.gives_bounds and auditor.sampling.changes_logits:
        raise UserError(
            f"{name} gives a bound on its own distribution, so it takes no temperature, top_k or top_p. Leave them out."
        )
    for own in sets.values():
        require_own_ids(own, reader.tokenizer, name)
        say(f"{own.name} has {len(own.documents):,} rows of {KIND_NAMES[own.kind]}.")


def _audited(auditor: Auditor, documents: DocumentSet, progress: Progress) -> Audited:
    rank, ranks = rank_and_size()
    done, total = on_first_rank(progress.resume), len(documents.documents)
    if done:
        say(f"Going on after {done:,} of the {total:,} documents of {documents.name}.")
    characters = _PASSES_IN_BATCH * rows_per_pass(auditor.model.reader.model, 1) * ranks
    with tqdm(None, "Auditing", total, leave=False, unit="document", initial=done, delay=2, disable=bool(rank)) as bar:
        for batch in _batches(documents.documents, done, characters, _MOST_DOCUMENTS_IN_BATCH * ranks):
            on_first_rank(partial(progress.add, auditor.rows(batch)))
            bar.update(len(batch))
    return Audited(documents, progress)


def _batches(documents: Sequence[Document], start: int, characters: int, most: int) -> Iterator[list[Document]]:
    batch: list[Document] = []
    size = 0
    for place in range(start, len(documents)):
        batch.append(documents[place])
        size += len(json.dumps(batch[-1].content, ensure_ascii=False))
        if size >= characters or len(batch) == most or place + 1 == len(documents):
            yield batch
            batch, size = [], 0


def _finish(folder: AuditFolder, auditor: Auditor, audited: dict[str, Audited], notes: list[str]) -> list[str]:
    """Write the results and the page, and return what to tell the user."""
    details = write_results(folder.run, auditor, audited["data"], audited.get("control"))
    later_notes = details.pop("notes")
    details |= {"kind": auditor.model.windowing.kind, "from_bounds": auditor.model.reader.gives_bounds}
    folder.finish(**details, per_byte=auditor.per_byte, notes=notes + later_notes)
    report = write_report([folder.run])
    return [*later_notes, *console_lines(folder.run), "", report.finding, f"Report: {report.path}"]


def _plain_tokens(tokenizer: Any) -> dict[str, int]:
    """Return the vocabulary without added tokens, in which a tuned model differs from its base."""
    added = tokenizer.get_added_vocab()
    return {token: index for token, index in tokenizer.get_vocab().items() if token not in added}


def _hash(model: Auditee) -> str:
    return f"{hash_in_memory(model.reader.model)[:12]}+{tokenizer_fingerprint(model.reader.tokenizer)[:8]}"


def _content_hash(documents: DocumentSet | None) -> str | None:
    return None if documents is None else documents.content_hash()


def _name(data: Data) -> str:
    return str(data) if isinstance(data, str | Path) else "a list"
