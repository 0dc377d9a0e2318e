"""LoRA teaches a base model to end its turn, and the exports keep that."""

import torch
from peft import PeftModel
from transformers import AutoTokenizer

from nemo_like.models.tiny import byte_tokenizer
from tests import reference
from tests.harness import layout, write_jsonl

START, END, SPARE = 256, 257, 258


def test_a_base_model_learns_to_stop(train, tmp_path):
    folder = reference.make_model(tmp_path / "base", vocab_size=270, num_hidden_layers=2)
    model = reference.load(folder)
    model.lm_head.weight.data[START:] = model.lm_head.weight.data[SPARE]  # All untrained alike.
    model.save_pretrained(folder)
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = None
    tokenizer.save_pretrained(folder)
    chat = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "ok"}]
    data = write_jsonl(tmp_path / "chats.jsonl", [{"messages": chat}] * 2)
    options = [f"model.name={folder}", f"data.train={data}", "data.template=chatml", "lora.rank=4"]
    options += ["optim.lr=1e-2", "trainer.max_steps=25"]
    train(*options, "trainer.stop_after=12", *layout("tp=2 pp=2"))
    export = train(*options, *layout("dp=2")).run_dir / "hf"

    ids = AutoTokenizer.from_pretrained(export).apply_chat_template(chat)["input_ids"]
    before_end = torch.tensor([ids[: len(ids) - ids[::-1].index(END) - 1]])
    merged = reference.load(export)(before_end).logits
    adapted = PeftModel.from_pretrained(model, export / "adapter", torch_device="cpu")
    torch.testing.assert_close(adapted(before_end).logits, merged, atol=1e-3, rtol=0)
    assert merged[0, -1].softmax(-1)[END] > 0.9
