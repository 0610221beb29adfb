"""`quantfleet history`, and finding a revision in it."""

from argparse import Namespace
from collections.abc import Sequence

from quantfleet_api.failures import Cause, Failure
from quantfleet_api.status import HistoryEntry
from quantfleet_cli.cluster.kubectl import Kubectl
from quantfleet_cli.cluster.printing import print_data, print_table
from quantfleet_cli.cluster.status import status_of

_DIGITS = 12


def history(args: Namespace) -> None:
    entries = status_of(Kubectl(args).model(args.name)).history or []
    if args.output:
        print_data([entry.as_dict() for entry in entries], args.output)
    elif not entries:
        print(f"{args.name} has had no revision yet; see `quantfleet status {args.name}`")
    else:
        rows = [_row(entry) for entry in entries]
        print_table([list(rows[0]), *([cell or "-" for cell in row.values()] for row in rows)])
        notes = [f"{entry.revision} {note}" for entry in entries for note in _notes(entry)]
        if kept := [entry.revision for entry in entries if entry.undoable and entry.ended_at]:
            notes.append(f"`quantfleet undo {args.name} --to` takes: {', '.join(kept)}")
        if notes:
            print("", *notes, sep="\n")


def find(entries: Sequence[HistoryEntry], revision: str, model: str) -> HistoryEntry:
    """By its name, or the start of it. Of several tries, the one that served last, or else the latest."""
    found = [entry for entry in entries if revision and entry.revision.startswith(revision)]
    if len({entry.revision for entry in found}) == 1:
        return max(found, key=lambda entry: entry.undoable)
    known = ", ".join(dict.fromkeys(entry.revision for entry in found or entries)) or "none"
    problem = f'several revisions that start with "{revision}"' if found else f'no revision "{revision}"'
    raise Failure(
        Cause.INVALID_SPEC, f"{model} has {problem} (it has: {known}); see `quantfleet history {model}`"
    )


def _row(entry: HistoryEntry) -> dict[str, str | None]:
    gate, source = entry.gate, entry.source
    return {
        "REVISION": entry.revision,
        "OUTCOME": entry.outcome,
        "STARTED": entry.started_at,
        "STABLE": entry.stable_at,
        "ENDED": entry.ended_at,
        "METRIC": gate.metric if gate else None,
        "FLOAT": f"{gate.float_score:.2f}" if gate else None,
        "QUANTIZED": f"{gate.quantized:.2f}" if gate else None,
        "ARTIFACT": _short(entry.artifact),
        "SOURCE": source.uri if source else None,
        "COMMIT": _short(source.commit) if source and source.commit else None,
    }


def _short(digest: str) -> str:
    algorithm, colon, digits = digest.rpartition(":")
    return f"{algorithm}{colon}{digits[:_DIGITS]}"


def _notes(entry: HistoryEntry) -> list[str]:
    notes = [f"{entry.outcome}: {entry.message}"] if entry.message else []
    if entry.restarts:
        notes.append(f"Restarts: {entry.restarts}, last seen at {entry.last_restart}")
    return notes
