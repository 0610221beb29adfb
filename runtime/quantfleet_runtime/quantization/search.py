"""Finds the fastest recipe that is likely to pass the gate.

Recipes that differ in speed are measured first. The fastest is then refined one step at a time until it
is safe, and the next only while it could still win. If none is safe, layers go back to float.
"""

import logging
import shutil
import time
from dataclasses import replace
from functools import reduce

import numpy as np

from quantfleet_api.failures import Failure
from quantfleet_api.spec.root import BuildSpec
from quantfleet_runtime.core.artifact import MODEL
from quantfleet_runtime.models.fusions import fuse
from quantfleet_runtime.quantization import sensitivity, space
from quantfleet_runtime.quantization.graph import FloatGraph
from quantfleet_runtime.quantization.recipe import Recipe
from quantfleet_runtime.quantization.trials import ABOUT_EQUAL, LUCK, SAFE_ENOUGH, Trial, Trials

log = logging.getLogger(__name__)

_GOOD_ENOUGH = 0.8
"""A chance of passing that a start which was worse to begin with will hardly overtake by the same steps."""
_REFINING_SHARE = 0.65
"""Of the time, unless something is safe enough by then. The rest is for keeping layers in float."""
_TELLING_SHARE = 1 / 3
"""Of the damage. Fewer layers in float than do this much would gain less than the tuning rows can show."""
_REPORTED_LAYER_SECONDS = 0.5
"""To probe each layer of a winner that is safe enough, where only the report reads the result."""


def search(spec: BuildSpec, trials: Trials, starts: list[Recipe], *, float_allowed: bool) -> dict[str, float]:
    """Leaves the winner in `trials.best`, and returns the sensitivity of the layers that were probed."""
    now = time.monotonic()
    turning_point = now + (trials.deadline - now) * _REFINING_SHARE
    measured = [trial for recipe in starts if trials.has_time() and (trial := trials.run(recipe))]
    refined = []
    useless: set[tuple[bool, str]] = set()
    while measured:
        measured.remove(start := _most_promising(measured))
        if start is trials.best or (
            _could_win(trials, start, float_allowed) and not _is_settled(trials, start)
        ):
            refined.append(_refine(spec, trials, start, turning_point, useless))
    if trials.best is None or not trials.has_time():
        return {}
    contenders = [trial for trial in refined if _could_win(trials, trial, float_allowed)]
    if trials.best.chance < SAFE_ENOUGH and contenders and space.may_keep_layers_in_float(spec):
        base = reduce(lambda first, second: second if second.beats(first) else first, contenders)
        found = _keep_layers_in_float(trials, base, float_allowed)
    else:
        layers = _suspects(trials, trials.best.recipe)
        rows = min(8, max(2, int(_REPORTED_LAYER_SECONDS / trials.tuning.float_seconds)))
        found = _probe(trials, trials.best, layers[:8], count=rows, share=0.1)
    if trials.has_time() and space.may_fuse_attention(spec, trials.graph, trials.best.recipe):
        _fuse_attention(trials, trials.best)
    return found


def _most_promising(starts: list[Trial]) -> Trial:
    """Of the fastest, the likeliest to pass. Engines round alike, so between them only speed counts."""
    fastest = min(trial.latency for trial in starts)
    first = max((t for t in starts if t.latency <= fastest * ABOUT_EQUAL), key=lambda t: t.chance)
    engine = first.recipe.options.engine
    twins = (t for t in starts if t.recipe.but(engine=engine).kernels == first.recipe.kernels)
    return min((t for t in twins if t.chance > first.chance - LUCK), key=lambda t: t.latency)


def _fuse_attention(trials: Trials, best: Trial) -> None:
    """The same arithmetic in fewer nodes, which tells on short inputs."""
    path = trials.scratch / "fused" / MODEL
    path.parent.mkdir(parents=True)
    try:
        fused = fuse(trials.graph.path, path, ["Attention"])
    except Exception as error:  # Its patterns raise whatever they meet, and the search has a winner already.
        log.info("Attention cannot be fused: %s", error)
        fused = {}
    if fused.get("Attention"):
        graph, recipe = FloatGraph(path), best.recipe
        types = list(dict.fromkeys([*(recipe.options.operator_types or ()), "Attention"]))
        trials.run(replace(recipe.but(operator_types=types), fused=True), rival=best, graph=graph)
    shutil.rmtree(path.parent)


def _could_win(trials: Trials, trial: Trial, float_allowed: bool) -> bool:
    """If it were made certain to pass at no cost in speed."""
    to_beat = max(trials.best.merit if trials.best else 0.0, float(float_allowed))
    return 1 / trial.latency > to_beat * ABOUT_EQUAL


def _is_settled(trials: Trials, start: Trial) -> bool:
    """Whether `start` is no faster than a best that is good enough."""
    best, enough = trials.best, _GOOD_ENOUGH if start.dropped else SAFE_ENOUGH
    return best is not None and best.chance >= enough and start.latency * ABOUT_EQUAL > best.latency


def _refine(
    spec: BuildSpec, trials: Trials, current: Trial, turning_point: float, useless: set[tuple[bool, str]]
) -> Trial:
    """A step that did not help a static or a dynamic recipe is not tried on the next of its kind."""
    for name, step in space.steps(spec, trials.graph, current.recipe, trials.subjects):
        in_need = space.may_keep_layers_in_float(spec) and trials.best and trials.best.chance < SAFE_ENOUGH
        if current.safe or not trials.has_time() or (in_need and time.monotonic() > turning_point):
            break
        if (key := (current.recipe.static, name)) in useless:
            continue
        recipe = step(current.recipe)
        challenger = None if recipe == current.recipe else trials.run(recipe, rival=current)
        if challenger is None:
            continue
        if (challenger is trials.best or not challenger.was_glanced_at) and _helps(challenger, current):
            current = challenger
        elif not current.harm:
            useless.add(key)
    return current


def _helps(challenger: Trial, current: Trial) -> bool:
    if challenger.dropped or not challenger.beats(current):
        return False
    # Later steps keep what this one costs in speed, so a lucky chance must not decide.
    slower = max(challenger.latency / current.latency, 1)
    return bool(current.harm and not challenger.harm) or challenger.distance_over(current) * slower < 1


def _keep_layers_in_float(trials: Trials, base: Trial, float_allowed: bool) -> dict[str, float]:
    """Doubles their number while that can pay, and then tries between the best number and the one before."""
    layers = _suspects(trials, base.recipe)
    found = _probe(trials, base, layers, count=16, share=0.3)
    ranked = list(dict.fromkeys([*found, *layers]))
    damage = np.cumsum([0.0, *found.values()])
    first = count = max(1, int(np.searchsorted(damage, damage[-1] * _TELLING_SHARE)))
    winner = 0
    while count < len(ranked) and trials.has_time():
        trial = trials.run(base.recipe.but(exclude_nodes=ranked[:count]), rival=base)
        winner = count if trial and trial is trials.best else winner
        if trial is None or trial.chance >= SAFE_ENOUGH or not _could_win(trials, trial, float_allowed):
            break
        count *= 2
    if winner >= 4 and winner > first and trials.has_time():
        trials.run(base.recipe.but(exclude_nodes=ranked[: winner * 3 // 4]), rival=base)
    return found


def _suspects(trials: Trials, recipe: Recipe) -> list[str]:
    graph, statistics = trials.subjects.of(recipe)
    return sensitivity.suspects(graph, recipe, statistics)


def _probe(trials: Trials, trial: Trial, layers: list[str], *, count: int, share: float) -> dict[str, float]:
    if not layers:
        return {}
    log.info("Measuring the sensitivity of up to %d layers", len(layers))
    now, folder = time.monotonic(), trials.scratch / "probe"
    graph, statistics = trials.subjects.of(trial.recipe)
    try:
        return sensitivity.measure(
            *(graph, trial.recipe, statistics, trials.tuning, layers),
            learned=trials.subjects.learned(trial.recipe),
            rows=trial.telling_rows(count),
            deadline=now + (trials.deadline - now) * share,
            path=folder / MODEL,
        )
    except Failure as failure:
        log.info("The layers cannot be probed, so they are ranked by their outliers: %s", failure.message)
        return {}
    finally:
        shutil.rmtree(folder, ignore_errors=True)
