"""LoRA adapters, written by peft itself."""

import peft
import torch


def tuned(model, folder, spread=0.1, **options):
    """Saves an adapter of random changes to `model` in `folder`. Returns the tuned model, not merged."""
    torch.manual_seed(0)
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=8, **options))
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += spread * torch.randn_like(weight)
    model.save_pretrained(folder)
    return model.eval().requires_grad_(False)
