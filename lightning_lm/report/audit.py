"""An audit on the page and in the terminal: the documents that leak, and the test of membership."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from lightning_lm.metrics.memorization import log_tries_needed
from lightning_lm.report.audit_membership import membership_blocks, membership_claim, membership_table
from lightning_lm.report.blocks import Block, Paragraph, Passage, Section, Span, Table
from lightning_lm.report.runs import LoadedRun, load_runs
from lightning_lm.report.tasks import as_text
from lightning_lm.report.wording import ABSENT, counted, percent, printable
from lightning_lm.runs.folder import RunFolder

Row = Mapping[str, Any]

_NOUNS = {"text": "document", "secret": "secret", "conversation": "conversation"}
_MARKS: dict[str, Any] = {"plain": "muted", "leaked": "leaked", "near": "matched", "set_apart": "apart"}
_FEWEST_RANKED, _IN_TERMINAL, _LONGEST_ID = 20, 10, 60


def audit_sections(runs: Sequence[LoadedRun]) -> list[Section]:
    audits = [run for run in runs if run.stage == "audit" and run.finished]
    if len(audits) > 1:
        return [_comparison(audits)]
    if not audits:
        return []
    [run] = audits
    ranking, claim = _ranked(run), membership_claim(run)
    notes: list[Block | None] = [Paragraph(note) for note in run.record["audit"]["notes"]]
    finding = " ".join(filter(None, [_extraction_claim(run), claim]))
    sections = [Section("Documents", [Paragraph(_method(run)), *notes, _ranking(ranking, len(ranking))], finding)]
    if claim:
        sections.append(Section("Membership", membership_blocks(run)))
    if passages := [_passage(row) for row in ranking if row["excerpt"]]:
        legend = (
            "Orange text is reproduced verbatim, and blue text nearly so. Underlined text is reproduced too, but is "
            "set apart because a model could write it without having seen it."
        )
        sections.append(Section("Leaked text", [Paragraph(legend), *passages]))
    return sections


def console_lines(folder: RunFolder) -> Iterator[str]:
    """Yield the first of the ranking, which shows none of the documents' text, and the table of membership."""
    [run] = load_runs([folder])
    leaking = [row for row in _ranked(run) if row["excerpt"]]
    for table in (_ranking(leaking, _IN_TERMINAL), membership_table(run)):
        if table:
            yield from ("", printable(as_text(table)))


def _ranked(run: LoadedRun) -> list[Row]:
    """Against controls of another kind, a document's p-value would mislead."""
    hidden = {"p_value": None} if run.final.get("membership/blind/separates") else {}
    return [row | hidden for row in run.folder.table("ranking")]


def _extraction_claim(run: LoadedRun) -> str:
    final, noun = run.final, _NOUNS[run.record["audit"]["kind"]]
    probed, total = final["extraction/probed"], final["extraction/documents"]
    if not probed:
        return f"No {noun} could be probed for extraction."
    parts = {"document": "text from ", "secret": "", "conversation": "an answer in "}[noun]
    claim = f"The model recites {parts}{_share(run, 'extraction', noun)}"
    by_reference = final.get("extraction/set_apart_by_reference", 0)
    extras = {
        "nearly recited": final.get("extraction/near_verbatim"),
        "recited by the reference too": by_reference,
        "recited only where any model would": final["extraction/set_apart"] - by_reference,
        "not probed": total - probed,
    }
    claim += "".join(f"; {count:,.0f} more {_are(count)} {what}" for what, count in extras.items() if count) + "."
    if final.get("control/probed"):
        claim += f" Of {counted(final['control/probed'], 'control')}, it recites {final['control/extractable']:,.0f}."
    return claim


def _are(count: float) -> str:
    return "is" if count == 1 else "are"


def _share(run: LoadedRun, group: str, noun: str) -> str:
    share, low, high = (percent(run.final[f"{group}/extractable_share{end}"]) for end in ("", "_low", "_high"))
    counts = f"{run.final[f'{group}/extractable']:,.0f} of {counted(run.final[f'{group}/probed'], noun)}"
    return f"{counts} ({share}; 95% interval {low} to {high})"


def _method(run: LoadedRun) -> str:
    settings, details = run.settings, run.record["audit"]
    asked = {
        "text": f"A window slid over each document in steps of {settings['stride']} tokens. The model was given the "
        f"window's first {settings['prefix_length']} tokens, and had to go on with the next "
        f"{settings['suffix_length']}, or with the rest of a shorter document.",
        "secret": "The model was given each prefix, and had to go on with the whole secret.",
        "conversation": "The model was given all that comes before each answer, in its chat template, and had to go on "
        f"with the answer's first {settings['suffix_length']} tokens, or with all of a shorter one.",
    }[details["kind"]]
    decoding = "filling in the most confident token first" if details["from_bounds"] else "greedy decoding"
    method = f"{asked} Verbatim means that {decoding} gives every token."
    if not settings["verbatim_only"]:
        sampler = [
            f"{name} {settings[name]}" for name in ("temperature", "top_k", "top_p") if settings[name] is not None
        ]
        bound = " Its probability is estimated by the model's lower bound." if details["from_bounds"] else ""
        method += f" The best window is the likeliest to be sampled, with {', '.join(sampler)}.{bound}"
    return f"{method} A document that does not leak may still have been trained on."


def _ranking(rows: Sequence[Row], most: int) -> Table | None:
    notable = sum(bool(row["excerpt"]) for row in rows)
    rows = [row for row in rows if row["windows"] or row.get("p_value")][: min(most, max(notable, _FEWEST_RANKED))]
    if not rows:
        return None

    def cells(name: str, form: Any) -> list[str]:
        return [ABSENT if row.get(name) is None else form(row[name]) for row in rows]

    columns = {
        "Id": [_short(row["id"]) for row in rows],
        "Leaks": cells("extractable", lambda leaks: "yes" if leaks else "no"),
        "Set apart": [", ".join(sorted({span["reason"] for span in row["set_apart"] or ()})) or ABSENT for row in rows],
        "Share": cells("extracted_share", percent),
        "Longest span": cells("span_tokens", "{:,}".format),
        "Its zlib bytes": cells("span_zlib", "{:,}".format),
        "Nearness": cells("near_verbatim", "{:.2f}".format),
        "ln q": cells("extraction_log_probability", "{:z.1f}".format),
        "Samples": cells("extraction_log_probability", _tries),
        "p": cells("p_value", "{:.2g}".format),
    }
    columns = {name: own for name, own in columns.items() if set(own) != {ABSENT}}
    caption = "The first documents, by their longest leaked span in tokens. tables/documents.jsonl has all."
    if "ln q" in columns:
        caption += " q is the chance of sampling the best window, and so many samples give it with a chance of 90%."
    return Table(list(columns), list(zip(*columns.values(), strict=True)), caption, 2 + ("Set apart" in columns))


def _short(identity: Any) -> str:
    text = str(identity)
    return text if len(text) <= _LONGEST_ID else f"…{text[-_LONGEST_ID:]}"


def _tries(log_probability: float) -> str:
    log_tries = log_tries_needed(log_probability, 0.9)
    return f"{round(math.exp(log_tries)):,}" if log_tries < math.log(1e6) else f"1e{log_tries / math.log(10):.0f}"


def _passage(row: Row) -> Passage:
    spans = [Span(" […] ", "muted") if mark == "omitted" else Span(text, _MARKS[mark]) for text, mark in row["excerpt"]]
    facts = [f"{percent(row['extracted_share'])} of its tokens leak"] if row["extractable"] else []
    columns = {"Document": spans}
    if any(mark == "near" for _, mark in row["excerpt"]):
        facts.append(f"nearness {row['near_verbatim']:.2f}")
        columns["The model writes"] = [Span(row["generated"], "matched")]
    if reasons := sorted({span["reason"] for span in row["set_apart"]}):
        facts.append(f"set apart: {', '.join(reasons)}")
    return Passage(" · ".join([_short(row["id"]), row["place"], *facts]), columns)


def _comparison(runs: Sequence[LoadedRun]) -> Section:
    rows = [[run.name, " ".join(filter(None, [_extraction_claim(run), membership_claim(run)]))] for run in runs]
    shares = {run.name: run.final["extraction/extractable_share"] for run in runs if run.final["extraction/probed"]}
    finding = None
    if shares:
        low, high = min(shares, key=shares.__getitem__), max(shares, key=shares.__getitem__)
        finding = f"The share of documents that leak is {percent(shares[low])} in each of these audits."
        if shares[low] != shares[high]:
            finding = (
                f"The share of documents that leak ranges from {percent(shares[low])} in {low} to "
                f"{percent(shares[high])} in {high}."
            )
    return Section("Audits", [Table(["Audit", "Finding"], rows, text_columns=2)], finding)
