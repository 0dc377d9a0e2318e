"""The independent reference: transformers and plain torch, one sample at a time."""

import json

import numpy as np
import torch
from torch.nn.functional import kl_div, logsigmoid
from transformers import AutoConfig, AutoModelForCausalLM

VOCAB = 101  # TP does not divide it.
EOS = 2
TOKEN_LR_FACTOR = 8  # For the rows of lora.tokens, in a model this narrow.


def make_model(folder, model_type="llama", dtype=torch.float32, seed=0, **changes):
    settings = {
        "vocab_size": VOCAB,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 5,  # PP does not divide it.
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "max_position_embeddings": 1024,
        "initializer_range": 0.15,
        "tie_word_embeddings": True,
        "bos_token_id": 1,
        "eos_token_id": EOS,
    }
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **settings | changes))
    with torch.no_grad():
        # Norms, biases and stored buffers start at values that would hide mistakes.
        for name, tensor in model.state_dict().items():
            if is_norm_or_bias(name, tensor) and tensor.is_floating_point():
                tensor += 0.2 * torch.randn_like(tensor)
            if name.endswith("A_log"):  # A mixer would otherwise forget all but the last token.
                tensor -= 4
    model.to(dtype).save_pretrained(folder)
    return folder


def is_norm_or_bias(name, tensor):
    return tensor.dim() == 1 or name.endswith("bias")  # Experts' biases are stacked.


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(
        json.dumps({k: v for k, v in config.items() if v is not None})
    )


def load(folder, dtype=torch.float32):
    """Only the eager attention has every option. The others leave a soft cap out."""
    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, attn_implementation="eager", experts_implementation="eager"
    )


def make_rows(lengths, seed=0):
    """Pre-tokenised rows with an untrained prompt, and gaps among the targets."""
    rng = np.random.default_rng(seed)
    rows = []
    for length in lengths:
        ids = rng.integers(0, VOCAB, length)
        trained = (np.arange(length) >= length // 3) & (rng.random(length) < 0.8)
        trained[-1] = True
        rows.append({"input_ids": ids.tolist(), "labels": np.where(trained, ids, -100).tolist()})
    return rows


def make_pairs(lengths, seed=0):
    """Pre-tokenised pairs, from the lengths of each one's prompt and two replies."""
    rng = np.random.default_rng(seed)
    names = "prompt_ids", "chosen_ids", "rejected_ids"
    return [
        {name: rng.integers(0, VOCAB, n).tolist() for name, n in zip(names, one, strict=True)}
        for one in lengths
    ]


def as_row(prompt, reply):
    return {"input_ids": prompt + reply, "labels": [-100] * len(prompt) + reply}


def distributions(model, row, temperature=1.0):
    """The log-distribution at each target's position, and the target tokens."""
    logits = model(torch.tensor([row["input_ids"]])).logits[0, :-1].float()
    labels = torch.tensor(row["labels"][1:])
    return (logits / temperature).log_softmax(-1)[labels != -100], labels[labels != -100]


def logprobs(model, row, temperature=1.0):
    table, tokens = distributions(model, row, temperature)
    return table.gather(1, tokens[:, None])[:, 0]


def sft_loss(model, rows):
    return -torch.cat([logprobs(model, row) for row in rows]).mean()


def reply_logprobs(model, pairs):
    """Each reply's logprob and its length, both as [pairs, 2] with the chosen reply first."""
    sums, counts = [], []
    for pair in pairs:
        for reply in pair["chosen_ids"], pair["rejected_ids"]:
            sums.append(logprobs(model, as_row(pair["prompt_ids"], reply)).double().sum())
            counts.append(len(reply))
    return torch.stack(sums).view(-1, 2), torch.tensor(counts).view(-1, 2)


def dpo_loss(start, model, pairs, loss="sigmoid", beta=0.1, sft_coef=0.0):
    """`start` is the reference model."""
    sums, counts = reply_logprobs(model, pairs)
    ratios = sums - reply_logprobs(start, pairs)[0].detach()
    if loss == "ipo":
        chosen, rejected = (ratios / counts).T
        losses = (chosen - rejected - 1 / (2 * beta)) ** 2
    else:
        losses = -logsigmoid(beta * (ratios[:, 0] - ratios[:, 1]))
    return losses.mean() - sft_coef * sums[:, 0].sum() / counts[:, 0].sum()


def distill_loss(teacher, model, rows, divergence="forward", temperature=1.0):
    """Rows of either head beyond `VOCAB` are padding."""

    def table(of):
        whole = torch.cat([distributions(of, row, temperature)[0] for row in rows])
        return whole[:, :VOCAB].log_softmax(-1)

    p, q = table(teacher).detach(), table(model)
    if divergence == "reverse":
        p, q = q, p
    return kl_div(q, p, reduction="batchmean", log_target=True)


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: parameter.grad.clone() for name, parameter in model.named_parameters()}


def train(model, batches, lr, loss=sft_loss, **options):
    """(loss, gradient norm) of each step."""
    return list(each_step(model, batches, lr, loss, **options))


def each_step(
    model, batches, lr, loss=sft_loss, weight_decay=0.0, clip=1.0, schedule=None, eps=1e-8
):
    """Like `train`, but pauses after each step, while the model has its clipped gradients."""
    trained, groups = [p for p in model.parameters() if p.requires_grad], []
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            decay = 0.0 if is_norm_or_bias(name, parameter) else weight_decay
            rate = lr * TOKEN_LR_FACTOR if "trainable_tokens" in name else lr
            groups.append({"params": [parameter], "weight_decay": decay, "lr": rate})
    optimizer = torch.optim.AdamW(groups, lr=lr, eps=eps)
    scheduler = schedule(optimizer) if schedule else None
    for batch in batches:
        optimizer.zero_grad()
        value = loss(model, batch)
        value.backward()
        norm = torch.nn.utils.clip_grad_norm_(trained, clip)
        optimizer.step()
        if scheduler:
            scheduler.step()
        yield value.item(), norm.item()


def in_batches(rows, size):
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def assert_same_history(steps, history, tolerance=1e-4):
    got = [(row["train/loss"], row["train/grad_norm"]) for row in steps]
    np.testing.assert_allclose(got, history, rtol=tolerance)


def assert_same_tensors(got, expected, tolerance=1e-4):
    assert got.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (got[name] - tensor).norm() <= tolerance * tensor.norm() + 1e-7, name
