"""Tiny sentence-transformers models, and rows to search."""

import json
import shutil

from safetensors.numpy import load_file, save_file

from tests.support.tiny import byte_level_tokenizer, corpus, make_model

MEAN_POOLING = {"word_embedding_dimension": 128, "pooling_mode_mean_tokens": True, "pooling_mode_cls_token": False}


def search_rows(count=12, negatives=1):
    """Returns rows whose texts all differ: a question of the quickstart's chats, its answer, and other answers."""
    chats = {row["messages"][-2]["content"]: row["messages"][-1]["content"] for row in corpus()}
    answers = [f"{number}: {answer}" for number, answer in enumerate(chats.values())]
    rows = []
    for number, query in enumerate(list(chats)[:count]):
        row = {"query": query, "positive": answers[number]}
        for negative in range(negatives):
            row[f"negative_{negative + 1}"] = f"Not {negative} {answers[-1 - number]}"
        rows.append(row)
    return rows


def with_old_files(base, folder, after_pooling=("Normalize",), pooling=MEAN_POOLING, prompts=None, **transformer):
    """Copies a model, and adds the files of version 2 of sentence-transformers, as most models on the Hub have them."""
    shutil.copytree(base, folder)
    entries = []
    for number, kind in enumerate(["Transformer", "Pooling", *after_pooling]):
        path = f"{number}_{kind}" if number else ""
        entries.append(
            {"idx": number, "name": str(number), "path": path, "type": f"sentence_transformers.models.{kind}"}
        )
    files = {
        "modules.json": entries,
        "1_Pooling/config.json": pooling,
        "sentence_bert_config.json": {"max_seq_length": 40, "do_lower_case": False} | transformer,
        "config_sentence_transformers.json": prompts or {},
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    return folder


def like_qwen3_embedding(folder):
    """Saves a model with Qwen3-Embedding-8B's files: no head, bare tensor names, and an end token that is not EOS."""
    tokenizer = byte_level_tokenizer(("<|im_start|>", "<|endoftext|>", "<|im_end|>"), frame="$A <|endoftext|>")
    base = make_model(folder.with_name("qwen3"), "qwen3", tokenizer=tokenizer, tie_word_embeddings=False)
    tensors = load_file(base / "model.safetensors")
    del tensors["lm_head.weight"]
    bare_tensors = {name.removeprefix("model."): values for name, values in tensors.items()}
    save_file(bare_tensors, base / "model.safetensors", {"format": "pt"})

    pooling = MEAN_POOLING | {"pooling_mode_mean_tokens": False, "pooling_mode_lasttoken": True}
    prompts = {"prompts": {"query": "Instruct: Find the answer\nQuery:", "document": ""}}
    with_old_files(base, folder, pooling=pooling, prompts=prompts)
    (folder / "sentence_bert_config.json").unlink()
    return folder


def saved_by_the_library(base, folder, pooling="mean", activations=(), include_prompt=True, **settings):
    """Has the installed sentence-transformers save a model, with a dense layer for each activation and `Normalize`."""
    import torch
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer

    torch.manual_seed(0)
    transformer = Transformer(str(base), max_seq_length=40)
    transformer.tokenizer.pad_token = transformer.tokenizer.pad_token or transformer.tokenizer.eos_token
    modules = [transformer, Pooling(transformer.get_embedding_dimension(), pooling, include_prompt)]
    for number, activation in enumerate(activations):
        inputs = modules[-1].get_embedding_dimension()
        modules.append(Dense(inputs, 48, bias=number == 0, activation_function=getattr(torch.nn, activation)()))
    model = SentenceTransformer(modules=[*modules, Normalize()], device="cpu", **settings)
    model.save_pretrained(str(folder), create_model_card=False)
    return folder


def library_model(folder):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(folder), device="cpu", local_files_only=True)
