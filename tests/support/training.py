"""Two tiny real models, trained in seconds on made-up data that they can learn completely."""

import numpy as np
from PIL import Image, ImageDraw

TEXT_LABELS = ("negative", "positive")
IMAGE_LABELS = ("disc", "rows", "columns")

_CUES = (
    ["awful", "bad", "boring", "dull", "poor", "terrible", "weak", "worst"],
    ["best", "brilliant", "excellent", "good", "great", "lovely", "superb", "wonderful"],
)
_FILLER_TEXT = (
    "a an the this that it was is and but with of for very quite really so film movie story plot cast music "
    "ending scene book i we they thought found saw watched today again overall"
)
_FILLER = _FILLER_TEXT.split()
VOCABULARY = [
    "[PAD]",
    "[UNK]",
    "[CLS]",
    "[SEP]",
    "[MASK]",
    ".",
    ",",
    "!",
    "##s",
    *_FILLER,
    *_CUES[0],
    *_CUES[1],
]


def sentences(rows, seed):
    """(text, class index): the class is that of the one or two opinionated words."""
    random = np.random.default_rng(seed)
    for _ in range(rows):
        label = int(random.integers(2))
        words = [
            *random.choice(_FILLER, random.integers(2, 20)),
            *random.choice(_CUES[label], random.integers(1, 3)),
        ]
        yield " ".join(random.permutation(words)), label


def pictures(rows, seed):
    """(picture, class index), in random sizes and colours."""
    random = np.random.default_rng(seed)
    for _ in range(rows):
        label = int(random.integers(3))
        width, height = random.integers(36, 49, 2).tolist()
        picture = Image.fromarray(random.integers(0, 90, (height, width, 3), np.uint8))
        draw, colour = ImageDraw.Draw(picture), tuple(random.integers(140, 256, 3).tolist())
        x, y = random.integers(4, 14, 2).tolist()
        if label == 0:
            draw.ellipse((x, y, x + 20, y + 20), colour)
        for at in range(x % 8, 48, 8) if label else ():
            draw.rectangle((0, at, width, at + 2) if label == 1 else (at, 0, at + 2, height), colour)
        yield picture, label


def tiny_tokenizer():
    from transformers import BertTokenizer

    return BertTokenizer(vocab={word: index for index, word in enumerate(VOCABULARY)}, model_max_length=128)


def tiny_bert_config(labels=TEXT_LABELS, **changes):
    from transformers import BertConfig

    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 128}
    return BertConfig(
        vocab_size=len(VOCABULARY),
        max_position_embeddings=128,
        id2label=dict(enumerate(labels)),
        **sizes | changes,
    )


def train_text_model(folder):
    import torch
    from transformers import BertForSequenceClassification

    torch.manual_seed(0)
    tokenizer = tiny_tokenizer()
    model = BertForSequenceClassification(
        tiny_bert_config(hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    )

    def batch(step):
        texts, labels = zip(*sentences(32, 1_000_000 + step), strict=True)
        return {**tokenizer(list(texts), padding=True, return_tensors="pt"), "labels": torch.tensor(labels)}

    _train(model, batch, steps=120, rate=2e-3)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def train_image_model(folder):
    import torch
    from transformers import ConvNextImageProcessorPil, ResNetConfig, ResNetForImageClassification

    torch.manual_seed(0)
    processor = ConvNextImageProcessorPil(size={"shortest_edge": 32}, crop_pct=0.875)
    sizes = {"embedding_size": 16, "hidden_sizes": [16, 32], "depths": [1, 1], "layer_type": "basic"}
    model = ResNetForImageClassification(ResNetConfig(id2label=dict(enumerate(IMAGE_LABELS)), **sizes))
    images, labels = zip(*pictures(384, 1_000_000), strict=True)
    pixels, labels = processor(list(images), return_tensors="pt")["pixel_values"], torch.tensor(labels)

    def batch(_):
        chosen = torch.randint(len(labels), (32,))
        return {"pixel_values": pixels[chosen], "labels": labels[chosen]}

    _train(model, batch, steps=80, rate=5e-3)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)


def _train(model, batch, steps, rate):
    import torch

    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # The same weights on any machine, and faster on a busy one.
    optimizer = torch.optim.AdamW(model.parameters(), rate)
    model.train()
    for step in range(steps):
        optimizer.zero_grad()
        model(**batch(step)).loss.backward()
        optimizer.step()
    model.eval()
    torch.set_num_threads(threads)
