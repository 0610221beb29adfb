from argparse import Namespace

import pytest

from quantfleet_cli.cluster.predict import Served, _generate


@pytest.mark.parametrize(("content", "reason"), [(None, "length"), ("Paris", "stop")])
def test_an_answer_that_was_cut_off_says_so(content, reason, capsys):
    class Answering(Served):
        def ask(self, path, body=None):
            choice = {"message": {"content": content}, "finish_reason": reason}
            return {"choices": [choice]} if body else {"data": [{"max_model_len": 4096}]}

    _generate(Answering("chat", "", {}), Namespace(image=None, text=["Hello"], json=None, output=None))
    printed = capsys.readouterr()
    assert printed.out.strip() == (content or "")
    assert ("Cut off after 256 tokens" in printed.err) == (reason == "length")
