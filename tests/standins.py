"""Small stand-ins for published data sets and models, in their publishers' formats."""

import csv
import io
import random
import tarfile

import pandas as pd

GOOD, BAD, FILLER = ["good", "fine", "great"], ["bad", "poor", "awful"], ["a", "the", "film", "is"]


def reviews(count, seed=0):
    """(text, label), where one word gives the label away."""
    chance = random.Random(seed)
    for index in range(count):
        words = chance.choices(FILLER, k=chance.randint(3, 9))
        words.insert(chance.randrange(3), chance.choice(GOOD if index % 2 else BAD))
        yield " ".join(words), index % 2


def write_parquet(path, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pd.DataFrame(columns).to_parquet(path)


def write_imdb(folder, count=80):
    folder.mkdir(parents=True, exist_ok=True)
    with tarfile.open(folder / "aclImdb_v1.tar.gz", "w:gz") as archive:
        files = {"aclImdb/train/unsup/0_0.txt": "no label", "aclImdb/train/urls_pos.txt": "a link"}
        for seed, split in enumerate(("train", "test")):
            for index, (text, label) in enumerate(reviews(count, seed)):
                files[f"aclImdb/{split}/{('neg', 'pos')[label]}/{index}_7.txt"] = text
        for name, text in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))


def write_sst2(folder, count=80):
    folder.mkdir(parents=True, exist_ok=True)
    for seed, name in enumerate(("train.tsv", "dev.tsv"), 2):
        rows = "".join(f'"{text} so\t{label}\n' for text, label in reviews(count, seed))
        (folder / name).write_text(f"sentence\tlabel\n{rows}")


def write_ag_news(folder, count=80):
    folder.mkdir(parents=True, exist_ok=True)
    for seed, name in enumerate(("train.csv", "test.csv"), 4):
        with (folder / name).open("w", newline="") as file:
            rows = enumerate(reviews(count, seed))
            writer = csv.writer(file, quoting=csv.QUOTE_ALL)
            writer.writerows([index % 4 + 1, "news, today", text] for index, (text, _) in rows)


def write_stackoverflow(folder, count=80):
    for seed, split in enumerate(("train", "test"), 6):
        queries = [text for text, _ in reviews(count, seed)]
        positive, negative = [["good", "fine"]] * count, [["bad", "poor"]] * count
        write_parquet(
            folder / f"{split}.parquet", query=queries, positive=positive, negative=negative
        )


def write_e2e(folder):
    folder.mkdir(parents=True, exist_ok=True)
    for name, copies in (("trainset", 32), ("devset", 1), ("testset_w_refs", 1)):
        (folder / f"{name}.csv").write_text("mr,ref\n" + "name[Al],a pub\n" * copies)


def write_bert(folder):
    """A tiny untrained BERT with its tokenizer."""
    import transformers

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *GOOD, *BAD, *FILLER, "news", "so"]
    transformers.BertTokenizer(vocab={word: n for n, word in enumerate(words)}).save_pretrained(
        folder
    )
    settings = transformers.BertConfig(
        vocab_size=len(words),
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    transformers.BertModel(settings).save_pretrained(folder)
    return folder


def write_gpt2(folder):
    """A tiny untrained GPT-2 whose tokens are single bytes."""
    import tokenizers
    import transformers

    letters = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "<|endoftext|>"]
    vocabulary = {letter: n for n, letter in enumerate(letters)}
    transformers.GPT2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained(folder)
    sizes = {"n_positions": 64, "n_embd": 32, "n_layer": 1, "n_head": 2}
    ends = {"bos_token_id": 256, "eos_token_id": 256}
    settings = transformers.GPT2Config(vocab_size=257, **sizes, **ends)
    transformers.GPT2LMHeadModel(settings).save_pretrained(folder)
    return folder


CHAT_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def write_llama(folder, template=CHAT_TEMPLATE, **settings):
    """A tiny untrained Llama for chats, whose tokens are single bytes. It pads with its end."""
    import tokenizers
    import torch
    import transformers

    letters = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "<|end|>", "<|start|>"]
    ends = dict.fromkeys(("eos_token", "pad_token", "unk_token"), "<|end|>")
    tokenizer = transformers.GPT2Tokenizer(
        vocab={x: n for n, x in enumerate(letters)}, merges=[], bos_token="<|start|>", **ends
    )
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "initializer_range": 0.2, "eos_token_id": 256}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        config = transformers.LlamaConfig(vocab_size=258, **sizes | settings)
        transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return folder
