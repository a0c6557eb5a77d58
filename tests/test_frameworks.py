"""The examples that need transformers or Lightning."""

import os
import signal

import pytest
import torch

from tests.support import assert_same

pytestmark = pytest.mark.cpu_only

WORDS = ["the", "a", "small", "step", "of", "loss", "scale", "keeps", "every", "weight", "right"]


@pytest.fixture(scope="module")
def finetuning(tmp_path_factory):
    """The example, and arguments for a text and a tiny GPT-2 that need no download."""
    transformers = pytest.importorskip("transformers")
    import tokenizers

    from examples import finetune

    folder = tmp_path_factory.mktemp("gpt2")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: index for index, word in enumerate(WORDS)}, "a"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=len(WORDS), n_positions=16, n_embd=16, n_layer=1, n_head=2)
    config.bos_token_id = config.eos_token_id = 0
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    (folder / "text").write_text("\n\n".join(" ".join(WORDS[start % 3 : 4 + start]) for start in range(8)))
    return finetune, [str(folder / "text"), "--model", str(folder), "--updates", "12", "--lr", "0.01"]


def test_finetuning_follows_a_plain_fp32_loop_on_whole_batches(finetuning, capsys):
    finetune, arguments = finetuning
    finetune.main([*arguments, "--compare"])
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[-12:]]
    ours, plain = ([float(row[column]) for row in rows] for column in (1, 2))
    assert ours == pytest.approx(plain, rel=0.01) and plain[-1] < 0.8 * plain[0]


def test_finetuning_resumes_exactly_after_ctrl_c(finetuning, tmp_path, monkeypatch, capsys):
    finetune, arguments = finetuning
    finetune.main([*arguments, "--checkpoint", str(tmp_path / "straight.pt")])
    mean_loss = finetune.mean_loss

    def interrupted_in_mid_window(model, paragraphs, first, count):
        if first == 12:
            os.kill(os.getpid(), signal.SIGINT)
        return mean_loss(model, paragraphs, first, count)

    monkeypatch.setattr(finetune, "mean_loss", interrupted_in_mid_window)
    with pytest.raises(SystemExit, match="130"):
        finetune.main([*arguments, "--checkpoint", str(tmp_path / "stopped.pt")])
    finetune.main([*arguments, "--checkpoint", str(tmp_path / "stopped.pt")])
    assert "after update 3, with 1 micro-batch" in capsys.readouterr().out
    assert_same(torch.load(tmp_path / "stopped.pt"), torch.load(tmp_path / "straight.pt"))


def test_lightning_learns_counts_updates_and_resumes(tmp_path):
    pytest.importorskip("lightning")
    from examples.lightning_manual import fit

    straight, trainer = fit(epochs=6)
    # 16 batches make five windows of three, and one that is flushed.
    assert trainer.global_step == straight.step.updates == 36 and trainer.callback_metrics["loss"] < 0.1
    fit(epochs=2)[1].save_checkpoint(tmp_path / "run.ckpt")
    resumed, _ = fit(epochs=6, checkpoint=str(tmp_path / "run.ckpt"))
    assert_same(resumed.state_dict(), straight.state_dict())
