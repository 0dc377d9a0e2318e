"""Building a run's settings into the source of a chat template.

A server knows nothing of data.system_prompt or data.template_args. With them in the exported
template, it gives the model the same context that the model was trained in.
"""

from datetime import datetime
from typing import Any

from nemo_like.data.chat.messages import Message

# Today's date in a prompt would change the tokens overnight, and a resume would be refused. So a
# macro hides transformers' function of the same name. The date is the one that Llama 3.1 prints.
_DATE = datetime(2024, 7, 26)


def _fixed_clock() -> str:
    filters = " | replace('%-', '%')"
    for letter in "aAbBdeFHIjmMpSTyYzZ":
        code = f"%{letter}"
        filters += f" | replace('{code}', '{_DATE.strftime(code)}')"
    return "{% macro strftime_now(text) %}{{ text" + filters + " }}{% endmacro %}\n"


_FIXED_CLOCK = _fixed_clock()


def with_fixed_date(source: str) -> str:
    if "strftime_now" in source and _FIXED_CLOCK not in source:
        return _FIXED_CLOCK + source
    return source


def with_defaults(source: str, system: Message | None, arguments: dict[str, Any]) -> str:
    """The template with these defaults. A caller's own system message and arguments still win.

    Python's literals are Jinja's too, and transformers drops the new line after a statement.
    """
    lines = []
    for name, value in arguments.items():
        # transformers passes None for the `documents` and `tools` that a caller leaves out.
        lines.append(_set_if(f"{name} is not defined or {name} is none", name, repr(value)))
    if system is not None:
        has_none = "not messages or messages[0]['role'] not in ['system', 'developer']"
        lines.append(_set_if(has_none, "messages", f"[{system!r}] + messages"))
    return "".join(lines) + source


def _set_if(condition: str, name: str, value: str) -> str:
    return f"{{% if {condition} %}}{{% set {name} = {value} %}}{{% endif %}}\n"
