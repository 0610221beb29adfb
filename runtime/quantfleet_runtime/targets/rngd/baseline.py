"""Compares a language model's perplexity with the serving revision's, token by token."""

import logging
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantfleet_api.failures import Cause, Failure
from quantfleet_api.spec.gate import Gate
from quantfleet_runtime.core.artifact import CHECKPOINT_FOLDER
from quantfleet_runtime.gate.comparison import Comparison, Incomparable, decide, not_compared
from quantfleet_runtime.gate.interval import Interval
from quantfleet_runtime.targets.rngd.checkpoint import CONFIG, Checkpoint, load_tokenizer
from quantfleet_runtime.targets.rngd.prepared import GATE, Prepared
from quantfleet_runtime.targets.rngd.scoring import token_losses
from quantfleet_runtime.targets.rngd.sequences import Passage
from quantfleet_runtime.targets.rngd.verdict import finite_losses, perplexity_of, perplexity_rise
from quantfleet_runtime.targets.run import Run
from quantfleet_runtime.targets.serving_artifact import ServingArtifact

log = logging.getLogger(__name__)

_WEIGHTS = ".safetensors"


@dataclass(frozen=True)
class ServingLosses:
    digest: str
    losses: NDArray[Any] | None = None
    """By scored token. None where it has the new model's very weights, or where there is a `problem`."""
    problem: str = ""


def score_serving(run: Run, prepared: Prepared, passages: Sequence[Passage]) -> ServingLosses | None:
    """Runs before the new weights are pulled and removes the old, so the disk holds one model at a time."""
    if (digest := run.request.baseline) is None:
        return None
    try:
        return ServingLosses(digest, _losses(run, ServingArtifact(run, digest), prepared, passages))
    except Incomparable as why:
        return ServingLosses(digest, problem=str(why))
    except Failure as failure:
        if failure.cause not in (Cause.INVALID_MODEL, Cause.UNSUPPORTED_MODEL):
            raise
        return ServingLosses(digest, problem=f"it cannot be run ({failure})")
    finally:
        shutil.rmtree(run.folder / "baseline", ignore_errors=True)


def compare(gate: Gate, serving: ServingLosses, losses: NDArray[Any], lengths: Sequence[int]) -> Comparison:
    """`losses` are the new model's, and `lengths` the sequences' numbers of scored tokens."""
    if serving.problem:
        return not_compared(gate, serving.digest, serving.problem)
    after = finite_losses(losses)
    before = after if serving.losses is None else finite_losses(serving.losses)
    rise, low, high = perplexity_rise(before, after, lengths, gate.confidence_percent)
    return decide(
        gate,
        serving.digest,
        metric="perplexity",
        serving=perplexity_of(before.mean()),
        quantized=perplexity_of(after.mean()),
        drop=rise,
        interval=Interval(
            low=low, high=high, confidence_percent=gate.confidence_percent, method="paired block bootstrap"
        ),
        samples=len(lengths),
        extent=f"{len(after)} tokens, a change of {rise:+.2f}%",
        unit="%",
    )


def _losses(
    run: Run, serving: ServingArtifact, prepared: Prepared, passages: Sequence[Passage]
) -> NDArray[Any] | None:
    if (shape := serving.info.summary.language_model) is None:
        raise Incomparable(f"its task is {serving.info.summary.task}, not TextGeneration")
    if serving.info.summary.unscored or shape.max_model_length is None:
        raise Incomparable("it is served as published, in a form that no gate runs")
    if max(len(passage.tokens) for passage in passages) > shape.max_model_length:
        raise Incomparable(f"it reads at most {shape.max_model_length} tokens; lower gate.sequenceLength")
    store, folder = run.cache.store, serving.folder / CHECKPOINT_FOLDER
    old = {
        path: blob.digest for path, blob in serving.files.items() if path.startswith(f"{CHECKPOINT_FOLDER}/")
    }
    new = dict(prepared.digests(CHECKPOINT_FOLDER))
    serving.pull(lambda path: path in old and not path.endswith(_WEIGHTS))
    companions = serving.folder / "new"
    store.pull(run.request.inputs["prepare"], companions, only=[p for p in new if not p.endswith(_WEIGHTS)])
    _require_same_tokens(folder, companions / CHECKPOINT_FOLDER, passages)

    new |= {path: blob.digest for path, blob in store.manifest(run.request.inputs["calibrate"]).files.items()}
    if _deciding(old) == _deciding(new):
        return None
    result = run.folder / "baseline-losses" / "losses.npy"

    def measure() -> None:
        log.info("Scoring the serving revision")
        serving.pull(lambda path: path in old and path.endswith(_WEIGHTS))
        np.save(result, token_losses(Checkpoint(folder, "the serving revision"), passages))

    run.cache("baseline", {"model": sorted(_deciding(old)), **prepared.digests(GATE)}, result.parent, measure)
    losses: NDArray[Any] = np.load(result)
    return losses


def _deciding(digests: dict[str, str]) -> set[str]:
    """Of the files that decide what a model computes from tokens."""
    return {
        digest for path, digest in digests.items() if path.endswith(_WEIGHTS) or Path(path).name == CONFIG
    }


def _require_same_tokens(serving: Path, candidate: Path, passages: Sequence[Passage]) -> None:
    """Perplexity is per token, so the serving revision must read the gate's text as the same tokens."""
    old, new = load_tokenizer(serving), load_tokenizer(candidate)
    for passage in passages:
        text = new.decode(passage.tokens)
        names = [tokenizer.convert_ids_to_tokens(passage.tokens) for tokenizer in (old, new)]
        if names[0] != names[1] or old(text, verbose=False).input_ids != new(text, verbose=False).input_ids:
            raise Incomparable(
                "it has another tokenizer, and perplexities of different tokens do not compare"
            )
    # Of plain text every position is scored, and of a chat only the answers.
    chats = any(len(passage.scored) < len(passage.tokens) - 1 for passage in passages)
    if chats and old.chat_template != new.chat_template:
        raise Incomparable(
            "it has another chat template, so it would read the gate's chats as other tokens; plain text in "
            "gate.data can be compared"
        )
