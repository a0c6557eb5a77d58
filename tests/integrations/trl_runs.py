"""A tiny Llama with a tokenizer in a folder, and data for TRL's trainers."""

import datasets
import tokenizers
import torch
import transformers

from tests.integrations.sharded_runs import llama

WORDS = ["<pad>", "<eos>", *"abcdefghijklmnopqrs"]


def keep_offline(monkeypatch):
    """TRL reports each trainer to the Hub, except under CI."""
    monkeypatch.setenv("CI", "1")


def model_folder(folder):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>")
    tokenizer.save_pretrained(folder)
    llama(torch.bfloat16).save_pretrained(folder)
    return str(folder)


def dataset_of(*columns):
    """Each column has 16 texts of four words."""
    chosen = torch.randint(2, len(WORDS), (len(columns), 16, 4), generator=torch.Generator().manual_seed(0))
    texts = [["".join(f" {WORDS[at]}" for at in row) for row in column] for column in chosen.tolist()]
    return datasets.Dataset.from_dict(dict(zip(columns, texts, strict=True)))


def reward(completions, **_):
    return [float(len(set(each))) for each in completions]
