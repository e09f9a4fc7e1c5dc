"""Tiny checkpoints with the control tokens of real chat models in place of their own."""

import json

from support import copy_model

BEGIN, END = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"  # noqa: RUF001
USER, ASSISTANT = "<｜User｜>", "<｜Assistant｜>"  # noqa: RUF001
DSML = "｜DSML｜"  # noqa: RUF001
# Each token, and whether it is marked as special.
DEEPSEEK = {BEGIN: True, END: True, USER: False, ASSISTANT: False, "<think>": False, "</think>": False, DSML: True}
CHATML = {"<|im_start|>": True, "<|im_end|>": True, "<think>": False, "</think>": False, "    ": False}
CHATML_TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson(ensure_ascii=true) }}<|im_end|>{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}{{ m.name }}\n{{ m.reasoning_content }}{{ m.content | trim }}"
    "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}<|im_end|>{% endfor %}"
    "<|im_start|>assistant"
)


def chat_model(source, folder, tokens, template=None, flags=None, **parts):
    """Ids 0 to 255 are bytes, and `tokens` follow. `flags` go to each token, and `parts` into tokenizer.json."""
    path = copy_model(source, folder) / "tokenizer.json"
    tokenizer = json.loads(path.read_bytes())
    tokenizer["added_tokens"] = [
        entry | {"content": content, "special": special} | (flags or {})
        for entry, (content, special) in zip(tokenizer["added_tokens"], tokens.items(), strict=False)
    ]
    vocabulary = {text: token for text, token in tokenizer["model"]["vocab"].items() if token < 256}
    path.write_text(json.dumps(tokenizer | {"model": tokenizer["model"] | {"vocab": vocabulary}} | parts))
    (folder / "tokenizer_config.json").write_text("{}")
    if template is not None:
        (folder / "chat_template.jinja").write_text(template)
    return folder
