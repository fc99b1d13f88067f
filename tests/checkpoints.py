"""Small checkpoints of the `laya` model, whose answers are far from uniform, and questions."""

import importlib.util
import json
import os

CHOICE = {
    "type": "choice",
    "instructions": "Which team takes this?",
    "criteria": {"billing": "cards and refunds", "tech": None, "sales": "new orders"},
}
SCORE = {
    "type": "score",
    "instructions": "How urgent?",
    "criteria": ["low", "soon", {"at": "once"}],
}
NOUL = {"type": "noul", "instructions": "Is this a refund?"}
QUESTIONS = {"team": CHOICE, "urgency": SCORE, "refund": NOUL}

TEXT = "my card was charged twice and the order is broken so please refund it at once today"
WORDS = TEXT.split()
STATES = [" ".join((WORDS[n:] + WORDS[:n])[: 3 + 5 * n % 14]) for n in range(12)]
STATES += ["", "退款 \ud7ff", {"subject": "refund", "n": 2.5}, WORDS * 9, json.dumps(WORDS * 9)]


def need(*modules):
    """PyTorch is large, so `uv run pytest` goes without it. CI does not."""
    import pytest  # the rest of this file also runs where it is not installed

    for module in modules:
        if not importlib.util.find_spec(module):
            if os.environ.get("CI"):
                pytest.fail(f"needs {module}")
            pytest.skip(f"needs {module}: see CONTRIBUTING.md", allow_module_level=True)


def save(folder, encoder, tokenizer, spread=None, **config):
    import torch
    from laya.common import DecisionModel
    from safetensors.torch import save_file

    model = DecisionModel(encoder, config.setdefault("head_layers", 1))
    for weights in (tensor for tensor in model.parameters() if spread and tensor.ndim > 1):
        torch.nn.init.normal_(weights, std=spread)
    encoder.config.save_pretrained(folder / "encoder")
    tokenizer.save_pretrained(folder / "tokenizer")
    save_file(
        {k: v.contiguous() for k, v in model.state_dict().items()}, folder / "model.safetensors"
    )
    config |= {"encoder": "local", "act_costs": {"escalate": 0.5}}
    (folder / "rl_agent_config.json").write_text(json.dumps(config))
    return folder


def tiny(folder, seed=0, **config):
    import tokenizers
    import torch
    import transformers

    marks = {f"{name}_token": f"[{name.upper()}]" for name in ("pad", "unk", "cls", "sep", "mask")}
    words = [
        *marks.values(),
        *sorted({*WORDS, *["billing", "tech", "sales", "low", "soon", "false", "true"]}),
    ]
    plain = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({w: n for n, w in enumerate(words)}, "[UNK]")
    )
    plain.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    torch.manual_seed(seed)
    ids = {
        "pad_token_id": 0,
        "cls_token_id": 2,
        "bos_token_id": 2,
        "sep_token_id": 3,
        "eos_token_id": 3,
    }
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
    }
    encoder = transformers.ModernBertModel(
        transformers.ModernBertConfig(vocab_size=len(words), **sizes, **ids)
    )
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=plain, **marks)
    config |= {"max_len": 96, "head_max_len": 48, "temperature": [0.7, 1.3, 0.6]}
    return save(
        folder, encoder, tokenizer, 0.2, temperature_by_options={"score:3-5": 0.8}, **config
    )


def upstream(agent, state, question):
    """Its own `predict`: the probabilities in order, and the whole answer."""
    said = agent.predict(state, {"q": question})["answers"]["q"]
    shares = (
        [1 - said["noul"], said["noul"]] if "noul" in said else [*said["probabilities"].values()]
    )
    return shares, said
