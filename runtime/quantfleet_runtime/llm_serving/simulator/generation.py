"""Generates with the simulation that the gate scored. Requests take turns, a token each."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncGenerator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

from quantfleet_runtime.llm_serving.simulator.metrics import EngineMetrics
from quantfleet_runtime.llm_serving.simulator.protocol import Request
from quantfleet_runtime.targets.rngd.checkpoint import load_tokenizer
from quantfleet_runtime.targets.rngd.simulation import load_simulation

_PREFILL_TOKENS = 256
"""A long prompt is read in turns too, which also bounds the memory that it takes."""
_GREEDY = 1e-5


class Piece(NamedTuple):
    """What one token adds."""

    token: int
    text: str
    finish_reason: str | None


class _Sampler:
    """The request's settings come first, then the model's generation_config.json, as in furiosa-llm."""

    def __init__(self, request: Request, defaults: dict[str, Any], number: int) -> None:
        def setting(name: str, neutral: float) -> Any:
            return next(v for v in (getattr(request, name), defaults.get(name), neutral) if v is not None)

        temperature = float(setting("temperature", 1))
        self._greedy = temperature < _GREEDY
        self._steps = [transformers.RepetitionPenaltyLogitsProcessor(float(setting("repetition_penalty", 1)))]
        if not self._greedy:
            self._steps.append(transformers.TemperatureLogitsWarper(temperature))
            if (top_k := setting("top_k", 0)) > 0:
                self._steps.append(transformers.TopKLogitsWarper(top_k))
            if (top_p := setting("top_p", 1)) < 1:
                self._steps.append(transformers.TopPLogitsWarper(top_p))
            if min_p := setting("min_p", 0):
                self._steps.append(transformers.MinPLogitsWarper(min_p))
        seed = secrets.randbits(63) if request.seed is None else request.seed + number
        self._random = torch.Generator().manual_seed(seed % 2**63)

    def pick(self, tokens: list[int], logits: Any) -> int:
        seen = torch.tensor([tokens])
        for step in self._steps:
            logits = step(seen, logits)
        if self._greedy:
            return int(logits.argmax())
        return int(torch.multinomial(logits.softmax(-1), 1, generator=self._random))


class Generator:
    def __init__(self, checkpoint: Path, name: str, max_length: int, concurrency: int) -> None:
        self.tokenizer = load_tokenizer(checkpoint)
        self.max_length = max_length
        self.metrics = EngineMetrics(name)
        self._model = load_simulation(checkpoint)
        self.vocabulary: int = self._model.config.vocab_size
        settings = checkpoint / "generation_config.json"
        self._defaults = json.loads(settings.read_bytes()) if settings.exists() else {}
        ends = (
            self._defaults.get("eos_token_id"),
            self._model.config.eos_token_id,
            self.tokenizer.eos_token_id,
        )
        self._ends = {token for end in ends for token in (end if isinstance(end, list) else [end])}
        self._thread = ThreadPoolExecutor(1, "model")
        self._turns = asyncio.Semaphore(concurrency)

    async def generate(
        self, prompt: list[int], most: int, request: Request, number: int
    ) -> AsyncGenerator[Piece, None]:
        """`number` tells a request's choices apart, so that one seed gives each its own tokens."""
        metrics = self.metrics
        arrival = last = time.monotonic()
        sampler = _Sampler(request, self._defaults, number)
        ends = set(request.stop_token_ids or ()) | (set() if request.ignore_eos else self._ends)
        with metrics.waiting.track_inprogress():
            await self._turns.acquire()
        try:
            metrics.running.inc()
            cache, tokens, sent = transformers.DynamicCache(), list(prompt), 0
            for start in range(0, len(prompt), _PREFILL_TOKENS):
                logits = await self._forward(prompt[start : start + _PREFILL_TOKENS], cache)
            metrics.prompt_tokens.inc(len(prompt))
            for count in range(1, most + 1):
                tokens.append(sampler.pick(tokens, logits))
                now = time.monotonic()
                (metrics.first_token if count == 1 else metrics.between_tokens).observe(now - last)
                last = now
                metrics.generated_tokens.inc()
                ended = tokens[-1] in ends
                text = self._text(prompt, tokens[len(prompt) : -1 if ended else None])
                text, reason = _settled(
                    text, request.stops, "stop" if ended else "length" if count == most else None
                )
                if reason:
                    metrics.finished(reason).inc()
                    metrics.duration.observe(now - arrival)
                yield Piece(tokens[-1], text[sent:], reason)
                if reason:
                    return
                sent = max(sent, len(text))
                logits = await self._forward(tokens[-1:], cache)
        finally:
            metrics.running.dec()
            self._turns.release()

    async def _forward(self, tokens: list[int], cache: Any) -> Any:
        def run() -> Any:
            with torch.no_grad():
                output = self._model(
                    torch.tensor([tokens]), past_key_values=cache, use_cache=True, logits_to_keep=1
                )
            return output.logits[:, -1].float()

        return await asyncio.get_running_loop().run_in_executor(self._thread, run)

    def _text(self, prompt: list[int], answer: list[int]) -> str:
        """After the prompt's last token, or some tokenizers would drop the space that starts the answer."""
        before, after = (
            self.tokenizer.decode(
                prompt[-1:] + tail, skip_special_tokens=True, clean_up_tokenization_spaces=False
            )
            for tail in ([], answer)
        )
        return str(after.removeprefix(before))


def _settled(text: str, stops: list[str], reason: str | None) -> tuple[str, str | None]:
    """The text that no later token can take back, and why it ends here if it does."""
    if found := [text.index(stop) for stop in stops if stop in text]:
        return text[: min(found)], "stop"
    if reason:
        return text, reason
    # A character may span tokens, and so may a stop string.
    text = text.rstrip("\N{REPLACEMENT CHARACTER}")
    begun = (n for stop in stops for n in range(1, min(len(stop), len(text) + 1)) if text.endswith(stop[:n]))
    return text[: len(text) - max(begun, default=0)], None
