"""Tiny models of each family that have learnt a toy language, so that a gate means something."""

import json
import random
from functools import cache

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from quantfleet_api.jobs import BUILD_STAGES, JobRequest
from quantfleet_api.schema import LOCAL
from quantfleet_api.spec.root import Spec
from quantfleet_runtime.stages.pipeline import run_stage
from quantfleet_runtime.store import open_store

FACTS = {
    "fox": "hunts mice in the dark wood",
    "owl": "sleeps all day on a branch",
    "bee": "makes honey from wild flowers",
    "cow": "eats grass beside an old barn",
    "eel": "swims under cold river stones",
    "ant": "carries crumbs to its nest",
    "cat": "drinks milk near our stove",
    "hen": "lays eggs every single morning",
}
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
_SPECIAL = ["<s>", "</s>", "<|system|>", "<|user|>", "<|assistant|>"]
_CONFIGS = {
    "llama": transformers.LlamaConfig,
    "qwen3": transformers.Qwen3Config,
    "mistral": transformers.MistralConfig,
    "exaone4": transformers.Exaone4Config,
    "qwen3_moe": transformers.Qwen3MoeConfig,
}
_OWN_KEYS = {
    "mistral": {"sliding_window": None},
    "exaone4": {"sliding_window": 8},
    "qwen3_moe": {
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 128,
        "norm_topk_prob": True,
    },
}


def sentences(chance, count):
    """Which animal comes next is skewed, so that a model's first choice is rarely a tie."""
    animals = chance.choices(list(FACTS), [4, *[1] * (len(FACTS) - 1)], k=count)
    return " ".join(f"The {animal} {FACTS[animal]}." for animal in animals)


def chats(count, seed=0):
    chance = random.Random(seed)
    return [
        [
            {"role": "user", "content": sentences(chance, 2)},
            {"role": "assistant", "content": sentences(chance, 4)},
        ]
        for _ in range(count)
    ]


def write_text(path, rows=120, seed=1):
    """JSON Lines of about 48 tokens a row: enough for the default gate."""
    chance = random.Random(seed)
    path.write_text("".join(json.dumps({"text": sentences(chance, 6)}) + "\n" for _ in range(rows)))
    return path


@cache
def tiny_tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=512, special_tokens=_SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([sentences(random.Random(0), 200)], trainer)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )


@cache
def _trained(family):
    torch.manual_seed(0)
    tokenizer, chance = tiny_tokenizer(), random.Random(0)
    config = _CONFIGS[family](
        vocab_size=len(tokenizer),
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=4 if family == "exaone4" else 2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=32 if family in ("llama", "mistral") else 64,
        max_position_embeddings=1024,
        bos_token_id=0,
        eos_token_id=1,
        tie_word_embeddings=family == "qwen3",
        **_OWN_KEYS.get(family, {}),
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    steps, optimizer = 60, torch.optim.AdamW(model.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.05, steps)
    with torch.enable_grad():
        for step in range(steps):
            texts = [f"<s>{sentences(chance, 8)}" for _ in range(2)]
            texts += [
                tokenizer.apply_chat_template(chat * 2, tokenize=False) for chat in chats(2, 1000 + step)
            ]
            batch = torch.tensor([tokenizer(text, add_special_tokens=False).input_ids[:56] for text in texts])
            model(batch, labels=batch).loss.backward()
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
    return model.to(torch.bfloat16).eval()


def tiny_model(folder, family="llama", shard_size="10MB"):
    transformers.logging.disable_progress_bar()
    _trained(family).save_pretrained(folder, max_shard_size=shard_size)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def damage(folder, noise=0.2):
    """Adds noise to every projection, in place. The default leaves the model near chance."""
    from safetensors.torch import load_file, save_file

    torch.manual_seed(0)
    for shard in folder.glob("*.safetensors"):
        tensors = {name: tensor.clone() for name, tensor in load_file(shard).items()}
        for name, tensor in tensors.items():
            if name.endswith("_proj.weight"):
                spread = noise * tensor.float().std() / 0.02
                tensors[name] = (
                    (tensor.float() + spread * torch.randn(tensor.shape)).clamp(-448, 448).to(tensor.dtype)
                )
        save_file(tensors, shard, metadata={"format": "pt"})
    return folder


def rngd_spec(model, data, **sections):
    gate = {"data": {"uri": str(data)}} if data else {}
    return {
        "target": "RNGD",
        "model": {"uri": str(model)},
        **sections,
        "gate": {**gate, **sections.get("gate", {})},
        "rngd": {"allowNearestEntry": True, **sections.get("rngd", {})},
    }


def build(spec, store, output=None, simulate=True, baseline=None):
    """Runs the three stages. Returns the last result, and pulls its artifact into `output`."""
    fields, digests = Spec.model_validate(spec, context=LOCAL).build_fields(), {}
    for stage in BUILD_STAGES:
        request = JobRequest(
            stage=stage,
            spec=fields,
            simulate=simulate,
            repository=str(store),
            inputs=digests,
            baseline=baseline,
        )
        result = run_stage(request, local_root=store.parent)
        if result.cause:
            break
        digests[stage] = result.digest
    if output and result.summary:
        open_store(str(store)).pull(result.digest, output)
    return result


def tiny_artifact(folder, family="llama"):
    """Builds in `folder`, whose store/ then holds the artifact. Returns its files' folder and its digest."""
    folder.mkdir(parents=True, exist_ok=True)
    spec = rngd_spec(tiny_model(folder / "model", family), write_text(folder / "text.jsonl"))
    if family == "mistral":
        spec["calibration"] = {
            "data": {"uri": str(write_text(folder / "calibration.jsonl", 16, 2))},
            "samples": 16,
        }
    result = build(spec, folder / "store", folder / "artifact")
    assert result.cause is None, result.message
    return folder / "artifact", result.digest
