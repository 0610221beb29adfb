import numpy as np
import pytest
import sentencepiece
import torch
import transformers

from tests.support.models import sentences, write_text_data
from tests.support.preparing import ask, run_prepare


@pytest.mark.slow
def test_a_model_with_only_a_sentencepiece_tokenizer_builds(tmp_path):
    config = transformers.T5Config(vocab_size=200, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    model = transformers.T5EncoderModel(config).eval().requires_grad_(False)
    model.save_pretrained(tmp_path / "model")
    texts = [text for text, _ in sentences(200, seed=0)]
    with (tmp_path / "model/spiece.model").open("wb") as file:
        special = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(texts), model_writer=file, vocab_size=40, minloglevel=2, **special
        )

    prepared = run_prepare(
        tmp_path, {"uri": "model", "task": "Embedding"}, write_text_data(tmp_path / "rows.csv", 30)
    )

    ids = sentencepiece.SentencePieceProcessor(str(tmp_path / "model/spiece.model")).encode(texts[0])
    expected = model(torch.tensor([[*ids, 1]])).last_hidden_state[0].mean(0)
    np.testing.assert_allclose(ask(prepared, {"text": texts[0]})[0].outputs["embedding"], expected, atol=1e-5)
